"""What the commands conclude. Field names are the keys of the JSON, so they never change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, NamedTuple

SCHEMA = 1
QUOTE_LIMIT = 500
WORKAROUND = "Workaround: "  # marks the last of a finding's fixes, when it cures nothing
RECOVERED = "recovered"  # names the inference that a restart got a failed job going again

Outcome = Literal["failed", "stalled", "no-failure"]
Confidence = Literal["confirmed", "likely", "unknown"]
Action = Literal["fix", "retry", "exclude-host", "investigate"]
Severity = Literal["error", "warning", "note"]
Part = Literal["origin", "victim", "silent", "undecided"]
Strength = Literal["stated", "structural", "circumstantial"]
ChangeKind = Literal[
    "package",
    "system",
    "code",
    "launch",
    "setting",
    "variable",
    "limit",
    "transport",
    "host",
    "step-time",
    "warning",
]
Category = Literal[
    "code",
    "data",
    "gpu-memory",
    "host-memory",
    "resource-limit",
    "storage",
    "environment",
    "launch-config",
    "network",
    "desync",
    "hardware",
    "numerics",
    "native-crash",
    "external",
    "unknown",
]


class Frame(NamedTuple):
    """A place in Python code."""

    file: str
    line: int
    function: str


class Evidence(NamedTuple):
    """A quoted line. `line` counts from 1, and is None where the input has no lines."""

    file: str
    line: int | None
    text: str
    rank: int | None = None
    before: tuple[str, ...] = ()  # the lines around it, nearest last and nearest first
    after: tuple[str, ...] = ()


class Skipped(NamedTuple):
    """Something that was not examined, or that a cap dropped."""

    what: str
    why: str


@dataclass(frozen=True)
class Finding:
    """One problem: the cause of a diagnosis, an alternative, or a result of `check` or `lint`."""

    id: str
    category: Category
    title: str
    confidence: Confidence
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    location: Frame | None = None
    evidence: tuple[Evidence, ...] = ()
    fixes: tuple[str, ...] = ()
    action: Action = "investigate"
    why: str = ""
    confirm: str | None = None
    workaround: str | None = None
    severity: Severity | None = None  # `check` and `lint` only
    correction: str | None = None  # the first quoted line as it should read


@dataclass(frozen=True)
class Anomaly(Finding):
    """Something that is wrong with a job which may still run, or which exited with status 0."""

    since_step: int | None = None


@dataclass(frozen=True)
class RankGroup:
    """Ranks that ended in the same state."""

    ranks: tuple[int, ...]
    state: str  # reads on from "ranks 0-3 ...", such as "saw a peer hang up"
    part: Part = "undecided"
    evidence: tuple[Evidence, ...] = ()
    stack: tuple[Frame, ...] = ()  # outermost first


class Inference(NamedTuple):
    """A step of the reasoning, by its stable name and in one sentence."""

    name: str
    statement: str


class ChainLink(NamedTuple):
    """One step from a cause to its effect, with the rule that drew it and a quote of each."""

    rule: str  # a stable name, such as "peer-died"
    statement: str
    strength: Strength
    cause: Evidence
    effect: Evidence
    ranks: tuple[int, ...] = ()  # those that the effect befell


class Citation(NamedTuple):
    """The line that one of a diagnosis's notes speaks of."""

    note: str
    evidence: Evidence


class TimelineEntry(NamedTuple):
    """A step from the first fault to the teardown. `time` is as the input gave it."""

    what: str
    ranks: tuple[int, ...]
    time: str | None
    evidence: Evidence


class Attempt(NamedTuple):
    """One of the launches or restarts in the input, counted from 1."""

    number: int
    outcome: Outcome
    cause_id: str | None
    title: str | None
    reported: bool


@dataclass(frozen=True)
class Job:
    """What the input tells of the job itself."""

    world_size: int | None = None
    hosts: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # host to its known ranks
    ranks_seen: tuple[int, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    setting: str | None = None  # "slurm", "kubernetes" or "docker"
    launcher: str | None = None
    seconds: float | None = None  # from the first to the last time stamp
    files: int = 0
    bytes: int = 0


class Change(NamedTuple):
    """One thing that differs from the runs that went well."""

    kind: ChangeKind
    name: str
    good: str | None  # None for a host or a warning that is new
    bad: str
    statement: str
    bearing: str | None = None  # why it may bear on the failure
    hosts: tuple[str, ...] = ()  # those that differ; empty if all do
    evidence: Evidence | None = None  # the line that gives the new value


@dataclass(frozen=True)
class Comparison:
    """What differs between this run and others that went well."""

    against: tuple[str, ...] = ()  # the runs that were compared
    changes: tuple[Change, ...] = ()  # the likeliest to bear on the failure first
    compared: tuple[str, ...] = ()  # the kinds of change that both sides can show
    set_aside: tuple[Evidence, ...] = ()  # warnings that a good run printed too
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    """The verdict on one job."""

    outcome: Outcome
    ended: bool
    cause: Finding | None = None
    rank_groups: tuple[RankGroup, ...] = ()
    alternatives: tuple[Finding, ...] = ()
    next_steps: tuple[str, ...] = ()
    inferences: tuple[Inference, ...] = ()
    notes: tuple[str, ...] = ()
    timeline: tuple[TimelineEntry, ...] = ()
    attempts: tuple[Attempt, ...] = ()
    findings: tuple[Finding, ...] = ()  # lint's, on configs and scripts that came with the log
    job: Job = field(default_factory=Job)
    skipped: tuple[Skipped, ...] = ()
    citations: tuple[Citation, ...] = ()
    chain: tuple[ChainLink, ...] = ()  # from the first fault outwards
    anomalies: tuple[Anomaly, ...] = ()  # they never change the outcome
    comparison: Comparison | None = None

    def to_dict(self) -> dict[str, Any]:
        """The document that `--format json` prints."""
        return {"schema": SCHEMA, **plain(self)}


def summarise_attempt(number: int, diagnosis: Diagnosis, reported: bool) -> Attempt:
    cause = diagnosis.cause
    cause_id, title = (cause.id, cause.title) if cause else (None, None)
    return Attempt(number, diagnosis.outcome, cause_id, title, reported)


@dataclass(frozen=True)
class Findings:
    """The result of `check` or `lint`."""

    findings: tuple[Finding, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    passed: tuple[str, ...] = ()  # what was examined and found in order

    @property
    def has_error(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **plain(self)}


def plain(value: Any) -> Any:
    """A report value as JSON's dicts, lists and scalars."""
    if isinstance(value, tuple):
        if hasattr(value, "_asdict"):
            return plain(value._asdict())
        return [item if isinstance(item, int) else plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if is_dataclass(value):
        return {part.name: plain(getattr(value, part.name)) for part in fields(value)}
    return value
