"""A log file after the scan, and its messages once they have a meaning."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault.model.cause import Cause
from firstfault.model.facts import Process, Record
from firstfault.model.report import Evidence, Skipped

Trait = tuple[Literal["launcher", "setting", "tasks", "watcher"], str]


class Vocabulary(NamedTuple):
    """The literals that make a line worth reading."""

    messages: frozenset[str] = frozenset()
    launches: frozenset[str] = frozenset()  # a new launch may repeat every message of the last
    finishes: frozenset[str] = frozenset()  # no exception's message runs on into one of these
    waits: frozenset[str] = frozenset()  # each rank's last words before the first of these matter


class Clue(NamedTuple):
    """A line that tells who a process is, or what the job is."""

    order: int
    process: Process = Process()
    world_size: int | None = None
    local_size: int | None = None
    member: tuple[int, int] | None = None  # its rank in some communicator, and that one's size
    trait: Trait | None = None
    version: tuple[str, str] | None = None
    link: tuple[str, str] | None = None  # the interface and address that NCCL chose
    evidence: Evidence | None = None
    words: bool = False  # `evidence` is an ordinary line, the last of its process before a wait


class LaunchId(NamedTuple):
    """Which launch a file belongs to, as its path says. A later one compares greater."""

    job: int  # the scheduler's id, or 0
    restart: int


@dataclass
class Log:
    """What the scan kept of one file."""

    name: str
    records: list[Record] = field(default_factory=list)
    clues: list[Clue] = field(default_factory=list)
    launch: LaunchId | None = None
    size: int = 0
    work: int = 0  # as `Record.work`, at the end of the file
    last_line: Evidence | None = None
    first_time: float | None = None
    last_time: float | None = None
    last_stamp: str | None = None
    inserts: list[tuple[int, bytes]] = field(default_factory=list)  # text that may hold a dump
    skipped: list[Skipped] = field(default_factory=list)


class Event(NamedTuple):
    """A record with what the catalogue makes of it."""

    record: Record
    cause: Cause
    values: Mapping[str, str]  # what the entry's pattern captured
    quote: str  # the part of the text that matters
    line: int | None  # where that part starts
    fatal: bool = False  # the entry says that this message alone shows an end
    repeated: str = ""  # the same for messages that differ only in their numbers

    def evidence(self) -> Evidence:
        record = self.record
        rank = record.process.rank
        return Evidence(record.file, self.line, self.quote, rank, record.before, record.after)
