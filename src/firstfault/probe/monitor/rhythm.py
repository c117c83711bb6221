"""Keep a bounded history of one rank's steps, with where their time went."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterable, Sequence, Tuple

from . import slowdown
from .thinning import thin

if TYPE_CHECKING:
    from .slowdown import Slowdown

Frame = Tuple[str, int, str]
Sums = Dict[Any, float]

_LONG = 1.5  # times the usual step: one with an evaluation, a checkpoint or a hiccup in it
_USUAL_OF = 15  # steps, whose median is the usual one
_SHORTEST_WINDOW, _LONGEST_WINDOW, _WINDOWS_SO_FAR = 0.5, 10.0, 60
_MOST_WINDOWS = 96
_MOST_PLACES, _PLACES_SHOWN, _LINES_SHOWN, _LEAST_SHARE = 64, 28, 6, 0.01
_RECENT = 600.0
_DOUBT = 0.25  # the variance of a sampled wait's length, in squared periods
_INNERMOST = 99  # as a depth: the time is in the line itself, and in no Python that it calls


class StepSums:
    """Sums over some steps. model/trends.py describes the numbers."""

    def __init__(self, parts: Iterable[StepSums] = ()) -> None:
        self.numbers: Sums = defaultdict(int)
        self.places: Sums = defaultdict(int)  # seconds within each frame and depth, but for waits
        self.lines: Sums = defaultdict(int)  # seconds of a wait or activity, at the user's lines
        self.longest = 0.0
        self._is_waiting, self._resumptions = False, 0  # of work after a wait, within one step
        for part in parts:
            self.add(part)

    def add(self, other: StepSums) -> None:
        for own, given in zip(self._tables, other._tables):
            for key, value in given.items():
                own[key] += value
        self.longest = max(self.longest, other.longest)

    @property
    def _tables(self) -> tuple[Sums, Sums, Sums]:
        return self.numbers, self.places, self.lines

    def add_sample(self, weight: float, place: Sequence[Any]) -> None:
        state, activity, own, leaf = place
        numbers = self.numbers
        numbers["samples"] += 1
        numbers["sampled"] += weight
        self._resumptions += self._is_waiting and state == "own" and not _is_update(leaf)
        self._is_waiting = state != "own"
        if state != "own":
            numbers[state] += weight
        if activity:
            numbers[activity] += weight
        if state != "waits":
            for depth, frame in (*enumerate(own), *((_INNERMOST, each) for each in leaf)):
                self.places[frame, depth] += weight
        if own and (activity or state == "waits"):
            self.lines[own[-1], activity or state] += weight

    def close(self, steps: int, seconds: float) -> None:
        """Make the samples so far those of one timed stretch, which is one step where possible."""
        numbers, self.longest = self.numbers, seconds
        numbers.update(steps=steps, stretches=1, seconds=seconds, squares=seconds**2 / steps)
        numbers["compilations"] = int("compile" in numbers)
        if steps == 1 and numbers["samples"] >= 2:
            share = (numbers["waits"] + numbers["native"]) / numbers["sampled"]
            wait, samples = share * seconds, numbers["samples"]
            # Samples measure one long wait well. Many short ones they measure as by chance, or
            # up to twice as badly where they keep time with them.
            doubt = _DOUBT + 2 * self._resumptions * samples / (samples - 1)
            noise = doubt * (seconds / samples) ** 2
            # Their covariance shows a rank that is late in some steps, and waits in others.
            numbers.update(pairs=1, pair_work=seconds - wait, pair_wait=wait)
            numbers["pair_product"] = (seconds - wait) * wait + noise

    def trim(self) -> None:
        for table in (self.places, self.lines):
            for key in _largest(table)[_MOST_PLACES:] if len(table) > _MOST_PLACES else ():
                del table[key]

    def document(self, index: Callable[[Frame], int]) -> dict[str, Any]:
        least = _LEAST_SHARE * self.numbers["sampled"]

        def rows(table: Sums, most: int) -> list[tuple[int, object, float]]:
            keys = (key for key in _largest(table)[:most] if table[key] >= least)
            return [(index(key[0]), key[1], _rounded(table[key])) for key in keys]

        numbers = {**self.numbers, "longest": self.longest, "squares": 0}
        tables = {
            "places": rows(self.places, _PLACES_SHOWN),
            "lines": rows(self.lines, _LINES_SHOWN),
        }
        found = {**{name: _rounded(value) for name, value in numbers.items()}, **tables}
        return {name: value for name, value in found.items() if value}


def _is_update(leaf: Sequence[Frame]) -> bool:
    """Whether the innermost frame updates the weights, which comes after a step's last wait."""
    return any("/torch/optim/" in file or file.endswith("/clip_grad.py") for file, _, _ in leaf)


def _largest(table: Sums) -> list[Any]:
    return sorted(table, key=table.__getitem__, reverse=True)


def _rounded(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.5g}")


class Window:
    """Consecutive steps, with the long ones summed apart from the usual ones."""

    def __init__(self, start: float, count: int, parts: Sequence[Window] = ()) -> None:
        self.start, self.count = start, count  # the time and the count of steps before its first
        self.usual: StepSums = StepSums(each.usual for each in parts)
        self.long: StepSums = StepSums(each.long for each in parts)
        self.has_passed: bool = any(each.has_passed for each in parts)  # of a slowdown that is over

    @property
    def seconds(self) -> float:
        return self.usual.numbers["seconds"] + self.long.numbers["seconds"]

    def document(self, index: Callable[[Frame], int]) -> dict[str, Any]:
        return {"usual": self.usual.document(index), "long": self.long.document(index)}


