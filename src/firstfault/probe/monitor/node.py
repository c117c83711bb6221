"""The job's processes on one node, and the file in the run folder that describes them."""

from __future__ import annotations

import contextlib
import json
import socket
import time
from pathlib import Path
from typing import Any

from ..connection import node_tag
from ..system import processes
from ..system.files import ALERTS, HISTORY, NODES, file_name, read_json, write_json, write_private
from .hardware import GpuPoller, GpuUser, RdmaPoller
from .memory import MemoryPoller
from .process import MonitoredProcess
from .provenance import ProvenanceWriter

_MOST_ENDED, _MOST_OOM_KILLS = 512, 16
_SHORTEST_PERIOD = 0.2
_WRITES_A_SECOND = 500  # by all nodes together, were each to have 8 ranks
_EARLY_PERIOD = 2.0
_HISTORY_PERIOD, _HISTORIES_A_SECOND = 60.0, 10
_CLOCK_NOISE = 2.0


class MonitoredNode:
    """The processes that have connected to this monitor, with the node's hardware events."""

    def __init__(self) -> None:
        self.members: list[MonitoredProcess] = []  # the oldest first
        self.oom_kills: list[dict[str, Any]] = []
        self.idle = 0.0  # seconds for which nothing of the job has worked here, if that is watched
        self.gpus, self.rdma = GpuPoller(), RdmaPoller()
        self.memory = MemoryPoller()
        self.has_collected = False  # the evidence that is taken only before the job is ended
        self._oom_counts: dict[Path, int] = {}

    def add(self, process: MonitoredProcess) -> None:
        ended = [each for each in self.members if each.ending]
        if len(ended) >= _MOST_ENDED:
            self.members.remove(min(ended, key=lambda each: each.failed))
        self.members.append(process)
        if process.oom_counter and process.oom_counter not in self._oom_counts:
            self._oom_counts[process.oom_counter] = processes.oom_kills(process.oom_counter) or 0

    def place(self, process: MonitoredProcess) -> None:
        """Take in a claim to a rank: mark the process's launchers, and drop what it replaces."""
        if process.role != "rank" or process.rank is None:
            return
        if process.placed and not process.proved:
            return
        process.placed = True
        for other in self.members:
            if other.pid in process.ancestors and not other.proved:
                other.reported["role"] = "launcher"
        others = (each for each in self._with_role("rank") if each is not process)
        holders = [each for each in others if _has_same_place(each, process)]
        if not holders or not all(each.ending for each in holders):
            return
        if not any(each.proved or each.failed for each in holders):
            self.members = [each for each in self.members if each not in holders]
        elif process.proved or any(each.command == process.command for each in holders):
            # The launcher has restarted its ranks, or a job script has gone on to its next launch.
            self.members = [each for each in self.members if not each.ending]
            self.oom_kills = []

    def watch_hardware(self, *, is_urgent: bool) -> None:
        """Tell the threads that read memory, NVML and sysfs which ranks to look at."""
        self.memory.ranks = self.ranks()
        if self.memory.ranks:
            self.memory.start_once()
        users = [each for each in self.ranks() if each.reported.get("cuda") and not each.ending]
        self.gpus.users = [
            GpuUser(each.pid, each.reported.get("local_rank"), each.reported.get("visible_gpus"))
            for each in users
        ]
        self.gpus.is_urgent = self.rdma.is_urgent = is_urgent
        for each in users:
            each.gpu = self.gpus.by_pid.get(each.pid)
            each.shares_gpu = sum(other.gpu is each.gpu for other in users) > 1
        if users:
            self.gpus.start_once()
            self.rdma.start_once()

    def match_loader_workers(self) -> None:
        """Give each rank the stack of its longest stuck loader worker, and a busy one's line."""
        workers = [each for each in self._with_role("worker") if not each.ending]
        ranks = {each.pid: each for each in self.ranks()}
        # It stays until the rank moves, since a signal that ends the job may end the worker first.
        for rank in ranks.values():
            if not rank.timers.since_line_change:
                rank.loader = []
        for worker in reversed(workers):
            owner = next((ranks[pid] for pid in worker.ancestors if pid in ranks), None)
            if owner and worker.reported.get("stack"):
                owner.loader = worker.reported["stack"]
            if owner and worker.reported.get("busy_at"):
                owner.loader_line = worker.reported["busy_at"]

    def count_oom_kills(self) -> None:
        """Record each rise of the OOM-kill counters of the processes' cgroups."""
        for counter, before in self._oom_counts.items():
            count = processes.oom_kills(counter) or 0
            if count > before:
                self._oom_counts[counter] = count
                kill = {"counter": str(counter), "count": count - before, "time": time.time()}
                self.oom_kills = [*self.oom_kills, kill][-_MOST_OOM_KILLS:]

    def ranks(self) -> list[MonitoredProcess]:
        """One process for each rank: the oldest that is proved, or else the oldest."""
        chosen: dict[object, MonitoredProcess] = {}
        for process in sorted(self._with_role("rank"), key=lambda each: not each.proved):
            chosen.setdefault(process if process.rank is None else process.rank, process)
        return list(chosen.values())

    def launchers(self) -> list[MonitoredProcess]:
        """The launchers that wait for those of other nodes, or did until they ended."""
        return [each for each in self._with_role("launcher") if each.reported.get("call")]

    def _with_role(self, role: str) -> list[MonitoredProcess]:
        return [each for each in self.members if each.role == role]

    def document(self) -> dict[str, Any]:
        """The content of the node's file. Stacks and counters that ranks share stand in it once."""
        tables: dict[str, dict[str, tuple[int, Any]]] = {
            name: {} for name in ("stacks", "counters", "traces", "replicas")
        }
        frames: dict[tuple[str, int, str], int] = {}

        def index(table: str, value: Any) -> int:
            known = tables[table]
            return known.setdefault(json.dumps(value), (len(known), value))[0]

        def entry(process: MonitoredProcess) -> dict[str, Any]:
            document = process.document()
            activity = document["scene"]
            activity["stack"] = index("stacks", activity["stack"])
            activity["counters"] = [index("counters", row) for row in activity["counters"]]
            activity["traces"] = index("traces", activity["traces"])
            if "replicas" in (inspection := document.get("inspection", {})):
                inspection["replicas"] = index("replicas", inspection["replicas"])
            return document

        def trends(process: MonitoredProcess) -> dict[str, Any]:
            return process.trends(lambda frame: frames.setdefault(frame, len(frames)))

        def first(field: str) -> Any:
            values = (each.reported.get(field) for each in (*ranks, *self.members))
            return next(filter(None, values), None)

        ranks = self.ranks()
        # A job without ranks still has a program, which may crash.
        others = [each for each in self._with_role("other") if each.failed]
        return {
            "ranks": [{**entry(process), **trends(process)} for process in ranks],
            "launchers": [entry(process) for process in self.launchers()],
            "others": [entry(process) for process in others[-4:]],
            **{name: [value for _, value in known.values()] for name, known in tables.items()},
            "frames": list(frames),
            "memory": self.memory.document(),
            "oom_kills": self.oom_kills,
            "idle": round(self.idle, 2),
            "collected": self.has_collected,
            "gpu_events": self.gpus.events,
            "nvml": self.gpus.problem,
            "rdma_events": self.rdma.events,
            "blind_spot": first("blind_spot"),
            "launcher_failed": any(each.failed for each in self._with_role("launcher")),
            "uses_nccl": bool(first("nccl")),
            "versions": first("versions") or {},
            "setting": first("setting"),
        }


