"""What the monitors measured of a job over time."""

from __future__ import annotations

from firstfault.model.observations import Observations
from firstfault.read.run_folder.attempt import AttemptState


def trends(state: AttemptState) -> Observations:
    """The observations from which anomalies are found. They need no reading of the output."""
    return Observations()
