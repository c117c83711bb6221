"""What the monitors measured of a job over time."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec import MsgspecError, Struct
from msgspec.json import decode

from firstfault.model.observations import Observations
from firstfault.model.trends import RankHistory, RankTrend, Trends
from firstfault.probe.system.files import HISTORY
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.inspection import inspected
from firstfault.read.run_folder.state import Seconds


def trends(state: AttemptState) -> Observations:
    """The observations from which anomalies are found. They need no reading of the output."""
    ranks = [
        RankTrend(
            each.process.rank,
            (node := state.nodes[each.node]).host,
            each.file,
            each.rhythm,
            node.frames,
            each.memory,
            node.memory,
            each.throttled,
        )
        for each in state.ranks
        if each.process.rank is not None and (each.rhythm or each.memory)
    ]
    has_ended = state.all_exited or not any(each.active for each in state.ranks)
    # The tasks of a sweep are separate jobs, whose speeds say nothing of one another.
    if state.is_sweep:
        ranks = [each._replace(rhythm=None) for each in ranks]
    found = inspected(state)
    found.trends = Trends(sorted(ranks, key=lambda e: e.rank), state.printed, has_ended)
    return found


class _StoredRank(Struct):
    rank: int | None
    steps: list[tuple[Seconds, int, Seconds]]
    memory: list[tuple[Seconds, int, int, int]]


class _StoredHistory(Struct):
    skew: Seconds
    ranks: list[_StoredRank]


def histories(state: AttemptState, nodes: Iterable[str]) -> list[RankHistory]:
    """The histories of the ranks on these nodes, but for those that are missing or damaged."""
    found = []
    for name in nodes:
        path = Path(state.nodes[name].file).parents[1] / HISTORY / f"{name}.json"
        try:
            stored = decode(path.read_bytes(), type=_StoredHistory)
        except (OSError, MsgspecError):
            continue
        found += [
            RankHistory(
                each.rank,
                [(row[0] + stored.skew, *row[1:]) for row in each.steps],
                [(row[0] + stored.skew, *row[1:]) for row in each.memory],
            )
            for each in stored.ranks
            if each.rank is not None
        ]
    return found
