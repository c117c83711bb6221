"""The watch over the whole job: report a stall, withdraw the report, or end the job."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Mapping
from typing import Any

from firstfault.model.ranks import name_ranks
from firstfault.model.report import Diagnosis
from firstfault.probe.monitor.files import ALERTS, RAS_REPORT, RAS_REQUEST, names_in
from firstfault.read.run_folder import layout, notes
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.state import Scene
from firstfault.run.watch import reports, voice
from firstfault.run.watch.post import Post
from firstfault.run.watch.stalls import Stalls, kind_of
from firstfault.run.watch.survey import (
    Idleness,
    Survey,
    has_resumed,
    longest_live_wait,
    seconds_without_progress,
)

_BEAT = 2.0
_IDLE_SHARE, _BUSY_SHARE = 0.1, 0.3  # of the time, at most, goes to reading
_LINES_SHARE = 0.005
_HOOK_PATIENCE = 15.0
_LEAST_WAIT_FOR_RANKS = 60.0


class Lead:
    def __init__(self, post: Post, term: int, inherited: Mapping[str, Any]) -> None:
        self.post, self.term, self.stall = post, term, post.options.stall
        self.survey = Survey(post.folder)
        self.idleness = Idleness()
        self.stalls = Stalls(inherited)
        self.has_stopped_job = False
        self._started = time.monotonic()
        self._beats, self._beaten, self._wrappers = 0, float("-inf"), 1
        self._announced: bool | None = None  # whether all ranks had attached, when it was said
        self._said_alone = self._was_alerted = self._was_stalled = False
        self.is_deposed = False
        self._diagnosis: Diagnosis | None = None
        self._picture: object = None
        self._lines: object = []
        self._diagnosed, self._cost = float("-inf"), 0.0
        self._silent: dict[str, int] = {}
        self._idle_for = 0.0
        self._hook: threading.Thread | None = None
        self._hook_deadline = 0.0

    def step(self) -> None:
        """In a healthy job this is one listing of an empty folder, whatever the job's size."""
        if time.monotonic() - self._beaten >= _BEAT:
            self._beat()
        alerted = bool(self.stalls.kinds or names_in(self.post.folder / ALERTS))
        period = max(min(self.stall / 3, 60.0), self.survey.cost / _IDLE_SHARE)
        if alerted or self._announced is None:
            period = min(period, max(0.5 if alerted else 1.0, self.survey.cost / _BUSY_SHARE))
        is_alarm = alerted and not self._was_alerted
        self._was_alerted = alerted
        if (is_alarm or self.survey.age() >= period) and not self.is_deposed:
            self._look(self.survey.take())

    def _beat(self) -> None:
        post = self.post
        self.is_deposed = f"lead-{self.term + 1}" in names_in(post.folder / layout.CLAIMS)
        self._beats, self._beaten = self._beats + 1, time.monotonic()
        if not self.is_deposed:
            who = {"wrapper": post.seat.wrapper, "term": self.term, "beat": self._beats}
            seen = {"wrappers": self._wrappers, "silent": self._silent, "idle": self._idle_for}
            post.write(layout.WATCH, {**who, **seen, **self.stalls.saved()})

    def _look(self, state: AttemptState) -> None:
        limit, moving = self.post.options.kill_after, self.survey.moving
        waited = longest_live_wait(state)
        idle = self.idleness.seconds(state, moving)  # measured only under --kill-idle
        state.idle_for = idle if limit and idle >= limit and waited < self.stall else 0.0
        self._publish(state)
        try:
            self._tell(state, state.idle_for or waited)
        finally:  # a job that cannot be explained must still be ended
            stuck_for = state.idle_for or seconds_without_progress(state, moving)
            if limit and stuck_for >= limit:
                self._kill(state, stuck_for)

    def _publish(self, state: AttemptState) -> None:
        """What only repeated looks can tell. The diagnosis reads it from the folder."""
        silent = self.survey.silent
        has_changed = silent != self._silent or bool(state.idle_for) != bool(self._idle_for)
        if silent.keys() - self._silent.keys():
            voice.remark(notes.silent_nodes(state) or "")
        self._wrappers, self._silent, self._idle_for = len(state.logs), silent, state.idle_for
        if has_changed:
            self._beat()

    def _tell(self, state: AttemptState, waited: float) -> None:
        stalled = waited >= self.stall
        self._announce(state, stalled)
        self._keep_diagnosis_current(state, stalled)
        if stalled:
            self._report(state, waited)
        elif self.stalls.kinds and has_resumed(state):
            self._withdraw()

    def _announce(self, state: AttemptState, stalled: bool) -> None:
        complete = state.has_all_ranks
        overdue = time.monotonic() - self._started > max(self.stall, _LEAST_WAIT_FOR_RANKS)
        if (complete or overdue or stalled) and self._announced != complete:
            self._announced = complete
            reports.announce_ranks(self.post, state)
        reports.announce_straggler(self.post, state)
        # With no shared folder, the node that holds the others up cannot see them wait.
        still = [each for each in state.ranks if each.active and each.scene.still >= self.stall]
        partial = len(state.ranks) < (state.world_size or 0)
        if partial and len(still) == len(state.ranks) > 0 and not (stalled or self._said_alone):
            self._said_alone = True
            who = name_ranks(each.process.rank or 0 for each in still)
            voice.remark(
                f"{who}, the only part of the job in this folder, entered no collective for "
                f"{self.stall:g} s, so others may be waiting. Give `firstfault explain` the "
                "folders of all nodes."
            )

    def _keep_diagnosis_current(self, state: AttemptState, stalled: bool) -> None:
        """A diagnosis reads the output, so it is made anew only when the picture has changed."""
        ranks = [
            (each.process, each.failed_at, stalled and _gist(each.scene)) for each in state.ranks
        ]
        has_ras = stalled and RAS_REPORT in names_in(self.post.folder)
        picture = (stalled, ranks, self._silent, has_ras, notes.straggler(state) is None)
        # A rank that works alone is on another line each time, which is no great news.
        lines = [each.scene.stack[-1:] for each in state.ranks if stalled]
        started = time.monotonic()
        age, cost = started - self._diagnosed, self._cost
        is_due = stalled != self._was_stalled or age >= max(_BEAT, cost / _BUSY_SHARE)
        if (picture != self._picture and is_due) or (
            lines != self._lines and age >= cost / _LINES_SHARE
        ):
            self._picture, self._lines, self._was_stalled = picture, lines, stalled
            self._diagnosis = reports.diagnose(self.post)
            self._diagnosed, self._cost = started, time.monotonic() - started

    def _report(self, state: AttemptState, waited: float) -> None:
        diagnosis, post = self._diagnosis, self.post
        if diagnosis is None or diagnosis.cause is None:
            self._picture = None  # the ranks moved on while it was being made
            return
        kind = kind_of(diagnosis)
        if not self.stalls.is_news(kind, waited) or post.read(layout.VERDICT):
            return
        first = not self.stalls.reported
        self.stalls.reported.append(kind)
        limit = post.options.kill_after
        fate = f"it will be ended after {limit:g} s" if limit else "it is left running"
        reports.show(post, diagnosis, f"no progress for {waited:.0f} s; {fate}")
        self._beat()
        if first:
            self._ask_ras(state)
            if post.options.on_stall:
                self._start_hook(post.options.on_stall, diagnosis)

    def _start_hook(self, command: str, diagnosis: Diagnosis) -> None:
        self._hook = reports.start_hook(command, diagnosis)
        self._hook_deadline = time.monotonic() + _HOOK_PATIENCE

    def _ask_ras(self, state: AttemptState) -> None:
        """Once for a stall that is reported. Polling RAS has crashed jobs."""
        for each in state.heard():
            if each.active and each.waited >= self.stall and state.nodes[each.node].uses_nccl:
                self.post.write(RAS_REQUEST, {"node": each.node, "stall": [self.term, self._beats]})
                return

    def _withdraw(self) -> None:
        waited = self.stalls.waited
        if self.stalls.end():
            voice.remark(f"progress resumed after {waited:.0f} s; the report above is withdrawn")
        for name in (RAS_REQUEST, RAS_REPORT):
            with contextlib.suppress(OSError):
                (self.post.folder / name).unlink()
        self._beat()

    def _kill(self, state: AttemptState, seconds: float) -> None:
        hook = self.post.options.on_stall
        if hook and self._diagnosis and self.stalls.kinds and not self.stalls.reported:
            self.stalls.reported.append(kind_of(self._diagnosis))
            self._start_hook(hook, self._diagnosis)
        if self._hook and self._hook.is_alive() and time.monotonic() < self._hook_deadline:
            return  # it may be collecting evidence
        where = f"the evidence is in {self.post.root}"
        voice.remark(f"no progress for {seconds:.0f} s; ending the job (--kill-after); {where}")
        reports.order_stop(self.post, state, layout.STALL)
        self.has_stopped_job = True


def _gist(scene: Scene) -> object:
    return scene.condition, scene.waiting, scene.stale, len(scene.groups)
