"""The variables and arguments that torchrun, accelerate and deepspeed give rank 0.

This follows torch's local_elastic_agent.py, accelerate's utils/launch.py, and DeepSpeed's
launcher/launch.py and multinode_runner.py. The launchers themselves are not run, because they
contact the other nodes and refuse to start without GPUs.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from firstfault.check.rehearsal.scheduler import mpi_variables, srun_variables
from firstfault.launch.commands.launch import SINGLE_PROCESS_ENGINES, Launch, chosen_gpus
from firstfault.launch.commands.launchers import STATIC_PORT
from firstfault.launch.commands.options import ParsedOptions

LOOPBACK = "127.0.0.1"
_SIGNALS = "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
_DYNAMO_DEFAULTS = {
    "dynamo_backend": "no",
    "dynamo_mode": "default",
    "dynamo_use_fullgraph": "False",
    "dynamo_use_regional_compilation": "False",
}
_FSDP_DEFAULTS = {
    "fsdp_version": "1",
    "fsdp_sharding_strategy": "FULL_SHARD",
    "fsdp_reshard_after_forward": "true",
    "fsdp_offload_params": "false",
    "fsdp_min_num_params": "100000000",
    "fsdp_forward_prefetch": "false",
    "fsdp_use_orig_params": "true",
    "fsdp_cpu_ram_efficient_loading": "true",
    "fsdp_sync_module_states": "true",
    "fsdp_activation_checkpointing": "false",
    "fsdp_activation_checkpointing_offload": "false",
}
_MEGATRON_DEFAULTS = {
    "megatron_lm_tp_degree": "1",
    "megatron_lm_pp_degree": "1",
    "megatron_lm_gradient_clipping": "1.0",
    "megatron_lm_use_custom_fsdp": "False",
}
_PARALLELISM_DEFAULTS = {
    **{f"parallelism_config_{kind}_size": "1" for kind in ("dp_replicate", "dp_shard", "tp", "cp")},
    "parallelism_config_sp_size": "1",
    "parallelism_config_cp_backend": "torch",
    "parallelism_config_sp_backend": "deepspeed",
}
_DEEPSPEED_VARIABLES = {
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
}


class Given(NamedTuple):
    """What a launcher adds to the variables, and puts before the script's own arguments."""

    variables: dict[str, str]
    arguments: tuple[str, ...] = ()


def given_by(
    launch: Launch, nodes: int, each: int, inherited: Mapping[str, str], folder: Path
) -> Given:
    """What the launcher gives rank 0 of `nodes` times `each` ranks, started in `folder`."""
    gpus = chosen_gpus(launch, next(iter(launch.hosts), "localhost"))
    visible = {"CUDA_VISIBLE_DEVICES": gpus} if gpus else {}
    if launch.launcher == "deepspeed":
        given = _deepspeed(launch, nodes, each, inherited, folder)
    elif launch.launcher == "accelerate":
        given = _accelerate(launch, nodes, each, inherited, folder)
    else:
        by_flag = launch.launcher == "torch.distributed.launch" and "use_env" not in launch.options
        given = Given(_torchrun(launch, nodes, each, inherited), ("--local-rank=0",) * by_flag)
    return given._replace(variables=visible | given.variables)


def _rank_variables(launch: Launch, size: int) -> dict[str, str]:
    # The master address is always this machine, so that nothing can follow it to another host.
    return {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": str(size),
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(launch.rendezvous.port or STATIC_PORT),
    }


def _torchrun(
    launch: Launch, nodes: int, each: int, inherited: Mapping[str, str]
) -> dict[str, str]:
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if each > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    return {
        **{name: inherited.get(name, value) for name, value in defaults.items()},
        **_rank_variables(launch, nodes * each),
        "GROUP_RANK": "0",
        "ROLE_RANK": "0",
        "ROLE_NAME": launch.options.text("role") or "default",
        "LOCAL_WORLD_SIZE": str(each),
        "GROUP_WORLD_SIZE": str(nodes),
        "ROLE_WORLD_SIZE": str(nodes * each),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": launch.options.text("max_restarts") or "0",
        "TORCHELASTIC_RUN_ID": launch.rendezvous.id or "none",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": launch.options.text("signals_to_handle") or _SIGNALS,
        "TORCHELASTIC_ERROR_FILE": os.devnull,
    }


def _deepspeed(
    launch: Launch, nodes: int, each: int, inherited: Mapping[str, str], folder: Path
) -> Given:
    variables = _with_folder_on_path(inherited, folder) if launch.starts_other_nodes else {}
    starter = launch.options.text("launcher") or launch.options.text("deepspeed_multinode_launcher")
    starter = (starter or "pdsh").lower() if launch.starts_other_nodes else "pdsh"
    if starter == "slurm":
        return Given(variables | srun_variables(ParsedOptions(), nodes, each, inherited))
    if starter in ("openmpi", "mvapich"):
        return Given(variables | mpi_variables(nodes, each))
    variables |= _rank_variables(launch, nodes * each) | {"LOCAL_SIZE": str(each)}
    if starter != "pdsh":
        return Given(variables | mpi_variables(nodes, each))
    variables |= {"CROSS_RANK": "0", "CROSS_SIZE": str(nodes)}
    return Given(variables, () if "no_local_rank" in launch.options else ("--local_rank=0",))


