"""The probe's life in one process: its start, its thread, forks, and the program's end."""

from __future__ import annotations

import _thread
import atexit
import gc
import json
import os
import signal
import sys
import time
from contextlib import suppress
from typing import Any

from . import environment, stacks
from .connection import STACK_SIGNAL, FaultPipe, MonitorConnection
from .observer import Observer
from .provenance import ProcessFacts

_HEARTBEAT = 0.5
_SAVE_TIMEOUT = 2.0  # for the last report: a scheduler kills the monitor with the rank
_MOST_CONNECTIONS = 5
_POOLS = ("/pool.py", "/subprocess.py", "/futures/process.py")  # they fork no ranks
_POSTPONED = 1_000_003  # a threshold that no program chooses, so that we know it for ours


class Probe:
    """Reports one process's state to the monitor, twice a second once torch is imported."""

    def __init__(
        self, archive: str, launch: dict[str, Any], thread: int, *, inherited: bool
    ) -> None:
        self.archive, self.launch = archive, launch
        self.observer = Observer(thread, launch["stall"], inherited=inherited)
        self.connection: MonitorConnection | None = None
        self.faults: FaultPipe | None = None
        self.attempts = 0
        self.error_sent = False
        self.pid = os.getpid()
        self.busy, self.wake_up = environment.new_lock(), environment.new_lock()
        self.wake_up.acquire()
        self.is_finished = False
        self._garbage = GarbageGuard()
        self._facts = ProcessFacts()

    def start(self) -> None:
        """Claim the process's rank, and send the first report from the calling thread."""
        if self.observer.state["role"]:
            environment.claim()
            with suppress(Exception):
                self._report()

    def start_sampling(self) -> None:
        """Start the thread. That waits for torch, since a first thread makes `unshare` fail."""
        if self.observer.state.get("sampling") or self.is_finished:
            return
        self.observer.state["sampling"] = True
        with suppress(Exception):  # it may hold the GIL before the first heartbeat
            self._report()
        # A thread that `threading` does not know, and that no signal is delivered to.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            environment.start_thread(self._sample_forever, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _sample_forever(self) -> None:
        with suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("firstfault")  # as `top -H` shows it
        profiler = self.observer.profiler
        due = time.monotonic() + self._heartbeat
        while True:
            pause = profiler.next_pause() if profiler.is_on else due - time.monotonic()
            if self.wake_up.acquire(True, min(max(pause, 0.0), self._heartbeat)):
                return
            self._garbage.postpone()
            with self.busy, suppress(Exception):
                if profiler.is_on and not self.is_finished:
                    profiler.sample()
            if time.monotonic() + pause / 2 >= due:
                self._beat()
                due = time.monotonic() + self._heartbeat
            self._garbage.resume()

    def _beat(self) -> None:
        with self.busy, suppress(Exception):
            if not self.is_finished:
                self.observer.sample()
                self._report()
                self._collect_if_asked()

    @property
    def _heartbeat(self) -> float:
        return _HEARTBEAT if self._is_watched else 2 * _HEARTBEAT

    @property
    def _is_watched(self) -> bool:
        return self.observer.state["role"] not in (None, "worker")

    def _collect_if_asked(self) -> None:
        if self.connection and self.connection.is_asked_to_collect:
            self.connection.is_asked_to_collect = False
            with suppress(Exception):
                self.observer.collect()
            self._report()

    def _report(self, *, last: bool = False) -> None:
        """Send the state. An error or a `last` report waits until the monitor has saved it."""
        state = self.observer.state
        if not state["role"]:
            return
        self._facts.add_to(state)
        if _inspection and state["role"] == "rank":
            state["inspection"] = _inspection.describe()
        if self.connection is None:
            self.connection = MonitorConnection(self.archive, self.launch["token"])
        urgent = last or ("error" in state and not self.error_sent)
        while self.connection.is_connected or self.attempts < _MOST_CONNECTIONS:
            if not self.connection.is_connected:
                self.attempts += 1
                self.connection.connect(self._catch_faults() if self._is_watched else None)
            try:
                self.connection.send(state, timeout=_SAVE_TIMEOUT if urgent else 0.0)
            except ConnectionError:
                self.connection.close()
                continue
            self.error_sent = "error" in state
            return

    def _catch_faults(self) -> int:
        """Point faulthandler at a pipe, and return the end that the monitor reads."""
        if not (self.faults and self.faults.is_open):
            self.faults = FaultPipe()
        if self.faults.catch():
            self.observer.state["stack_signal"] = STACK_SIGNAL
        return self.faults.reading.number

    def finish(self) -> None:
        """Stop the thread and send the last report, at the program's exit.

        A thread that is inside torch's C++ while the interpreter ends would abort the process.
        """
        if self.is_finished or self.pid != os.getpid():
            return
        self.is_finished = True
        self.wake_up.release()
        with suppress(Exception, KeyboardInterrupt):
            if self.busy.acquire(timeout=2 * _SAVE_TIMEOUT):
                if stacks.uncaught() is not None:
                    self.observer.sample()
                else:
                    self.observer.record_exit()
                self.observer.state["orderly"] = True
                self._report(last=True)

    def detach_from_parent(self) -> int | None:
        """Close a forked child's copies, which would hide the parent's end from the monitor.

        Returns the descriptor that the child's faulthandler writes to.
        """
        self.is_finished = True
        self._garbage.resume()
        if self.connection:
            self.connection.close()
        return self.faults.detach_from_parent() if self.faults else None


