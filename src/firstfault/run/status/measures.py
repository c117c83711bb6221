"""A job's step, speed and memory, summed up over its ranks."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from statistics import median_low

from firstfault.model.status import FreeMemory, MemoryUse, Speed
from firstfault.read.log.progress import printed_step
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.run.status.silence import changed_at

_LOGS_READ, _TAIL = 4, 32 << 10


def step(state: AttemptState) -> int | None:
    """The last step that the job printed or, if it prints none, its optimizer's count."""
    logs = sorted((parts[-1] for parts in state.logs.values()), key=changed_at, reverse=True)
    for log in logs[:_LOGS_READ]:
        if (found := printed_step(_end_of(log))) is not None:
            return found
    if state.printed:
        return state.printed[-1][1]
    counts = [each.rhythm.steps for each in state.ranks if each.rhythm and each.rhythm.counts_steps]
    return median_low(counts) if counts else None


def _end_of(log: Path) -> bytes:
    """The end of a log, without a last number that may be half written."""
    try:
        with log.open("rb") as file:
            file.seek(max(log.stat().st_size - _TAIL, 0))
            return file.read(_TAIL).rstrip(b"0123456789,")
    except OSError:
        return b""


def speed(state: AttemptState) -> Speed | None:
    timed = [each.rhythm for each in state.ranks if each.rhythm and each.rhythm.best > 0]
    timed = [each for each in timed if each.counts_steps] or timed
    if not timed or state.is_sweep:  # whose tasks have no speed in common
        return None
    now, best = median_low(each.step for each in timed), median_low(each.best for each in timed)
    return Speed(now, best, "step" if timed[0].counts_steps else "collective")


def memory(state: AttemptState) -> Iterator[MemoryUse]:
    """Each kind of memory of which some rank holds any."""
    measured = [
        (each.memory, each.process.rank)
        for each in state.ranks
        if each.memory and each.process.rank is not None
    ]
    for holder in ("rank", "workers", "gpu"):
        amounts = [getattr(own, holder) for own, _ in measured]
        if most := max(amounts, default=0):
            largest, rank = measured[amounts.index(most)]
            limit = largest.gpu_capacity if holder == "gpu" else None
            yield MemoryUse(holder, median_low(amounts), most, rank, limit or None)


def least_free_memory(state: AttemptState) -> FreeMemory | None:
    found = (
        FreeMemory(node.host, node.memory.free, node.memory.limit)
        for node in state.nodes.values()
        if node.memory
    )
    return min(found, key=lambda each: each.free, default=None)
