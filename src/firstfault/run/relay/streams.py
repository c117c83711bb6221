"""Pass the job's standard output and error on, unchanged and at once."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import subprocess
import sys
import termios
import threading
from collections.abc import Callable

_CHUNK = 1 << 16
_LAST_READS = 32  # they empty a full pipe or terminal, and do not follow an endless writer


class Console:
    """Our standard error, which the job's output and our own messages take turns on."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.mid_line = False

    def say(self, text: str) -> None:
        with self.lock, contextlib.suppress(OSError):
            lead, self.mid_line = "\n" if self.mid_line else "", False
            _write_all(2, (lead + text.rstrip("\n") + "\n").encode(errors="backslashreplace"))


class Channel(threading.Thread):
    """One stream. The job gets a terminal where we have one, so colours and bars stay."""

    def __init__(
        self,
        target: int,
        console: Console | None,
        save: Callable[[bytes], None],
        on_end: Callable[[], None],
    ) -> None:
        super().__init__(daemon=True)
        self.target, self.console, self.save, self.on_end = target, console, save, on_end
        self.source, self.inlet = _open_terminal(target) or os.pipe()
        self._leave, self._asked_to_leave = os.pipe()
        self.done = self._ended = False
        self.resize()

    def resize(self) -> None:
        with contextlib.suppress(OSError):
            if not self._ended:
                size = fcntl.ioctl(self.target, termios.TIOCGWINSZ, bytes(8))
                fcntl.ioctl(self.source, termios.TIOCSWINSZ, size)

    def run(self) -> None:
        try:
            last_reads = _LAST_READS
            while last_reads:
                ready = select.select([self.source, self._leave], [], [])[0]
                if self.source not in ready:
                    break
                last_reads -= self._leave in ready
                if not self._pass_on():
                    self._ended = True
                    os.close(self.source)
                    break
        finally:
            self.done = True
            self.on_end()

    def _pass_on(self) -> bool:
        try:
            data = os.read(self.source, _CHUNK)
        except OSError:  # a terminal's way to say that all writers have gone
            return False
        self.save(data)
        try:
            if self.console is None:
                _write_all(self.target, data)
            elif data:
                with self.console.lock:
                    self.console.mid_line = not data.endswith(b"\n")
                    _write_all(self.target, data)
        except BrokenPipeError:
            return False  # the job is to find its reader gone, as it would without us
        except OSError:
            pass
        return bool(data)

    def leave(self) -> None:
        """End, after passing on what has been written so far."""
        os.write(self._asked_to_leave, b"x")

    def close(self) -> None:
        """Once `done`. A process that outlives the command keeps its way out, through `cat`."""
        if not self._ended:
            with contextlib.suppress(OSError):
                subprocess.Popen(
                    ["cat"], stdin=self.source, stdout=self.target, stderr=subprocess.DEVNULL
                ).returncode = 0
            os.close(self.source)
        os.close(self._leave)
        os.close(self._asked_to_leave)


def open_channels(
    console: Console, save: Callable[[bytes], None], on_end: Callable[[], None]
) -> list[Channel]:
    """Standard output's, then standard error's. One serves both where they go to one place."""
    errors = Channel(2, console, save, on_end)
    if os.path.sameopenfile(1, 2):
        return [errors]
    return [Channel(1, None, save, on_end), errors]


def fill_standard_streams() -> None:
    """Where one is closed, the next file to be opened would take its place."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115


def _open_terminal(target: int) -> tuple[int, int] | None:
    if not os.isatty(target):
        return None
    try:
        ours, theirs = os.openpty()
    except OSError:
        return None
    settings = termios.tcgetattr(theirs)
    settings[1] &= ~termios.OPOST  # the real terminal turns \n into \r\n
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    return ours, theirs


def _write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
