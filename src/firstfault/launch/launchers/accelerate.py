"""`accelerate launch`, after accelerate's commands/launch.py and utils/launch.py."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from firstfault.launch.description import Launch, Rendezvous
from firstfault.launch.formats.accelerate_config import AccelerateConfig, read_accelerate_config
from firstfault.launch.formats.document import MalformedError
from firstfault.launch.formats.hostfile import read_hostfile
from firstfault.launch.inputs.files import Files
from firstfault.launch.launchers.torchrun import STATIC_PORT, read_conf
from firstfault.launch.options import Grammar, Options, names, read_options
from firstfault.launch.text import Source, Word
from firstfault.model.errors import InputError

GRAMMAR = Grammar(
    valued=names(
        """config_file mixed_precision num_processes num_machines num_cpu_threads_per_process
        gpu_ids machine_rank main_process_ip main_process_port tee log_dir role rdzv_backend
        rdzv_conf max_restarts monitor_interval vm env main_training_function zero_stage
        gradient_accumulation_steps gradient_clipping zero3_init_flag zero3_save_16bit_model"""
    ),
    switches=names(
        """help quiet cpu multi_gpu tpu ipex enable_cpu_affinity dynamo_use_fullgraph
        dynamo_use_dynamic dynamo_use_regional_compilation use_deepspeed use_fsdp use_xpu
        use_parallelism_config use_megatron_lm use_mps_device same_network module no_python
        tpu_cluster no_tpu_cluster tpu_use_sudo downcast_bf16 fp8_use_autocast_during_eval debug
        fp16"""
    ),
    aliases={"h": "help", "q": "quiet", "m": "module", "t": "tee"},
    abbreviates=False,
    valued_prefixes=tuple(
        names("dynamo_ deepspeed_ offload_ fsdp_ megatron_lm_ fp8_ aws_ mpirun_ parallelism_")
    ),
)
ENGINE_FLAGS = {
    "cpu": "NO",
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
    "multi_gpu": "MULTI_GPU",
    "tpu": "XLA",
}
# These do not go through torchrun, so accelerate shares out no processes for them.
SINGLE_PROCESS_ENGINES = ("NO", "MULTI_CPU", "XLA", "TPU", "MPS")
# A config's value counts only where the flag's default is None, and these have another.
_NOT_TAKEN_FROM_CONFIG = ("rdzv_backend", "same_network")


def read_accelerate(launch: Launch, arguments: Sequence[Word], files: Files) -> Launch:
    options, script = read_options(arguments, GRAMMAR)
    source = _config_source(launch, options, files)
    config = None
    if source:
        with suppress(MalformedError, InputError):  # lint reports it when it reads that file
            config = read_accelerate_config(source)
    launch = replace(
        launch,
        is_module="module" in options,
        script_words=tuple(script),
        has_unseen_flags=not options.complete,
        config_source=source,
    )
    # With no file named, the default config of the machine that runs the job fills the gaps.
    if not config and ("config_file" in options or source or not _knows_home(launch)):
        if options.complete:
            options.values.setdefault("rdzv_backend", Word.of("static"))  # no config changes it
        options.complete = False
    return configured(launch, options, config, files)


def _knows_home(launch: Launch) -> bool:
    """Whether this is the real environment, in which the default config can be looked for."""
    home = launch.environment.get("HOME")
    return home is not None and home.known is not None and home.span is None


def _config_source(launch: Launch, options: Options, files: Files) -> Source | None:
    if "config_file" in options:
        named = files.named(options.values["config_file"], launch.folders)
        return named or (None if files.disk else files.accelerate_default)
    if files.accelerate_default and options.complete:
        return files.accelerate_default
    if "cpu" in options or not options.complete or not _knows_home(launch):
        return None
    cache = launch.variable("XDG_CACHE_HOME") or f"{launch.variable('HOME')}/.cache"
    path = Path(launch.variable("HF_HOME") or f"{cache}/huggingface")
    return files.find(str(path / "accelerate/default_config.yaml"), launch.folders, quiet=True)


def configured(
    launch: Launch, options: Options, config: AccelerateConfig | None, files: Files
) -> Launch:
    """The launch that these flags give, with `config` filling in what they leave out."""
    # Unseen flags could override any value of the file.
    settings = config.settings() if config and options.complete else {}
    for name, word in settings.items():
        if name not in _NOT_TAKEN_FROM_CONFIG:
            options.values.setdefault(name, word)
    engine = _engine(options, config)
    nodes, total = options.number("num_machines", 1), options.number("num_processes")
    each = total // nodes if total is not None and total >= 0 and nodes and nodes > 0 else None
    world_size = each * nodes if each is not None and nodes else None
    if nodes is None and total and total > 0:
        world_size = total
    if engine in SINGLE_PROCESS_ENGINES and "mpirun_hostfile" not in options:
        each, world_size = (1, 1) if engine == "NO" and nodes == 1 else (None, None)
    through_deepspeed = (
        engine == "DEEPSPEED"
        and nodes != 1
        and options.text("deepspeed_multinode_launcher", "pdsh") not in ("standard", None)
    )
    hosts = options.get("deepspeed_hostfile")
    hostfile = files.named(hosts, launch.folders) if through_deepspeed and hosts else None
    given = {
        "nodes": "num_machines",
        "processes": "num_processes",
        "node_rank": "machine_rank",
        "host": "main_process_ip",
        "port": "main_process_port",
    }
    return replace(
        launch,
        nodes=nodes,
        min_nodes=nodes,
        processes_per_node=each,
        world_size=world_size,
        node_rank=options.number("machine_rank", 0),
        rendezvous=Rendezvous(
            options.text("rdzv_backend", "static"),
            options.text("main_process_ip", "127.0.0.1" if nodes == 1 else None),
            options.number("main_process_port", STATIC_PORT),
            launch.variable("PET_RDZV_ID") or "none",
            read_conf(options),
        ),
        starts_other_nodes=through_deepspeed
        and options.text("deepspeed_multinode_launcher") != "nossh",
        options=options,
        words={key: options.values[name] for key, name in given.items() if name in options},
        accelerate=config,
        engine=engine,
        hostfile=read_hostfile(hostfile) if hostfile else None,
    )


def _engine(options: Options, config: AccelerateConfig | None) -> str | None:
    for flag, engine in ENGINE_FLAGS.items():
        if flag in options.flags:
            return engine
    kind = config.root.at("distributed_type") if config and options.complete else None
    return "NO" if kind is False else kind if isinstance(kind, str) else None  # YAML's bare NO
