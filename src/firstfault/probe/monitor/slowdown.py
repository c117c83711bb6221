"""Find the point from which a rank's steps have been slower, in its windows of steps.

There are two measures. The "usual" steps leave out the long ones, so no evaluation or checkpoint
moves them. "all" steps show pauses that have become longer or more frequent.
"""

from __future__ import annotations

import math
from itertools import accumulate
from statistics import median
from typing import TYPE_CHECKING, NamedTuple, Sequence

if TYPE_CHECKING:
    from .rhythm import Window

_SLOWER, _STILL_SLOWER = 1.10, 1.05
_LEAST_STRETCHES, _LEAST_BEFORE, _LEAST_AFTER = 8, 2.0, 4.0  # timed stretches; seconds
_LEAST_PAUSES = 3
_SIGMAS = 4.5
# A job that has run for hours may be a little slower for a minute.
_SHARE_OF_RUN, _LOSS_THAT_MATTERS = 0.1, 30.0
_KINDS_OF_TIME = ("waits", "native", "loader", "compile", "gc")
_SAME_SHARE, _LEAST_SAMPLES = 0.03, 60
_LONGEST_PROOF = 120.0  # seconds of usual steps that show a slowdown to have passed


class Slowdown(NamedTuple):
    """The time and the count of steps at which it began, and the measure that shows it."""

    start: float
    steps_before: int
    measure: str


def _sum(windows: Sequence[Window], name: str, measure: str) -> float:
    usual = sum(each.usual.numbers[name] for each in windows)
    return usual if measure == "usual" else usual + sum(each.long.numbers[name] for each in windows)


def _step(windows: Sequence[Window], measure: str, more: float = 0.0) -> float:
    """The seconds of a step, had all together taken `more`. It is 0 if there is no step."""
    steps = _sum(windows, "steps", measure)
    return (_sum(windows, "seconds", measure) + more) / steps if steps else 0.0


def _longest(windows: Sequence[Window]) -> float:
    return max(each.long.longest for each in windows)


def last(
    windows: Sequence[Window], seconds: float, stretches: int = _LEAST_STRETCHES, long: int = 0
) -> Sequence[Window]:
    """The fewest of the last windows that hold so many seconds, usual stretches and long ones."""
    held = [0.0, 0.0, 0.0]
    for at in reversed(range(len(windows))):
        window = windows[at]
        own = window.seconds, window.usual.numbers["stretches"], window.long.numbers["stretches"]
        held = [total + more for total, more in zip(held, own)]
        if held[0] >= seconds and held[1] >= stretches and held[2] >= long:
            return windows[at:]
        if held[0] >= 6 * seconds and held[1] >= stretches:  # there may be no long ones
            return windows[at:]
    return windows


def latest_step(windows: Sequence[Window]) -> float:
    """The seconds that a step takes now.

    Where the CPU runs ahead of the GPU, most time passes in the few steps that wait for it.
    """
    recent = last(windows, _LEAST_BEFORE)
    is_bursty = _sum(recent, "stretches", "all") - _sum(recent, "stretches", "usual") > 1
    return (not is_bursty and _step(recent, "usual")) or _step(recent, "all")


def best_step(windows: Sequence[Window]) -> float:
    """The seconds of a step in the quickest run of windows."""
    return latest_step(windows[: _best_run(windows).stop])


def _best_run(windows: Sequence[Window]) -> slice:
    """The run with the quickest usual steps, of those that are long enough to tell."""
    names = ("seconds", "steps", "stretches", "squares")
    sums = [[0.0, *accumulate(each.usual.numbers[name] for each in windows)] for name in names]
    best, start = (float("inf"), 0, len(windows)), 0

    def is_enough(start: int, stop: int) -> bool:
        seconds, _, stretches, _ = (each[stop] - each[start] for each in sums)
        return seconds >= _LEAST_BEFORE and stretches >= _LEAST_STRETCHES

    for stop in range(1, len(windows) + 1):
        while is_enough(start + 1, stop):
            start += 1
        if is_enough(start, stop):
            own = [each[stop] - each[start] for each in sums]
            # A few lucky steps among uneven ones do not make a pace.
            best = min(best, (own[0] / own[1] + 2 * _error(*own), start, stop))
    return slice(*best[1:])


