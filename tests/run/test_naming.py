"""The default folder is the same for the wrappers of one job, and only for them."""

import pytest

from firstfault.run.naming import name_job

STEP = "SLURM_JOB_ID=77 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID={n}"
TORCHRUN = "torchrun --nnodes 2 --node-rank {n} --master-addr node01 train.py"
# Each case is the command of node {n}, its variables, and the name that all nodes must choose.
JOBS = {
    "torchrun with a master address": (TORCHRUN, "", "node01-29500"),
    "torchrun with a c10d rendezvous": (
        "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint a:29400 --rdzv-id j/1 t.py",
        "",
        "a-29400-j_1",
    ),
    "accelerate": (
        "accelerate launch --multi_gpu --num_machines 2 --num_processes 2 --machine_rank {n} "
        "--main_process_ip 10.0.0.1 --main_process_port 1234 t.py",
        "",
        "10.0.0.1-1234",
    ),
    "the tasks of one step": ("python train.py", STEP, "slurm-77-step2"),
    "a step for each node": (
        TORCHRUN,
        "SLURM_JOB_ID=77 SLURM_STEP_ID={n} SLURM_STEP_NUM_TASKS=1",
        "slurm-77-node01-29500",
    ),
    "mpirun": ("python train.py", "OMPI_COMM_WORLD_SIZE=2 PMIX_NAMESPACE=4410", "4410"),
    "ranks from the environment": (
        "python train.py",
        "WORLD_SIZE=2 RANK={n} MASTER_ADDR=job-master-0 MASTER_PORT=23456",
        "job-master-0-23456",
    ),
}


@pytest.mark.parametrize(("command", "variables", "name"), JOBS.values(), ids=JOBS)
def test_nodes_agree(command, variables, name):
    for n in range(2):
        environment = dict(pair.split("=") for pair in variables.format(n=n).split())
        job = name_job(command.format(n=n).split(), environment)
        assert (job.name, job.shared) == (name, True)


def test_a_one_node_launcher_shares_with_nobody_whatever_the_environment_says():
    variables = f"{STEP} MASTER_ADDR=localhost NODE_RANK=0 WORLD_SIZE=4".format(n=3)
    job = name_job(["torchrun", "t.py"], dict(pair.split("=") for pair in variables.split()))
    assert (job.name, job.shared) == ("slurm-77-step2-task-3", False)


@pytest.mark.parametrize(
    "command", ["torchrun --nproc-per-node 8 train.py", f"srun {TORCHRUN}", "'"]
)
def test_a_lone_wrapper_shares_with_nobody(command):
    job = name_job(command.split(), {"SLURM_JOB_ID": "77"})
    assert (job.name, job.shared) == ("slurm-77", False)


@pytest.mark.parametrize(("index", "name"), [("0", "lsf-77"), ("3", "lsf-77.3")])
def test_each_element_of_an_lsf_array_is_a_job_of_its_own(index, name):
    job = name_job(["torchrun", "t.py"], {"LSB_JOBID": "77", "LSB_JOBINDEX": index})
    assert (job.name, job.key) == (name, f"{name}.0")
