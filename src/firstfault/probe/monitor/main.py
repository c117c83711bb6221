"""The monitor's event loop, and its answers to the leading watcher's requests."""

from __future__ import annotations

import array
import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from typing import Callable, Collection

from ..connection import COLLECT, LARGEST_MESSAGE, SAVED, peer
from ..system import files, processes, usage
from .activity import ActivityMeter
from .node import MonitoredNode, NodeFile
from .process import MonitoredProcess

_TICK, _CALM_TICK = 0.25, 0.5  # the latter while all ranks make progress, once the start is over
_START = 60.0
_LONGEST_TICK = 2.0  # a longer gap means that we were suspended, and probably the job too
_OOM_PERIOD = 2.0
_EXIT_TIMEOUT = 30.0  # a process with much memory is slow to go after closing its files
_FIRST_CONNECTION_TIMEOUT = 5.0
_HEAD_START = 2.5  # for a wrapper on this node, so that no rank gets SIGTERM from both of us
_LAG_PER_RANK = 0.0007  # the wrappers of a large job look for the stop file less often
_DEFAULT_RAS = "localhost:28028"
_RAS_TIMEOUT, _MOST_RAS = 30.0, 4 << 20


class Monitor:
    """Receives the probes' reports, advances their timers, and keeps the node's file current."""

    def __init__(self, archive: str, listener: socket.socket) -> None:
        folder = Path(archive).parent
        launch = files.read_json(folder / files.LAUNCH) or {}
        self.stall = float(launch["stall"])
        py_spy = launch["py_spy"]  # the wrapper's, which a container may not see
        self.py_spy = py_spy and (shutil.which(py_spy) or shutil.which("py-spy"))
        self.node = MonitoredNode()
        self.file = NodeFile(folder, self.node, self.stall, launch["kill_after"])
        self.requests = RequestHandler(folder, self.node, self.file, self._ask_probes_to_collect)
        self.activity = ActivityMeter(archive, self.stall, watches_idleness=launch["kill_idle"])
        self.listener = listener
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.faults: dict[MonitoredProcess, int] = {}
        self.leaving: dict[MonitoredProcess, tuple[float, float]] = {}
        self.buffer = bytearray(LARGEST_MESSAGE)

    def run(self) -> None:
        """Serve until every process that connected has ended."""
        started = ticked = counted = time.monotonic()
        tick = _TICK
        while self._is_needed(started):
            left = ticked + tick - time.monotonic()
            for key, _ in self.selector.select(0.01 if self.leaving else left):
                if key.fileobj is self.listener:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket):
                    self._receive(key.fileobj, key.data)
                else:
                    self._read_faults(key.data)
            self._record_exits()
            now = time.monotonic()
            if now - ticked < tick * 0.9:
                continue
            self._tick(min(now - ticked, _LONGEST_TICK))
            is_moving = not any(each.timers.since_progress for each in self.node.ranks())
            ticked, tick = now, _CALM_TICK if is_moving and now - started > _START else _TICK
            if now - counted >= _OOM_PERIOD:
                counted = now
                self.node.count_oom_kills()
            self.file.update()
            self.requests.poll()
        if any(each.failed for each in self.node.ranks()):
            self.node.gpus.read_once_more()
        self.file.update(closing=True)
        self.listener.close()
        self.requests.finish()

    def _tick(self, seconds: float) -> None:
        """Advance the timers of all processes, and the readings of hardware and activity."""
        node, ranks = self.node, self.node.ranks()
        # Once a member of the group has failed, the launcher soon ends the others.
        has_failed = any(each.failed and each.proved for each in ranks)
        is_slowing = any(each.timers.since_progress >= self.stall / 4 for each in ranks)
        node.watch_hardware(is_urgent=has_failed or is_slowing)
        node.match_loader_workers()
        for process in node.members:
            if process not in self.leaving:
                process.tick(seconds, self.py_spy)
                if has_failed and process in ranks and process.proved:
                    process.ask_by_signal()
        self.activity.tick(seconds, node.members)
        node.idle = self.activity.idle

    def _ask_probes_to_collect(self) -> None:
        ranks = self.node.ranks()
        for key in self.selector.get_map().values():
            if key.data in ranks and isinstance(key.fileobj, socket.socket):
                with contextlib.suppress(OSError):
                    key.fileobj.send(COLLECT)

    def _is_needed(self, started: float) -> bool:
        members = [each for each in self.node.members if each.role != "worker"]
        if not members:
            return time.monotonic() - started < _FIRST_CONNECTION_TIMEOUT
        if not all(each.ending for each in members):
            return True
        return any(key.fileobj is self.listener for key, _ in self.selector.select(0))

    def _accept(self) -> None:
        connection, _ = self.listener.accept()
        pid = peer(connection)
        if not pid:
            connection.close()
            return
        connection.setblocking(False)
        process = MonitoredProcess(pid, self.stall)
        self.node.add(process)
        self.selector.register(connection, selectors.EVENT_READ, process)

    def _receive(self, connection: socket.socket, process: MonitoredProcess) -> None:
        """Take one message from a probe, or notice that its connection has closed."""
        try:
            size, rights, _, _ = connection.recvmsg_into([self.buffer], socket.CMSG_SPACE(4))
        except BlockingIOError:
            return
        except OSError:
            size, rights = 0, []
        if not size:
            self.selector.unregister(connection)
            connection.close()
            self.leaving[process] = time.time(), time.monotonic()
            return
        for _, _, data in rights:
            self.faults[process] = array.array("i", data[:4])[0]
            self.selector.register(self.faults[process], selectors.EVENT_READ, process)
        changes = json.loads(self.buffer[:size])
        urgent = changes.pop("urgent", False)
        process.update(changes)
        if not changes.keys().isdisjoint(("role", "rank", "proved")):
            self.node.place(process)
        if urgent:
            self.node.count_oom_kills()
            self.file.update(urgent=True)
            with contextlib.suppress(OSError):
                connection.send(SAVED)

    def _read_faults(self, process: MonitoredProcess, *, last: bool = False) -> None:
        """Take what faulthandler has written in the process. With `last`, close its pipe."""
        if process not in self.faults:
            return
        with contextlib.suppress(BlockingIOError):
            text = os.read(self.faults[process], 1 << 16)
            last = last or not text
            if text:
                process.outside.add_fault_text(text.decode(errors="replace"))
        if last:
            self.selector.unregister(self.faults[process])
            os.close(self.faults.pop(process))

    def _record_exits(self) -> None:
        """Record how each process whose connection has closed ended, once it is gone."""
        ended = False
        for process, (when, since) in list(self.leaving.items()):
            code = processes.exit_code(process.pid, process.pidfd)
            lingers = code is None and processes.stat(process.pid) is not None
            if lingers and time.monotonic() - since < _EXIT_TIMEOUT:
                continue
            self._read_faults(process, last=True)
            del self.leaving[process]
            process.end(when, code)
            if process.role == "worker":
                self.node.members.remove(process)
                continue
            if lingers:  # it has replaced itself with another program, or closed our socket
                process.reported["role"] = None
            ended = True
        if ended:
            self.node.count_oom_kills()
            self.file.update(urgent=True)


