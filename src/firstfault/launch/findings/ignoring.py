"""`--ignore ID` and `# firstfault: ignore[ID]`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from firstfault.launch.findings.problem import Problem, nearest
from firstfault.launch.text import Span
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError

_COMMENT = re.compile(r"(?:#|//)\s*firstfault:\s*ignore\b(?:\s*[\[=]\s*([\w, -]*))?")


def ignored_ids(given: Iterable[str], causes: Mapping[str, Cause]) -> set[str]:
    ids = {each.strip("[] ") for text in given for each in text.split(",")} - {""}
    for name in sorted(ids - causes.keys()):
        meant = nearest(name, causes, 0.7)
        hint = f"did you mean {meant}?" if meant else "`firstfault causes` lists them"
        raise InputError(f"--ignore: there is no cause {name!r}: {hint}")
    return ids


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
