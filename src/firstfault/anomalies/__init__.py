"""Find what is wrong with a job that does not fail: it is slow, grows, or computes nonsense."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from firstfault.anomalies.memory import before_kill, growing_memory
from firstfault.anomalies.numerics import with_printed_losses
from firstfault.anomalies.slow import slowness
from firstfault.model.anomalies import ObservedAnomaly
from firstfault.model.cause import Cause
from firstfault.model.logs import NonFiniteLoss
from firstfault.model.observations import Observations
from firstfault.model.report import Anomaly, Diagnosis, Finding
from firstfault.model.trends import Trends


def find_anomalies(
    observations: Observations, losses: Sequence[NonFiniteLoss] = ()
) -> list[ObservedAnomaly]:
    """The anomalies that a watcher's measurements and the printed `losses` show, worst first."""
    slow = slowness(observations.trends)
    is_compiling = bool(slow and slow.variant == "compile")
    measured = growing_memory(observations.trends, is_compiling=is_compiling), slow
    return [*with_printed_losses(observations.anomalies, losses), *filter(None, measured)]


def with_memory_readings(
    diagnosis: Diagnosis, trends: Trends, entries: Mapping[str, Cause]
) -> Diagnosis:
    """The diagnosis of a killed process, with what the readings before the kill say of it."""
    cause = diagnosis.cause
    found = cause and before_kill(cause, trends)
    if not (cause and found):
        return diagnosis
    evidence = (*cause.evidence[:1], *found.evidence, *cause.evidence[1:])
    if found.id == cause.id and found.variant is None:  # the usual advice holds
        return replace(diagnosis, cause=replace(cause, evidence=evidence))
    confidence = cause.confidence if found.id == cause.id else "likely"
    found = found._replace(evidence=evidence, confidence=confidence)
    others = (each for each in diagnosis.alternatives if each.id != found.id)
    return replace(
        diagnosis,
        cause=_finding(found, entries, diagnosis.job.setting),
        alternatives=tuple(others),
        next_steps=tuple(step for step in diagnosis.next_steps if step != cause.confirm),
    )


def worded(found: ObservedAnomaly, entries: Mapping[str, Cause], setting: str | None) -> Anomaly:
    """The anomaly in its catalogue entry's words."""
    return Anomaly(**vars(_finding(found, entries, setting)), since_step=found.since_step)


def _finding(found: ObservedAnomaly, entries: Mapping[str, Cause], setting: str | None) -> Finding:
    return entries[found.id].finding(
        {"step": found.since_step, **found.values},
        variant=found.variant,
        evidence=found.evidence,
        ranks=found.ranks,
        hosts=found.hosts,
        location=found.location,
        setting=setting,
        confidence=found.confidence,
    )
