"""The CPU that the hooks of `run --inspect` add to a training job, as a share of its own.

Usage: python benchmarks/inspect_overhead.py [--seconds N]

One DDP rank trains each model, with the hooks put on and taken off in turn within the same run.
The ratio is that of the training thread's CPU time in the two kinds of turn.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn

from firstfault.probe.inspect.budget import TimeBudget
from firstfault.probe.inspect.hooks import Inspector

LIMIT = 0.03
SMALL = "many small layers"  # with next to no compute, it shows what every step costs at least
WARM_UP = 256  # steps, in which fingerprints are taken more often
TURN = 16  # steps, so that each turn takes one fingerprint


def models() -> dict[str, tuple[nn.Module, torch.Tensor]]:
    encoder = [nn.TransformerEncoderLayer(192, 4, 768, batch_first=True) for _ in range(3)]
    convolutions = [
        each for _ in range(4) for each in (nn.Conv2d(32, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
    ]
    small = [each for _ in range(24) for each in (nn.Linear(96, 96), nn.LayerNorm(96))]
    return {
        "transformer": (nn.Sequential(*encoder), torch.randn(4, 64, 192)),
        "convolutions": (nn.Sequential(*convolutions), torch.randn(8, 32, 32, 32)),
        SMALL: (nn.Sequential(*small), torch.randn(64, 96)),
    }


def seconds_for(step: Callable[[], None]) -> float:
    start = time.thread_time()
    for _ in range(TURN):
        step()
    return time.thread_time() - start


def overhead(module: nn.Module, batch: torch.Tensor, seconds: float) -> tuple[float, float, bool]:
    """The share that the hooks add, a step's seconds without them, and if the budget cut in."""
    # The budget sees only the inspected turns' CPU time, and has no advance, as in a long job.
    idle = 0.0
    inspector = Inspector(torch, TimeBudget(lambda: time.thread_time() - idle, advance=0.0))
    inspector.install()
    model = nn.parallel.DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step(rows: int | None = None) -> None:
        optimizer.zero_grad()
        model(batch[:rows]).square().mean().backward()
        optimizer.step()

    for _ in range(WARM_UP):
        step(rows=1)
    pairs, deadline = [], time.thread_time() + seconds
    while time.thread_time() < deadline:
        inspector.uninstall()
        alone = seconds_for(step)
        idle += alone
        inspector.install()
        pairs.append((seconds_for(step), alone))
    inspector.uninstall()
    found = inspector.describe()
    if "error" in found["limits"] or not found["replicas"][0]["fingerprints"]:
        sys.exit(f"nothing was inspected: {found['limits']}")
    inspected, alone = map(statistics.mean, zip(*pairs, strict=True))
    return inspected / alone - 1, alone / TURN, "budget" in found["limits"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each model")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    shares = []
    for name, (module, batch) in models().items():
        share, step, is_limited = overhead(module, batch, seconds)
        depth = "not all modules at every step" if is_limited else "all modules at every step"
        print(f"{name}: {share:+.1%} on a step of {step * 1000:.0f} ms, {depth}")
        shares += [] if name == SMALL else [share]
    print(f"overhead with real compute: at most {max(shares):.1%} (limit {LIMIT:.0%})")
    dist.destroy_process_group()
    return max(shares) >= LIMIT


if __name__ == "__main__":
    sys.exit(main())
