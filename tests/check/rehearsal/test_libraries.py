"""Rehearsals of scripts that use torch, Trainer, Lightning, Hydra, accelerate and DeepSpeed."""

import pytest

from tests.check.rehearsal.scripts import place
from tests.needs import need_module

pytestmark = pytest.mark.slow
# Each is tried in a forked child with a journal of its own, so that torch is imported only once.
ENDINGS = {
    "dist.init_process_group('nccl', device_id=torch.device('cuda:0'))": "join",
    "dist.init_process_group('gloo', 'file:///nowhere/store', rank=0, world_size=2)": "join",
    "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)": "join",
    "dist.device_mesh.init_device_mesh('cuda', (2,))": "join",
    "dist.TCPStore('127.0.0.1', 1, 2)": "join",
    "torch.multiprocessing.spawn(print, nprocs=2)": "join",
    "torch.cuda.set_device(0)": "device",
    "torch.ones(1).cuda()": "device",
    "torch.nn.Linear(1, 1).to('cuda' if torch.cuda.is_available() else 'cpu')": "device",
    "torch.cuda.get_device_name()": "device",
    "torch.nn.Linear(1, 1)(torch.ones(1))": "training",
    "torch.ones(1, requires_grad=True).backward()": "training",
    "next(iter(torch.utils.data.DataLoader([1])))": "training",
    "torch.save(1, 'ran')": "refused",
}
EVERY_ENDING = f"""
import os, pickle, sys, torch, torch.distributed as dist
guard = sys.modules["_firstfault_guard.events"]
open("events", "w")
journal, guard.SETTINGS["events"] = guard.SETTINGS["events"], "events"
for ending in {list(ENDINGS)}:
    if os.fork() == 0:
        os.setsid()
        try:
            exec(ending)
        except BaseException as error:
            print(ending, error)
        open("ran", "w")
        os._exit(0)
    os.wait()
guard.SETTINGS["events"] = journal
assert torch.cuda.is_available() and torch.cuda.is_bf16_supported()
assert pickle.dumps(torch.ones(1)) and 64 // torch.cuda.device_count() == 32
dist.init_process_group("nccl")
"""
TRAINER = """
from dataclasses import dataclass
from transformers import HfArgumentParser, TrainingArguments

@dataclass
class Later:
    rank_of_lora: int = 8
    def __post_init__(self):
        assert self.rank_of_lora > 0

HfArgumentParser((TrainingArguments, Later)).parse_args_into_dataclasses()
open("ran", "w")
"""
LIGHTNING = """
import lightning, torch
class Model(lightning.LightningModule):
    def setup(self, stage):
        open("ran", "w")
trainer = lightning.Trainer(accelerator="gpu", devices=4, strategy="ddp", precision="bf16-mixed")
trainer.fit(Model())
"""
HYDRA = """
import hydra, os, socket
@hydra.main(version_base=None, config_path="conf", config_name="job")
def main(config):
    open(config.data)
    socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
main()
"""


def test_every_way_into_training_ends_the_script(project):
    need_module("torch")
    verdict = project.rehearse("torchrun --nproc-per-node 2 train.py", EVERY_ENDING)
    kinds = [line.split("'")[1] for line in (project.folder / "events").read_text().splitlines()]
    assert [kind for kind in kinds if kind in ENDINGS.values()] == list(ENDINGS.values())
    assert "joins the group, at train.py:18" in verdict.passed and "the GPUs" in verdict.skipped


def test_a_join_without_a_launcher_fails_as_it_would_in_the_job(project):
    need_module("torch")
    script = "import torch.distributed as dist\ndist.init_process_group('nccl')"
    project.rehearse("srun -n 2 python train.py", script).only_error("launcher-variable-missing")


def test_a_library_that_needs_a_gpu_to_be_imported_is_skipped(project):
    need_module("torch")
    kernels = "import torch\nif torch.cuda.is_available():\n    fast = 1\nprint(fast)"
    project.write("site-packages/kernels9/__init__.py", kernels)
    verdict = project.rehearse("torchrun train.py", "import kernels9", PYTHONPATH="site-packages")
    assert "for want of a GPU" in verdict.gaps and not (verdict.findings or verdict.passed)


def test_trainer_complains_of_a_flag_although_its_arguments_join_first(project):
    need_module("transformers")
    launch = "torchrun --nproc-per-node 8 train.py --bf16 --tf32 true --output_dir out --epochs 3"
    verdict = project.rehearse(launch, TRAINER)
    assert "--epochs" in verdict.only_error("bad-argument")
    assert place(verdict.errors[0]) == ("train.py", 10)


def test_trainer_passes_under_deepspeed(project):
    need_module("transformers")
    need_module("deepspeed")
    project.write("ds.json", '{"train_batch_size": "auto", "zero_optimization": {"stage": 2}}')
    verdict = project.rehearse(
        "deepspeed --num_gpus 4 train.py --bf16 --deepspeed ds.json", TRAINER
    )
    assert "at train.py:10" in verdict.passed and not verdict.errors


def test_accelerate_ends_at_its_accelerator(project):
    need_module("accelerate")
    script = "import accelerate\naccelerate.Accelerator()\nopen('ran', 'w')"
    launch = "accelerate launch --multi_gpu --num_processes 2 --mixed_precision bf16 train.py"
    assert "at train.py:2" in project.rehearse(launch, script).passed


def test_deepspeed_ends_at_its_join(project):
    need_module("deepspeed")
    script = "import deepspeed\ndeepspeed.init_distributed()\nopen('ran', 'w')"
    assert "at train.py:2" in project.rehearse("deepspeed --num_gpus 2 train.py", script).passed


def test_lightning_starts_no_ranks(project):
    need_module("lightning")
    verdict = project.rehearse("python train.py", LIGHTNING)
    assert "at train.py:6" in verdict.passed and not verdict.errors


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [("", None), ("gpus=8", "bad-config-file"), ("data=no.txt", "file-not-found")],
)
def test_hydra(project, overrides, cause):
    need_module("hydra")
    project.write("conf/job.yaml", "data: train.py\n")
    verdict = project.rehearse(f"torchrun train.py {overrides}", HYDRA)
    assert [each["id"] for each in verdict.errors] == [cause] * bool(cause)
    assert bool(verdict.passed) == (cause is None)
