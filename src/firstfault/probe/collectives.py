"""Read a rank's process groups, counters and flight recorders, without importing torch."""

from __future__ import annotations

import json
import pickle
import sys
from typing import Any, Iterator, NamedTuple

from . import environment

_MOST_COUNTED_GROUPS = 64
_SETTLED_SAMPLES = 20
_STAGES = ("enqueued", "started", "completed")
_FIELDS = (
    *("pg_id", "process_group", "profiling_name", "collective_seq_id", "seq_id", "is_p2p"),
    *("p2p_seq_id", "record_id", "state", "retired", "input_sizes", "input_dtypes"),
)
_FINISHED_KEPT, _MOST_UNFINISHED, _MOST_DUMPED_GROUPS, _MOST_TENSORS = 14, 20, 32, 8
_GLOO_DUMP = "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb"  # c10d::dump_fr_trace_json(bool, bool)
_ENTRIES = '"entries":['


def _c10d() -> Any:
    """The module distributed_c10d, once its import has finished."""
    module = sys.modules.get("torch.distributed.distributed_c10d")
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _native() -> Any:
    return sys.modules.get("torch._C._distributed_c10d")


def membership() -> tuple[int, int] | None:
    """The rank and world size, while the default group exists."""
    module = _c10d()
    try:
        return (module.get_rank(), module.get_world_size()) if module.is_initialized() else None
    except Exception:
        return None


def versions() -> dict[str, str]:
    """The versions of Python and of the training libraries that have been imported."""
    found = {"python": "{}.{}.{}".format(*sys.version_info)}
    for name in ("torch", "accelerate", "deepspeed", "transformers", "lightning"):
        version = getattr(sys.modules.get(name), "__dict__", {}).get("__version__")
        if isinstance(version, str):
            found[name] = str(version)
    return found


def uses_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


class Backend(NamedTuple):
    """One backend of one group. `cpu:gloo,cuda:nccl` makes two, and each counts for itself."""

    group: str  # the name that all ranks share
    kind: str  # "nccl", "gloo", ...
    device: Any
    local_id: str | None  # its key in the NCCL recorder's `pg_status`


