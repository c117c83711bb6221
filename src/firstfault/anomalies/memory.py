"""Warn of memory that grows towards its limit, and say what took the memory before a kill."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from firstfault.anomalies.step_numbers import step_at
from firstfault.model.anomalies import ObservedAnomaly
from firstfault.model.report import Evidence, Finding
from firstfault.model.trends import Growth, Memory, RankTrend, Trends
from firstfault.model.words import duration, name_ranks, size

_HORIZON = 3 * 24 * 3600.0  # growth that takes longer to reach the limit is no alarm
# A cache that fills looks like a leak, so a running job is watched for as long as it can afford.
_PATIENCE, _LONGEST_PATIENCE = 1 / 40, 1800.0
_LEAST_SPIKE = 256 << 20
_HOLDERS = {"rank": "{}", "workers": "the loader workers of {}", "gpu": "the GPU of {}"}
_KILLS = ("host-oom-kill", "killed-by-sigkill", "loader-worker-killed")


class _Leak(NamedTuple):
    """One holder's growth, with the seconds until nothing is left."""

    trend: RankTrend
    memory: Memory
    growth: Growth
    left: float

    @property
    def now(self) -> int:
        return int(getattr(self.memory, self.growth.holder))

    @property
    def fact(self) -> Evidence:
        growth = self.growth
        who = _HOLDERS[growth.holder].format(f"rank {self.trend.rank}")
        now = max(self.now, growth.start + growth.rate * growth.seconds if self.now == 0 else 0)
        rise = f"from {size(growth.start)} to {size(now)} in {duration(growth.seconds)}"
        text = f"{who} grew {rise}, lately by {size(60 * growth.rate)} a minute"
        return Evidence(self.trend.file, None, text, self.trend.rank)


def _leaks(ranks: Sequence[RankTrend]) -> list[_Leak]:
    """Each steady growth, the nearest to its limit first. A node's ranks share its RAM."""
    found = [
        (each, each.memory, growth)
        for each in ranks
        if each.memory
        for growth in each.memory.growth
        if growth.rate > 0
    ]
    rates: dict[str, float] = defaultdict(float)
    for trend, _, growth in found:
        rates[trend.file] += growth.rate * (growth.holder != "gpu")

    def left(trend: RankTrend, memory: Memory, growth: Growth) -> float:
        if growth.holder == "gpu":
            return max(memory.gpu_capacity - memory.gpu, 0) / growth.rate
        return trend.node_memory.free / rates[trend.file] if trend.node_memory else math.inf

    leaks = (_Leak(*each, left(*each)) for each in found)
    return sorted(leaks, key=lambda each: (each.left, -each.growth.rate))


def growing_memory(trends: Trends, *, is_compiling: bool) -> ObservedAnomaly | None:
    """The job's `memory-growing`, if it has one."""
    # Each compilation keeps its code, so only growth that cannot wait is news then.
    is_last_chance = trends.has_ended and not is_compiling
    leaks = [each for each in _leaks(trends.ranks) if each.left <= _HORIZON]
    if not any(
        is_last_chance or each.growth.seconds >= min(_PATIENCE * each.left, _LONGEST_PATIENCE)
        for each in leaks
    ):
        return None
    worst = leaks[0]
    is_gpu, node = worst.growth.holder == "gpu", worst.trend.node_memory
    leaks = _main_ones([each for each in leaks if (each.growth.holder == "gpu") == is_gpu])
    limit = f"the GPU's {size(worst.memory.gpu_capacity)}"
    if node and not is_gpu:
        limit = f"the {'limit' if node.is_cgroup else 'RAM'} of {size(node.limit)}"
    verb = "would have reached" if trends.has_ended else "reaches"
    outlook = f"At this rate it {verb} {limit} in about {duration(worst.left)}."
    variant = None if worst.growth.holder == "rank" else worst.growth.holder
    return _of_leaks("memory-growing", variant, leaks, trends, outlook=outlook)


def _main_ones(leaks: Sequence[_Leak]) -> list[_Leak]:
    """The leaks without those that are small beside the largest."""
    largest = max(each.growth.rate for each in leaks)
    return [each for each in leaks if each.growth.rate >= largest / 5 or each is leaks[0]]


def _of_leaks(
    cause: str, variant: str | None, leaks: Sequence[_Leak], trends: Trends, **values: str
) -> ObservedAnomaly:
    growth, rhythm = leaks[0].growth, leaks[0].trend.rhythm
    return ObservedAnomaly(
        cause,
        variant,
        {"rate": f"{size(60 * growth.rate)} a minute", **values},
        tuple(each.trend.rank for each in leaks),
        tuple(each.trend.host for each in leaks),
        evidence=tuple(each.fact for each in leaks[:2]),
        since_step=step_at(growth.time, growth.steps, rhythm, trends.printed),
    )


def before_kill(cause: Finding, trends: Trends) -> ObservedAnomaly | None:
    """What took the RAM on the node of a killed process, as a variant of `host-oom-kill`.

    It is None where the readings do not speak for a lack of memory.
    """
    own = (each for each in trends.ranks if each.rank in cause.ranks or each.host in cause.hosts)
    victim = next(own, None) if cause.id in _KILLS else None
    if victim is None or (node := victim.node_memory) is None:
        return None
    ranks = [each for each in trends.ranks if each.file == victim.file]
    held = [(each, each.memory) for each in ranks if each.memory]
    total = sum(memory.rank + memory.workers for _, memory in held)
    # The last reading is up to two seconds old.
    was_short = node.free <= node.limit / 20 + node.fall
    if not held or not (was_short or cause.id == _KILLS[0] or _has_doubled(victim)):
        return None
    text = f"the job held {size(total)} there, and {size(node.free)} of {size(node.limit)} was left"
    room = Evidence(victim.file, None, f"at the last reading on {victim.host}, {text}")
    leaks = [each for each in _leaks(ranks) if each.growth.holder != "gpu"]
    leaked = sum(each.growth.rate * each.growth.seconds for each in leaks)
    jumped = [(each, own) for each, own in held if own.jump >= max(_LEAST_SPIKE, total / 10)]
    if leaked >= max(total / 5, sum(own.jump for _, own in jumped)):
        found = _of_leaks(_KILLS[0], "leak", _main_ones(leaks), trends)
        return found._replace(evidence=(*found.evidence, room))
    if jumped:
        trend, memory = max(jumped, key=lambda each: each[1].jump)
        rise = f"{size(memory.jump)} in the last {duration(memory.jump_seconds)}"
        fact = Evidence(trend.file, None, f"{name_ranks([trend.rank])} grew by {rise}", trend.rank)
        who = tuple(each.rank for each, _ in jumped)
        return ObservedAnomaly(_KILLS[0], "spike", {}, who, (victim.host,), evidence=(fact, room))
    if was_short and total < (node.limit - node.free) / 2:
        return ObservedAnomaly(_KILLS[0], "neighbour", hosts=(victim.host,), evidence=(room,))
    variant = None if was_short else "sudden"
    return ObservedAnomaly(_KILLS[0], variant, {}, cause.ranks, (victim.host,), evidence=(room,))


def _has_doubled(rank: RankTrend) -> bool:
    """Whether it grew steadily to twice its size. A limit that we cannot see may have killed it."""
    growths = rank.memory.growth if rank.memory else ()
    return any(each.holder != "gpu" and each.rate * each.seconds >= each.start for each in growths)
