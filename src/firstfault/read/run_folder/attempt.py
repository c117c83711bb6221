"""Everything that the folders hold of one launch of the job, but for its output."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import ValidationError, convert
from msgspec.json import decode

from firstfault.model.report import Skipped
from firstfault.model.trends import Period, Steps
from firstfault.probe.system.files import LAUNCH, NODES, STOP, names_in, read_json
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.layout import RESTART, STALL, Exit
from firstfault.read.run_folder.state import NodeState, ProcessState, Seconds, parse_node

_DEFAULT_STALL = 60.0
_NO_STEPS = Period(Steps(), Steps())


@dataclass
class AttemptState:
    """The state of one launch: its nodes, its wrappers' exits, and the paths of its output."""

    folders: Sequence[Path]
    stall: float = _DEFAULT_STALL
    container: str | None = None  # the program that starts one, if the command names it
    nodes: dict[str, NodeState] = field(default_factory=dict)
    documents: dict[str, Mapping[str, Any]] = field(default_factory=dict)  # as the nodes wrote them
    silent: set[str] = field(default_factory=set)  # nodes whose files have stopped changing
    idle_for: float = 0.0  # under --kill-idle, once nothing has worked for --kill-after seconds
    output_age: float = math.inf  # seconds since the job's output last said something new
    printed: Sequence[tuple[float, int]] = ()  # times, and the step that the job printed then
    logs: dict[str, list[Path]] = field(default_factory=dict)  # by wrapper
    exits: dict[str, Exit] = field(default_factory=dict)
    stopped_for: str | None = None
    is_sweep: bool = False  # its tasks are separate jobs, so their number is no world size
    skipped: list[Skipped] = field(default_factory=list)

    @cached_property
    def ranks(self) -> list[ProcessState]:
        """One process for each rank. An elastic launcher hands a lost node's ranks to another."""

        def precedence(member: ProcessState) -> tuple[bool, bool, bool, float]:
            end = member.ending or member.error
            is_heard = member.node not in self.silent
            return member.proved, is_heard, member.active, end.time if end else 0.0

        chosen: dict[object, ProcessState] = {}
        for node in self.nodes.values():
            for member in node.ranks:
                key = member.process if member.process.rank is None else member.process.rank
                rival = chosen.get(key)
                if not rival or precedence(member) > precedence(rival):
                    chosen[key] = member
        return self._without_lost(list(chosen.values()))

    def _without_lost(self, ranks: list[ProcessState]) -> list[ProcessState]:
        """The ranks without those that an elastic job lost before it went on with fewer."""
        proved = [each for each in ranks if each.proved and each.world_size]
        latest = max(proved, key=lambda each: each.progressed, default=None)
        if latest is None or self.is_sweep:
            return ranks
        return [
            each
            for each in ranks
            if (each.world_size or 0) <= (latest.world_size or 0)
            or each.progressed >= latest.progressed
            or (each.active and each.node not in self.silent)
        ]

    @cached_property
    def world_size(self) -> int | None:
        stated = (
            (each.proved, each.world_size)
            for each in self.ranks
            if each.world_size and (each.proved or not self.is_sweep)
        )
        return max(stated, default=(False, None))[1]

    @cached_property
    def first_failure(self) -> float | None:
        times = (each.failed_at for each in self.ranks)
        return min((time for time in times if time is not None), default=None)

    @property
    def launchers(self) -> list[ProcessState]:
        """The launchers that wait in the rendezvous. Beside running ranks, they are only spares."""
        if any(each.active for each in self.ranks):
            return []
        return [each for node in self.nodes.values() for each in node.launchers]

    def heard(self) -> list[ProcessState]:
        """Ranks and waiting launchers, but for those of silent nodes."""
        return [each for each in (*self.ranks, *self.launchers) if each.node not in self.silent]

    @property
    def longest_wait(self) -> float:
        """The longest wait of any rank, in seconds. One that has ended counts with its last."""
        return max((each.waited for each in self.heard()), default=0.0)

    @cached_property
    def _last_end(self) -> float:
        """When the last rank ended; infinite while any has not."""
        ends = [each.ending.time for each in self.ranks if each.ending and not each.is_leaving]
        return max(ends) if ends and len(ends) == len(self.ranks) else math.inf

    def _ended_with_job(self, member: ProcessState) -> bool:
        """Whether it ended at the job's end, and not long before that."""
        return member.ending is not None and member.ending.time >= self._last_end - self.stall

    @property
    def standstill(self) -> float:
        """For how long every rank has stayed at one line or in one loop, waiting or not."""
        present = [
            each
            for each in self.ranks
            if each.is_leaving or not each.ending or self._ended_with_job(each)
            if each.activity.condition != "stopped" and each.node not in self.silent
        ]
        # Ranks that this folder does not hold may be the ones at work.
        is_whole = self.has_all_ranks or self.world_size is None
        return min((each.activity.stood for each in present), default=0.0) if is_whole else 0.0

    def seconds_since_work(self, member: ProcessState) -> float:
        """Seconds since it moved data, or wrote while the job's output advanced."""
        if not (member.active or self._ended_with_job(member)):
            return math.inf
        return min(member.activity.worked, max(member.activity.wrote, self.output_age))

    @property
    def quiet(self) -> float:
        """Seconds since any rank worked."""
        return min(map(self.seconds_since_work, self.heard()), default=math.inf)

    def stall_length(self, waited: float, *, has_failed: bool) -> float:
        """The seconds for which the job has stalled, given the longest wait of a rank.

        Standing still counts as a wait does, unless a rank then failed by itself.
        """
        stood = 0.0 if has_failed else self.standstill
        return self.idle_for or min(max(waited, stood), self.quiet)

    @property
    def working(self) -> list[ProcessState]:
        """The processes that have worked within the threshold of a stall."""
        return [each for each in self.heard() if self.seconds_since_work(each) < self.stall]

    @property
    def has_all_ranks(self) -> bool:
        return self.world_size is not None and len(self.ranks) >= self.world_size

    @property
    def all_exited(self) -> bool:
        return bool(self.exits) and self.exits.keys() >= self.logs.keys()


