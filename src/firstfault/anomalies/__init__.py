"""Find what is wrong with a job that does not fail: it is slow, grows, or computes nonsense."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from firstfault.model.anomalies import ObservedAnomaly
from firstfault.model.cause import Cause
from firstfault.model.logs import Log
from firstfault.model.observations import Observations
from firstfault.model.report import Anomaly


def find_anomalies(logs: Sequence[Log], observations: Observations) -> list[ObservedAnomaly]:
    """The anomalies that the logs and a watcher's measurements show, the most serious first."""
    return list(observations.anomalies)


def worded(found: ObservedAnomaly, entries: Mapping[str, Cause], setting: str | None) -> Anomaly:
    """The anomaly in its catalogue entry's words."""
    finding = entries[found.id].finding(
        {"step": found.since_step, **found.values},
        variant=found.variant,
        evidence=found.evidence,
        ranks=found.ranks,
        hosts=found.hosts,
        location=found.location,
        setting=setting,
        confidence=found.confidence,
    )
    return Anomaly(**vars(finding), since_step=found.since_step)
