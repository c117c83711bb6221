"""Make one event of exceptions that led to one another."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile

from firstfault.model import kinds
from firstfault.model.facts import Record
from firstfault.model.logs import Event
from firstfault.model.report import Frame

# Raised and caught in the ordinary course of things, so rarely the news in a chain.
_ENDS = ("StopIteration", "Empty", "GeneratorExit")
_CONTROL_FLOW = (*_ENDS, "KeyError", "AttributeError")


def merge_chain(record: Record, chain: list[Event]) -> Event:
    """The message is the most telling link's; the fate and the place are those of `record`.

    `chain` ends with the event of `record` itself.
    """
    telling = _most_telling(chain)
    frames = telling.record.frames
    if carriers := [link for link in record.chain if link.carries]:
        frames = (*(frame for link in carriers for frame in link.frames), *frames)
    elif telling is not chain[-1]:
        frames = (*_callers(record.frames, frames), *frames)
    merged = record._replace(
        text=telling.record.text,
        exception=telling.record.exception,
        frames=frames,
        before=telling.record.before,
        after=telling.record.after,
    )
    if telling.cause.role == "fault" and _then_waited(chain):
        # The handler may have dealt with it, and the rank have died of the wait alone.
        merged = merged._replace(uncaught=False, shape="partial")
    return telling._replace(record=merged)


def _callers(outer: tuple[Frame, ...], inner: tuple[Frame, ...]) -> Iterable[Frame]:
    """A handled exception's frames begin at its handler; the next one's show the way there."""
    handler = [(frame.file, frame.function) for frame in inner[:1]]
    return takewhile(lambda frame: (frame.file, frame.function) not in handler, outer)


def _then_waited(chain: Sequence[Event]) -> bool:
    """Whether the first exception's handler, or a `finally`, failed in a collective."""
    return len(chain) > 1 and chain[1].cause.kind in (kinds.TIMEOUT, kinds.PEER_LOST)


def _most_telling(chain: list[Event]) -> Event:
    """The exception of a chain that says most about the fault."""
    chain = [link for link in chain if not link.record.carries] or chain
    last = chain[-1]
    if last.cause.kind in kinds.STOPS:
        return last  # it only interrupted the handling of the others
    first = chain[0]
    is_own_error = first.cause.role == "fault" and not first.record.explicit
    if is_own_error and _then_waited(chain) and not str(first.record.exception).endswith(_ENDS):
        return first
    for link in chain:
        cause = link.cause
        if cause.role == "fault" and not cause.generic and cause.kind != kinds.EXCEPTION:
            return link
        if cause.role == "symptom" and not cause.generic:
            return link
    telling = last
    for link in reversed(chain[:-1]):
        says_nothing = telling.cause.role != "fault"
        routine = (link.record.exception or "").endswith(_CONTROL_FLOW)
        better_known = telling.cause.kind != kinds.EXCEPTION and link.cause.kind == kinds.EXCEPTION
        if not says_nothing and (routine or better_known or not link.record.explicit):
            break
        telling = link
    return telling
