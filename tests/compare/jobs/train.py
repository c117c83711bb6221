"""A tiny job whose packages, options and faults a test can choose. FAULT names a fault of rank 1."""

import argparse
import os
import signal
import tempfile
import time
from datetime import timedelta

import fastops  # noqa: F401
import plotting  # noqa: F401
import shardreader
import torch
import torch.distributed as dist
import tracker  # noqa: F401

KEY = "tokens"
STEP_SECONDS = float(os.environ.get("STEP_SECONDS", 0.02))


def inject(fault):
    if fault == "exception":
        raise ValueError("sample 1171 has no label")
    if fault == "exit":
        os._exit(3)
    if fault in ("SIGKILL", "SIGSEGV", "SIGTERM"):
        os.kill(os.getpid(), getattr(signal, fault))
    if fault == "missing-file":
        open("shard-7.bin").close()  # noqa: PTH123


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--steps", type=int, default=30)
    options, _ = parser.parse_known_args()
    dist.init_process_group("gloo", timeout=timedelta(seconds=30))
    rank, size = dist.get_rank(), dist.get_world_size()
    if rank == 0:
        print(f"run id: {os.urandom(4).hex()}, pid={os.getpid()}, scratch={tempfile.mktemp()}")
        print(f"started at {time.ctime()} on port {os.environ['MASTER_PORT']}")
    assert options.batch_size % size == 0, "the batch cannot be split evenly"
    shards = [os.open(os.devnull, os.O_RDONLY) for _ in range(200)]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)
    for step in range(options.steps):
        began = time.monotonic()
        if rank == 1 and step == options.steps - 2:
            inject(os.environ.get("FAULT"))
        batch = torch.randn(options.batch_size, shardreader.read(shards)[KEY])
        loss = model(batch).view(8).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(STEP_SECONDS)
        if rank == 0:
            took = time.monotonic() - began
            print(f"step {step} loss {loss.item():.4f} step_time {took:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
