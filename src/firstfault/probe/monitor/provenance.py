"""Complete what the ranks tell of what they run on, and save the node's record."""

from __future__ import annotations

import hashlib
import json
import os
import re
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from ..provenance import ProcessFacts, options_in
from ..system import processes
from ..system.files import EARLY, PROVENANCE, file_name, make_folder, write_json
from ..system.memory import text

if TYPE_CHECKING:
    from .node import MonitoredNode
    from .process import MonitoredProcess

_SETTLED = 3.0  # seconds without an import, after which the record is saved again
_LONGEST_WAIT, _ALL_WAITS = 0.5, 2.0  # for the record, by ranks that are ending
_GIT_TIMEOUT = 20.0
_NCCL_HEAD = 16 << 20  # the library's texts come before its hundreds of megabytes of kernels
_NCCL_VERSION = re.compile(rb"[NR]CCL version :? ?(\d+\.\d+\.\d+)")
_NCCL = re.compile(r"(?m) (/.*/lib[nr]ccl\.so[\d.]*)$")
# Libraries whose file names hold their versions.
_LIBRARY = re.compile(r"(?m)/(lib(?:cuda|cudart|cudnn|cublas|amdhip64|fabric))\.so\.([\d.]+)$")
_MODULES = Path("/sys/module")
_RDMA_DEVICES = ("/dev/infiniband/uverbs", "/dev/cxi")
_INSTALLED = re.compile(r"([\w.]+)-(\d[^-]*)(?:-py[\d.]+)?\.(?:dist|egg)-info")


class ProvenanceWriter(threading.Thread):
    """Saves the record from a thread, because a disk or a driver may hang."""

    def __init__(self, folder: Path) -> None:
        super().__init__(daemon=True)
        self.folder = folder
        self.saved: str | None = None  # the name of the latest record
        self._members: Sequence[MonitoredProcess] = ()
        self._seen: object = None
        self._submitted: object = None
        self._changed_at, self._patience = 0.0, _ALL_WAITS
        self._turn = threading.Condition()
        self._is_due = self._is_busy = False
        self._of_script: dict[str, dict[str, Any]] = {}  # kept, since its processes may have gone
        self._nccl_versions: dict[str, str] = {}
        self._installed: dict[str, dict[str, str]] = {}

    def update(self, node: MonitoredNode, *, urgent: bool) -> None:
        """Save the record at first, once imports have settled, and when a process ends."""
        others = [each for each in node.members if each.role == "other"]
        members = [each for each in node.ranks() or others[-1:] if "provenance" in each.reported]
        seen = [(each.reported["provenance"], _has_communicated(each)) for each in members]
        now = time.monotonic()
        if seen != self._seen:
            self._seen, self._changed_at = seen, now
        is_first = not self._members or self._members[0] not in node.ranks() + others[-1:]
        is_ripe = urgent or is_first or now - self._changed_at >= _SETTLED
        with self._turn:
            if members and is_ripe and seen != self._submitted:
                self._submitted, self._members, self._is_due = seen, members, True
                self._turn.notify_all()
                if self.ident is None:
                    self.start()
            if urgent and self._patience > 0:
                self._turn.wait_for(lambda: not (self._is_due or self._is_busy), _LONGEST_WAIT)
                self._patience -= time.monotonic() - now

    def run(self) -> None:
        while True:
            with self._turn:
                self._is_busy = False
                self._turn.notify_all()
                self._turn.wait_for(lambda: self._is_due)
                self._is_due, self._is_busy, members = False, True, self._members
            with suppress(Exception):
                self._save(members)

    def _save(self, members: Sequence[MonitoredProcess]) -> None:
        # The one that has imported most has come furthest.
        first = max(members, key=lambda each: len(each.reported["provenance"]["imported"]))
        told = first.reported["provenance"]
        script, is_new = told["script"], told["script"] not in self._of_script
        known = self._of_script.setdefault(script, {})
        if living := next((each for each in (first, *members) if not each.ending), None):
            known.update(self._look_at(living))
        record = {**_record(told, self._installed), "imported": {}}
        for each in (*members, first):
            record["imported"].update(each.reported["provenance"]["imported"])
        if is_new:
            known["script_digest"] = _file_digest(script)
            self._write({**record, **known})  # in case what follows hangs
            known.update(gpus=_gpu_models(), git=self._git(script))
        self._write({**record, **known})

    def _write(self, record: dict[str, Any]) -> None:
        name = _digest(json.dumps(record, sort_keys=True).encode(), 16)
        if name != self.saved:
            _store(self.folder, name, record)
            self.saved = name

    def _look_at(self, member: MonitoredProcess) -> dict[str, Any]:
        """What /proc shows of a living process. It leaves out what it cannot tell yet."""
        pid = member.pid
        facts: dict[str, Any] = {"memory": _memory_limit(member.oom_counter)}
        maps = processes.read_proc(pid, "maps").decode(errors="replace")
        with suppress(OSError):
            facts["cpus"] = len(os.sched_getaffinity(pid))
        if libraries := dict(_LIBRARY.findall(maps)):
            facts["libraries"] = libraries
        if paths := sorted(set(_NCCL.findall(maps))):
            facts["nccl"] = {path: self._nccl_version(path) for path in paths}
        if maps and _has_communicated(member):
            facts["backend"] = "nccl" if member.reported.get("nccl") else "gloo"
            with suppress(OSError):
                facts["uses_rdma"] = _has_rdma_device_open(pid)
        return facts

    def _nccl_version(self, path: str) -> str:
        """The version in the library's file. torch reports the one that it was compiled with."""
        if path not in self._nccl_versions:
            found = None
            with suppress(OSError), open(path, "rb") as file:
                while not found and file.tell() < _NCCL_HEAD and (part := file.read(4 << 20)):
                    found = _NCCL_VERSION.search(part)
            self._nccl_versions[path] = found[1].decode() if found else ""
        return self._nccl_versions[path]

    def _git(self, script: str) -> dict[str, str] | None:
        """The script's commit and a digest of its tree's edits. One node asks for the whole job."""
        if not os.path.isfile(script):
            return None
        # These two commands never write to the repository, as `git status` and `git diff` do.
        git = ["git", "-C", os.path.dirname(script), "-c", "core.fsmonitor=false"]
        try:
            claim = "git-" + _digest(os.fsencode(script))
            make_folder(self.folder / "claims" / claim)
            commit, edits = (
                subprocess.run(
                    [*git, *words], capture_output=True, check=True, timeout=_GIT_TIMEOUT
                ).stdout
                for words in (["rev-parse", "HEAD"], ["diff-index", "--patch", "HEAD", "--"])
            )
        except (OSError, subprocess.SubprocessError):
            return None
        return {"commit": commit.decode().strip(), "edits": _digest(edits) if edits else ""}


