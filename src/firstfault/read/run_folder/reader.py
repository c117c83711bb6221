"""From run folders to the observations and logs that the reasoning takes."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

from firstfault.model.errors import InputError
from firstfault.model.events import Event, FilePosition, Observed, Process
from firstfault.model.observations import Observations, Watch
from firstfault.model.report import Attempt, Outcome, Skipped
from firstfault.probe.system.files import RAS_REPORT, names_in, read_json
from firstfault.read.run_folder import hardware, layout, notes
from firstfault.read.run_folder.attempt import AttemptState, load_attempt
from firstfault.read.run_folder.exits import ExitOrder
from firstfault.read.run_folder.trends import trends
from firstfault.read.run_folder.waits import ended_in_a_wait, observe_standstill, observe_waits

_MOST_WRAPPERS_READ = 32


class RunFolder(NamedTuple):
    """What the folders of one job hold of the attempt that was asked for."""

    observations: Observations
    logs: list[Path]
    attempts: tuple[Attempt, ...]  # empty when there is only one
    state: AttemptState


def read(roots: Sequence[Path], attempt: int | None) -> RunFolder:
    """The run folders of one job, at the given attempt or else at the last."""
    numbers = {root: attempts_in(root) for root in roots}
    known = sorted({number for own in numbers.values() for number in own})
    if attempt is not None and attempt not in known:
        raise InputError(f"there is no attempt {attempt}: the run folder holds {len(known)}")
    state = load_attempt(
        layout.attempt_folder(root, attempt or own[-1])
        for root, own in numbers.items()
        if attempt is None or attempt in own
    )
    observations = observe(state)
    logs = _choose_logs(state, observations)
    summaries = (_summary(roots, number, number == (attempt or known[-1])) for number in known)
    return RunFolder(observations, logs, tuple(summaries) if len(known) > 1 else (), state)


def attempts_in(root: Path) -> list[int]:
    """The numbers of a run folder's attempts. Raises `InputError` if it cannot be read."""
    version = (read_json(root / layout.MARKER) or {}).get("format")
    if type(version) is not int:
        raise InputError(f"{root / layout.MARKER}: damaged or unreadable")
    if version > layout.FORMAT:
        raise InputError(
            f"{root}: written by a newer firstfault (format {version}; this one reads "
            f"{layout.FORMAT}): upgrade to open it"
        )
    numbers = layout.attempt_numbers(names_in(root))
    if not numbers or not os.access(layout.attempt_folder(root, numbers[-1]), os.R_OK):
        raise InputError(f"{root}: this run folder holds no attempt that you may read")
    return numbers


def observe(state: AttemptState) -> Observations:
    """All that an attempt's state shows of the job, apart from its output."""
    watch, nodes = _watch(state), state.nodes.values()
    found = Observations(
        processes=[each.process for each in state.ranks],
        world_size=state.world_size,
        watch=watch,
        versions=next((node.versions for node in nodes if node.versions), {}),
        setting=next((node.setting for node in nodes if node.setting), None),
        skipped=list(state.skipped),
    )
    if not watch.ended or watch.exit_code or watch.killed:
        exits = ExitOrder(state)
        found.events += _in_order([*hardware.gpu_events(state), *exits.events()])
        if watch.stalled_for is not None or ended_in_a_wait(state):
            found.add(observe_standstill(state) if state.idle_for else observe_waits(state, exits))
            found.events += _rendezvous(state)
            if all(each.activity.waiting for each in state.ranks):
                found.events += hardware.port_events(state)
            found.notes += hardware.notes_on_a_stall(state)
            found.notes += notes.handled_exceptions(state)
            _add_ras(state, found)
        if (
            watch.stalled_for
            and not watch.killed
            and any(end.signal for end in state.exits.values())
        ):
            stood = f"{watch.stalled_for:.0f} s"
            found.notes.append(f"The job had made no progress for {stood} when it was stopped.")
        found.notes += filter(None, [notes.silent_nodes(state), notes.still_working(state)])
    found.add(trends(state))
    found.notes += hardware.notes(state)
    found.notes += filter(None, [notes.missing_ranks(state), notes.straggler(state)])
    return found


def _in_order(events: list[Event]) -> list[Event]:
    """The events, numbered and without times: a log's are in an unknown zone."""
    for number, event in enumerate(events):
        event.at, event.time = FilePosition(number), None
    return events


