"""Find old run folders, and delete what `run` wrote in them.

Every step goes by a folder's descriptor, so that no symbolic link is followed, even one that
appears meanwhile.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from firstfault.probe.system import files, processes
from firstfault.probe.system.files import names_in, read_json
from firstfault.read.run_folder import layout

DAY = 86_400.0
_IN_USE = 600.0  # a watched job writes every few seconds, but the clocks may differ by minutes
_BESIDE_THE_FOLDERS = (
    *(files.LAUNCH, files.COLLECT, files.STOP, files.RAS_REQUEST, files.RAS_REPORT),
    *(layout.DIAGNOSIS, layout.WATCH, layout.VERDICT, layout.BEFORE_STOP, layout.PROBE),
)
_WRITER = r"[^/]+\.\d+"  # a wrapper or a node
# What `run` writes in an attempt. A folder ends in a slash.
_IN_AN_ATTEMPT = re.compile(
    "|".join(
        [
            *map(re.escape, _BESIDE_THE_FOLDERS),
            rf"{layout.LOGS}/(?:{_WRITER}\.(?:part\d+|after-stop)\.log)?",
            rf"{layout.EXITS}/(?:{_WRITER}\.exit\d+(?:\.signal\d+)?)?",
            rf"{layout.CLAIMS}/(?:[^/]+/)?",
            rf"(?:{files.NODES}|{files.HISTORY})/(?:{_WRITER}\.json)?",
            rf"{files.PROVENANCE}/(?:(?:[0-9a-f]+|{files.EARLY}{_WRITER})\.json)?",
            rf"{files.ALERTS}/(?:{_WRITER})?",
        ]
    )
)


class OldRun(NamedTuple):
    """A run folder in which `run` has changed nothing for long enough."""

    path: Path
    age: float  # in seconds
    size: int
    kept_because: str | None  # why it is not, or not wholly, deleted
    has_failed: bool  # its deletion was tried and refused


class _OwnEntry(NamedTuple):
    """A file or folder that `run` wrote."""

    parent: int  # a descriptor, which is open until the next entry is asked for
    name: str
    status: os.stat_result


def prune(top: Path, least_age: float, *, delete: bool, unfinished: bool) -> Iterator[OldRun]:
    """Each old run folder under `top`, deleted first if `delete` is set and nothing keeps it.

    `unfinished` takes a run with no recorded end for one that has ended.
    """
    emptied = []
    for name, folders, names, descriptor in os.fwalk(top):
        if layout.MARKER not in names:
            folders.sort()
            continue
        root, attempts = Path(name), sorted(filter(files.ATTEMPT.fullmatch, folders))
        folders[:] = sorted({*folders} - {*attempts})  # those of other jobs and of a sweep's tasks
        found = [entry.status for entry in _own_entries(descriptor, attempts)]
        own_files = [each for each in found if stat.S_ISREG(each.st_mode)]
        age = time.time() - max((each.st_mtime for each in own_files), default=0.0)
        if not own_files or max(age, 0.0) < least_age:
            continue
        reason = _reason_to_keep(root, attempts, age, unfinished)
        refusal = None
        if delete and not reason:
            refusal = _delete(descriptor, attempts)
            emptied.append(root)
        size = sum(each.st_size for each in own_files)
        yield OldRun(root, age, size, reason or refusal, has_failed=bool(refusal))
    for root in reversed(emptied):
        with contextlib.suppress(OSError):  # it holds something else too
            root.rmdir()


def _own_entries(root: int, attempts: list[str]) -> Iterator[_OwnEntry]:
    """What `run` wrote in a run folder, with each folder after its content and the marker last."""
    for name in attempts:
        yield from _in_attempt(root, name)
        yield from _entry(root, name, stat.S_IFDIR)
    rest = sorted(filter(layout.is_own_in_root, {*os.listdir(root)} - {*attempts}))
    if not layout.attempt_numbers(rest):  # or else a job has just begun to use the folder
        for name in rest:
            yield from _entry(root, name, stat.S_IFREG)


def _in_attempt(root: int, attempt: str) -> Iterator[_OwnEntry]:
    with contextlib.suppress(OSError):  # another user's attempt
        for path, folders, names, parent in os.fwalk(attempt, topdown=False, dir_fd=root):
            inside = f"{path}/".partition("/")[2]
            for name in names:
                if _IN_AN_ATTEMPT.fullmatch(inside + layout.final_name(name)):
                    yield from _entry(parent, name, stat.S_IFREG)
            for name in folders:
                if _IN_AN_ATTEMPT.fullmatch(f"{inside}{name}/"):
                    yield from _entry(parent, name, stat.S_IFDIR)


def _entry(parent: int, name: str, kind: int) -> list[_OwnEntry]:
    """The entry of this name if it is there and of this kind, and so is no link."""
    with contextlib.suppress(OSError):
        status = os.stat(name, dir_fd=parent, follow_symlinks=False)
        if stat.S_IFMT(status.st_mode) == kind:
            return [_OwnEntry(parent, name, status)]
    return []


def _reason_to_keep(root: Path, attempts: list[str], age: float, unfinished: bool) -> str | None:
    try:
        statuses = [(root / name).lstat() for name in (layout.MARKER, *attempts)]
    except OSError as error:
        return f"it cannot be read: {error.strerror}"
    if any(stat.S_ISLNK(each.st_mode) for each in statuses):
        return "a part of it is a symbolic link"
    if any(each.st_uid != os.geteuid() for each in statuses):
        return "it belongs to another user"
    if (read_json(root / layout.MARKER) or {}).get("format") != layout.FORMAT:
        return f"its {layout.MARKER} is damaged, or from a newer firstfault"
    if age < _IN_USE:
        return f"it changed in the last {_IN_USE / 60:g} minutes, so its job may be running"
    for attempt in (root / name for name in attempts):
        wrappers = layout.log_parts(names_in(attempt / layout.LOGS)).keys()
        unended = wrappers - layout.exits(names_in(attempt / layout.EXITS)).keys()
        local = set(filter(is_local, wrappers))
        if any(map(is_running, local)):
            return "its job is still running"
        if unended - local and layout.VERDICT not in names_in(attempt) and not unfinished:
            return "its end is not recorded, so its job may be suspended (see --unfinished)"
    return None


def is_local(wrapper: str) -> bool:
    """Whether the wrapper was started on this host."""
    return layout.host_of(wrapper) == layout.host_of(files.file_name(socket.gethostname(), 0))


def is_running(wrapper: str) -> bool:
    """Whether a wrapper of this host runs. After so long, its pid may be another program's."""
    return b"firstfault" in processes.read_proc(int(wrapper.rpartition(".")[2]), "cmdline")


def _delete(root: int, attempts: list[str]) -> str | None:
    """Delete what `run` wrote. Returns why not all of it could be, or None."""
    try:
        for parent, name, status in _own_entries(root, attempts):
            if stat.S_ISREG(status.st_mode):
                os.unlink(name, dir_fd=parent)
            else:
                with contextlib.suppress(OSError):  # it holds something else too
                    os.rmdir(name, dir_fd=parent)
    except OSError as error:
        return f"cannot delete {error.filename}: {error.strerror}"
    return None
