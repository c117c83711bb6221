"""The line being read, within its chunk."""

from __future__ import annotations

from firstfault.model.report import QUOTE_LIMIT
from firstfault.read.log.scan import count_lines

_CONTEXT_LINES, _CONTEXT_BYTES = 3, 1200


class Spot:
    def __init__(self, chunk: bytes, offset: int, line: int) -> None:
        """The chunk begins at this `offset` and `line` of its file."""
        self.chunk, self.offset = chunk, offset
        self.start = self.end = self._counted = 0
        self._line = line

    def move(self, start: int, end: int) -> None:
        self.start, self.end = start, end

    def line_at(self, position: int) -> int:
        """Counted from the last position asked for, since few lines ever need a number."""
        low, high = sorted((self._counted, position))
        lines = count_lines(self.chunk[low:high])
        self._line += lines if position > self._counted else -lines
        self._counted = position
        return self._line

    def context(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        before = self.chunk[max(0, self.start - _CONTEXT_BYTES) : self.start]
        after = self.chunk[self.end : self.end + _CONTEXT_BYTES]
        return _shown(before)[-_CONTEXT_LINES:], _shown(after)[:_CONTEXT_LINES]


def _shown(text: bytes) -> tuple[str, ...]:
    lines = text.decode(errors="replace").splitlines()
    return tuple(line[:QUOTE_LIMIT] for line in lines if line.strip())
