"""Work out rank 0 of a launch: its Python, its arguments, its variables and its folder."""

from __future__ import annotations

import itertools
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from firstfault.check.plan import MOST_HOSTS, expand_hosts
from firstfault.check.rehearsal.doubts import Doubt, NoRehearsalError
from firstfault.check.rehearsal.launchers import LOOPBACK, given_by
from firstfault.check.rehearsal.lifting import LiftedLaunch, lift, with_shell
from firstfault.check.rehearsal.scheduler import mpi_variables, srun_variables
from firstfault.check.rehearsal.shell import ShellResult, complete
from firstfault.launch.commands.launch import (
    SINGLE_PROCESS_ENGINES,
    Launch,
    is_for_cpu,
    is_loopback,
)
from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.reader import read_launch
from firstfault.launch.commands.slurm import SrunStep, step_of
from firstfault.launch.commands.wrappers import (
    CONTAINERS,
    ENVIRONMENT_MANAGERS,
    PYTHON,
    REMOTE,
    UNKNOWN_WRAPPER,
)
from firstfault.model.report import Frame, Skipped

USUAL_GPUS = 8  # on a node, where nothing tells


class MissingProgramError(Exception):
    """The launch's first program is not installed. The arguments are its name and our doubts."""


@dataclass(frozen=True)
class FirstRank:
    """Rank 0, as its launcher would start it."""

    name: str  # of its script
    launched_at: Frame | None  # in a job script
    python: tuple[str, ...]  # a command
    arguments: tuple[str, ...]  # Python's
    environment: Mapping[str, str]  # the launcher's own
    variables: Mapping[str, str]  # what the launcher adds
    folder: Path
    new_folders: tuple[Path, ...]  # that its job script makes for it
    gpus: int  # how many it is told that it has
    is_gpu_count_known: bool
    hosts: frozenset[str]  # the launch's, which it must not contact
    ports: frozenset[int]
    is_legacy_launch: bool  # it gets `--local-rank`, which torch 1 spells with an underscore
    doubts: tuple[Doubt, ...]
    skipped: tuple[Skipped, ...]


def first_rank(
    command: Sequence[str],
    environment: Mapping[str, str],
    folder: Path,
    scratch: Path,
    deadline: float,
    is_inner: bool = False,
) -> FirstRank:
    """Rank 0 of the launch that `command` would start. Raises `NoRehearsalError`.

    `is_inner` says that the command is what a launcher starts under `--no-python`.
    """
    lifted = lift(with_shell(command, folder), environment, folder)
    launch = lifted.traced.launch
    _refuse_if_elsewhere(launch)
    shell = complete(lifted, environment, folder, scratch, deadline)
    if not launch.script_words:
        raise NoRehearsalError("the launch names no script")
    if not (script := shell.sure_text(launch.script_words[0])):
        raise NoRehearsalError("the path of its script is known only when the job runs")
    words = tuple(shell.arguments(launch.script_words[1:]))
    srun = launch.wrapper("srun")
    step = step_of(srun.options, lifted.traced.allocation, launch.environment) if srun else None
    gpus = _gpu_count(launch, lifted, shell.variables)
    nodes, each = _sizes(launch, step, gpus, shell.doubts)
    variables = _task_variables(launch, step, nodes, each, shell.variables)
    if launch.has_launcher:
        given = given_by(launch, nodes, each, shell.variables | variables, shell.folder)
        variables, words = variables | given.variables, (*given.arguments, *words)
    elif shell.variables.get("MASTER_ADDR") or "MASTER_ADDR" in launch.environment:
        variables["MASTER_ADDR"] = LOOPBACK
    hosts, ports = _addresses(launch, environment, shell.variables | variables)
    on_cpu = is_for_cpu(launch) or shell.variables.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    count = 0 if on_cpu else gpus or max(USUAL_GPUS, each)
    if "no_python" in launch.options:
        if is_inner or launch.wrapper(*ENVIRONMENT_MANAGERS):
            raise NoRehearsalError(f"{script} cannot be followed to its Python")
        inherited = shell.variables | variables
        inner = first_rank([script, *words], inherited, shell.folder, scratch, deadline, True)
        return replace(
            inner,
            new_folders=(*shell.new_folders, *inner.new_folders),
            gpus=count,
            is_gpu_count_known=bool(gpus),
            hosts=inner.hosts | hosts,
            ports=inner.ports | ports,
            doubts=(*shell.doubts, *inner.doubts),
            skipped=(*lifted.skipped, *inner.skipped),
        )
    python, span = _python(lifted, shell), launch.span
    if not (launch.has_launcher or launch.python) and "/" not in script:
        script = shutil.which(script, path=shell.variables.get("PATH")) or script
    return FirstRank(
        name=script if launch.is_module else Path(script).name,
        launched_at=Frame(span.source.name, span.line, "") if span and span.line else None,
        python=python,
        arguments=(*(["-m"] if launch.is_module else []), script, *words),
        environment=shell.variables,
        variables=variables,
        folder=shell.folder,
        new_folders=tuple(shell.new_folders),
        gpus=count,
        is_gpu_count_known=bool(gpus),
        hosts=hosts,
        ports=ports,
        is_legacy_launch=launch.launcher == "torch.distributed.launch"
        and "use_env" not in launch.options,
        doubts=tuple(dict.fromkeys(shell.doubts)),
        skipped=lifted.skipped,
    )


