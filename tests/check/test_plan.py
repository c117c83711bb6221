import shlex
import shutil
import subprocess

import pytest

from firstfault.check.plan import expand_hosts, make_plan, read_task
from tests.check.samples import BATCH, STEP, gaps
from tests.cluster.slurm import CONFIG
from tests.needs import need

TORCH = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "main", "MASTER_PORT": "1234"}
MPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}
KUBEFLOW = TORCH | {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "pod-0"}


@pytest.mark.parametrize(
    ("command", "variables", "expected"),
    [
        ("torchrun --nnodes=2 --node_rank=1 --master_addr=a t.py", {}, ("static", 2, 1, "a:29500")),
        (
            "python -m torch.distributed.launch --nnodes 4 --master-addr a --master-port 7 t.py",
            {},
            ("static", 4, 0, "a:7"),
        ),
        (
            "torchrun --nnodes 2:4 --rdzv-backend c10d --rdzv-endpoint [fd00::1] t.py",
            {},
            ("c10d", 4, None, "[fd00::1]:29400"),
        ),
        (
            "accelerate launch --multi_gpu --num_machines 2 --num_processes 8 --machine_rank 1 --main_process_ip a t.py",
            {"HOME": "/nowhere"},
            ("static", 2, 1, "a:29500"),
        ),
        (
            "bash -c 'torchrun --nnodes 2 --node-rank $N --master-addr a t.py'",
            {"N": "1"},
            ("static", 2, 1, "a:29500"),
        ),
        ("", STEP, ("tasks", 16, 11, "gpu07:20041")),
        ("python t.py", STEP | {"MASTER_ADDR": "a", "MASTER_PORT": "7"}, ("tasks", 16, 11, "a:7")),
        ("", TORCH, ("tasks", 2, 1, "main:1234")),
        ("", TORCH | {"TORCHELASTIC_USE_AGENT_STORE": "True"}, ("agent", 2, 1, "main:1234")),
        ("", MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, ("tasks", 2, 1, "127.0.0.1:29500")),
        ("", KUBEFLOW, ("static", 2, 1, "pod-0:29500")),
    ],
)
def test_where_and_as_whom_a_node_meets_the_others(command, variables, expected):
    rdzv = make_plan(shlex.split(command), variables).rdzv
    assert (rdzv.backend, rdzv.size, rdzv.rank, rdzv.endpoint) == expected


def test_deepspeed_without_ssh_takes_this_nodes_slots_from_the_hostfile(tmp_path):
    (tmp_path / "hosts").write_text("a slots=8\nb slots=4\n")
    flags = ["--hostfile", str(tmp_path / "hosts"), "--no_ssh", "--node_rank=1", "--master_addr=a"]
    plan = make_plan(["deepspeed", *flags, "t.py"], {})
    assert (plan.rdzv.size, plan.rdzv.rank, plan.processes, plan.hosts) == (2, 1, 4, ("a", "b"))
    assert plan.environment["CUDA_VISIBLE_DEVICES"] == "0,1,2,3"


def test_gpus_that_the_user_has_hidden_stay_hidden():
    plan = make_plan(["deepspeed", "--num_gpus", "2", "t.py"], {"CUDA_VISIBLE_DEVICES": ""})
    assert plan.environment["CUDA_VISIBLE_DEVICES"] == ""


def test_accelerate_takes_its_rank_and_its_gpus_from_the_config_file(tmp_path):
    (tmp_path / "node.yaml").write_text(
        "compute_environment: LOCAL_MACHINE\ndistributed_type: MULTI_GPU\nnum_machines: 2\n"
        "num_processes: 4\nmachine_rank: 1\nmain_process_ip: a\nmain_process_port: 7\ngpu_ids: 2,3\n"
    )
    plan = make_plan(["accelerate", "launch", f"--config_file={tmp_path}/node.yaml", "t.py"], {})
    assert (plan.rdzv.size, plan.rdzv.rank, plan.rdzv.endpoint, plan.processes) == (2, 1, "a:7", 2)
    assert plan.environment["CUDA_VISIBLE_DEVICES"] == "2,3"


@pytest.mark.parametrize(
    ("command", "variables"),
    [
        ("", {}),
        ("", MPI),
        ("", STEP | {"SLURM_PTY_PORT": "1"}),
        ("python t.py", BATCH),
        ("bash -c 'srun torchrun --nnodes 2 --master-addr a t.py'", BATCH),
        ("bash -c 'torchrun --nnodes 2 --master-addr $(head -1 hosts) t.py'", {}),
        ("torchrun --nnodes 2 --rdzv-backend etcd --rdzv-endpoint etcd:2379 t.py", {}),
        ("torchrun --nnodes two t.py", {}),
        ("torchrun --nnodes 2 --master-addr a --master-port 99999 t.py", {}),
    ],
)
def test_peers_that_cannot_be_found_are_skipped(command, variables):
    plan = make_plan(shlex.split(command), variables)
    assert plan.rdzv.size == 1 and "the other nodes" in gaps(plan.results)


def test_a_shell_hands_on_what_it_exports_but_not_what_it_computes():
    line = "export NCCL_ALGO=Tree PATH=$(conda info --base)/bin:$PATH RUN=$(date); torchrun t.py"
    plan = make_plan(["bash", "-c", line], {"PATH": "/bin"})
    assert plan.environment == {"NCCL_ALGO": "Tree", "PATH": "/bin"} and not plan.is_direct


def test_the_python_of_an_environment_manager():
    plan = make_plan(shlex.split("uv run --extra gpu torchrun t.py"), {})
    assert plan.pythons == (("uv", "run", "--extra", "gpu", "python"),)


# mpirun starts a helper on each of the other nodes, with srun.
HELPER = STEP | {"SLURM_STEP_NODELIST": "gpu08", "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}


@pytest.mark.parametrize(
    "names",
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
        ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    ],
)
def test_a_rank_of_mpirun_is_not_its_helpers_slurm_task(names):
    task = read_task(HELPER | dict(zip(names, ["9", "16", "1"], strict=True)))
    assert (task.rank, task.size, task.local_rank, task.host) == (9, 16, 1, "gpu07")


@pytest.mark.parametrize(("around", "local_rank"), [(STEP, 3), ({}, 11)])
def test_tasks_without_local_rank_do_not_all_take_the_first_gpu(around, local_rank):
    assert read_task(around | {"RANK": "11", "WORLD_SIZE": "16"}).local_rank == local_rank


@pytest.mark.parametrize("hostlist", ["a", "gpu[08-11,15],login", "r[1-2]-n[9-10]", "x[098-101]"])
def test_host_lists_expand_as_slurm_expands_them(tmp_path, hostlist):
    need(shutil.which("scontrol"), "Slurm")
    (tmp_path / "slurm.conf").write_text(
        CONFIG.format(folder=tmp_path, first="localhost", names="n1")
    )
    printed = subprocess.check_output(
        [shutil.which("scontrol"), "show", "hostnames", hostlist],
        env={"SLURM_CONF": str(tmp_path / "slurm.conf")},
        text=True,
    )
    assert list(expand_hosts(hostlist)) == printed.split()
