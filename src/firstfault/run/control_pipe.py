"""The wrapper's helper processes, such as the relay and the watcher, and their control pipes.

Messages are lines of JSON. `HelperProcess` is the wrapper's end; `send`, `say` and `warn` are for
use inside a helper.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from firstfault.render.printable import printable
from firstfault.run.supervisor import ChildProcess, Supervisor

# It gets our own sys.path, so that no module in the job's folder shadows one of ours.
_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from firstfault.run.{} import main; main()"
_stdout_lock = threading.Lock()


class HelperProcess:
    """Runs `module` in a session of its own, where the terminal's signals do not reach it.

    Its standard input stays open, so the end of that input tells it that the wrapper has gone.
    `on_message` is called in a thread, and `received` keeps the latest value of each key.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        module: str,
        config: dict[str, Any],
        on_message: Callable[[dict[str, Any]], None],
        descriptors: Sequence[int] = (),
    ) -> None:
        self.supervisor, self.on_message = supervisor, on_message
        self.received: dict[str, Any] = {}
        self.last_heard = time.monotonic()
        self.done = False
        self.child: ChildProcess | None = None
        self._changed, self._sending = threading.Condition(), threading.Lock()
        try:
            self.child = supervisor.spawn(
                [sys.executable, "-c", _PROGRAM.format(module), *filter(None, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )
            threading.Thread(target=self._listen, args=(self.child,), daemon=True).start()
            self.send(**config)
        except (OSError, RuntimeError):  # the job has left us no process, or no thread
            self.done = True

    def send(self, **message: object) -> None:
        with self._sending, contextlib.suppress(OSError, ValueError):
            if self.child and self.child.stdin:
                self.child.stdin.write(json.dumps(message).encode() + b"\n")
                self.child.stdin.flush()

    def await_message(self, name: str, value: object) -> bool:
        """Block until the helper has sent this value for `name`. False if it ended first."""
        with self._changed:
            self._changed.wait_for(lambda: self.done or self.received.get(name) == value)
            return self.received.get(name) == value

    def _listen(self, child: ChildProcess) -> None:
        """Take the helper's messages until it ends."""
        assert child.stdout
        # The descriptor is read directly: a buffer's lock, held here, would stop Python's exit.
        lines = open(child.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115
        with contextlib.suppress(OSError), child.stdout:
            for line in lines:
                try:
                    message = dict(json.loads(line))
                except (ValueError, TypeError):  # a sitecustomize may print too
                    continue
                self.last_heard = time.monotonic()
                self.on_message(message)
                self.received.update(message)
                self._notify()
        self.done = True
        self._notify()
        self.close()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
        self.supervisor.wake()

    def close(self) -> None:
        with self._sending, contextlib.suppress(OSError):
            if self.child and self.child.stdin:
                self.child.stdin.close()

    def kill(self) -> None:
        if self.child and self.child.returncode is None:
            with contextlib.suppress(OSError):
                os.kill(self.child.pid, signal.SIGKILL)


def send(**message: object) -> None:
    """Send the wrapper a message. An empty one only shows that this process is alive."""
    with _stdout_lock, contextlib.suppress(BrokenPipeError):  # the wrapper has been killed
        sys.stdout.write(json.dumps(message) + "\n")
        sys.stdout.flush()


def say(text: str) -> None:
    """Have the wrapper print the text on standard error, between two pieces of the job's output."""
    send(say=text)


def warn(text: str) -> None:
    """Have the wrapper print one line that begins with `firstfault:`."""
    say(f"firstfault: {printable(text)}")
