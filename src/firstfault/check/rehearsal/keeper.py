"""Run a command for a limited time, and leave none of its processes behind."""

from __future__ import annotations

import ctypes
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from firstfault.probe.system.processes import descendants

_PR_SET_CHILD_SUBREAPER = 36
_KILL_SECONDS = 5.0  # a process that is stuck in the kernel may never go


def run_kept(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    log: Path,
    is_over: Callable[[], bool],
    meanwhile: Callable[[], object] = lambda: None,
) -> int | None:
    """The command's exit status, or None if it was ended because `is_over` said so.

    A forked keeper starts it and adopts its orphans. The keeper kills them all when our end of
    its pipe closes, which also happens if this process is killed.
    """
    lifeline, held = os.pipe()
    answer, answering = os.pipe()
    if (keeper := os.fork()) == 0:
        try:
            os.close(held)
            status = _keep(command, environment, folder, log, lifeline)
            os.write(answering, str(status).encode())
        finally:
            _kill_descendants()
            os._exit(0)
    os.close(lifeline)
    os.close(answering)
    try:
        meanwhile()
        while not select.select([answer], [], [], 0.02)[0]:
            if is_over():
                return None
        return int(os.read(answer, 16) or 1)
    finally:
        os.close(held)
        os.waitpid(keeper, 0)
        os.close(answer)


def _keep(
    command: Sequence[str], environment: Mapping[str, str], folder: Path, log: Path, lifeline: int
) -> int | None:
    os.setsid()  # out of reach of Ctrl-C, and of a kill of firstfault's process group
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with log.open("ab", buffering=0) as output:
        try:
            job = subprocess.Popen(
                command,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            output.write(os.fsencode(f"{command[0]}: {error.strerror}\n"))
            return 127
    while job.poll() is None and not select.select([lifeline], [], [], 0.02)[0]:
        pass
    return job.returncode


def _kill_descendants() -> None:
    """Kill and reap until this process has no child. Orphans become its children as they arise."""
    deadline = time.monotonic() + _KILL_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            for pid in descendants([os.getpid()]):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
            time.sleep(0.005)
