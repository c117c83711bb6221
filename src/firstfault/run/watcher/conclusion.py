"""Conclude an attempt once a wrapper's command has ended.

One wrapper claims the verdict: it waits until the evidence is whole, prints the diagnosis, and
decides whether all start again. The others wait for it, and follow its decision.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Mapping

from firstfault.model.observations import Observations, Watch
from firstfault.model.report import Diagnosis
from firstfault.probe.system.files import NODES, names_in, read_json, write_json
from firstfault.probe.system.processes import KILL_DELAY
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.attempt import AttemptState, load_attempt
from firstfault.read.run_folder.layout import RESTART, STALL, Exit
from firstfault.run.control_pipe import send, warn
from firstfault.run.folder import LONGEST_LEADER_SILENCE, AttemptFolder, pause
from firstfault.run.supervisor import STOPS
from firstfault.run.watcher import reports, restarts, sweep
from firstfault.run.watcher.anomalies import AnomalyAnnouncer
from firstfault.run.watcher.tracking import NodeTracker, silence_limit

_VERDICT_TIMEOUT = 60.0
_STOPPING_TIMEOUT = 120.0  # where the other nodes must be stopped first
_GRACE = 5.0  # for the other nodes to fail too, and say how
_SETTLE = 1.0  # for a monitor to write down the last exits
_STOPPING = 2 * KILL_DELAY + 10.0
_LONGEST_SILENCE = 35.0
_MONITOR_GONE = 3.0  # around a stall, a monitor writes every second


def conclude(attempt: AttemptFolder, end: Exit, pid: int) -> None:
    """Record how the command with this pid ended, then give the verdict or wait for it."""
    unrecorded = None
    try:
        attempt.record_exit(end)
    except OSError:
        unrecorded = Observations(watch=Watch(True, end.status))
    _resign(attempt)
    wrappers = attempt.wrappers()
    is_alone = len(wrappers) > 1 and sweep.works_alone(attempt, end)
    if is_alone and attempt.has_failure():
        _conclude_alone(attempt, end, pid)
        return
    if end.status == 0 and attempt.stop_reason() is None:
        if attempt.options.restarts and end.signal not in STOPS and not is_alone:
            _await_others(attempt, wrappers)
        exits = attempt.exits()
        if not any(each.status for each in exits.values()):
            if exits.keys() >= wrappers and attempt.claim("verdict"):
                _close_success(attempt, unrecorded)
            return
        if is_alone:
            return
    if attempt.claim("verdict"):
        _close_failure(attempt, end, unrecorded)
    elif end.status or attempt.options.restarts or attempt.options.hands_over:
        _wait_for_verdict(attempt, len(wrappers))
    send(stop=attempt.stop_reason(), failed=True)


def _conclude_alone(shared: AttemptFolder, end: Exit, pid: int) -> None:
    """Conclude a task of a sweep in a folder of its own.

    The shared folder's diagnosis stays as that of all tasks together, and is not printed.
    """
    if shared.all_exited() and shared.claim("verdict"):
        reports.diagnose(shared)
        shared.write(layout.VERDICT, {"wrapper": shared.identity.wrapper, "restart": False})
    try:
        own = sweep.leave(shared, pid)
    except OSError:  # on a full disk, a report of all tasks is better than none
        options = shared.options._replace(restarts=0)
        own = AttemptFolder(shared.identity._replace(own_folder=None), options)
    send(identity=own.identity)
    conclude(own, end, pid)


def _resign(attempt: AttemptFolder) -> None:
    """Give up the lead, if we have it, so that another watcher need not wait to take over."""
    heartbeat = attempt.heartbeat()
    if heartbeat.get("wrapper") == attempt.identity.wrapper:
        attempt.write(layout.WATCH, {**heartbeat, "resigned": True})


def record_killing(attempt: AttemptFolder) -> None:
    """Record that our wrapper was killed, and its command with it. This prints nothing."""
    path = attempt.record_exit(Exit(128 + signal.SIGKILL, signal.SIGKILL))
    write_json(path, {"time": path.stat().st_mtime})  # the nodes' times are on that clock too
    _resign(attempt)
    time.sleep(_SETTLE)
    if layout.attempt_numbers(names_in(attempt.root))[-1] == attempt.identity.attempt:
        reports.diagnose(attempt)


def _await_others(attempt: AttemptFolder, wrappers: set[str]) -> None:
    """Wait until all commands have ended or one has failed, as we would then restart with it."""
    heartbeat, since = None, time.monotonic()
    while time.monotonic() - since < 2 * LONGEST_LEADER_SILENCE:
        exits = attempt.exits()
        if exits.keys() >= wrappers or any(each.status for each in exits.values()):
            return
        if (latest := attempt.heartbeat()) != heartbeat:
            heartbeat, since = latest, time.monotonic()
        send()
        pause(len(wrappers), 0.25)


def _wait_for_verdict(attempt: AttemptFolder, wrappers: int) -> None:
    """Wait for another wrapper's verdict. If we left, a scheduler could kill that wrapper."""
    stopping = bool(attempt.options.restarts or attempt.stop_reason())
    deadline = time.monotonic() + (_STOPPING_TIMEOUT if stopping else _VERDICT_TIMEOUT)
    is_late = attempt.read(layout.VERDICT) is not None
    while (verdict := attempt.read(layout.VERDICT)) is None and time.monotonic() < deadline:
        send()
        pause(wrappers, 0.1)
    if verdict is None:
        warn(f"no node gave a verdict; try `firstfault explain {attempt.root}`")
    elif verdict.get("restart"):
        send(restart=True)
    elif not (is_late and attempt.all_exited() and _revise(attempt, verdict)):
        _point_to(attempt, verdict)


