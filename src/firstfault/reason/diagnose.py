"""Judge each attempt in the input, and report the one that is wanted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from firstfault.model import kinds
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError
from firstfault.model.facts import Observations
from firstfault.model.logs import WATCHED, MatchedLog
from firstfault.model.report import (
    Diagnosis,
    summarise_attempt,
)
from firstfault.model.words import counted
from firstfault.reason.attempts import Section, split_attempts
from firstfault.reason.roles import is_scheduler_verdict
from firstfault.reason.story import Story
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
    return replace(reported, attempts=tuple(summaries) if len(summaries) > 1 else ())


def _without_copies(file: MatchedLog) -> MatchedLog:
    """The console of a watched job adds only the scheduler's words to what the watcher saved."""
    if all(clue.trait != WATCHED for clue in file.log.clues):
        return file
    verdicts = filter(is_scheduler_verdict, file.events)
    return file._replace(
        events=[each for each in verdicts if each.cause.kind != kinds.WATCHER_KILL]
    )
