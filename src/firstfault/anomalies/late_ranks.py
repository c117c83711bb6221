"""Find the ranks that the others wait for, by what their CPUs and their GPUs do."""

from __future__ import annotations

import math
from collections.abc import Callable
from statistics import median_low

from firstfault.anomalies.breakdown import Breakdown, JobSteps, hotspot, places

_LATE = 0.085  # of the time, by which a slow rank exceeds its peers
# After a slowdown, the question is no longer whether something is wrong, but only where.
_SIGMAS, _SIGMAS_AFTER_CHANGE = 4.0, 2.3
_NEVER_WAITS = 0.97
_MOST_LOOKED_AT = 64
_LEAST_READINGS, _LOOKS_AT_A_GPU = 8, 6

Gaps = dict[Breakdown, float]  # the share of the time for which the others wait for each


def late_on_cpu(job: JobSteps) -> Gaps:
    """The ranks that do more work of their own than the others, and delay them by it."""
    gaps = _above_peers(job, Breakdown.own, "samples") or _with_work_of_their_own(job)
    if job.before and gaps:  # a rank that was always a little heavier is not why the job slowed
        usual = median_low([job.gain(each, Breakdown.own) for each in job.now])
        return {
            each: gap
            for each, gap in gaps.items()
            if job.gain(each, Breakdown.own) - usual >= job.extra / 3
        }
    if job.rhythm.cuda and gaps:
        starved = _with_idle_gpu(job, gaps)
        return {each: gap for each, gap in gaps.items() if each in starved}
    return gaps


def late_on_gpu(job: JobSteps) -> Gaps:
    """The ranks whose GPUs come late to the collectives. Their CPUs wait like all others."""
    if job.rhythm.timed and (gaps := _above_peers(job, _outside_collectives, "looks")):
        return gaps
    if not job.before:
        return {}
    throttled = [each for each in job.now if each.trend.throttled]
    ranks = throttled if 0 < len(throttled) < len(job.now) else _with_more_gpu_work(job)
    return dict.fromkeys(ranks, job.extra / job.step)


def could_tell(job: JobSteps) -> bool:
    """Whether the samples so far would have shown it, had one rank caused the slowdown."""
    rank, gap = job.now[0], job.extra / job.step
    pooled = min(max(rank.own(), gap / 2), 1 - gap / 2)
    is_sure = gap >= 2 * _sigmas(job) * _error(pooled, rank.total("samples"))
    # A GPU that comes late shows only in NCCL's counters and NVML, which are read less often.
    return is_sure and (not job.rhythm.cuda or rank.total("looks") >= _LOOKS_AT_A_GPU / gap**2)


def _sigmas(job: JobSteps) -> float:
    many = math.sqrt(2 * math.log(max(len(job.now) / 2, 1))) / 2  # of many ranks, some stray far
    return (_SIGMAS_AFTER_CHANGE if job.before else _SIGMAS) + many


def _error(share: float, samples: float) -> float:
    """The standard error of the difference between two shares that lie around this one."""
    return math.sqrt(2 * max(share * (1 - share), 0.0) / samples) if samples > 0 else math.inf


def _outside_collectives(rank: Breakdown) -> float:
    return 1 - rank.share("inside", "looks")


def _with_work_of_their_own(job: JobSteps) -> Gaps:
    """The ranks that are late by less or less surely, but plainly so in one place of the code."""
    found, gaps = {}, _above_peers(job, Breakdown.own, "samples", leniency=0.5)
    peers = places([each for each in job.now if each not in gaps]) if gaps else {}
    for each in sorted(gaps, key=gaps.__getitem__, reverse=True)[:_MOST_LOOKED_AT]:
        if spot := hotspot(places([each]), peers, max(gaps[each], _least(job)) * job.step):
            own, usual = spot.seconds / job.step, spot.otherwise / job.step
            error = _error((own + usual) / 2, each.total("samples"))
            if own - usual >= max(_least(job), (_SIGMAS + 1) * error):
                found[each] = own - usual
    return found


def _least(job: JobSteps) -> float:
    return job.extra / job.step / 2 if job.before else _LATE


def _above_peers(
    job: JobSteps, share: Callable[[Breakdown], float], count: str, leniency: float = 1.0
) -> Gaps:
    """The ranks whose share exceeds that of most ranks, by enough and beyond chance."""
    if len(job.now) < 2:
        return {}
    least = leniency * _least(job)
    shares = {each: share(each) for each in job.now}
    usual, sigmas = median_low(shares.values()), leniency * _sigmas(job)
    # Where ranks take turns to be late, one has had more turns than the others.
    uneven = median_low([each.unevenness() for each in job.now])
    turns = 2 * uneven / math.sqrt(job.now[0].total("stretches") or 1)
    return {
        each: own - usual
        for each, own in shares.items()
        if own - usual >= least
        if own - usual >= sigmas * math.hypot(_error((own + usual) / 2, each.total(count)), turns)
    }


def _with_idle_gpu(job: JobSteps, gaps: Gaps) -> set[Breakdown]:
    """Those whose GPU goes without work. A CPU that runs ahead may do more at no cost."""
    found = {each for each in gaps if each.own() >= _NEVER_WAITS}
    for name, count in (("inside", "looks"), ("busy", "readings")):
        usual = median_low([each.share(name, count) for each in job.now if each not in gaps])
        for each, gap in gaps.items():
            if (readings := each.total(count)) >= _LEAST_READINGS:
                least = max(gap / 2, 1.5 / math.sqrt(readings))
                found |= {each} if usual - each.share(name, count) >= least else set()
    return found


def _with_more_gpu_work(job: JobSteps) -> list[Breakdown]:
    """The ranks whose GPUs now touch memory for longer in a step, while the others' do not.

    A kernel that waits for other ranks touches none.
    """
    gains = {}
    for each in job.now:
        before = job.before.get(each.trend.rank)
        if not before or min(each.total("readings"), before.total("readings")) < _LEAST_READINGS:
            return []
        (now, error), (was, earlier_error) = _gpu_work(each), _gpu_work(before)
        least = max(was * job.extra / job.was / 2, _SIGMAS * math.hypot(error, earlier_error))
        gains[each] = now - was, least
    usual = median_low([gain for gain, _ in gains.values()])
    return [each for each, (gain, least) in gains.items() if gain - usual > max(least, usual)]


def _gpu_work(rank: Breakdown) -> tuple[float, float]:
    """The seconds of a step in which its GPU touches memory, and their standard error."""
    mean, squares = (rank.share(name, "readings") for name in ("traffic", "traffic_squares"))
    error = math.sqrt(max(squares - mean**2, 0.0) / rank.total("readings"))
    return mean * rank.step, error * rank.step
