"""Read the records of what an attempt ran on. Folders from before these records have none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from firstfault.probe.system.files import EARLY, PROVENANCE, names_in, read_json
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.attempt import AttemptState
from firstfault.read.typed import rebuild


@dataclass(frozen=True)
class ProcessSettings:
    """A process's variables, None where unset, and its soft limits."""

    variables: Mapping[str, str | None] = field(default_factory=dict)
    limits: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Checkout:
    """The script's git commit, and a digest of the uncommitted edits, which is empty with none."""

    commit: str
    edits: str


@dataclass(frozen=True)
class Record:
    """What one kind of node ran on. docs/run-folder.md describes the fields."""

    started: ProcessSettings = ProcessSettings()
    joined: ProcessSettings | None = None
    imported: Mapping[str, str] = field(default_factory=dict)
    installed: Mapping[str, str] = field(default_factory=dict)
    python: str = ""
    prefix: str = ""
    script: str = ""
    script_digest: str | None = None
    options: Mapping[str, str] = field(default_factory=dict)
    git: Checkout | None = None
    nccl: Mapping[str, str] = field(default_factory=dict)
    libraries: Mapping[str, str] = field(default_factory=dict)
    driver: str = ""
    kernel: str = ""
    gpus: tuple[str, ...] = ()
    cpus: int | None = None
    memory: int | None = None
    shm: int | None = None
    backend: str | None = None
    uses_rdma: bool | None = None
    rdma_ports: int | None = None


def records_of(state: AttemptState) -> list[tuple[Record, list[str]]]:
    """Each record that the attempt's nodes name, with their hosts."""
    hosts: dict[str, list[str]] = defaultdict(list)
    # A node that has only a launcher would make the job's nodes look unlike.
    names = [name for name, node in state.nodes.items() if node.ranks] or state.nodes
    for name in names:
        document = state.documents[name]
        if isinstance(saved := document.get("provenance"), str):
            hosts[f"{saved}.json"].append(str(document.get("host") or layout.host_of(name)))
    files = {name: each for each in state.folders for name in names_in(each / PROVENANCE)}
    if not hosts:
        hosts.update({name: [] for name in files if name.startswith(EARLY)})
    found = ((read_record(files[name], name), hosts[name]) for name in hosts if name in files)
    return [(record, own) for record, own in found if record]


def read_record(attempt: Path, name: str) -> Record | None:
    """The record in one file of an attempt's folder, or None if it is damaged."""
    with suppress(ValueError):
        return rebuild(Record, read_json(attempt / PROVENANCE / name))
    return None
