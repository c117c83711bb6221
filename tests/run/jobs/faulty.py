"""A small Gloo job with one injected fault: faulty.py FAULT RANK [TIMEOUT]."""

import ctypes
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

WORDS = [word for word in sys.argv[1:] if not word.startswith("--local")]
FAULT, CULPRIT = WORDS[0], int(WORDS[1])
TIMEOUT = float(WORDS[2]) if WORDS[2:] else 600
STEPS, FAULTY_STEP = 8, 4


def stage_dataset():
    time.sleep(3600)


def save_checkpoint():
    time.sleep(3600)


def evaluate():
    while not os.path.exists("resume"):  # noqa: PTH110
        time.sleep(0.05)


def shut_down():
    time.sleep(3600)


def refresh_cache():
    """Locks a mutex twice, in a call that keeps the GIL."""
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def compute_loss():
    raise ValueError("the batch has no labels")


def decode_image():
    ctypes.string_at(0)


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def use_all_memory():
    return [bytearray(b"x") * (16 << 20) for _ in range(64)]


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return Path("/").read_bytes()


def read_shard():
    time.sleep(3600)


class StuckSamples(Samples):
    def __getitem__(self, index):
        return read_shard()


def upload():
    with socket.create_connection(("127.0.0.1", int(os.environ["UPLOAD_PORT"]))) as connection:
        for _ in range(70):
            connection.sendall(bytes(100_000))
            time.sleep(0.1)


def start_early(rank, tensor):
    work = dist.all_reduce(tensor, async_op=True) if rank == CULPRIT else None
    for step in range(25):
        print(f"rank {rank} batch {step}", flush=True)
        time.sleep(0.25)
    (work or dist.all_reduce(tensor, async_op=True)).wait()


def inject(tensor):
    if FAULT == "exception":
        compute_loss()
    elif FAULT == "dataloader":
        next(iter(torch.utils.data.DataLoader(Samples(), num_workers=1)))
    elif FAULT == "stuck-loader":
        next(iter(torch.utils.data.DataLoader(StuckSamples(), num_workers=1)))
    elif FAULT == "stuck-thread":
        thread = threading.Thread(target=save_checkpoint)
        thread.start()
        thread.join()
    elif FAULT == "upload":
        upload()
    elif FAULT == "stuck-saving":
        save_checkpoint()
    elif FAULT == "other-collective":
        dist.broadcast(tensor, src=0)
    elif FAULT == "other-size":
        dist.all_reduce(torch.ones(6))
    elif FAULT == "gil":
        refresh_cache()
    elif FAULT == "sigstop":
        pause()
    elif FAULT == "sigkill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif FAULT == "segfault":
        decode_image()
    elif FAULT == "oom":
        use_all_memory()
    elif FAULT == "early-exit":
        sys.exit(0)
    elif FAULT == "swallowed":
        try:
            compute_loss()
        except ValueError:
            shut_down()
    elif FAULT == "alone":
        evaluate()
    elif FAULT == "stuck-once" and not Path("was-stuck").exists():
        Path("was-stuck").touch()
        save_checkpoint()


def train(rank, size):
    tensor, pair = torch.ones(4), None
    if FAULT == "subgroup":
        pair = [dist.new_group([low, low + 1]) for low in range(0, size, 2)][rank // 2]
    if FAULT == "stuck-in-ddp":
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        for step in range(STEPS):
            if step == FAULTY_STEP and rank == CULPRIT:
                save_checkpoint()
            model(tensor).backward()
    for step in range(STEPS):
        if step == FAULTY_STEP and rank == CULPRIT:
            if FAULT == "uneven":
                break
            inject(tensor)
        if step == FAULTY_STEP and FAULT == "all-silent":
            time.sleep(6)
        if step == FAULTY_STEP and FAULT == "all-loaders":
            next(iter(torch.utils.data.DataLoader(StuckSamples(), num_workers=1)))
        if step == FAULTY_STEP and FAULT == "early-start":
            start_early(rank, tensor)
        if FAULT == "checkpoints" and step in (2, 6) and rank == CULPRIT:
            evaluate() if step == 2 else time.sleep(2.8)
        if FAULT == "recv":
            if step == FAULTY_STEP and rank == CULPRIT:
                save_checkpoint()
            dist.send(tensor, 1 - rank) if rank == CULPRIT else dist.recv(tensor, CULPRIT)
        if pair:
            if step == FAULTY_STEP and rank == CULPRIT:
                save_checkpoint()
            dist.all_reduce(tensor, group=pair)
        dist.all_reduce(tensor)
        if rank == 0:
            print(f"step {step} loss {1 / (step + 1):.3f}", flush=True)
    while FAULT == "endless":
        dist.all_reduce(torch.ones(4))
        time.sleep(0.05)
    dist.barrier()


def main(rank=None, size=None, **options):
    if rank is None:
        names = ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID")
        rank = int(next(os.environ[name] for name in names if name in os.environ))
        names = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_NTASKS")
        size = int(next(os.environ[name] for name in names if name in os.environ))
    if FAULT == "before-init" and rank == CULPRIT:
        stage_dataset()
    timeout = timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", rank=rank, world_size=size, timeout=timeout, **options)
    train(rank, size)
    dist.destroy_process_group()


if __name__ == "__main__":
    if "SPAWN" in os.environ:
        count = int(os.environ.get("SPAWN_COUNT", 2))
        torch.multiprocessing.start_processes(
            main, (count,), count, start_method=os.environ["SPAWN"]
        )
    else:
        main()