def _point_to(attempt: AttemptFolder, verdict: dict[str, object]) -> None:
    """Say where the verdict is, but not under srun or mpirun, where the report must come last."""
    if "SLURM_STEP_ID" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
        return
    host = layout.host_of(str(verdict.get("wrapper")))
    warn(f"{host} gave the verdict; `firstfault explain {attempt.root}` shows it")


def _close_success(attempt: AttemptFolder, unrecorded: Observations | None) -> None:
    """Give the verdict on an attempt in which every command exited with status 0."""
    state = load_attempt([attempt.path])
    diagnosis = reports.diagnose(attempt, unrecorded)
    attempt.write(layout.VERDICT, {"wrapper": attempt.identity.wrapper, "restart": False})
    reports.announce_ranks(attempt, state, ended=True)
    reports.announce_notes(attempt, state)
    if diagnosis.cause:
        reports.show(attempt, diagnosis, "the command exited with status 0, but a rank failed")
        send(failed=True)
        return
    AnomalyAnnouncer(attempt, attempt.heartbeat()).update(diagnosis.anomalies, has_ended=True)
    if attempt.heartbeat().get("reported"):
        warn("progress resumed and the job ended well; the report above is withdrawn")
    elif attempt.identity.earlier:
        warn("it was restarted, and the job ended well")


def _revise(attempt: AttemptFolder, verdict: Mapping[str, object]) -> bool:
    """Diagnose again, as the last wrapper to end. True if that changed the cause."""
    if not attempt.claim("revision"):
        return False
    diagnosis = reports.diagnose(attempt)
    if _fingerprint(diagnosis) in (None, verdict.get("cause")):
        return False
    reports.show(attempt, diagnosis, "all nodes have now ended, which changes the diagnosis")
    return True


def _fingerprint(diagnosis: Diagnosis) -> list[object] | None:
    cause = diagnosis.cause
    return [cause.id, list(cause.ranks[:64])] if cause else None