class GroupCounters:
    """How far this rank has come in each of its groups, read with no CUDA call.

    No group or backend is kept between calls, or its destructor could run on our thread.
    """

    def __init__(self) -> None:
        self.backends: list[Backend] = []
        self.entered: dict[Backend, int] = {}  # the sequence number of its last collective
        # The numbers of the last work that was enqueued, started and completed, by recorder and
        # local id. Sends have numbers of their own, which show here too.
        self.status: dict[tuple[str, str], tuple[int, ...]] = {}
        self.described: dict[str, dict[str, Any]] = {}  # by group
        self._known: list[tuple[int, str]] = []
        self._steady = 0

    def update(self, *, is_blocked: bool) -> bool:
        """Read the counters, and return whether any has moved."""
        groups = {name: group for group, name in list(_world("pg_names").items())}
        known = [(id(group), name) for name, group in groups.items()]
        if known != self._known:
            self._discover(groups)
            self._known, self._steady = known, 0
        has_entered = self._read_sequence_numbers(groups)
        self._steady += has_entered
        # torch walks `pg_status` with no lock, and adds to it at a group's first operation. So it
        # is left alone while first operations are likely: at the start, and in a call that blocks.
        if has_entered:
            is_safe = self._steady > _SETTLED_SAMPLES or all(map(self.entered.get, self.backends))
        else:
            is_safe = not is_blocked or self.is_open()
        before = self.status
        if is_safe:
            self.status = _read_status()
        return has_entered or self.status != before

    def _discover(self, groups: dict[str, Any]) -> None:
        """Find each group's backends and members, after the set of groups has changed."""
        found: dict[tuple[str, str], Backend] = {}
        self.described = {}
        for name, group in groups.items():
            for device in getattr(group, "_device_types", ()):
                backend = group._get_backend(device)
                local_id = getattr(getattr(backend, "wrapped_pg", backend), "uid", None)
                kind = _kind(backend)
                key = None if local_id is None else str(local_id)
                found.setdefault((name, kind), Backend(name, kind, device, key))
            members = sorted(_world("pg_group_ranks").get(group, ()))
            description = getattr(group, "group_desc", "")
            self.described[name] = {"description": description, "members": _compact(members)}
        self.backends = list(found.values())
        self.entered = {each: self.entered.get(each, 0) for each in self.backends}

    def _read_sequence_numbers(self, groups: dict[str, Any]) -> bool:
        """Update `entered`, and return whether it has changed.

        Each read hands the GIL over and back, so a steady job is read only up to a first change.
        """
        has_moved, is_skipping, busiest = False, False, self._busiest()
        for at, backend in enumerate(list(self.backends)):
            if is_skipping and backend != busiest:
                continue
            try:
                own = groups[backend.group]._get_backend(backend.device)
                number = int(own._get_sequence_number_for_group())
            except Exception:  # not every backend counts
                continue
            if number != self.entered[backend]:
                self.entered[backend], has_moved = number, True
                self.backends.insert(0, self.backends.pop(at))
                is_skipping = is_skipping or (at == 0 and self._steady > _SETTLED_SAMPLES)
        return has_moved

    def _busiest(self) -> Backend | None:
        return max(self.entered, key=self.entered.__getitem__, default=None)

    def pace(self) -> tuple[str, int]:
        """The group with the most collectives, which is always read, and their count."""
        busiest = self._busiest()
        return (f"{busiest.group} {busiest.kind}", self.entered[busiest]) if busiest else ("", 0)

    def is_open(self, recorder: str | None = None) -> bool:
        """Whether work seems unfinished. It can end out of order, so this is only a hint."""
        return any(
            enqueued != completed
            for (kind, _), (enqueued, _, completed) in self.status.items()
            if recorder in (None, kind)
        )

    def is_inside(self) -> bool:
        """Whether it is in a collective. Only NCCL's timing tells where the GPU itself is."""
        timed = [numbers for numbers in self.status.values() if numbers[1]]
        return any(started != done for _, started, done in timed) if timed else self.is_open()

    def is_timed(self) -> bool:
        """Whether the start of a collective is known, as under TORCH_NCCL_ENABLE_TIMING."""
        return any(kind == "nccl" and numbers[1] for (kind, _), numbers in self.status.items())

    def is_launching(self) -> bool:
        """Whether NCCL has not been given a collective that was called: it may be connecting."""
        return any(
            self.entered[each] > self.status.get(("nccl", each.local_id or ""), (0,))[0]
            for each in self.backends
            if "nccl" in each.kind
        )

    def rows(self) -> list[dict[str, Any]]:
        """The counters that ranks can compare. Gloo's are left out, as they count sends too."""
        rows, unused = [], () if self.blind_spot() else (0, 0, 0)
        for each in sorted(self.backends, key=lambda each: (not self.entered[each], each.group)):
            status = unused and self.status.get(("nccl", each.local_id or ""), unused)
            if each.kind != "gloo":
                own = {"name": each.group, "entered": self.entered[each]}
                rows.append({**own, **self.described[each.group], **dict(zip(_STAGES, status))})
        return rows[:_MOST_COUNTED_GROUPS]

    def blind_spot(self) -> str | None:
        """Why the recorder will not tell which operations have finished, if it will not."""
        kinds = {each.kind for each in self.backends}
        if kinds == {"gloo"}:
            if not hasattr(_native(), "_dump_fr_trace_json"):
                return "old-gloo"
        elif others := sorted(kinds - {"gloo", "nccl"}):
            return f"backend {others[0]}"
        elif environment.is_true("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"):
            return "blocking-wait"
        elif _is_rocm():
            return "rocm"
        elif kinds and not hasattr(_native(), "_dump_nccl_trace_json"):
            return "old-nccl"
        return "recorder-off" if environment.is_recorder_off() else None


def _world(table: str) -> Any:
    """One of the tables in which torch keeps the process groups."""
    return getattr(getattr(_c10d(), "_world", None), table, {})


def _kind(backend: Any) -> str:
    """The backend's name. Torch 2.14's rewritten NCCL backends feed no recorder, so they differ."""
    name = type(getattr(backend, "wrapped_pg", backend)).__name__
    special = {"ProcessGroupNCCL2": "nccl2", "ProcessGroupNCCLLazy": "nccl-lazy"}
    return special.get(name) or str(backend.name())


