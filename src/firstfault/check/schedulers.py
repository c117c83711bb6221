"""What the variables of torchrun, MPI and Slurm say about this process and its peers."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

MOST_HOSTS = 100_000
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch script and the shell of salloc have ids above this
# Rank and size, innermost starter first. Inside an allocation mpirun starts its helpers with srun,
# so its ranks inherit Slurm's variables, which count those helpers.
_VARIABLES = {
    "torch": ("RANK", "WORLD_SIZE"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "MPI": ("PMI_RANK", "PMI_SIZE"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}
_MPI_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


class Task(NamedTuple):
    """This process as one of several that were started together."""

    rank: int
    size: int
    local_rank: int
    host: str | None  # where they can meet
    port: int


def number(environment: Mapping[str, str], name: str) -> int | None:
    text = environment.get(name, "").strip()
    return int(text) if text.isdecimal() and len(text) < 19 else None


def _started_by_srun(environment: Mapping[str, str]) -> bool:
    """Whether srun started this very command. With `--pty`, only one task has the terminal."""
    step = number(environment, "SLURM_STEP_ID")
    if step is None or step >= _FIRST_SPECIAL_STEP:
        return False
    return not any(name in environment for name in ("SLURM_PTY_PORT", *_MPI_LOCAL_RANKS))


def slurm_hosts(environment: Mapping[str, str]) -> tuple[str, ...]:
    name = "SLURM_STEP_NODELIST" if _started_by_srun(environment) else "SLURM_JOB_NODELIST"
    return tuple(itertools.islice(expand_hosts(environment.get(name, "")), MOST_HOSTS))


def read_task(environment: Mapping[str, str]) -> Task | None:
    for source, names in _VARIABLES.items():
        rank, size = (number(environment, name) for name in names)
        if rank is None or not size or (source == "Slurm" and not _started_by_srun(environment)):
            continue
        one_node = size in (number(environment, name) for name in _LOCAL_SIZES)
        first = "127.0.0.1" if one_node else next(iter(slurm_hosts(environment)), None)
        job = number(environment, "SLURM_JOB_ID")
        port = number(environment, "MASTER_PORT") or (29500 if job is None else 20000 + job % 10000)
        host = environment.get("MASTER_ADDR") or first
        return Task(rank, size, _local_rank(environment, rank), host, port)
    return None


def _local_rank(environment: Mapping[str, str], rank: int) -> int:
    """Where nothing gives one, scripts take the rank modulo the number of GPUs, and so do we."""
    of_slurm = ["SLURM_LOCALID"] if _started_by_srun(environment) else []
    given = (number(environment, name) for name in ("LOCAL_RANK", *_MPI_LOCAL_RANKS, *of_slurm))
    return next((each for each in given if each is not None), rank)


def expand_hosts(hostlist: str) -> Iterator[str]:
    """Slurm's `gpu[01-03,07],rack[1-2]-n[1-2]`, without asking `scontrol`: containers lack it."""
    for name in re.findall(r"(?:[^,\[\]\s]|\[[^\]]*\])+", hostlist):
        yield from _expand(name)


def _expand(name: str) -> Iterator[str]:
    found = re.search(r"\[([^\]]*)\]", name)
    if not found:
        yield name
        return
    for low, high in re.findall(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", found[1]):
        for index in range(int(low), int(high or low) + 1):
            for rest in _expand(name[found.end() :]):
                yield f"{name[: found.start()]}{index:0{len(low)}}{rest}"
