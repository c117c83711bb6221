"""The leading watcher, which reports a stall, withdraws the report, or has the job ended."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from firstfault.model.frames import innermost_user_frame
from firstfault.model.report import Diagnosis
from firstfault.model.words import name_hosts, ranges
from firstfault.probe.system import files
from firstfault.probe.system.files import RAS_REPORT, RAS_REQUEST, names_in
from firstfault.read.run_folder import layout, notes
from firstfault.read.run_folder.attempt import AttemptState, printed_steps
from firstfault.run.control_pipe import warn
from firstfault.run.folder import AttemptFolder
from firstfault.run.hooks import start_on_stall
from firstfault.run.watcher import reports, tracking
from firstfault.run.watcher.anomalies import AnomalyAnnouncer

_HEARTBEAT = 2.0
_CALM_AFTER = 60.0
_IDLE_SHARE, _BUSY_SHARE, _EARLY_SHARE = 0.1, 0.3, 0.002  # of the time, at most, goes to reading
_HOOK_TIMEOUT = 15.0
_START_UP = 600.0  # for so long, the folder is read often until the ranks have joined
_LONGER = 2.0  # times the longest wait of that kind that came to an end
_MOST_REPORTS = 3  # in one stall, as its verdict changes


class LeadingWatcher:
    """Watches the whole job for one `term`. `inherited` is the last leader's heartbeat."""

    def __init__(self, attempt: AttemptFolder, term: int, inherited: Mapping[str, Any]) -> None:
        self.attempt, self.term, self.stall = attempt, term, attempt.options.stall
        self.nodes, self.output = tracking.NodeTracker(attempt.path), tracking.OutputTracker()
        self.announcer, self.current = reports.Announcer(attempt), reports.CurrentDiagnosis(attempt)
        self.stalls, self.anomalies = StallHistory(inherited), AnomalyAnnouncer(attempt, inherited)
        self.output.printed = printed_steps(inherited)
        self.has_stopped_job = self.is_replaced = False
        self._started = time.monotonic()
        self._has_joined = self._was_alerted = False
        self._beats, self._heartbeat_at = 0, float("-inf")
        # What the heartbeat publishes.
        self._wrappers, self._idle_for, self._is_working = 1, 0.0, False
        self._silent: dict[str, int] = {}
        self._hook: threading.Thread | None = None
        self._hook_deadline = 0.0
        self._collecting_since: float | None = None

    def step(self) -> None:
        """Do one round. In a healthy job it lists an empty folder and reads the output's end."""
        self.output.follow()
        if time.monotonic() - self._heartbeat_at >= _HEARTBEAT:
            self._write_heartbeat()
        is_busy = self.stalls.kinds or self._collecting_since
        alerted = bool(is_busy or names_in(self.attempt.path / files.ALERTS))
        period = max(min(self.stall / 3, 60.0), self.nodes.cost / _IDLE_SHARE)
        # An anomaly is most often there from the start.
        early = (time.monotonic() - self._started) / 10, 2.0, self.nodes.cost / _EARLY_SHARE
        period = min(period, max(early))
        is_starting = not self._has_joined and time.monotonic() - self._started < _START_UP
        if alerted or is_starting or not self.announcer.has_counted_ranks:
            period = min(period, max(0.5 if alerted else 1.0, self.nodes.cost / _BUSY_SHARE))
        is_alarm = alerted and not self._was_alerted
        self._was_alerted = alerted
        if (is_alarm or self.nodes.age() >= period) and not self.is_replaced:
            self._review(self.nodes.read())

    @property
    def is_calm(self) -> bool:
        """Whether the job is past its start with no alert, so that a round may come later."""
        return not self._was_alerted and time.monotonic() - self._started > _CALM_AFTER

    def _write_heartbeat(self) -> None:
        """Write watch.json, unless another watcher has claimed the next term."""
        attempt = self.attempt
        self.is_replaced = f"lead-{self.term + 1}" in names_in(attempt.path / layout.CLAIMS)
        self._beats, self._heartbeat_at = self._beats + 1, time.monotonic()
        if not self.is_replaced:
            who = {"wrapper": attempt.identity.wrapper, "term": self.term, "beat": self._beats}
            seen = {"wrappers": self._wrappers, "silent": self._silent, "idle": self._idle_for}
            output = {"output_age": round(self.output.age(), 2), "printed": self.output.printed}
            told = {**self.stalls.saved(), "anomalies": self.anomalies.printed}
            attempt.write(layout.WATCH, {**who, **seen, **output, **told})

    def _review(self, state: AttemptState) -> None:
        """Act on a fresh reading of all nodes."""
        if self._collecting_since is not None:
            self._stop_once_collected(state, self._collecting_since)
            return
        limit, moving = self.attempt.options.kill_after, self.nodes.moving
        self.output.paths = [parts[-1] for parts in state.logs.values()]
        state.output_age = self.output.age()
        waited = tracking.longest_live_wait(state)
        idle = tracking.seconds_idle(state, moving)  # measured only under --kill-idle
        state.idle_for = idle if limit and idle >= limit and waited < self.stall else 0.0
        self._publish(state)
        has_failed = state.first_failure is not None
        try:
            self._inform(state, state.stall_length(waited, has_failed=has_failed))
        finally:  # a job that cannot be explained must still be ended
            stuck_for = state.idle_for or tracking.seconds_without_progress(state, moving)
            if limit and stuck_for >= limit:
                self._begin_stop(stuck_for)

    def _publish(self, state: AttemptState) -> None:
        """Write down what only repeated readings show, so that a diagnosis can use it."""
        silent, is_working = self.nodes.silent, bool(state.working)
        before = self._silent, bool(self._idle_for), self._is_working
        if silent.keys() - self._silent.keys():
            warn(notes.silent_nodes(state) or "")
        returned = (self._silent.keys() - silent.keys()) & state.nodes.keys()
        if back := sorted({state.nodes[name].host for name in returned}):
            warn(f"{name_hosts(back)} reports again; the alarm above is withdrawn")
        self._wrappers, self._silent, self._idle_for = len(state.logs), silent, state.idle_for
        self._is_working = is_working
        if (silent, bool(state.idle_for), is_working) != before:
            self._write_heartbeat()

    def _inform(self, state: AttemptState, waited: float) -> None:
        """Print what the user should know of a job that has stalled for `waited` seconds."""
        stalled = waited >= self.stall
        self._has_joined = any(each.wait_counters.collectives for each in state.ranks)
        self.announcer.announce(state, stalled)
        self.current.update(state, stalled, self.output.non_finite)
        if stalled:
            self._report(state, waited)
        elif self.stalls.kinds and tracking.has_resumed(state):
            self._withdraw()
        self.announcer.announce_work(state)
        # From the first failure or exit on, the verdict speaks.
        is_running = all(each.active for each in state.ranks) and not state.exits
        diagnosis = self.current.diagnosis
        if diagnosis and is_running and not stalled and self.anomalies.update(diagnosis.anomalies):
            self._write_heartbeat()

    def _report(self, state: AttemptState, waited: float) -> None:
        """Print the diagnosis of a stall and run --on-stall, unless that would be a repeat."""
        diagnosis, attempt = self.current.diagnosis, self.attempt
        if diagnosis is None or diagnosis.cause is None:
            self.current.invalidate()  # the ranks moved on while it was being made
            return
        kind = _kind_of(diagnosis)
        if not self.stalls.is_worth_reporting(kind, waited) or attempt.read(layout.VERDICT):
            return
        first = not self.stalls.reported
        self.stalls.reported.append(kind)
        limit = attempt.options.kill_after
        outlook = f"it will be ended after {limit:g} s" if limit else "it is left running"
        if limit and not (tracking.longest_live_wait(state) or state.idle_for):
            outlook = "no rank is seen to wait, so it is left running"
            if attempt.options.kill_idle:
                outlook = f"it will be ended once nothing has worked for {limit:g} s"
        reports.show(attempt, diagnosis, f"no progress for {waited:.0f} s; {outlook}")
        self._write_heartbeat()
        if first:
            self._ask_ras(state)
            if attempt.options.on_stall:
                self._start_hook(attempt.options.on_stall, diagnosis)

    def _start_hook(self, command: str, diagnosis: Diagnosis) -> None:
        self._hook = start_on_stall(command, diagnosis, self.attempt.root)
        self._hook_deadline = time.monotonic() + _HOOK_TIMEOUT

    def _ask_ras(self, state: AttemptState) -> None:
        """Have one monitor query NCCL's RAS, once for a stall. Polling RAS has crashed jobs."""
        for each in state.heard():
            # A rank that holds the GIL hides its counters from us, but not from RAS.
            is_telling = each.waited >= self.stall / 2 or each.activity.condition == "unresponsive"
            if each.active and is_telling and state.nodes[each.node].uses_nccl:
                request = {"node": each.node, "stall": [self.term, self._beats]}
                self.attempt.write(RAS_REQUEST, request)
                return

    def _withdraw(self) -> None:
        waited = self.stalls.waited
        if self.stalls.end():
            warn(f"progress resumed after {waited:.0f} s; the report above is withdrawn")
        for name in (RAS_REQUEST, RAS_REPORT):
            with contextlib.suppress(OSError):
                (self.attempt.path / name).unlink()
        self._write_heartbeat()

    def _begin_stop(self, seconds: float) -> None:
        """Ask the monitors for the last evidence, once the --on-stall command has had its time."""
        hook, diagnosis = self.attempt.options.on_stall, self.current.diagnosis
        if hook and diagnosis and self.stalls.kinds and not self.stalls.reported:
            self.stalls.reported.append(_kind_of(diagnosis))
            self._start_hook(hook, diagnosis)
        if self._hook and self._hook.is_alive() and time.monotonic() < self._hook_deadline:
            return  # it may be collecting evidence
        where = f"the evidence is in {self.attempt.root}"
        warn(f"no progress for {seconds:.0f} s; ending the job (--kill-after); {where}")
        self.attempt.write(files.COLLECT, {})
        self._collecting_since = time.monotonic()

    def _stop_once_collected(self, state: AttemptState, since: float) -> None:
        """Have the job ended when all monitors have taken the last evidence, or are late."""
        nodes = {each.node for each in state.heard() if each.active}
        is_late = time.monotonic() - since > 2 * (files.COLLECTING_TIME + self.nodes.cost)
        if is_late or all(state.nodes[name].has_collected for name in nodes):
            state.idle_for = self._idle_for
            reports.request_stop(self.attempt, state, layout.STALL)
            self.has_stopped_job = True


