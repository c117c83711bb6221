"""What was seen to be wrong with a job that goes on, before the catalogue words it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from firstfault.model.report import Confidence, Evidence, Frame

LOSS_NOT_FINITE = "loss-not-finite"


class ObservedAnomaly(NamedTuple):
    """A catalogue entry by its id, with the evidence for it and the values for its wording."""

    id: str
    variant: str | None = None
    values: Mapping[str, object] = {}
    ranks: tuple[int, ...] = ()
    hosts: tuple[str, ...] = ()
    location: Frame | None = None
    evidence: tuple[Evidence, ...] = ()
    since_step: int | None = None
    confidence: Confidence | None = None  # None for the entry's own
