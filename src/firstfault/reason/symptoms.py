"""With no fault in the input, choose the symptom that tells most."""

from __future__ import annotations

from collections.abc import Sequence

from firstfault.model import kinds
from firstfault.model.logs import Event
from firstfault.reason.roles import is_death
from firstfault.reason.suspects import Suspects

# The nearer to a cause, the earlier. Within a tier, the one that was printed first wins.
_TIERS = (
    (kinds.LINK,),
    (kinds.TIMEOUT, kinds.CONNECT, kinds.WORKER_DIED, kinds.OPAQUE),
    (kinds.JOIN_TIMEOUT,),
    (kinds.PEER_LOST, kinds.OPAQUE),  # and only here the catch-alls
    (kinds.COUNTERS,),
)
_LAST_RESORTS = (kinds.STORE_LOST, kinds.EXIT, kinds.CANCEL, kinds.SUMMARY, kinds.CLEANUP)


def most_telling(suspects: Suspects) -> Event | None:
    story = suspects.story
    for wanted in _TIERS:
        found = [
            event
            for event in suspects.symptoms
            if event.cause.kind in wanted and (kinds.PEER_LOST in wanted or not event.cause.generic)
        ]
        if found:
            return _first(found)
    for kind in _LAST_RESORTS:
        if found := story.of_kind(kind):
            return _first(found)
    rest = [
        each for each in (*suspects.symptoms, *story.events) if each.cause.kind != kinds.WAITING
    ]
    return rest[0] if rest and not suspects.killed_by_watcher else None


def _first(symptoms: Sequence[Event]) -> Event:
    """A library's first warning is its reason. Other warnings yield to what ended a process."""
    refined = {name for each in symptoms for name in each.cause.refines}
    symptoms = [each for each in symptoms if each.cause.id not in refined] or symptoms
    first = symptoms[0]
    if first.cause.kind in (kinds.OPAQUE, kinds.LINK, kinds.CONNECT):
        return first
    return next(filter(is_death, symptoms), first)
