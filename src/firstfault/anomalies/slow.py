"""Say why a job is slow: which ranks the others wait for, or what all of them lose time on.

Each monitor has found when its own ranks got slower. docs/anomalies.md gives the rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean, median, median_low
from typing import NamedTuple

from firstfault.anomalies.breakdown import Breakdown, Hotspot, JobSteps, hotspot, places
from firstfault.anomalies.late_ranks import Gaps, could_tell, late_on_cpu, late_on_gpu
from firstfault.anomalies.step_numbers import step_at
from firstfault.model.anomalies import ObservedAnomaly
from firstfault.model.frames import is_user_code
from firstfault.model.report import Evidence, Frame
from firstfault.model.trends import Rhythm, Trends
from firstfault.model.words import name_ranks, short_time

_LEAST_STRETCHES, _LEAST_SECONDS, _LEAST_SAMPLES = 8, 4.0, 40
_LOSS_WORTH_TELLING = 2.0  # seconds
_WARM_UP_STEPS, _WARM_UP_SECONDS, _LONGEST_WARM_UP = 50, 15.0, 300.0
# The share of a rank's time from which an activity is an anomaly even if it was always so.
_ALWAYS = {"compile": 0.2, "gc": 0.08, "loader": 0.3}
_UNEVEN_ALWAYS, _UNEVEN_AFTER_CHANGE, _LEAST_PAIRS = 0.13, 0.06, 30
_MANY_COMPILATIONS = 10
_SLIGHT, _SLIGHT_TO_THE_END = 1.5, 0.5  # extra time, in steps of the earlier length
_PASSING_LOAD = 60.0  # seconds


class _Reason(NamedTuple):
    """Why the job loses a `share` of its time, and the ranks that show it."""

    variant: str | None
    share: float
    ranks: Sequence[Breakdown]
    spot: Hotspot | None
    compared_with: str | None = None
    are_late: bool = False  # the others wait for `ranks`


def slowness(trends: Trends) -> ObservedAnomaly | None:
    """The job's `slow-rank` or `job-slowed-down`, if it has one."""
    timed = [(each, each.rhythm) for each in trends.ranks if each.rhythm and _can_tell(each.rhythm)]
    # Ranks with no optimizer, such as those that generate samples, have another kind of work.
    timed = [(each, own) for each, own in timed if own.counts_steps] or timed
    if not timed:
        return None
    job = JobSteps(timed, is_changed=2 * sum(bool(own.change) for _, own in timed) >= len(timed))
    if job.before and (min(job.extra, job.was) <= 0 or _is_only_evaluation(job)):
        job = JobSteps(timed, is_changed=False)
    reason = _after_change(job) if job.before else _from_the_start(job)
    if reason and job.before and _may_be_other_load(job, reason, trends.has_ended):
        job = JobSteps(timed, is_changed=False, is_one=True)
        reason = _from_the_start(job)
    if reason is None:
        return None
    return _anomaly(job, reason, trends) if trends.has_ended or _is_ripe(job, reason) else None


def _may_be_other_load(job: JobSteps, reason: _Reason, has_ended: bool) -> bool:
    """Whether it is short, small and in no one place, as is a passing load on a shared host."""
    spot, most = reason.spot, _SLIGHT_TO_THE_END if has_ended else _SLIGHT
    is_diffuse = reason.variant == "waiting" or not (spot and spot.is_distinct(job.was, job.step))
    is_slight = job.extra < most * job.was and job.now[0].total("seconds") < _PASSING_LOAD
    return is_slight and is_diffuse and reason.variant in (None, "waiting") and not reason.are_late


def _is_ripe(job: JobSteps, reason: _Reason) -> bool:
    """Whether to speak of it while the job runs, when a little more evidence costs nothing."""
    steps, seconds = job.now[0].total("steps"), job.now[0].total("seconds")
    if reason.share * seconds < _LOSS_WORTH_TELLING:
        return False
    if not job.before:  # a warm-up is only known for one once it is over
        is_past = steps >= _WARM_UP_STEPS and seconds >= _WARM_UP_SECONDS
        return is_past or seconds >= _LONGEST_WARM_UP
    # Whoever is told that no rank is to blame will not look for one.
    return reason.are_late or len(job.now) == 1 or could_tell(job)


