"""A launch, as its command line, environment and config files describe it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from firstfault.launch.formats.hostfile import Hostfile
from firstfault.launch.options import Options
from firstfault.launch.text import Source, Span, Word, known

if TYPE_CHECKING:
    from firstfault.launch.formats.accelerate_config import AccelerateConfig

Launcher = Literal[
    "torchrun", "torch.distributed.launch", "accelerate", "deepspeed", "python", "other"
]


class Wrapper(NamedTuple):
    """A program that starts the rest of the command: srun, mpirun, env, apptainer and so on."""

    name: str
    options: Options
    span: Span | None


class Rendezvous(NamedTuple):
    """Where the launchers of all nodes meet. None is unknown; port 0 is any free one."""

    backend: str | None = None
    host: str | None = None
    port: int | None = None
    id: str | None = None
    conf: Mapping[str, str] = {}


@dataclass(frozen=True)
class Launch:
    """None means that the value cannot be known. Defaults are the launcher's own."""

    launcher: Launcher
    nodes: int | None = None  # the most, for `--nnodes MIN:MAX`
    min_nodes: int | None = None
    processes_per_node: int | None = None  # None too for `auto` and `gpu`
    world_size: int | None = None
    node_rank: int | None = None
    rendezvous: Rendezvous = field(default_factory=Rendezvous)
    hosts: Mapping[str, int] = field(default_factory=dict)  # a hostfile's hosts and processes
    starts_other_nodes: bool = False  # run once, it reaches the other nodes itself (pdsh)
    python: str | None = None
    program: str | None = None  # the launcher's own executable, as it was typed
    script: str | None = None
    is_module: bool = False
    script_words: tuple[Word, ...] = ()  # the script, then its arguments
    wrappers: tuple[Wrapper, ...] = ()  # outermost first
    environment: Mapping[str, Word] = field(default_factory=dict)
    folders: tuple[Path, ...] = ()  # where its relative paths may start, likeliest first
    span: Span | None = None  # the launcher's name
    options: Options = field(default_factory=Options)  # its flags, with PET_* and config values
    # Where nodes, processes, node_rank, host, port and id were given, if they were.
    words: Mapping[str, Word] = field(default_factory=dict)
    has_unseen_flags: bool = False  # in accelerate's command; `options` also lacks unseen configs
    config_source: Source | None = None  # accelerate's file, even if it is malformed
    accelerate: AccelerateConfig | None = None
    engine: str | None = None  # accelerate's distributed type: "FSDP", "DEEPSPEED", "NO", ...
    hostfile: Hostfile | None = None

    def variable(self, name: str) -> str | None:
        """A variable of the launcher's environment, after `env` and the like."""
        return known(self.environment.get(name))

    def wrapper(self, *names: str) -> Wrapper | None:
        return next((wrapper for wrapper in self.wrappers if wrapper.name in names), None)
