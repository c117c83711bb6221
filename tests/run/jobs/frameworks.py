"""Real training under each framework, named in FRAMEWORK. Rank 1 gets stuck in its third step."""

import os
import sys
import time

import torch
import torch.distributed as dist

steps = 0


def fetch_from_storage():
    time.sleep(3600)


def count_step():
    global steps
    steps += 1
    if steps == 3 and dist.get_rank() == 1:
        fetch_from_storage()


def loop(model, optimizer=None, backward=torch.Tensor.backward):
    for _ in range(6):
        count_step()
        backward(model(torch.ones(4, 4)).sum())
        (optimizer or model).step()


def plain(wrap):
    dist.init_process_group("gloo")
    model = wrap(torch.nn.Linear(4, 4))
    loop(model, torch.optim.SGD(model.parameters(), lr=0.1))


def ddp():
    plain(torch.nn.parallel.DistributedDataParallel)


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    plain(lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))))


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    deepspeed.init_distributed("gloo")
    model = torch.nn.Linear(4, 4)
    zero = {"stage": 2, "reduce_bucket_size": 10000}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 4, "zero_optimization": zero},
    )
    loop(engine, backward=engine.backward)


def trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            count_step()
            return {"loss": super().forward(x).sum()}

    arguments = TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", max_steps=6, save_strategy="no", report_to="none"
    )
    Trainer(Model(4, 4), arguments, train_dataset=[{"x": torch.ones(4)}] * 128).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            count_step()
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=6,
        logger=False,
        enable_checkpointing=False,
    ).fit(Module(), torch.utils.data.DataLoader(torch.ones(64, 4)))


if __name__ == "__main__":
    globals()[os.environ["FRAMEWORK"]]()
    sys.exit("the job was meant to hang")
