import math
import random

import pytest

from firstfault.probe.inspect.budget import EVERYTHING, NO_MODULES, TimeBudget
from firstfault.probe.inspect.origin import Check, OriginFinder, Site

NAN, INF = math.nan, math.inf
STAGES = {
    "x": "input",
    "mask": "input",
    "a": "forward",
    "b": "forward",
    "loss": "loss",
    "gradient": "backward",
    "weights": "update",
}
CHECKS = [
    Check(Site(stage, "in", name, None), order, name == "loss")
    for order, (name, stage) in enumerate(STAGES.items())
]
RUINED = dict.fromkeys(("a", "b", "loss", "gradient", "weights"), NAN)


def origin_after(*passes):
    """Each pass gives its non-finite values by name. With `update=False`, no update follows it."""
    finder, updates = OriginFinder(), 1
    for number, values in enumerate(passes):
        finder.take(CHECKS, [values.get(name, 1.0) for name in STAGES], number, updates)
        updates += values.get("update", True)
    return finder.origin and (finder.origin.number, finder.origin.check.site.module)


@pytest.mark.parametrize(
    ("passes", "origin"),
    [
        ([{}, {**RUINED, "x": NAN}, RUINED], (1, "x")),
        ([{**RUINED, "mask": -INF, "a": 1.0}], (0, "b")),
        ([{**RUINED, "x": -INF, "mask": 1.0}], (0, "x")),
        ([{"x": NAN}, {**RUINED, "x": NAN, "a": 1.0}], (1, "b")),
        ([{"gradient": INF, "weights": NAN}, RUINED], (0, "gradient")),
        ([{"gradient": INF, "update": False}, RUINED], (1, "a")),
        ([{"gradient": INF}, {}], None),
        ([{"loss": NAN, "update": False}, {"weights": NAN}, RUINED], (0, "loss")),
        ([{"loss": NAN}, {}, {}, RUINED], (3, "a")),
        ([{"weights": -INF}] * 3, None),
    ],
    ids=[
        "the first of many",
        "a mask",
        "-inf that spreads",
        "missing values",
        "a gradient that is applied",
        "an overflow that is skipped",
        "an overflow that a fused step skips",
        "accumulation",
        "an episode that has passed",
        "a weight that is meant so",
    ],
)
def test_the_origin_is_the_first_value_that_did_harm(passes, origin):
    assert origin_after(*passes) == origin


@pytest.mark.parametrize(
    ("last", "is_found"), [(NAN, True), (INF, True), (-INF, False), (1, False)]
)
def test_a_pass_that_is_cut_short_counts_only_if_it_ends_badly(last, is_found):
    finder = OriginFinder()
    finder.take(CHECKS[:4], [NAN, 1.0, 1.0, last], 0, 0)
    assert bool(finder.origin) == is_found


@pytest.mark.parametrize("seed", range(10))
def test_the_budget_holds_whatever_the_checks_cost(seed):
    chance, now, spent = random.Random(seed), 0.0, 0.0
    step, costs = 10 ** chance.uniform(-2, 0), sorted(10 ** chance.uniform(-5, -1) for _ in "abcd")
    budget = TimeBudget(lambda: now, advance=0.0)
    for _ in range(5000):
        budget.spent = 0.0 if budget.depth == NO_MODULES else costs[min(budget.depth, 3)]
        now, spent = now + step + budget.spent, spent + budget.spent
        budget.settle(0, deepest=2)
    assert spent / now < 0.02
    assert budget.depth == EVERYTHING or costs[3] > 0.01 * step
