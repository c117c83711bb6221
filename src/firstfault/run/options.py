"""What the user asked `run` for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

KILLED_STATUS = 124


class Options(NamedTuple):
    stall: float = 60.0
    kill_after: float | None = None
    kill_idle: bool = False
    on_stall: str | None = None
    restarts: int = 0
    causes: tuple[str, ...] = ()
    width: int = 100
    colour: bool = False


class Seat(NamedTuple):
    """One wrapper's place in one attempt. A wrapper is one `firstfault run`."""

    root: str
    attempt: int
    wrapper: str
    earlier: Sequence[int] = ()  # the attempts that this wrapper has restarted

    @property
    def restarts_done(self) -> int:
        return len(self.earlier)
