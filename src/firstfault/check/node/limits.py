"""Test shared memory, open files, RAM, threads, CPUs and disks against what any job needs."""

from __future__ import annotations

import os
import resource
from collections.abc import Iterator
from pathlib import Path

from firstfault.check.node.machine import Machine, read
from firstfault.check.results import Results, passed, skipped
from firstfault.model.report import Severity
from firstfault.model.words import binary_size, counted
from firstfault.probe.system import memory as system_memory
from firstfault.read.cores import usable_cores

MIB, GIB = 1 << 20, 1 << 30
SHM_UNUSABLE, SHM_SMALL = 16 * MIB, 512 * MIB
FILES_FOR_TORCH, FILES_FOR_LOADERS = 256, 4096
RAM_FOR_A_PROCESS = 512 * MIB  # torch alone, before any model or data
THREADS_FOR_A_PROCESS = 64
DISK_LOW = GIB
NO_LIMIT = 1 << 60  # cgroup v1 writes "no limit" as a number above this


def shared_memory(machine: Machine) -> Results:
    """Test the free space in /dev/shm, through which DataLoader workers pass batches."""
    try:
        space = os.statvfs(machine.path("/dev/shm"))
    except OSError as error:
        return skipped("/dev/shm", str(error.strerror))
    total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
    if total == 0:
        return passed("/dev/shm", "no size limit", NO_LIMIT)
    measured = f"{binary_size(free)} free of {binary_size(total)}"
    if free < SHM_SMALL:
        severity: Severity = "error" if free < SHM_UNUSABLE else "warning"
        return machine.problem("shm-too-small", severity, f"/dev/shm has {measured}")
    return passed("/dev/shm", measured, free)


def open_files(machine: Machine, world_size: int) -> Results:
    """Test `ulimit -n`. The store's host has a socket for each rank, as has a Gloo rank."""
    limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return passed("open files", "unlimited", NO_LIMIT)
    if limit >= FILES_FOR_LOADERS + world_size:
        return passed("open files", f"up to {limit}", limit)
    ceiling = "unlimited" if hard == resource.RLIM_INFINITY else hard
    return machine.problem(
        "open-files-limit",
        "warning" if limit < FILES_FOR_TORCH + 2 * world_size else "note",
        f"`ulimit -n` is {limit} (hard limit {ceiling})",
        sure=False,
    )


def memory(machine: Machine, processes: int) -> Results:
    """Test the RAM that is available within the limits of this process's cgroups."""
    meminfo = machine.read("/proc/meminfo")
    if "MemAvailable:" not in meminfo:
        return skipped("RAM", "/proc/meminfo cannot be read")
    free, limit, is_cgroup = system_memory.room(meminfo, _cgroups(machine, "memory"))
    measured = f"{binary_size(free)} available"
    if is_cgroup:
        measured = f"{binary_size(free)} left under a cgroup limit of {binary_size(limit)}"
    if free < RAM_FOR_A_PROCESS * processes:
        text = f"{measured}, for {counted(processes, 'process')}"
        return machine.problem("memory-low", "warning", text, sure=False)
    return passed("RAM", measured, free)


def threads(machine: Machine, processes: int) -> Results:
    """Test how many more threads the cgroups and `ulimit -u` allow."""
    room: list[tuple[int, str]] = []
    for folder in _cgroups(machine, "pids"):
        if (limit := _number(folder, "pids.max")) is not None:
            left = limit - (_number(folder, "pids.current") or 0)
            room.append((left, f"{left} left under a cgroup limit of {limit}"))
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    if limit != resource.RLIM_INFINITY and os.geteuid() != 0:
        room.append((limit, f"`ulimit -u` is {limit}"))
    left, measured = min(room, default=(NO_LIMIT, "unlimited"))
    if left < THREADS_FOR_A_PROCESS * processes:
        text = f"threads: {measured}, for {counted(processes, 'process')}"
        return machine.problem("thread-limit", "warning", text, sure=False)
    return passed("threads", measured, left)


def cpus(machine: Machine, processes: int) -> Results:
    """Test that the CPU affinity and quota leave a core for each process."""
    count = float(usable_cores())
    for folder in _cgroups(machine, "cpu"):
        old = (read(folder / "cpu.cfs_quota_us"), read(folder / "cpu.cfs_period_us"))
        quota, _, period = (read(folder / "cpu.max") or " ".join(old)).partition(" ")
        if quota.isdecimal() and period.isdecimal() and int(period):
            count = min(count, int(quota) / int(period))
    if count < processes:
        text = f"the job may use {count:g} CPUs, for {counted(processes, 'process')}"
        return machine.problem("cpu-limit-low", "note", text)
    return passed("CPUs", f"{count:g}", int(count))


def disks(machine: Machine) -> Results:
    """Test the free space and inodes of the working folder, TMPDIR and the model cache."""
    variables = machine.environment
    home = variables.get("HOME", "/")
    cache = variables.get("HF_HOME") or variables.get("XDG_CACHE_HOME") or f"{home}/.cache"
    results, room, devices = Results(), [], set()
    for name in (os.curdir, variables.get("TMPDIR") or "/tmp", cache):
        try:
            folder = Path(name).absolute()
            folder = next(each for each in (folder, *folder.parents) if each.exists())
            space, device = os.statvfs(folder), folder.stat().st_dev
        except OSError as error:
            results += skipped(f"disk space in {name}", str(error.strerror))
            continue
        # Object stores report no size, and a read-only image is full by design.
        if device in devices or not space.f_blocks or space.f_flag & os.ST_RDONLY:
            continue
        devices.add(device)
        free = space.f_bavail * space.f_frsize
        room.append((free, f"{binary_size(free)} free in {folder}"))
        no_inodes = space.f_files and not space.f_favail
        if no_inodes or free < DISK_LOW:
            text = f"no inodes left in {folder}" if no_inodes else room[-1][1]
            results += machine.problem("disk-full", "warning", text, sure=False, path=folder)
    if results.problems or not room:
        return results
    free, measured = min(room)
    return results + passed("disk", measured, free)


def _cgroups(machine: Machine, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, whose limits hold too."""
    for line in machine.read("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        top = machine.path("/sys/fs/cgroup") / (controller if controllers else "")
        parts = Path(name).parts[1:]
        yield from (top.joinpath(*parts[:depth]) for depth in range(len(parts) + 1))


def _number(folder: Path, *names: str) -> int | None:
    texts = (read(folder / name) for name in names)
    return next((int(text) for text in texts if text.isdecimal() and int(text) < NO_LIMIT), None)
