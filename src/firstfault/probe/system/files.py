"""The names of the monitor's files, and reads and writes that are safe on a shared disk."""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from pathlib import Path
from typing import Any

LAUNCH = "launch.json"
NODES = "nodes"
ALERTS = "alerts"
HISTORY = "history"
PROVENANCE = "provenance"
EARLY = "early-"  # begins the name of the record of a process that failed before it had a probe
COLLECT = "collect.json"
STOP = "stop.json"
RAS_REQUEST = "nccl-ras.json"
RAS_REPORT = "nccl-ras.txt"
COLLECTING_TIME = 2.0  # seconds that a monitor may take to answer COLLECT
ATTEMPT = re.compile(r"attempt-([1-9]\d{0,8})")
DRAFT = re.compile(r"\.(.+)\.[0-9a-f]{8}")  # a file that is being written, around its final name
SHARED_FOLDER, _SHARED_FILE = stat.S_ISGID | 0o750, 0o640


def file_name(host: str, tag: int) -> str:
    """The name of a node (HOST.TAG) or of a wrapper (HOST.PID) in the run folder."""
    return re.sub(r"[^\w.-]", "_", host) + f".{tag}"


def share(path: Path, attempt: Path | None = None) -> None:
    """Let a group read a new file or folder, if `run --group` has opened the attempt to one.

    The attempt is by default the one whose folder, or a subfolder of it, holds the path.
    """
    near = (each for each in (path.parent, path.parent.parent) if ATTEMPT.fullmatch(each.name))
    attempt = attempt or next(near, None)
    with contextlib.suppress(OSError):
        is_open = attempt and (opened := attempt.stat()).st_mode & 0o777 == SHARED_FOLDER & 0o777
        if is_open and not stat.S_ISLNK((own := path.lstat()).st_mode):
            if own.st_gid != opened.st_gid:
                os.chown(path, -1, opened.st_gid)
            path.chmod(SHARED_FOLDER if stat.S_ISDIR(own.st_mode) else _SHARED_FILE)


def make_folder(folder: Path, *, exist_ok: bool = False) -> None:
    """Create a folder inside an attempt, as private as the attempt is."""
    folder.mkdir(0o700, exist_ok=exist_ok)
    share(folder)


def write_private(path: Path, data: bytes, attempt: Path | None = None) -> None:
    """Replace `path` in one step, readable only by the folder's owner and as `share` allows."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            if os.geteuid() == 0:  # root in a container, writing for a user outside it
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), path.parent.stat().st_uid, -1)
        share(partial, attempt)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def write_json(path: Path, document: Any) -> None:
    write_private(path, json.dumps(document, separators=(",", ":")).encode() + b"\n")


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a JSON file, or None if the file is missing, unreadable or damaged."""
    try:
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return document if isinstance(document, dict) else None


def names_in(folder: Path) -> list[str]:
    """The folder's names, sorted, without hidden ones. Listing also refreshes NFS's cache."""
    try:
        return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []
