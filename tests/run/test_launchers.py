"""Every launcher and framework, for real: the same hang must be found under each."""

import shutil
import sys

import pytest

from tests.needs import need, need_module
from tests.run.harness import (
    FAULTY,
    JOBS,
    await_blame,
    free_port,
    rendezvous,
    torchrun,
)

pytestmark = pytest.mark.slow
SCRIPT = JOBS / "frameworks.py"


def assert_found(run, command, function, cause="rank-never-arrived", **env):
    need_module("torch")
    job = run(command, "--stall", "2", env=env)
    document = await_blame(job.folder, (cause, [1], function))
    assert document["outcome"] == "stalled"
    assert document["job"]["ranks_seen"] == [0, 1]
    job.await_text("2 of 2 ranks attached")


def test_the_old_launcher_with_ddp(run):
    command = [sys.executable, "-m", "torch.distributed.launch", *torchrun(2, SCRIPT)[1:]]
    assert_found(run, command, "fetch_from_storage", FRAMEWORK="ddp")


def test_torchrun_with_fsdp(run):
    # As in a Kubernetes pod, the launcher has a rank of its own in its environment.
    launcher = {"RANK": "0", "WORLD_SIZE": "1"}
    assert_found(run, torchrun(2, SCRIPT), "fetch_from_storage", FRAMEWORK="fsdp", **launcher)


def test_accelerate_with_the_trainer(run):
    need_module("accelerate")
    need_module("transformers")
    place = ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    command = ["accelerate", "launch", "--multi_gpu", "--num_processes", 2, *place, SCRIPT]
    assert_found(run, command, "fetch_from_storage", FRAMEWORK="trainer", ACCELERATE_USE_CPU="true")


def test_deepspeed_with_zero_2(run):
    need_module("deepspeed")
    place = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    command = ["deepspeed", "--num_accelerators", 2, *place, SCRIPT]
    assert_found(run, command, "fetch_from_storage", FRAMEWORK="deepspeed", DS_ACCELERATOR="cpu")


def test_lightning(run):
    need_module("lightning")
    assert_found(run, [sys.executable, SCRIPT], "fetch_from_storage", FRAMEWORK="lightning")


@pytest.mark.parametrize(
    ("method", "fault", "cause", "function"),
    [
        ("spawn", "before-init", "rank-never-reached-init", "stage_dataset"),
        ("fork", "recv", "rank-never-arrived", "save_checkpoint"),
    ],
)
def test_mp_spawn(run, method, fault, cause, function):
    command = [sys.executable, FAULTY, fault, 1]
    assert_found(run, command, function, cause, SPAWN=method, **rendezvous())


def test_mpirun(run):
    need(shutil.which("mpirun"), "Open MPI")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]
    command = [*mpirun, sys.executable, FAULTY, "stuck-saving", 1]
    assert_found(run, command, "save_checkpoint", **rendezvous())
