"""The CPU that `firstfault run` adds to a training job, as a share of the job's own.

Usage: python benchmarks/run_overhead.py [--seconds N]

Two DDP ranks train and print a line a step. The kernel's clocks for our processes and for the
probe's threads are compared with those of everything else: over the job's first steps, when it is
sampled most, and over a window once the sampling has settled.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from firstfault.probe.system import processes

JOB = """
import itertools, torch, torch.distributed as dist
dist.init_process_group("gloo")
layers = [torch.nn.Linear(512, 512) for _ in range(8)]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in itertools.count():
    optimizer.zero_grad()
    model(torch.randn(256, 512)).square().mean().backward()
    optimizer.step()
    if dist.get_rank() == 0:
        print("step", step, flush=True)
"""
PARTS = {b"watcher.main": "watcher", b"relay.main": "relay", b"monitor.main": "monitor"}
LIMIT, SETTLED = 0.01, 150.0


def cpu_seconds(wrapper: int) -> Counter[str]:
    used: Counter[str] = Counter()
    for pid in [wrapper, *processes.descendants([wrapper])]:
        words = processes.read_proc(pid, "cmdline")
        part = next((name for mark, name in PARTS.items() if mark in words), "job")
        for task in Path(f"/proc/{pid}/task").iterdir():
            is_probe = (task / "comm").read_text() == "firstfault\n"
            owner = "wrapper" if pid == wrapper else "probes" if is_probe else part
            used[owner] += int((task / "schedstat").read_text().split()[0]) / 1e9
    return used


def used_in(wrapper: int, seconds: float) -> Counter[str]:
    before = cpu_seconds(wrapper)
    time.sleep(seconds)
    return cpu_seconds(wrapper) - before


def report(window: str, used: Counter[str]) -> float:
    """Print our share of the job's CPU time, by part, and return it."""
    job = used.pop("job")
    parts = ", ".join(f"{part} {own / job:.2%}" for part, own in used.most_common())
    print(f"{window}: {sum(used.values()) / job:.2%} of the job's {job:.0f} s of CPU ({parts})")
    return sum(used.values()) / job


def start_up_seconds(folder: str) -> float:
    started = time.time()
    command = [sys.executable, "-m", "firstfault", "run", "--dir", folder, "--", "date", "+%s.%N"]
    return float(subprocess.run(command, capture_output=True, check=True).stdout) - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.py").write_text(JOB)
        output = Path(folder, "output")
        launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command = [sys.executable, *launch, "--nproc-per-node", "2", "job.py"]
        with output.open("wb") as file:
            wrapper = subprocess.Popen(
                [sys.executable, "-m", "firstfault", "run", "--", *command],
                cwd=folder,
                stdout=file,
                stderr=file,
                env={**os.environ, "OMP_NUM_THREADS": "1"},
            )
        try:
            while "step 40\n" not in output.read_text():
                if wrapper.poll() is not None:
                    sys.exit(output.read_text())
                time.sleep(0.2)
            first = used_in(wrapper.pid, SETTLED)
            settled = used_in(wrapper.pid, seconds)
        finally:
            wrapper.terminate()
            wrapper.wait()
        start_up = min(start_up_seconds(f"{folder}/empty") for _ in range(3))
    report(f"the first {SETTLED:.0f} s", first)
    share = report(f"the next {seconds:.0f} s", settled)
    print(f"the limit is {LIMIT:.0%} once settled; the command starts after {start_up:.2f} s")
    return share >= LIMIT


if __name__ == "__main__":
    sys.exit(main())
