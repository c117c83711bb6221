"""Rules for transformers: TrainingArguments, the Trainer, and where `from_pretrained` puts a model.

They follow transformers' training_args.py, trainer.py and modeling_utils.py.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from firstfault.launch.configs.deepspeed import ACCUMULATION, MICRO_BATCH, TOTAL_BATCH
from firstfault.launch.job import JobSpec
from firstfault.launch.python import libraries
from firstfault.launch.python.values import Call, Value
from firstfault.launch.rules.problem import LintProblem, Problems, error, warning
from firstfault.launch.text import Span

_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "max_grad_norm": 1.0,
    "learning_rate": 5e-5,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "eval_strategy": "no",
    "save_strategy": "steps",
    "save_steps": 500,
    "logging_steps": 500,
    "max_steps": -1,
    "dataloader_num_workers": 0,
    **dict.fromkeys(("fp16", "bf16", "fp16_full_eval", "bf16_full_eval"), False),
    **dict.fromkeys(("eval_steps", "dataloader_prefetch_factor"), None),
}
# Keys of a DeepSpeed config, with the training argument that each must equal.
_MIRRORED = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
}
_NOT_MODELS = re.compile(r"(?:Tokenizer\w*|Processor|Extractor|Config)\.from_pretrained$")
_MULTI_GPU_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


def _spelling(arguments: Call, name: str) -> str:
    """`name`, or the name that it had in earlier releases if the script uses that."""
    is_old = name == "eval_strategy" and "evaluation_strategy" in arguments.keywords
    return "evaluation_strategy" if is_old else name


def _setting(arguments: Call, name: str) -> Any:
    """The value of a training argument, or `...` where it cannot be known."""
    # TRL's configs have defaults of their own.
    default = _DEFAULTS.get(name, False) if arguments.method.endswith("TrainingArguments") else ...
    return arguments.constant(_spelling(arguments, name), default)


def _spans(arguments: Call, *names: str) -> list[Span | None]:
    """Where those of `names` that are given were written."""
    given = [_spelling(arguments, name) for name in names]
    return [arguments.span_of(name) for name in given if name in arguments.keywords]


def contradictions(job: JobSpec) -> Problems:
    """Find training arguments that transformers refuses together."""
    made = [call for call in job.calls if libraries.is_training_arguments(call)]
    for arguments in made or filter(None, [job.arguments]):
        yield from _contradictions(arguments)


def _contradictions(arguments: Call) -> Problems:
    def conflict(wording: str, *names: str, **values: object) -> LintProblem:
        return error(wording, *_spans(arguments, *names), certain=not arguments.is_caught, **values)

    get, best = partial(_setting, arguments), "load_best_model_at_end"
    if get("fp16") is True and get("bf16") is True:
        yield conflict("trainer-arguments-conflict/fp16-and-bf16", "fp16", "bf16")
    prefetch, workers = "dataloader_prefetch_factor", "dataloader_num_workers"
    if type(get(prefetch)) is int and get(workers) == 0:
        yield conflict("trainer-arguments-conflict/prefetch", prefetch, workers)
    evaluation, saving = get("eval_strategy"), get("save_strategy")
    if get(best) is not True or ... in (evaluation, saving) or saving == "best":
        return
    save, every = get("save_steps"), get("eval_steps") or get("logging_steps")
    if evaluation != saving:
        names = best, "eval_strategy", "save_strategy"
        values = {"evaluation": repr(evaluation), "saving": repr(saving)}
        yield conflict("trainer-arguments-conflict/strategies", *names, **values)
    elif saving == "steps" and all(type(n) in (int, float) and n > 0 for n in (save, every)):
        # Below 1 they are shares of the run, which transformers scales up before it divides.
        is_mixed = (save < 1) != (every < 1)
        scale = 1_000_000 if save < 1 else 1
        if save % every and (is_mixed or (save * scale) % (every * scale)):
            names = "save_steps", "eval_steps", best
            yield conflict("trainer-arguments-conflict/steps", *names, save=save, every=every)


def _fsdp_setting(job: JobSpec, name: str) -> tuple[Any, Span | None]:
    """An FSDP setting and its span, from accelerate's config or else from `fsdp_config=`."""
    options = job.launch.options
    if job.launch.engine == "FSDP" and f"fsdp_{name}" in options:
        text = options.text(f"fsdp_{name}") or ""
        return {"true": True, "false": False}.get(text.lower(), text), options.span(f"fsdp_{name}")
    given = job.arguments.keywords.get("fsdp_config") if job.arguments else None
    items = given.items if given and given.items else {}
    value = items.get(name) or items.get(f"fsdp_{name}")
    return (value.constant, value.span) if value else (None, None)


