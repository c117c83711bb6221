"""Read a process with py-spy, without pausing it."""

from __future__ import annotations

import json
import subprocess
from pathlib import Path

from firstfault.model.facts import Snapshot
from firstfault.probe import stacks
from firstfault.read.dumps.stacks import read_stacks

_PATIENCE = 20.0
_TRIES = 3  # such a read can catch a stack while it changes


class UnreadableError(Exception):
    """With py-spy's own words."""


def snapshot_of(spy: str, pid: int) -> Snapshot | None:
    """None for a launcher or a worker."""
    return next(iter(read_stacks(f"pid {pid}", _dump(spy, pid))), None)


def spawn_index(spy: str, pid: int) -> int | None:
    """The number that mp.spawn gave the process, which is only on its stack."""
    try:
        for thread in json.loads(_dump(spy, pid, "--locals")):
            for frame in thread["frames"]:
                if stacks.is_spawned([(frame["filename"], frame["line"], frame["name"])]):
                    return int({each["name"]: each["repr"] for each in frame["locals"]}["i"])
    except (UnreadableError, LookupError, TypeError, ValueError):
        pass
    return None


def advice(problem: str) -> str:
    if "ermission" not in problem and "not permitted" not in problem:
        return f"py-spy cannot read the job's processes: {problem}"
    if Path("/.dockerenv").exists() or Path("/var/run/secrets/kubernetes.io").exists():
        cure = "give the container the capability SYS_PTRACE (docker: --cap-add SYS_PTRACE)"
    else:
        cure = 'use `sudo env "PATH=$PATH" firstfault explain --live`'
    return f"ptrace is refused: {cure}; a job started with `firstfault run` needs no privilege"


def _dump(spy: str, pid: int, *flags: str) -> str:
    command = [spy, "dump", "--nonblocking", "--json", *flags, "--pid", str(pid)]
    problem = ""
    for _ in range(_TRIES):
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PATIENCE, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UnreadableError(str(error)) from None
        if done.returncode == 0:
            return done.stdout.decode(errors="replace")
        problem = " ".join((done.stderr or done.stdout).decode(errors="replace").split())[:200]
    raise UnreadableError(problem)
