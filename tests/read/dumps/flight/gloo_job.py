"""Four real Gloo ranks that go wrong in a chosen way and leave flight recorder dumps.

Usage: gloo_job.py FOLDER SCENARIO... Each scenario leaves FOLDER/SCENARIO/{pickle,json}/.
The ranks are forked, so that torch is imported once.
"""

import contextlib
import json
import multiprocessing
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _dump_fr_trace, _dump_fr_trace_json

WORLD, CULPRIT, STEPS = 4, 2, 5


def train(group=None):
    for _ in range(STEPS):
        dist.all_reduce(torch.ones(4), group=group)


def healthy(rank):
    train()


def every_operation(rank):
    """Ranks pass different arguments to several of these, and rightly so."""
    one, four = torch.ones(1), [torch.ones(1) for _ in range(WORLD)]
    dist.broadcast(one, src=1)
    dist.reduce(one, dst=1)
    dist.gather(one, four if rank == 0 else None)
    dist.scatter(one, four if rank == 0 else None)
    dist.all_gather(four, one)
    dist.all_gather_object([None] * WORLD, "x" * 100 * rank)
    dist.all_to_all_single(torch.ones(10), torch.ones(4 * rank + 4), [1, 2, 3, 4], [rank + 1] * 4)
    dist.all_reduce(torch.ones(4).reshape(-1, 1 + rank % 2))
    if rank < 2:
        (dist.send, dist.recv)[rank](one, 1 - rank)
    dist.barrier()


def absent(rank):
    train()
    if rank != CULPRIT:
        dist.all_reduce(torch.ones(4))  # the wait


def other_operation(rank):
    train()
    if rank == CULPRIT:
        dist.broadcast(torch.ones(4), src=0)
    else:
        dist.all_reduce(torch.ones(4))


def subgroups(rank):
    """Rank 3 waits for rank 2 in their pair, and the other pair waits for both."""
    pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    train(pairs[rank // 2])
    train()
    if rank != CULPRIT:
        dist.all_reduce(torch.ones(4), group=pairs[rank // 2])
        dist.all_reduce(torch.ones(4))


def timed_out(rank):
    """The waiters dump only after Gloo has raised, as an `except` block does."""
    train()
    if rank != CULPRIT:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(4))


def other_operation_timed_out(rank):
    train()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    with contextlib.suppress(RuntimeError):
        dist.barrier() if rank == CULPRIT else dist.all_reduce(torch.ones(4))


# The collectives that ranks 0 to 3 have entered once the scenario stands still.
SCENARIOS = {
    healthy: (5, 5, 5, 5),
    every_operation: (10, 10, 10, 10),
    absent: (6, 6, 5, 6),
    other_operation: (6, 6, 6, 6),
    subgroups: (12, 12, 10, 11),
    timed_out: (6, 6, 5, 6),
    other_operation_timed_out: (6, 6, 6, 6),
}
STUCK = {absent: (0, 1, 3), other_operation: (0, 1, 2, 3), subgroups: (0, 1, 3)}


def entries():
    return json.loads(_dump_fr_trace_json(True, False)).get("entries", [])


def run_rank(scenario, rank, folder, together):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORLD)
    work = threading.Thread(target=scenario, args=(rank,), daemon=True)
    work.start()
    stuck = rank in STUCK.get(scenario, ())
    if not stuck:
        work.join()
    count = SCENARIOS[scenario][rank]
    while sum(entry["retired"] for entry in entries()) < count - stuck or len(entries()) < count:
        time.sleep(0.02)
    together.wait()
    (folder / "pickle" / f"trace_{rank}").write_bytes(_dump_fr_trace(True, True, False))
    (folder / "json" / f"trace_{rank}.json").write_bytes(_dump_fr_trace_json(True, False))
    together.wait()
    os._exit(0)


def main(root, *names):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The first dump with stacks imports this, which takes seconds in each rank.
    import torch._inductor.codecache  # noqa: F401

    context = multiprocessing.get_context("fork")
    for scenario in (each for each in SCENARIOS if each.__name__ in names):
        folder = Path(root, scenario.__name__)
        for form in ("pickle", "json"):
            (folder / form).mkdir(parents=True)
        together = context.Barrier(WORLD)
        ranks = [
            context.Process(target=run_rank, args=(scenario, rank, folder, together), daemon=True)
            for rank in range(WORLD)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            assert process.exitcode == 0


if __name__ == "__main__":
    main(*sys.argv[1:])
