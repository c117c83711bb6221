"""What the readers find in the input, before anything is concluded from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault.model.anomalies import ObservedAnomaly
from firstfault.model.events import Event, Process
from firstfault.model.report import Evidence, Finding, Frame, Skipped
from firstfault.model.trends import Trends

DEFAULT_GROUP = "0"  # torch's name for the group of all ranks


class Collective(NamedTuple):
    """One operation of a process group, as far as the input describes it."""

    seq: int | None  # counted from 1 within the group
    op: str | None  # torch.distributed's own name: "all_reduce", "barrier", "send"
    size: str | None = None  # comparable only within one kind of input


class Position(NamedTuple):
    """Where one rank stands in one process group."""

    rank: int  # global
    group: str | None  # a name that means the same group on every rank; None if not given
    waiting: Collective | None  # the oldest operation that it entered and that never finished
    evidence: Evidence
    enqueued: int | None = None  # seq of its last operation entered; 0 for none
    completed: int | None = None  # seq of its last operation finished; 0 for none
    recent: Sequence[Collective] = ()  # its last few operations, oldest first
    members: Sequence[int] | None = None  # the group's global ranks
    frames: tuple[Frame, ...] = ()  # where it called `waiting`, outermost first
    group_rank: int | None = None  # its number within the group, where a log line gives that
    description: str | None = None  # the program's own name for the group: "mesh_tp"
    started: bool | None = None  # whether its GPU has begun `waiting`; None if nothing tells
    # Where `waiting` comes among all that the rank has queued on its GPU; the lowest is first.
    queue_order: int | None = None
    # From one look at counts that also differ while a job runs, so it proves no hang by itself.
    momentary: bool = False


Condition = Literal[
    "running",
    "joining",  # inside init_process_group or new_group, so it waits for the others
    "starting",  # has not reached init_process_group
    "stopped",  # by SIGSTOP or a debugger
    "unresponsive",  # alive, but runs no Python: the GIL is held, or it is in the kernel
    "unreachable",  # nothing is heard from its node
    "idle",  # waits in no collective, and was seen to do no work
    "busy",  # waits in no collective that can be seen, and uses the CPU at one line
    "exited",
]


class Snapshot(NamedTuple):
    """One process as seen from outside, at one moment."""

    process: Process
    condition: Condition
    evidence: Evidence
    frames: tuple[Frame, ...] = ()  # of its main thread, outermost first
    exit_code: int | None = None  # negative for a signal


class Watch(NamedTuple):
    """What a live observer knows beyond the job's output. It overrules guesses from a log."""

    ended: bool
    exit_code: int | None = None  # of the launch command; the worst one, over several nodes
    stalled_for: float | None = None  # set while ranks have waited beyond the threshold
    killed: bool = False  # the observer itself ended the job, so those signals are no cause


@dataclass
class Observations:
    """The facts from inputs that are not log text: dumps, accounting, a watcher's files."""

    events: list[Event] = field(default_factory=list)
    positions: list[Position] = field(default_factory=list)
    snapshots: list[Snapshot] = field(default_factory=list)
    processes: list[Process] = field(default_factory=list)  # ties ranks to hosts and pids
    world_size: int | None = None
    watch: Watch | None = None
    versions: Mapping[str, str] = field(default_factory=dict)
    setting: str | None = None
    # For each line of a dump that stands inside a log: the lines of progress that follow it.
    progress_after: dict[tuple[str, int | None], int] = field(default_factory=dict)
    mistakes: list[Finding] = field(default_factory=list)  # lint's, in files that came along
    anomalies: list[ObservedAnomaly] = field(default_factory=list)
    trends: Trends = field(default_factory=Trends)
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def add(self, other: Observations) -> None:
        self.events += other.events
        self.positions += other.positions
        self.snapshots += other.snapshots
        self.processes += other.processes
        self.world_size = max(self.world_size or 0, other.world_size or 0) or None
        self.watch = other.watch or self.watch
        self.versions = {**self.versions, **other.versions}
        self.setting = self.setting or other.setting
        self.progress_after |= other.progress_after
        self.mistakes += other.mistakes
        self.anomalies += other.anomalies
        self.trends = other.trends if other.trends.ranks else self.trends
        self.notes += other.notes
        self.skipped += other.skipped
