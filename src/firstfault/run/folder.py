"""Create a run folder with the probe in it, or join the attempt that another wrapper has opened."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import json
import os
import shutil
import socket
import time
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from firstfault import probe
from firstfault.probe.environment import CLAIM, JOB, scheduler_job
from firstfault.probe.system import files, py_spy
from firstfault.probe.system.files import LAUNCH, names_in, read_json, write_json, write_private
from firstfault.read.run_folder import layout
from firstfault.run import sharing
from firstfault.run.options import JobName, RunOptions, WrapperIdentity

LONGEST_LEADER_SILENCE = 30.0  # after which another watcher takes over
_ABANDONED = 60.0  # the leading wrapper writes every few seconds
_OPENING_TIME = 3.0
_PROBE_PACKAGE = "_firstfault_probe"
_PROBE_VARIABLE = "FIRSTFAULT_PROBE"
_POLLS_A_SECOND = 500  # by all wrappers together


class AttemptFolder:
    """One wrapper's access to the folder of an attempt, through which all wrappers coordinate."""

    def __init__(self, identity: WrapperIdentity, options: RunOptions) -> None:
        self.identity, self.options = identity, options
        self.root = Path(identity.root)
        self.path = layout.attempt_folder(self.root, identity.attempt)

    def claim(self, name: str) -> bool:
        """Return True to the first caller only. `mkdir` is atomic on network file systems too."""
        try:
            files.make_folder(self.path / layout.CLAIMS / name)
        except FileExistsError:
            return False
        except OSError:
            pass  # on a full disk, a report from each is better than none
        return True

    def read(self, name: str) -> dict[str, Any] | None:
        """A JSON file's content, or None. Listing the folder first gets past NFS's cache."""
        return read_json(self.path / name) if name in names_in(self.path) else None

    def write(self, name: str, document: Any) -> None:
        """Replace a JSON file, if the disk takes it."""
        with contextlib.suppress(OSError):
            write_json(self.path / name, document)

    def heartbeat(self) -> dict[str, Any]:
        """What the leading watcher last wrote; empty before there is one."""
        return self.read(layout.WATCH) or {}

    def stop_reason(self) -> str | None:
        """Why the leader has asked for the job to be ended, if it has."""
        reason = (self.read(files.STOP) or {}).get("reason")
        return None if reason is None else str(reason)

    def wrappers(self) -> set[str]:
        return set(layout.log_parts(names_in(self.path / layout.LOGS)))

    def exits(self) -> dict[str, layout.Exit]:
        return layout.exits(names_in(self.path / layout.EXITS))

    def record_exit(self, end: layout.Exit) -> Path:
        """Create the file whose name tells how this wrapper's command ended. Raises OSError."""
        path = self.path / layout.EXITS / layout.exit_name(self.identity.wrapper, end)
        write_private(path, b"")
        return path

    def has_failure(self) -> bool:
        return any(end.status for end in self.exits().values())

    def all_exited(self) -> bool:
        return self.exits().keys() >= self.wrappers()


def pause(wrappers: int, least: float) -> None:
    """Sleep between two polls of the folder, for longer when many wrappers poll it."""
    time.sleep(max(least, wrappers / _POLLS_A_SECOND))


class _FreeAttempt(NamedTuple):
    attempt: int
    is_open: bool  # other wrappers of this job are in it


def enter_first(given: Path | None, job: JobName, options: RunOptions) -> WrapperIdentity:
    """Enter an attempt in the first folder that no other job is using. Raises OSError."""
    if given is None:
        job = job if job.shared else job._replace(peers="none")  # no other wrapper could find us
        with contextlib.suppress(FileExistsError):
            layout.DEFAULT_PARENT.mkdir()
            write_private(layout.DEFAULT_PARENT / ".gitignore", b"*\n")
            sharing.open_folders([layout.DEFAULT_PARENT], options.group)
    # Only a folder that was asked for, or is named after a scheduler's job, serves a later launch.
    reused = given or (layout.DEFAULT_PARENT / job.name if job.shared and job.key else None)
    wrapper = files.file_name(socket.gethostname(), os.getpid())
    # The job that drove our other nodes out of an earlier folder may have ended since.
    made = [] if job.peers == "none" else list(itertools.takewhile(Path.exists, _roots(given, job)))
    for root in reversed(made):
        found = _free_attempt(root, job, wrapper)
        if found and found.is_open and _enter(root, found.attempt, job, options, wrapper):
            return _identity(root, found.attempt, job, wrapper)
    for root in _roots(given, job):
        found = _free_attempt(root, job, wrapper)
        is_free = found and (found.is_open or found.attempt == 1 or root == reused)
        if found and is_free and _enter(root, found.attempt, job, options, wrapper):
            return _identity(root, found.attempt, job, wrapper)
    raise AssertionError("there is always another folder")


