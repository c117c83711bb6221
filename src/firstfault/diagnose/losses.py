"""Choose the printed losses that belong to the reported attempt."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from firstfault.model.logs import Log, NonFiniteLoss
from firstfault.reason.attempts import split_attempts


def non_finite_losses(logs: Sequence[Log], attempt: int | None) -> Iterator[NonFiniteLoss]:
    """The losses that are not finite at the end of an attempt, by default the last."""
    if not any(each.non_finite for log in logs for each in log.losses):
        return
    attempts = split_attempts(logs)
    for section in attempts[min(attempt or len(attempts), len(attempts)) - 1]:
        start, end = section.start.offset, section.end.offset
        own = [each for each in section.log.losses if start <= each.offset < end]
        for loss in own[-1].non_finite if own else ():
            is_older = loss.offset < start  # it turned before this attempt began
            yield loss._replace(since_step=None, first=loss.last) if is_older else loss
