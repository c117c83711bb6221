"""How a job under `run` is doing. Field names are the keys of the JSON, so they never change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from firstfault.model.report import SCHEMA, Anomaly, Finding, RankGroup, Skipped, plain

JobState = Literal["starting", "running", "stalled", "ended"]


class Speed(NamedTuple):
    """The seconds that a step takes on the median rank: now, and at its best so far."""

    seconds: float
    best_seconds: float
    unit: str  # "step", or "collective" where no optimizer was seen


class MemoryUse(NamedTuple):
    """The bytes of one kind of memory on the median rank, and on the `rank` that holds most."""

    holder: str  # "rank", "workers" or "gpu"
    median: int
    most: int
    rank: int
    limit: int | None = None


class FreeMemory(NamedTuple):
    """The bytes of RAM that are left on the host which has least."""

    host: str
    free: int
    limit: int


@dataclass(frozen=True)
class Status:
    """One attempt of a job, as its run folder shows it now."""

    state: JobState
    folder: str
    attempt: int
    step: int | None = None
    seconds_since_progress: float | None = None
    speed: Speed | None = None
    exit_status: int | None = None
    world_size: int | None = None
    hosts: int = 0
    rank_groups: tuple[RankGroup, ...] = ()
    memory: tuple[MemoryUse, ...] = ()
    least_free_memory: FreeMemory | None = None
    anomalies: tuple[Anomaly, ...] = ()
    cause: Finding | None = None  # as `run` diagnosed a stall or a failure
    notes: tuple[str, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **plain(self)}
