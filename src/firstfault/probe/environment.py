"""Read a process's rank and job from its environment, and add the probe's two settings to it."""

from __future__ import annotations

import _thread
import os

TYPE_CHECKING = False  # this module loads in every process, so it avoids importing `typing`
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Taken before the script runs, since gevent replaces them with greenlets.
start_thread, new_lock = _thread.start_new_thread, _thread.allocate_lock
CLAIM = "FIRSTFAULT_CLAIM"
JOB = "FIRSTFAULT_JOB"  # the scheduler's job in which `run` was started
_DEFAULTS = "FIRSTFAULT_DEFAULTS"
_SCHEDULERS = {"SLURM_JOB_ID": "slurm", "PBS_JOBID": "pbs", "LSB_JOBID": "lsf"}
_RECORDER_IS_ON = (2, 11)  # from this release of torch, by default
_BUFFER_SIZE, _OLD_BUFFER_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_TAKES_PRECEDENCE = {_OLD_BUFFER_SIZE: _BUFFER_SIZE, "NCCL_CONF_FILE": "NCCL_DEBUG"}


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    """The value of the first of these variables that holds a number."""
    # A batch script has SLURM_PROCID=0 too, though it is no task.
    is_task = "SLURM_STEP_ID" in variables
    values = (variables.get(name, "") for name in names if is_task or not name.startswith("SLURM"))
    return next((int(value) for value in values if value.isdecimal()), None)


def identity(
    variables: Mapping[str, str] = os.environ,
) -> tuple[int | None, int | None, int | None]:
    """The rank, local rank and world size that the variables give."""
    local_rank = _number(variables, *_LOCAL_RANK)
    # Lightning gives its children only a local rank; a task number beside it is their parent's.
    is_own_task = "LOCAL_RANK" not in variables or local_rank == _number(
        variables, *_LOCAL_RANK[1:]
    )
    rank = _number(variables, *_RANK) if is_own_task else _number(variables, "RANK")
    if rank is None and variables.get("NODE_RANK") == "0":
        rank = local_rank
    return rank, local_rank, _number(variables, *_WORLD_SIZE)


def names_a_rank() -> bool:
    return identity()[:2] != (None, None)


def _rank_variables() -> str:
    names = (*_RANK, *_LOCAL_RANK, *_WORLD_SIZE, "TORCHELASTIC_RUN_ID")
    return ",".join(os.environ.get(name, "") for name in names)


def claim() -> None:
    """Mark the rank in the environment as taken, so that a child does not pass for that rank."""
    os.environ[CLAIM] = _rank_variables()


def is_inherited() -> bool:
    """Whether the rank in the environment is that of a parent which has claimed it."""
    return os.environ.get(CLAIM) == _rank_variables()


def scheduled_as(variables: Mapping[str, str]) -> tuple[str, str] | None:
    """The scheduler that runs this process, and the job's id there."""
    for name, scheduler in _SCHEDULERS.items():
        if name in variables:
            # The elements of an LSF array have one id.
            element = _number(variables, "LSB_JOBINDEX") if scheduler == "lsf" else None
            return scheduler, f"{variables[name]}.{element}" if element else variables[name]
    return None


def scheduler_job(variables: Mapping[str, str] = os.environ) -> str:
    """The id of the scheduler's job, or "" if there is none that all its nodes share."""
    job = scheduled_as(variables)
    # Each component of a heterogeneous job has an id of its own.
    return job[1] if job and "SLURM_HET_SIZE" not in variables else ""


def is_later_job(archive: str) -> bool:
    """Whether this process only inherited the probe, as a job does that a watched one submitted."""
    watched, own = os.environ.get(JOB), scheduler_job()
    folder = os.path.dirname(archive)
    is_over = any(os.path.exists(f"{folder}/{name}") for name in ("stop.json", "verdict.json"))
    return is_over or bool(watched and own and watched != own)


def is_recorder_off() -> bool:
    """Whether the user has set the flight recorder's size to 0."""
    return _number(os.environ, _BUFFER_SIZE, _OLD_BUFFER_SIZE) == 0


def is_true(*names: str) -> bool:
    """Whether the first of these variables that is set is one of torch's words for true."""
    value = next((os.environ[name] for name in names if name in os.environ), "")
    return value.lower() in ("1", "y", "yes", "t", "true")


def setting() -> str | None:
    """The scheduler around this process: "slurm", "kubernetes" or None."""
    if "SLURM_JOB_ID" in os.environ:
        return "slurm"
    return "kubernetes" if "KUBERNETES_SERVICE_HOST" in os.environ else None


def set_defaults(torch_version: str) -> None:
    """Turn on NCCL's warnings and the flight recorder, unless the user has set them.

    They are set for C code alone, so that `os.environ.setdefault` in the script still wins.
    """
    defaults = {}
    if "NCCL_DEBUG" not in os.environ and not _nccl_conf_sets_debug():
        defaults["NCCL_DEBUG"] = "WARN"
    release = tuple(int(part) for part in torch_version.split(".")[:2] if part.isdecimal())
    if release < _RECORDER_IS_ON and os.environ.keys().isdisjoint((_BUFFER_SIZE, _OLD_BUFFER_SIZE)):
        # From 2.8 on, the old name draws a warning from every rank.
        defaults[_OLD_BUFFER_SIZE if release < (2, 8) else _BUFFER_SIZE] = "2000"
    for name, value in defaults.items():
        os.putenv(name, value)
    os.putenv(_DEFAULTS, " ".join(f"{name}={value}" for name, value in defaults.items()))
    _yield_to_script(set(defaults))


def _yield_to_script(defaults: set[str]) -> None:
    """Unset a default when the script makes the same setting under a name of lower precedence."""
    putenv = os.putenv

    def watched(name: Any, value: Any, /) -> None:
        putenv(name, value)
        ours = _TAKES_PRECEDENCE.get(os.fsdecode(name))
        if ours in defaults and ours not in os.environ:
            os.unsetenv(ours)

    if not defaults.isdisjoint(_TAKES_PRECEDENCE.values()):
        os.putenv = watched  # `os.environ` calls it by this name


def hide_defaults() -> None:
    """Remove what a parent's probe set from `os.environ`, so that this script can set it too."""
    for pair in os.environ.pop(_DEFAULTS, "").split():
        name, _, value = pair.partition("=")
        if os.environ.get(name) == value:
            del os.environ[name]


def _nccl_conf_sets_debug() -> bool:
    import pwd

    homes = [os.environ.get("HOME", "")]
    try:  # noqa: SIM105
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)  # NCCL itself looks here
    except KeyError:
        pass
    named = os.environ.get("NCCL_CONF_FILE")
    for path in [
        *([named] if named else [home + "/.nccl.conf" for home in homes]),
        "/etc/nccl.conf",
    ]:
        try:
            with open(path, "rb") as file:
                if any(line.startswith(b"NCCL_DEBUG=") for line in file):
                    return True
        except OSError:
            continue
    return False