def _watch(state: AttemptState) -> Watch:
    status = max((end.status for end in state.exits.values()), default=0)
    ended = state.all_exited or bool(status or state.stopped_for)
    if ended and not status and _hides_a_failure(state):
        status = 1
    killed = state.stopped_for == layout.STALL
    failed = [each for each in state.ranks if each.failed_at is not None]
    has_failed = bool(failed) and not killed and any(map(ExitOrder(state).left_first, failed))
    waited = state.stall_length(state.longest_wait, has_failed=has_failed)
    stalled = waited >= state.stall and (not ended or status != 0 or killed)
    return Watch(ended, status if ended else None, waited if stalled else None, killed)


def _hides_a_failure(state: AttemptState) -> bool:
    """Whether a rank failed although the command ended with status 0, as behind `| tee log`.

    A signal alone proves nothing: some programs end their ranks that way when the work is done.
    """
    return any(
        each.error or state.nodes[each.node].launcher_failed
        for each in state.ranks
        if each.proved and (each.error or each.ending)
    )


def _rendezvous(state: AttemptState) -> list[Observed]:
    text = "the launcher is still waiting in the rendezvous for the other nodes"
    fact = ("run", "rendezvous")
    return [
        Observed(text, each.file, None, Process(host=each.process.host), fact=fact, is_final=False)
        for each in state.launchers
        if each.waited >= state.stall
    ]


def _add_ras(state: AttemptState, found: Observations) -> None:
    """Add NCCL's RAS report.

    NCCL has numbers of its own, so its counts stand only in place of ours.
    """
    for path in (folder / RAS_REPORT for folder in state.folders):
        try:
            text = path.read_text(errors="replace")
        except OSError:
            continue
        from firstfault.read.dumps.ras import read_ras

        report = read_ras(str(path), text)
        found.notes.append(f"NCCL's own report of the stall is in {path}.")
        found.events += report.events
        heard = {each.process.rank for each in found.snapshots}
        found.snapshots += (each for each in report.snapshots if each.process.rank not in heard)
        if not found.positions:
            found.positions += report.positions
            found.skipped += report.skipped


def _choose_logs(state: AttemptState, found: Observations) -> list[Path]:
    """The files of saved output. Of a large job, only those of the nodes that tell most."""
    wrappers = list(state.logs)
    if len(wrappers) > _MOST_WRAPPERS_READ:
        interest = _interest(state)
        wrappers.sort(key=lambda name: interest.get(layout.host_of(name), (0, 0.0)))
        why = f"the {_MOST_WRAPPERS_READ} that failed first or did not wait were read"
        what = f"the output of {len(wrappers) - _MOST_WRAPPERS_READ} nodes"
        found.skipped.append(Skipped(what, why))
        del wrappers[_MOST_WRAPPERS_READ:]
    return [path for name in wrappers for path in state.logs[name] if _has_content(path)]


def _interest(state: AttemptState) -> dict[str, tuple[int, float]]:
    """A sort key for each host, lowest for the most telling. One with no ranks has (0, 0)."""
    hosts: dict[str, tuple[int, float]] = {}
    for each in state.ranks:
        own = (2, -each.waited) if each.activity.waiting else (1, 0.0)
        if each.failed_at is not None:
            own = (-1 if not each.activity.waiting else 1, each.failed_at)
        host = layout.host_of(each.node)
        hosts[host] = min(hosts.get(host, own), own)
    return hosts


def _has_content(path: Path) -> bool:
    try:
        return path.stat().st_size > 0
    except OSError:
        return False


def _summary(roots: Sequence[Path], number: int, reported: bool) -> Attempt:
    folders = [layout.attempt_folder(root, number) for root in roots]
    ends = layout.exits([name for folder in folders for name in names_in(folder / layout.EXITS)])
    by_status = "failed" if any(end.status for end in ends.values()) else "no-failure"
    saved = (read_json(folder / layout.DIAGNOSIS) for folder in folders)
    document = next(filter(None, saved), {})
    outcome, cause = document.get("outcome"), document.get("cause")
    known = cast(Outcome, outcome if outcome in ("failed", "stalled") else by_status)
    if not isinstance(cause, dict):
        return Attempt(number, known, None, None, reported)
    return Attempt(number, known, str(cause.get("id")), str(cause.get("title")), reported)
