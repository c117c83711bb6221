"""Open a run folder to the group of --group, for reading.

Only folders are opened here. Each file then follows its attempt's folder: see `files.share`.
"""

from __future__ import annotations

import contextlib
import grp
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from firstfault.probe.system import files
from firstfault.read.run_folder import layout

_NO_GROUP = 2**32 - 1  # to chown, this id means "leave the group as it is"


def group_id(name: str) -> int:
    """The id of a group, given by name or number. Raises ValueError if we cannot share with it."""
    try:
        group = grp.getgrnam(name).gr_gid
    except KeyError:
        if not (name.isdecimal() and int(name) < _NO_GROUP):
            raise ValueError(f"there is no group {name} on this node") from None
        group = int(name)
    if os.geteuid() != 0 and group not in (os.getegid(), *os.getgroups()):
        raise ValueError(f"you are not a member of the group {name}")
    return group


def open_attempt(attempt: Path, group: int) -> None:
    """Open an attempt, `firstfault-runs`, and a run folder that holds nothing of the user's."""
    root = attempt.parent
    with contextlib.suppress(OSError):  # `obstacle` tells of it
        os.chown(attempt, -1, group)
        attempt.chmod(files.SHARED_FOLDER)
        files.share(root / layout.MARKER, attempt)
        parents = [root.parent] if root.parent.name == layout.DEFAULT_PARENT.name else []
        # One that a group may use already is not taken from that group.
        closed = (each for each in (root, *parents) if not each.stat().st_mode & stat.S_IRWXG)
        open_folders(filter(_holds_only_runs, closed), group)


def open_folders(folders: Iterable[Path], group: int | None) -> None:
    """Let the group list and enter those of the folders that it cannot enter yet."""
    for folder in folders:
        with contextlib.suppress(OSError):
            if group is not None and not _admits(status := folder.stat(), group):
                os.chown(folder, -1, group)
                folder.chmod(status.st_mode & ~stat.S_IWGRP | stat.S_IRGRP | stat.S_IXGRP)


def obstacle(attempt: Path, group: int) -> Path | None:
    """The outermost folder whose mode keeps the group from an attempt's folder, if there is one."""
    attempt = attempt.resolve()
    for folder in [*reversed(attempt.parents), attempt]:
        with contextlib.suppress(OSError):
            if not _admits(folder.stat(), group):
                return folder
    return None


def _admits(status: os.stat_result, group: int) -> bool:
    return bool(status.st_mode & (stat.S_IXGRP if status.st_gid == group else stat.S_IXOTH))


def _holds_only_runs(folder: Path) -> bool:
    return folder.name == layout.DEFAULT_PARENT.name or all(
        layout.is_own_in_root(path.name) or layout.is_run_folder(path) for path in folder.iterdir()
    )
