"""Join what the output and `run --inspect` show of a loss that is not finite."""

from __future__ import annotations

from collections.abc import Sequence

from firstfault.model.anomalies import LOSS_NOT_FINITE, ObservedAnomaly
from firstfault.model.logs import NonFiniteLoss

_SLACK = 2  # steps: the loss of a step that ruins the weights may be finite


def with_printed_losses(
    observed: Sequence[ObservedAnomaly], printed: Sequence[NonFiniteLoss]
) -> list[ObservedAnomaly]:
    """The observed anomalies, led by one `loss-not-finite` if either source shows it."""
    inspected = next((each for each in observed if each.id == LOSS_NOT_FINITE), None)
    others = [each for each in observed if each is not inspected]
    if not printed:
        return [inspected, *others] if inspected else others
    first = min(printed, key=lambda each: (each.since_step is None, each.since_step or 0))
    return [_joined(inspected, first) if inspected else _from_output(first, printed), *others]


def _from_output(first: NonFiniteLoss, printed: Sequence[NonFiniteLoss]) -> ObservedAnomaly:
    """The anomaly as the output shows it. It names ranks only if others' losses were finite."""
    since = first.since_step
    ranked = [each for each in printed if each.process.rank is not None and since is not None]
    is_ahead = any(
        each.last_finite_step is not None and each.last_finite_step >= (since or 0)
        for each in ranked
    )
    origins = [each.process for each in ranked if is_ahead and each.since_step == since]
    return ObservedAnomaly(
        LOSS_NOT_FINITE,
        "first-rank" if origins else None,
        {"value": first.value, "when": None if since is None else f"at step {since}"},
        ranks=tuple(each.rank for each in origins if each.rank is not None),
        hosts=tuple(each.host for each in origins if each.host),
        evidence=tuple(dict.fromkeys((first.first, first.last))),
        since_step=since,
        confidence="likely" if origins or first.first == first.last else None,
    )


def _joined(inspected: ObservedAnomaly, first: NonFiniteLoss) -> ObservedAnomaly:
    """The inspected origin with the printed line, and in the job's own numbering of steps.

    The probe counts from 0 in each launch, and a job may count from 1 or from its checkpoint.
    """
    step = inspected.since_step
    if first.since_step is not None and (
        step is None or step + _SLACK < (first.last_finite_step or 0)
    ):
        step = first.since_step
    return inspected._replace(since_step=step, evidence=(*inspected.evidence, first.first))
