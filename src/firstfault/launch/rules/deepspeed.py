"""Rules for DeepSpeed: its launcher and hostfile, its config, and a script's use of its engine.

They follow DeepSpeed's launcher/runner.py, runtime/config.py and runtime/engine.py.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from firstfault.launch.commands.options import word_set
from firstfault.launch.configs.deepspeed import (
    ACCUMULATION,
    MICRO_BATCH,
    TOTAL_BATCH,
    DeepSpeedConfig,
)
from firstfault.launch.configs.hostfile import Hostfile, read_host_filter
from firstfault.launch.configs.tree import ConfigNode
from firstfault.launch.job import JobSpec
from firstfault.launch.python import libraries
from firstfault.launch.python.values import Value
from firstfault.launch.rules.problem import Problems, closest_name, error, note, warning
from firstfault.model.words import counted

_BATCH_KEYS = (TOTAL_BATCH, MICRO_BATCH, ACCUMULATION)
_UNTESTED = word_set("sgd asgd rmsprop rprop adadelta adamax nadam radam lbfgs adafactor")
_STAGE_3 = word_set(
    """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save
    module_granularity_threshold use_all_reduce_for_fetch_params allgather_sequential"""
)
# The fields of DeepSpeedZeroConfig and of the two offload configs, and those that they once had.
_ZERO_KEYS = {
    "zero_optimization": word_set(
        """stage contiguous_gradients reduce_scatter reduce_bucket_size allgather_partitions
        use_multi_rank_bucket_allreduce allgather_bucket_size overlap_comm compute_grad_norm
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint zenflow
        offload_param offload_optimizer reflow sub_group_size cpu_offload_param cpu_offload
        cpu_offload_use_pin_memory stage3_gather_fp16_weights_on_model_save legacy_stage1
        ignore_unused_parameters round_robin_gradients parameter_alignment zero_hpz_partition_size
        zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients
        memory_efficient_linear pipeline_loading_checkpoint override_module_apply leaf_module
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory
        mics_shard_size mics_hierarchical_params_gather zeropp_loco_param"""
    ).union(_STAGE_3, (f"stage3_{name}" for name in _STAGE_3)),
    "zero_optimization.offload_param": word_set(
        "device nvme_path buffer_count buffer_size max_in_cpu pin_memory"
    ),
    "zero_optimization.offload_optimizer": word_set(
        """device nvme_path buffer_count pin_memory pipeline_read pipeline_write fast_init ratio
        super_offload cpuadam_cores_perc"""
    ),
}
_TOP_LEVEL = word_set(
    """zero_optimization gradient_clipping optimizer scheduler zero_allow_untested_optimizer
    zero_force_ds_cpu_optimizer activation_checkpointing"""
).union(_BATCH_KEYS)
_PARALLEL_SETTING = (
    r"(?i)pipeline|ulysses|(?:tensor|model|sequence|data|context).?parallel"
    r"|(?:\b|_)[cmpst]p(?:.size|\b)"
)
_PARALLEL_CODE = (
    r"\bmpu *=|PipelineModule|mesh_param|import megatron|from megatron|ParallelismConfig"
)
_SETS_BATCH_SIZE = re.compile(rf"""["'](?:{"|".join(_BATCH_KEYS)})["']\s*(?:\]\s*=[^=]|:)""")
_SHARD = re.compile(r"zero_pp_rank_(\d+)_?mp_rank_(\d+)_optim_states\.pt")


def hostfile_problems(hostfile: Hostfile, *, is_used: bool) -> Problems:
    """Find a hostfile's bad lines. `is_used` says that a deepspeed launch reads it."""
    # A file of bare names that no deepspeed command uses may be MPI's.
    is_deepspeeds = is_used or "slots" in hostfile.source.text
    for line in hostfile.malformed[:3]:
        near = re.fullmatch(r"\s*([\w.-]+)\W+(?:slots?\W*)?(\d+)\s*", line.text)
        right = near and f"{near[1]} slots={near[2]}"
        yield error("hostfile-invalid/bad-line", line, suggest=right, certain=is_deepspeeds)
    for line in hostfile.repeated[:3]:
        yield error("hostfile-invalid/repeated-host", line)
    if is_used and not hostfile.slots and not hostfile.malformed:
        yield error("hostfile-invalid/empty", hostfile.source.line_span(0))


def hostfile(job: JobSpec) -> Problems:
    """Find a hostfile that is missing, malformed, or lacks what the flags ask for."""
    launch, options = job.launch, job.launch.options
    if launch.hostfile:
        yield from hostfile_problems(launch.hostfile, is_used=True)
    if launch.launcher != "deepspeed":
        return
    nodes, span = options.number("num_nodes") or 0, job.span_of("nodes")
    if nodes > 1 and not launch.hostfile and options.lacks("hostfile"):
        # A script runs on the cluster, which may have the default hostfile.
        is_typed = launch.span and launch.span.line is None
        yield (error if is_typed else note)("hostfile-invalid/missing", span, nodes=nodes)
    slots = launch.hostfile.slots if launch.hostfile else {}
    if slots and nodes > len(slots):
        values = {"nodes": nodes, "listed": counted(len(slots), "host")}
        yield warning("node-count-differs/hostfile", span, suggest=len(slots), **values)
    for flag in ("include", "exclude") if slots else ():
        text, span = options.text(flag), options.span(flag)
        for host, chosen in (read_host_filter(text) or {}).items() if text else ():
            if host not in slots:
                yield error("hostfile-invalid/unknown-host", span, flag=flag, host=host)
            elif any(slot >= slots[host] for slot in chosen):
                yield error("hostfile-invalid/unknown-slot", span, flag=flag, host=host)


def exclusive_flags(job: JobSpec) -> Problems:
    """Find `--include` or `--exclude` together with the other, or with a count."""
    options = job.launch.options
    filters = [name for name in ("include", "exclude") if options.text(name, "")]
    counts = [name for name in ("num_gpus", "num_nodes") if (options.number(name) or 0) > 0]
    if job.launch.launcher == "deepspeed" and len(clash := [*counts[:1], *filters]) > 1:
        spans = map(options.span, clash[:2])
        yield error("deepspeed-settings-conflict/flags", *spans, one=clash[0], other=clash[1])


def visible_devices_dropped(job: JobSpec) -> Problems:
    """Find a CUDA_VISIBLE_DEVICES that the launcher replaces because a flag chooses GPUs."""
    launch, options = job.launch, job.launch.options
    visible = launch.environment.get("CUDA_VISIBLE_DEVICES")
    flag = next((name for name in ("num_gpus", "include", "exclude") if name in options), None)
    if launch.launcher != "deepspeed" or not visible or not visible.known or not flag:
        return
    # No harm is done where the flag picks the very same GPUs.
    first = ",".join(map(str, range(min(options.number("num_gpus") or 0, 64))))
    if visible.text not in (first, (options.text("include") or "").partition(":")[2]):
        spans = options.span(flag), visible.span
        yield warning("variable-without-effect/deepspeed", *spans, flag=flag, value=visible.text)


def syntax(job: JobSpec) -> Problems:
    """Find Hjson where strict JSON is needed, and repeated keys."""
    config = job.deepspeed
    if not config:
        return
    is_strict = config.consumer != "deepspeed" if config.consumer else config.has_auto
    if (fault := config.json_error) and config.consumer != "deepspeed":
        yield error("bad-config-file/hjson", fault.span, certain=is_strict, message=fault.problem)
    for key, node in _repeated_keys(config.root):
        if is_strict:
            yield warning("bad-config-file/repeated-json-key", node.key, key=key)
        else:
            yield error("bad-config-file/repeated-deepspeed-key", node.key, key=key)


def _repeated_keys(node: ConfigNode) -> Iterator[tuple[str, ConfigNode]]:
    yield from node.repeats
    for child in node.table.values():
        yield from _repeated_keys(child)


def unknown_keys(job: JobSpec) -> Problems:
    """Find keys that DeepSpeed refuses or silently ignores, and a stage that does not exist."""
    if not job.deepspeed:
        return
    root = job.deepspeed.root
    for path, known in _ZERO_KEYS.items():
        section = root.get(path)
        for key, node in section.table.items() if section else ():
            if key not in known and node.value != "auto":  # DeepSpeed drops those unread
                span, meant = node.key or node.span, closest_name(key, known) if node.key else None
                yield error("bad-config-file/zero-key", span, suggest=meant, key=key, section=path)
    for key, node in root.table.items():
        meant = closest_name(key, _TOP_LEVEL, 0.9)
        if meant and meant not in root.table and node.key:
            values = {"key": key, "meant": meant}
            yield warning("bad-config-file/ignored-key", node.key, suggest=meant, **values)
    stage = root.get("zero_optimization.stage")
    if stage and type(stage.value) is int and not 0 <= stage.value <= 3:
        yield error("bad-config-file/zero-stage", stage.span)


def batch_sizes(job: JobSpec) -> Problems:
    """Find batch sizes that are missing, are no positive numbers, or do not multiply out."""
    config = job.deepspeed
    if not config or not isinstance(config.root.value, dict):
        return
    is_in_script = job.script and job.script.source is config.root.span.source
    if not is_in_script and _SETS_BATCH_SIZE.search(job.code):
        return  # many scripts load the file, and put sizes of their own in it
    nodes = {key: node for key in _BATCH_KEYS if (node := config.root.get(key))}
    numbers = {key: node.value for key, node in nodes.items() if type(node.value) in (int, float)}
    sizes = {key: int(value) for key, value in numbers.items() if value % 1 == 0}
    if not {TOTAL_BATCH, MICRO_BATCH, "elasticity"} & config.root.table.keys():
        # Lightning and others add the sizes themselves, so we must know who reads this very file.
        is_wrong = config.consumer and config.named_at
        yield error("deepspeed-batch-size-mismatch/missing", config.root.span, certain=is_wrong)
    for key, node in nodes.items():
        if sizes.get(key, 1) < 1:
            yield error("deepspeed-batch-size-mismatch/below-one", node.span, key=key)
            return
        if isinstance(node.value, str) and node.value != "auto":
            number = node.value if node.value.isdecimal() else None
            wording = "deepspeed-batch-size-mismatch/text"
            yield error(wording, node.span, suggest=number, certain=number, key=key)
        if node.value == "auto" and config.consumer == "deepspeed" and config.named_at:
            yield error("deepspeed-batch-size-mismatch/auto", node.span, config.named_at)
    if TOTAL_BATCH in sizes:
        yield from _batch_equation(job, config, sizes)


def _batch_equation(job: JobSpec, config: DeepSpeedConfig, sizes: dict[str, int]) -> Problems:
    """Check that the total is the micro batch x the accumulation steps x the processes."""
    total, each = sizes[TOTAL_BATCH], sizes.get(MICRO_BATCH, 1) * sizes.get(ACCUMULATION, 1)
    factors = [f"{key} {size}" for key, size in sizes.items() if key != TOTAL_BATCH]
    spans = [config.root.table[key].span for key in sizes]
    ranks = None if _may_split_the_model(job, config) else job.launch.world_size
    factors += [counted(ranks, "process")] if ranks else []
    product = each * (ranks or 1)
    values = {"total": total, "factors": " x ".join(factors), "product": product}
    if not ranks and total % product:
        yield error("deepspeed-batch-size-mismatch/any-world-size", *spans, **values)
    elif ranks and len(sizes) == 3 and total != product:
        wording = "deepspeed-batch-size-mismatch/not-equal"
        yield error(wording, *spans, job.size_span, suggest=product, **values)
    elif total % product:
        yield error("deepspeed-batch-size-mismatch/no-multiple", *spans, job.size_span, **values)


def _may_split_the_model(job: JobSpec, config: DeepSpeedConfig) -> bool:
    """Whether it may use model parallelism, under which not all ranks share the batch."""
    words = job.launch.script_words
    has_unseen_flags = any(
        word.starts_unknown and not before.text.startswith("-") for before, word in pairwise(words)
    )
    if has_unseen_flags and config.consumer is None:
        return True
    flags = (word.text for word in words[1:] if word.text.startswith("--"))
    settings = " ".join([*config.root.table, *job.launch.options.values, *flags])
    return bool(re.search(_PARALLEL_SETTING, settings) or re.search(_PARALLEL_CODE, job.code))


def precision(job: JobSpec) -> Problems:
    """Find two precisions at once, and a config that accelerate refuses."""
    config, options = job.deepspeed, job.launch.options
    if not config:
        return
    root = config.root
    bf16 = root.get("bf16.enabled") or root.get("bfloat16.enabled")
    switches = {"fp16": root.get("fp16.enabled"), "bf16": bf16}
    on = {name: node.span for name, node in switches.items() if node and node.value is True}
    if len(on) == 2:
        yield error("deepspeed-settings-conflict/fp16-and-bf16", *on.values())
    if config.consumer != "accelerate":
        return
    asked = options.text("mixed_precision") or ""
    other = {"fp16": "bf16", "bf16": "fp16"}.get(asked)
    if other in on:
        spans = options.span("mixed_precision"), on[other]
        values = {"one": asked, "other": other}
        yield error("deepspeed-settings-conflict/precision", *spans, suggest=other, **values)
    if "zero_optimization" not in root.table:
        yield error("deepspeed-settings-conflict/no-zero", root.span, config.named_at)


def config_against_zero(job: JobSpec) -> Problems:
    """Find AMP or an optimizer in the config that ZeRO refuses."""
    config = job.deepspeed
    if not config or not config.stage:
        return
    amp, kind = config.root.get("amp.enabled"), config.root.get("optimizer.type")
    if amp and amp.value is True:
        yield error("deepspeed-settings-conflict/amp", amp.span, job.engine_span)
    name, spans = str(kind.value) if kind else "", (kind.span if kind else None, job.engine_span)
    if name.lower() in ("onebitadam", "onebitlamb", "zerooneadam"):
        yield error("deepspeed-settings-conflict/one-bit", *spans, optimizer=name)
    elif name.lower() in (*_UNTESTED, "lamb") and not config.allows_untested_optimizer:
        yield error("deepspeed-settings-conflict/untested", *spans, optimizer=name)


def optimizer_against_zero(job: JobSpec) -> Problems:
    """Find a torch optimizer that the script gives to `deepspeed.initialize` and ZeRO refuses."""
    config = job.deepspeed
    # accelerate and the Trainer adapt the config to their optimizer themselves.
    if not config or not config.stage or config.consumer != "deepspeed":
        return
    offload = config.root.get("zero_optimization.offload_optimizer.device")
    is_forced = config.root.at("zero_force_ds_cpu_optimizer", True) is True
    for start in filter(libraries.is_deepspeed_initialize, job.calls):
        value = start.argument("optimizer", 2)
        made = value.call if value else None
        if not made or not made.name.startswith("torch.optim."):
            continue
        if offload and offload.value in ("cpu", "nvme") and is_forced:
            wording, spans = "training-options-conflict/offload", [made.span, offload.span]
        elif made.method.lower() in _UNTESTED and not config.allows_untested_optimizer:
            wording, spans = "deepspeed-settings-conflict/untested", [made.span, job.engine_span]
        else:
            continue
        yield error(wording, *spans, certain=start.surely_runs, optimizer=made.method)


def partitioned_gradients(job: JobSpec) -> Problems:
    """Find a pipeline or `no_sync` under ZeRO stage 2 or 3."""
    stage = job.zero_stage or 0
    for call in job.calls if stage >= 2 else ():
        model = call.argument("model", 1) if libraries.is_deepspeed_initialize(call) else None
        if model and model.call and model.call.method == "PipelineModule":
            wording = "deepspeed-settings-conflict/pipeline"
        elif call.method == "no_sync" and libraries.is_engine(call.receiver):
            wording = "training-options-conflict/no-sync"
        else:
            continue
        yield error(wording, call.span, job.engine_span, certain=call.surely_runs, stage=stage)


def resumed_at_another_size(job: JobSpec) -> Problems:
    """Find a ZeRO checkpoint on this machine that has more or fewer shards than the job ranks."""
    ranks, config = job.launch.world_size, job.deepspeed
    if not ranks or not job.zero_stage or (config and config.root.at("checkpoint.load_universal")):
        return
    for path in filter(None, _checkpoint_paths(job)):
        saved = _count_shards(job, path.constant) if isinstance(path.constant, str) else 0
        if saved and saved != ranks:
            # Model parallelism that we cannot see would make a divisor of the ranks right.
            spans, values = (path.span, job.size_span), {"shards": saved, "processes": ranks}
            wording = "deepspeed-world-size-changed/shards"
            yield error(wording, *spans, certain=ranks % saved, **values)


def _checkpoint_paths(job: JobSpec) -> Iterator[Value | None]:
    if job.arguments:
        yield job.arguments.keywords.get("resume_from_checkpoint")
    for call in job.calls_to("train", "load_checkpoint", "load_state"):
        if call.method == "train":
            yield call.argument("resume_from_checkpoint", 0)
        elif len(call.arguments) == 1 and not call.keywords:
            yield call.arguments[0]


def _count_shards(job: JobSpec, name: str) -> int:
    """The optimizer shards of the latest checkpoint in `name`. 0 if unknown or model-parallel."""
    for folder in job.folders:
        with suppress(OSError, ValueError):
            with (folder / name / "latest").open("rb") as file:
                tag = os.fsdecode(file.read(200)).strip()
            found = [_SHARD.search(path.name) for path in Path(folder, name, tag).iterdir()]
            shards = [each for each in found if each]
            return len(shards) if all(int(each[2]) == 0 for each in shards) else 0
    return 0


RULES = (
    hostfile,
    exclusive_flags,
    visible_devices_dropped,
    syntax,
    unknown_keys,
    batch_sizes,
    precision,
    config_against_zero,
    optimizer_against_zero,
    partitioned_gradients,
    resumed_at_another_size,
)
