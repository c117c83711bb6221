"""Work out which job a wrapper belongs to, from its command and its environment."""

from __future__ import annotations

import contextlib
import hashlib
import ipaddress
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from firstfault.launch.commands.launch import Launch
from firstfault.launch.commands.reader import COMMAND_LINE, read_launch
from firstfault.launch.commands.wrappers import CONTAINERS, MPI
from firstfault.probe.environment import scheduled_as
from firstfault.run.options import JobName, Peers

_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_TASK_NUMBERS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_MPI_JOBS = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PALS_APID")
_PLACES = ("RANK", "LOCAL_RANK", "NODE_RANK", *_TASK_NUMBERS)
_ARRAY_IDS = ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")
_NO_LAUNCHER = ("python", "other")


def name_job(command: Sequence[str], environment: Mapping[str, str]) -> JobName:
    """The job's default folder name, and the facts that tell its wrappers from another job's."""
    try:
        launch = read_launch(command, environment)
    except Exception:  # a command that we cannot read must still run
        launch = Launch("other")
    # `env`, a script or a container's options may set more variables.
    variables = {
        **environment,
        **{name: word.text for name, word in launch.environment.items() if word.known},
    }
    scheduled = "-".join(scheduled_as(environment) or ())
    step = _step(environment)
    number = next((environment[name] for name in _TASK_NUMBERS if name in environment), None)
    task = _as_name(f"task-{number}") if step and number else None
    peers = _peers(launch, variables)
    rendezvous = None
    if peers != "none" and not (launch.starts_other_nodes or launch.wrapper("srun", *MPI)):
        rendezvous = step or _address(launch, variables)
    parts = [scheduled, *([step, task] if peers == "none" else [rendezvous])]
    container = launch.wrapper(*CONTAINERS)
    array = [environment.get(name, "") for name in _ARRAY_IDS]
    return JobName(
        name=_as_name("-".join(filter(None, parts)) or time.strftime("%Y%m%d-%H%M%S")),
        shared=rendezvous is not None,
        key=f"{scheduled}.{environment.get('SLURM_RESTART_COUNT', 0)}" if scheduled else "",
        container=container and container.name,
        peers=peers,
        # One launcher's job may be made of several steps.
        marks=_marks(launch, None if peers == "declared" else step),
        place=_place(launch, variables, peers),
        task=task,
        is_first=not launch.node_rank and all(variables.get(name, "0") == "0" for name in _PLACES),
        array_task="_".join(array) if all(array) else None,
    )


def _peers(launch: Launch, variables: Mapping[str, str]) -> Peers:
    """Whether the launch rules out other wrappers in this job, declares them, or does not tell."""
    if launch.launcher in _NO_LAUNCHER:
        several = variables.get("WORLD_SIZE", "1") not in ("", "1")
        return "declared" if several and variables.get("MASTER_ADDR") else "possible"
    if (launch.nodes or 1) > 1:
        return "declared"
    # A script may hold other launches too, and accelerate may hand one process over to MPI.
    is_typed = launch.span is not None and launch.span.source.name == COMMAND_LINE
    makes_own_group = launch.launcher != "accelerate" or (launch.processes_per_node or 1) > 1
    return "none" if launch.nodes == 1 and is_typed and makes_own_group else "possible"


def _step(environment: Mapping[str, str]) -> str | None:
    """The srun step or MPI job that has started this wrapper as one of several tasks."""
    if all(environment.get(name, "1") in ("", "1") for name in _TASK_COUNTS):
        return None
    step = environment.get("SLURM_STEP_ID")
    job = next((environment[name] for name in _MPI_JOBS if name in environment), "tasks")
    return f"step{step}" if step and environment.get("SLURM_STEP_NUM_TASKS") != "1" else job


def _address(launch: Launch, variables: Mapping[str, str]) -> str | None:
    """The address at which the job's nodes meet, if there may be several."""
    place = launch.rendezvous
    if (launch.nodes or 1) > 1 and place.host:
        label = place.id if place.id not in (None, "none") else None
        return "-".join(str(part) for part in (place.host, place.port, label) if part)
    several = variables.get("WORLD_SIZE", "1") not in ("", "1") or "NODE_RANK" in variables
    if several and variables.get("MASTER_ADDR"):
        return f"{variables['MASTER_ADDR']}-{variables.get('MASTER_PORT', 29500)}"
    return None


def _marks(launch: Launch, step: str | None) -> dict[str, str]:
    """Digests of the facts that all wrappers of one job have in common, by kind."""
    place = launch.rendezvous
    facts = {"step": step, "port": place.port, "id": place.id, "nodes": launch.nodes}
    if place.host:
        facts.update([_host_mark(place.host)])
    return {kind: _digest(value) for kind, value in facts.items() if value}


def _host_mark(host: str) -> tuple[str, str]:
    """The kind and value of a host. Nodes may call it by name, by address or `localhost`."""
    try:
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return "host", host.partition(".")[0].lower()
    if not (address.is_loopback or address.is_unspecified):
        return "address", str(address)
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return "loopback", f"{boot} {Path('/proc/self/ns/net').readlink()}"
    return "loopback", ""


def _place(launch: Launch, variables: Mapping[str, str], peers: Peers) -> str | None:
    """A digest of this wrapper's rank or node rank, which no other of its job on this host has."""
    numbers = [variables.get(name) for name in _PLACES]
    if launch.launcher not in _NO_LAUNCHER:
        if launch.node_rank is None:
            return None
        return _digest(launch.node_rank if peers == "declared" else numbers)
    arguments = [word.text for word in launch.script_words]
    if any(word.startswith("-") and "rank" in word for word in arguments):
        return _digest([numbers, arguments])
    return _digest(numbers) if launch.launcher == "python" or any(numbers) else None


def _digest(value: object) -> str:
    """A short hash, since the run folder must keep neither the command nor the environment."""
    return hashlib.sha256(os.fsencode(repr(value))).hexdigest()[:8]


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text)[:120]