def _error(seconds: float, steps: float, stretches: float, squares: float) -> float:
    """The standard error of the mean of some steps."""
    if stretches < 2:
        return float("inf")
    return math.sqrt(max(squares / steps - (seconds / steps) ** 2, 0.0) / (stretches - 1))


def _usual_error(windows: Sequence[Window]) -> float:
    """That of the windows' usual step: from its own spread, or from that of whole windows.

    The latter is taken from neighbours' differences, which a trend spares.
    """
    steps = [step for step in (_step([each], "usual") for each in windows) if step]
    squares = sum((one - other) ** 2 for one, other in zip(steps, steps[1:]))
    of_windows = squares / (2 * len(steps) * (len(steps) - 1)) if steps[1:] else 0.0
    sums = (_sum(windows, name, "usual") for name in ("seconds", "steps", "stretches", "squares"))
    return max(_error(*sums), math.sqrt(of_windows))


def after_warm_up(windows: Sequence[Window]) -> Sequence[Window]:
    """The windows without the first ones, if those were slower than the job's best."""
    run = _best_run(windows)
    # The best of many runs is quicker than the job's pace, by chance alone.
    level = _STILL_SLOWER * _step(windows[run], "usual") + 3 * _usual_error(windows[run])
    own = (each.usual.numbers for each in windows[: run.start])
    excess = [0.0, *accumulate(each["seconds"] - each["steps"] * level for each in own)]
    # The first steps build caches and load kernels, and are too few to have a usual length.
    return windows[max(excess.index(max(excess)), 1) :]


def with_like_ones(windows: Sequence[Window], steady: Sequence[Window]) -> Sequence[Window]:
    """The `steady` last windows, and those before them whose time is divided in the same way.

    A host that has become quicker cuts off good evidence as a warm-up, but changes no share.
    """
    names = ("samples", "sampled", *_KINDS_OF_TIME)
    now = [_sum(steady, name, "all") for name in names]
    earlier, start = [0.0] * len(names), len(windows) - len(steady)
    for at in reversed(range(1, start)):
        earlier = [total + _sum([windows[at]], name, "all") for total, name in zip(earlier, names)]
        if not _is_divided_alike(earlier, now):
            break
        start = at if earlier[0] >= _LEAST_SAMPLES else start
    return windows[start:]


def _is_divided_alike(one: Sequence[float], other: Sequence[float]) -> bool:
    """Each holds a count of samples, the seconds that they stand for, and parts of those."""
    if not (one[1] and other[1]):
        return not one[1]
    for own, theirs in zip(one[2:], other[2:]):
        share = min((own + theirs) / (one[1] + other[1]), 1.0)
        error = math.sqrt(share * (1 - share) * (1 / one[0] + 1 / other[0]))
        if abs(own / one[1] - theirs / other[1]) > _SAME_SHARE + 2 * error:
            return False
    return True


def find(windows: Sequence[Window]) -> Slowdown | None:
    """The slowdown that lasts to the last of these windows, if there is one."""
    for measure, is_slower in (("usual", _are_steps_slower), ("all", _are_pauses_longer)):
        at = _split(windows, measure)
        if at is None:
            continue
        # After a large change, the first slow steps pass for long ones.
        middle = (_step(windows[:at], "all") + _step(windows[at:], "all")) / 2
        while at > 1 and _is_slow_by_long_steps(windows[at - 1], middle):
            at -= 1
        before, after = windows[:at], windows[at:]
        if _is_lasting(before, after, measure) and is_slower(before, after):
            return Slowdown(after[0].start, after[0].count, measure)
    return None