def _refuse_if_elsewhere(launch: Launch) -> None:
    srun = launch.wrapper("srun")
    in_image = srun and any(name.startswith("container") for name in srun.options.values)
    if in_image or launch.wrapper(*CONTAINERS):
        raise NoRehearsalError("its Python is in a container; run the rehearsal inside that")
    if (unknown := launch.wrapper(UNKNOWN_WRAPPER)) and unknown.span:
        why = f"what {unknown.span.text} does to the launch is not known"
        raise NoRehearsalError(f"{why}; put `firstfault check --rehearse --` after it")
    if remote := launch.wrapper(*REMOTE):
        raise NoRehearsalError(
            f"{remote.name} starts it on another host; rehearse the command there"
        )


def _python(lifted: LiftedLaunch, shell: ShellResult) -> tuple[str, ...]:
    """The command that starts the job's Python."""
    launch, spans = lifted.traced.launch, [word.span for word in lifted.words]
    own = spans.index(launch.span) if launch.span in spans else None
    if manager := launch.wrapper(*ENVIRONMENT_MANAGERS):
        if own is None or manager.span not in spans:
            raise NoRehearsalError(f"put `firstfault check` inside {manager.name}'s command")
        return (*shell.arguments(lifted.words[spans.index(manager.span) : own]), "python")
    program = launch.python or launch.program
    program = program or (shell.text_of(lifted.words[own], "python") if own is not None else "")
    if python := read_launch([program], shell.variables, shell.folder).python:
        return (python,)
    path = shell.variables.get("PATH")
    found = shutil.which(str(shell.folder / program) if "/" in program else program, path=path)
    if not (found or program.endswith(".py") or (shell.folder / program).is_file()):
        raise MissingProgramError(program, shell.doubts)
    # pyenv's launchers are shell scripts, and have their Python beside them.
    places = os.pathsep.join(filter(None, [found and str(Path(found).parent), path]))
    beside = shutil.which("python", path=places) or shutil.which("python3", path=places)
    if not beside or not (launch.launcher != "other" or PYTHON.fullmatch(program)):
        raise NoRehearsalError(f"{program} is neither a launcher that we know nor a Python script")
    return (beside,)


def _gpu_count(launch: Launch, lifted: LiftedLaunch, variables: Mapping[str, str]) -> int | None:
    """The number of GPUs that rank 0 would see, if the launch tells."""
    if visible := variables.get("CUDA_VISIBLE_DEVICES"):
        return visible.count(",") + 1
    srun = launch.wrapper("srun")
    step = step_of(srun.options if srun else ParsedOptions(), lifted.traced.allocation, {})
    asked = step.gpus_per_task or step.gpus_per_node
    return asked.value if asked else launch.processes_per_node if launch.has_launcher else None


def _sizes(
    launch: Launch, step: SrunStep | None, gpus: int | None, doubts: list[Doubt]
) -> tuple[int, int]:
    """The number of nodes, and of ranks on each. Adds a doubt if that is a guess."""
    is_alone = not (launch.has_launcher or launch.wrapper("srun", "mpirun"))
    if is_alone or (launch.engine in SINGLE_PROCESS_ENGINES and not launch.world_size):
        return max(launch.nodes or 1, 1), 1
    nodes = max(launch.nodes or (step.nodes.value if step and step.nodes else 1), 1)
    each = launch.processes_per_node or (launch.world_size or 0) // nodes
    if each < 1:
        each = (gpus or USUAL_GPUS) if launch.has_launcher else 1
    if not launch.world_size and not (launch.nodes and launch.nodes == launch.min_nodes and gpus):
        why = f"the launch leaves it open, so it was taken to be {nodes * each}"
        doubts.append(Doubt("numbers", "the number of ranks", why))
    return nodes, each


def _task_variables(
    launch: Launch, step: SrunStep | None, nodes: int, each: int, inherited: Mapping[str, str]
) -> dict[str, str]:
    """What srun or mpirun sets. Around a launcher, it usually starts one task on each node."""
    if launch.has_launcher:
        each = step.tasks_per_node.value if step and step.tasks_per_node else 1
    variables: dict[str, str] = {}
    if srun := launch.wrapper("srun"):
        variables |= srun_variables(srun.options, nodes, each, inherited)
    return variables | (mpi_variables(nodes, each) if launch.wrapper("mpirun") else {})


def _addresses(
    launch: Launch, ours: Mapping[str, str], variables: Mapping[str, str]
) -> tuple[frozenset[str], frozenset[int]]:
    """The launch's other hosts, and the ports at which its nodes would meet."""
    lists = [launch.rendezvous.host, launch.variable("MASTER_ADDR"), ours.get("SLURM_JOB_NODELIST")]
    for wrapper in launch.wrappers:
        lists += [wrapper.options.text("nodelist")]
        lists += [re.sub(r":\d+", "", wrapper.options.text("hosts") or "")]
    listed = itertools.islice(expand_hosts(",".join(filter(None, lists))), MOST_HOSTS)
    hosts = {*listed, *(launch.hostfile.slots if launch.hostfile else ())}
    port = variables.get("MASTER_PORT", "")
    ports = {launch.rendezvous.port, int(port) if port.isdecimal() else None}
    others = frozenset(host.lower() for host in hosts if not is_loopback(host))
    return others, frozenset(filter(None, ports))
