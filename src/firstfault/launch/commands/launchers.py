"""What torchrun, `accelerate launch` and `deepspeed` make of their command lines.

This follows torch/distributed/run.py, accelerate's commands/launch.py and utils/launch.py, and
deepspeed/launcher/runner.py.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault.launch.commands.launch import SINGLE_PROCESS_ENGINES, Launch, Rendezvous
from firstfault.launch.commands.options import OptionGrammar, ParsedOptions, read_options, word_set
from firstfault.launch.configs.hostfile import read_host_filter, read_hostfile
from firstfault.launch.inputs import FileFinder
from firstfault.launch.text import SourceText, Word, known, number
from firstfault.model.errors import InputError

if TYPE_CHECKING:
    from firstfault.launch.configs.accelerate import AccelerateConfig

STATIC_PORT = 29500
C10D_PORT = 29400
DEFAULT_HOSTFILE = "/job/hostfile"
# The flags of current releases, and those that earlier ones had.
TORCHRUN = OptionGrammar(
    valued=word_set(
        """nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf max_restarts
        monitor_interval start_method event_log_handler role log_dir redirects tee
        local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters node_rank master_addr
        master_port local_addr logs_specs numa_binding signals_to_handle shutdown_timeout
        log_line_prefix_template print_completion"""
    ),
    switches=word_set("help standalone module no_python run_path virtual_local_rank"),
    aliases={"h": "help", "m": "module", "r": "redirects", "t": "tee"},
)
ACCELERATE = OptionGrammar(
    valued=word_set(
        """config_file mixed_precision num_processes num_machines num_cpu_threads_per_process
        gpu_ids machine_rank main_process_ip main_process_port tee log_dir role rdzv_backend
        rdzv_conf max_restarts monitor_interval vm env main_training_function zero_stage
        gradient_accumulation_steps gradient_clipping zero3_init_flag zero3_save_16bit_model"""
    ),
    switches=word_set(
        """help quiet cpu multi_gpu tpu ipex enable_cpu_affinity dynamo_use_fullgraph
        dynamo_use_dynamic dynamo_use_regional_compilation use_deepspeed use_fsdp use_xpu
        use_parallelism_config use_megatron_lm use_mps_device same_network module no_python
        tpu_cluster no_tpu_cluster tpu_use_sudo downcast_bf16 fp8_use_autocast_during_eval debug
        fp16"""
    ),
    aliases={"h": "help", "q": "quiet", "m": "module", "t": "tee"},
    abbreviates=False,
    valued_prefixes=tuple(
        word_set("dynamo_ deepspeed_ offload_ fsdp_ megatron_lm_ fp8_ aws_ mpirun_ parallelism_")
    ),
)
DEEPSPEED = OptionGrammar(
    valued=word_set(
        """hostfile include exclude num_nodes min_elastic_nodes max_elastic_nodes num_gpus
        master_port master_addr node_rank launcher launcher_args enable_each_rank_log autotuning
        bind_core_list ssh_port venv_script log_level comment account"""
    ),
    switches=word_set(
        """help module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid
        elastic_training bind_cores_to_rank quiet"""
    ),
    aliases={
        "h": "help",
        "H": "hostfile",
        "i": "include",
        "e": "exclude",
        "q": "quiet",
        "num_accelerators": "num_gpus",
    },
    dashes=False,
)
GRAMMARS = {
    "torchrun": TORCHRUN,
    "torch.distributed.launch": TORCHRUN._replace(switches=TORCHRUN.switches | {"use_env"}),
    "accelerate": ACCELERATE,
    "deepspeed": DEEPSPEED,
}
ENGINE_FLAGS = {
    "cpu": "NO",
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
    "multi_gpu": "MULTI_GPU",
    "tpu": "XLA",
}
# A config's value counts only where the flag's default is None, and these have another.
_NOT_TAKEN_FROM_CONFIG = ("rdzv_backend", "same_network")


def _read_arguments(
    arguments: Sequence[Word], grammar: OptionGrammar
) -> tuple[ParsedOptions, tuple[Word, ...]]:
    """A launcher's flags, and the script with the arguments that reach it."""
    options, script = read_options(arguments, grammar)
    if len(script) > 1 and script[1].text == "--":  # the launcher's argparse drops it
        del script[1]
    return options, tuple(script)


