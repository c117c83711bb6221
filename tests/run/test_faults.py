"""Real Gloo jobs, each with one fault whose rank and function are known."""

import json
import os
import signal

import pytest

import firstfault
from tests.needs import need_module
from tests.run.harness import (
    FAULTY,
    QUICK_KILL,
    blame,
    forked,
    is_running,
    saved_diagnosis,
    torchrun,
)

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _torch():
    need_module("torch")


def ends_with_our_report(job):
    return "`firstfault causes" in job.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "launch", "cause", "function"),
    [
        ("exception", torchrun, "uncaught-exception", "compute_loss"),
        ("dataloader", forked, "path-is-a-directory", "__getitem__"),
        ("sigkill", torchrun, "killed-by-sigkill", None),
        ("segfault", forked, "segmentation-fault", "decode_image"),
        ("early-exit", torchrun, "rank-left-early", None),
    ],
)
def test_a_rank_that_dies_is_named(run, fault, launch, cause, function):
    job = run(launch(2, FAULTY, fault, 1))
    assert job.status() == 1
    document = saved_diagnosis(job.folder)
    assert blame(document) == (cause, [1], function)
    assert (document["outcome"], document["ended"]) == ("failed", True)
    assert ends_with_our_report(job)


@pytest.mark.parametrize(
    ("fault", "launch", "ranks", "cause", "function"),
    [
        ("uneven", forked, 3, "collective-mismatch", "train"),
        ("other-collective", forked, 3, "collective-mismatch", "inject"),
        ("before-init", torchrun, 2, "rank-never-reached-init", "stage_dataset"),
        ("gil", forked, 2, "rank-unresponsive", "refresh_cache"),
        ("sigstop", torchrun, 2, "rank-stopped", "pause"),
        ("swallowed", forked, 2, "rank-never-arrived", "shut_down"),
        ("subgroup", forked, 4, "rank-never-arrived", "save_checkpoint"),
    ],
)
def test_a_hang_is_named_and_ended(run, fault, launch, ranks, cause, function):
    job = run(launch(ranks, FAULTY, fault, 1), *QUICK_KILL)
    assert job.status() == 124
    document = saved_diagnosis(job.folder)
    assert blame(document) == (cause, [1], function)
    assert f"{ranks} of {ranks} ranks attached" in job.err
    assert job.err.index("stalled:") < job.err.index("ending the job")
    assert ends_with_our_report(job)
    assert len(job.rank_pids()) == ranks
    assert not any(map(is_running, job.rank_pids()))
    if fault == "swallowed":
        assert "ValueError: the batch has no labels" in " ".join(document["notes"])


def test_different_sizes_are_named(run):
    """Gloo hangs on them or aborts a rank, as the timing has it."""
    job = run(forked(3, FAULTY, "other-size", 1), *QUICK_KILL)
    assert job.status() != 0
    document = saved_diagnosis(job.folder)
    assert (document["cause"]["category"], document["cause"]["ranks"]) == ("desync", [1])


def test_a_timeout_before_the_threshold_still_names_the_line(run):
    job = run(torchrun(2, FAULTY, "stuck-saving", 0, 4))
    assert job.status() == 1
    assert blame(saved_diagnosis(job.folder)) == ("rank-never-arrived", [0], "save_checkpoint")


def test_a_stall_is_left_running_and_outlasts_ctrl_c(run, tmp_path):
    job = run(
        torchrun(2, FAULTY, "stuck-saving", 0),
        "--stall",
        "2",
        "--on-stall",
        "cat >a; mv a b; echo sent",
    )
    job.await_text("sent")
    sent = json.loads((tmp_path / "b").read_text())
    assert (sent["outcome"], sent["ended"]) == ("stalled", False)
    expected = ("rank-never-arrived", [0], "save_checkpoint")
    assert blame(sent) == blame(firstfault.explain(job.folder).to_dict()) == expected
    assert job.poll() is None
    os.killpg(job.pid, signal.SIGINT)
    assert job.status() not in (0, 124)
    assert blame(saved_diagnosis(job.folder)) == expected


def test_cancelling_a_healthy_job_blames_no_rank(run):
    job = run(torchrun(2, FAULTY, "endless", 0))
    job.await_text("step 7")
    job.terminate()
    assert job.status() != 0
    cause = saved_diagnosis(job.folder)["cause"]
    assert (cause["category"], cause["ranks"]) == ("external", [])


def test_a_rank_that_works_alone_is_reported_once_and_cleared(run, tmp_path):
    job = run(forked(2, FAULTY, "checkpoints", 0), "--stall", "2")
    job.await_text("stalled:")
    (tmp_path / "resume").touch()
    assert job.status() == 0
    assert job.err.count("stalled:") == job.err.count("is withdrawn") == 1
    assert saved_diagnosis(job.folder)["outcome"] == "no-failure"


def test_a_long_silence_of_all_ranks_is_reported_and_never_ended(run):
    job = run(forked(2, FAULTY, "all-silent", 0), *QUICK_KILL)
    job.await_text("no rank is seen to wait, so it is left running")
    assert job.status() == 0
    assert "is withdrawn" in job.err
    document = saved_diagnosis(job.folder)
    assert (document["outcome"], document["ended"], document["notes"]) == ("no-failure", True, [])


@pytest.mark.cluster
def test_an_oom_kill_is_proved_from_the_cgroup(in_small_cgroup, run):
    job = run([*in_small_cgroup(700 << 20), *torchrun(2, FAULTY, "oom", 1)])
    assert job.status() == 1
    cause = saved_diagnosis(job.folder)["cause"]
    assert (cause["id"], cause["confidence"], cause["ranks"]) == ("host-oom-kill", "confirmed", [1])
    assert "oom_kill count rose by 1" in cause["evidence"][0]["text"]
