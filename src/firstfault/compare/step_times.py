"""The seconds that a job's steps take, as printed or measured, and whether they have grown."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median, quantiles

from firstfault.compare.profile import Pace
from firstfault.model.grouped import grouped
from firstfault.model.trends import RankTrend
from firstfault.read.log import clock
from firstfault.read.log.prefixes import Line
from firstfault.read.log.progress import last_counters

_NUMBER = r"(?P<number>\d{1,9}(?:\.\d+)?)"
_STATED = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?<![\d.]){_NUMBER} ?(?:(?P<unit>m?s)/(?:it|step|batch)|(?P<rate>it|steps?|batch)/s)",
        r"(?:(?:step|iter(?:ation)?|batch)[ _/-]?time|time[ _/](?:per[ _])?(?:step|iter(?:ation)?))"
        rf"(?:[ _]?\(?(?P<stated>m?s)\)?)?['\"]?[ :=]+{_NUMBER} ?(?P<unit>ms)?",
    )
)
# Bars that count something else than training steps.
_OTHER_WORK = re.compile(r"(?i)load|fetch|map|tokeniz|filter|generat|resolv|eval|valid|test|sav")
_FRACTION = re.compile(r":\d\d[.,](\d+)")
_FEWEST, _SLOWER, _NOTICEABLE = 5, 1.25, 0.02  # steps; a factor; seconds
_COARSE = 10  # seconds that must lie between two stamps that have no fraction
Slowdown = tuple[float, float]  # a step's seconds in the slowest good run, and in the bad one
_Series = Mapping[str, Sequence[float]]


class StepTimes:
    """Collects one series of step times for each wording of a line of progress."""

    def __init__(self) -> None:
        self.series: dict[str, list[float]] = defaultdict(list)
        self._last: dict[str, tuple[float, float]] = {}  # its time and its step

    def add(self, line: Line, wording: str, *, is_step: bool) -> None:
        text = line.text[:600]
        if _OTHER_WORK.search(re.split(r"[\d:]", text, maxsplit=1)[0]):
            return
        if (seconds := _stated(text)) is not None:
            self.series[f"stated {wording.replace('it/s', 's/it')}"].append(seconds)
        elif is_step and line.stamp:
            self._measure(text, line.stamp, f"stamped {wording}")

    def _measure(self, text: str, stamp: str, name: str) -> None:
        """Add the time from the last such line to this one, over the steps between them."""
        counters = last_counters(text.encode(errors="replace"))
        step = next(
            (counters[each] for each in ("step", "iteration", "iter") if each in counters), None
        )
        if step is None or (now := clock.seconds(stamp)) is None:
            return
        fraction = _FRACTION.search(stamp)
        now += float(f"0.{fraction[1]}") if fraction else 0
        then, earlier = self._last.setdefault(name, (now, step))
        if step > earlier and now - then > (0 if fraction else _COARSE):
            self.series[name].append((now - then) / (step - earlier))
        elif step >= earlier and now >= then:
            return
        self._last[name] = now, step


def _stated(text: str) -> float | None:
    for pattern in _STATED:
        if (found := pattern.search(text)) and (number := float(found["number"])):
            parts = found.groupdict()
            is_in_ms = "ms" in (parts.get("unit"), parts.get("stated"))
            return 1 / number if parts.get("rate") else number / 1000 if is_in_ms else number
    return None


def measured_pace(ranks: Sequence[RankTrend]) -> dict[str, Pace]:
    """The pace that `run` measured, by whether it counted an optimizer's steps or collectives."""
    rhythms = [each.rhythm for each in ranks if each.rhythm]
    timed = [each for each in rhythms if each.recent.usual.stretches >= _FEWEST]
    return {
        "steps" if counts_steps else "collectives": Pace(
            median(each.recent.usual.seconds / max(each.recent.usual.steps, 1) for each in alike),
            median(each.best for each in alike),
        )
        for counts_steps, alike in grouped(timed, lambda each: each.counts_steps).items()
    }


def measured_slowdown(bad: Pace, goods: Sequence[Pace]) -> Slowdown | None:
    """The slowdown, if even the bad run's best steps took longer than a good run's usual ones."""
    before = max(each.usual for each in goods)
    return (before, bad.usual) if bad.best > before and _is_slower(before, bad.usual) else None


def printed_slowdown(bad: _Series, goods: Sequence[_Series]) -> Slowdown | None:
    """The slowdown in the bad run's longest series that a good run has too, if it is clear."""
    for name in sorted(bad, key=lambda name: -len(bad[name])):
        own = bad[name]
        others = [each[name] for each in goods if len(each.get(name, ())) >= _FEWEST]
        if len(own) < _FEWEST or not others:
            continue
        # A run that ended early is mostly warm-up, so it must be slower than the like part too.
        parts = [part for each in others for part in (each, each[: len(own)])]
        is_apart = quantiles(own)[0] > max(quantiles(part)[2] for part in parts)
        if is_apart and _is_slower(max(map(median, parts)), median(own)):
            return max(map(median, others)), median(own)
        break
    return None


def _is_slower(before: float, now: float) -> bool:
    return before > 0 and now >= before * _SLOWER and now - before >= _NOTICEABLE
