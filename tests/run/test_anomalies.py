"""What `run` says of real ranks that are slow, leak or print NaN, while they run and after."""

import contextlib
import json
import sys

import pytest

from tests.cluster.commands import wait_for
from tests.nccl.harness import HERE, launch
from tests.run.harness import JOBS, forked, python, saved_diagnosis

pytestmark = pytest.mark.slow
ANOMALOUS = JOBS / "anomalous.py"


def current(job):
    with contextlib.suppress(FileNotFoundError):
        return json.loads((job.folder / "diagnosis.json").read_text())["anomalies"]
    return []


def once_printed(job, cause):
    """The anomaly as it stands when the job's output first shows it."""
    job.await_text(f"[{cause}]")
    return next(each for each in current(job) if each["id"] == cause)


def stopped(job):
    (job.folder.parent / "stop").touch()
    assert job.status() == 0
    return saved_diagnosis(job.folder)


def function_of(anomaly):
    return anomaly["location"] and anomaly["location"]["function"]


def test_a_slow_rank_is_printed_once_and_withdrawn_when_it_recovers(run, tmp_path):
    job = run(forked(2, ANOMALOUS, "slow-rank"))
    found = once_printed(job, "slow-rank")
    assert (found["ranks"], function_of(found)) == ([1], "augment")
    assert 5025 <= found["since_step"] <= 5055
    (tmp_path / "cured").touch()
    wait_for(lambda: not any(each["id"] == "slow-rank" for each in current(job)), "recovery")
    assert stopped(job)["outcome"] == "no-failure"
    assert job.err.count("[slow-rank]") == job.err.count("slow-rank has passed") == 1


def test_starved_ranks_are_not_blamed(run):
    job = run(forked(2, ANOMALOUS, "loader"))
    found = once_printed(job, "job-slowed-down")
    assert (found["ranks"], found["title"]) == ([], "The ranks wait for their DataLoaders")
    job.await_text("step 5070 ")
    (found,) = stopped(job)["anomalies"]
    assert (found["id"], function_of(found)) == ("job-slowed-down", "__iter__")


def test_a_loss_that_stays_nan_is_printed_while_the_job_runs(run):
    job = run(forked(2, ANOMALOUS, "nan"))
    assert once_printed(job, "loss-not-finite")["since_step"] == 5040
    assert stopped(job)["outcome"] == "no-failure"
    assert job.err.count("[loss-not-finite]") == 1


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("kind", "who"), [("leak", "rank 1"), ("worker-leak", "workers of rank 1")]
)
def test_a_leak_is_foretold_and_then_named_as_the_cause(in_small_cgroup, run, kind, who):
    job = run([*in_small_cgroup(900 << 20), *forked(2, ANOMALOUS, kind)])
    assert job.status() == 1
    assert "reaches the limit of 944 MB in about" in " ".join(job.err.split())
    cause = saved_diagnosis(job.folder)["cause"]
    assert (cause["id"], cause["ranks"]) == ("host-oom-kill", [1])
    assert "grew steadily" in cause["title"]
    assert f"{who} grew from" in cause["evidence"][1]["text"]


COMPILED = """
import torch
graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph
weights = torch.nn.Parameter(torch.ones(3))
optimizer = torch.optim.Adam([weights], lr=0.1)
step = torch.compile(lambda: optimizer.step(), backend=backend)
for number in range(6):
    weights.grad = torch.ones(3)
    step() if number % 3 else optimizer.step()
print(len(graphs), weights.tolist())
"""


def test_counting_steps_changes_nothing_in_a_compiled_optimizer(start, run):
    bare = start([sys.executable, "-c", COMPILED], env={"RANK": "0"})
    assert bare.status() == 0
    watched = run(python(COMPILED), env={"RANK": "0"})
    assert watched.status() == 0
    assert watched.out == bare.out
    assert "Warning" not in watched.err or "Warning" in bare.err


def on_fake_gpus(run, kind, **variables):
    command = launch(2, "--fork", "--preload", "torch._dynamo", HERE / "jobs/slow.py", kind)
    return run(command, env=variables)


@pytest.mark.parametrize(
    ("kind", "variables", "title", "function"),
    [
        ("cpu", {}, "wait for rank 1 in every step", "prepare_batch"),
        ("gpu", {"TORCH_NCCL_ENABLE_TIMING": "1"}, "wait for the GPU of rank 1", None),
        ("throttled", {}, "whose GPU is throttled", None),
    ],
)
def test_a_slow_rank_is_found_where_cpus_run_ahead(run, kind, variables, title, function):
    job = on_fake_gpus(run, kind, **variables)

    def final():
        return [each for each in current(job) if title in each["title"]]

    (found,) = wait_for(final, title)
    assert (found["id"], found["ranks"], function_of(found)) == ("slow-rank", [1], function)
    stopped(job)
    assert "FAKE" not in job.err


def test_work_that_a_busy_gpu_hides_makes_no_slow_rank(run):
    job = on_fake_gpus(run, "hidden")
    job.await_text("step 100\n")
    assert "slow-rank" not in [each["id"] for each in stopped(job)["anomalies"]]