def arguments_against_engine(job: JobSpec) -> Problems:
    """Find training arguments that cannot be used with the job's FSDP or DeepSpeed settings."""
    arguments = job.arguments
    if not arguments:
        return

    def is_on(name: str) -> bool:
        return _setting(arguments, name) is True

    def conflict(wording: str, other: Span | None, *names: str) -> LintProblem:
        spans = *_spans(arguments, *names), other
        return error(wording, *spans, certain=arguments.surely_runs, argument=names[0])

    fsdp, deepspeed = arguments.constant("fsdp", ""), arguments.keywords.get("deepspeed")
    names_deepspeed = deepspeed and (deepspeed.items or deepspeed.constant not in (..., None, ""))
    if fsdp is not ... and fsdp and (names_deepspeed or job.launch.engine == "DEEPSPEED"):
        yield conflict("trainer-arguments-conflict/two-engines", None, "fsdp", "deepspeed")
    if job.uses_fsdp:
        recomputes, span = _fsdp_setting(job, "activation_checkpointing")
        for name in ("gradient_checkpointing", "activation_checkpointing"):
            if recomputes is True and is_on(name):
                yield conflict("fsdp-settings-conflict/checkpointing-twice", span, name)
        kind, span = _fsdp_setting(job, "state_dict_type")
        if kind == "SHARDED_STATE_DICT" and is_on("save_only_model"):
            yield conflict("fsdp-settings-conflict/save-only-model", span, "save_only_model")
    names = "save_only_model", "load_best_model_at_end"
    if (job.uses_fsdp or job.uses_deepspeed or names_deepspeed) and all(map(is_on, names)):
        yield conflict("trainer-arguments-conflict/save-only-model", job.engine_span, *names)
    if job.zero_stage == 3 and is_on(search := "auto_find_batch_size"):
        yield conflict("trainer-arguments-conflict/batch-search", job.engine_span, search)
    sync, span = _fsdp_setting(job, "sync_module_states")
    if sync is False and _fsdp_setting(job, "cpu_ram_efficient_loading")[0] is True:
        yield warning("fsdp-settings-conflict/trainer-no-sync", span)


def mirrored_in_deepspeed(job: JobSpec) -> Problems:
    """Find numbers in the DeepSpeed config that differ from the training arguments."""
    arguments, config = job.arguments, job.deepspeed
    if not arguments or not config or config.consumer not in ("trainer", "accelerate"):
        return
    get = partial(_setting, arguments)
    wanted = {path: (name, get(name)) for path, name in _MIRRORED.items()}
    for name in ("fp16", "bf16"):
        if get(f"{name}_full_eval") is not False and get(name) is not True:
            del wanted[f"{name}.enabled"]
    factors: list[Any] = [wanted[MICRO_BATCH][1], wanted[ACCUMULATION][1], job.launch.world_size]
    if all(type(factor) is int for factor in factors):
        wanted[TOTAL_BATCH] = "", factors[0] * factors[1] * factors[2]
    if get("auto_find_batch_size") is True:
        wanted = {path: each for path, each in wanted.items() if "batch_size" not in path}
    is_wrong = arguments.surely_runs and config.consumer == "trainer"
    for path, (name, value) in wanted.items():
        node = config.root.get(path)
        if node and {type(node.value), type(value)} <= {int, float, bool} and node.value != value:
            if name in arguments.keywords:
                wording = "deepspeed-trainer-mismatch/argument"
            elif name:
                wording = "deepspeed-trainer-mismatch/default"
            else:
                wording = "deepspeed-trainer-mismatch/total"
            spans = node.span, arguments.span_of(name)
            values = {"key": path, "configured": node.value, "argument": name, "value": value}
            yield error(wording, *spans, suggest='"auto"', certain=is_wrong, **values)