def read_torchrun(launch: Launch, arguments: Sequence[Word]) -> Launch:
    """`launch`, filled in from the arguments of torchrun or torch.distributed.launch."""
    options, script = _read_arguments(arguments, GRAMMARS[launch.launcher])
    _add_variables(options, launch.environment)
    least, most = _node_range(options)
    each = options.number("nproc_per_node", 1)
    rendezvous, words = _rendezvous(options, most)
    given = {"nodes": "nnodes", "processes": "nproc_per_node", "node_rank": "node_rank"}
    words |= {key: options.values[name] for key, name in given.items() if name in options}
    static = rendezvous.backend == "static" or most == 1
    return replace(
        launch,
        nodes=most,
        min_nodes=least,
        processes_per_node=each,
        world_size=most * each if most is not None and each is not None and most == least else None,
        node_rank=options.number("node_rank", 0) if static else None,
        rendezvous=rendezvous,
        python=launch.variable("PYTHON_EXEC") or launch.python,
        is_module="module" in options,
        script_words=script,
        options=options,
        words=words,
    )


def _add_variables(options: ParsedOptions, environment: Mapping[str, Word]) -> None:
    """Add the PET_* variables, which torchrun takes as the defaults of its flags."""
    for name in TORCHRUN.names:
        value = environment.get(f"PET_{name.upper()}")
        if value is None or name in options:
            continue
        if name in TORCHRUN.valued or value.number:
            options.values[name] = value
        elif value.known is None:
            options.complete = False


def _node_range(options: ParsedOptions) -> tuple[int | None, int | None]:
    word = options.get("nnodes")
    if word is None:
        return (1, 1) if options.complete else (None, None)
    least, most = word.partition(":")
    return least.number, (least if most is None else most).number


def _split_endpoint(endpoint: Word) -> tuple[Word, Word | None]:
    """The host and the port of `host`, `host:port` or `[v6]:port`."""
    at = -1 if endpoint.text.endswith("]") else endpoint.text.rfind(":")
    host = endpoint if at < 0 else endpoint.cut(0, at)
    if host.text.startswith("[") and host.text.endswith("]"):
        host = host.cut(1, -1)
    return host, None if at < 0 else endpoint.cut(at + 1)


def _rdzv_conf(options: ParsedOptions) -> dict[str, str]:
    pairs = (pair.partition("=") for pair in (options.text("rdzv_conf") or "").split(","))
    return {key.strip(): value.strip() for key, equals, value in pairs if equals}


def _rendezvous(options: ParsedOptions, nodes: int | None) -> tuple[Rendezvous, dict[str, Word]]:
    """torchrun's rendezvous, and the words that give its host, port and id."""
    conf = _rdzv_conf(options)
    backend, endpoint = options.text("rdzv_backend", "static"), options.get("rdzv_endpoint")
    if "standalone" in options:
        return Rendezvous("c10d", "localhost", 0, None, conf), {}
    host: Word | None = None
    port: Word | None = None
    default_host: str | None = None
    default_port: int | None = None
    if endpoint and endpoint.text:
        host, port = _split_endpoint(endpoint)
        default_port = C10D_PORT if backend == "c10d" and host.known else None
    elif backend == "c10d":
        default_host, default_port = ("localhost", C10D_PORT) if options.complete else (None, None)
    elif backend in ("static", None):
        host, port = options.get("master_addr"), options.get("master_port")
        # Recent releases take any free port for one node; earlier ones take 29500.
        if options.complete:
            default_host, default_port = "127.0.0.1", None if nodes == 1 else STATIC_PORT
    words = {"host": host, "port": port, "id": options.get("rdzv_id")}
    rendezvous = Rendezvous(
        backend,
        known(host) if host else default_host,
        number(port) if port else default_port,
        options.text("rdzv_id", "none"),
        conf,
    )
    return rendezvous, {key: word for key, word in words.items() if word}


def read_accelerate(launch: Launch, arguments: Sequence[Word], files: FileFinder) -> Launch:
    """`launch`, filled in from the arguments of `accelerate launch` and from its config."""
    # Imported here, so that `run` and `check` load PyYAML only for accelerate.
    from firstfault.launch.configs.accelerate import read_accelerate_config
    from firstfault.launch.configs.tree import MalformedError

    options, script = _read_arguments(arguments, ACCELERATE)
    source = _config_source(launch, options, files)
    config = None
    if source:
        with suppress(MalformedError, InputError):  # lint reports it when it reads that file
            config = read_accelerate_config(source)
    launch = replace(
        launch,
        is_module="module" in options,
        script_words=script,
        has_unseen_flags=not options.complete,
        config_source=source,
    )
    # With no file named, the default config of the machine that runs the job fills the gaps.
    if not config and ("config_file" in options or source or not _has_real_home(launch)):
        if options.complete:
            options.values.setdefault("rdzv_backend", Word.of("static"))  # no config changes it
        options.complete = False
    return apply_accelerate_config(launch, options, config, files)


def _has_real_home(launch: Launch) -> bool:
    """Whether this is the real environment, in which the default config can be looked for."""
    home = launch.environment.get("HOME")
    return home is not None and home.known is not None and home.span is None


