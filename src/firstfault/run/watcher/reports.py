"""Diagnose the run folder as `explain` does, and print or save the result."""

from __future__ import annotations

import contextlib
import time

from firstfault.anomalies import find_anomalies
from firstfault.model.observations import Observations
from firstfault.model.report import Diagnosis
from firstfault.model.words import name_ranks
from firstfault.probe.system.files import RAS_REPORT, STOP, names_in, write_private
from firstfault.read.run_folder import hardware, layout, notes
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.run_folder.state import ProcessActivity
from firstfault.read.run_folder.trends import trends
from firstfault.render.printable import printable
from firstfault.run.control_pipe import say, send, warn
from firstfault.run.folder import AttemptFolder
from firstfault.run.hooks import as_json

_LEAST_WAIT_FOR_RANKS = 60.0
_LEAST_PERIOD = 2.0  # between two diagnoses
_ANOMALY_PERIOD, _ANOMALY_SHARE = 30.0, 0.001
_STATE_SHARE, _LINES_SHARE = 0.3, 0.005  # of the time, at most, goes to diagnoses of such changes


def diagnose(attempt: AttemptFolder, observations: Observations | None = None) -> Diagnosis:
    """Diagnose the attempt, and replace diagnosis.json with the result."""
    from firstfault import api  # here, since most watchers of a large job never diagnose

    diagnosis = api.explain(
        [attempt.root],
        attempt=attempt.identity.attempt,
        causes=attempt.options.causes,
        observations=observations,
        progress=lambda _: send(),
    )
    for folder in (attempt.path, attempt.root):
        try:
            write_private(folder / layout.DIAGNOSIS, as_json(diagnosis), attempt.path)
        except OSError:  # no file is better than one that still says that all is well
            with contextlib.suppress(OSError):
                (folder / layout.DIAGNOSIS).unlink()
    return diagnosis


class CurrentDiagnosis:
    """Keeps diagnosis.json current. A diagnosis reads the output, so only a change causes one."""

    def __init__(self, attempt: AttemptFolder) -> None:
        self.attempt = attempt
        self.diagnosis: Diagnosis | None = None
        self._summary: object = None
        self._lines: object = []
        self._made_at, self._cost, self._was_stalled = float("-inf"), 0.0, False

    def update(self, state: AttemptState, stalled: bool, non_finite: int = 0) -> None:
        """Diagnose again if the state has changed, within a share of the time.

        `non_finite` counts the looks in a row that found such a loss at the output's end.
        """
        ranks = [(each.process, each.failed_at) for each in state.ranks]
        scenes = [_fingerprint(each.activity) for each in state.ranks if stalled]
        has_ras = stalled and RAS_REPORT in names_in(self.attempt.path)
        noted = _anomalies(state), notes.still_working(state), hardware.notes(state)
        events = [(node.gpu_events, node.port_events) for node in state.nodes.values() if stalled]
        silent = {name: state.nodes[name].beat for name in state.silent}
        summary = stalled, ranks, scenes, silent, has_ras, noted, events, non_finite.bit_length()
        # A rank that works alone is on another line each time, so lines alone cause few diagnoses.
        lines = [each.activity.stack[-1:] for each in state.ranks if stalled]
        started = time.monotonic()
        age, cost = started - self._made_at, self._cost
        is_due = stalled != self._was_stalled or age >= max(_LEAST_PERIOD, cost / _STATE_SHARE)
        has_moved = lines != self._lines and age >= cost / _LINES_SHARE
        if self.diagnosis and self.diagnosis.anomalies:  # their numbers change all the time
            has_moved |= age >= max(_ANOMALY_PERIOD, cost / _ANOMALY_SHARE)
        if (summary != self._summary and is_due) or has_moved:
            self._summary, self._lines, self._was_stalled = summary, lines, stalled
            self.diagnosis = diagnose(self.attempt)
            self._made_at, self._cost = started, time.monotonic() - started

    def invalidate(self) -> None:
        self._summary = None