def joined(windows: Sequence[Window]) -> Window:
    window = Window(windows[0].start, windows[0].count, windows)
    window.usual.trim()
    window.long.trim()
    return window


class RhythmMeter:
    """Turns a rank's reports of steps and samples into windows, and finds when they got slower."""

    def __init__(self, phase: int | str = "") -> None:
        self.phase = phase  # an optimizer's number, or the group whose collectives stand in
        self.windows: list[Window] = []  # the last is still open
        self.last_end: tuple[int, float] | None = None
        self._step = StepSums()  # the one that has not ended
        self._lengths: deque[float] = deque(maxlen=_USUAL_OF)
        self._slowdown: Slowdown | None = None
        self._before: Window | None = None  # kept whole, since old windows are merged
        self._summary: tuple[dict[str, Any], Window] | None = None
        self._summarised: object = None

    def take(self, report: dict[str, Any]) -> None:
        """Take in a report of the rank's `Profiler`."""
        places = [
            (state, activity, [*map(tuple, own)], [*map(tuple, leaf)])
            for state, activity, own, leaf in report["places"]
        ]
        samples, at = report["samples"], 0
        for count, time in [*report["ends"], (None, float("inf"))]:
            while at < len(samples) and samples[at][0] <= time:
                self._step.add_sample(samples[at][1], places[samples[at][2]])
                at += 1
            if count is not None:
                self._end_step(count, time)
        self._step.trim()

    def count(self, **numbers: float) -> None:
        """Add other readings to the step that is under way."""
        for name, value in numbers.items():
            self._step.numbers[name] += value

    def _end_step(self, count: int, time: float) -> None:
        step, self._step = self._step, StepSums()
        previous, self.last_end = self.last_end, (count, time)
        if previous is None or count <= previous[0] or time <= previous[1]:
            return
        steps, seconds = count - previous[0], time - previous[1]
        step.close(steps, seconds)
        self._lengths.append(seconds / steps)
        usual = sorted(self._lengths)[len(self._lengths) // 2]
        windows = self.windows
        if not windows or windows[-1].seconds >= self._window_length(time):
            windows.append(Window(previous[1], previous[0]))
            thin(windows, _MOST_WINDOWS, lambda each: each.start, joined)
        part = windows[-1].long if seconds / steps > _LONG * usual else windows[-1].usual
        part.add(step)
        part.trim()

    def _window_length(self, now: float) -> float:
        share = (now - self.windows[0].start) / _WINDOWS_SO_FAR
        return min(max(share, _SHORTEST_WINDOW), _LONGEST_WINDOW)

    def document(
        self, index: Callable[[Frame], int], clock: float, *, is_final: bool
    ) -> dict[str, Any] | None:
        """The rank's `rhythm` in the node's file. `clock` turns a monotonic time into the date."""
        if not (self.windows and self.last_end):
            return None
        stage = self.last_end if is_final else self.windows[-1].start
        if self._summary is None or stage != self._summarised:
            self._summary, self._summarised = self._summarise(), stage
        numbers, recent = self._summary
        found = {"counts_steps": isinstance(self.phase, int), "steps": self.last_end[0], **numbers}
        found.update(time=round(self.last_end[1] + clock, 2), recent=recent.document(index))
        if self._slowdown and self._before:
            start, count, measure = self._slowdown
            found["change"] = {"time": round(start + clock, 2), "steps": count, "measure": measure}
            found["change"]["before"] = self._before.document(index)
        return found

    def _summarise(self) -> tuple[dict[str, Any], Window]:
        """The step times, and the recent steps: those since the slowdown, or since the warm-up."""
        windows = self.windows
        if self._slowdown and self._before:
            after = self._since(self._slowdown.start)
            if slowdown.has_passed(self._before, after, self._slowdown.measure):
                self._slowdown = self._before = None
                for each in after[:-1]:
                    each.has_passed = True
        known = [each for each in windows if not each.has_passed]
        steady = slowdown.after_warm_up(known)
        if self._slowdown is None or self._slowdown.measure != "usual":
            found = slowdown.find(steady)
            is_new = found and (self._slowdown is None or found.measure == "usual")
            if found and is_new and not slowdown.is_return(known, found):
                before = [each for each in steady if each.start < found.start]
                self._slowdown, self._before = found, joined(before)
        if self._slowdown:
            recent: Sequence[Window] = self._since(self._slowdown.start)
        else:
            recent = slowdown.with_like_ones(known, steady) or windows
        latest, best = slowdown.latest_step(windows), slowdown.best_step(windows)
        numbers = {"step": _rounded(latest), "best": _rounded(min(best, latest))}
        return numbers, joined(slowdown.last(recent, _RECENT, stretches=200, long=3))

    def _since(self, time: float) -> list[Window]:
        return self.windows[max(bisect([each.start for each in self.windows], time) - 1, 0) :]

    def history(self, clock: float) -> list[tuple[float, int, float]]:
        """For each window: its time, the count before it, and the seconds of a usual step."""
        return [
            (round(each.start + clock, 2), each.count, _rounded(slowdown.latest_step([each])))
            for each in self.windows
        ]
