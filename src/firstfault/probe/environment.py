"""What the environment says of this process, and the two settings that we add to it."""

from __future__ import annotations

import os

TYPE_CHECKING = False  # this module loads in every process, so it spares them `typing`
if TYPE_CHECKING:
    from collections.abc import Mapping

_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
CLAIM = "FIRSTFAULT_CLAIM"
_DEFAULTS = "FIRSTFAULT_DEFAULTS"
_BUFFER_SIZE, _OLD_BUFFER_SIZE = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"


def _number(variables: Mapping[str, str], *names: str) -> int | None:
    """The value of the first variable that holds one."""
    # A batch script has SLURM_PROCID=0 too, though it is no task.
    is_task = "SLURM_STEP_ID" in variables
    values = (variables.get(name, "") for name in names if is_task or not name.startswith("SLURM"))
    return next((int(value) for value in values if value.isdecimal()), None)


def identity(
    variables: Mapping[str, str] = os.environ,
) -> tuple[int | None, int | None, int | None]:
    """Rank, local rank and world size."""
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


def _fingerprint() -> str:
    names = (*_RANK, *_LOCAL_RANK, *_WORLD_SIZE, "TORCHELASTIC_RUN_ID")
    return ",".join(os.environ.get(name, "") for name in names)


def claim() -> None:
    """Let children know that the rank in their environment is ours, unless it is changed."""
    os.environ[CLAIM] = _fingerprint()


def is_inherited() -> bool:
    return os.environ.get(CLAIM) == _fingerprint()


def setting() -> str | None:
    if "SLURM_JOB_ID" in os.environ:
        return "slurm"
    return "kubernetes" if "KUBERNETES_SERVICE_HOST" in os.environ else None


def set_defaults(torch_version: str) -> None:
    """Set for C code alone, so that `os.environ.setdefault` in the script still wins."""
    defaults = {}
    if "NCCL_DEBUG" not in os.environ and not _nccl_conf_sets_debug():
        defaults["NCCL_DEBUG"] = "WARN"
    if _BUFFER_SIZE not in os.environ and _OLD_BUFFER_SIZE not in os.environ:
        release = tuple(int(part) for part in torch_version.split(".")[:2] if part.isdecimal())
        # From 2.8 on, the old name draws a warning from every rank.
        defaults[_OLD_BUFFER_SIZE if (0,) < release < (2, 8) else _BUFFER_SIZE] = "2000"
    for name, value in defaults.items():
        os.putenv(name, value)
    os.putenv(_DEFAULTS, " ".join(f"{name}={value}" for name, value in defaults.items()))


def hide_defaults() -> None:
    """Forget what a parent's probe set, so that this script too can choose otherwise."""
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
