"""A node's file as typed values. docs/run-folder.md describes the fields that a monitor writes.

A field with a default may be missing from format 1, which must open for ever.
"""

from __future__ import annotations

import marshal
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, convert, field
from msgspec.structs import replace

from firstfault.model.events import Process
from firstfault.model.observations import Collective, Condition
from firstfault.model.report import Frame
from firstfault.model.trends import Memory, NodeMemory, Rhythm
from firstfault.read.dumps.flight import entries

_MOST_RANKS = 1 << 20
Stack = tuple[Frame, ...]
Seconds = Annotated[float, Meta(ge=-1e18, le=1e18)]  # neither infinite nor NaN


class StoredGroup(NamedTuple):
    """One rank's view of one process group, as the first release stored it."""

    name: str
    members: Sequence[int]
    entered: int  # seq of its last collective
    open: Collective | None
    recent: tuple[Collective, ...]


class StoredCounters(Struct, frozen=True):
    """One rank's numbers in one group. The last three are None where torch does not tell them."""

    name: str
    description: str
    entered: int  # seq of its last collective
    members: Sequence[int] = ()
    enqueued: int | None = None  # these may be the numbers of sends
    started: int | None = None
    completed: int | None = None


class StoredException(Struct):
    """One exception, as the probe saw it."""

    type: str
    text: str
    stack: Stack
    explicit: bool  # the next one of its chain was raised `from` it


class UncaughtError(Struct):
    """The exception that ended a process, last in the chain of those that led to it."""

    chain: Annotated[tuple[StoredException, ...], Meta(min_length=1)]
    waited: bool  # it came out of a wait for other ranks
    time: Seconds


class Ending(Struct):
    """How a process ended."""

    code: int | None  # negative for a signal; None when the launcher reaped it first
    orderly: bool  # Python ran its exit handlers
    time: Seconds
    crash: str  # faulthandler's first line
    stack: Stack
    seen: bool = False  # the process is known to be gone, though its code may not be


class ProcessActivity(Struct):
    """What a process is doing. For one that has failed or ended, what it did just before."""

    condition: Condition
    still: Seconds  # since it last made progress
    waiting: bool
    waited: Seconds  # in that wait
    stale: bool  # the stack is from before it fell silent
    call: str | None = None  # the function of torch.distributed that its main thread is in
    handling: StoredException | None = None
    awaited: str | None = None  # "ranks" or "gpu"
    stood: Seconds = 0.0  # at one line, or in one loop, with no progress
    worked: Seconds = math.inf  # since it moved data, on its GPU too
    wrote: Seconds = math.inf  # since it wrote anything at all
    thread: str | None = None  # "computing", "polling" or "asleep"
    gpu: str | None = None  # "working", "spinning" or "idle"
    # The file has these once for the whole node, and each process points to its own.
    stack: Stack = ()
    groups: tuple[StoredGroup, ...] = ()
    counters: tuple[StoredCounters, ...] = ()
    traces: Mapping[str, Any] = {}  # by recorder: a flight recorder dump, cut down


class WaitCounters(Struct):
    """How many collectives a rank has entered, and how often it was found waiting in one."""

    collectives: int
    unseen: int  # how many more it may have entered after its last report
    # What the first release stored in place of `rhythm`.
    samples: int = 0
    waits: int = 0  # the samples that found it in a collective
    distinct_waits: int = 0


class ProcessState(Struct):
    """A rank, a launcher or another process of the job."""

    process: Process
    node: str
    file: str
    proved: bool  # torch.distributed gave its rank; the environment may be a launcher's
    world_size: int | None
    activity: ProcessActivity = field(name="scene")
    wait_counters: WaitCounters = field(name="pace")
    error: UncaughtError | None = None
    ending: Ending | None = None
    gpu: int | None = None  # as NVML numbers it
    throttled: str | None = None  # by what
    progressed: Seconds = 0.0  # when it last made progress
    rhythm: Rhythm | None = None
    memory: Memory | None = None
    inspection: Any = None  # see inspection.py

    @property
    def active(self) -> bool:
        return not (self.error or self.ending)

    @property
    def is_leaving(self) -> bool:
        """Whether its script has ended without an exception, and its exit has not been seen."""
        ending = self.ending
        if self.error or ending is None:
            return False
        return ending.orderly and ending.code is None and not ending.seen

    @property
    def failed_at(self) -> float | None:
        if self.error:
            return self.error.time
        ending = self.ending
        return ending.time if ending and (ending.code or ending.crash) else None

    @property
    def waited(self) -> float:
        """For how long it has waited for others, or had when it ended."""
        return self.activity.waited if self.activity.waiting else 0.0


class OomKill(Struct):
    """A rise of the `oom_kill` count in the cgroup's file `counter`."""

    counter: str
    count: int
    time: Seconds


class GpuEvent(Struct):
    """A fault that NVML reported."""

    gpu: int
    bus: str
    kind: Literal["xid", "ecc", "lost", "reset"]
    xid: int | None
    time: Seconds


class PortEvent(Struct):
    """A rise of an RDMA port's error counter, or with the counter "state", the port going down."""

    port: str
    counter: str
    rise: int
    time: Seconds


