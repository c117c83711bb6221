"""Choose the ranks whose history a report plots, and find where each anomaly began."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from statistics import median_low
from typing import get_args

from firstfault.model.plots import Curve, Onset, Plot, Quantity
from firstfault.model.report import Diagnosis
from firstfault.model.trends import RankHistory
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.state import ProcessState
from firstfault.read.run_folder.trends import histories

_MOST_NAMED, _MOST_OTHERS = 4, 64
_STANDS_OUT = 1.1  # times the median
_HOLDERS = ("rank", "workers", "gpu")
_SLOWNESS = ("slow-rank", "job-slowed-down")


def plots_of(state: AttemptState, diagnosis: Diagnosis) -> tuple[Plot, ...]:
    """A plot of the step time and of each kind of memory that has a history."""
    members = {each.process.rank: each for each in state.ranks if each.process.rank is not None}
    ranks = sorted(members)
    named = ranks if len(ranks) <= _MOST_NAMED else _notable(members, diagnosis)[:_MOST_NAMED]
    stride = math.ceil(len(ranks) / _MOST_OTHERS) | 1  # an even one may meet only local rank 0
    spread = set(ranks[::stride])
    nodes = {members[rank].node for rank in (*named, *spread)}
    # After an elastic restart, a rank's number is also in the history of the node that it left.
    found = [
        each
        for node in sorted(nodes)
        for each in histories(state, [node])
        if (each.rank in spread or each.rank in named) and members[each.rank].node == node
    ]
    times = [row[0] for each in found for row in (*each.steps, *each.memory)]
    if not times or (start := min(times)) == max(times):
        return ()
    counts_steps = any(each.rhythm and each.rhythm.counts_steps for each in members.values())
    world_size, plots = max(state.world_size or 0, len(ranks)), []
    for quantity in get_args(Quantity):
        if quantity == ("collective" if counts_steps else "step"):
            continue
        curves = (Curve(each.rank, _points(each, quantity, start)) for each in found)
        if drawn := sorted(
            each for each in curves if any(value > 0 for _, value in each.points[1:])
        ):
            onset = next(_onsets(quantity, members, diagnosis, start), None)
            plot = Plot(quantity, tuple(drawn), tuple(named), world_size, max(times) - start, onset)
            plots.append(plot)
    return tuple(plots)


def _notable(members: dict[int, ProcessState], diagnosis: Diagnosis) -> list[int]:
    """The first rank of each finding, those that hold unusually much, and the findings' others."""
    blamed = [each.ranks for each in (diagnosis.cause, *diagnosis.anomalies) if each]
    largest = []
    for holder in _HOLDERS:
        held = {rank: getattr(each.memory, holder) for rank, each in members.items() if each.memory}
        if held and max(held.values()) > _STANDS_OUT * median_low(held.values()):
            largest.append(max(held, key=held.__getitem__))
    order: list[Sequence[int]] = [*(each[:1] for each in blamed), largest, *blamed]
    return [*dict.fromkeys(rank for some in order for rank in some if rank in members)]


def _points(history: RankHistory, quantity: str, start: float) -> tuple[tuple[float, float], ...]:
    if quantity in _HOLDERS:
        column = 1 + _HOLDERS.index(quantity)
        return tuple((row[0] - start, row[column]) for row in history.memory)
    return tuple((time - start, seconds) for time, _, seconds in history.steps)


def _onsets(
    quantity: str, members: dict[int, ProcessState], diagnosis: Diagnosis, start: float
) -> Iterator[Onset]:
    """When each of the report's anomalies began in this quantity, if it was not always there."""
    for anomaly in diagnosis.anomalies:
        times = []
        if anomaly.id in _SLOWNESS and quantity not in _HOLDERS and anomaly.since_step is not None:
            rhythms = (each.rhythm for each in members.values())
            times = [each.change.time for each in rhythms if each and each.change]
        elif anomaly.id == "memory-growing":
            memories = filter(None, (members[rank].memory for rank in anomaly.ranks))
            times = [
                each.time for own in memories for each in own.growth if each.holder == quantity
            ]
        if times:
            yield Onset(median_low(times) - start, anomaly.since_step)
