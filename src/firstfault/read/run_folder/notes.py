"""Notes on what the probes saw, for the report. Each function returns one, or None."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from firstfault.model.frames import innermost_user_frame
from firstfault.model.words import name_hosts, name_ranks
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.state import ProcessState

_LEAST_SAMPLES, _LEAST_WAITS = 12, 6
_WAITING_SHARE, _STRAGGLER_SHARE = 0.6, 0.25
_MOST_HANDLED = 2
_BLIND_SPOTS = {
    "old-nccl": "Before torch 2.5, NCCL's flight recorder has no counters",
    "old-gloo": "Before torch 2.8, Gloo has no flight recorder",
    "recorder-off": "The flight recorder's size is set to 0",
    "blocking-wait": "TORCH_NCCL_BLOCKING_WAIT stops the flight recorder's counters",
    "rocm": "On ROCm, reading the flight recorder can hang a job",
    "backend": "The backend {} feeds no flight recorder",
}


def missing_ranks(state: AttemptState) -> str | None:
    """Why the probe is in fewer processes than the job has ranks."""
    attached, size = len(state.ranks), state.world_size
    if attached and attached >= (size or 0):
        return None
    if attached:
        seen = {each.process.rank for each in state.ranks}
        absent = name_ranks(set(range(size or 0)) - seen)
        return (
            f"{attached} of {size} ranks attached, and {absent} did not: not started, or on a node "
            "that does not share this folder or did not get PYTHONPATH."
        )
    if state.launchers:
        hosts = name_hosts(sorted({each.process.host or "" for each in state.launchers}))
        return f"No rank attached: the launcher on {hosts} had not got past the rendezvous."
    if state.nodes:
        return (
            "No rank attached: the probe was loaded, but no process that it reached had a rank or "
            "called init_process_group."
        )
    probe = state.folders[0] / layout.PROBE
    if state.container:
        return (
            f"No rank attached: {state.container} must mount the run folder, and put {probe} "
            "(it is in FIRSTFAULT_PROBE) first in the container's own PYTHONPATH."
        )
    return (
        "No rank attached: no Python 3.8+ process both loaded the probe and imported torch. "
        "`python -I`, `-E` or `-S` skips the probe, as does a script or container that replaces "
        "PYTHONPATH: put $FIRSTFAULT_PROBE first in it."
    )


def straggler(state: AttemptState) -> str | None:
    """Ranks that were rarely found in a collective, by the counts that the first release stored."""
    sampled = [each for each in state.ranks if each.wait_counters.samples >= _LEAST_SAMPLES]
    slow = [each for each in sampled if _share(each) <= _STRAGGLER_SHARE]
    rest = [each for each in sampled if _share(each) > _STRAGGLER_SHARE]
    if not slow or len(slow) > len(rest) or len(sampled) < (state.world_size or 0):
        return None
    waiting = median(map(_share, rest))
    # One long wait, as for a checkpoint, fills many samples too.
    least = max(_LEAST_WAITS, 2 * max(each.wait_counters.distinct_waits for each in slow))
    if (
        waiting < _WAITING_SHARE
        or median(each.wait_counters.distinct_waits for each in rest) < least
    ):
        return None
    who = name_ranks(each.process.rank or 0 for each in slow)
    hosts = name_hosts(sorted({each.process.host or "" for each in slow}))
    return (
        f"{who.capitalize()} ({hosts}) {'is a straggler' if len(slow) == 1 else 'are stragglers'}: "
        f"the others spend about {round(waiting * 10) * 10}% of their time waiting in collectives."
    )


def _share(member: ProcessState) -> float:
    return member.wait_counters.waits / member.wait_counters.samples


def still_working(state: AttemptState) -> str | None:
    """The ranks that others have long waited for, and that move data or print."""
    working = state.working
    if not working or all(each.waited < state.stall for each in state.heard() if each.active):
        return None
    who = name_ranks(each.process.rank or 0 for each in working)
    return f"Waiting for {who}, which {'is' if len(working) == 1 else 'are'} still working."


def blind_spot(state: AttemptState) -> str | None:
    """What this job's torch or backend does not let the probe see."""
    code = next((node.blind_spot for node in state.nodes.values() if node.blind_spot), None)
    if code is None:
        return None
    kind, _, name = code.partition(" ")
    return (
        f"{_BLIND_SPOTS.get(kind, kind).format(name)}, so unfinished operations cannot be seen. "
        "A hang is still reported, from stacks and counts of collectives."
    )


def missing_nvml(state: AttemptState) -> str | None:
    """The hosts on which NVML cannot be used."""
    hosts = sorted(
        {node.host for node in state.nodes.values() if node.nvml in ("absent", "refused")}
    )
    text = f"NVML is not available on {name_hosts(hosts)}, so GPU errors and load cannot be seen."
    return text if hosts else None


def silent_nodes(state: AttemptState) -> str | None:
    """The hosts whose monitors have stopped writing."""
    hosts = name_hosts(sorted({state.nodes[name].host for name in state.silent}))
    text = f"{hosts} stopped reporting: down, frozen, or cut off from the run folder."
    return text if hosts else None


def handled_exceptions(state: AttemptState) -> Iterator[str]:
    """A rank that caught an exception, and is stuck in the code that handles it."""
    ranks: dict[str, list[int]] = {}
    for member in state.ranks:
        caught = member.activity.handling
        if caught and member.process.rank is not None and not member.error:
            frame = innermost_user_frame(caught.stack)
            place = f", raised in {frame.function} ({frame.file}:{frame.line})" if frame else ""
            what = f"{caught.type}: {caught.text.strip().partition(chr(10))[0][:200]}{place}"
            ranks.setdefault(what, []).append(member.process.rank)
    for what, who in sorted(ranks.items(), key=lambda pair: len(pair[1]))[:_MOST_HANDLED]:
        yield f"{name_ranks(who).capitalize()} had caught, and had not finished handling, {what}."
