"""Read the nodes' files from time to time, and notice which have stopped changing."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from pathlib import Path

from firstfault.read.run_folder.attempt import AttemptState, load_attempt
from firstfault.read.run_folder.state import NodeState

_LEAST_SILENCE = 4.0


class Survey:
    """Age is counted on our own clock, from when we saw a file change; no other is trusted."""

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder, self.clock = folder, clock
        self.taken = float("-inf")
        self.cost = 0.0
        self.silent: dict[str, int] = {}  # nodes, with the beat at which they stopped
        self.moving: set[str] = set()  # nodes that have been seen to write, and are not silent
        self._changes: dict[str, tuple[int, float]] = {}

    def take(self) -> AttemptState:
        started = self.clock()
        state = load_attempt([self.folder])
        self.taken = self.clock()
        self.cost = self.taken - started
        self.silent = {}
        for name, node in state.nodes.items():
            beat, since = self._changes.get(name, (None, started))
            if beat != node.beat:
                self._changes[name] = node.beat, self.taken
                if beat is not None:
                    self.moving.add(name)
            overdue = beat == node.beat and started - since >= patience(node)
            if not node.closed and (overdue or name in state.silent):
                self.silent[name] = node.beat
        state.silent = set(self.silent)
        self.moving -= state.silent
        return state

    def age(self) -> float:
        return self.clock() - self.taken


class Idleness:
    """For how long nothing in the whole job has worked or printed. Any doubt makes it 0."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._output: list[tuple[Path, int]] | None = None
        self._since = 0.0

    def seconds(self, state: AttemptState, moving: set[str]) -> float:
        nodes = [node for node in state.nodes.values() if not node.closed]
        idle = min((node.idle if node.name in moving else 0.0 for node in nodes), default=0.0)
        # Ranks that this folder does not hold may be the ones at work.
        if not (idle and state.has_all_ranks):
            self._output = None
            return 0.0
        output = [(parts[-1], _size(parts[-1])) for parts in state.logs.values()]
        if output != self._output:
            self._output, self._since = output, self.clock()
        return min(idle, self.clock() - self._since)


def _size(path: Path) -> int:
    try:
        with path.open("rb") as file:  # opening makes NFS ask the server
            return file.seek(0, os.SEEK_END)
    except OSError:
        return 0


def patience(node: NodeState) -> float:
    return max(_LEAST_SILENCE, 3 * node.interval)


def longest_live_wait(state: AttemptState) -> float:
    return max((each.waited for each in state.heard() if each.active), default=0.0)


def has_resumed(state: AttemptState) -> bool:
    """A wait also ends when the waiters fail, are stopped, or are no longer heard from."""
    if state.first_failure is not None or any(end.status for end in state.exits.values()):
        return False
    moving = (each for each in state.heard() if each.scene.condition != "stopped")
    return any(each.scene.still < state.stall for each in moving)


def seconds_without_progress(state: AttemptState, moving: set[str]) -> float:
    """For how long no rank has moved while one waited, or after one failed; else 0.

    Each node counts the seconds itself, so a stale file can only understate them. Only nodes
    that are seen to write can bear witness to a wait.
    """
    live = [each for each in state.heard() if each.active and each.scene.condition != "stopped"]
    witnesses = [each for each in live if each.node in moving]
    waited = max((each.waited for each in witnesses), default=0.0)
    # Tasks that never formed a group, as in a sweep, do not need the one that failed.
    if any(each.proved for each in witnesses) and any(end.status for end in state.exits.values()):
        waited = float("inf")
    return min([waited, *(each.scene.still for each in live)])
