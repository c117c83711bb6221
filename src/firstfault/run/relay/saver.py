"""Save the job's output in the run folder, from a thread that a slow or full disk may hold up."""

from __future__ import annotations

import contextlib
import itertools
import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import IO

from firstfault.probe.system.files import share
from firstfault.read.run_folder.layout import log_name

PART_SIZE = 16 << 20
_LAST_PARTS = 3  # kept, beside the first
_MOST_PENDING = 32 << 20
_GATHERING = 0.2  # seconds; waking for each line would cost more than writing it
_RETRY = 1.0  # seconds between two tries of a disk that takes nothing
RESERVE = 256 << 10  # half for the last output, and half for the verdict
_GAP = b"\n[firstfault: some output was not saved here, because the disk did not take it]\n"


class OutputSaver(threading.Thread):
    """Writes the output in parts, and keeps the first part and the last few.

    What the disk refuses waits in memory and is tried again. A job that fills the disk prints the
    reason for its failure just then, so some space is held from the start, and given up at the end.
    """

    def __init__(
        self,
        folder: Path,
        wrapper: str,
        warn: Callable[[str], None],
        on_end: Callable[[], None],
        part_size: int = PART_SIZE,
    ) -> None:
        super().__init__(daemon=True)
        self.folder, self.wrapper, self.warn, self.on_end = folder, wrapper, warn, on_end
        self.part_size = part_size
        self._changed = threading.Condition()
        self._pending: deque[bytes | None] = deque()  # None is where we began to end the job
        self._pending_size = 0
        self._closing = self._dropped = self._warned = self._idle = False
        self._part: int | None = 0
        self._file: int | None = None
        self._size = 0
        self._unwritten = b""
        self._reserve: IO[bytes] | None = None

    def add(self, data: bytes) -> None:
        """Queue output without waiting for the disk. When the queue is full, the oldest goes."""
        with self._changed:
            self._pending.append(data)
            self._pending_size += len(data)
            while self._pending_size > _MOST_PENDING and self._pending[0] is not None:
                self._pending_size -= len(self._pending.popleft() or b"")
                self._dropped = True
            if self._pending_size > _MOST_PENDING:
                self._pending_size -= len(self._pending.pop() or b"")
            if self._idle:
                self._changed.notify()

    def cut(self) -> None:
        """Send all later output to the after-stop log, which is never diagnosed."""
        with self._changed:
            self._pending.append(None)

    def finish(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.notify()

    def run(self) -> None:
        self._take_reserve()
        while self._unwritten or self._await_output():
            try:
                self._save_next()
            except OSError as error:
                if not self._warned:
                    self._warned = True
                    self.warn(f"cannot save the output in {self.folder}: {error.strerror}")
                if not self._prepare_retry():
                    break
        self._release_reserve()
        self._switch_to(None)
        self.on_end()

    def _await_output(self) -> bool:
        """Wait for output to save. Returns False when there will be no more."""
        with self._changed:
            if not self._pending:
                self._idle = True
                self._changed.wait_for(lambda: self._pending or self._closing)
                self._idle = False
                self._changed.wait_for(lambda: self._closing, _GATHERING)
            return bool(self._pending)

    def _save_next(self) -> None:
        """Write the next piece. A part that is full ends at the next line break."""
        if not self._unwritten:
            with self._changed:
                data = self._pending.popleft()
                self._pending_size -= len(data or b"")
                if data is not None:
                    self._unwritten, self._dropped = _GAP * self._dropped + data, False
            if data is None:
                self._switch_to(None)
        if self._size + len(self._unwritten) > self.part_size:
            if self._part is None:
                self._unwritten = b""
                return
            self._write(self._unwritten.find(b"\n") + 1)
            self._switch_to(self._part + 1)
        self._write(len(self._unwritten))

    def _write(self, count: int) -> None:
        if count and self._file is None:
            path = self.folder / log_name(self.wrapper, self._part)
            self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            share(path)
        while count and self._file is not None:
            written = os.write(self._file, self._unwritten[:count])
            self._unwritten, count = self._unwritten[written:], count - written
            self._size += written

    def _prepare_retry(self) -> bool:
        """Wait after a failed write or, at the end, free the reserve. False if nothing can help."""
        with self._changed:
            if not self._closing:
                self._changed.wait_for(lambda: self._closing, _RETRY)
                return True
            # What follows a cut is never diagnosed, so it gets none of the room.
            before_cut = itertools.takewhile(lambda data: data is not None, self._pending)
            rest = self._unwritten + b"".join(filter(None, before_cut))
            self._pending.clear()
        room = RESERVE // 2
        self._unwritten = rest if len(rest) <= room else _GAP + rest[-room:].partition(b"\n")[2]
        return self._release_reserve()

    def _take_reserve(self) -> None:
        """Hold space in a file with no name, with random bytes so that it is not compressed."""
        try:
            self._reserve = tempfile.TemporaryFile(buffering=0, prefix=".", dir=self.folder)  # noqa: SIM115
            if self._reserve.write(os.urandom(RESERVE)) < RESERVE:
                self._release_reserve()  # the job has more need of what little there is
        except OSError:
            self._release_reserve()

    def _release_reserve(self) -> bool:
        reserve, self._reserve = self._reserve, None
        if reserve:
            with contextlib.suppress(OSError), reserve:
                reserve.truncate(0)
        return reserve is not None

    def _switch_to(self, part: int | None) -> None:
        """Close the current file, go on to `part`, and delete the part that is now too old."""
        with contextlib.suppress(OSError):
            if self._file is not None:
                os.close(self._file)
        self._file, self._part, self._size = None, part, 0
        if part is not None and part > _LAST_PARTS:
            with contextlib.suppress(OSError):
                (self.folder / log_name(self.wrapper, part - _LAST_PARTS)).unlink()