def enter_next(previous: WrapperIdentity, job: JobName, options: RunOptions) -> WrapperIdentity:
    """Enter the attempt of a restart. Raises OSError."""
    root, number = Path(previous.root), previous.attempt + 1
    if job.peers == "possible" and previous.own_folder is None:  # it has been found to be alone
        job = job._replace(peers="none")
    while not _enter(root, number, job, options, previous.wrapper):
        number += 1  # another job has come in between our attempts
    return previous._replace(attempt=number, earlier=(*previous.earlier, previous.attempt))


def move_out(identity: WrapperIdentity, name: str, group: int | None) -> WrapperIdentity:
    """Copy this wrapper's output into a run folder of its own. Raises OSError."""
    shared, root = (
        layout.attempt_folder(Path(identity.root), identity.attempt),
        Path(identity.root, name),
    )
    _prepare_root(root, group)
    number = max(layout.attempt_numbers(names_in(root)), default=0) + 1
    folder = layout.attempt_folder(root, number)
    _prepare_attempt(folder, group)
    for part in layout.log_parts(names_in(shared / layout.LOGS))[identity.wrapper]:
        log = Path(layout.LOGS, layout.log_name(identity.wrapper, part))
        shutil.copy(shared / log, folder / log)
    shutil.copy(shared / LAUNCH, folder / LAUNCH)
    return identity._replace(root=str(root), attempt=number, own_folder=None)


def _roots(given: Path | None, job: JobName) -> Iterator[Path]:
    """The run folders to try, in order and without end."""
    yield given or layout.DEFAULT_PARENT / job.name
    for number in itertools.count(2):
        yield given / f"job-{number}" if given else layout.DEFAULT_PARENT / f"{job.name}-{number}"


def _identity(root: Path, attempt: int, job: JobName, wrapper: str) -> WrapperIdentity:
    own_folder = (job.task or wrapper) if job.peers == "possible" else None
    return WrapperIdentity(str(root), attempt, wrapper, own_folder=own_folder)


def _enter(root: Path, number: int, job: JobName, options: RunOptions, wrapper: str) -> bool:
    """Open the attempt or join it. Returns False if another job has it."""
    _prepare_root(root, options.group)
    folder = layout.attempt_folder(root, number)
    _prepare_attempt(folder, options.group)
    launch = _launch(job, options)
    if LAUNCH not in names_in(folder):
        _write_once(folder / LAUNCH, json.dumps(launch).encode() + b"\n")
    first = read_json(folder / LAUNCH) or launch
    if first.get("token") != launch["token"] and not _may_be_one_job(job, first):
        return False
    if job.place:
        try:
            files.make_folder(
                folder / layout.CLAIMS / f"place-{job.place}-{layout.host_of(wrapper)}"
            )
        except FileExistsError:
            return False
    write_private(folder / layout.LOGS / layout.log_name(wrapper, 0), b"")
    if layout.PROBE not in names_in(folder):
        _write_once(folder / layout.PROBE, pack_probe())
    return True


def _may_be_one_job(job: JobName, launch: Mapping[str, Any]) -> bool:
    """Whether nothing in an attempt's launch.json contradicts this wrapper's job."""
    marks = launch.get("marks")
    if job.peers == "none" or not isinstance(marks, dict) or launch.get("job") != job.key:
        return False
    return all(marks.get(kind, value) == value for kind, value in job.marks.items())


def _launch(job: JobName, options: RunOptions) -> dict[str, object]:
    """The content of launch.json. It has no command and no environment, which may hold secrets."""
    return {
        "job": job.key,
        "array_task": job.array_task,
        "marks": None if job.peers == "none" else job.marks,
        "token": os.urandom(8).hex(),
        "stall": options.stall,
        "kill_after": options.kill_after,
        "kill_idle": options.kill_idle,
        "inspect": options.inspect,
        "container": job.container,
        "py_spy": py_spy.find(),
    }


def _prepare_attempt(folder: Path, group: int | None) -> None:
    folder.mkdir(0o700, exist_ok=True)
    # The job runs the code that it finds here.
    if os.geteuid() != 0 and folder.stat().st_uid not in (0, os.geteuid()):
        raise OSError(errno.EPERM, "it belongs to another user")
    if group is not None:
        sharing.open_attempt(folder, group)
    of_monitors = files.NODES, files.ALERTS, files.HISTORY, files.PROVENANCE
    for name in (*of_monitors, layout.LOGS, layout.EXITS, layout.CLAIMS):
        files.make_folder(folder / name, exist_ok=True)


