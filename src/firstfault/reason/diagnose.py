"""Judge each attempt in the input, and report the one that is wanted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from firstfault.model import kinds
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError
from firstfault.model.facts import Observations
from firstfault.model.logs import WATCHED, MatchedLog
from firstfault.model.report import (
    Attempt,
    Diagnosis,
    summarise_attempt,
)
from firstfault.model.words import counted
from firstfault.reason.attempts import Section, split_attempts
from firstfault.reason.roles import is_scheduler_verdict
from firstfault.reason.story import STRAY_WORK, Story
from firstfault.reason.verdict import judge_attempt


def diagnose(
    logs: Sequence[MatchedLog],
    beside: Sequence[MatchedLog],
    observations: Observations,
    entries: Mapping[str, Cause],
    attempt: int | None = None,
) -> Diagnosis:
    """`beside` and `observations` are from dumps and watchers, and describe the last attempt.

    `entries` is the catalogue by kind.
    """
    attempts = split_attempts([*map(_without_copies, logs)] if observations.watch else logs)
    attempts[-1] += [Section(log, events, [], 0, log.size, log.work) for log, events in beside]
    if attempt is not None and not 1 <= attempt <= len(attempts):
        count = counted(len(attempts), "attempt")
        raise InputError(f"there is no attempt {attempt}: the input holds {count}")
    wanted = attempt or len(attempts)
    summaries = []
    for number, sections in enumerate(attempts, 1):
        story = Story(sections, observations if number == len(attempts) else Observations())
        diagnosis = judge_attempt(story, entries)
        summaries.append(summarise_attempt(number, diagnosis, number == wanted))
        if number == wanted:
            reported = diagnosis
    if len(summaries) == 1:
        return reported
    notes = (*_aftereffect(attempts[:wanted], summaries[:wanted]), *reported.notes)
    return replace(reported, attempts=tuple(summaries), notes=notes)


def _aftereffect(attempts: Sequence[list[Section]], summaries: Sequence[Attempt]) -> Iterator[str]:
    """A restart can trip over what the launch before it left: a port, or half a checkpoint."""
    if len(attempts) < 2:
        return
    before, last = summaries[-2:]
    if before.cause_id and last.cause_id and before.cause_id != last.cause_id:
        work = [
            {each.log.name: each.work for each in sections} for sections in [[], *attempts][-3:]
        ]
        if _has_grown(work[0], work[1]) and not _has_grown(work[1], work[2]):
            yield (
                "This launch failed before it did any work. The one before it had worked until "
                f"another fault, which may have led to this one: see `--attempt {before.number}`."
            )


def _has_grown(before: Mapping[str, int], after: Mapping[str, int]) -> bool:
    return any(work - before.get(name, 0) > STRAY_WORK for name, work in after.items())


def _without_copies(file: MatchedLog) -> MatchedLog:
    """The console of a watched job adds only the scheduler's words to what the watcher saved."""
    if all(clue.trait != WATCHED for clue in file.log.clues):
        return file
    verdicts = filter(is_scheduler_verdict, file.events)
    return file._replace(
        events=[each for each in verdicts if each.cause.kind != kinds.WATCHER_KILL]
    )
