"""Training under the framework named in the argument. Rank 1's batch of step 6 holds a NaN."""

import sys

import torch
import torch.distributed as dist

BAD_STEP, STEPS = 6, 20


class Samples(torch.utils.data.Dataset):
    """With batches of one sample."""

    def __init__(self, bad=(BAD_STEP,)):
        self.bad, self.read = bad, 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        is_bad = dist.get_rank() == 1 and self.read in self.bad
        self.read += 1
        return {"x": torch.full((4,), torch.nan if is_bad else 1.0)}


def trainer():
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": super().forward(x).square().mean()}

    arguments = TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        per_device_train_batch_size=1,
        logging_steps=2,
        save_strategy="no",
        report_to="none",
    )
    Trainer(Model(4, 4), arguments, train_dataset=Samples()).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            loss = self.layer(batch["x"]).square().mean()
            self.log("loss", loss, prog_bar=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_steps=STEPS,
        logger=False,
        enable_checkpointing=False,
    ).fit(Module(), torch.utils.data.DataLoader(Samples()))


def deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it compiles for minutes
    deepspeed.init_distributed("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    zero = {"stage": 3, "reduce_bucket_size": 10000, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )
    samples = Samples(range(BAD_STEP, STEPS))  # DeepSpeed gets over a single one
    for _, batch in zip(range(STEPS), torch.utils.data.DataLoader(samples), strict=False):
        engine.backward(engine(batch["x"]).square().mean())
        engine.step()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
