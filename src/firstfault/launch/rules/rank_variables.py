"""Rules for the variables that a script needs from its launcher, and that nothing sets."""

from __future__ import annotations

import re
from collections.abc import Iterator

from firstfault.launch.commands.options import word_set
from firstfault.launch.commands.wrappers import CONTAINERS, REMOTE, UNKNOWN_WRAPPER
from firstfault.launch.job import JobSpec
from firstfault.launch.python.libraries import READ_VARIABLE
from firstfault.launch.python.values import Call
from firstfault.launch.rules.problem import Problems, error, warning
from firstfault.launch.text import slip_of

_COMMON = word_set("RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT")
# From torchelastic's local_elastic_agent.py, and DeepSpeed's launcher/launch.py.
_TORCHRUN = _COMMON | word_set(
    """GROUP_RANK GROUP_WORLD_SIZE LOCAL_WORLD_SIZE ROLE_NAME ROLE_RANK ROLE_WORLD_SIZE
    TORCHELASTIC_RUN_ID TORCHELASTIC_RESTART_COUNT TORCHELASTIC_MAX_RESTARTS"""
)
_DEEPSPEED = _COMMON | word_set("CROSS_RANK CROSS_SIZE LOCAL_SIZE")
_MPI = word_set(
    """OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK
    OMPI_COMM_WORLD_LOCAL_SIZE"""
)
_SLURM = word_set("SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURM_NTASKS SLURM_NNODES")
# Scripts expect these of torchrun, and only some platforms set them.
_EXPECTED = word_set("NODE_RANK GLOBAL_RANK")
_NAMES = _TORCHRUN | _DEEPSPEED | _MPI | _SLURM | _EXPECTED
_SETS_ANY = r"environ\[[^]'\"]*\] *=[^=]|environ\.update|environ *\|=|putenv|load_dotenv"
# These work out the rank from MPI's or Slurm's variables, and export it.
_EXPORTERS = ("init_distributed", "initialize", "Accelerator", "PartialState", "Trainer", "Fabric")


def _provided(job: JobSpec) -> frozenset[str] | None:
    """The variables that the launch gives each rank, or None if they cannot be known."""
    launch, srun = job.launch, job.launch.wrapper("srun")
    if launch.launcher == "other" or launch.wrapper(UNKNOWN_WRAPPER, "docker", "podman", *REMOTE):
        return None
    if srun and ("task_prolog" in srun.options or not srun.options.complete):
        return None
    by_launcher = {"python": frozenset[str](), "deepspeed": _DEEPSPEED}
    own = by_launcher.get(launch.launcher, _TORCHRUN)
    if launch.launcher == "accelerate" or "launcher" in launch.options:  # it may start others
        own = _TORCHRUN | _DEEPSPEED | _MPI
    return own.union(_SLURM, _MPI if launch.wrapper("mpirun") else (), launch.environment)


def _may_be_set(name: str, job: JobSpec, before: Call) -> bool:
    """Whether the script, or code that it runs before that call, may set the variable."""
    sets = rf"""{_SETS_ANY}|["']{name}["']\] *=[^=]|setdefault\(\s*["']{name}["']"""
    is_exported = any(call.method in _EXPORTERS for call in job.calls[: before.order])
    if job.launch.wrapper(*CONTAINERS) and job.launch.span:  # as by `--env RANK=...`
        is_exported |= bool(re.search(f"{name}=|--env-file", job.launch.span.source.text))
    return is_exported or bool(re.search(sets, job.code)) or job.other_code_may(sets, before)


def _has_known_environment(job: JobSpec) -> bool:
    """Whether no platform around the launch is likely to set a rank's variables."""
    is_typed = bool(job.launch.span and job.launch.span.line is None)
    is_in_slurm = job.launch.wrapper("srun") or (job.allocation and job.scheduler == "Slurm")
    is_started = is_typed or is_in_slurm or job.launch.wrapper("mpirun")
    return bool(is_started) and not job.surroundings.has_unseen_variables


