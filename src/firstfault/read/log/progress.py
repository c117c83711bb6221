"""Count the lines between the messages: those that show work, and other ordinary output.

These lines are most of a log, so a long stretch is estimated from three samples.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

from firstfault.model.events import FilePosition

_SAMPLE, _SHORT_STRETCH = 1024, 8  # bytes; samples
_LONG_CHUNK = 512 << 10
_NUMBERED = rb"""[ :=|#\[('"]{1,10}\d[^\r\n]*"""
# One pattern a word: each starts with a literal, which `re` finds ten times as fast as a choice.
_WORDS = {
    b"loss": rb"""loss['"]?[ :=]{1,4}\d[^\r\n]*""",
    b"it/s": rb"it/s(?<![a-z]it/s)[^\r\n]*",
    b"s/it": rb"s/it(?<![a-z]s/it)[^\r\n]*",
    b"step": rb"step(?:" + _NUMBERED + rb"|/s|(?<=s/step))",
    b"iter": rb"iter(?:ation)?" + _NUMBERED,
    b"epoch": rb"epoch" + _NUMBERED,
    b"batch": rb"batch(?:" + _NUMBERED + rb"|/s|(?<=s/batch))",
    b"update": rb"update" + _NUMBERED,
    b'"post ': rb'"post [^\r\n"]{1,200}" 200',  # a server answers; its health checks prove less
}
_FINDERS = [(word, re.compile(pattern).findall) for word, pattern in _WORDS.items()]
COUNTER_NAMES = ("epoch", "step", "iteration", "iter", "batch")  # the coarsest first
_NAMED_COUNTER = re.compile(
    rb"(?i)(?<![a-z_])(?:global_)?(%b)['\"]?(?:[:=]? +|[ :=/\[#]{1,3})(\d{1,12}(?:\.\d+)?)"
    % "|".join(COUNTER_NAMES).encode()
)
_STEP = re.compile(
    rb"(?<![a-z_])(?:(global|total|optim[a-z]*|update|train(?:ing)?|cur(?:rent)?)[_ ])?"
    rb"(?:step|ite?r|iteration|it(?=['\"=]|\W{1,9}\d+/\d)|num_updates)['\"]?[ :=\[#(]{1,12}"
    rb"(\d{1,3}(?:,\d{3})+|\d{1,12})(?!\.?\d|e[-+]?\d| ?m?s\b(?!/)|%)"
)
# What makes the word a unit or a setting: "ms/step 12", "per iteration: 3", "--warmup-step 500".
_BEFORE_NO_STEP = re.compile(
    rb"(?:(?:\bm?s|sec|time|tokens|samples)/|\w-|(?:per|max|warmup|every|micro|job|time) |--)$"
)
_BAR = re.compile(
    rb"(?:\d%\|[^|]*\| *(?P<count>\d{1,12})/(?P<total>\d{1,12})|(?<![\w.])(?P<bare>\d{1,12})it)"
    rb" \[[\d:]+[<,][^\]]*?(?:(?:it|batch|step|iter)\w*/s|s/(?:it|batch|step))(?P<postfix>.*)"
)
_TRAINING_BAR = re.compile(rb"train|step|iter|loss|epoch\W{0,2}\d+(?![\d%])")
_UNNAMED_BAR = re.compile(rb"(?:^|[\]\d]:|\]|\dz)[\s\d]*$")  # at most a launcher's label
NOT_TRAINING = re.compile(
    rb"(?<![a-z])(?:e?val(?:id|idat[a-z]+|uat[a-z]+)?|test(?:ing)?|sanity|predict[a-z]*)(?![a-z])"
)
_PREPARING = re.compile(rb"load(?:ing|ed)|download|generating|tokeniz|fetching|sampling")
_DENSE = 400  # bytes to a line of progress, past which no other word can add much

# Lines of stacks, of launchers' summaries and of libraries, which a failing job prints too.
_REPORT = re.compile(
    rb'NCCL |frame #|File "|0x[\da-f]{4}|wandb:|srun: |slurmstepd|(?:time|_file|traceback) *: '
)
_INDENTED = re.compile(rb"(?:\s*\d+: |\[\w+\]: ?)?\s\s")
_NOT_LETTERS = bytes(each for each in range(256) if not bytes([each]).isalpha())
# A clock and a process's number also rise from line to line, as does the count of a retry.
_NO_COUNTER = re.compile(
    rb"\d+[-/]\d\d[-/]\d+|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|^\s*\d+: "
    rb"|(?i:rank|pid|gpu|cuda|worker|process|node)\W{0,3}\d+(?:/\d+)?"
)
_RETRY = re.compile(rb"(?i)retry|attempt|wait|sleep|fail|error")
_NUMBER = re.compile(rb"(\d{1,12})(\.\d+(?:e[-+]?\d+)?|\s?/\s?\d+)?")
_RISES, _MOST_SHAPES, _LONGEST_LINE = 3, 256, 300
_FIRST_LINES, _LETTERS, _HEAD_BYTES, _RELAUNCH_WITHIN = 3, 10, 4096, 8192
_PHRASE = re.compile(rb"[^\d\r\n]{14,80}")


def is_progress(text: str) -> bool:
    """Whether a line shows work by its words alone."""
    return _by_words(text[:_LONGEST_LINE].encode(errors="replace")) > 0


def last_counters(text: bytes) -> dict[str, float]:
    """The last value that the text gives for each of `COUNTER_NAMES`."""
    return {name.lower().decode(): float(value) for name, value in _NAMED_COUNTER.findall(text)}


def printed_step(text: bytes) -> int | None:
    """The last number of a training step that the text shows, by name or as a bar's count."""
    lines = (line[:1000] for line in reversed(text.lower().splitlines()))
    unnamed: dict[int, int] = {}  # the last count of each bar with no name, by its total
    for line in lines:
        if (step := _named_step(line)) is not None:
            return step if b"loss" in line or not unnamed else unnamed[max(unnamed)]
        bar = _BAR.search(line) if b" [" in line else None
        name = line[: bar.start()] if bar else b""
        if bar is None or NOT_TRAINING.search(name) or _PREPARING.search(name):
            continue
        count = int(bar["count"] or bar["bare"])
        if _TRAINING_BAR.search(name) or b"loss" in bar["postfix"]:
            return count
        if _UNNAMED_BAR.search(name) and b"\x1b[a" not in bar["postfix"]:
            # Trainer names neither its training bar nor the shorter one of an evaluation.
            unnamed.setdefault(int(bar["total"] or 0), count)
    return unnamed[max(unnamed)] if unnamed else None


def _named_step(line: bytes) -> int | None:
    """The step that a line in lower case names. A global step wins over the step in an epoch."""
    steps = [
        each
        for each in _STEP.finditer(line)
        if not _BEFORE_NO_STEP.search(before := line[: each.start()])
        if before.endswith(b" at ") or not NOT_TRAINING.search(before)
    ]
    best = min(steps, key=lambda each: each[1] != b"global", default=None)
    return int(best[2].replace(b",", b"")) if best else None


def _by_words(sample: bytes) -> int:
    sample = sample.lower()
    most = 0
    for word, find_all in _FINDERS:
        if word in sample:
            most = max(most, len(find_all(sample)))
            if most * _DENSE > len(sample):
                break
    return most


class OutputCounter:
    """How much of a file so far is progress, in any format, and how much is other output."""

    def __init__(self) -> None:
        self.progress = self.output = 0
        self.start_ups: list[FilePosition] = []  # where the file's first lines stand again
        self._shapes: dict[bytes, tuple[list[tuple[bytes, bytes]], int]] = {}
        self._first_phrases: dict[bytes, int] = {}  # each with its offset
        self._failed_at: int | None = None

    def position(self, offset: int) -> FilePosition:
        return FilePosition(offset, self.progress, self.output)

    def learn_first_lines(self, head: bytes) -> None:
        """Keep a phrase of each of the file's first lines, which a relaunch would print again."""
        lines, start = head[:_HEAD_BYTES].splitlines(), head[: _HEAD_BYTES * 8]
        start = start.partition(b"Traceback")[0]
        plain = (each for each in lines if not (_REPORT.search(each) or _by_words(each)))
        for line in plain:
            phrase = max(_PHRASE.findall(line), key=len, default=b"")
            if b"Traceback" in line or len(self._first_phrases) == _FIRST_LINES:
                break
            # What each of several ranks prints, a late one may print after another's failure.
            if len(phrase.translate(None, _NOT_LETTERS)) >= _LETTERS and start.count(phrase) == 1:
                self._first_phrases[phrase] = start.find(phrase)

    def note_failure(self, offset: int) -> None:
        self._failed_at = offset

    def add(self, text: bytes, start: int, end: int, offset: int) -> None:
        """Count `text[start:end]`. `text` begins at this `offset` of its file."""
        if self._failed_at is not None:
            self._look_for_relaunch(text, start, end, offset)
        if end - start <= 2 * _SAMPLE:
            self._count(text[start:end], 1)
        elif end - start > _SHORT_STRETCH * _SAMPLE or not _is_native_stack(text, start, end):
            middle = (start + end - _SAMPLE) // 2
            self._count(text[start : start + _SAMPLE], 1)
            self._count(text[middle : middle + _SAMPLE], (end - start) // _SAMPLE - 2)
            self._count(text[end - _SAMPLE : end], 1)

    def add_uneventful(self, text: bytes, offset: int) -> None:
        """Count a whole chunk that holds no message. One sample is enough for a long one."""
        if len(text) < _LONG_CHUNK or self._failed_at is not None:
            self.add(text, 0, len(text), offset)
        else:
            middle = len(text) // 2
            self._count(text[middle : middle + _SAMPLE], len(text) // _SAMPLE)

    def _look_for_relaunch(self, text: bytes, start: int, end: int, offset: int) -> None:
        assert self._failed_at is not None
        limit = self._failed_at + _RELAUNCH_WITHIN - offset
        earlier = (each for each, at in self._first_phrases.items() if at < self._failed_at)
        found = (text.find(each, start, min(end, limit)) for each in earlier)
        at = min((each for each in found if each >= 0), default=None)
        if at is not None:
            self.start_ups.append(self.position(offset + at))
        if at is not None or end >= limit:
            self._failed_at = None

    def _count(self, sample: bytes, times: int) -> None:
        worded = _by_words(sample)
        own_lines = sample.count(b"\n") - sample.count(b" NCCL INFO ")
        if worded * _DENSE > len(sample) and worded * 2 > own_lines:
            self.progress += worded * times
            return
        rising = other = 0
        for line in sample.splitlines():
            if line and not _REPORT.search(line):
                shape = line[:_LONGEST_LINE].translate(None, _NOT_LETTERS)
                rises = self._rises(line, shape)
                rising += _RISES if rises == _RISES else rises > _RISES
                other += len(shape) > 2 and not _INDENTED.match(line)
        progress = max(worded, rising)
        self.progress += progress * times
        self.output += max(0, other - progress) * times

    def _rises(self, line: bytes, shape: bytes) -> int:
        """How often a counter has risen in lines of this shape; 0 if it has not in this one.

        The counter must stand beside a measurement that varies, or be so many out of a total.
        """
        if (b"." not in line and b"/" not in line) or _RETRY.search(shape):
            return 0
        numbers = _NUMBER.findall(_NO_COUNTER.sub(b"", line[:_LONGEST_LINE]))
        if len(self._shapes) >= _MOST_SHAPES:
            self._shapes.clear()
        earlier, rises = self._shapes.get(shape, ([], 0))
        pairs = list(zip(earlier, numbers, strict=False))
        counted = [
            new
            for old, new in (pairs if len(set(shape)) > 1 else pairs[:1])
            if old[1] == new[1] and b"." not in new[1] and int(new[0]) > int(old[0])
        ]
        is_measured = any(old != new and b"." in new[1] for old, new in pairs)
        has_risen = any(is_measured or total for _, total in counted)
        self._shapes[shape] = numbers, rises + has_risen
        return rises + 1 if has_risen else 0


def progress_in(text: bytes) -> int:
    """The lines of progress in a text, roughly."""
    counter = OutputCounter()
    counter.add(text, 0, len(text), 0)
    return counter.progress


def progress_after(text: str, numbers: Sequence[int], first_line: int) -> dict[int, int]:
    """For each of these lines of a text, in rising order, the lines of progress that follow it."""
    data, counter = text.encode(errors="replace"), OutputCounter()
    starts = [0, *accumulate(len(line) + 1 for line in data.split(b"\n"))]
    offsets = [*(starts[number - first_line] for number in numbers), len(data)]
    before = {}
    for number, (start, end) in zip(numbers, pairwise(offsets), strict=True):
        before[number] = counter.progress
        counter.add(data, start, end, 0)
    return {number: counter.progress - progress for number, progress in before.items()}


def _is_native_stack(text: bytes, start: int, end: int) -> bool:
    """Whether a stretch is one C++ stack. In a storm of timeouts, every rank prints one."""
    last_line = max(start, text.rfind(b"\n", start, end - 1))
    return (
        text.find(b"frame #", start, start + 40) >= 0 and text.find(b"frame #", last_line, end) >= 0
    )
