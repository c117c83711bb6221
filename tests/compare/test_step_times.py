import random

import pytest

from firstfault.compare.step_times import StepTimes, printed_slowdown
from firstfault.read.log.prefixes import messages


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([" 5%|#   | 5/100 [00:10<03:10,  2.50s/it]"], [2.5]),
        (["Epoch 0:  5%|#   | 5/100 [00:10<03:10,  4.00it/s, loss=2]"], [0.25]),
        (["iteration 5/ 100 | elapsed time per iteration (ms): 1500.0 |"], [1.5]),
        (["step 5 loss 2.1 step_time=120ms"], [0.12]),
        (["Loading checkpoint shards:  50%|## | 1/2 [00:10<00:10, 10.0s/it]"], []),
        (["2026-03-04 11:00:00,250 step 10 loss 2", "2026-03-04 11:00:05,750 step 20 loss 2"], [0.55]),
        ([f"2026-03-04 11:00:{n:02} step {n * 2} loss 2" for n in range(13)], [0.5]),
    ],
)  # fmt: skip
def test_the_time_of_a_step(lines, expected):
    times = StepTimes()
    for line in lines:
        times.add(messages(line)[0], "step", is_step=True)
    assert [each for series in times.series.values() for each in series] == pytest.approx(expected)


def test_noise_and_warm_up_are_no_slowdown_and_half_as_long_again_is():
    rng = random.Random(0)

    def series(count, seconds):
        return {"s": [seconds * rng.uniform(0.9, 1.1) * (3 if n < 6 else 1) for n in range(count)]}

    for _ in range(200):
        good = series(200, 1)
        assert printed_slowdown(series(rng.randint(1, 200), 1), [good]) is None
        assert printed_slowdown(series(rng.randint(40, 200), 1.5), [good]) == pytest.approx(
            (1, 1.5), 0.08
        )