def load_attempt(folders: Iterable[Path], *, brief: bool = False) -> AttemptState:
    """The state of one attempt, from its folder on each node or from the one that they share.

    `brief` leaves out where each rank's time goes, which is most of a large job's bytes.
    """
    state = AttemptState(list(folders))
    for folder in state.folders:
        _add(state, folder, _read_briefly if brief else read_json)
    return state


def _read_briefly(path: Path) -> Any:
    try:
        document = decode(path.read_bytes())
        for rhythm in filter(None, (each.get("rhythm") for each in document["ranks"])):
            rhythm.update(recent=_NO_STEPS, change=None)
    except (OSError, ValueError, RecursionError, LookupError, TypeError, AttributeError):
        return read_json(path)  # which also takes a file name that is not UTF-8
    return document


def _add(state: AttemptState, folder: Path, read_node: Callable[[Path], Any]) -> None:
    """Add what one attempt's folder holds to the state."""
    names = names_in(folder)

    def optional(name: str) -> Mapping[str, Any]:
        return (read_json(folder / name) if name in names else None) or {}

    launch, stop = optional(LAUNCH), optional(STOP)
    if isinstance(launch.get("stall"), int | float):
        state.stall = launch["stall"]
    if isinstance(launch.get("container"), str):
        state.container = launch["container"]
    is_independent = os.path.exists(folder / layout.CLAIMS / layout.INDEPENDENT)  # noqa: PTH110
    state.is_sweep |= is_independent or folder.parent.name.startswith("task-")
    if stop.get("reason") in (STALL, RESTART):
        state.stopped_for = stop["reason"]
    # Ending a job destroys the picture of what was wrong with it, so that was put aside first.
    frozen = optional(layout.BEFORE_STOP) if stop else {}
    documents = _mapping(frozen.get("nodes")) or {
        name.removesuffix(".json"): read_node(folder / NODES / name)
        for name in names_in(folder / NODES)
    }
    heartbeat = optional(layout.WATCH)
    watched = frozen or heartbeat  # what only a wrapper that looks again can tell
    state.printed = state.printed or printed_steps(heartbeat)
    silent = _mapping(watched.get("silent"))
    for name, document in documents.items():
        file = os.path.join(folder, NODES, f"{name}.json")  # noqa: PTH118
        node = parse_node(name, file, document)
        if node is None:
            state.skipped.append(Skipped(file, "damaged or unreadable"))
        elif name not in state.nodes or node.beat > state.nodes[name].beat:
            state.nodes[name], state.documents[name] = node, document
            state.silent.discard(name)
            if silent.get(name) == node.beat:
                state.silent.add(name)
    is_idle = any(node.idle and not node.closed for node in state.nodes.values())
    if is_idle and isinstance(watched.get("idle"), int | float):
        state.idle_for = watched["idle"]
    if isinstance(watched.get("output_age"), int | float):
        state.output_age = min(state.output_age, watched["output_age"])
    for wrapper, parts in layout.log_parts(names_in(folder / layout.LOGS)).items():
        state.logs[wrapper] = [folder / layout.LOGS / layout.log_name(wrapper, n) for n in parts]
        if len(parts) <= parts[-1]:
            why = "its middle was dropped, to bound the folder's size"
            state.skipped.append(Skipped(f"the output of {wrapper}", why))
    state.exits.update(layout.exits(names_in(folder / layout.EXITS)))


def printed_steps(heartbeat: Mapping[str, Any]) -> list[tuple[float, int]]:
    """The steps that a leading watcher saw in the output, with their times."""
    try:
        return convert(heartbeat.get("printed", ()), list[tuple[Seconds, int]])
    except ValidationError:
        return []


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, dict) else {}
