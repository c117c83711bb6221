"""Sample where a rank's time goes, a few times in each step."""

from __future__ import annotations

import gc
import re
import sys
import time
from functools import lru_cache
from itertools import count
from typing import Any, Iterator, Optional, Tuple

from . import collectives, stacks, steps, threads

_Frames = Tuple[Tuple[str, int, str], ...]
# What the thread does and what for, the user's own frames, and the innermost of all.
Place = Tuple[str, Optional[str], _Frames, _Frames]

_SAMPLES_A_STEP = 4
# Samples come ever less often, as a job that has run for long can wait longer for an answer.
_SHORTEST_PERIOD, _LONGEST_PERIOD, _PERIODS_SO_FAR = 0.025, 0.25, 600
_MOST_KNOWN = 512
_LATE = 0.002  # a sample that comes later than this has waited for the GIL
_MOST_USER_FRAMES = 8
_GOLDEN = 0.6180339887
_COMPILER_FILES = ("/_dynamo/convert_frame.py", "/_inductor/compile_fx.py", "/triton/compiler/")
_SAVING = re.compile(
    r"(?:^|_)(?:save|ckpt)(?:_(?!for_backward)|$)|(?:write|dump|store)_(?:checkpoint|state|snap)"
)
_EVALUATING = re.compile(
    r"(?:^|_)(?:eval|evaluate|evaluation|val|valid|validate|validation|test|predict)(?:_|$)"
)
_BOTH = re.compile(r"train|(?:^|_)log(?:_|$)")  # `train_and_evaluate`, `_maybe_log_save_evaluate`


def pauses() -> Iterator[float]:
    """The pauses between samples, in periods.

    They vary by a whole period, so that samples keep time neither with steps nor micro-batches.
    """
    return (0.5 + number * _GOLDEN % 1 for number in count())


class Profiler:
    """Gathers samples of the working thread between two reports."""

    def __init__(self, sampler: threads.Sampler) -> None:
        self._sampler = sampler
        self._samples: list[tuple[float, float, int]] = []  # time, weight and number of the place
        self._places: dict[Place, int] = {}
        self._known: dict[object, Place] = {}  # by stack
        self._started = self._last = self._due = time.monotonic()
        self._period, self._pauses = _SHORTEST_PERIOD, pauses()
        self._full_collections = 0
        self._last_end: tuple[int, float] | None = None
        self._step = 0.0
        self._collectives = 0
        self._is_on_gpu = False
        self._spinning = threads.SpinCheck()

    @property
    def is_on(self) -> bool:
        """Whether the rank has made a first step."""
        return self._last_end is not None

    def next_pause(self) -> float:
        """The seconds until the next sample is due."""
        pause = self._period * next(self._pauses)
        self._due = time.monotonic() + pause
        return pause

    def sample(self) -> None:
        """Take one sample, which stands for the time since the last."""
        now = time.monotonic()
        sample = self._sampler.glance(follows_backward=self._is_on_gpu)
        key = *sample.stack, sample.sync
        place = self._known.get(key) or self._known.setdefault(key, place_of(sample))
        # A collection holds the GIL, so it shows only as a sample that comes late.
        if now - self._due > _LATE and self._has_collected():
            place = ("own", "gc", *place[2:])
        elif self._is_on_gpu and place[0] == "own" and self._spinning.is_running(sample.thread):
            place = ("native", *place[1:])
        number = self._places.setdefault(place, len(self._places))
        self._samples.append((now, now - self._last, number))
        self._last = now

    def _has_collected(self) -> bool:
        """Whether the garbage collector has made a full pass since the last call."""
        before, self._full_collections = self._full_collections, gc.get_stats()[-1]["collections"]
        return bool(before != self._full_collections)

    def report(self, group: str, entered: int) -> dict[str, Any]:
        """The steps and samples since the last call.

        Until an optimizer is seen to step, the collectives that a `group` has `entered` stand in.
        """
        counter, now = steps.counter, time.monotonic()
        ends = [counter.ends.popleft() for _ in range(len(counter.ends))]
        if not counter.phase and entered != self._collectives:
            ends, self._collectives = [(entered, now)], entered
        if self._last_end is None:
            self._started = self._last = now
        elif ends and ends[-1][0] > self._last_end[0]:
            self._step = (ends[-1][1] - self._last_end[1]) / (ends[-1][0] - self._last_end[0])
        self._last_end = ends[-1] if ends else self._last_end
        step = max(self._step, now - self._last_end[1]) if self._last_end else 0.0
        periods = step / _SAMPLES_A_STEP, (now - self._started) / _PERIODS_SO_FAR, _SHORTEST_PERIOD
        self._period = min(max(periods), _LONGEST_PERIOD)
        if len(self._known) > _MOST_KNOWN or self._is_on_gpu != collectives.uses_cuda():
            self._known, self._is_on_gpu = {}, collectives.uses_cuda()
        self._has_collected()
        samples, places, self._samples, self._places = self._samples, list(self._places), [], {}
        return {"phase": counter.phase or group, "ends": ends, "samples": samples, "places": places}


def place_of(sample: threads.Sample) -> Place:
    """Whether the thread waits or does work of its "own", what that is for, and where."""
    stack, own = sample.stack, []
    activity, is_waiting = None, sample.sync is not None or stacks.may_launch_collectives(stack)
    for frame in stack:
        is_own, shown, blocks = _meaning(frame[0], frame[2])
        if is_own:
            own.append(frame)
        # An evaluation stays one while it waits for its loader.
        activity = activity or shown
        is_waiting = is_waiting or blocks
    if activity == "data" and stacks.waits_for_loader(stack):
        activity = "loader"
    if sample.sync and not (sample.sync == "wait" or collectives.uses_cuda()):
        is_waiting = False  # `.item()` waits for nothing on a CPU
    return (
        "waits" if is_waiting else "own",
        activity,
        tuple(own[-_MOST_USER_FRAMES:]),
        tuple(stack[-1:]),
    )


@lru_cache(maxsize=4096)
def _meaning(file: str, function: str) -> tuple[bool, str | None, bool]:
    """Whether a function is the user's, what it is for, and whether it waits for other ranks."""
    stack = [(file, 0, function)]
    is_own, name, activity = stacks.has_user_code(stack), function.lower(), None
    if any(part in file for part in _COMPILER_FILES):
        activity = "compile"
    elif file.endswith(stacks.LOADER):
        activity = "data"
    elif _BOTH.search(name):
        pass
    elif _SAVING.search(name) or (is_own and name.endswith("checkpoint")):
        activity = "save"
    elif _EVALUATING.search(name) or file.endswith("/evaluation_loop.py"):
        activity = "eval"
    return is_own, activity, stacks.blocking_call(stack) is not None


def child_processes() -> list[int]:
    """The pids of the processes that multiprocessing has started, as for a DataLoader."""
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return sorted(filter(None, (getattr(each._popen, "pid", None) for each in children)))
