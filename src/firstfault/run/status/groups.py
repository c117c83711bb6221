"""Group the ranks of a running job by what they do, and at which line."""

from __future__ import annotations

from functools import cache

from firstfault.model.report import RankGroup
from firstfault.probe.stacks import waits_for_loader
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.exits import code_of
from firstfault.read.run_folder.state import ProcessState, Stack
from firstfault.reason.hangs.operations import place

_CONDITIONS = {
    "joining": "joining the other ranks",
    "stopped": "stopped by a signal or a debugger",
    "unresponsive": "running no Python",
}


def by_line(state: AttemptState, *, is_current: bool) -> list[RankGroup]:
    """The groups, the largest first. Unless `is_current`, all is said to have been so."""
    groups: dict[str, tuple[Stack, list[int]]] = {}
    read_stack = cache(lambda stack: (place(stack), waits_for_loader(stack)))
    for member in state.ranks:
        stack = member.error.chain[-1].stack if member.error else member.activity.stack
        stack = stack if member.error or member.active else ()
        where, is_loading = read_stack(stack)
        text = _doing(member, is_loading) + (f" at {where}" if where else "")
        is_heard = is_current and member.node not in state.silent and not member.activity.stale
        if member.active and not is_heard:
            text = f"last seen {text}"
        _, ranks = groups.setdefault(text, (stack, []))
        if member.process.rank is not None:
            ranks.append(member.process.rank)
    found = (RankGroup(tuple(sorted(ranks)), t, stack=at) for t, (at, ranks) in groups.items())
    return sorted(found, key=lambda group: (-len(group.ranks), group.ranks))


def _doing(member: ProcessState, is_loading: bool) -> str:
    activity = member.activity
    if member.error:
        return f"raised {member.error.chain[-1].type}"
    if member.ending:
        if (code := code_of(member.ending)) is None:
            return "exited"
        return f"exited on signal {-code}" if code < 0 else f"exited with code {code}"
    if activity.condition in _CONDITIONS:
        return _CONDITIONS[activity.condition]
    if activity.waiting:
        wait = f"waiting in {activity.call or 'a collective'}"
        return "waiting for the GPU" if activity.awaited == "gpu" else wait
    if is_loading:
        return "waiting for the DataLoader"
    return "starting" if activity.condition == "starting" and not member.rhythm else "running"