def _has_no_length(dataset: Value | None) -> bool:
    """Whether it is surely a stream: the script's own IterableDataset, or `streaming=True`."""
    while dataset and len(dataset.wraps) == 1:
        dataset = dataset.wraps[0]
    made = dataset.call if dataset else None
    if not dataset or not made:
        return False
    if dataset.definition and len(made.bases) == 1 and made.bases[0].endswith("IterableDataset"):
        return all(getattr(n, "name", "") != "__len__" for n in dataset.definition.node.body)
    return made.method == "load_dataset" and made.constant("streaming", False) is True


def trainer_inputs(job: JobSpec) -> Problems:
    """Find optimizers and datasets that do not suit the Trainer's arguments."""
    for trainer in filter(libraries.is_trainer, job.calls):
        conflict = partial(error, certain=trainer.surely_runs)
        pair, given = trainer.keywords.get("optimizers"), trainer.argument("args", 1)
        if job.uses_fsdp and pair and any(each.call for each in (pair.items or {}).values()):
            yield conflict("fsdp-settings-conflict/own-optimizer", pair.span, job.engine_span)
        made = [c for c in given.origins() if libraries.is_training_arguments(c)] if given else []
        if len(made) != 1:
            continue
        strategy, steps = _setting(made[0], "eval_strategy"), _setting(made[0], "max_steps")
        if strategy in ("steps", "epoch") and trainer.constant("eval_dataset", None, 4) is None:
            spans = *_spans(made[0], "eval_strategy"), trainer.span
            yield conflict("trainer-arguments-conflict/no-eval-data", *spans, value=repr(strategy))
        is_stream = _has_no_length(trainer.argument("train_dataset", 3))
        if is_stream and type(steps) is int and steps <= 0:
            spans = trainer.span_of("train_dataset"), made[0].span
            yield conflict("training-options-conflict/no-max-steps", *spans)


def _trained_models(job: JobSpec) -> Iterator[tuple[Call, Call]]:
    """Each `from_pretrained`, with the call that takes its model into distributed training."""
    models: list[Value | None]
    for user in job.calls:
        if libraries.is_prepare(user):
            models = [*user.arguments]
        elif user.method.endswith("Trainer") or user.method in libraries.DATA_PARALLEL:
            models = [user.argument("model", 0) or user.argument("module")]
        elif libraries.is_deepspeed_initialize(user):
            models = [user.argument("model", 1)]
        else:
            continue
        origins = (made for model in models if model for made in model.origins())
        yield from ((made, user) for made in origins if made.method == "from_pretrained")


def _model_loads(job: JobSpec) -> list[Call]:
    """The calls of `from_pretrained` that no unknown switch guards. Tokenizers have no device."""
    loads = (call for call in job.calls_to("from_pretrained") if not call.is_optional)
    return [call for call in loads if not _NOT_MODELS.search(call.name)]


def _quantization(load: Call) -> Call | None:
    """The call that has the bitsandbytes settings, if they are on."""
    config = load.keywords.get("quantization_config")
    for call in (load, config.call if config else None):
        if call and True in (call.constant("load_in_4bit"), call.constant("load_in_8bit")):
            return call
    return None


def _is_one_fixed_gpu(device_map: Value) -> bool:
    device = device_map.items.get("") if device_map.items else device_map
    index = device.constant if device else ...
    return type(index) is int or (isinstance(index, str) and index.startswith("cuda:"))


