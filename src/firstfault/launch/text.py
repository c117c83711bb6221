"""Text that remembers where each character was written, and which parts cannot be known."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# A value that only the running job has is written as a marker: one private-use character, which
# says what kind of value it is.
UNKNOWN = "\ue000"
PER_NODE = "\ue001"  # differs from node to node, such as $RANDOM expanded in each task
BATCH_NODE_ID = "\ue002"  # $SLURM_NODEID or $SLURM_PROCID in the batch shell: always 0
RANDOM_VALUE = "\ue003"  # $RANDOM expanded by a shell that may or may not run on each node
PROBABLY_EMPTY = "\ue004"  # such as a variable that the parent shell did not export
OPTIONAL_FLAGS = "\ue005"  # nothing, or flags that have no bearing on the size of a step
_UNKNOWN_MARKER = re.compile("[\ue000-\ue005]")


@dataclass(frozen=True, eq=False)
class SourceText:
    """A file, a command line, or a part of a paste that starts at `first_line`."""

    name: str
    text: str
    first_line: int | None = 1  # None where there are no lines to cite
    had_dos_line_ends: bool = False

    @cached_property
    def line_starts(self) -> list[int]:
        return [0, *(found.end() for found in re.finditer("\n", self.text))]

    def line_span(self, index: int) -> Span:
        """The line at `index`, counted from 0, without its end."""
        starts = self.line_starts
        index = max(0, min(index, len(starts) - 1))
        end = starts[index + 1] - 1 if index + 1 < len(starts) else len(self.text)
        return Span(self, starts[index], end)

    def lines(self) -> Iterator[Span]:
        return map(self.line_span, range(len(self.line_starts)))


class Span(NamedTuple):
    """The characters from `start` up to `end` of a source."""

    source: SourceText
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    @property
    def row(self) -> int:
        """The index of its first line in the source, counted from 0."""
        return bisect_right(self.source.line_starts, self.start) - 1

    @property
    def line(self) -> int | None:
        """The line number to cite, if the source has lines."""
        first = self.source.first_line
        return None if first is None else first + self.row

    @property
    def whole_line(self) -> Span:
        return self.source.line_span(self.row)

    def replaced(self, new: str) -> str | None:
        """This line with `new` in place of the span, if the span lies on one line."""
        line, text = self.whole_line, self.source.text
        if self.end > line.end:
            return None
        return text[line.start : self.start] + new + text[self.end : line.end]


class Word(NamedTuple):
    """An argument or a variable's value, with the origin of each of its characters."""

    text: str
    origins: tuple[Span | None, ...]

    @staticmethod
    def at(span: Span) -> Word:
        """The text of `span`, each character with its own origin."""
        places = range(span.start, span.end)
        return Word(span.text, tuple(Span(span.source, place, place + 1) for place in places))

    @staticmethod
    def of(text: str, span: Span | None = None) -> Word:
        """A value whose characters all have `span` as their origin."""
        return Word(text, (span,) * len(text))

    @staticmethod
    def joined(parts: Iterable[Word]) -> Word:
        parts = list(parts)
        origins = tuple(origin for part in parts for origin in part.origins)
        return Word("".join(part.text for part in parts), origins)

    def cut(self, start: int, end: int | None = None) -> Word:
        """The slice from `start` to `end`, with its origins."""
        return Word(self.text[start:end], self.origins[start:end])

    def partition(self, separator: str) -> tuple[Word, Word | None]:
        at = self.text.find(separator)
        return (self, None) if at < 0 else (self.cut(0, at), self.cut(at + len(separator)))

    @property
    def known(self) -> str | None:
        """Its text, or None if any part of it is unknown."""
        return None if _UNKNOWN_MARKER.search(self.text) else self.text

    @property
    def starts_unknown(self) -> bool:
        """Whether it starts with something unknown, and so could be anything."""
        return bool(_UNKNOWN_MARKER.match(self.text))

    @property
    def number(self) -> int | None:
        return int(self.text) if re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", self.text) else None

    @property
    def span(self) -> Span | None:
        """Where it was written: the whole of it if that is one stretch, or else its start."""
        places = [origin for origin in self.origins if origin]
        if not places:
            return None
        span = places[0]
        for place in places[1:]:
            if place.source is not span.source or not span.start <= place.start <= span.end:
                break
            span = span._replace(end=max(span.end, place.end))
        return span

    def origin_of(self, character: str) -> Span | None:
        """Where the first `character`, usually a marker, was written."""
        at = self.text.find(character)
        return self.origins[at] if at >= 0 else None


def known(word: Word | None) -> str | None:
    return None if word is None else word.known


def number(word: Word | None) -> int | None:
    return None if word is None else word.number


def span_of(word: Word | None) -> Span | None:
    return None if word is None else word.span


def split_at_unknowns(text: str) -> list[str]:
    return _UNKNOWN_MARKER.split(text)


def unknowns_in(text: str) -> list[str]:
    return _UNKNOWN_MARKER.findall(text)


def slip_of(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` from which `name` differs by case, underscores or one slip of the keys."""

    def variants(text: str) -> set[str]:
        return {text, *(text[:at] + text[at + 1 :] for at in range(len(text)))}

    typed = name[:100].upper().replace("_", "")
    plain = {each.replace("_", ""): each for each in sorted(names)}
    near = (
        each
        for key, each in plain.items()
        if variants(key) & variants(typed) and (len(key) > 6 or sorted(key) == sorted(typed))
    )
    return plain.get(typed) or next(near, None)
