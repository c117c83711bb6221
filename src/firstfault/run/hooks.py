"""Run the user's --on-stall or --on-failure command, from one of the wrapper's helpers."""

from __future__ import annotations

import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

from firstfault.model.report import Diagnosis
from firstfault.model.signals import NAMES
from firstfault.probe.system import processes
from firstfault.render.json import render_json
from firstfault.run.control_pipe import say, send, warn
from firstfault.run.supervisor import adopt_orphans

_MOST_OUTPUT = 8192
_POLL = 0.1


def as_json(diagnosis: Diagnosis) -> bytes:
    """The diagnosis as a hook gets it, and as diagnosis.json holds it."""
    return render_json(diagnosis.to_dict()).encode(errors="backslashreplace")


def start_on_stall(command: str, diagnosis: Diagnosis, folder: Path) -> threading.Thread:
    """Run the --on-stall command in a thread, for as long as it takes."""
    arguments = ("--on-stall", command, diagnosis, folder)
    thread = threading.Thread(target=run_hook, args=arguments, daemon=True)
    thread.start()
    return thread


def run_hook(
    flag: str, command: str, diagnosis: Diagnosis, folder: Path | None, limit: float | None = None
) -> None:
    """Run a shell line with the diagnosis on its standard input, and say if it fails.

    After `limit` seconds, all descendants of this process are ended. The command's streams are
    files, so that one which outlives us finds no pipe broken.
    """
    environment = {**os.environ, "FIRSTFAULT_DIR": str(folder.absolute()) if folder else ""}
    if limit:
        adopt_orphans()
    try:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as printed:
            given.write(as_json(diagnosis))
            given.seek(0)
            shell = subprocess.Popen(
                command, shell=True, stdin=given, stdout=printed, stderr=printed, env=environment
            )
            if limit and not _ends_within(shell, limit):
                problem = f"was ended, with all that it started, after {limit:g} s"
            elif (status := shell.wait()) < 0:
                problem = f"was ended by {NAMES.get(-status, f'signal {-status}')}"
            else:
                problem = f"exited with status {status}" if status else ""
            printed.seek(0)
            if text := printed.read(_MOST_OUTPUT).decode(errors="replace"):
                say(text)
    except OSError as error:
        problem = f"could not be run: {error.strerror}"
    if problem:
        warn(f"the {flag} command {problem}")


def _ends_within(shell: subprocess.Popen[bytes], limit: float) -> bool:
    """Wait for the shell and for what it left in the background. False if they had to be ended."""
    deadline = time.monotonic() + limit
    while shell.poll() is None or _descendants():
        if time.monotonic() > deadline:
            processes.end_all(_descendants)
            return False
        send()
        time.sleep(_POLL)
    return True


def _descendants() -> dict[int, processes.Stat]:
    return processes.descendants([os.getpid()])
