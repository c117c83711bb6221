"""Turn a moment of a job into the job's own number for the step."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise

from firstfault.model.trends import Rhythm

_SLACK = 2  # steps, as a job may count from 0 or 1, and print before or after a step


def step_at(
    time: float,
    count: int,
    rhythm: Rhythm | None,
    printed: Sequence[tuple[float, int]],
    factor: float = 1.0,
) -> int | None:
    """The step at this time, after `count` of the rank's own. Steps took `factor` as long since.

    A job that has resumed, or that counts micro-batches, has other numbers than its optimizer.
    """
    own = count if rhythm and rhythm.counts_steps else None
    starts_again = any(later < earlier / 2 for (_, earlier), (_, later) in pairwise(printed))
    if len(printed) < 2 or starts_again:  # as with a count within each epoch
        return own
    at = min(max(bisect(printed, (time, 0)), 1), len(printed) - 1)
    (start, first), (end, second) = printed[at - 1], printed[at]
    if own is not None and (first - _SLACK if time >= start else 0) <= own <= second + _SLACK:
        return own
    before, after = time - start, (end - time) / factor
    share = before / (before + after) if before + after > 0 else 0.0
    return max(round(first + (second - first) * share), 0)