def _zero3_is_set_up(job: JobSpec, load: Call) -> bool:
    """Whether transformers knows of ZeRO-3 at `load`, because an earlier call set it up."""
    by_trainer = job.deepspeed is not None and job.deepspeed.consumer == "trainer"
    if not by_trainer and job.launch.options.text("zero3_init_flag", "true") != "true":
        return False
    return any(
        libraries.is_training_arguments(call) or (call.method == "Accelerator" and not by_trainer)
        for call in job.calls[: load.order]
    )


def device_map_with_zero3(job: JobSpec) -> Problems:
    """Find any `device_map` under ZeRO stage 3."""
    for load in _model_loads(job) if job.zero_stage == 3 else ():
        device_map = load.keywords.get("device_map")
        if device_map and (device_map.items or device_map.constant not in (None, ...)):
            spans = device_map.span, job.engine_span
            is_wrong = load.surely_runs and _zero3_is_set_up(job, load)
            wording = "device-map-with-distributed/zero3"
            yield error(wording, *spans, suggest="None", certain=is_wrong)


def device_map_across_ranks(job: JobSpec) -> Problems:
    """Find a `device_map` that makes the ranks of a node use the same GPUs."""
    if job.has_several_processes is False or job.shares_node is False:
        return
    is_distributed = job.launch.has_launcher or job.has_several_processes
    is_bypassed = "ACCELERATE_BYPASS_DEVICE_MAP" in job.launch.environment
    # Where no model is seen to be trained, the way to the trainer may be in another file.
    trained = list(_trained_models(job))
    for load, user in trained or [(call, call) for call in _model_loads(job)]:
        device_map = load.keywords.get("device_map")
        is_parallel = is_distributed or user.method in libraries.DATA_PARALLEL
        if not device_map or not is_parallel or load.is_optional:
            continue
        is_wrong = trained and job.shares_node and load.surely_runs and user.surely_runs
        spans = device_map.span, job.engine_span if job.uses_fsdp else None, job.size_span
        conflict = partial(error, certain=is_wrong and not is_bypassed, value=device_map.constant)
        if device_map.constant in _MULTI_GPU_MAPS and job.uses_fsdp:
            yield conflict("device-map-with-distributed/fsdp", *spans, suggest="None")
        elif device_map.constant in _MULTI_GPU_MAPS:
            right = None if _quantization(load) else "None"
            yield conflict("device-map-with-distributed/all-gpus", *spans, suggest=right)
        elif _is_one_fixed_gpu(device_map) and _quantization(load):
            right = '{"": PartialState().local_process_index}'
            yield conflict("device-map-with-distributed/one-gpu", *spans, suggest=right)


def quantized_under_fsdp1(job: JobSpec) -> Problems:
    """Find 4-bit weights whose storage type FSDP cannot shard with the rest of the model."""
    for load, _ in _trained_models(job) if job.fsdp_version == 1 else ():
        settings = _quantization(load)
        if not settings or not settings.complete or settings.constant("load_in_4bit") is not True:
            continue
        storage = settings.keywords.get("bnb_4bit_quant_storage")
        dtype = load.keywords.get("torch_dtype") or load.keywords.get("dtype")
        kinds = sorted({each.name for each in (storage, dtype) if each})
        spans = settings.span, job.engine_span
        if storage is None or storage.name == "torch.uint8":
            yield warning("fsdp-settings-conflict/integer-storage", *spans)
        elif len(kinds) == 2 and all(kind.startswith("torch.") for kind in kinds):
            yield warning("fsdp-settings-conflict/two-dtypes", *spans, one=kinds[0], other=kinds[1])


RULES = (
    contradictions,
    arguments_against_engine,
    mirrored_in_deepspeed,
    trainer_inputs,
    device_map_with_zero3,
    device_map_across_ranks,
    quantized_under_fsdp1,
)
