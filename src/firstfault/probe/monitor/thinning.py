"""Keep a history bounded, by merging its entries the more the older they are."""

from __future__ import annotations

from typing import Callable, Sequence, TypeVar

T = TypeVar("T")


def thin(
    entries: list[T], most: int, time_of: Callable[[T], float], merge: Callable[[Sequence[T]], T]
) -> None:
    """While there are over `most`, merge the two neighbours that are shortest for their age."""
    while len(entries) > most:
        times = [time_of(each) for each in entries]
        costs = [(end - start) / (times[-1] - start or 1.0) for start, end in zip(times, times[2:])]
        at = costs.index(min(costs))
        entries[at : at + 2] = [merge(entries[at : at + 2])]
