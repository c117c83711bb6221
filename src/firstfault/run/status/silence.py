"""Tell for how long nothing has been written to an attempt's folder, without writing to it."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

from firstfault.probe.system.files import NODES
from firstfault.read.run_folder import layout

SILENT = 15.0  # seconds; the leader writes every 2, and by default a monitor every 10
_SECOND_LOOK = 5.0
_POLL = 0.25
_CLOCK_NOISE, _WORST_CLOCK = 2.0, 86_400.0


def changed_at(path: str | Path) -> float:
    """When the file last changed, on the file system's clock; 0 if it is not there."""
    try:
        return os.stat(path).st_mtime  # noqa: PTH116
    except OSError:
        return 0.0


def _last_write(attempt: Path) -> float:
    """When the leader, a monitor or a wrapper last wrote. Listing gets past NFS's cache."""
    times = [0.0]
    for folder in (attempt, attempt / NODES, attempt / layout.LOGS, attempt / layout.EXITS):
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            times += (changed_at(entry.path) for entry in entries if entry.is_file())
    return max(times)


class SilenceMeter:
    """Counts the seconds since an attempt's files changed.

    Their times are on another clock than ours. So an age that would matter is not believed until
    they have been watched for a while, and from a first change on, only our own clock counts.
    """

    def __init__(self, attempt: Path) -> None:
        self.attempt = attempt
        self._written = _last_write(attempt)
        started, age = time.monotonic(), time.time() - self._written
        self._since = started - max(age, 0.0)
        self._doubted_until = started
        if age < -_CLOCK_NOISE:  # our clock is behind, so the age may be any
            self._doubted_until += SILENT
        elif _SECOND_LOOK <= age < _WORST_CLOCK:
            self._doubted_until += _SECOND_LOOK

    def age(self) -> float:
        """The seconds since the last write that was seen."""
        return time.monotonic() - self._since

    def seconds(self, wait_until: float = 0.0) -> float:
        """The seconds of silence. It waits for a sign of life while in doubt, or `wait_until`."""
        while (written := _last_write(self.attempt)) == self._written:
            if time.monotonic() >= self._doubted_until and self.age() >= wait_until:
                return self.age()
            time.sleep(_POLL)
        self._written = written
        self._since = self._doubted_until = time.monotonic()
        return 0.0
