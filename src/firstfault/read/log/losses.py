"""Find a printed training loss that turns NaN or infinite and stays so.

Losses may fill a log, so only the last few of each chunk are read. Where they end badly, the place
at which they turned is found by bisection.
"""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

import stringzilla

from firstfault.model.chunks import Chunk
from firstfault.model.events import Process
from firstfault.model.logs import LastLosses, NonFiniteLoss
from firstfault.model.report import QUOTE_LIMIT, Evidence
from firstfault.read.log.cursor import Cursor
from firstfault.read.log.prefixes import filled_from
from firstfault.read.log.progress import NOT_TRAINING, printed_step
from firstfault.read.log.sampling import process_of

_VALUE = (
    rb"""['"]?\)?(?: *(?:[:=]|->) *| +)[\['"(]{0,2}(?:tensor\(\[?|np\.float\d\d\()?"""
    rb"(?P<value>[-+]?(?:(?:nan|inf(?:inity)?)(?![a-z_-])|\d*\.?\d+(?:e[-+]?\d+)?))"
)
_LINE_END = re.compile(rb"[\r\n]")  # a bar is drawn again after a carriage return
_LOSS = re.compile(rb"loss(?:es)?(?P<suffix>[_/.-][\w/.-]{1,40}| \(\w{1,12}\)| value)?" + _VALUE)
_PREFIX = re.compile(rb"(?:(?<![\w=:])[a-z]+[ .]{1,2})?[a-z0-9_/.-]*$")
# As in "Validation: loss 2.1", but not in a metric's, a host's or a file's name.
_VALIDATION_HEADING = re.compile(rb"(?<![\w./-])" + NOT_TRAINING.pattern + rb"[ :\])|]")
_GRADIENT_NORM = re.compile(rb"grad[ _]norm" + _VALUE)
_MEGATRON = re.compile(rb"skipped iterations: +(\d+) \| number of nan iterations: +(\d+)")
# Words that make it a record, a setting or a count.
_OTHER_THAN_LOSS = re.compile(
    rb"(?<![a-z])(?:best|min|max|lowest|prev[a-z]*|init[a-z]*|target|scal(?:e|er|ed|ing)|weights?"
    rb"|coeff?|thresh[a-z]*|clip|limit|count|nan|packet)(?![a-z])"
)
_WHOLE_LOSS = re.compile(rb"(?:train(?:ing)?|total|lm|step|batch|avg|mean|running|[\W_])*")
_SKIPS = re.compile(rb"skip(?!ped iterations: +0)(?!\w*\W{1,3}(?:0|false))|overflow")
_RICH_BAR = "━━━".encode()
_WORDS = (b"nan", b"NaN", b"Nan", b"NAN", b"inf", b"Inf")

_TAIL, _LONGEST_LINE = 8192, 4000  # bytes
_FEW, _MANY = 12, 128  # losses: enough to tell how a stretch ends, and to follow each rank
_LASTING, _LASTING_SKIPS = 3, 30  # a scaler may skip a step for each halving of its scale
_FAR_APART = 20  # steps, over which two losses are enough
_MOST_LAUNCHES = 64


class _Loss(NamedTuple):
    """The training loss on one line."""

    name: bytes  # without the word itself
    value: str | None  # "NaN" or "infinite"; None for a finite one


