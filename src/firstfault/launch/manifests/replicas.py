"""What a manifest runs: the description that the readers of all platforms give."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from firstfault.launch.commands.schedulers import Request
from firstfault.launch.commands.slurm import LocatedCount
from firstfault.launch.configs.tree import ConfigNode
from firstfault.launch.rules.problem import LintProblem
from firstfault.launch.text import UNKNOWN, SourceText, Span, Word

_PLACEHOLDER = re.compile(r"\{\{.{0,200}?\}\}|<[A-Za-z][\w-]*>|\b__[A-Z_]+__\b")
# What stands for one visible character, or for none, in each style of scalar.
_WRITTEN = {
    '"': re.compile(r"(\\[\s0abtnvfreN_LP])|\\x..|\\u.{4}|\\U.{8}|\\.|\S"),
    "'": re.compile(r"''|\S"),
    "": re.compile(r"\S"),
}


@dataclass
class Replicas:
    """One command, which a platform runs once on each of some nodes."""

    span: Span  # its container, or its `run` key
    command: list[Word]  # empty where only the image knows it
    environment: dict[str, Word]
    count: LocatedCount | None
    request: Request  # of the whole job, which may have other replicas
    unset: set[str] = field(default_factory=set)  # variables that people expect here, in vain
    files: dict[str, SourceText] = field(default_factory=dict)  # mounted from the manifest
    separate_sizes: tuple[int, ...] = ()  # so many nodes may be meant as a job of their own


@dataclass
class Workload:
    """One job of a manifest. With no replicas, `unread` says why."""

    span: Span
    replicas: list[Replicas] = field(default_factory=list)
    problems: list[LintProblem] = field(default_factory=list)
    unread: str = ""
    is_whole: bool = True  # False where other pods may join it, or not all of its own have to


def items(node: ConfigNode | None, path: str) -> list[ConfigNode]:
    """The list at a dotted path, or an empty one."""
    value = node.at(path) if node else None
    return value if isinstance(value, list) else []


def count_at(node: ConfigNode, path: str, default: int | None = None) -> LocatedCount | None:
    """The positive number at a dotted path, or `default` if nothing is there."""
    found = node.get(path)
    if found is None or found.value is None:
        return LocatedCount(default, None) if default else None
    number = scalar(found).number
    return LocatedCount(number, found.span) if number and number > 0 else None


def total_of(counts: Sequence[LocatedCount | None]) -> LocatedCount | None:
    """The sum of the counts, at the place of the largest, if all are known."""
    known = sorted(filter(None, counts), key=lambda count: count.value)
    is_known = known and len(known) == len(counts)
    return LocatedCount(sum(each.value for each in known), known[-1].span) if is_known else None


def count_word(count: LocatedCount | None) -> Word:
    return Word.of(str(count.value), count.span) if count else Word.of(UNKNOWN)


def scalar(node: ConfigNode) -> Word:
    """A scalar's text, with the place of each character in the file. Placeholders are unknown."""
    if isinstance(node.value, dict | list):
        return Word.of(UNKNOWN, node.span)
    if not isinstance(node.value, str):
        return Word.at(node.span)
    return unknown_at(_PLACEHOLDER, Word(node.value, _origins(node.value, node.span)))


def unknown_at(pattern: re.Pattern[str], word: Word) -> Word:
    """`word`, with a marker in place of each match."""
    parts, at = [], 0
    for found in pattern.finditer(word.text):
        parts += [word.cut(at, found.start()), Word.of(UNKNOWN, word.cut(*found.span()).span)]
        at = found.end()
    return Word.joined([*parts, word.cut(at)])


def _origins(value: str, span: Span) -> tuple[Span, ...]:
    """Where each character of a string was written.

    YAML changes only white space and escapes, so the visible characters pair off. They are paired
    from the end, which leaves out anchors, tags and the header of a block.
    """
    source = span.source
    opener = re.match(r"""(?:[&!]\S*\s+)*(["']?)""", span.text)
    quote = opener[1] if opener else ""
    start = span.start + (opener.end() if opener else 0)
    written = _WRITTEN[quote].finditer(source.text, start, span.end - len(quote))
    places = [Span(source, *found.span()) for found in written if not found.lastindex]
    origins, after = [], Span(source, span.end, span.end)
    for character in reversed(value):
        if character.isspace() or not places:
            end = places[-1].end if places else after.start
            origins.append(Span(source, end, max(end, after.start)))
        else:
            after = places.pop()
            origins.append(after)
    return tuple(reversed(origins))