def _close_failure(attempt: AttemptFolder, end: Exit, unrecorded: Observations | None) -> None:
    """Give the verdict on an attempt that failed or was ended, and decide on a restart."""
    identity, allowed = attempt.identity, attempt.options.restarts
    state = _state_after_stop(attempt) if attempt.stop_reason() else _state_after_failure(attempt)
    diagnosis = reports.diagnose(attempt, unrecorded)
    again, footing = False, ""
    if allowed:
        left, before = allowed - len(identity.earlier), restarts.earlier_progress(attempt)
        reason = restarts.reason_not_to_restart(diagnosis, state, left, before)
        reason = reason or _stop_the_others(attempt, state)
        again, footing = reason is None, f"not restarting: {reason}"
    verdict = {"wrapper": identity.wrapper, "restart": again, "cause": _fingerprint(diagnosis)}
    if again and diagnosis.cause:
        footing = f"restarting ({len(identity.earlier) + 1} of {allowed})"
        verdict["reach"] = restarts.progress_of(diagnosis.cause, state)._asdict()
    status = end.status or max((each.status for each in state.exits.values()), default=0)
    heading = f"the job exited with status {status}"
    if state.stopped_for == STALL:
        heading = "the job was ended by --kill-after"
    reports.show(attempt, diagnosis, f"{heading}; the evidence is in {attempt.root}", footing)
    attempt.write(layout.VERDICT, verdict)
    send(restart=again)


def _state_after_failure(attempt: AttemptFolder) -> AttemptState:
    """The attempt's state, once the other nodes have had time to fail or to fall silent."""
    nodes = NodeTracker(attempt.path)

    def is_settled(state: AttemptState) -> bool:
        """Whether every running rank's node has been seen either to write or to be silent."""
        known = nodes.moving | state.silent
        return all(each.node in known for each in state.ranks if each.active)

    _wait_until(attempt.all_exited, _GRACE)
    _wait_until(lambda: not any(each.active for each in nodes.read().ranks), _SETTLE)
    state = nodes.read()
    # Where all that failed had only lost a peer, a node that has gone silent is the cause.
    failed = [each for each in state.ranks if each.failed_at is not None]
    if failed and all(each.activity.waiting for each in failed) and not is_settled(state):
        longest = min(max(map(silence_limit, state.nodes.values())) + 1, _LONGEST_SILENCE)
        _wait_until(lambda: is_settled(nodes.read()), longest)
        state = nodes.read()
        attempt.write(layout.WATCH, {**attempt.heartbeat(), "silent": nodes.silent})
    return state


def _state_after_stop(attempt: AttemptFolder) -> AttemptState:
    """The attempt's state, once all wrappers, and the monitors that have none, are done."""
    state = load_attempt([attempt.path])
    gone = {layout.host_of(name) for name in state.silent}
    expected = {name for name in state.logs if layout.host_of(name) not in gone}
    _wait_until(lambda: attempt.exits().keys() >= expected, _STOPPING)
    served = gone | set(map(layout.host_of, state.logs))
    beats: dict[str, tuple[object, float]] = {
        name: (None, 0.0) for name in state.nodes if layout.host_of(name) not in served
    }

    def all_closed() -> bool:
        for name, (beat, since) in list(beats.items()):
            document = read_json(attempt.path / NODES / f"{name}.json") or {"closed": True}
            # Slurm kills a monitor along with its ranks, and then its file never says so.
            is_old = document.get("beat") == beat and time.monotonic() > since + _MONITOR_GONE
            if document.get("closed") or is_old:
                del beats[name]
            elif document.get("beat") != beat:
                beats[name] = document.get("beat"), time.monotonic()
        return not beats

    _wait_until(all_closed, _STOPPING)
    state.exits = attempt.exits()
    return state


def _stop_the_others(attempt: AttemptFolder, state: AttemptState) -> str | None:
    """End the other nodes' commands. Returns why not to restart, or None if all are ready."""
    if not attempt.all_exited() and not state.stopped_for:
        reports.request_stop(attempt, state, RESTART)
    if not _wait_until(attempt.all_exited, _STOPPING):
        return "not every node's command has ended"
    state.exits = attempt.exits()
    return restarts.told_to_stop(state)


def _wait_until(condition: Callable[[], bool], seconds: float) -> bool:
    """Poll the condition, and keep the wrapper waiting meanwhile. False on a timeout."""
    deadline = time.monotonic() + seconds
    while True:
        started = time.monotonic()
        if condition():
            return True
        if started > deadline:
            return False
        send()
        time.sleep(max(0.05, time.monotonic() - started))
