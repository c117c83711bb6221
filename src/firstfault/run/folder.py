"""Make the run folder, or join the attempt that another node's wrapper has opened in it."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import shutil
import socket
import stat
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault.probe.monitor.files import (
    ALERTS,
    LAUNCH,
    NODES,
    STOP,
    file_name,
    names_in,
    read_json,
    write_json,
    write_private,
)
from firstfault.read.run_folder import layout
from firstfault.run import bundle
from firstfault.run.options import Options, Seat

if TYPE_CHECKING:  # it loads the readers of launch commands, which the watcher does without
    from firstfault.run.naming import JobName

_ABANDONED = 60.0  # the leading wrapper writes every few seconds
_OPENING_TIME = 3.0


def default_root(job: JobName) -> Path:
    """Wrappers that work alone never share a folder, even within one allocation."""
    with contextlib.suppress(FileExistsError):
        layout.DEFAULT_PARENT.mkdir()
        write_private(layout.DEFAULT_PARENT / ".gitignore", b"*\n")
    if job.shared:
        return layout.DEFAULT_PARENT / job.name
    for number in itertools.count(1):
        root = layout.DEFAULT_PARENT / (job.name if number == 1 else f"{job.name}-{number}")
        with contextlib.suppress(FileExistsError):
            root.mkdir(0o700)
            break
    return root


def take_seat(root: Path, job: JobName, options: Options, previous: Seat | None = None) -> Seat:
    """Raises OSError when the folder cannot be used."""
    if os.pathsep in str(root.absolute()):
        raise OSError(errno.EINVAL, f"PYTHONPATH cannot hold a path with {os.pathsep!r}")
    wrapper = file_name(socket.gethostname(), os.getpid())
    _prepare_root(root)
    number = previous.attempt + 1 if previous else _choose_attempt(root, job, wrapper)
    # Jobs of an array may be given one folder, and an order to stop must reach only its own.
    while not _open_attempt(layout.attempt_folder(root, number), job, options):
        number += 1
    folder = layout.attempt_folder(root, number)
    write_private(folder / layout.LOGS / layout.log_name(wrapper, 0), b"")
    if layout.PROBE not in names_in(folder):
        _write_once(folder / layout.PROBE, bundle.pack())
    earlier = (*previous.earlier, previous.attempt) if previous else ()
    return Seat(str(root), number, wrapper, earlier)


def find_py_spy() -> str | None:
    beside_us = str(Path(sys.executable).parent)
    return shutil.which("py-spy") or shutil.which("py-spy", path=beside_us)


def _open_attempt(folder: Path, job: JobName, options: Options) -> bool:
    """False if another job has it."""
    folder.mkdir(0o700, exist_ok=True)
    # The job runs the code that it finds here.
    if os.geteuid() != 0 and folder.stat().st_uid not in (0, os.geteuid()):
        raise OSError(errno.EPERM, "it belongs to another user")
    for name in (NODES, ALERTS, layout.LOGS, layout.EXITS, layout.CLAIMS):
        (folder / name).mkdir(0o700, exist_ok=True)
    if LAUNCH not in names_in(folder):
        _write_once(folder / LAUNCH, json.dumps(_launch(job, options)).encode() + b"\n")
    return _job_of(folder) in (job.key, None)


def _job_of(folder: Path) -> object:
    return (read_json(folder / LAUNCH) or {}).get("job")


def _launch(job: JobName, options: Options) -> dict[str, object]:
    """Neither the command nor the environment is kept: either may hold a secret."""
    return {
        "job": job.key,
        "token": os.urandom(8).hex(),
        "stall": options.stall,
        "kill_after": options.kill_after,
        "kill_idle": options.kill_idle,
        "container": job.container,
        "py_spy": find_py_spy(),
    }


def _prepare_root(root: Path) -> None:
    root.mkdir(0o700, parents=True, exist_ok=True)
    # A folder that has other uses, as /tmp or a home has, keeps its mode. Our files are private.
    with contextlib.suppress(OSError):
        if not any(root.iterdir()) and not root.stat().st_mode & stat.S_ISVTX:
            root.chmod(0o700)
    if layout.MARKER not in names_in(root):
        write_json(root / layout.MARKER, {"format": layout.FORMAT})
    elif (read_json(root / layout.MARKER) or {}).get("format", layout.FORMAT) != layout.FORMAT:
        raise OSError(errno.EEXIST, "it holds a run of another version of firstfault")


def _write_once(path: Path, data: bytes) -> None:
    """Of several nodes the first one wins, so that a file in use is never replaced."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    write_private(draft, data)
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:  # a file system without hard links
        draft.replace(path)
    draft.unlink(missing_ok=True)


def _choose_attempt(root: Path, job: JobName, wrapper: str) -> int:
    """The last one of this job if its other wrappers are in it, or else a new one."""
    numbers = layout.attempt_numbers(names_in(root))
    if not numbers:
        return 1
    folders = {number: layout.attempt_folder(root, number) for number in reversed(numbers)}
    deadline = time.monotonic() + _OPENING_TIME
    while layout.PROBE not in names_in(folders[numbers[-1]]) and time.monotonic() < deadline:
        time.sleep(0.05)
    own = next((number for number, folder in folders.items() if _job_of(folder) == job.key), None)
    return own if own and _may_join(folders[own], wrapper) else numbers[-1] + 1


def _may_join(folder: Path, wrapper: str) -> bool:
    wrappers = layout.log_parts(names_in(folder / layout.LOGS)).keys()
    running = wrappers - layout.exits(names_in(folder / layout.EXITS)).keys()
    if not running or wrapper in wrappers:
        return False
    here = [name for name in running if layout.host_of(name) == layout.host_of(wrapper)]
    return all(_is_alive(int(name.rpartition(".")[2])) for name in here) and _is_watched(folder)


def _is_watched(folder: Path) -> bool:
    """Whether an attempt is still under way, and not what an earlier launch left."""
    names = names_in(folder)
    if layout.VERDICT in names or STOP in names:
        return False
    return _age(folder / (layout.WATCH if layout.WATCH in names else LAUNCH)) < _ABANDONED


def _is_alive(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except (OSError, OverflowError):
        return False
    return True


def _age(path: Path) -> float:
    """On the file system's clock, since ours may differ from it."""
    now = path.with_name(f".now.{os.urandom(4).hex()}")
    now.touch(0o600)
    try:
        return now.stat().st_mtime - path.stat().st_mtime
    finally:
        now.unlink()
