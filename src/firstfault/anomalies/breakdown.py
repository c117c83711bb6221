"""Where the ranks' time goes in their recent steps, and where it went before a slowdown."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from firstfault.model.frames import is_user_code
from firstfault.model.report import Frame
from firstfault.model.trends import INNERMOST, ChangePoint, Period, RankTrend, Rhythm, Steps

_MOST_OF = 0.55  # of the extra time, for a function to be named
_FREQUENT, _LEAST_LONG = 1 / 12, 4  # long steps that come so often are part of the job's rhythm
_MOST_COMPARED = 8  # ranks, for the place where the time goes

Places = Mapping[tuple[int, Frame], float]  # seconds of a step, by depth and frame


class Breakdown:
    """One rank's steps in some periods, with or without the long ones."""

    def __init__(self, trend: RankTrend, *periods: Period, with_long: bool) -> None:
        self.trend = trend
        self.parts: list[Steps] = [each.usual for each in periods]
        self.parts += [each.long for each in periods if with_long]
        self.step = self.share("seconds", "steps")

    def total(self, name: str) -> float:
        """The sum of a field of `Steps`."""
        return float(sum(getattr(part, name) for part in self.parts))

    def share(self, name: str, of: str = "sampled") -> float:
        whole = self.total(of)
        return self.total(name) / whole if whole else 0.0

    def own(self) -> float:
        """The share of its time in which it surely waited neither for ranks nor for its GPU."""
        return self.not_waiting() - self.share("native")

    def not_waiting(self) -> float:
        return 1 - self.share("waits")

    def unevenness(self) -> float:
        """By how much of a step its work varies while its wait varies the other way.

        That marks ranks which take turns to be late. A slow network, or steps that are long on all
        ranks at once, give 0.
        """
        work, wait, both = (self.share(f"pair_{n}", "pairs") for n in ("work", "wait", "product"))
        return float(max(work * wait - both, 0.0) ** 0.5 / (work + wait)) if work > 0 else 0.0

    def rows(self, activity: str | None) -> list[tuple[tuple[int, Frame], float]]:
        """Frames with their seconds of a step: all but waits, or the lines of one activity."""
        rows = [row for part in self.parts for row in part.places]
        if activity:
            lines = (row for part in self.parts for row in part.lines)
            rows = [(number, 0, seconds) for number, what, seconds in lines if what == activity]
        frames, sampled = self.trend.frames, self.total("sampled")
        return [
            ((depth, frames[number]), seconds / sampled * self.step)
            for number, depth, seconds in rows
            if 0 <= number < len(frames) and sampled
        ]


def places(ranks: Sequence[Breakdown], activity: str | None = None) -> Places:
    """The mean of the first few ranks' `rows`."""
    ranks, found = ranks[:_MOST_COMPARED], defaultdict[tuple[int, Frame], float](float)
    for key, seconds in (row for each in ranks for row in each.rows(activity)):
        found[key] += seconds / len(ranks)
    return found


class Hotspot(NamedTuple):
    """The calls that lead to where extra time goes, outermost first."""

    calls: tuple[Frame, ...]
    seconds: float  # of a step, at the innermost of the user's lines
    otherwise: float  # what it is compared with takes so long there
    is_one_line: bool  # the extra time is in the last of `calls` itself

    def is_distinct(self, was: float, step: float) -> bool:
        """Whether it is why a `step` is longer than it `was`, and not a part of a general rise."""
        is_one_piece = self.is_one_line or self.seconds >= 2 * self.otherwise
        is_most = self.seconds - self.otherwise >= (step - was) / 2
        return (is_one_piece and is_most) or self.seconds / step >= 2 * self.otherwise / was

    @property
    def location(self) -> Frame | None:
        return next(filter(is_user_code, reversed(self.calls)), None)


def hotspot(slow: Places, usual: Places, extra: float) -> Hotspot | None:
    """The innermost function that takes most of the `extra` seconds, with its dearest line."""
    functions: dict[tuple[int, str, str], dict[Frame, float]] = defaultdict(dict)
    for key in sorted({*slow, *usual}):
        depth, frame = key
        functions[depth, frame.file, frame.function][frame] = slow.get(key, 0) - usual.get(key, 0)
    chosen: dict[int, tuple[float, Frame]] = {}
    for (depth, _, _), lines in functions.items():
        line = max(lines, key=lines.__getitem__)
        more = max(lines[line], sum(lines.values()))
        if more > _MOST_OF * extra:
            chosen[depth] = max(chosen.get(depth, (0.0, line)), (more, line))
    calls = [(depth, line) for depth, (_, line) in sorted(chosen.items())]
    if not calls:
        return None
    key = next((each for each in reversed(calls) if is_user_code(each[1])), calls[-1])
    lines_only = tuple(dict.fromkeys(line for _, line in calls))
    return Hotspot(lines_only, slow.get(key, 0.0), usual.get(key, 0.0), INNERMOST in chosen)


class JobSteps:
    """The ranks' recent steps and, if `is_changed`, those before their slowdown."""

    def __init__(
        self, timed: Sequence[tuple[RankTrend, Rhythm]], *, is_changed: bool, is_one: bool = False
    ) -> None:
        """With `is_one`, the steps before a slowdown count as recent, if all ranks have had it."""
        changes = [(each, own.change) for each, own in timed if own.change and is_changed]
        with_long = 2 * sum(change.measure == "all" for _, change in changes) > len(changes)
        with_long = with_long or _are_long_steps_routine([own.recent for _, own in timed])
        self.rhythm = timed[0][1]
        is_one = is_one and all(own.change for _, own in timed)
        self.now = [
            Breakdown(each, own.recent, own.change.before, with_long=with_long)
            if is_one and own.change
            else Breakdown(each, own.recent, with_long=with_long)
            for each, own in timed
        ]
        self.before = {
            each.rank: Breakdown(each, change.before, with_long=with_long)
            for each, change in changes
        }
        in_order = sorted((change for _, change in changes), key=lambda each: each.time)
        self.change: ChangePoint | None = in_order[len(in_order) // 2] if in_order else None
        self.step = median(each.step for each in self.now)
        self.was = median([each.step for each in self.before.values()] or [self.step])
        self.extra = self.step - self.was

    def gain(self, now: Breakdown, share: Callable[[Breakdown], float]) -> float:
        """The seconds by which something has grown in a rank's step; 0 if its past is unknown."""
        before = self.before.get(now.trend.rank)
        return share(now) * now.step - share(before) * before.step if before else 0.0

    def grown(self, activity: str, part: float) -> list[Breakdown]:
        """The ranks on which an activity has grown by this part of the extra time."""
        gains = ((each, self.gain(each, lambda own: own.share(activity))) for each in self.now)
        return [each for each, gain in gains if gain >= part * self.extra]

    def earlier(self, ranks: Sequence[Breakdown]) -> list[Breakdown]:
        return [self.before[each.trend.rank] for each in ranks if each.trend.rank in self.before]


def _are_long_steps_routine(periods: Sequence[Period]) -> bool:
    """Whether the long steps belong to the training itself, and are no evaluation or saving."""
    if any(each.long.save + each.long.eval > each.long.sampled / 5 for each in periods):
        return False
    usual, long = periods[0].usual, periods[0].long
    is_frequent = long.stretches >= _FREQUENT * (usual.stretches + long.stretches)
    return long.stretches >= _LEAST_LONG and (is_frequent or long.seconds >= usual.seconds)