def _config_source(launch: Launch, options: ParsedOptions, files: FileFinder) -> SourceText | None:
    """The config that accelerate would read, if it can be found."""
    if "config_file" in options:
        named = files.named(options.values["config_file"], launch.folders)
        return named or (None if files.disk else files.accelerate_default)
    if files.accelerate_default and options.complete:
        return files.accelerate_default
    if "cpu" in options or not options.complete or not _has_real_home(launch):
        return None
    cache = launch.variable("XDG_CACHE_HOME") or f"{launch.variable('HOME')}/.cache"
    path = Path(launch.variable("HF_HOME") or f"{cache}/huggingface")
    return files.find(str(path / "accelerate/default_config.yaml"), launch.folders, quiet=True)


def apply_accelerate_config(
    launch: Launch, options: ParsedOptions, config: AccelerateConfig | None, files: FileFinder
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
            _rdzv_conf(options),
        ),
        starts_other_nodes=through_deepspeed
        and options.text("deepspeed_multinode_launcher") != "nossh",
        options=options,
        words={key: options.values[name] for key, name in given.items() if name in options},
        accelerate=config,
        engine=engine,
        hostfile=read_hostfile(hostfile) if hostfile else None,
    )


def _engine(options: ParsedOptions, config: AccelerateConfig | None) -> str | None:
    """accelerate's distributed type, from a flag or else from the config."""
    for flag, engine in ENGINE_FLAGS.items():
        if flag in options.flags:
            return engine
    kind = config.root.at("distributed_type") if config and options.complete else None
    return "NO" if kind is False else kind if isinstance(kind, str) else None  # YAML's bare NO


def read_deepspeed(launch: Launch, arguments: Sequence[Word], files: FileFinder) -> Launch:
    """`launch`, filled in from the arguments of `deepspeed` and from its hostfile."""
    options, script = _read_arguments(arguments, DEEPSPEED)
    if "hostfile" in options:
        source = files.named(options.values["hostfile"], launch.folders)
    else:
        source = files.find(DEFAULT_HOSTFILE, launch.folders, quiet=True)
    hostfile = read_hostfile(source) if source else None
    hosts: dict[str, int] = {}
    if hostfile:
        hosts = _processes_by_host(hostfile.slots, options)
        nodes = len(hosts) or None
        counts = set(hosts.values())
        each, total = (counts.pop() if len(counts) == 1 else None), sum(hosts.values()) or None
    else:
        local = options.lacks("hostfile")
        nodes = options.number("num_nodes", 1 if local else None)
        each = _local_processes(launch, options) if local else options.number("num_gpus")
        nodes, each = (count if count and count > 0 else None for count in (nodes, each))
        total = nodes * each if nodes and each else None
    first_host = next(iter(hosts), "127.0.0.1" if nodes == 1 else None)
    given = {
        "nodes": "num_nodes",
        "processes": "num_gpus",
        "node_rank": "node_rank",
        "host": "master_addr",
        "port": "master_port",
    }
    return replace(
        launch,
        nodes=nodes,
        min_nodes=nodes,
        processes_per_node=each,
        world_size=total,
        node_rank=options.number("node_rank", None if "no_ssh" in options else 0),
        rendezvous=Rendezvous(
            "static",
            options.text("master_addr", first_host),
            options.number("master_port", STATIC_PORT),
        ),
        hosts=hosts,
        starts_other_nodes=nodes != 1 and "no_ssh" not in options,
        is_module="module" in options,
        script_words=script,
        options=options,
        words={key: options.values[name] for key, name in given.items() if name in options},
        hostfile=hostfile,
    )


def _processes_by_host(slots: dict[str, int], options: ParsedOptions) -> dict[str, int]:
    """The processes on each host that the flags leave, or nothing if a flag is unknown."""
    include, exclude = options.text("include", ""), options.text("exclude", "")
    nodes, each = options.number("num_nodes", -1), options.number("num_gpus", -1)
    if include is None or exclude is None or nodes is None or each is None:
        return {}
    chosen = read_host_filter(include or exclude) if include or exclude else {}
    if chosen is None:
        return {}
    hosts = {}
    for host, count in slots.items():
        named = len(chosen[host]) or count if host in chosen else 0
        left = named if include else count - named
        if left > 0:
            hosts[host] = each if each > 0 else left
    return dict(list(hosts.items())[:nodes]) if nodes > 0 else hosts


def _local_processes(launch: Launch, options: ParsedOptions) -> int | None:
    """How many processes deepspeed starts when it has no hostfile."""
    if "num_gpus" in options or "exclude" in options:
        return options.number("num_gpus")
    visible = launch.variable("CUDA_VISIBLE_DEVICES")
    include = options.text("include", f"localhost:{visible}" if visible else None)
    return len((read_host_filter(include or "") or {}).get("localhost", ())) or None
