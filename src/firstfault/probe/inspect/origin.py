"""Work out, from the checks of one pass after another, where a rank's non-finite loss began."""

from __future__ import annotations

import math
from typing import NamedTuple, Optional, Sequence, Tuple

Place = Optional[Tuple[str, int, str]]
INPUT, FORWARD, LOSS, UNSEEN = "input", "forward", "loss", "unseen"
BACKWARD, UPDATE = "backward", "update"
_LONGEST_ACCUMULATION = 32  # passes, in a job that updates its weights without an optimizer


class Site(NamedTuple):
    """What it would mean if a check were the first to find a non-finite value."""

    stage: str
    where: str  # "in" or "before" the module; "anywhere" in the model; or empty, for the loss
    module: str
    place: Place  # in the user's code


class Check(NamedTuple):
    """One tensor that was read."""

    site: Site
    order: int  # the calls of modules before it in its pass, which ranks can compare
    is_loss: bool = False


class FirstValue(NamedTuple):
    """The first non-finite value of an episode."""

    check: Check
    number: int  # of its pass
    updates: int  # the optimizer's steps before it


class OriginFinder:
    """Keeps the origin of the present episode, and forgets it when the job has got over it."""

    def __init__(self) -> None:
        self.origin: FirstValue | None = None
        self.passes = 0  # that have been judged
        self.bad_losses = 0  # in a row
        self.has_bad_weights = False
        self._routine: set[Site] = set()  # non-finite in the last pass that had a finite loss

    def take(
        self, checks: Sequence[Check], values: Sequence[float], number: int, updates: int
    ) -> None:
        """Judge the pass of this `number`, which came after so many `updates` by an optimizer."""
        bad = [at for at, value in enumerate(values) if not math.isfinite(value)]
        news = [checks[at] for at in bad if self._is_news(at, checks, values)]
        has_loss = any(check.is_loss for check in checks)
        is_loss_bad = any(checks[at].is_loss for at in bad)
        is_update_bad = any(check.site.stage == UPDATE for check in news)
        if has_loss:
            self.passes, self.bad_losses = number + 1, self.bad_losses + 1 if is_loss_bad else 0
            if self.origin and self._is_over(self.origin, number, updates, is_loss_bad):
                self.origin = None
        if has_loss and not is_loss_bad:
            self.has_bad_weights = False
            self._routine = {checks[at].site for at in bad if checks[at].site.stage != BACKWARD}
            if not any(check.site.stage in (BACKWARD, UPDATE) for check in news):
                return  # the model dealt with it
        if not (has_loss or is_update_bad or (bad and not values[-1] < math.inf)):
            return  # a forward pass that was cut short, and not by its values
        self.has_bad_weights |= is_update_bad
        if news and not self.origin:
            self.origin = FirstValue(news[0], number, updates)

    def _is_news(self, at: int, checks: Sequence[Check], values: Sequence[float]) -> bool:
        """Whether a non-finite value is neither routine nor a mask, whose -inf does not spread."""
        if checks[at].is_loss:
            return True
        if checks[at].site in self._routine:
            return False
        following = (
            value
            for check, value in zip(checks[at + 1 :], values[at + 1 :])
            if check.site.stage != INPUT
        )
        return values[at] != -math.inf or not math.isfinite(next(following, math.nan))

    def _is_over(self, origin: FirstValue, number: int, updates: int, is_loss_bad: bool) -> bool:
        """Whether a pass shows that the origin did no harm. Until an update, it may yet do so."""
        if is_loss_bad:  # an overflow for which a scaler skipped the update is not the cause
            return origin.check.site.stage == BACKWARD and 0 < updates == origin.updates
        is_old = updates == 0 and number - origin.number > _LONGEST_ACCUMULATION
        return updates > origin.updates or is_old
