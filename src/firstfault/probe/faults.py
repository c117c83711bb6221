"""The pipe that faulthandler writes stacks to. It does so from C, which needs no GIL."""

from __future__ import annotations

import os


class FaultPipe:
    def __init__(self, number: int | None = None) -> None:
        """A forked child gives the `number` that the faulthandler it inherited writes to."""
        self.reading, self.writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if number is not None:
            _move(self.writing, number)
            self.writing = number
        self._identity = os.fstat(self.reading)

    @property
    def is_open(self) -> bool:
        """A program that closes all its files may have opened others under our numbers."""
        try:
            ends = os.fstat(self.reading), os.fstat(self.writing)
        except OSError:
            return False
        return all(os.path.samestat(end, self._identity) for end in ends)

    def disown(self) -> int | None:
        """In a forked child, whose crash is not its parent's. Gives the number left free for it."""
        if not self.is_open:
            return None
        # faulthandler still has the number, which must never come to mean another file.
        _move(os.open(os.devnull, os.O_WRONLY), self.writing)
        return self.writing


def _move(descriptor: int, number: int) -> None:
    os.dup2(descriptor, number, inheritable=False)
    os.close(descriptor)
