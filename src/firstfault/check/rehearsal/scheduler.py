"""The variables that a scheduler or MPI would give the first task, on this machine."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.schedulers import Request
from firstfault.launch.commands.slurm import read_step

HOST = "localhost"
JOB_ID = "1"
_OTHER_SCHEDULERS = {"PBS": ("PBS_JOBID", "PBS_O_WORKDIR"), "LSF": ("LSB_JOBID", "LS_SUBCWD")}


def batch_variables(request: ParsedOptions, submitted_in: Path) -> dict[str, str]:
    """The variables of a batch shell, but for the sizes that the shell's tracer already sets."""
    if isinstance(request, Request):
        job, folder = _OTHER_SCHEDULERS[request.scheduler]
        return {job: JOB_ID, folder: str(submitted_in)}
    variables = {
        **dict.fromkeys(("SLURM_JOB_ID", "SLURM_JOBID"), JOB_ID),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME"), HOST),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
        "SLURM_JOB_NAME": request.text("job_name") or "job",
        "SLURM_SUBMIT_DIR": str(submitted_in),
    }
    if first := re.match(r"\d+", request.text("array") or ""):
        variables |= {"SLURM_ARRAY_JOB_ID": JOB_ID, "SLURM_ARRAY_TASK_ID": first[0]}
    if read_step(request, ParsedOptions()).nodes is None:
        variables |= dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES"), "1")
    return variables


def srun_variables(
    srun: ParsedOptions, nodes: int, each: int, given: Mapping[str, str]
) -> dict[str, str]:
    """What srun adds for its first task. Outside a job, it makes the allocation too."""
    variables = {
        **({} if "SLURM_JOB_ID" in given else batch_variables(srun, Path.cwd())),
        **dict.fromkeys(("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_STEP_NODELIST"), HOST),
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID"), "0"),
        **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), "0"),
        **dict.fromkeys(
            ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), str(nodes * each)
        ),
        **dict.fromkeys(
            ("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"), str(nodes)
        ),
        **dict.fromkeys(
            ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"),
            f"{each}(x{nodes})" if nodes > 1 else str(each),
        ),
    }
    for flag in ("ntasks_per_node", "cpus_per_task", "gpus_per_node"):
        if value := srun.text(flag):
            variables[f"SLURM_{flag.upper()}"] = value
    return variables


def mpi_variables(nodes: int, each: int) -> dict[str, str]:
    """What mpirun sets for its first rank. The command does not show which MPI it is."""
    ranks = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_NODE_RANK")
    return {
        **dict.fromkeys((*ranks, "PMIX_RANK", "PMI_RANK", "MPI_LOCALRANKID"), "0"),
        **dict.fromkeys(("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"), str(nodes * each)),
        **dict.fromkeys(("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"), str(each)),
    }