def _prepare_root(root: Path, group: int | None) -> None:
    """Create the run folder. One that exists is never closed, since what we add is private."""
    if os.pathsep in str(root.absolute()):
        raise OSError(errno.EINVAL, f"PYTHONPATH cannot hold a path with {os.pathsep!r}")
    missing = [parent for parent in root.parents if not parent.exists()]
    root.mkdir(0o700, parents=True, exist_ok=True)
    sharing.open_folders(missing, group)
    if layout.MARKER not in names_in(root):
        write_json(root / layout.MARKER, {"format": layout.FORMAT})
    elif (read_json(root / layout.MARKER) or {}).get("format", layout.FORMAT) != layout.FORMAT:
        raise OSError(errno.EEXIST, "it holds a run of another version of firstfault")


def _write_once(path: Path, data: bytes) -> None:
    """Create the file unless another node has, so that a file in use is never replaced."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    write_private(draft, data)
    try:
        os.link(draft, path)
    except FileExistsError:
        pass
    except OSError:  # a file system without hard links
        draft.replace(path)
    draft.unlink(missing_ok=True)


def _free_attempt(root: Path, job: JobName, wrapper: str) -> _FreeAttempt | None:
    """The attempt to join or to open in `root`, or None while another job is running there."""
    last = max(layout.attempt_numbers(names_in(root)), default=0)
    folder, following = layout.attempt_folder(root, last), _FreeAttempt(last + 1, is_open=False)
    names = _await_opening(folder) if last else []
    if layout.PROBE not in names or layout.VERDICT in names:
        return following
    wrappers = layout.log_parts(names_in(folder / layout.LOGS)).keys()
    exited = layout.exits(names_in(folder / layout.EXITS)).keys()
    here = {name for name in wrappers if layout.host_of(name) == layout.host_of(wrapper)}
    gone = {name for name in here if name == wrapper or not _is_alive(name)} | here & exited
    heartbeat = layout.WATCH if layout.WATCH in names else LAUNCH
    if not wrappers - exited - gone or age(folder / heartbeat) >= _ABANDONED:
        return following
    if not _may_be_one_job(job, read_json(folder / LAUNCH) or {}):
        return None
    is_sweep = job.task and job.peers == "possible"  # its first tasks may end before the last begin
    if files.STOP in names or (
        gone and not is_sweep
    ):  # a new start, which the other nodes will follow
        return following if job.peers == "declared" else None
    return _FreeAttempt(last, is_open=True)


def _await_opening(folder: Path) -> list[str]:
    """The names in an attempt, once the wrapper that is making it has finished."""
    deadline = time.monotonic() + _OPENING_TIME
    while not {layout.PROBE, layout.VERDICT} & set(names := names_in(folder)):
        if time.monotonic() > deadline or not os.access(folder, os.R_OK):
            break
        time.sleep(0.05)
    return names


def _is_alive(wrapper: str) -> bool:
    try:
        os.getpgid(int(wrapper.rpartition(".")[2]))
    except (OSError, OverflowError):
        return False
    return True


def age(path: Path) -> float:
    """Seconds since the file changed, on the file system's clock, since ours may differ from it."""
    now = path.with_name(f".now.{os.urandom(4).hex()}")
    now.touch(0o600)
    try:
        return now.stat().st_mtime - path.stat().st_mtime
    finally:
        now.unlink()


def pack_probe() -> bytes:
    """The probe package as a zip archive, which the job's own Python imports."""
    source, buffer = Path(probe.__file__).parent, io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in sorted(source.rglob("*.py")):
            name = path.relative_to(source).as_posix()
            inside = name if name == "sitecustomize.py" else f"{_PROBE_PACKAGE}/{name}"
            archive.writestr(zipfile.ZipInfo(inside), path.read_bytes())
    return buffer.getvalue()


def with_probe(environment: Mapping[str, str], archive: Path) -> dict[str, str]:
    """The environment with the probe's archive first on PYTHONPATH."""
    # Python would take `..` out of it without looking at links.
    path = str(archive.resolve() if ".." in archive.parts else archive.absolute())
    joined = os.pathsep.join(filter(None, [path, environment.get("PYTHONPATH")]))
    probed = {
        **environment,
        "PYTHONPATH": joined,
        _PROBE_VARIABLE: path,
        JOB: scheduler_job(environment),
    }
    probed.pop(CLAIM, None)  # left by the probe of an outer `run`
    return probed
