"""What is not reported: what the user waives, and what only a paste or a template has wrong."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from firstfault.launch.findings.problem import Problem, nearest
from firstfault.launch.options import names
from firstfault.launch.text import Span
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError

# What a paste does to a file by itself, or what people do to it to hide their names and hosts.
PASTE_DAMAGE = names(
    """bad-argument bad-config-file broken-line-continuation endpoint-malformed not-executable
    process-count-malformed shell-syntax-error syntax-error variable-probably-empty
    yaml-indentation-lost"""
)
_PLACEHOLDER = re.compile(r"\{\{ *\w|\{%|(?<!\$)\{\w+\}|@\w+@|%\w\w+%|\b__[A-Z_]+__\b")
_COMMENT = re.compile(r"(?:#|//)\s*firstfault:\s*ignore\b(?:\s*[\[=]\s*([\w, -]*))?")


def ignored_ids(given: Iterable[str], causes: Mapping[str, Cause]) -> set[str]:
    ids = {each.strip("[] ") for text in given for each in text.split(",")} - {""}
    for name in sorted(ids - causes.keys()):
        meant = nearest(name, causes, 0.7)
        hint = f"did you mean {meant}?" if meant else "`firstfault causes` lists them"
        raise InputError(f"--ignore: there is no cause {name!r}: {hint}")
    return ids


def is_placeholder(problem: Problem) -> bool:
    """Whether the value that cannot be read is one that a tool is still to fill in."""
    is_unreadable = problem.id in PASTE_DAMAGE or problem.id == "slurm-request-refused"
    place = problem.spans[0]
    return is_unreadable and bool(_PLACEHOLDER.search(place.text or place.whole_line.text))


def is_waived(problem: Problem) -> bool:
    """Whether a comment waives it at any of the lines that it quotes."""
    comments = (_COMMENT.search(line) for span in problem.spans for line in _lines_around(span))
    return any(
        found and (not found[1] or problem.id in found[1].replace(",", " ").split())
        for found in comments
    )


def _lines_around(span: Span) -> Iterator[str]:
    """Its line, and a comment line above. No comment can follow a backslash, so a command that
    is continued counts as one line."""
    source, first, last = span.source, span.row, span.row
    while first and source.line_span(first - 1).text.endswith("\\"):
        first -= 1
    while last + 1 < len(source.line_starts) and source.line_span(last).text.endswith("\\"):
        last += 1
    yield span.whole_line.text
    yield source.line_span(last).text
    above = source.line_span(first - 1).text if first else ""
    if above.lstrip().startswith(("#", "//")) and not above.startswith("#SBATCH"):
        yield above