class NodeState(Struct):
    """What one monitor knows of its node. Its times are on the file system's clock."""

    name: str
    file: str
    host: str
    beat: int
    interval: Seconds  # the longest that it leaves its file unchanged
    closed: bool  # its monitor has ended
    ranks: tuple[ProcessState, ...]
    launchers: tuple[ProcessState, ...]  # those that wait in the rendezvous
    others: tuple[ProcessState, ...]  # those that failed without being either
    oom_kills: tuple[OomKill, ...]
    uses_nccl: bool
    versions: Mapping[str, str]
    setting: str | None
    idle: Seconds = 0.0  # for which nothing of the job has worked there
    launcher_failed: bool = False
    has_collected: bool = field(default=False, name="collected")  # the evidence, before a stop
    blind_spot: str | None = None  # why its torch does not tell which operations have finished
    nvml: str | None = None  # "absent", "refused" or "hung"
    frames: Stack = ()  # those that the ranks' `rhythm` points to
    memory: NodeMemory | None = None
    replicas: Sequence[Any] = ()  # the fingerprints that its ranks' inspections point to
    gpu_events: tuple[GpuEvent, ...] = ()
    port_events: tuple[PortEvent, ...] = field(default=(), name="rdma_events")


def parse_node(name: str, file: str, document: Mapping[str, Any] | None) -> NodeState | None:
    """The state in a node's file, or None if the file is damaged."""
    try:
        return _node(name, file, document) if document else None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        return None


def _node(name: str, file: str, document: Mapping[str, Any]) -> NodeState:
    """The state, with its tables looked up and its times moved by the node's skew."""
    host, skew = document["host"] or name, convert(document["skew"], Seconds)
    stacks = [_shared(_stack, each) for each in document["stacks"]]
    groups = [_shared(_group, each) for each in document.get("groups", ())]
    counters = [_shared(_counters, each) for each in document.get("counters", ())]
    traces = [_shared(_traces, each) for each in document.get("traces", [{}])]

    def process_state(stored: Mapping[str, Any]) -> ProcessState:
        own = {key: value for key, value in stored["scene"].items() if value is not None}
        tabled = {
            "stack": stacks[own.pop("stack")],
            "groups": tuple([groups[index] for index in own.pop("groups", ())]),
            "counters": tuple([counters[index] for index in own.pop("counters", ())]),
            "traces": traces[own.pop("traces", 0)],
        }
        derived = {
            "process": (_count(stored["rank"]), host, stored["pid"], _count(stored["local_rank"])),
            "world_size": _count(stored["world_size"]),
            "scene": replace(convert({"waited": own["still"], **own}, ProcessActivity), **tabled),
        }
        parsed = convert({**stored, **derived, "node": name, "file": file}, ProcessState)
        parsed.progressed += skew
        rhythm, growth = parsed.rhythm, parsed.memory.growth if parsed.memory else ()
        for timed in (parsed.error, parsed.ending, rhythm, rhythm and rhythm.change, *growth):
            if timed:
                timed.time += skew
        return parsed

    roles = {key: [*map(process_state, document[key])] for key in ("ranks", "launchers", "others")}
    node = convert({**document, **roles, "name": name, "file": file, "host": host}, NodeState)
    _rank_by_siblings(node.ranks)
    events: list[OomKill | GpuEvent | PortEvent] = [*node.oom_kills, *node.gpu_events]
    for event in (*events, *node.port_events):
        event.time += skew
    return node


def _shared(parse: Callable[[Any], Any], value: Any) -> Any:
    """`parse(value)`, remembered: thousands of nodes write the same few stacks and counters."""
    return _parsed(parse, marshal.dumps(value, 2))


@lru_cache(maxsize=512)
def _parsed(parse: Callable[[Any], Any], key: bytes) -> Any:
    return parse(marshal.loads(key))


def _rank_by_siblings(ranks: Sequence[ProcessState]) -> None:
    """Give a rank to those that know only their local one, as under mp.spawn before they join."""
    places = [each.process for each in ranks]
    taken = {each.rank for each in places}
    offsets = {
        p.rank - p.local_rank for p in places if p.rank is not None and p.local_rank is not None
    }
    for each in ranks if len(offsets) == 1 else ():
        if each.process.rank is None and each.process.local_rank is not None:
            rank = min(offsets) + each.process.local_rank
            if rank >= 0 and rank not in taken:
                taken.add(rank)
                each.process = each.process._replace(rank=rank)


def _count(value: int | None) -> int | None:
    """A rank or a world size, unless it is out of range: the environment may say anything."""
    return value if value is not None and 0 <= value <= _MOST_RANKS else None


def members_of(given: Any) -> Sequence[int]:
    """A group's ranks, which are stored as a list or as a range."""
    if isinstance(given, dict):
        return range(*given["range"])[:_MOST_RANKS]
    return convert(given, tuple[int, ...])


def _stack(frames: Any) -> Stack:
    return convert(frames, Stack)


def _counters(row: Any) -> StoredCounters:
    numbers = convert({**row, "members": ()}, StoredCounters, strict=False)
    return replace(numbers, members=members_of(row["members"]))


def _traces(traces: Any) -> Mapping[str, Any]:
    """The dumps, with the parts checked that are used before the reader of dumps checks all."""
    for trace in filter(None, traces.values()):
        for group in trace["groups"].values():
            members_of(group["members"]), entries.text(group["description"])
        convert([entry["record_id"] for entry in trace["entries"]], list[int])
    return dict(traces)


def _group(group: Any) -> StoredGroup:
    calls = [(entries.collective(entry), entries.is_pairwise(entry)) for entry in group["recent"]]
    return StoredGroup(
        entries.text(group["name"]),
        members_of(group["members"]),
        int(group["entered"]),
        calls[-1][0] if group["open"] else None,
        tuple(call for call, is_pairwise in calls if not is_pairwise),
    )
