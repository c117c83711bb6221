"""The wrapper's child processes and signals."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from firstfault.probe.system import processes

STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)
_PASSED_ON = (*STOPS, *_WARNINGS)
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_DETECTION_TIME = 0.1

ChildProcess = subprocess.Popen[bytes]


def _find_prctl() -> Callable[..., int] | None:
    try:
        import ctypes

        prctl: Callable[..., int] = ctypes.CDLL(None).prctl
    except (ImportError, AttributeError):  # a Python built without it, or not Linux
        return None
    return prctl


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, so that it can still be found."""
    if prctl := _find_prctl():
        prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_descendants(pid: int) -> None:
    for each in processes.descendants([pid]):
        with contextlib.suppress(OSError):
            os.kill(each, signal.SIGKILL)


class Supervisor:
    """Starts and reaps the wrapper's children, and gives the job each signal exactly once.

    The job stays in our process group, with our terminal. So a terminal, `kill -- -GROUP` and Slurm
    signal the job as well as us, while `kill PID` does not. An idle `cat` in the same group, the
    signal detector, shows which it was, by dying or not.
    """

    def __init__(self) -> None:
        self.job: ChildProcess | None = None
        self.stops: list[int] = []  # the signals so far that asked for an end
        self.warnings: list[int] = []  # the others, which a job may answer by ending
        self.on_resize: Callable[[], None] = lambda: None
        self._children: dict[int, ChildProcess] = {}
        # A shell that we replaced may leave us children, such as the `tee` of `> >(tee log)`.
        self._inherited = processes.descendants([os.getpid()])
        self._signal_detector: ChildProcess | None = None
        self._prctl = _find_prctl()
        self._wakeup_read, self._wakeup_write = os.pipe()
        os.set_blocking(self._wakeup_write, False)
        signal.set_wakeup_fd(self._wakeup_write, warn_on_full_buffer=False)
        for number in (*_PASSED_ON, signal.SIGWINCH):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup: the job inherits that
                signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        adopt_orphans()  # such as ranks that outlive their launcher

    def spawn(self, command: Sequence[str], **options: Any) -> ChildProcess:
        child: ChildProcess = subprocess.Popen(command, **options)
        self._children[child.pid] = child
        return child

    def start_job(
        self, command: Sequence[str], environment: Mapping[str, str], out: int, errors: int
    ) -> ChildProcess:
        """Start the user's command, through `sh` if it is a script with no `#!` line."""
        self._start_signal_detector()
        prctl = self._prctl
        options = {
            "env": environment,
            "stdout": out,
            "stderr": errors,
            "close_fds": False,  # MPI hands its connection over as a descriptor
            # SIGKILL cannot be passed on, so the kernel does it for us.
            "preexec_fn": prctl and (lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)),
        }
        try:
            self.job = self.spawn(command, **options)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            self.job = self.spawn(["sh", "-c", 'exec "$@"', "sh", *command], **options)
        return self.job

    def job_processes(self) -> dict[int, processes.Stat]:
        """Our living descendants, without our helpers and those from before the job."""
        helpers = [pid for pid, child in list(self._children.items()) if child is not self.job]
        spare = {*helpers, *processes.alive(self._inherited)}
        return processes.descendants([os.getpid()], spare)

    def signal_job(self, number: int) -> None:
        if self.job and self.job.returncode is None:
            with contextlib.suppress(OSError):  # it may have become another user's, as sudo does
                os.kill(self.job.pid, number)

    def wake(self) -> None:
        """Make `wait` test its condition again. Any thread may call it."""
        with contextlib.suppress(BlockingIOError):
            os.write(self._wakeup_write, b"\0")

    def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Handle signals and reap children until the condition holds. False on a timeout."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self._reap()
        while not condition():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return False
            if select.select([self._wakeup_read], [], [], left)[0]:
                self._handle(os.read(self._wakeup_read, 256))
            self._reap()
        # Ctrl-C can end the job before we have looked at our own copy of it.
        if select.select([self._wakeup_read], [], [], 0)[0]:
            self._handle(os.read(self._wakeup_read, 256))
        return True

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                if child := self._children.pop(found[0], None):
                    child.returncode = os.waitstatus_to_exitcode(found[1])

    def _handle(self, numbers: bytes) -> None:
        """Record the signals that we got, and pass on those that did not reach the job too."""
        if signal.SIGWINCH in numbers:
            self.on_resize()
        received = [number for number in numbers if number in _PASSED_ON]
        self.stops += [number for number in received if number in STOPS]
        self.warnings += [number for number in received if number in _WARNINGS]
        job = self.job
        if not received or job is None or job.returncode is not None:
            return
        reached_group = self._reached_group(received)
        with contextlib.suppress(OSError):
            if not (reached_group and os.getpgid(job.pid) == os.getpgrp()):
                for number in received:
                    self.signal_job(number)

    def _reached_group(self, numbers: list[int]) -> bool:
        """Whether one of these signals went to the whole process group."""
        detector, deadline = self._signal_detector, time.monotonic() + _DETECTION_TIME
        while detector and detector.returncode is None and time.monotonic() < deadline:
            time.sleep(0.002)
            self._reap()
        self._start_signal_detector()
        return bool(detector and detector.returncode and -detector.returncode in numbers)

    def _start_signal_detector(self) -> None:
        if self._signal_detector and self._signal_detector.returncode is None:
            return
        if self._signal_detector and self._signal_detector.stdin:
            self._signal_detector.stdin.close()
        self._signal_detector = None
        with contextlib.suppress(OSError):
            self._signal_detector = self.spawn(
                ["sh", "-c", "ulimit -c 0; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