_probe: Probe | None = None
_inspection: Any = None  # under `run --inspect`


def start(archive: str) -> None:
    """Create this process's probe, with its handlers for exit and fork."""
    global _probe, _inspection
    with open(f"{archive.rpartition('/')[0]}/launch.json", "rb") as file:
        launch = json.load(file)
    _probe = Probe(archive, launch, _main_thread(), inherited=environment.is_inherited())
    atexit.register(_finish)
    os.register_at_fork(after_in_child=_after_fork)
    if launch.get("inspect"):
        from .inspect import Installer

        _inspection = Installer()
    _probe.start()


def start_sampling() -> None:
    if _probe:
        _probe.start_sampling()


def _finish() -> None:
    if _probe:
        _probe.finish()


def _after_fork() -> None:
    """Give a forked child a probe of its own, if it may be a rank or a DataLoader worker."""
    global _probe
    parent, _probe = _probe, None
    if parent is None:
        return
    with suppress(Exception):
        fault_number = parent.detach_from_parent()
        files = [file for file, _, _ in stacks.of_frame(sys._getframe())]
        is_loader = any(file.endswith("/dataloader.py") for file in files)
        is_pooled = any(file.endswith(_POOLS) for file in files)
        if is_pooled or (parent.observer.state["proved"] and not is_loader):
            return
        _probe = Probe(parent.archive, parent.launch, _thread.get_ident(), inherited=True)
        if not is_loader:
            if fault_number is not None:
                _probe.faults = FaultPipe(fault_number)
            if (index := stacks.fork_index(sys._getframe())) is not None:
                # It may be training, or stuck, before the first heartbeat.
                _probe.observer.state.update(role="rank", local_rank=index)
        _probe.start()
        if parent.observer.state.get("sampling"):
            _probe.start_sampling()


def _main_thread() -> int:
    threading = sys.modules.get("threading")
    return int(threading.main_thread().ident) if threading else _thread.get_ident()


class GarbageGuard:
    """Keeps Python's garbage collector off the probe's thread, by raising its threshold.

    A collection runs on whichever thread allocates last. On ours it would hold the GIL for long,
    destroy the job's CUDA objects with CUDA calls, and in Python 3.11 could deadlock inside
    `sys._current_frames`. `gc.disable` is no use, since `gc.enable` could undo the job's own call.
    """

    def __init__(self) -> None:
        self._threshold = gc.get_threshold()[0]

    def postpone(self) -> None:
        current = gc.get_threshold()[0]
        if current != _POSTPONED:
            self._threshold = current
        if 0 < current < _POSTPONED:
            gc.set_threshold(_POSTPONED)

    def resume(self) -> None:
        if gc.get_threshold()[0] == _POSTPONED:
            gc.set_threshold(self._threshold)
