"""Read how much memory a process holds, and how much more the node and its cgroups allow."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable, NamedTuple

from .processes import read_proc


class Room(NamedTuple):
    """The bytes that are left under the tightest limit."""

    free: int
    limit: int
    is_cgroup: bool  # or else the limit is the node's RAM


def field(text: str, *names: str) -> int:
    """The sum of the numbers that follow these names at the start of a line."""
    rows = (line.split() for line in text.splitlines() if line.startswith(names))
    return sum(int(row[1]) for row in rows if row[0] in names and row[1:] and row[1].isdecimal())


def held(pid: int) -> int:
    """The bytes of a process that the kernel cannot take back, as it can those of mapped files."""
    return (
        field(read_proc(pid, "status").decode("latin-1"), "RssAnon:", "RssShmem:", "VmSwap:") << 10
    )


def unshared(pid: int) -> int:
    """The bytes that a process shares with no other. The kernel walks all its pages for this."""
    return field(read_proc(pid, "smaps_rollup").decode("latin-1"), "Private_Dirty:", "Swap:") << 10


def room(meminfo: str, cgroups: Iterable[Path]) -> Room:
    """What is left of the RAM in this text of /proc/meminfo, within these memory cgroups."""
    found = Room(field(meminfo, "MemAvailable:") << 10, field(meminfo, "MemTotal:") << 10, False)
    for folder in cgroups:
        limit = text(folder / "memory.max") or text(folder / "memory.limit_in_bytes")
        if limit.isdecimal() and int(limit) < 1 << 60:  # cgroup v1 writes "none" as a number
            # The kernel takes the page cache back, so only the rest counts as used.
            usage = text(folder / "memory.stat")
            used = field(usage, "anon", "total_rss")
            used += field(usage, "total_shmem") or field(usage, "shmem")
            found = min(found, Room(max(int(limit) - used, 0), int(limit), True))
    return found


def text(path: Path) -> str:
    """A system file's text; empty if it cannot be read."""
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""