def _anomalies(state: AttemptState) -> object:
    """What sets the anomalies that need no reading of the output apart from other ones."""
    return [(each.id, each.variant, each.ranks) for each in find_anomalies(trends(state))]


def _fingerprint(activity: ProcessActivity) -> object:
    return (
        activity.condition,
        activity.waiting,
        activity.stale,
        activity.counters,
        len(activity.traces),
        activity.gpu,
    )


def show(attempt: AttemptFolder, diagnosis: Diagnosis, heading: str, footing: str = "") -> None:
    """Print the diagnosis between a heading and a last line."""
    from firstfault.render.text import render_diagnosis

    options = attempt.options
    report = render_diagnosis(diagnosis, width=options.width, colour=options.colour)
    after = f"\nfirstfault: {printable(footing)}" if footing else ""
    say(f"\nfirstfault: {printable(heading)}\n\n{report}{after}")


class Announcer:
    """Prints the leading watcher's remarks on a running job, each once."""

    def __init__(self, attempt: AttemptFolder) -> None:
        self.attempt, self._started = attempt, time.monotonic()
        self._had_all_ranks: bool | None = None  # when their number was last printed
        self._has_warned_of_part = self._has_noted_work = False

    @property
    def has_counted_ranks(self) -> bool:
        return self._had_all_ranks is not None

    def announce(self, state: AttemptState, stalled: bool) -> None:
        """Say how many ranks have attached, and what cannot be seen."""
        stall, complete = self.attempt.options.stall, state.has_all_ranks
        overdue = time.monotonic() - self._started > max(stall, _LEAST_WAIT_FOR_RANKS)
        if (complete or overdue or stalled) and self._had_all_ranks != complete:
            self._had_all_ranks = complete
            announce_ranks(self.attempt, state)
        announce_notes(self.attempt, state)
        # With no shared folder, the node that holds the others up cannot see them wait.
        is_part = 0 < len(state.ranks) < (state.world_size or 0)
        is_still = all(each.active and each.activity.still >= stall for each in state.ranks)
        if is_part and is_still and not (stalled or self._has_warned_of_part):
            self._has_warned_of_part = True
            who = name_ranks(each.process.rank or 0 for each in state.ranks)
            warn(
                f"{who}, the only part of the job in this folder, entered no collective for "
                f"{stall:g} s, so others may be waiting. Give `firstfault explain` the "
                "folders of all nodes."
            )

    def announce_work(self, state: AttemptState) -> None:
        """Say that ranks wait for one that still works, when that begins."""
        working = notes.still_working(state)
        if working and not self._has_noted_work:
            warn(working[0].lower() + working[1:-1])
        self._has_noted_work = bool(working)


def announce_ranks(attempt: AttemptFolder, state: AttemptState, *, ended: bool = False) -> None:
    """Say how many ranks have attached: once when all have, and once if some are long missing."""
    missing, count = notes.missing_ranks(state), len(state.ranks)
    if attempt.claim("missing-ranks" if missing else "ranks"):
        text = f"{count} of {count} ranks attached."
        if missing:
            text = missing if ended else f"so far: {missing}"
        warn(f"{text} Evidence {'is' if ended else 'goes'} in {attempt.root}")


def announce_notes(attempt: AttemptFolder, state: AttemptState) -> None:
    """Print the notes on blind spots and throttling, each once for the whole job."""
    found = {
        "blind-spot": notes.blind_spot(state),
        "nvml": notes.missing_nvml(state),
        "throttling": hardware.throttling(state),
    }
    for name, note in found.items():
        if note and attempt.claim(name):
            warn(f"note: {note}")


def request_stop(attempt: AttemptFolder, state: AttemptState, reason: str) -> None:
    """Tell all nodes to end the job, after saving their state, which our signals will change."""
    silent = {name: state.nodes[name].beat for name in state.silent}
    attempt.write(
        layout.BEFORE_STOP, {"nodes": state.documents, "silent": silent, "idle": state.idle_for}
    )
    attempt.write(STOP, {"reason": reason})