def _kind_of(diagnosis: Diagnosis) -> str:
    """A key for the stall: who is waited for, and where the others wait.

    The busy rank's own line is left out, because it keeps changing.
    """
    groups = diagnosis.rank_groups
    waiters = max(groups, key=lambda each: (each.part != "origin", len(each.ranks)), default=None)
    place = innermost_user_frame(waiters.stack) if waiters else None
    return f"{ranges(diagnosis.cause.ranks) if diagnosis.cause else ''} {place and place[:2]}"


class StallHistory:
    """The stalls so far, so that a rank which saves alone at each checkpoint is reported once.

    It is kept in the heartbeat, for whichever watcher leads next.
    """

    def __init__(self, saved: Mapping[str, object]) -> None:
        passed, reported = saved.get("passed"), saved.get("reported")
        self.passed: dict[str, float] = dict(passed) if isinstance(passed, dict) else {}
        self.reported: list[str] = list(reported) if isinstance(reported, list) else []
        self.kinds: set[str] = set(self.reported)  # of the present stall
        self.waited = 0.0

    def saved(self) -> dict[str, object]:
        return {"passed": self.passed, "reported": self.reported}

    def is_worth_reporting(self, kind: str, waited: float) -> bool:
        """Note the stall, and return whether it is new or much longer than any of its kind."""
        self.kinds.add(kind)
        self.waited = waited
        if kind in self.reported or len(self.reported) >= _MOST_REPORTS:
            return False
        return waited > _LONGER * self.passed.get(kind, 0.0)

    def end(self) -> bool:
        """Note that progress has resumed. Returns whether there is a report to withdraw."""
        for kind in self.kinds:
            self.passed[kind] = max(self.passed.get(kind, 0.0), self.waited)
        withdraw, self.reported, self.kinds = bool(self.reported), [], set()
        return withdraw
