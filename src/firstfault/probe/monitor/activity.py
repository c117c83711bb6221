"""Whether anything of the job is at work on this node, though no collective shows it."""

from __future__ import annotations

import os
from typing import Collection, Mapping, NamedTuple

from . import processes
from .subject import Subject

# A process that only sleeps or polls, with a backend's threads beside it, stays far below these.
_LEAST_CPU_SHARE = 0.05
_LEAST_BYTES_A_SECOND = 16 << 10
_IO_COUNTS = (b"rchar:", b"wchar:", b"read_bytes:")  # the last has the pages of mapped files


class Usage(NamedTuple):
    cpu: float = 0.0
    transferred: int = 0
    stopped: bool = False


def usage_under(roots: Collection[int]) -> dict[int, Usage]:
    """Of these processes and their descendants, by pid."""
    found = {}
    for pid in {*roots, *processes.descendants(roots, spare=[os.getpid()])}:
        if status := processes.stat(pid):
            lines = processes.read_proc(pid, "io").splitlines()
            counts = (int(line.split()[1]) for line in lines if line.startswith(_IO_COUNTS))
            found[pid] = Usage(status.cpu, sum(counts), status.stopped)
    return found


def has_worked(before: Mapping[int, Usage], after: Mapping[int, Usage], seconds: float) -> bool:
    pairs = ((before.get(pid, Usage()), now) for pid, now in after.items())
    return any(
        now.cpu - then.cpu > _LEAST_CPU_SHARE * seconds
        or now.transferred - then.transferred > _LEAST_BYTES_A_SECOND * seconds
        for then, now in pairs
    )


class Activity:
    """Any doubt counts as work, because `idle` can end the job."""

    def __init__(self, archive: str, period: float) -> None:
        self.archive, self.period = os.fsencode(archive), period
        self.idle = 0.0  # seconds
        self._before: dict[int, Usage] | None = None
        self._elapsed = 0.0

    def tick(self, seconds: float, subjects: list[Subject]) -> None:
        """While any rank moves, this reads nothing."""
        present = [each for each in subjects if each.ending is None]
        rested = [each.rested for each in present if each.role == "rank"]
        if min(rested, default=0.0) < self.period:
            self.idle, self._before = 0.0, None
            return
        self._elapsed += seconds
        if self._before is not None and self._elapsed < self.period:
            return
        usage = usage_under({*(each.pid for each in present), *self._started_by_the_job()})
        is_suspended = any(each.stopped for each in usage.values())
        if self._before is None or is_suspended or has_worked(self._before, usage, self._elapsed):
            self.idle = 0.0
        else:
            self.idle += self._elapsed
        self._before, self._elapsed = usage, 0.0

    def _started_by_the_job(self) -> list[int]:
        """Ranks may wait for what the job script began beside them, such as a copy of the data."""
        everyone = processes.all_processes()
        return [pid for pid in everyone if self.archive in processes.read_proc(pid, "environ")]