def _with_folder_on_path(inherited: Mapping[str, str], folder: Path) -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), inherited.get("PYTHONPATH")]))}


def _accelerate(
    launch: Launch, nodes: int, each: int, inherited: Mapping[str, str], folder: Path
) -> Given:
    options = launch.options
    precision = (options.text("mixed_precision") or "no").lower()
    variables = {"ACCELERATE_MIXED_PRECISION": "no" if precision == "false" else precision}
    if _is_on(options, "debug"):
        variables["ACCELERATE_DEBUG_MODE"] = "true"
    if _is_on(options, "enable_cpu_affinity"):
        variables["ACCELERATE_CPU_AFFINITY"] = "1"
    variables |= _settings(options, "fp8_", {}, "ACCELERATE_") if precision == "fp8" else {}
    if parallelism := _settings(options, "parallelism_config_", {}):
        variables |= _settings(options, "parallelism_config_", _PARALLELISM_DEFAULTS) | parallelism
        variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
    if launch.engine == "DEEPSPEED":
        variables |= _deepspeed_plugin(launch) | _with_folder_on_path(inherited, folder)
        if nodes > 1 and options.text("deepspeed_multinode_launcher") != "standard":
            given = _deepspeed(launch, nodes, each, inherited, folder)
            flags = () if launch.starts_other_nodes else given.arguments
            return Given(variables | given.variables, flags)
        return Given(variables | _torchrun(launch, nodes, each, inherited))
    variables |= _settings(options, "dynamo_", _DYNAMO_DEFAULTS, "ACCELERATE_")
    backend = variables["ACCELERATE_DYNAMO_BACKEND"].upper()
    threads = options.text("num_cpu_threads_per_process") or inherited.get("OMP_NUM_THREADS", "1")
    variables["ACCELERATE_DYNAMO_BACKEND"] = "NO" if backend == "FALSE" else backend
    if launch.engine == "FSDP":
        variables |= _settings(options, "fsdp_", _FSDP_DEFAULTS) | {"ACCELERATE_USE_FSDP": "true"}
        if classes := variables.pop("FSDP_TRANSFORMER_LAYER_CLS_TO_WRAP", None):
            variables["FSDP_TRANSFORMER_CLS_TO_WRAP"] = classes
    elif launch.engine == "MEGATRON_LM":
        variables |= _settings(options, "megatron_lm_", _MEGATRON_DEFAULTS)
        variables["ACCELERATE_USE_MEGATRON_LM"] = "true"
    if launch.engine in SINGLE_PROCESS_ENGINES or (launch.engine is None and nodes * each == 1):
        on_cpu = "cpu" in options.flags or _is_on(options, "use_cpu")
        variables["ACCELERATE_USE_CPU"] = str(on_cpu)
        if on_cpu:
            variables |= {"KMP_AFFINITY": "granularity=fine,compact,1,0", "KMP_BLOCKTIME": "1"}
        if nodes > 1 or (options.number("num_processes") or 1) > 1:
            variables |= {n: v for n, v in _rank_variables(launch, 1).items() if "MASTER" in n}
        variables |= mpi_variables(nodes, each) if "mpirun_hostfile" in options else {}
    else:
        variables |= _torchrun(launch, nodes, each, inherited)
    return Given(variables | {"OMP_NUM_THREADS": threads})


def _is_on(options: ParsedOptions, name: str) -> bool:
    return (options.text(name) or "").lower() == "true"


def _settings(
    options: ParsedOptions, family: str, defaults: Mapping[str, str], prefix: str = ""
) -> dict[str, str]:
    """A variable for each of accelerate's settings whose name starts with `family`."""
    given = {name: options.text(name) for name in options.values if name.startswith(family)}
    found = {**defaults, **{name: _value(text, family) for name, text in given.items() if text}}
    return {prefix + name.upper(): text for name, text in found.items()}


def _value(text: str, family: str) -> str:
    """A setting as its variable spells it: FSDP's and DeepSpeed's booleans are in lower case."""
    if text.lower() not in ("true", "false"):
        return text
    return text.lower() if family in ("fsdp_", "deepspeed_") else text.capitalize()


def _deepspeed_plugin(launch: Launch) -> dict[str, str]:
    config = launch.accelerate.root if launch.accelerate else None
    section = config.get("deepspeed_config") if config else None
    fields = [*section.table] if section else []
    if config and config.at("mixed_precision") and "mixed_precision" not in launch.options.flags:
        fields.append("mixed_precision")
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(fields).lower(),
        **{
            variable: _value(text, "deepspeed_")
            for name, variable in _DEEPSPEED_VARIABLES.items()
            if (text := launch.options.text(name))
        },
    }
