"""A job for the NCCL stand-in: on_gpus.py FAULT RANK. With RANKS set, it is its own launcher."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

FAULT, CULPRIT = sys.argv[1], int(sys.argv[2])


def save_checkpoint():
    time.sleep(3600)


def refresh_cache():
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def take_lock():
    """Every rank waits here, for a file that "all-wait-for-work" makes in the end."""
    if FAULT == "all-wait-for-work" and os.environ["RANK"] == str(CULPRIT):
        code = (
            "import time\nend = time.time() + 4\nwhile time.time() < end: pass\nopen('free', 'w')"
        )
        subprocess.run([sys.executable, "-c", code], check=True)
    if FAULT == "all-wait-a-while":
        time.sleep(4)
        return
    while not Path("free").exists():
        time.sleep(0.1)


def is_first_time():
    first = not Path("struck").exists()
    Path("struck").touch()
    return first


def inject():
    if FAULT == "stuck" or (FAULT == "stuck-once" and is_first_time()):
        save_checkpoint()
    elif FAULT == "gil":
        refresh_cache()
    elif FAULT == "killed" or (FAULT == "killed-once" and is_first_time()):
        os.kill(os.getpid(), signal.SIGKILL)
    elif FAULT == "bug":
        print(undefined_name)  # noqa: F821
    elif FAULT == "slow":
        time.sleep(2.5)
    elif FAULT == "early-exit":
        sys.exit(0)


def train():
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    dist.init_process_group("nccl")
    for step in range(6):
        time.sleep(0.2 if step < 3 else 0)  # long enough for a heartbeat
        if step == 3 and rank == CULPRIT:
            inject()
        if step == 3 and FAULT.startswith("all-"):
            take_lock()
        dist.all_reduce()
        dist.synchronize()
        print(f"step {step}", flush=True)
    while FAULT == "endless":
        time.sleep(0.1)
        dist.all_reduce()
        dist.synchronize()


def launch(ranks):
    import torch  # noqa: F401  (as torchrun does, which brings the probe in)

    children = [
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "RANK": rank})
        for rank in ranks
    ]
    while None in (codes := [child.poll() for child in children]) and not any(codes):
        time.sleep(0.1)  # as torchrun does
    for child in children:
        child.terminate()
    sys.exit(any(codes))


if "RANK" in os.environ:
    train()
else:
    launch(os.environ["RANKS"].split())
