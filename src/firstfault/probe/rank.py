"""The probe's thread, and its conduct at a fork, a crash and the program's end."""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import json
import os
import signal
import sys
from contextlib import suppress

from . import environment, stacks
from .faults import FaultPipe
from .link import Link
from .observer import Observer

BEAT = 0.5
STACK_SIGNAL = 39  # SIGRTMIN + 5 with glibc
_PATIENCE = 2.0  # for the last words to be saved: a scheduler kills the monitor with the rank
_MOST_CONNECTIONS = 5
# Their forks are workers, never ranks.
_POOLS = ("/dataloader.py", "/pool.py", "/subprocess.py", "/futures/process.py")


class Probe:
    def __init__(self, archive: str, *, inherited: bool) -> None:
        with open(f"{archive.rpartition('/')[0]}/launch.json", "rb") as file:
            launch = json.load(file)
        self.archive, self.token = archive, launch["token"]
        self.observer = Observer(_main_thread(), launch["stall"], inherited=inherited)
        self.link: Link | None = None
        self.faults: FaultPipe | None = None
        self.connections = 0
        self.error_sent = False
        self.pid = os.getpid()
        self.busy, self.asleep = _thread.allocate_lock(), _thread.allocate_lock()
        self.asleep.acquire()
        self.over = False

    def start(self) -> None:
        if self.observer.state["role"]:
            environment.claim()
            with suppress(Exception):
                self._report()
        # A thread that `threading` does not know, and that no signal is delivered to.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            _thread.start_new_thread(self._beat, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _beat(self) -> None:
        with suppress(OSError), open("/proc/thread-self/comm", "w") as name:
            name.write("firstfault")  # as `top -H` shows it
        while not self.asleep.acquire(timeout=BEAT):
            with self.busy, suppress(Exception):
                if not self.over:
                    self.observer.sample()
                    self._report()

    def _report(self, *, last: bool = False) -> None:
        state = self.observer.state
        if not state["role"]:
            return
        if self.link is None:
            self.link = Link(self.archive, self.token, self._catch_faults())
        urgent = last or ("error" in state and not self.error_sent)
        while self.link.connection or self.connections < _MOST_CONNECTIONS:
            if self.link.connection is None:
                self.connections += 1
                self.link.connect()
            try:
                self.link.send(state, patience=_PATIENCE if urgent else 0.0)
            except ConnectionError:
                self.link.close()
                continue
            self.error_sent = "error" in state
            return

    def _catch_faults(self) -> int:
        """Gives the end from which the monitor reads the stacks."""
        if not (self.faults and self.faults.is_open):
            self.faults = FaultPipe()
        writing = self.faults.writing
        if not faulthandler.is_enabled():
            faulthandler.enable(writing, all_threads=False)
        if signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
            faulthandler.register(STACK_SIGNAL, writing, all_threads=False)
            self.observer.state["stack_signal"] = STACK_SIGNAL
        return self.faults.reading

    def finish(self) -> None:
        """A thread that is inside torch's C++ while the interpreter ends aborts the process."""
        if self.over or self.pid != os.getpid():
            return
        self.over = True
        self.asleep.release()
        with suppress(Exception, KeyboardInterrupt):
            if self.busy.acquire(timeout=2 * _PATIENCE):
                if stacks.uncaught() is not None:
                    self.observer.sample()
                else:
                    self.observer.say_goodbye()
                self.observer.state["orderly"] = True
                self._report(last=True)

    def leave_to_parent(self) -> int | None:
        """In a forked child. The monitor sees a process end by its connection closing."""
        self.over = True
        if self.link:
            self.link.close()
        return self.faults.disown() if self.faults else None


_probe: Probe | None = None


def start(archive: str) -> None:
    global _probe
    _probe = Probe(archive, inherited=environment.is_inherited())
    atexit.register(_finish)
    os.register_at_fork(after_in_child=_after_fork)
    _probe.start()


def _finish() -> None:
    if _probe:
        _probe.finish()


def _after_fork() -> None:
    global _probe
    parent, _probe = _probe, None
    if parent is None:
        return
    with suppress(Exception):
        fault_number = parent.leave_to_parent()
        files = [file for file, _, _ in stacks.of_frame(sys._getframe())]
        if not parent.observer.state["proved"] and not any(f.endswith(_POOLS) for f in files):
            _probe = Probe(parent.archive, inherited=True)
            _probe.observer.thread = _thread.get_ident()
            if fault_number is not None:
                _probe.faults = FaultPipe(fault_number)
            if (index := stacks.fork_index(sys._getframe())) is not None:
                # It may be training, or stuck, before the first heartbeat.
                _probe.observer.state.update(role="rank", local_rank=index)
            _probe.start()


def _main_thread() -> int:
    threading = sys.modules.get("threading")
    return int(threading.main_thread().ident) if threading else _thread.get_ident()