def _has_same_place(one: MonitoredProcess, other: MonitoredProcess) -> bool:
    """Whether both have one rank, or one local rank under one launcher, which may renumber."""
    local_rank = one.reported.get("local_rank")
    is_same_worker = local_rank is not None and local_rank == other.reported.get("local_rank")
    is_sibling = one.ancestors[:1] == other.ancestors[:1]
    return one.rank == other.rank or (is_same_worker and is_sibling)


class NodeFile:
    """Keeps the node's file and alert current, with few writes: many nodes share the disk."""

    def __init__(
        self, folder: Path, node: MonitoredNode, stall: float, kill_after: float | None
    ) -> None:
        self.node, self.stall, self.kill_after = node, stall, kill_after
        self.host = socket.gethostname()
        self.name = file_name(self.host, node_tag())
        self.path = folder / NODES / f"{self.name}.json"
        self.history = folder / HISTORY / f"{self.name}.json"
        self.alert = folder / ALERTS / self.name
        self.interval = min(max(stall / 6, 0.5), 30.0)
        self.alerting = False
        self._beat = int(time.time() * 1000)  # also differs from that of an earlier monitor
        self._written = float("-inf")
        self._written_summary: object = None
        self._history_written: tuple[float, object] = (time.monotonic(), None)
        self._started = time.monotonic()
        self._skew = 0.0
        self._provenance = ProvenanceWriter(folder)
        earlier = read_json(self.path) or {}
        self._keeps_earlier_ranks = bool(earlier.get("ranks") or earlier.get("launchers"))

    def update(self, *, urgent: bool = False, closing: bool = False) -> None:
        """Write the file if something important has changed, or if its period has passed."""
        age = time.monotonic() - self._written
        if not (urgent or closing or age >= _SHORTEST_PERIOD):
            return
        self._provenance.update(self.node, urgent=urgent or closing)
        summary = self._summary()
        if not (urgent or closing or summary != self._written_summary or age >= self._period()):
            return
        self._written, self._written_summary = time.monotonic(), summary
        # A script that runs after the ranks have gone must not wipe out their evidence.
        if self.node.ranks() or self.node.launchers() or not self._keeps_earlier_ranks:
            self._keeps_earlier_ranks = False
            with contextlib.suppress(OSError):
                self._write(closing)
                self._write_history()
        has_waiter = any(each.waited >= self.stall for each in self.node.members)
        stood = (each.stood for each in self.node.ranks() if not each.ending)
        self._set_alert(has_waiter or min(stood, default=0.0) >= self.stall)

    def _summary(self) -> object:
        """The facts whose change is worth a write at once."""
        node, limits = self.node, (self.stall, self.kill_after or self.stall)
        members = [
            (
                (each.pid, each.role, each.condition, each.active, each.ending is None),
                [time >= limit for limit in limits for time in (each.waited, each.stood)],
                each.timers.since_progress >= self.stall / 2 and each.stale,
                each.timers.since_progress >= self.stall / 2 and bool(each.reported.get("traces")),
                (each.reported.get("joined"), each.reported.get("blind_spot")),
                (each.reported.get("inspection") or {}).get("bad_losses", 0) > 1,
            )
            for each in node.members
            if each.role != "worker"
        ]
        hardware = node.gpus.events, node.gpus.problem, node.rdma.events
        return members, len(node.oom_kills), node.idle > 0, node.has_collected, hardware

    def _period(self) -> float:
        """The seconds between two writes, which is less around a stall."""
        ranks = [each for each in self.node.ranks() if not each.ending]
        if any(each.stopped or each.timers.since_progress >= self.stall / 2 for each in ranks):
            return min(self.interval, max(1.0, self._nodes / _WRITES_A_SECOND))
        # A job that has just begun is looked at most, and its numbers change fastest.
        early = max((time.monotonic() - self._started) / 10, _EARLY_PERIOD)
        return min(self.interval, max(early, 10 * self._nodes / _WRITES_A_SECOND))

    @property
    def _nodes(self) -> float:
        sizes = (each.reported.get("world_size") or 0 for each in self.node.ranks())
        return max(sizes, default=0) / 8

    def _write_history(self) -> None:
        """Write the history now and then, when a first rank fails, and when the last one ends."""
        ranks, now = self.node.ranks(), time.monotonic()
        stage = any(each.failed for each in ranks), any(each.active for each in ranks)
        period = min((now - self._started) / 4, _HISTORY_PERIOD) + self._nodes / _HISTORIES_A_SECOND
        written, written_stage = self._history_written
        if ranks and (stage != written_stage or now - written >= period):
            self._history_written = now, stage
            entries = [each.history() for each in ranks]
            write_json(self.history, {"skew": self._skew, "ranks": entries})

    def _write(self, closing: bool) -> None:
        self._beat += 1
        head = {"host": self.host, "beat": self._beat, "interval": self.interval, "closed": closing}
        head["provenance"] = self._provenance.saved
        before = time.time()
        write_json(self.path, {**head, "skew": self._skew, **self.node.document()})
        # The file system's clock is the one that all nodes have in common.
        after, stamp = time.time(), self.path.stat().st_mtime
        if after - before < _CLOCK_NOISE:
            self._skew = round(stamp - after, 3) if abs(stamp - after) > _CLOCK_NOISE else 0.0

    def _set_alert(self, wanted: bool) -> None:
        if wanted != self.alerting:
            with contextlib.suppress(OSError):
                if wanted:
                    write_private(self.alert, b"")
                else:
                    self.alert.unlink(missing_ok=True)
                self.alerting = wanted
