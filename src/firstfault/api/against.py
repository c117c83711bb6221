"""Read the good runs as the bad one was read, and add the comparison to its diagnosis."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from firstfault.advice.circumstances import described_job
from firstfault.advice.values import installed_package
from firstfault.api.gather import Gathered
from firstfault.compare import compare
from firstfault.compare.bearing import FailureClues
from firstfault.compare.earlier import earlier_good_run, last_good_attempt
from firstfault.compare.printed import add_printed, add_version, message_key
from firstfault.compare.profile import RunProfile
from firstfault.compare.recorded import add_records, package_key
from firstfault.compare.step_times import measured_pace
from firstfault.model.cause import Signs
from firstfault.model.errors import InputError
from firstfault.model.events import Event, Raised
from firstfault.model.grouped import grouped
from firstfault.model.report import Comparison, Diagnosis
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.provenance import records_of
from firstfault.reason.attempts import Section, split_attempts

_PRINTED_BEFORE = "A good run printed the first quoted line too, so it may not be the cause."


@dataclass
class JudgedRun:
    """One run's inputs, and the diagnosis of the attempt that was asked for."""

    found: Gathered
    diagnosis: Diagnosis
    attempt: int | None = None

    @cached_property
    def sections(self) -> list[Section]:
        attempts = split_attempts(self.found.logs)
        return attempts[self.attempt - 1 if self.attempt and not self.found.run_attempts else -1]

    @property
    def went_well(self) -> bool:
        return self.diagnosis.outcome == "no-failure"

    @cached_property
    def sources(self) -> set[tuple[str, int]]:
        """Each file or folder that was judged, with the number of the attempt in it."""
        number = next((each.number for each in self.diagnosis.attempts if each.reported), 1)
        state = self.found.run_state
        names = state.folders if state else [log.name for log in self.found.logs]
        return {(os.path.realpath(name), number) for name in names}

    def events(self) -> list[Event]:
        return [event for section in self.sections for event in section.events]

    def quoted_event(self) -> Event | None:
        """The event that the cause quotes first."""
        cause = self.diagnosis.cause
        if not (cause and cause.evidence):
            return None
        file, line = cause.evidence[0][:2]
        logged = (each for each in self.events() if (each.file, each.quoted_line) == (file, line))
        observed = (
            each
            for each in self.found.observations.events
            if each.file == file and each.process.rank == cause.evidence[0].rank
        )
        return next(logged, None) or next(observed, None)


