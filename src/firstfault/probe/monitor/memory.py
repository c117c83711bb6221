"""Keep a bounded history of each rank's memory, and find steady growth in it."""

from __future__ import annotations

import time
from bisect import bisect, bisect_left
from collections import deque
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Sequence

from ..system import memory
from .hardware import Poller
from .thinning import thin

if TYPE_CHECKING:
    from .process import MonitoredProcess

HOLDERS = ("rank", "workers", "gpu")
_SHORTEST_PERIOD, _LONGEST_PERIOD, _PERIODS_SO_FAR = 0.5, 2.0, 60
_MOST_POINTS, _POINTS_SO_FAR, _LONGEST_POINT = 128, 60, 30.0
_LAST_READINGS = 8
_WALK_SHARE = 0.0002  # of the time, at most, goes to one rank's workers' page tables
_PARTS, _LEAST_PART = 4, 0.4  # each part of a steady rise has this much of its even share
_SAME_REST = 0.75  # of the present one
_LEAST_SECONDS, _LEAST_GROWTH = 5.0, 40 << 20  # an allocator alone may add less
_ESTABLISHED = 60.0  # seconds of steady growth, after which a short rest does not end it


class Point(NamedTuple):
    """The least and the most that each of `HOLDERS` had, from one time until the next point."""

    time: float
    steps: int
    lows: tuple[int, ...]
    highs: tuple[int, ...]


def _merged(points: Sequence[Point]) -> Point:
    first, second = points
    lows, highs = map(min, first.lows, second.lows), map(max, first.highs, second.highs)
    return Point(first.time, first.steps, tuple(lows), tuple(highs))


class MemoryHistory:
    """One rank's memory. A thread adds to it, so its list is replaced and never changed."""

    def __init__(self) -> None:
        self.points: list[Point] = []
        self.latest: deque[tuple[float, int]] = deque(maxlen=_LAST_READINGS)  # times and RAM
        self.now: tuple[int, ...] = ()
        self._growth: tuple[float, list[dict[str, Any]]] = (0.0, [])

    def add(self, now: float, steps: int, amounts: tuple[int, ...]) -> None:
        point, points = Point(now, steps, amounts, amounts), list(self.points)
        length = min((now - points[0].time) / _POINTS_SO_FAR, _LONGEST_POINT) if points else 0.0
        if points and now - points[-1].time < length:
            points[-1] = _merged([points[-1], point])
        else:
            points.append(point)
            thin(points, _MOST_POINTS, lambda each: each.time, _merged)
        self.latest.append((now, amounts[0] + amounts[1]))
        self.now, self.points = amounts, points

    def document(self, clock: float) -> dict[str, Any] | None:
        """The rank's `memory` in the node's file. `clock` turns a monotonic time into the date."""
        points, latest = self.points, list(self.latest)
        if not points:
            return None
        if self._growth[0] != points[-1].time:
            known = {each["holder"]: each for each in self._growth[1]}
            found = (
                steady_growth(points, at) or _continued(known.get(name), points, at)
                for at, name in enumerate(HOLDERS)
            )
            self._growth = points[-1].time, [each for each in found if each]
        growth = [{**each, "time": round(each["time"] + clock, 2)} for each in self._growth[1]]
        rises = ((b - a, end - start) for start, a in latest for end, b in latest if end >= start)
        rise, seconds = max(rises, key=lambda each: (each[0], -each[1]))
        jump = {"jump": rise, "jump_seconds": round(seconds, 1)}
        return {**dict(zip(HOLDERS, self.now)), **jump, "growth": growth}

    def history(self, clock: float) -> list[tuple[float, ...]]:
        """For each point: its time, and the most that each of `HOLDERS` had."""
        return [(round(each.time + clock, 2), *each.highs) for each in self.points]


def steady_growth(points: Sequence[Point], holder: int) -> dict[str, Any] | None:
    """The longest steady rise that lasts to the last point, while the job makes steps.

    It is judged by the least amounts, which a batch or a cache that is emptied does not raise.
    """
    # A last evaluation, or the exit, says nothing of what the steps do.
    stepping = [each for each in points if each.steps not in (0, points[-1].steps)][1:]
    lows = [each.lows[holder] for each in stepping]
    peak = 0
    for start, first in enumerate(stepping[:-_PARTS]):
        seconds = stepping[-1].time - first.time
        # A rise to where it has been before is one more tooth of a saw.
        rise = lows[-1] - max(lows[start], peak)
        peak = max(peak, lows[start])
        if seconds < _LEAST_SECONDS or lows[-1] - peak < _LEAST_GROWTH:
            return None
        if rise >= _LEAST_GROWTH and (rate := _steady_rate(stepping[start:], lows[start:])):
            if _has_slowed(stepping[: start + 1], lows, seconds / 4, rate):
                return None
            first = _onset(stepping[start:], lows[start:])
            seconds = round(stepping[-1].time - first.time, 1)
            found = {"holder": HOLDERS[holder], "time": first.time, "steps": first.steps}
            return {**found, "start": first.lows[holder], "rate": round(rate), "seconds": seconds}
    return None


def _onset(points: Sequence[Point], lows: Sequence[int]) -> Point:
    """Where a rise leaves the flat: the point from which it always keeps half its mean pace."""
    rate = (lows[-1] - lows[0]) / (points[-1].time - points[0].time)
    floors = [min(lows[at:]) - rate / 2 * each.time for at, each in enumerate(points)]
    return points[floors.index(min(floors))]


