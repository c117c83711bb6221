"""The hooks on real torch with Gloo, and what `explain` makes of their findings."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import firstfault
from tests.needs import need_module
from tests.read.run_folder import folders
from tests.run.harness import clean_environment

pytestmark = pytest.mark.slow
SCENES = Path(__file__).with_name("scenes.py")
NAN, APART = "loss-not-finite", "replicas-diverged"
# The anomaly, its ranks, its step, the function at its location, and words of its title.
FAULTS = {
    "input": (NAN, (1,), 12, "run_forward", "input batch"),
    "no-optimizer": (NAN, (1,), 12, "run_forward", "input batch"),
    "forward": (NAN, (1,), 12, "forward", "in module block.1 (Gate)"),
    "accumulated": (NAN, (1,), 12, "forward", "in module block.1 (Gate)"),
    "checkpointed": (NAN, (1,), 12, "forward", "in module block.1 (Gate)"),
    "fsdp2": (NAN, (1,), 12, "forward", "in module block.1 (Gate)"),
    "raises": (NAN, (1,), 12, "forward", "in module block.1 (Gate)"),
    "compiled": (NAN, (1,), 12, "run_backward", "The loss was first non-finite"),
    "loss": (NAN, (1,), 12, "inverse_scale", "in computing the loss"),
    "backward": (NAN, (1,), 12, "spread", "a gradient in module block.2 (Shift)"),
    "backward-no-budget": (NAN, (1,), 12, "run_backward", "a gradient in the model"),
    "update": (NAN, (1,), 12, "update", "optimizer's step"),
    "bypassed": (APART, (), 1, "run_forward", "bypasses DDP"),
    "learning-rate": (APART, (1,), 16, None, "since step 16"),
    "loaded-on-one": (APART, (0,), 0, None, "before the first step"),
}
# Words of what is listed as skipped.
HEALTHY = {
    "plain": None,
    "scaler": None,
    "scaled-input": None,
    "skipped-batch": None,
    "zero": None,
    "copied": None,
    "scripted": None,
    "compiled-in-place": None,
    "second-optimizer": None,
    "local-sgd": "local SGD",
    "healthy-fsdp2": "sharded",
    "broken-hook": "its own TypeError",
}
UNCHANGED = ["plain", "scaler", "healthy-fsdp2", "scripted", "compiled", "loss", "compiled-step"]


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """`played(name)` is each rank's result."""
    need_module("torch")
    folder = tmp_path_factory.mktemp("scenes")
    names = {*FAULTS, *HEALTHY, *UNCHANGED, *(f"{name}!" for name in UNCHANGED), "signalled"}
    command = [sys.executable, SCENES, "--into", folder, *sorted(names)]
    subprocess.run(command, check=True, env=clean_environment(GLOO_SOCKET_IFNAME="lo"), timeout=600)
    return lambda name: [json.loads((folder / f"{name}.{n}.json").read_text()) for n in range(3)]


def diagnosis_of(results, root):
    def rank(number, result):
        error = folders.raised(5.0, "bad", "ValueError") if "error" in result else None
        stored = folders.rank(number, "works", 0.0, error=error, ending=folders.ended(6.0, 0))
        return {**stored, "inspection": {**result["inspection"], "replicas": number}}

    table = {"replicas": [each["inspection"]["replicas"] for each in results]}
    ranks = [rank(*each) for each in enumerate(results)]
    return firstfault.explain(folders.write_folder(root, [ranks], status=0, extra={0: table}))


@pytest.mark.parametrize("name", FAULTS)
def test_the_origin_is_named(played, tmp_path, name):
    (anomaly,) = diagnosis_of(played(name), tmp_path).anomalies
    *expected, words = FAULTS[name]
    function = anomaly.location and anomaly.location.function
    assert [anomaly.id, anomaly.ranks, anomaly.since_step, function] == expected
    assert words in anomaly.title


def test_the_first_parameter_that_differs_is_named(played, tmp_path):
    (anomaly,) = diagnosis_of(played("loaded-on-one"), tmp_path).anomalies
    assert "differs is last.weight" in anomaly.why


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_raises_no_alarm(played, tmp_path, name):
    assert [each.get("error") for each in played(name)] == [None] * 3
    diagnosis = diagnosis_of(played(name), tmp_path)
    assert not diagnosis.anomalies
    reasons = [each.why for each in diagnosis.skipped]
    assert [HEALTHY[name] in why for why in reasons] == ([True] if HEALTHY[name] else []), reasons


def test_the_scaler_has_overflowed(played):
    assert played("scaler")[0]["scale"] < 2**22


@pytest.mark.parametrize("name", UNCHANGED)
def test_weights_random_state_graphs_and_warnings_are_as_without_inspection(played, name):
    for inspected, alone in zip(played(name), played(f"{name}!"), strict=True):
        assert (inspected["digest"], inspected["warnings"]) == (alone["digest"], alone["warnings"])
        assert "error" not in inspected["inspection"]["limits"]


def test_an_exception_from_the_jobs_signal_handler_reaches_the_job(played):
    assert played("signalled")[0]["error"].startswith("TimeoutError")
