"""Reads a log: goes through its chunks from hit to hit, and hands the lines there to the parser."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from firstfault.model.chunks import FILLER, Chunk, join_chunks
from firstfault.model.events import Event, Raised
from firstfault.model.logs import Log, ScanLiterals
from firstfault.read import names
from firstfault.read.log import tracebacks
from firstfault.read.log.cursor import Cursor
from firstfault.read.log.exceptions import CARRIER
from firstfault.read.log.excerpts import EmbeddedDumps
from firstfault.read.log.losses import LossTracker
from firstfault.read.log.parser import LITERALS, LineParser
from firstfault.read.log.repeats import RepeatFilter
from firstfault.read.log.scan import Hits, Scanner, count_lines

MOST_EVENTS, _EVENTS_FOR_ANY_FILE = 120_000, 400  # over all files; and then for each
_REACH = 8192  # how much of an overlong line is read on each side of a hit
_LINES_FOR_ONE_REPEAT = 10  # with more repeats than this, it pays to drop them before the scan
_END_AMID_REPEATS = 128 << 10  # how much of such a log's end is read with all its repeats
_REPEATS_FOLLOWED = 32  # in a row, outside a traceback, however much the parser asks for more
_HEADER = tracebacks.HEADER_LITERAL.encode()


class LogReader:
    """Reads any number of files with one compiled scanner."""

    def __init__(
        self, vocabulary: ScanLiterals, markers: frozenset[str] = frozenset(), jobs: int = 1
    ) -> None:
        """The last chunks that hold one of `markers` are kept whole, for another reader."""
        self.vocabulary, self.markers, self.jobs = vocabulary, markers, jobs
        self._scanner = Scanner(vocabulary.messages | LITERALS | markers)
        self._events = 0
        self._has_rank_files = False

    def literals_in(self, text: str) -> Iterable[str]:
        """The literals that a text holds, each once."""
        hits = self._scanner.hits(text.encode(errors="replace"))
        return dict.fromkeys([literal for _, literal in hits])

    def read(self, name: str, chunks: Iterable[Chunk], among_many: bool = False) -> Log:
        """The log in these chunks.

        Of a file `among_many`, no context and no times of its ends are kept.
        """
        most_events = max(MOST_EVENTS - self._events, _EVENTS_FOR_ANY_FILE)
        owner, launch = names.describe(name, self._has_rank_files or among_many)
        self._has_rank_files |= owner.rank is not None
        parser = LineParser(
            Log(name, launch=launch), owner, self.vocabulary, among_many, most_events
        )
        walk = _Walk(parser, self._scanner, self.vocabulary.launches, self.markers)
        dumps, losses, launches = (
            EmbeddedDumps(),
            LossTracker(name, owner),
            self.vocabulary.launches,
        )
        for chunk, may_hit, is_last in _with_last_marked(self._scanner.prepared(chunks, self.jobs)):
            offset, line = walk.offset, walk.line
            hits = walk.read(chunk, may_hit, is_last)
            dumps.offer(chunk, offset, line, any(literal in self.markers for _, literal in hits))
            losses.add(chunk, offset, line, [end for end, literal in hits if literal in launches])
        log = parser.finish()
        log.losses = losses.finish()
        self._events += len(log.events)
        dumps.add_to(log)
        return log


def _with_last_marked(chunks: Iterable[tuple[Chunk, bool]]) -> Iterator[tuple[Chunk, bool, bool]]:
    """The chunks with the last two joined, since the end of a log is read with all its repeats."""
    held: list[tuple[Chunk, bool]] = []
    for each in chunks:
        held.append(each)
        if len(held) > 2:
            yield *held.pop(0), False
    yield join_chunks(chunk for chunk, _ in held), True, True


def _error_level_hits(chunk: Chunk) -> Hits:
    """A hit on each line that only its label calls an error, as the word in its text would give."""
    if not any(label.level for label in chunk.labels.values()):
        return []
    starts = [0, *accumulate(len(line) + 1 for line in chunk.text.split(b"\n"))]
    return [
        (starts[index] + 1, "ERROR")
        for index, label in chunk.labels.items()
        if label.level in ("E", "C", "F") and starts[index + 1] > starts[index] + 1
    ]


class _Walk:
    """Goes through one log from hit to hit, and on from a hit for as long as the parser asks."""

    def __init__(
        self,
        parser: LineParser,
        scanner: Scanner,
        launches: frozenset[str],
        markers: frozenset[str],
    ) -> None:
        self.offset, self.line = 0, 1  # of the next chunk
        self._parser, self._scan = parser, scanner.hits
        self._launches, self._markers = launches, markers
        self._filter = RepeatFilter()
        self._repeats = self._repeats_in_a_row = 0
        self._drops_repeats = False  # whether the hits lack those of known repeats

    def read(self, labelled: Chunk, may_hit: bool, is_last: bool) -> Hits:
        """Read the next chunk, and return its hits."""
        parser, chunk = self._parser, labelled.text
        self._drops_repeats &= not labelled.labels
        if is_last and self._drops_repeats:
            cut = chunk.rfind(b"\n", 0, -_END_AMID_REPEATS) + 1
            hits = self.read(Chunk(chunk[:cut]), True, False) if cut else []
            self._drops_repeats = False
            return hits + self.read(Chunk(chunk[cut:]), True, True)
        cursor = Cursor(labelled, self.offset, self.line)
        if self._drops_repeats:
            hits, self._repeats = self._filter.hits_of_others(chunk, self._scan)
        else:
            hits = self._scan(chunk) if may_hit else []
            hits = sorted(hits + _error_level_hits(labelled)) if labelled.labels else hits
            self._repeats = 0
        lines = 0 if is_last else count_lines(chunk)
        if self.offset == 0:
            parser.read_head(cursor)
        if hits or parser.needs_next_line:
            self._walk(cursor, hits, may_skip=not is_last)
        if cursor.end or is_last:
            parser.counter.add(chunk, cursor.end, len(chunk), cursor.offset)
        else:
            parser.counter.add_uneventful(chunk, cursor.offset)
        if is_last:
            parser.read_tail(cursor)
        self._drops_repeats = self._repeats * _LINES_FOR_ONE_REPEAT > lines
        self.offset += len(chunk)
        self.line += lines
        return hits

    def _walk(self, cursor: Cursor, hits: Hits, may_skip: bool) -> None:
        """Give the parser each line that has a hit or that it asks for, apart from repeats."""
        parser, chunk = self._parser, cursor.chunk
        has_returns = b"\r" in chunk
        done = index = 0  # the bytes and the hits that are dealt with
        following = parser.needs_next_line
        rereading_until = -1
        while index < len(hits) or (following and done < len(chunk)):
            at = done if following else hits[index][0] - 1
            start, end = _line_at(chunk, done, at, has_returns)
            raw, first, done = chunk[start:end], index, end + 1
            index = bisect_left(hits, (done, ""), index)
            own = self._scan(raw) if following and self._drops_repeats else hits[first:index]
            literals = frozenset([literal for _, literal in own])
            if not literals.isdisjoint(self._launches):
                self._filter = RepeatFilter()
                if self._drops_repeats:
                    hits[index:] = [hit for hit in self._scan(chunk) if hit[0] > end]
                    self._drops_repeats = False
            elif may_skip and literals and start > rereading_until:
                if self._is_repeat(cursor, start, raw, literals):
                    may_stop = _HEADER in raw or self._repeats_in_a_row > _REPEATS_FOLLOWED
                    if not following or parser.stop_following(may_stop):
                        following = False
                        continue
                elif not following and _HEADER not in raw:
                    header = chunk.rfind(_HEADER, max(cursor.end, start - _REACH), start)
                    if header >= 0:  # a traceback began like the routine ones, but is new
                        done = _line_at(chunk, cursor.end, header, has_returns)[0]
                        index = bisect_left(hits, (done + 1, ""))
                        following, rereading_until = True, start
                        continue
            if raw == FILLER:
                continue
            if start > cursor.end + 1:
                parser.counter.add(chunk, cursor.end, start, cursor.offset)
            cursor.move(start, end)
            parser.read_line(cursor, literals)
            following = parser.needs_next_line

    def _is_repeat(self, cursor: Cursor, start: int, raw: bytes, literals: frozenset[str]) -> bool:
        label = cursor.label_at(start)
        may_drop = literals.isdisjoint(self._markers)  # each marker must be seen, to keep its chunk
        is_repeat = self._filter.is_repeat(raw, label.process if label else None, may_drop)
        self._repeats += is_repeat
        self._repeats_in_a_row = self._repeats_in_a_row + 1 if is_repeat else 0
        return is_repeat


def _line_at(chunk: bytes, floor: int, at: int, has_returns: bool) -> tuple[int, int]:
    """The start and end of the message that holds the offset `at`, from `floor` on."""
    if floor < at - _REACH:
        floor = at - _REACH
    start = chunk.rfind(b"\n", floor, at) + 1 or floor
    end = chunk.find(b"\n", at, at + _REACH)
    if end < 0:
        end = min(len(chunk), at + _REACH)
    if has_returns:
        start = chunk.rfind(b"\r", start, at) + 1 or start
        if (early := chunk.find(b"\r", at, end)) >= 0:
            end = early
    return start, end


def unwrapped(event: Event) -> Event:
    """An exception that was stored whole, as the reader gives it where a log prints it."""
    if not (isinstance(event, Raised) and CARRIER.search(event.text, 0, 400)):
        return event
    message = Chunk(event.text.partition("\n")[2].encode(errors="replace"))
    inner = LogReader(ScanLiterals()).read("", [message]).events
    raised = next((e for e in reversed(inner) if isinstance(e, Raised) and e.frames), None)
    if raised is None:
        return event
    links = (replace(link, file=event.file, line=None) for link in raised.chain)
    chain = (*event.chain, replace(event, chain=(), carries=True), *links)
    return replace(
        event, text=raised.text, exception=raised.exception, frames=raised.frames, chain=chain
    )
