"""What the HTML report plots. It holds ranks and amounts, and no name, path or date."""

from __future__ import annotations

from typing import Literal, NamedTuple

Quantity = Literal["step", "collective", "rank", "workers", "gpu"]  # two times, three memories


class Curve(NamedTuple):
    """One rank's values. Each holds from its time, in seconds since the first reading, on."""

    rank: int
    points: tuple[tuple[float, float], ...]


class Onset(NamedTuple):
    """When an anomaly began."""

    time: float
    step: int | None


class Plot(NamedTuple):
    """One quantity over time, for all of a job's `world_size` ranks or for some."""

    quantity: Quantity
    curves: tuple[Curve, ...]
    named: tuple[int, ...]  # the ranks that are told apart, the same in each of a job's plots
    world_size: int
    seconds: float
    onset: Onset | None = None

    @property
    def is_time(self) -> bool:
        return self.quantity in ("step", "collective")
