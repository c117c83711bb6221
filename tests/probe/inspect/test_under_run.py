"""`firstfault run --inspect` as a user starts it."""

from pathlib import Path

import pytest

from tests.nccl.harness import launch
from tests.needs import need_module
from tests.run.harness import saved_diagnosis, torchrun

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


def finished(job):
    assert job.status() == 0, job.err
    document = saved_diagnosis(job.folder)
    assert not [each for each in document["skipped"] if "turned off" in each["why"]]
    (anomaly,) = document["anomalies"]
    assert f"[{anomaly['id']}]" in job.err
    return document, anomaly


@pytest.mark.parametrize(
    ("framework", "module"),
    [("trainer", "transformers"), ("lightning", "lightning"), ("deepspeed", "deepspeed")],
)
def test_the_bad_batch_is_found_under_a_framework(run, framework, module):
    need_module(module)
    variables = {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1"}
    job = run(torchrun(2, HERE / "frameworks.py", framework), "--inspect", env=variables)
    _, anomaly = finished(job)
    assert (anomaly["id"], anomaly["ranks"], anomaly["since_step"]) == ("loss-not-finite", [1], 6)
    assert "input batch" in anomaly["title"]


def test_on_a_gpu_no_step_waits_and_a_capture_is_left_alone(run):
    command = launch(2, HERE / "on_gpu.py")
    job = run(command, "--inspect", env={"FAKE_GPU_SPIN": "0"})
    document, anomaly = finished(job)
    assert job.out.count("ran ahead") == 2
    assert "FAKE HARM" not in job.err
    assert "FAKE PROBE CALL" not in job.err
    assert (anomaly["id"], anomaly["ranks"], anomaly["since_step"]) == ("loss-not-finite", [1], 16)
    assert any("CUDA graphs" in each["what"] for each in document["skipped"])