def is_return(windows: Sequence[Window], found: Slowdown) -> bool:
    """Whether the job has only gone back to the pace that it had in most of these windows."""
    earlier = [each for each in windows if each.start < found.start]
    usual = median(_step([each], "usual") for each in earlier)
    return _step(windows[len(earlier) :], found.measure) < _SLOWER * usual


def _is_slow_by_long_steps(window: Window, step: float) -> bool:
    return window.long.longest > 0 and _step([window], "all") > step


def _split(windows: Sequence[Window], measure: str) -> int | None:
    """The window before which one step time, and from which a longer one, fit best."""
    seconds, steps = (
        [0.0, *accumulate(_sum([each], name, measure) for each in windows)]
        for name in ("seconds", "steps")
    )
    scores = {}
    for at in range(1, len(windows)):
        earlier, later = steps[at], steps[-1] - steps[at]
        if earlier and later:
            rise = (seconds[-1] - seconds[at]) / later - seconds[at] / earlier
            scores[at] = rise * (earlier * later) ** 0.5
    return max(scores, key=scores.__getitem__, default=None)


def _is_lasting(before: Sequence[Window], after: Sequence[Window], measure: str) -> bool:
    """Whether both sides are long enough to be compared, and the later is still slow."""
    if min(_sum(each, "stretches", measure) for each in (before, after)) < _LEAST_STRETCHES:
        return False
    earlier, later = (_sum(each, "seconds", measure) for each in (before, after))
    lost = later - _step(before, measure) * _sum(after, "steps", measure)
    matters = later >= _SHARE_OF_RUN * earlier or lost >= _LOSS_THAT_MATTERS
    is_long = earlier >= _LEAST_BEFORE and later >= _LEAST_AFTER
    return matters and is_long and not _is_back(before, after, measure)


def _are_steps_slower(before: Sequence[Window], after: Sequence[Window]) -> bool:
    """Whether the usual steps are slower, beyond the job's own noise and all the way through."""
    was, now = _step(before, "usual"), _step(after, "usual")
    if now < _SLOWER * was or now - was < _SIGMAS * math.hypot(*map(_usual_error, (before, after))):
        return False
    timed = [each for each in after if each.usual.numbers["steps"]]
    slow = [each for each in timed if _step([each], "usual") > (1 + _STILL_SLOWER) / 2 * was]
    # A CPU that runs ahead of its GPU may get slower without slowing the job.
    total = _step(after, "all", _longest(after)) - _step(before, "all", -_longest(before))
    return len(slow) >= 0.6 * len(timed) and total >= (now - was) / 2


def _are_pauses_longer(before: Sequence[Window], after: Sequence[Window]) -> bool:
    """Whether long steps cost more, even if one of them has only fallen on the wrong side."""
    pauses = _sum(after, "stretches", "all") - _sum(after, "stretches", "usual")
    if pauses < _LEAST_PAUSES:
        return False
    # The earlier side must be long enough to have shown pauses as rare as these.
    if _sum(before, "steps", "all") < 2 * _sum(after, "steps", "all") / pauses:
        return False
    slack = min(_longest(before), _longest(after))  # one more pause of a kind that both sides have
    return _step(after, "all", -_longest(after)) >= _SLOWER * _step(before, "all", slack)


def has_passed(before: Window, after: Sequence[Window], measure: str) -> bool:
    """Whether the last steps are about as quick as those before the slowdown."""
    return _is_back([before], after, measure)


def _is_back(before: Sequence[Window], after: Sequence[Window], measure: str) -> bool:
    quarter = max(_sum(after, "seconds", "all") / 4, _LEAST_BEFORE)
    if measure == "usual":
        now = _step(last(after, min(quarter, _LONGEST_PROOF)), measure)
    else:
        now = _step(last(after, quarter), measure, _longest(after))
    return 0 < now < _STILL_SLOWER * _step(before, measure)
