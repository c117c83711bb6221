"""Rank 0 gets the same arguments and variables from a rehearsal as from its real launcher."""

import json
import shlex
import shutil
import socket

import pytest

from tests.check.rehearsal.scripts import SHOW
from tests.needs import need, need_module

pytestmark = pytest.mark.slow
FSDP = """
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
dynamo_config:
  dynamo_backend: INDUCTOR
  dynamo_use_fullgraph: true
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_transformer_layer_cls_to_wrap: Block
  fsdp_offload_params: true
parallelism_config:
  parallelism_config_tp_size: 2
"""
ZERO = """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: 'no'
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: true
  offload_optimizer_device: cpu
  gradient_accumulation_steps: 4
"""
# A rehearsal sets the first two for itself, and the others name a host or a file of one real run.
DIFFERENT = ("WANDB_MODE", "PYTHONPATH", "MASTER_ADDR", "TORCHELASTIC_ERROR_FILE")
# Set by libraries as the launcher imports them, and again as the script does.
OF_IMPORTS = ("KMP_DUP", "KMP_INIT", "TORCHINDUCTOR_", "TRITON_", "PYTORCH_NVML", "_")


def real_and_rehearsed(project, launch, run=None):
    project.write("app/train.py", SHOW)
    shown = project.folder / "shown.json"
    done = (run or (lambda argv: project.start(argv).finish()))(shlex.split(launch))
    assert done.returncode == 0, done.stderr
    real = json.loads(shown.read_text())
    shown.unlink()
    project.rehearse(launch)
    rehearsed = json.loads(shown.read_text())
    assert (rehearsed["argv"], rehearsed["path"]) == (real["argv"], real["path"])
    return real["variables"], rehearsed["variables"]


@pytest.mark.parametrize(
    "launch",
    [
        "torchrun --nproc-per-node 2 --master-port {port} --max-restarts 2 --role r -m app.train",
        "torchrun --master-port {port} --rdzv-id 7 --no-python python app/train.py",
        "python -m torch.distributed.launch --nproc-per-node 2 --master-port {port} app/train.py",
        "deepspeed -H hosts --no_ssh_check --master_addr 127.0.0.1 --master_port {port} app/train.py",
        "accelerate launch --mixed_precision fp16 --num_processes 1 app/train.py",
        "accelerate launch --multi_gpu --num_processes 2 --main_process_port {port} app/train.py",
        "accelerate launch --config_file fsdp.yaml --main_process_port {port} app/train.py",
        "accelerate launch --config_file zero.yaml --main_process_port {port} app/train.py",
    ],
)
def test_the_real_launcher_gives_the_same(project, launch):
    for name in ("torch", "accelerate", "deepspeed"):
        need_module(name)
    project.write("fsdp.yaml", FSDP)
    project.write("zero.yaml", ZERO)
    project.write("hosts", "localhost slots=2\n")
    project.write("app/__init__.py", "")
    del project.environment["OMP_NUM_THREADS"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        launch = launch.format(port=free.getsockname()[1]) + " --rate 0.1 'two words'"
    real, rehearsed = real_and_rehearsed(project, launch)
    # accelerate also hands on each variable under its name in upper case.
    copies = {name.upper() for name in project.environment if not name.isupper()}
    names = (real.keys() | rehearsed.keys()) - {*DIFFERENT, *copies}
    differences = {
        name: (real.get(name), rehearsed.get(name))
        for name in names
        if real.get(name) != rehearsed.get(name) and not name.startswith(OF_IMPORTS)
    }
    assert not differences
    assert (str(project.folder) in real.get("PYTHONPATH", "")) == (
        str(project.folder) in rehearsed["PYTHONPATH"]
    )


def test_mpirun_gives_the_same(project):
    need(shutil.which("mpirun"), "Open MPI")
    launch = "mpirun --allow-run-as-root --oversubscribe -np 3 -x RATE=1 python app/train.py -v"
    real, rehearsed = real_and_rehearsed(project, launch)
    ours = {name: value for name, value in rehearsed.items() if name.startswith(("OMPI", "RATE"))}
    assert ours.items() <= real.items() and ours["OMPI_COMM_WORLD_SIZE"] == "3"
    assert "RANK" not in real | rehearsed


@pytest.mark.cluster
def test_srun_gives_the_same(project, slurm):
    launch = "srun -N2 --ntasks-per-node 2 -c 2 -J fit python app/train.py -v"
    real, rehearsed = real_and_rehearsed(project, launch, slurm.run)
    ours = {name: value for name, value in rehearsed.items() if name.startswith("SLURM")}
    assert ours.keys() <= real.keys() and ours["SLURM_NTASKS"] == "4"
    assert {name for name in ours if ours[name] != real[name]} <= {
        "SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NODELIST", "SLURMD_NODENAME",
    }  # fmt: skip
