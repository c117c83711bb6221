"""A DDP job that goes wrong in silence, until there is a file `stop`: anomalous.py KIND

A step sleeps where a GPU would work. The fault begins at step `START`, on rank 1 if on one rank,
and lasts until there is a file `cured`. The job counts as one does that has resumed.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

KIND, STEP, START, RESUMED_AT = sys.argv[1], 0.1, 40, 5000
kept = []


class Samples(torch.utils.data.IterableDataset):
    def __iter__(self):
        for index in itertools.count():
            if KIND == "loader" and index >= START:
                time.sleep(3 * STEP)
            if KIND == "worker-leak" and os.environ["RANK"] == "1":
                kept.append(torch.ones(1 << 20))
            yield torch.ones(4)


def augment(batch, step):
    is_faulty = step >= START and not Path("cured").exists()
    if is_faulty and KIND == "slow-rank" and dist.get_rank() == 1:
        time.sleep(2 * STEP)
    if KIND == "leak" and dist.get_rank() == 1:
        kept.append(torch.ones(1 << 20))
    return batch * torch.nan if is_faulty and KIND == "nan" else batch


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = torch.utils.data.DataLoader(Samples(), num_workers=KIND in ("loader", "worker-leak"))
    for step, batch in enumerate(loader):
        time.sleep(STEP)
        loss = model(augment(batch, step)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {RESUMED_AT + step} loss {loss.item():.4f}", flush=True)
        stop = torch.tensor(float(Path("stop").exists()))
        dist.all_reduce(stop)
        if stop:
            return


def main(rank):
    os.environ["RANK"] = str(rank)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    train()
    dist.destroy_process_group()


if __name__ == "__main__":
    import torch._dynamo  # once, and not in each rank

    torch.multiprocessing.start_processes(main, (), 2, start_method="fork")