def _compact(members: list[int]) -> object:
    """The members as a range where they form one, and otherwise as a list."""
    step = members[1] - members[0] if len(members) > 1 else 1
    span = range(members[0], members[-1] + 1, step) if members else range(0)
    return {"range": [span.start, span.stop, step]} if list(span) == members else members


def _is_rocm() -> bool:
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


def _read_status() -> dict[tuple[str, str], tuple[int, ...]]:
    """The recorders' `pg_status`, in the form of `GroupCounters.status`."""
    dumpers = {"gloo": "_dump_fr_trace_json"}
    if not _is_rocm():  # there, each call may also dump every communicator, which can hang
        dumpers["nccl"] = "_dump_nccl_trace_json"
    found = {}
    for recorder, name in dumpers.items():
        if dump := getattr(_native(), name, None):
            for local_id, status in json.loads(dump(False, False)).get("pg_status", {}).items():
                numbers = (int(status[f"last_{stage}_collective"]) for stage in _STAGES)
                found[recorder, local_id] = tuple(max(number, 0) for number in numbers)
    return found


def gloo_trace() -> dict[str, Any] | None:
    """Gloo's recorder entries, which are safe to read at any time. None if torch has none.

    A full recorder takes 70 ms to dump, and torch's Python binding holds the GIL for all of it. So
    the C++ function is called as torch's own control plane calls it, without the GIL.
    """
    ctypes: Any = sys.modules.get("ctypes")
    if ctypes is None or not hasattr(_native(), "_dump_fr_trace_json"):
        return None
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    if not hasattr(library, _GLOO_DUMP):
        return None
    fields = [("data", ctypes.c_void_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16)]
    dump = getattr(library, _GLOO_DUMP)
    dump.restype = type("String", (ctypes.Structure,), {"_fields_": fields})  # a std::string
    string = dump(ctypes.c_bool(True), ctypes.c_bool(False))
    text = ctypes.string_at(string.data, string.size).decode()
    library._ZdlPv(ctypes.c_void_p(string.data))  # operator delete
    return trimmed(list(_entries_in(text)))


def nccl_trace() -> dict[str, Any] | None:
    """NCCL's recorder entries. Reading them queries CUDA events, which can break a running job."""
    if hasattr(_native(), "_dump_nccl_trace_json"):
        document = json.loads(_native()._dump_nccl_trace_json(True, False))
    elif hasattr(_native(), "_dump_nccl_trace"):
        document = pickle.loads(_native()._dump_nccl_trace(True, False, False))
    else:
        return None
    return {**trimmed(document.get("entries", [])), "pg_status": document.get("pg_status", {})}


def _entries_in(text: str) -> Iterator[dict[str, Any]]:
    """The entries of a JSON dump, parsed one at a time so that the GIL is never held for long."""
    decoder, found = json.JSONDecoder(), text.find(_ENTRIES)
    at = found + len(_ENTRIES)
    while found >= 0 and text[at] == "{":
        entry, end = decoder.raw_decode(text, at)
        at = end + 1
        yield entry


def trimmed(entries: list[dict[str, Any]]) -> dict[str, Any]:
    """A dump with each group's unfinished entries, and the last few that have finished."""
    by_group: dict[int, list[dict[str, Any]]] = {}
    for entry in reversed(entries):
        by_group.setdefault(entry["pg_id"], []).append(entry)
    kept: list[dict[str, Any]] = []
    for newest_first in list(by_group.values())[:_MOST_DUMPED_GROUPS]:
        own, finished = [], 0
        for entry in newest_first:
            own.append(entry)
            finished += bool(entry.get("retired") or entry["state"] == "completed")
            if finished >= _FINISHED_KEPT:
                break
        own.reverse()
        # A CPU can be hundreds of operations ahead of the one that is stuck.
        del own[_FINISHED_KEPT + _MOST_UNFINISHED : -1]
        kept += map(_brief, own)
    return {"entries": sorted(kept, key=lambda entry: entry["record_id"])}


def _brief(entry: dict[str, Any]) -> dict[str, Any]:
    values = ((field, entry[field]) for field in _FIELDS if field in entry)
    return {
        field: value[:_MOST_TENSORS] if isinstance(value, list) else value
        for field, value in values
    }