def _can_tell(rhythm: Rhythm) -> bool:
    usual, long = rhythm.recent.usual, rhythm.recent.long
    is_long = usual.seconds > 0 and usual.seconds + long.seconds >= _LEAST_SECONDS
    has_steps = usual.steps > 0 and usual.stretches + long.stretches >= _LEAST_STRETCHES
    return is_long and has_steps and usual.samples + long.samples >= _LEAST_SAMPLES


def _is_only_evaluation(job: JobSteps) -> bool:
    """Whether evaluations take the extra time. One in every step is the training's own work."""
    is_periodic = not job.rhythm.counts_steps or (job.change and job.change.measure == "all")
    return bool(is_periodic and job.grown("eval", 0.5))


def _after_change(job: JobSteps) -> _Reason:
    """What takes the time that the job has lost since its slowdown."""
    share = job.extra / job.step

    def of_activity(variant: str, activity: str, ranks: Sequence[Breakdown]) -> _Reason:
        spot = hotspot(places(ranks, activity), places(job.earlier(ranks), activity), 0.0)
        return _Reason(variant, share, ranks, spot, "before")

    if ranks := job.grown("save", 0.5):
        return of_activity("checkpoints", "save", ranks)
    if late := _late_ranks(job):
        return late
    # One rank's collection or compilation holds up all, so each shows only its turn of them.
    turn = 0.5 / min(len(job.now), 4)
    for activity, part in (("compile", turn), ("gc", turn), ("loader", 0.4)):
        if ranks := job.grown(activity, part):
            return of_activity(activity, activity, ranks)
    work = fmean(job.gain(each, Breakdown.not_waiting) for each in job.now)
    spot = hotspot(places(job.now), places(job.earlier(job.now)), max(work, job.extra / 4))
    uneven = median(map(Breakdown.unevenness, job.now))
    was_uneven = median(map(Breakdown.unevenness, job.before.values()))
    if uneven >= max(_UNEVEN_AFTER_CHANGE, 1.5 * was_uneven):
        return _Reason("uneven", share, job.now, spot, "before") if spot else _uneven(job, share)
    if work >= 0.4 * job.extra:
        is_own = fmean(job.gain(each, Breakdown.own) for each in job.now) >= work / 2
        variant = "data" if job.grown("data", 0.5) else None if is_own else "native"
        return _Reason(variant, share, job.now, spot, "before")
    variant = "gpu-or-network" if job.rhythm.cuda else "waiting"
    is_throttled = any(each.trend.throttled for each in job.now)
    return of_activity("throttled" if is_throttled else variant, "waits", job.now)


def _from_the_start(job: JobSteps) -> _Reason | None:
    """What has always held the job back, if anything does so by much."""
    if late := _late_ranks(job):
        return late
    compiles_often = job.now[0].total("compilations") >= _MANY_COMPILATIONS  # a few are the warm-up
    for activity, least in _ALWAYS.items():
        share = median_low([each.share(activity) for each in job.now])
        if share >= least and (activity != "compile" or compiles_often):
            return _Reason(activity, share, job.now, hotspot(places(job.now, activity), {}, 0.0))
    uneven = median_low([each.unevenness() for each in job.now])
    can_tell = job.rhythm.counts_steps and job.now[0].total("pairs") >= _LEAST_PAIRS
    return _uneven(job, uneven) if job.now[1:] and can_tell and uneven >= _UNEVEN_ALWAYS else None


def _uneven(job: JobSteps, share: float) -> _Reason:
    """Ranks that take turns to be late, located where they do most of their work."""
    work = fmean(each.not_waiting() * each.step for each in job.now)
    return _Reason("uneven", share, job.now, hotspot(places(job.now), {}, work))


