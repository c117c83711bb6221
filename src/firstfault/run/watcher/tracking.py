"""Follow the nodes' files and the output over time, and measure how long the job has been stuck."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path

from firstfault.probe.system.usage import OutputFollower
from firstfault.read.log.losses import has_non_finite_loss
from firstfault.read.log.progress import printed_step
from firstfault.read.run_folder.attempt import AttemptState, load_attempt
from firstfault.read.run_folder.state import NodeState

_LEAST_SILENCE = 4.0
_MOST_MARKS, _MOST_SEARCHED = 64, 8
_OUTPUT_PERIOD, _OUTPUT_SHARE = 1.0, 0.01


class NodeTracker:
    """Reads the nodes' files, and notices which have stopped changing.

    A file's age is counted on our own clock, from when we saw it change. No other clock is trusted.
    """

    def __init__(self, folder: Path, clock: Callable[[], float] = time.monotonic) -> None:
        self.folder, self.clock = folder, clock
        self.read_at = float("-inf")
        self.cost = 0.0
        self.silent: dict[str, int] = {}  # nodes, with the beat at which they stopped
        self.moving: set[str] = set()  # nodes that have been seen to write, and are not silent
        self._changes: dict[str, tuple[int, float]] = {}

    def read(self) -> AttemptState:
        """Load the attempt, and update `silent` and `moving`."""
        started = self.clock()
        state = load_attempt([self.folder])
        self.read_at = self.clock()
        self.cost = self.read_at - started
        self.silent = {}
        for name, node in state.nodes.items():
            beat, since = self._changes.get(name, (None, started))
            if beat != node.beat:
                self._changes[name] = node.beat, self.read_at
                if beat is not None:
                    self.moving.add(name)
            overdue = beat == node.beat and started - since >= silence_limit(node)
            # Slurm kills a monitor with its step. With nothing left to watch, that is no loss.
            is_needed = any(each.active for each in (*node.ranks, *node.launchers))
            if not node.closed and is_needed and (overdue or name in state.silent):
                self.silent[name] = node.beat
        state.silent = set(self.silent)
        self.moving -= state.silent
        return state

    def age(self) -> float:
        return self.clock() - self.read_at


class OutputTracker:
    """Tracks how long ago the job's saved output last said something new, and its steps."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self.non_finite = 0  # the looks in a row that found a loss of NaN or infinity
        self.printed: list[tuple[float, int]] = []  # times on the file system's clock, and steps
        self.paths: list[Path] = []  # each wrapper's current file
        self._output = OutputFollower()
        self._advanced = self._due = clock()

    def follow(self) -> None:
        started = self.clock()
        if started >= self._due:
            if self._output.has_advanced(self.paths):
                self._advanced = started
            if fresh := self._output.fresh[:_MOST_SEARCHED]:
                is_shown = any(has_non_finite_loss(text) for _, text in fresh)
                self.non_finite = self.non_finite + 1 if is_shown else 0
            steps = ((at, printed_step(text)) for at, text in fresh)
            if found := next(((at, step) for at, step in steps if step is not None), None):
                self._note_step(*found)
            self._due = started + max(_OUTPUT_PERIOD, (self.clock() - started) / _OUTPUT_SHARE)

    def _note_step(self, at: float, step: int) -> None:
        """Keep a new step, and drop the one that its neighbours predict best if there are many."""
        marks = self.printed
        if not marks or (step != marks[-1][1] and at > marks[-1][0] + 0.01):
            marks.append((round(at, 2), step))
        if len(marks) > _MOST_MARKS:
            errors = [
                abs(own - first - (last - first) * (middle - start) / (end - start or 1.0))
                for (start, first), (middle, own), (end, last) in zip(
                    marks, marks[1:], marks[2:], strict=False
                )
            ]
            del marks[errors.index(min(errors)) + 1]

    def age(self) -> float:
        return self.clock() - self._advanced


def seconds_idle(state: AttemptState, moving: set[str]) -> float:
    """The seconds for which nothing in the job has worked or printed anything new; 0 in doubt."""
    nodes = [node for node in state.nodes.values() if not node.closed]
    idle = min((node.idle if node.name in moving else 0.0 for node in nodes), default=0.0)
    # Ranks that this folder does not hold may be the ones at work.
    return min(idle, state.output_age, state.quiet) if state.has_all_ranks else 0.0


def silence_limit(node: NodeState) -> float:
    """The seconds after which a node whose file has not changed counts as silent."""
    return max(_LEAST_SILENCE, 3 * node.interval)


def longest_live_wait(state: AttemptState) -> float:
    return max((each.waited for each in state.heard() if each.active), default=0.0)


def has_resumed(state: AttemptState) -> bool:
    """Whether a stall has ended in progress, and not in the waiters' failure, stop or silence."""
    if state.first_failure is not None or any(end.status for end in state.exits.values()):
        return False
    moving = (each for each in state.heard() if each.activity.condition != "stopped")
    is_waited = any(each.waited for each in state.ranks)
    return bool(state.working) or any(
        (each.activity.still if is_waited else each.activity.stood) < state.stall for each in moving
    )


def seconds_without_progress(state: AttemptState, moving: set[str]) -> float:
    """The seconds for which no rank has moved or worked while one waited, or after one failed.

    Each node counts the seconds itself, so a stale file can only understate them. A wait counts
    only if its node has been seen to write.
    """
    live = [each for each in state.heard() if each.active and each.activity.condition != "stopped"]
    current = [each for each in live if each.node in moving]
    waited = max((each.waited for each in current), default=0.0)
    # Tasks that never formed a group, as in a sweep, do not need the one that failed.
    is_needed = any(each.proved for each in current) and not state.is_sweep
    if is_needed and any(end.status for end in state.exits.values()):
        waited = float("inf")
    return min([waited, state.quiet, *(each.activity.still for each in live)])
