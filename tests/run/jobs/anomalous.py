"""A DDP job that is slow, leaks, or only looks so. Usage: anomalous.py KIND [STEPS]

A step sleeps where a GPU would work. What goes wrong does so on rank 1, from `START` on.
"""

import gc
import os
import random
import sys
import time

import torch
import torch.distributed as dist

KIND, STEPS = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 220
STEP, START = 0.06, STEPS * 2 // 5
FIRST = int(os.environ.get("FIRST_STEP", "0"))  # as after resuming from a checkpoint
dist.init_process_group("gloo")
RANK = dist.get_rank()
chance, kept = random.Random(RANK), []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return STEPS

    def __getitem__(self, index):
        if KIND == "loader" and index >= START:
            time.sleep(2 * STEP)
        if KIND == "worker-leak" and RANK == 1:
            kept.append(torch.ones(1 << 18))
        return torch.ones(4)


class Model(torch.nn.Linear):
    def forward(self, batch):
        scale = chance.uniform(0.2, 1.8) if KIND == "uneven" else chance.uniform(0.9, 1.1)
        time.sleep(STEP * scale)
        return super().forward(batch)


def augment(step):
    is_late = RANK == 1 and step >= START
    if (KIND == "slow-rank" and is_late) or (KIND == "always-slow" and RANK == 1):
        time.sleep(STEP / 4)
    if KIND == "slow-job" and step >= START:
        time.sleep(STEP / 4)
    if KIND == "passes" and is_late and step < 2 * START:
        time.sleep(STEP)
    if KIND == "gc" and step >= START and chance.random() < 0.2:
        gc.collect()
    if KIND == "healthy" and step < 15:
        time.sleep(STEP * (15 - step) / 5)


def remember(step):
    if KIND == "leak" and RANK == 1:
        kept.append(torch.ones(1 << 18))
    if KIND == "healthy" and step < START:  # a cache
        kept.append(torch.ones(1 << 18))


def evaluate():
    time.sleep(8 * STEP)


def save_checkpoint(seconds):
    if RANK == 0:
        time.sleep(seconds)
    dist.barrier()


model = torch.nn.parallel.DistributedDataParallel(Model(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
workers = int(KIND in ("loader", "worker-leak"))
for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=workers)):
    augment(step)
    loss = model(batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    remember(step)
    if KIND == "healthy" and step % 45 == 44:
        evaluate()
    if KIND == "healthy" and step % 30 == 29:
        save_checkpoint(5 * STEP)
    if KIND == "checkpoints" and step >= START and step % 10 == 0:
        save_checkpoint(4 * STEP)
    if RANK == 0 and step % 5 == 0:
        print(f"step {FIRST + step} loss {loss.item():.4f}", flush=True)
dist.destroy_process_group()