def record_early_failure(archive: str, path: list[str]) -> None:
    """Save the record of this process, which has no monitor. `path` is its `sys.path`."""
    told = {**ProcessFacts().describe(), "path": path}
    record = {**_record(told, {}), "script_digest": _file_digest(told["script"])}
    _store(Path(archive).parent, EARLY + file_name(socket.gethostname(), 0), record)


def _store(folder: Path, name: str, record: dict[str, Any]) -> None:
    path = folder / PROVENANCE / f"{name}.json"
    if not path.exists():
        write_json(path, record)


def _record(told: dict[str, Any], listings: dict[str, dict[str, str]]) -> dict[str, Any]:
    """What may be stored of a process's facts, with the node's. `listings` keeps folders read."""
    installed: dict[str, str] = {}
    for folder in filter(os.path.isabs, reversed(told["path"])):
        if folder not in listings:
            listings[folder] = _installed_in(folder)
        installed.update(listings[folder])
    script = Path(told["script"])
    ports = Path("/sys/class/infiniband").glob("*/ports/*/state")
    kept = ("started", "joined", "imported", "python", "prefix")
    return {
        **{name: told[name] for name in kept if name in told},
        "script": script.parent.name if script.name == "__main__.py" else script.name,
        "options": options_in(told["words"]),
        "installed": installed,
        "kernel": os.uname().release,
        "driver": text(_MODULES / "nvidia/version") or text(_MODULES / "amdgpu/version"),
        "rdma_ports": sum("ACTIVE" in text(path) for path in ports),
        "shm": _shared_memory(),
    }


def _installed_in(folder: str) -> dict[str, str]:
    """The versions in a folder's listing. They tell of a package whose import failed, too."""
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return {}
    return {found[1]: found[2] for found in map(_INSTALLED.fullmatch, names) if found}


def _has_communicated(member: MonitoredProcess) -> bool:
    """Whether it is past its first collective, in which NCCL chooses its network."""
    return bool(member.reported.get("collectives", 0) > 1)


def _has_rdma_device_open(pid: int) -> bool:
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/{pid}/fd/{number}").startswith(_RDMA_DEVICES):
                return True
    return False


def _memory_limit(counter: Path | None) -> int | None:
    """The lowest limit of the node, of the memory cgroup that has this file and of those above.

    The one with the least room, which `memory.room` gives, may be another in each run.
    """
    folders: Iterable[Path] = counter.parents if counter else ()
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (text(folder / name) for folder in folders for name in names)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    lowest = min([total, *(int(each) for each in limits if each.isdecimal())])
    return _rounded(lowest)


def _shared_memory() -> int | None:
    try:
        space = os.statvfs("/dev/shm")
    except OSError:
        return None
    return _rounded(space.f_blocks * space.f_frsize)


def _rounded(size: int) -> int:
    """The size to its first five bits, since nodes of one kind differ by a few pages."""
    unit = 1 << max(size.bit_length() - 5, 0)
    return round(size / unit) * unit


def _gpu_models() -> list[str]:
    texts = map(text, sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")))
    return sorted({model for each in texts for model in re.findall(r"(?m)^Model:\s*(.+)", each)})


def _file_digest(path: str) -> str | None:
    try:
        return _digest(Path(path).read_bytes()) if os.path.isfile(path) else None
    except OSError:
        return None


def _digest(data: bytes, length: int = 8) -> str:
    return hashlib.sha256(data).hexdigest()[:length]