def _has_slowed(earlier: Sequence[Point], lows: Sequence[int], span: float, rate: float) -> bool:
    """Whether it rose much faster in both spans before, as a cache does that is nearly full."""
    times = [each.time for each in earlier]
    marks = [max(bisect(times, times[-1] - back * span) - 1, 0) for back in (2, 1, 0)]
    rises = (lows[end] - lows[start] for start, end in zip(marks, marks[1:]))
    return min(rises) > 1.5 * rate * span


def _continued(
    growth: dict[str, Any] | None, points: Sequence[Point], holder: int
) -> dict[str, Any] | None:
    """A long rise that was steady, for as long as its last eighth keeps half the pace."""
    if growth is None or growth["seconds"] < _ESTABLISHED:
        return None
    eighth = (points[-1].time - growth["time"]) / 8
    earlier, later = (
        [each.lows[holder] for each in points if 0 <= points[-1].time - back - each.time <= eighth]
        for back in (eighth, 0.0)
    )
    rise = min(later) - min(earlier, default=min(later))
    return growth if rise >= growth["rate"] * eighth / 2 else None


def _steady_rate(points: Sequence[Point], lows: Sequence[int]) -> float:
    """The bytes a second of the later half, if each part rose and made steps; otherwise 0."""
    end, length = points[-1].time, points[-1].time - points[0].time
    # The last part is short, so that a cache which has just filled up shows as flat.
    times = [end - length * share for share in (1.0, 0.75, 0.5, 0.3, 0.12)]
    marks = [
        max(at for at, each in enumerate(points) if each.time <= time + 1e-6) for time in times
    ]
    floors = [(points[at], min(lows[at:])) for at in (*marks, len(points) - 1)]
    rate = (floors[-1][1] - floors[0][1]) / length
    rose = [
        after.steps != before.steps
        and high - low >= _LEAST_PART * rate * (after.time - before.time)
        for (before, low), (after, high) in zip(floors, floors[1:])
    ]
    if not all(rose[:-1]):
        return 0.0
    # Readings that only scatter less than before raise the least amounts, but not the greatest.
    peak_rise = max(lows[marks[2] :]) - max(lows[: marks[2] + 1])
    if peak_rise < max(rate * length / 2, _LEAST_GROWTH) / 2:
        return 0.0
    if not (rose[-1] or _is_on_a_stair(points[marks[1] :], lows[marks[1] :], rate)):
        return 0.0
    return (floors[-1][1] - floors[2][1]) / (end - floors[2][0].time)


def _is_on_a_stair(points: Sequence[Point], lows: Sequence[int], rate: float) -> bool:
    """Whether it has rested about as long before, as an allocator does between two large blocks."""
    times = [each.time for each in points]
    floors = [*accumulate(reversed(lows), min)][::-1]

    def rests(start: int, end: int) -> bool:
        return floors[end] - floors[start] < _LEAST_PART * rate * (times[end] - times[start])

    since = next((at for at in range(len(times)) if rests(at, -1)), 0)
    ends = (bisect_left(times, time + _SAME_REST * (times[-1] - times[since])) for time in times)
    return any(rests(start, end) for start, end in enumerate(ends) if end <= since)


class MemoryPoller(Poller):
    """Reads the memory of `ranks`, which the monitor's loop sets, and what their node has left."""

    def __init__(self) -> None:
        super().__init__()
        self.ranks: list[MonitoredProcess] = []
        self.room: deque[memory.Room] = deque(maxlen=_LAST_READINGS)
        # For each worker: the bytes that it shares with its rank, and when to measure them again.
        self._shared: dict[int, tuple[int, float]] = {}

    def run(self) -> None:
        started = time.monotonic()
        while True:
            self.read()
            period = (time.monotonic() - started) / _PERIODS_SO_FAR
            time.sleep(min(max(period, _SHORTEST_PERIOD), _LONGEST_PERIOD))

    def read(self) -> None:
        ranks = self.ranks
        known: set[int] = set()
        for rank in (each for each in ranks if each.active):
            workers = rank.reported.get("children") or []
            known.update(workers)
            own = memory.held(rank.pid)
            theirs = sum(self._of_worker(pid, len(workers)) for pid in workers)
            gpu = rank.gpu.memory if rank.gpu and not rank.gpu.is_shared else 0
            if own:
                steps = rank.rhythm.last_end[0] if rank.rhythm.last_end else 0
                rank.memory.add(time.monotonic(), steps, (own, theirs, gpu))
        self._shared = {pid: each for pid, each in self._shared.items() if pid in known}
        # After a failure, the readings that led up to it are the ones to keep.
        if ranks and not any(each.failed for each in ranks):
            counter = ranks[0].oom_counter
            meminfo = memory.text(Path("/proc/meminfo"))
            self.room.append(memory.room(meminfo, counter.parents if counter else ()))

    def _of_worker(self, pid: int, workers: int) -> int:
        """A worker's own bytes. It copies its rank's pages as it touches them, and grows so."""
        held, started = memory.held(pid), time.monotonic()
        shared, due = self._shared.get(pid, (0, started))
        if held and started >= due:
            cpu = time.thread_time()
            shared = held - (memory.unshared(pid) or held)
            self._shared[pid] = shared, started + (time.thread_time() - cpu) * workers / _WALK_SHARE
        return max(held - shared, 0)

    def document(self) -> dict[str, Any] | None:
        """The node's `memory`: the least that was left in the last few readings, and its fall."""
        readings = list(self.room)
        if not readings:
            return None
        least, most = min(readings), max(readings)
        return {**least._asdict(), "fall": most.free - least.free}
