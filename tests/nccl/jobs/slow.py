"""An NCCL job whose CPUs run ahead of their GPUs, until there is a file `stop`: slow.py KIND

Rank 1 is the one that differs, from step `START` on.
"""

import itertools
import os
import sys
import time
from pathlib import Path

import gpu
import torch
import torch.distributed as dist

KIND, STEP_MS, START = sys.argv[1], 100, 50
IS_CULPRIT = os.environ["RANK"] == "1"
kept = []


def prepare_batch(step):
    if IS_CULPRIT and step >= START and KIND == "cpu":
        time.sleep(2 * STEP_MS / 1000)
    if IS_CULPRIT and KIND == "leak":
        kept.append(torch.empty(32 << 20, dtype=torch.uint8, device=device))


def write_log():
    """Work on the CPU that costs nothing, since the GPU is busy meanwhile."""
    if IS_CULPRIT and KIND == "hidden":
        time.sleep(0.4 * STEP_MS / 1000)


device = gpu.device()
dist.init_process_group("nccl")
weights = torch.nn.Parameter(torch.ones(4, device=device))
optimizer = torch.optim.SGD([weights], lr=0.01)
for step in itertools.count():
    prepare_batch(step)
    is_slow = IS_CULPRIT and step >= START and KIND in ("gpu", "throttled")
    if is_slow and KIND == "throttled":
        gpu.throttle()
    stop = torch.full([4], float(Path("stop").exists()), device=device)
    gpu.slow_kernel(STEP_MS * (3 if is_slow else 1))
    dist.all_reduce(stop)
    weights.grad = stop
    optimizer.step()
    write_log()
    if not IS_CULPRIT:
        print(f"step {step}", flush=True)
    if stop[0]:  # the wait for the GPU, at a line that does not look like one
        break
dist.destroy_process_group()
