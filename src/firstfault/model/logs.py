"""A log file after the scan, and its messages once they have a meaning."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault.model.chunks import Chunk
from firstfault.model.events import START, Event, FilePosition, Process
from firstfault.model.report import Diagnosis, Evidence, Skipped

JobProperty = tuple[Literal["launcher", "setting", "tasks", "watcher"], str]
WATCHED: JobProperty = ("watcher", "run")  # this is the console of a job under `firstfault run`


class ScanLiterals(NamedTuple):
    """The literals that make a line worth reading."""

    messages: frozenset[str] = frozenset()
    launches: frozenset[str] = frozenset()  # a new launch may repeat every message of the last
    finishes: frozenset[str] = frozenset()  # no exception's message runs on into one of these
    waits: frozenset[str] = frozenset()  # each rank's last words before the first of these matter
    stops: frozenset[str] = frozenset()  # and so do the job's last words before one of these


class Membership(NamedTuple):
    """A process's place in some communicator, which may or may not hold the whole job."""

    rank: int | None
    size: int


class Version(NamedTuple):
    """A package's version, as a log gives it."""

    package: str
    number: str


class Interface(NamedTuple):
    """The one that a process chose for talking to the others."""

    name: str
    address: str
    evidence: Evidence


class InfoLine(NamedTuple):
    """A line that tells who a process is, or what the job is."""

    offset: int
    process: Process = Process()
    world_size: int | None = None
    local_size: int | None = None
    member: Membership | None = None
    job_property: JobProperty | None = None
    version: Version | None = None
    interface: Interface | None = None
    last_words: Evidence | None = None  # its last ordinary line before the first wait


class LaunchId(NamedTuple):
    """Which launch a file belongs to, as its path says. A later one compares greater."""

    job: int  # the scheduler's id, or 0
    restart: int


News = Literal["attached", "stall", "verdict", "revision", "restart"]


class Announcement(NamedTuple):
    """Something that `firstfault run` printed into the job's output."""

    news: News
    at: FilePosition
    report: Diagnosis | None = None  # with a stall, a verdict or its revision
    kind: str | None = None  # of the entry that the report names


class NonFiniteLoss(NamedTuple):
    """A training loss that one process printed as NaN or infinite, from `offset` to its last."""

    offset: int
    value: str  # "NaN" or "infinite"
    process: Process
    since_step: int | None
    last_finite_step: int | None
    first: Evidence
    last: Evidence


class LastLosses(NamedTuple):
    """How the losses end that a file shows of one launch."""

    offset: int  # of the last
    non_finite: tuple[NonFiniteLoss, ...]


@dataclass
class Log:
    """What the scan kept of one file."""

    name: str
    events: list[Event] = field(default_factory=list)
    info_lines: list[InfoLine] = field(default_factory=list)
    announcements: list[Announcement] = field(default_factory=list)
    losses: list[LastLosses] = field(default_factory=list)
    launch: LaunchId | None = None
    end: FilePosition = START
    start_ups: list[FilePosition] = field(default_factory=list)  # its first lines, seen again
    starts_midway: bool = False  # inside a stack, as the output of `tail` often does
    last_line: Evidence | None = None
    first_time: float | None = None
    last_time: float | None = None
    last_progress_time: float | None = None  # of the last line of progress, if near the end
    last_stamp: str | None = None
    embedded_dumps: list[tuple[int, Chunk]] = field(
        default_factory=list
    )  # text that may hold a dump
    excerpts: list[tuple[int, bytes]] = field(default_factory=list)  # for the advice, by offset
    skipped: list[Skipped] = field(default_factory=list)
    lost_messages: bool = False  # to a cap, so no process's silence proves anything
