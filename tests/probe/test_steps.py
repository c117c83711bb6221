"""Counting steps, and telling from a stack what a rank spends its time on."""

from types import SimpleNamespace

import pytest

from firstfault.probe.profiler import place_of
from firstfault.probe.steps import StepCounter
from firstfault.probe.threads import Sample

LIBRARIES = "/opt/venv/lib/python3.11/site-packages"


def optimizer():
    return SimpleNamespace(param_groups=[{}, {}])


def test_a_second_optimizer_adds_no_steps():
    counter, critic, generator = StepCounter(), optimizer(), optimizer()
    for _ in range(30):
        for each in (generator, *[critic] * 5):
            counter.note(each)
    assert (counter.count, counter.phase) == (30, 1)


def test_a_step_for_each_parameter_group_counts_once():
    counter, own = StepCounter(), optimizer()
    for group in own.param_groups * 30:
        own.param_groups = [group]
        counter.note(own)
    assert counter.count == 30


def test_a_loaded_state_goes_on_counting_and_a_new_optimizer_begins_a_phase():
    counter, first, second = StepCounter(), optimizer(), optimizer()
    earlier_groups = first.param_groups
    counter.note(first)
    first.param_groups = [dict(each) for each in earlier_groups]
    for _ in range(20):
        counter.note(first)
    assert (counter.count, counter.phase) == (21, 1)
    for _ in range(20):
        counter.note(second)
    assert (counter.count, counter.phase) == (41, 2)


@pytest.mark.parametrize(
    ("calls", "state", "activity"),
    [
        ("train.py:forward", "own", None),
        ("train.py:step torch/autograd/graph.py:_engine_run_backward", "waits", None),
        ("train.py:log torch/distributed/distributed_c10d.py:all_reduce", "waits", None),
        ("train.py:save_checkpoint torch/serialization.py:save", "own", "save"),
        ("train.py:step torch/utils/checkpoint.py:checkpoint train.py:block", "own", None),
        ("train.py:forward torch/autograd/function.py:save_for_backward", "own", None),
        ("train.py:train_and_evaluate train.py:step", "own", None),
        ("train.py:retrieval", "own", None),
        ("transformers/trainer.py:_maybe_log_save_evaluate transformers/trainer.py:evaluate", "own", "eval"),
        ("train.py:validate torch/utils/data/dataloader.py:_try_get_data", "own", "eval"),
        ("train.py:step torch/utils/data/dataloader.py:_try_get_data", "own", "loader"),
        ("torch/utils/data/dataloader.py:_next_data train.py:validate_sample", "own", "data"),
        ("train.py:step torch/_dynamo/convert_frame.py:_compile", "own", "compile"),
    ],
)  # fmt: skip
def test_what_a_stack_is_for(calls, state, activity):
    pairs = (each.split(":") for each in calls.split())
    stack = [(f"{LIBRARIES if '/' in file else '/job'}/{file}", 1, name) for file, name in pairs]
    assert place_of(Sample(stack, 0, True, None, False))[:2] == (state, activity)
