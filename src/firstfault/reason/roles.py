"""The part that an event plays, from its entry's role and kind and from its record."""

from __future__ import annotations

from collections.abc import Iterable

from firstfault.model import kinds
from firstfault.model.logs import Event

_NOTICES = frozenset({kinds.CLEANUP, kinds.FORCE_KILL, kinds.SUMMARY, kinds.CANCEL})


def is_exit(event: Event) -> bool:
    """Another process's report of an exit, as opposed to a crashing process's own last words."""
    return event.record.exit_code is not None and not event.record.uncaught


def is_stop(event: Event) -> bool:
    """The job was told to stop, by a signal or by a scheduler that gives its reason."""
    cause = event.cause
    return cause.role == "fault" and cause.category == "external" and not is_exit(event)


def is_scheduler_verdict(event: Event) -> bool:
    """A line from outside the job that gives the reason for its end."""
    cause, record = event.cause, event.record
    return (
        event.fatal
        and cause.role == "fault"
        and cause.scope != "process"
        and cause.kind not in kinds.STOPS
        and record.exit_code is None
        and record.exception is None
    )


def is_ending(event: Event) -> bool:
    """From here on, the launch is being taken down."""
    return (
        is_exit(event)
        or event.cause.kind in _NOTICES
        or is_scheduler_verdict(event)
        or (event.fatal and event.cause.kind in kinds.STOPS)
    )


def is_death(event: Event) -> bool:
    """By its form, the last thing that its process did."""
    record = event.record
    if record.uncaught or event.fatal:
        return True
    return record.exception is not None and record.shape == "whole"


def is_uncatalogued(event: Event) -> bool:
    return event.cause.kind in (kinds.EXCEPTION, kinds.LOGGED_ERROR)


def is_specific_fault(event: Event) -> bool:
    return event.cause.role == "fault" and not (is_uncatalogued(event) or event.cause.generic)


def ranks_of(events: Iterable[Event]) -> set[int]:
    return {rank for each in events if (rank := each.record.process.rank) is not None}


def signature(event: Event) -> tuple[str, str | None]:
    """The same for the same fault on several ranks."""
    plain = is_uncatalogued(event) or event.cause.generic
    return event.cause.id, (event.record.exception or event.gist) if plain else None