class _Printed(NamedTuple):
    """A loss, and where it stands."""

    loss: _Loss
    process: Process
    cursor: Cursor
    start: int
    end: int

    @property
    def offset(self) -> int:
        return self.cursor.offset + self.start

    @property
    def line(self) -> bytes:
        return self.cursor.chunk[self.start : self.end]

    def step(self) -> int | None:
        """The step on its own line, or else the last one before it, as on Trainer's bar."""
        own = printed_step(self.line)
        before = self.cursor.chunk[max(0, self.start - _TAIL // 4) : self.end]
        return printed_step(before) if own is None else own


class _Stretch(NamedTuple):
    """A part of a chunk, which ends with a line that speaks of a loss."""

    cursor: Cursor
    start: int
    end: int


def has_non_finite_loss(text: bytes) -> bool:
    """Whether the last 8 kB of the text show a training loss that is NaN or infinite."""
    return _has_non_finite(text[-_TAIL:], _MANY)


def _has_non_finite(text: bytes, among_last: int) -> bool:
    view = stringzilla.Str(text)
    if not any(view.contains(word) for word in _WORDS):
        return False
    last = islice(_losses_backward(text, 0, len(text)), among_last)
    return any(loss.value for loss, _, _ in last)


class LossTracker:
    """Follows the losses of one file, and tells how they end in each launch."""

    def __init__(self, file: str, owner: Process) -> None:
        self._file, self._owner = file, owner
        self._found: deque[LastLosses] = deque(maxlen=_MOST_LAUNCHES)
        self._recent: deque[_Stretch] = deque(maxlen=_LASTING + 1)
        self._turn: list[_Stretch] = []  # the one in which the loss turned, after the one before it

    def add(self, chunk: Chunk, offset: int, line: int, launches: Sequence[int]) -> None:
        """Take the next chunk, in which launches begin at these positions."""
        cursor, start = Cursor(chunk, offset, line), 0
        for end in launches[-_MOST_LAUNCHES:]:
            self._add(cursor, start, end)
            self._end_launch()
            start = end
        self._add(cursor, start, len(chunk.text))

    def finish(self) -> list[LastLosses]:
        self._end_launch()
        return list(self._found)

    def _add(self, cursor: Cursor, start: int, end: int) -> None:
        last = _end_of_last_loss(cursor.chunk, start, end)
        if last is None:
            return
        self._recent.append(stretch := _Stretch(cursor, start, last))
        if not self._ends_badly(stretch):
            self._turn = []
        elif not self._turn:
            self._turn = list(self._recent)[-2:]

    def _end_launch(self) -> None:
        if not self._recent:
            return
        cursor, start, end = self._recent[-1]
        lasting: tuple[NonFiniteLoss, ...] = ()
        if has_non_finite_loss(cursor.chunk[max(start, end - _TAIL) : end]):
            printed = {each.offset: each for each in (*self._at_turn(), *self._last(self._recent))}
            lasting = tuple(_lasting([printed[at] for at in sorted(printed)], self._file))
        self._found.append(LastLosses(cursor.offset + end - 1, lasting))
        self._recent.clear()
        self._turn = []

    def _ends_badly(self, stretch: _Stretch) -> bool:
        """Whether some process has no finite loss among the last few."""
        cursor, start, end = stretch
        start = max(start, end - _TAIL)
        if not _has_non_finite(cursor.chunk[start:end], _FEW):
            return False
        series = _series(self._last([_Stretch(cursor, start, end)], _FEW))
        return any(all(each.loss.value for each in own) for own in series)

    def _at_turn(self) -> list[_Printed]:
        """The losses around the place from which they end badly."""
        if not self._turn:
            return []
        *before, (cursor, start, end) = self._turn
        places = range(start, end, _TAIL // 8)
        turn = bisect_left(
            places, True, key=lambda at: self._ends_badly(_Stretch(cursor, start, at))
        )
        beyond = _LINE_END.search(cursor.chunk, start + (turn + 1) * places.step, end)
        return self._last([*before, _Stretch(cursor, start, beyond.start() if beyond else end)])

    def _last(self, stretches: Sequence[_Stretch], most: int = _MANY) -> list[_Printed]:
        """The last losses of these stretches, in the order of the file."""
        found = (
            _Printed(loss, self._process(cursor, start, end), cursor, start, end)
            for cursor, low, high in reversed(stretches)
            for loss, start, end in _losses_backward(cursor.chunk, low, high)
        )
        return list(islice(found, most))[::-1]

    def _process(self, cursor: Cursor, start: int, end: int) -> Process:
        line = cursor.messages(start, cursor.chunk[start:end].decode(errors="replace"))[-1]
        return filled_from(process_of(line)[0], self._owner)


def _end_of_last_loss(text: bytes, start: int, end: int) -> int | None:
    """The end of the last line that may hold a loss. `bytes.rfind` would slow the whole scan."""
    view, at = stringzilla.Str(text), start - 1
    for word, reach in ((b"loss", end), (b"Loss", end), (b"LOSS", _TAIL)):
        at = max(at, view.rfind(word, max(at + 1, end - reach), end))
    if at < start:
        return None
    line_end = text.find(b"\n", at, min(end, at + _LONGEST_LINE))
    return min(end, at + _LONGEST_LINE) if line_end < 0 else line_end


def _losses_backward(text: bytes, low: int, high: int) -> Iterator[tuple[_Loss, int, int]]:
    """The losses in `text[low:high]`, the last first, each with the start and end of its line."""
    lowered = text[low:high].lower().replace(b"\r", b"\n")
    start, misses = len(lowered), 0
    while misses < _MANY and (at := lowered.rfind(b"loss", 0, start)) >= 0:
        floor = max(0, at - _LONGEST_LINE)
        start = lowered.rfind(b"\n", floor, at) + 1 or floor
        line = lowered[start : at + _LONGEST_LINE].partition(b"\n")[0]
        loss = _loss_on(line)
        misses = 0 if loss else misses + 1
        if loss:
            yield loss, low + start, low + start + len(line)


def _loss_on(line: bytes) -> _Loss | None:
    """The training loss on a line in lower case: the whole loss, or else the worst of its terms."""
    terms = []
    for found in _LOSS.finditer(line):
        before = line[: found.start()]
        prefix = _PREFIX.search(before[-60:])
        name = (prefix[0] if prefix else b"") + (found["suffix"] or b"")
        is_validation = NOT_TRAINING.search(name) or (
            b"train" not in name and _VALIDATION_HEADING.search(before)
        )
        if is_validation or _OTHER_THAN_LOSS.search(name):
            continue
        loss = _Loss(name.rpartition(b" ")[2], _kind(found["value"]))
        if _WHOLE_LOSS.fullmatch(loss.name):
            # Trainer leaves NaN out of the mean that it prints.
            is_filtered = not loss.value and float(found["value"]) == 0 and _has_nan_norm(line)
            return _Loss(loss.name, "NaN" if is_filtered else loss.value)
        terms.append(loss)
    if terms:
        return _Loss(terms[0].name, next((each.value for each in terms if each.value), None))
    if counts := _MEGATRON.search(line):  # it prints no loss unless that is above 0
        is_nan = int(counts[2]) > 0 or (int(counts[1]) == 0 and _has_nan_norm(line))
        return _Loss(b"", "NaN") if is_nan else None
    return None


def _kind(value: bytes) -> str | None:
    return "NaN" if b"nan" in value else "infinite" if b"inf" in value else None


def _has_nan_norm(line: bytes) -> bool:
    norm = _GRADIENT_NORM.search(line)
    return norm is not None and b"nan" in norm["value"]


def _series(printed: Iterable[_Printed]) -> list[list[_Printed]]:
    """The losses by process and name. The terms count only where no whole loss is printed."""
    series: dict[tuple[Process, bytes], list[_Printed]] = {}
    for each in printed:
        series.setdefault((each.process, each.loss.name), []).append(each)
    whole = [own for (_, name), own in series.items() if _WHOLE_LOSS.fullmatch(name)]
    return whole or list(series.values())


def _lasting(printed: Sequence[_Printed], file: str) -> Iterator[NonFiniteLoss]:
    """Each series of losses that has been non-finite for long enough at its end."""
    series = _series(printed)
    # A closing summary, such as Trainer's mean of the whole run, is no sign of recovery.
    regular = (each for own in series if len(own) >= _LASTING for each in own)
    last_finite = max((each.offset for each in regular if not each.loss.value), default=-1)
    for own in series:
        turn = max((at + 1 for at, each in enumerate(own) if not each.loss.value), default=0)
        bad, good = own[turn:], own[turn - 1] if turn else None
        if good is None and _RICH_BAR in own[-1].line:  # in a file, it is drawn only at its end
            is_believed = True
        elif good is None:  # it may be a warning, printed only when a loss is bad
            is_believed = _is_lasting([each for each in bad if each.offset > last_finite])
        else:
            is_current = own[-1] in printed[-_FEW * len(series) :]
            is_believed = is_current and _is_lasting(bad)
        if not is_believed:
            continue
        since = bad[0].step()
        if good is None and since is None and all(each.loss.value != "NaN" for each in bad):
            continue  # a setting, or the value that a variable starts with
        if since == bad[-1].step():  # buffered lines, which stand after a later step's bar
            since = None
        yield NonFiniteLoss(
            bad[0].offset,
            str(bad[0].loss.value),
            bad[0].process,
            since,
            good.step() if good and since is not None else None,
            _quote(bad[0], file),
            _quote(bad[-1], file),
        )


def _is_lasting(bad: Sequence[_Printed]) -> bool:
    """Whether these are too many to be one bad batch, or the steps that a scaler skips."""
    steps = [printed_step(each.line) for each in bad]
    known = sorted({step for step in steps if step is not None})
    # A bar is drawn again, and several ranks print the same step.
    count = sum(step is None or step != before for before, step in pairwise([None, *steps]))
    span = known[-1] - known[0] if known else 0
    if any(_SKIPS.search(each.line.lower()) for each in bad[-_LASTING:]):
        return count >= _LASTING_SKIPS or (count >= _LASTING and span >= _LASTING_SKIPS)
    return count >= _LASTING or span >= _FAR_APART


def _quote(printed: _Printed, file: str) -> Evidence:
    text = printed.line.decode(errors="replace").strip()[:QUOTE_LIMIT]
    return Evidence(file, printed.cursor.line_at(printed.start), text, printed.process.rank)
