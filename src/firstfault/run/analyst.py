"""The wrapper's end of the process that analyses the job, whose crash or hang costs nothing."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from firstfault.run.relay.streams import Console
from firstfault.run.relay.supervisor import Child, Supervisor

# With our own sys.path, so that no module in the job's folder stands in for one of ours.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[1:]; from firstfault.run.watch.main import main; main()"
)


class Analyst:
    """Its task goes to its standard input. It answers in lines of JSON: see watch/voice.py."""

    def __init__(self, supervisor: Supervisor, console: Console, task: dict[str, Any]) -> None:
        self.supervisor, self.console = supervisor, console
        self.orders: dict[str, Any] = {}
        self.heard = time.monotonic()
        self.done = True
        self.child: Child | None = None
        try:
            self.child = supervisor.spawn(
                [sys.executable, "-c", _PROGRAM, *filter(None, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            self.done = False
            threading.Thread(target=self._converse, args=(self.child, task), daemon=True).start()
        except (OSError, RuntimeError):  # the job has left us no process, or no thread
            self.done = True

    def _converse(self, child: Child, task: dict[str, Any]) -> None:
        assert child.stdin and child.stdout
        # Its input stays open: it ends when that closes, as it does if we are killed.
        with contextlib.suppress(OSError, ValueError), child.stdin, child.stdout:
            child.stdin.write(json.dumps(task).encode() + b"\n")
            for line in open(child.stdout.fileno(), "rb", closefd=False):  # noqa: SIM115
                message = json.loads(line)
                self.heard = time.monotonic()
                if "say" in message:
                    self.console.say(message.pop("say"))
                self.orders.update(message)
                self.supervisor.wake()
        self.done = True
        self.supervisor.wake()

    def dismiss(self) -> None:
        if self.child and self.child.returncode is None:
            with contextlib.suppress(OSError):
                os.kill(self.child.pid, signal.SIGKILL)
