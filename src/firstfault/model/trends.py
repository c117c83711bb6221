"""What `run` measured of a job over time: each rank's steps, where they go, and its memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from firstfault.model.report import Frame

INNERMOST = 99  # as a depth: the time is in the line itself, and in no Python that it calls


@dataclass(slots=True)
class Steps:
    """Sums over some of one rank's steps. What is not a count is in seconds."""

    steps: int = 0
    stretches: int = 0  # that were timed; each is one step, unless steps are very quick
    seconds: float = 0.0
    longest: float = 0.0
    samples: int = 0  # of the working thread's stack
    sampled: float = 0.0  # the time that they stand for, of which the next eight are parts
    waits: float = 0.0  # in a call that may wait for other ranks or for the GPU
    native: float = 0.0  # in another long native call, which on a GPU may be such a wait too
    loader: float = 0.0  # waiting for a DataLoader's workers
    data: float = 0.0  # elsewhere in a DataLoader
    save: float = 0.0
    eval: float = 0.0
    compile: float = 0.0
    gc: float = 0.0
    compilations: int = 0  # the stretches in which the compiler was seen
    pairs: int = 0  # the steps with samples enough to split them into work and wait
    pair_work: float = 0.0
    pair_wait: float = 0.0
    pair_product: float = 0.0
    looks: int = 0  # at the collectives' counters
    inside: int = 0  # the looks that found one unfinished
    readings: int = 0  # of NVML
    busy: float = 0.0  # the sum of the shares of time in which a kernel ran
    traffic: float = 0.0  # and of those in which GPU memory was accessed
    traffic_squares: float = 0.0
    # A frame's number, its depth among the user's or `INNERMOST`, and its time but for waits.
    places: Sequence[tuple[int, int, float]] = ()
    # The number of the user's innermost frame, "waits" or an activity, and the time.
    lines: Sequence[tuple[int, str, float]] = ()


@dataclass(slots=True)
class Period:
    """Consecutive steps. The long ones took over 1.5 times as long as those around them."""

    usual: Steps
    long: Steps


@dataclass(slots=True)
class ChangePoint:
    """The point from which a rank's steps have been slower."""

    time: float
    steps: int  # that it had made by then
    measure: Literal["usual", "all"]  # the steps that show it
    before: Period


@dataclass(slots=True)
class Rhythm:
    """One rank's steps."""

    counts_steps: bool  # an optimizer's; otherwise collectives stand in for steps
    steps: int
    time: float  # of the last
    step: float  # the seconds that one takes now
    best: float
    recent: Period  # since the change, or else since the warm-up
    change: ChangePoint | None = None
    loader_line: Frame | None = None  # at which a loader worker that was never idle mostly stood
    cuda: bool = False
    timed: bool = False  # `Steps.inside` tells where the GPU is, and not only what is queued


@dataclass(slots=True)
class Growth:
    """A steady rise of memory that still went on at the last step."""

    holder: Literal["rank", "workers", "gpu"]
    time: float  # when it began
    steps: int  # that the rank had made by then
    start: int  # bytes
    rate: float  # bytes a second
    seconds: float


@dataclass(slots=True)
class Memory:
    """The bytes that one rank, its loader workers and its GPU held at the last reading."""

    rank: int
    workers: int
    gpu: int
    gpu_capacity: int
    jump: int  # how far the first two together rose within `jump_seconds`, near the end
    jump_seconds: float
    growth: Sequence[Growth] = ()


@dataclass(slots=True)
class NodeMemory:
    """The bytes of RAM that were left on a node, under the tightest limit."""

    free: int
    limit: int
    is_cgroup: bool  # or else the limit is the node's RAM
    fall: int  # how far `free` fell in the last few seconds


class RankTrend(NamedTuple):
    """The measurements of one rank."""

    rank: int
    host: str
    file: str  # that holds them
    rhythm: Rhythm | None = None
    frames: Sequence[Frame] = ()  # what the numbers in `Steps.places` stand for
    memory: Memory | None = None
    node_memory: NodeMemory | None = None
    throttled: str | None = None  # what slows its GPU down


@dataclass
class Trends:
    """The measurements of a whole job. Times are on the clock of the folder's file system."""

    ranks: Sequence[RankTrend] = ()
    printed: Sequence[tuple[float, int]] = ()  # times, and the steps then printed
    has_ended: bool = False


class RankHistory(NamedTuple):
    """One rank's bounded history, for plots."""

    rank: int
    steps: Sequence[tuple[float, int, float]]  # a time, the steps made by then, a step's seconds
    memory: Sequence[tuple[float, int, int, int]]  # a time, and the rank's, workers' and GPU's