class Comparer:
    """Compares runs. `read` reads and judges another run, and `judge` judges the bad one again."""

    def __init__(
        self,
        signs: Signs,
        read: Callable[[list[str], int | None], JudgedRun],
        judge: Callable[[Gathered], Diagnosis],
    ) -> None:
        self._signs, self._read, self._judge = signs, read, judge
        self._pip_name = cache(self._name_for_pip)

    def add_comparison(self, bad: JudgedRun, paths: Sequence[str]) -> Diagnosis:
        """The diagnosis with what differs from the runs at `paths`, or else from an earlier one."""
        if not paths:
            return replace(bad.diagnosis, comparison=self._with_earlier(bad))
        # A job's standard output and error, in two files, are one run.
        runs = grouped(paths, lambda path: re.sub(r"\.(?:out|err|log)$", "", path)).values()
        goods = {files[0]: self._good_run(files) for files in runs}
        # A glob may take in the bad run too, and its changes would then pass for noise.
        own = [name for name, run in goods.items() if run.sources & bad.sources]
        goods = {name: run for name, run in goods.items() if name not in own}
        profiles = [self._profile(name, run) for name, run in goods.items()]
        comparison = compare(self._profile("", bad), profiles, self._failure(bad))
        harmless = [goods[name] for name in comparison.against if goods[name].went_well]
        revised, note = self._without_old_messages(bad, harmless)
        if revised is not bad:
            comparison = compare(self._profile("", revised), profiles, self._failure(revised))
        left_out = (f"{name} is this run itself, and was not compared." for name in own)
        notes = (*left_out, *comparison.notes, *filter(None, [note]))
        return replace(revised.diagnosis, comparison=replace(comparison, notes=notes))

    def _good_run(self, files: list[str]) -> JudgedRun:
        root = Path(files[0])
        return self._read(files, last_good_attempt(root) if layout.is_run_folder(root) else None)

    def _with_earlier(self, bad: JudgedRun) -> Comparison | None:
        """The changes since the last good run. Nobody asked, so anything less than that is None."""
        state = bad.found.run_state
        if state is None or state.is_sweep or not (earlier := earlier_good_run(state.folders[0])):
            return None
        root, number = earlier
        name = f"attempt {number}" if root == state.folders[0].parent else str(root)
        with suppress(InputError, OSError):
            good = self._profile(name, self._read([str(root)], number))
            comparison = compare(self._profile("", bad), [good], self._failure(bad))
            return comparison if comparison.changes else None
        return None

    def _without_old_messages(
        self, bad: JudgedRun, goods: Sequence[JudgedRun]
    ) -> tuple[JudgedRun, str | None]:
        """The run judged again and a note, if its cause is a message that a good run outlived.

        A message that shows an end is never taken out, and the outcome never changes.
        """
        old = {message_key(event) for run in goods for event in run.events()}

        logged = {event for log in bad.found.logs if log.end.offset for event in log.events}

        def is_old(event: Event) -> bool:
            may_go = event in logged and not (event.is_death or event.begins_teardown)
            return may_go and message_key(event) in old

        blamed, cause = bad.quoted_event(), bad.diagnosis.cause
        if not (blamed and cause and is_old(blamed)):
            return bad, None
        if cause.confidence == "confirmed":
            return bad, _PRINTED_BEFORE
        logs = [
            replace(log, events=[each for each in log.events if not is_old(each)])
            for log in bad.found.logs
            if log.end.offset  # the others stand for dumps, and are made again
        ]
        found = replace(bad.found, logs=logs)
        again = self._judge(found)
        if again.outcome != bad.diagnosis.outcome:
            return bad, _PRINTED_BEFORE
        place = f"{blamed.file}:{blamed.line}"
        note = f"Without the comparison, {place} would be blamed; a good run printed that too."
        return JudgedRun(found, again, bad.attempt), note

    def _profile(self, name: str, run: JudgedRun) -> RunProfile:
        job, cause, state = run.diagnosis.job, run.diagnosis.cause, run.found.run_state
        # The names of pods and containers are new each time.
        hosts = () if job.setting in ("kubernetes", "docker") else job.hosts
        profile = RunProfile(name, run.went_well, hosts=frozenset(hosts) - {"localhost"})
        profile.has_all_hosts = sum(map(len, job.hosts.values())) == job.world_size
        text = add_printed(profile, run.sections, cause.evidence if cause else None)
        for package, version in described_job(job, text, self._signs).versions.items():
            add_version(profile, package, version)
        profile.of("printed").add("launch", "the world size", job.world_size)
        if state:
            add_records(profile, records_of(state), self._pip_name)
            profile.pace = measured_pace(run.found.observations.trends.ranks)
            if state.has_all_ranks:
                nodes = {each.node for each in state.ranks}
                profile.of("started").add("launch", "the number of nodes", len(nodes))
        return profile

    def _failure(self, run: JudgedRun) -> FailureClues:
        diagnosis, event = run.diagnosis, run.quoted_event()
        if (cause := diagnosis.cause or next(iter(diagnosis.anomalies), None)) is None:
            return FailureClues()
        origins = (group.stack for group in diagnosis.rank_groups if group.part == "origin")
        frames = (event and event.frames) or next(origins, ())
        message = event.text if event else " ".join(each.text for each in cause.evidence[:1])
        if isinstance(event, Raised):  # `torch.OutOfMemoryError` does not name torch
            frames = (*frames, *(frame for link in event.chain for frame in link.frames))
            message = message.removeprefix(event.exception)
        packages = [self._pip_name(each) for each in map(installed_package, frames) if each]
        return FailureClues(cause, message, packages)

    def _name_for_pip(self, module: str) -> str:
        known = self._signs["pip"].items()
        named = (name for name, forms in known if any(re.search(each, module) for each in forms))
        return package_key(next(named, module))
