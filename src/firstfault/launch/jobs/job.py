"""One job as a whole: a launch, with the configs and the script that it leads to."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from firstfault.launch.description import Launch
from firstfault.launch.formats.deepspeed_config import DeepSpeedConfig
from firstfault.launch.launchers.slurm import Step, step_of
from firstfault.launch.options import Options
from firstfault.launch.script.values import Call, Script
from firstfault.launch.text import Source, Span, Word, span_of

LAUNCHERS = ("torchrun", "torch.distributed.launch", "accelerate", "deepspeed")
NO_LAUNCH = Launch("other", options=Options(complete=False))


@dataclass
class Job:
    launch: Launch = NO_LAUNCH
    allocation: Options | None = None  # what its batch script asks Slurm for
    has_company: bool = False  # its script may start more launchers on the other nodes
    has_peers: bool = False  # the files of its other nodes were given too
    on_some_tasks: bool = False  # of those that srun starts
    is_side_step: bool = False  # another launch of its script is spread over the nodes
    is_config_alone: bool = False  # an accelerate config that no command names
    script: Script | None = None
    arguments: Call | None = None  # its TrainingArguments, if it has exactly one
    deepspeed: DeepSpeedConfig | None = None
    folders: tuple[Path, ...] = ()  # empty when nothing may be read from disk
    written: dict[str, Source | None] = field(default_factory=dict)  # by its shell script
    sources: set[Source] = field(default_factory=set)

    @property
    def calls(self) -> list[Call]:
        return self.script.calls if self.script else []

    def named(self, *methods: str) -> list[Call]:
        return self.script.named(*methods) if self.script else []

    def given(self, what: str) -> Span | None:
        """Where the launch gives its nodes, processes, node_rank, host, port or id."""
        return span_of(self.launch.words.get(what))

    @property
    def size_given(self) -> Span | None:
        """The line that makes it a job of several processes."""
        tasks = self.step.tasks_per_node if self.step else None
        return self.given("processes") or self.given("nodes") or (tasks.span if tasks else None)

    @property
    def has_launcher(self) -> bool:
        return self.launch.launcher in LAUNCHERS

    @property
    def environment(self) -> dict[str, Word]:
        """The variables of a rank: the launcher's, and those that the script sets itself."""
        own = self.script.variables.items() if self.script else ()
        texts = {n: Word.of(v.constant, v.span) for n, v in own if isinstance(v.constant, str)}
        return {**self.launch.environment, **texts}

    @cached_property
    def step(self) -> Step | None:
        """What the srun around the launcher starts."""
        srun = self.launch.wrapper("srun")
        if srun and self.on_some_tasks:
            return Step(None, None, None, None)
        return step_of(srun.options, self.allocation, self.launch.environment) if srun else None

    @property
    def has_several_processes(self) -> bool | None:
        launch = self.launch
        if launch.world_size is not None:
            return launch.world_size > 1
        return (launch.min_nodes or 0) > 1 or (launch.processes_per_node or 0) > 1 or None

    @property
    def shares_node(self) -> bool | None:
        """Whether a node runs more than one rank."""
        each = self.launch.processes_per_node
        if each is None and self.launch.nodes is None:
            return self.has_several_processes
        return None if each is None else each > 1

    @property
    def uses_fsdp(self) -> bool:
        setting = self.arguments.constant("fsdp", "") if self.arguments else ""
        return self.launch.engine == "FSDP" or (setting is not ... and bool(setting))

    @property
    def fsdp_version(self) -> int | None:
        is_set = self.launch.engine == "FSDP"
        return self.launch.options.number("fsdp_version", 1) if is_set else None

    @property
    def uses_deepspeed(self) -> bool:
        return self.launch.engine == "DEEPSPEED" or self.deepspeed is not None

    @property
    def zero_stage(self) -> int | None:
        if self.deepspeed:
            return self.deepspeed.stage
        is_set = self.launch.engine == "DEEPSPEED"
        return self.launch.options.number("zero_stage") if is_set else None

    @property
    def engine_given(self) -> Span | None:
        """The line that turns FSDP or ZeRO on."""
        launch = self.launch
        stage = self.deepspeed.root.get("zero_optimization.stage") if self.deepspeed else None
        places = (
            stage.span if stage else None,
            launch.options.span("zero_stage") if launch.engine == "DEEPSPEED" else None,
            launch.options.span("use_fsdp") or launch.options.span("use_deepspeed"),
            launch.options.span("distributed_type"),
            self.arguments.place("fsdp") if self.arguments else None,
        )
        return next(filter(None, places), None)
