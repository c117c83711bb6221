"""Faulty jobs for firstfault.launch.rules.distributed."""

from tests.launch.samples import (
    Case,
    ddp_script,
    engine_script,
    sbatch,
    text,
    timeout_is,
    zero,
)

TWO = "torchrun --nproc-per-node 2 train.py"
PARSER = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument({})
args = parser.parse_args()
"""
HANGS = "Connection closed by peer|Connection reset by peer"
LOOP = """
for step in range(3):
    loss = model(torch.full((2, 4), float(rank))).abs().sum() * rank
    {}
    loss.backward()
    {}
"""


def ranks(name, wording, *lines, **more):
    return Case(name, wording, {"train.py": ddp_script(*lines)}, TWO, **more)


CASES = [
    Case(
        "no launcher",
        "launcher-variable-missing/python",
        {"job.sh": sbatch("-N1", "«python¦torchrun» train.py"), "train.py": ddp_script()},
        severity="warning",
    ),
    Case(
        "old spelling of local rank",
        "local-rank-argument/legacy-launcher",
        {"train.py": PARSER.format('"--local_rank"«¦, "--local-rank"»')},
        "python -m torch.distributed.launch train.py",
    ),
    Case(
        "local rank not accepted",
        "local-rank-argument/deepspeed",
        {"train.py": PARSER.format('"--lr"')},
        "deepspeed «¦--no_local_rank» train.py",
    ),
    Case(
        "local rank never passed",
        "local-rank-argument/torchrun",
        {"train.py": PARSER.format('"--local_rank"«, required=True¦»')},
        TWO,
        says="arguments are required",
    ),
    ranks(
        "barrier on rank 0",
        "collective-mismatch/only-rank-0",
        "«if rank == 0: ¦»dist.barrier()",
        says=HANGS,
    ),
    ranks(
        "reduce after an early return",
        "collective-mismatch/only-rank-0",
        "def log(x):\n    «if rank: return¦»\n    dist.all_reduce(x)",
        "log(torch.ones(1))",
        says=HANGS,
    ),
    ranks(
        "group made by one rank",
        "collective-mismatch/only-rank-0",
        '«if os.environ["RANK"] == "0": ¦»dist.new_group([0, 1], timedelta(seconds=«3¦60»))',
        says="wait timeout|timed out|Timeout",
    ),
    ranks(
        "a group for each rank's own node",
        "collective-mismatch/own-group",
        "«first = rank // 2 * 2;¦for first in range(0, size, 2):»"
        " dist.new_group([first, first + 1], timedelta(seconds=60))",
        severity="warning",
    ),
    Case(
        "a monitored metric on rank 0",
        "collective-mismatch/monitor",
        {
            "train.py": text(
                """
                import lightning as L
                class Model(L.LightningModule):
                    def validation_step(self, batch):
                        self.log("score", self(batch), «rank_zero_only¦sync_dist»=True)
                stop = L.pytorch.callbacks.EarlyStopping("score")
                L.Trainer(devices=2, callbacks=[stop]).fit(Model())
                """
            )
        },
        severity="warning",
    ),
    ranks(
        "group without the timeout",
        "timeout-not-applied/new-group",
        "group = dist.new_group([0, 1]«¦, timeout=timedelta(seconds=60)»)",
        timeout_is(60, "group"),
        severity="warning",
        says="another timeout",
    ),
    ranks(
        "leaving on a loss",
        "rank-left-early/per-rank-value",
        LOOP.format(
            "",
            "«¦dist.all_reduce(loss.detach()); loss = loss.detach()\n"
            "    »if loss.item() == 0: break",
        ),
        severity="warning",
        says=HANGS,
    ),
    ranks(
        "skipping a batch",
        "ranks-out-of-step/per-rank-value",
        LOOP.replace("torch.full((2, 4), float(rank))", "torch.rand(2, 4)").format(
            "«if loss == 0: continue¦»", ""
        ),
        severity="warning",
        says=HANGS,
    ),
    ranks(
        "leaving on the clock",
        "rank-left-early/per-rank-value",
        LOOP.format("", "«if time.time() > 1e10: break¦»"),
        severity="warning",
    ),
    Case(
        "checkpoint on rank 0",
        "collective-mismatch/only-rank-0-inside",
        {
            "ds.json": zero(),
            "train.py": engine_script(
                then=text('«if dist.get_rank() == 0: ¦»engine.save_checkpoint("saved")')
            ),
        },
        TWO,
        says=HANGS,
    ),
    Case(
        "gathered weights on rank 0",
        "collective-mismatch/only-rank-0-inside",
        {
            "ds.json": zero("«3¦2»", inside=', "stage3_gather_16bit_weights_on_model_save": true'),
            "train.py": engine_script(
                then='«¦»if engine.global_rank == 0: engine.save_16bit_model("saved")'
            ),
        },
        TWO,
        says=HANGS,
    ),
    ranks(
        "barrier on the others", "collective-mismatch/not-rank-0", "«if rank != 0: ¦»dist.barrier()"
    ),
    Case(
        "checkpoint on the others",
        "collective-mismatch/not-rank-0-inside",
        {
            "ds.json": zero(),
            "train.py": engine_script(
                then='«if dist.get_rank(): ¦»engine.save_checkpoint("saved")'
            ),
        },
        TWO,
    ),
    ranks(
        "rank 0 leaves",
        "rank-left-early/some-ranks",
        LOOP.format("", "if «rank == 0 and ¦»step > 1: break"),
        severity="warning",
    ),
    ranks(
        "rank 0 skips",
        "ranks-out-of-step/some-ranks",
        LOOP.format("if «rank == 0 and ¦»step > 1: continue", ""),
        severity="warning",
    ),
]
