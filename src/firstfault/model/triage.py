"""What `triage` concludes. Field names are the keys of the JSON, so they never change."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from firstfault.model.report import (
    SCHEMA,
    Action,
    Category,
    Confidence,
    Evidence,
    Frame,
    Outcome,
    Skipped,
    plain,
)

Standing = Literal["exclude", "suspect", "watch"]


@dataclass(frozen=True)
class TriagedJob:
    """One job, and the verdict on its last launch."""

    name: str
    paths: tuple[str, ...]  # `explain` on these gives the whole diagnosis
    outcome: Outcome
    ended: bool
    cause_id: str | None = None
    confidence: Confidence | None = None
    ranks: tuple[int, ...] = ()  # where the failure began
    hosts: tuple[str, ...] = ()
    world_size: int | None = None
    seconds: float | None = None
    recovered: bool = False  # an earlier launch failed, and the last one went on
    anomalies: tuple[str, ...] = ()  # their ids


@dataclass(frozen=True)
class Failure:
    """Jobs that failed in the same place, with the same words but for numbers and hosts."""

    title: str
    jobs: tuple[str, ...]  # the other fields are those of the first
    location: Frame | None = None
    evidence: Evidence | None = None


class TimeLost(NamedTuple):
    """How long failed jobs had run. Checkpoints may have saved a part of it."""

    seconds: float = 0
    jobs: int = 0  # those whose logs have time stamps
    rank_seconds: float = 0  # a job of unknown size counts as one rank


@dataclass(frozen=True)
class CauseCount:
    """The jobs that one cause ended or stalled."""

    id: str
    category: Category
    title: str
    action: Action
    jobs: int
    inferred: int = 0  # of those, the ones in which it is only likely
    time_lost: TimeLost = TimeLost()  # noqa: RUF009 - a tuple cannot change
    failures: tuple[Failure, ...] = ()


class EarlierCause(NamedTuple):
    """A cause of launches after which their jobs were started again."""

    id: str
    title: str
    launches: int


class HostFault(NamedTuple):
    """One incident. It may have ended several jobs at once."""

    cause_id: str
    jobs: tuple[str, ...]
    time: str | None
    evidence: Evidence | None


@dataclass(frozen=True)
class BlamedHost:
    """A host on which infrastructure faults began. docs/triage.md gives the rules."""

    name: str
    standing: Standing
    faults: tuple[HostFault, ...]
    jobs_seen: int  # the jobs in which the logs show it at all


@dataclass(frozen=True)
class Triage:
    """The verdict on many jobs."""

    causes: tuple[CauseCount, ...] = ()
    time_lost: TimeLost = TimeLost()  # noqa: RUF009
    earlier: tuple[EarlierCause, ...] = ()
    hosts: tuple[BlamedHost, ...] = ()
    exclude: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    jobs: tuple[TriagedJob, ...] = ()
    skipped: tuple[Skipped, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The document that `--format json` prints."""
        return {"schema": SCHEMA, **plain(self)}