def _reads(job: JobSpec) -> Iterator[tuple[str, Call, bool]]:
    """Each variable that the script surely reads, the call, and whether it raises without it."""
    for call in job.calls:
        is_read = call.name in (READ_VARIABLE, "os.getenv", "os.environ.get") and call.arguments
        name = call.arguments[0].constant if is_read else None
        if isinstance(name, str) and name.isidentifier() and call.surely_runs and call.span:
            is_converted = job.code.endswith("int(", 0, call.span.start)
            has_default = call.arguments[1:] or call.keywords
            yield name, call, call.name == READ_VARIABLE or (is_converted and not has_default)


def misspelt_variables(job: JobSpec) -> Problems:
    """Find a variable that the script reads, and that is one slip away from a launcher's."""
    for name, call, raises in _reads(job) if job.launch.launcher != "other" else ():
        meant = slip_of(name, _NAMES) if name not in {*_NAMES, *job.launch.environment} else None
        # One that is read beside the right one is another platform's.
        is_extra = not raises and re.search(f"[\"']{meant}[\"']", job.code)
        if meant and not is_extra and not _may_be_set(name, job, call):
            written, values = call.arguments[0].span, {"name": name, "meant": meant}
            right = written and written.text.replace(name, meant)
            wording = "launcher-variable-missing/misspelt"
            yield error(wording, written, suggest=right, certain=raises, **values)


def unset_variables(job: JobSpec) -> Problems:
    """Find a variable that the script needs, and that only another launcher would set."""
    provided, launch = _provided(job), job.launch
    # A script that looks whether it has a launcher may leave before it reads the rest.
    looks_first = re.search(
        r"""in os\.environ|if .*(?:\.get|getenv)\(["']\w*(?:RANK|SIZE)""", job.code
    )
    if provided is None or looks_first or job.surroundings.has_unseen_variables:
        return
    for name, call, raises in _reads(job):
        if name not in _NAMES - provided or _may_be_set(name, job, call):
            continue
        spans, starter = (call.span, launch.span), launch.wrapper("srun", "mpirun")
        if (
            raises
            and launch.has_launcher
            and (name not in _EXPECTED or _has_known_environment(job))
        ):
            wording = "launcher-variable-missing/other-launcher"
            yield error(wording, *spans, name=name, launcher=launch.launcher)
        elif launch.has_launcher or not _has_known_environment(job):
            continue
        elif raises:
            values = {"name": name, "launcher": starter.name if starter else "python"}
            yield error(
                "launcher-variable-missing/not-set", *spans, certain=not _has_hooks(job), **values
            )
        elif name == "RANK" and starter and job.has_several_processes and _knows_only_torchrun(job):
            yield warning("launcher-variable-missing/default", *spans, launcher=starter.name)
        else:
            continue
        return


def _knows_only_torchrun(job: JobSpec) -> bool:
    others = "SLURM_|PMI_|mpi4py"
    is_joined = any(call.surely_runs for call in job.calls_to("init_process_group"))
    return is_joined and not re.search(others, job.code) and not job.other_code_may(others)


def _has_hooks(job: JobSpec) -> bool:
    """Whether it runs in a container of Slurm's, where a site's hook may export the rank."""
    srun = job.launch.wrapper("srun")
    flags = [
        *(srun.options.values if srun else ()),
        *(job.allocation.values if job.allocation else ()),
    ]
    return any(flag.startswith(("container", "environment")) for flag in flags)


def no_launcher(job: JobSpec) -> Problems:
    """Find `init_process_group` in a job that starts the script with plain `python`."""
    provided = _provided(job)
    if provided is None or job.launch.launcher != "python" or not _has_known_environment(job):
        return
    for call in [] if any(unset_variables(job)) else job.calls_to("init_process_group")[:1]:
        if not call.surely_runs or not call.complete or call.constant("backend", "", 0) == "mpi":
            continue
        if "store" in call.keywords or call.constant("init_method", "env://", 1) != "env://":
            continue
        needed = [] if call.argument("rank", 4) else ["RANK"]
        needed += [] if call.argument("world_size", 3) else ["WORLD_SIZE"]
        for name in (*needed, "MASTER_ADDR", "MASTER_PORT"):
            if name not in provided and not _may_be_set(name, job, call):
                spans = call.span, job.launch.span
                yield warning("launcher-variable-missing/python", *spans, name=name)
                break


RULES = (misspelt_variables, unset_variables, no_launcher)
