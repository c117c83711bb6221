"""Complete each finding's situation from the logs, and have the advice word it."""

from __future__ import annotations

from dataclasses import replace

from firstfault.advice import advise
from firstfault.advice.circumstances import described_job
from firstfault.catalogue.entries import Catalogue
from firstfault.model.events import NATIVE
from firstfault.model.frames import innermost_user_frame
from firstfault.model.report import Diagnosis, Finding, summarise_attempt
from firstfault.model.situation import SituatedFinding, Situation
from firstfault.read.log.backtraces import Backtrace, crashes, native_frames
from firstfault.read.log.excerpts import text_of

_MOST_TEXT, _BEFORE, _AFTER = 512 << 10, 4 << 10, 16 << 10


def with_advice(diagnosis: Diagnosis, catalogue: Catalogue, *, is_watched: bool) -> Diagnosis:
    """`diagnosis`, with its cause and its alternatives in the words that suit their situations."""
    general, job, steps = diagnosis.cause, diagnosis.job, diagnosis.next_steps
    if general is None:
        return diagnosis
    log = _launch_output(general) if isinstance(general, SituatedFinding) else ""
    job = described_job(job, log, catalogue.guidance().signs)

    def worded(finding: Finding, *, is_cause: bool = False) -> Finding:
        if not isinstance(finding, SituatedFinding):
            return finding
        situation = _with_stacks(finding)._replace(job=job, log=log, is_watched=is_watched)
        if not (finding.location or finding.situation.frames):
            finding = replace(finding, location=innermost_user_frame(situation.frames))
        guidance = catalogue.guidance(finding.id)
        # Common advice tells of the job as a whole, so an alternative would only repeat the cause.
        return advise(finding, situation, guidance if is_cause else guidance._replace(advice=()))

    cause = worded(general, is_cause=True)
    if cause.confidence != "confirmed" and cause.confirm:
        steps = (cause.confirm, *(step for step in steps if step != general.confirm))
    advised = replace(
        diagnosis,
        cause=cause,
        alternatives=tuple(map(worded, diagnosis.alternatives)),
        next_steps=steps,
        job=job,
    )
    attempts = (
        summarise_attempt(each.number, advised, True) if each.reported else each
        for each in diagnosis.attempts
    )
    return replace(advised, attempts=tuple(attempts))


def _launch_output(finding: SituatedFinding) -> str:
    text = ""
    for span in finding.spans:
        if len(text) < _MOST_TEXT:
            text += "\n" + text_of(span)
    return text


def _with_stacks(finding: SituatedFinding) -> Situation:
    """Its situation, with the lines before the fault and the stacks that were printed for it."""
    situation, at = finding.situation, finding.offset
    if finding.spans and at is not None:
        span = finding.spans[0]
        before = text_of(span._replace(start=max(span.start, at - _BEFORE), end=at))
        situation = situation._replace(before=before)
        if situation.exception:
            after = text_of(span._replace(start=at, end=at + _AFTER))
            situation = situation._replace(after=after, native=tuple(native_frames(after)))
    has_crashed = situation.exception == NATIVE or (
        not situation.exception and finding.category in ("native-crash", "resource-limit")
    )
    if crash := has_crashed and _own_crash(finding):
        frames = situation.frames or tuple(reversed(crash.python))
        return situation._replace(frames=frames, native=situation.native or tuple(crash.native))
    return situation


def _own_crash(finding: SituatedFinding) -> Backtrace | None:
    """The first backtrace that no label gives to another process."""
    for span in finding.spans:
        for crash in crashes(text_of(span)):
            rank, pid = crash.process.rank, crash.process.pid
            is_other_rank = rank is not None and finding.ranks and rank not in finding.ranks
            if not (is_other_rank or (pid and finding.pid and pid != finding.pid)):
                return crash
    return None