class RequestHandler:
    """Acts on the leader's request files: collect evidence, end the job, or query NCCL's RAS.

    The monitor does this because the node may have no wrapper, as with one around `srun`.
    """

    def __init__(
        self, folder: Path, node: MonitoredNode, file: NodeFile, ask_probes: Callable[[], None]
    ) -> None:
        self.folder, self.node, self.file = folder, node, file
        self._ask_probes = ask_probes
        self._collecting_since: float | None = None
        self._ending_thread: threading.Thread | None = None
        self._answered: object = None
        self._polled = 0.0

    def poll(self) -> None:
        """Look for requests: often around a stall, and otherwise rarely."""
        node, file, now = self.node, self.file, time.monotonic()
        if self._collecting_since is not None and not node.has_collected:
            is_late = now - self._collecting_since > files.COLLECTING_TIME
            node.has_collected = is_late or all(each.is_collected for each in node.ranks())
        stuck = (each.stopped or each.timers.since_progress >= file.stall for each in node.members)
        if self._ending_thread or now - self._polled < (0.7 if any(stuck) else file.interval):
            return
        self._polled = now
        names = files.names_in(self.folder)
        if files.STOP in names:
            self._ending_thread = threading.Thread(target=self._end_job)
            self._ending_thread.start()
        elif files.COLLECT in names and self._collecting_since is None:
            self._collecting_since = now
            for each in self.node.ranks():
                each.freeze_before_stop()
                each.ask_by_signal()
            self._ask_probes()
        if files.RAS_REQUEST in names and file.alerting and not self._ending_thread:
            request = files.read_json(self.folder / files.RAS_REQUEST) or {}
            if request.get("node") == file.name and request != self._answered:
                self._answered = request
                threading.Thread(target=self._ask_ras, daemon=True).start()

    def finish(self) -> None:
        """Wait until the job is ended, if that has begun."""
        if self._ending_thread:
            self._ending_thread.join()

    def _end_job(self) -> None:
        # Listed at once, while workers still have the parents that show whose they are.
        family = self._family()
        size = max((each.reported.get("world_size") or 0 for each in self.node.ranks()), default=0)
        deadline = time.monotonic() + _HEAD_START + size * _LAG_PER_RANK
        while time.monotonic() < deadline and processes.alive(family):
            time.sleep(0.1)
        processes.end_all(lambda: {**processes.alive(family), **self._family()})

    def _family(self) -> dict[int, processes.Stat]:
        """The living processes of the job on this node."""
        pids = [each.pid for each in list(self.node.members) if not each.ending]
        own = {pid: found for pid, found in zip(pids, map(processes.stat, pids)) if found}
        return {**processes.descendants(pids, spare=[os.getpid()]), **processes.alive(own)}

    def _ask_ras(self) -> None:
        given = (each.reported.get("ras_address") for each in self.node.ranks())
        address = next(filter(None, given), _DEFAULT_RAS)
        answer = ask_ras(address, [each.pid for each in self.node.ranks()])
        if answer:
            with contextlib.suppress(OSError):
                files.write_private(self.folder / files.RAS_REPORT, answer)


def ask_ras(address: str, ranks: Collection[int]) -> bytes:
    """The answer of NCCL's RAS thread (NCCL 2.24 and later) in one of `ranks` to a status query.

    It is empty when none listens, or when another job does too: the kernel would pick either.
    """
    host, _, port = address.rpartition(":")
    listening = {each.inode for each in usage.listening_sockets() if str(each.port) == port}
    if not listening or listening.difference(*map(usage.sockets_of, ranks)):
        return b""
    answer = b""
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _RAS_TIMEOUT) as connection:
            connection.sendall(b"verbose status\n")
            while len(answer) < _MOST_RAS and (part := connection.recv(1 << 16)):
                answer += part
    except (OSError, ValueError):
        pass
    return answer


def main() -> None:
    """Run the monitor. The arguments are the probe's archive and the listening socket's number."""
    processes.ignore_job_signals()  # it must see how the ranks take them
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    Monitor(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))).run()
    os._exit(0)  # NVML's exit handlers would wait for a thread that may hang in it
