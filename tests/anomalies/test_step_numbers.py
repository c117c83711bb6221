"""From a moment to the job's own number for the step."""

from types import SimpleNamespace

import pytest

from firstfault.anomalies.step_numbers import step_at
from firstfault.run.watcher.tracking import OutputTracker

COUNTED = SimpleNamespace(counts_steps=True)


@pytest.mark.parametrize(
    ("rhythm", "printed", "factor", "step"),
    [
        (COUNTED, [], 1, 300),
        (None, [], 1, None),
        (COUNTED, [(20, 200), (40, 400)], 1, 300),
        (COUNTED, [(20, 7200), (40, 7400)], 1, 7300),  # resumed
        (COUNTED, [(20, 800), (40, 1600)], 1, 1200),  # micro-batches
        (COUNTED, [(20, 90), (25, 40), (40, 90)], 1, 300),  # a count within each epoch
        (None, [(25, 250), (45, 350)], 3, 300),
    ],
)
def test_the_step_at_a_moment(rhythm, printed, factor, step):
    assert step_at(30.0, 300, rhythm, printed, factor) == step


def test_the_few_printed_steps_that_are_kept_still_show_where_the_pace_changed():
    tracker, time = OutputTracker(), 0.0
    for step in range(0, 20_000, 10):
        tracker._note_step(time, step)
        time += 10 if step < 3000 else 13
    assert len(tracker.printed) == 64
    assert step_at(3000.0, 0, None, tracker.printed) == 3000
