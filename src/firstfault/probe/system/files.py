"""The names of the monitor's files, and reads and writes that are safe on a shared disk."""

from __future__ import annotations

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

LAUNCH = "launch.json"
NODES = "nodes"
ALERTS = "alerts"
PROVENANCE = "provenance"
EARLY = "early-"  # begins the name of the record of a process that failed before it had a probe
COLLECT = "collect.json"
STOP = "stop.json"
RAS_REQUEST = "nccl-ras.json"
RAS_REPORT = "nccl-ras.txt"
COLLECTING_TIME = 2.0  # seconds that a monitor may take to answer COLLECT


def file_name(host: str, tag: int) -> str:
    """The name of a node (HOST.TAG) or of a wrapper (HOST.PID) in the run folder."""
    return re.sub(r"[^\w.-]", "_", host) + f".{tag}"


def write_private(path: Path, data: bytes) -> None:
    """Replace `path` in one step, readable by the folder's owner alone."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
            if os.geteuid() == 0:  # root in a container, writing for a user outside it
                with contextlib.suppress(OSError):
                    os.fchown(file.fileno(), path.parent.stat().st_uid, -1)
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