def _late_ranks(job: JobSteps) -> _Reason | None:
    on_cpu = late_on_cpu(job)
    gaps: Gaps = on_cpu or late_on_gpu(job)
    if not gaps:
        return None
    ranks = sorted(gaps, key=gaps.__getitem__, reverse=True)
    worst, peers = ranks[0], [each for each in job.now if each not in gaps]
    share = job.extra / job.step if job.before else gaps[worst]
    spot = hotspot(places([worst]), places(peers), gaps[worst] * job.step)
    variant = None
    if not on_cpu:
        # A long native call on the CPU delays a GPU too, and then it shows on this rank alone.
        is_on_cpu = spot and worst.not_waiting() - peers[0].not_waiting() >= gaps[worst] / 2
        variant, spot = (None, spot) if is_on_cpu else ("gpu", None)
    if not on_cpu and all(each.trend.throttled for each in ranks):
        variant, spot = "throttled", None
    for activity in _ALWAYS if on_cpu else ():
        if worst.share(activity) - fmean(e.share(activity) for e in peers) >= gaps[worst] / 2:
            variant = activity
    # Collections are few and fall by chance, so where all ranks have them, one has had more.
    if variant == "gc" and fmean(each.share("gc") for each in peers) >= worst.share("gc") / 8:
        return None
    return _Reason(variant, share, ranks, spot, "on the other ranks", are_late=True)


def _anomaly(job: JobSteps, reason: _Reason, trends: Trends) -> ObservedAnomaly:
    change, shown = job.change, reason.ranks[0].trend
    factor = 1 / (1 - min(reason.share, 0.999))
    since = None
    if change:
        since = step_at(change.time, change.steps, job.rhythm, trends.printed, factor)
    amount = f"{factor - 1:.0%} slower" if factor < 2 else f"{factor:.1f} times slower"
    than = "than it could be" if change is None else "than it was"
    location, facts = reason.spot and reason.spot.location, _facts(job, reason)
    lines = (each.trend.rhythm and each.trend.rhythm.loader_line for each in reason.ranks)
    if reason.variant == "loader" and (line := next(filter(None, lines), None)):
        location = line
        facts.append(f"a loader worker was never idle, and stood mostly in {_name(line)}")
    values = {
        "amount": f"{amount} {than if since is None else f'since step {since}'}",
        "place": location and _name(location),
        "reason": next(filter(None, (each.trend.throttled for each in reason.ranks)), None),
    }
    late = [each.trend for each in reason.ranks if reason.are_late]
    rank = shown.rank if late else None
    return ObservedAnomaly(
        "slow-rank" if late else "job-slowed-down",
        reason.variant,
        values,
        tuple(each.rank for each in late),
        tuple(each.host for each in late),
        location,
        tuple(Evidence(shown.file, None, text, rank) for text in facts),
        since,
    )


def _facts(job: JobSteps, reason: _Reason) -> list[str]:
    """The measurements, as lines to quote."""
    unit = "step" if job.rhythm.counts_steps else "collective"
    pace = f"a {unit} takes {short_time(job.step)}"
    if job.before:
        pace += f", and took {short_time(job.was)} before"
    if reason.are_late:
        who = name_ranks(each.trend.rank for each in reason.ranks)
        pace += f"; the others wait about {short_time(reason.share * job.step)} of it for {who}"
    if not (spot := reason.spot):
        return [pace]
    calls = [*[*filter(is_user_code, spot.calls[:-1])][-2:], spot.calls[-1]]
    where = f"{short_time(spot.seconds)} of a {unit} go to {' > '.join(map(_name, calls))}"
    if reason.compared_with:
        where += f", against {short_time(spot.otherwise)} {reason.compared_with}"
    return [where, pace]


def _name(frame: Frame) -> str:
    return f"{frame.function} ({frame.file.rpartition('/')[2]}:{frame.line})"
