"""A job as the rules see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from firstfault.launch.commands.launch import Launch, Wrapper
from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.schedulers import REPLICAS, TASK_STARTERS, Request, step_in
from firstfault.launch.commands.slurm import SrunStep, step_of
from firstfault.launch.configs.deepspeed import DeepSpeedConfig
from firstfault.launch.configs.settings import Settings
from firstfault.launch.project import Surroundings
from firstfault.launch.python.libraries import is_in_other_file, package
from firstfault.launch.python.modules import LocalModules
from firstfault.launch.python.values import Call, TrainingScript
from firstfault.launch.text import SourceText, Span, Word, span_of

NO_LAUNCH = Launch("other", options=ParsedOptions(complete=False))


@dataclass
class JobSpec:
    """A launch, with the Slurm request, the configs and the training script that belong to it."""

    launch: Launch = NO_LAUNCH
    allocation: ParsedOptions | None = None  # what its batch script or manifest asks for
    has_other_launches: bool = False  # its shell script may start launchers on the other nodes
    has_peers: bool = False  # the files of its other nodes were given too
    on_some_tasks: bool = False  # only some of srun's tasks run it
    is_auxiliary: bool = False  # another launch of its shell script spans the nodes
    is_config_alone: bool = False  # an accelerate config that no command names
    surroundings: Surroundings = field(default_factory=Surroundings)
    script: TrainingScript | None = None
    is_script_sure: bool = False  # it is the file that the launch names, and no namesake
    modules: LocalModules | None = None  # None if it is unknown where its imports are looked for
    arguments: Call | None = None  # its TrainingArguments, if it has exactly one
    deepspeed: DeepSpeedConfig | None = None
    settings: Settings = field(default_factory=Settings)  # those of a training framework
    folders: tuple[Path, ...] = ()  # empty when nothing may be read from disk
    written: dict[str, SourceText | None] = field(default_factory=dict)  # by its shell script
    sources: set[SourceText] = field(default_factory=set)

    @property
    def calls(self) -> list[Call]:
        return self.script.calls if self.script else []

    @property
    def code(self) -> str:
        """The text of the training script, or nothing if it was not read."""
        return self.script.source.text if self.script else ""

    def other_code_may(self, pattern: str, before: Call | None = None) -> bool:
        """Whether code outside the script may match `pattern`: it does, or it was not read."""
        modules = self.modules or LocalModules()
        calls = filter(is_in_other_file, self.calls[: before.order if before else None])
        read = modules.homes if modules.is_whole else {}
        return modules.mention(pattern) or any(package(call.name) not in read for call in calls)

    def calls_to(self, *methods: str) -> list[Call]:
        return self.script.calls_to(*methods) if self.script else []

    def span_of(self, what: str) -> Span | None:
        """Where the launch gives `what`: nodes, processes, node_rank, host, port or id."""
        return span_of(self.launch.words.get(what))

    @property
    def size_span(self) -> Span | None:
        """The setting that makes it a job of several processes."""
        tasks = self.step.tasks_per_node if self.step else None
        return self.span_of("processes") or self.span_of("nodes") or (tasks.span if tasks else None)

    @property
    def environment(self) -> dict[str, Word]:
        """The variables of a rank: the launcher's, and those that the script sets itself."""
        own = self.script.variables.items() if self.script else ()
        texts = {n: Word.of(v.constant, v.span) for n, v in own if isinstance(v.constant, str)}
        return {**self.launch.environment, **texts}

    @property
    def scheduler(self) -> str:
        """The name of what gives the job its nodes."""
        return self.allocation.scheduler if isinstance(self.allocation, Request) else "Slurm"

    @property
    def starter(self) -> Wrapper | None:
        """What starts the launch on the job's nodes: srun, or its like under another scheduler."""
        launch = self.launch
        if self.scheduler == "Slurm" or launch.wrapper("srun"):
            return launch.wrapper("srun")
        if replicas := launch.wrapper(REPLICAS):
            return None if launch.wrapper(*TASK_STARTERS, "ssh", "pdsh") else replicas
        return launch.wrapper(*TASK_STARTERS)

    @property
    def starter_name(self) -> str | None:
        name = self.starter.name if self.starter else None
        return self.scheduler if name == REPLICAS else name

    @cached_property
    def step(self) -> SrunStep | None:
        """What the `starter` starts."""
        srun = self.starter
        if srun and self.on_some_tasks:
            return SrunStep(None, None, None, None)
        if srun and srun.name != "srun" and isinstance(self.allocation, Request):
            return step_in(self.allocation, srun)
        return step_of(srun.options, self.allocation, self.launch.environment) if srun else None

    @property
    def has_several_processes(self) -> bool | None:
        """Whether it has more than one rank, or None if that cannot be known."""
        launch = self.launch
        if launch.world_size is not None:
            return launch.world_size > 1
        return (launch.min_nodes or 0) > 1 or (launch.processes_per_node or 0) > 1 or None

    @property
    def shares_node(self) -> bool | None:
        """Whether a node runs more than one rank, or None if that cannot be known."""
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
        """1 or 2 where accelerate's settings choose FSDP, and otherwise None."""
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
    def engine_span(self) -> Span | None:
        """The setting that turns FSDP or ZeRO on."""
        launch = self.launch
        stage = self.deepspeed.root.get("zero_optimization.stage") if self.deepspeed else None
        places = (
            stage.span if stage else None,
            launch.options.span("zero_stage") if launch.engine == "DEEPSPEED" else None,
            launch.options.span("use_fsdp") or launch.options.span("use_deepspeed"),
            launch.options.span("distributed_type"),
            self.arguments.span_of("fsdp") if self.arguments else None,
        )
        return next(filter(None, places), None)
