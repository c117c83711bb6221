"""What the calls of PyTorch, argparse and the training libraries mean."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from typing import Any

from firstfault.launch.commands.options import ParsedOptions, word_set
from firstfault.launch.python.argument_classes import TRUTH
from firstfault.launch.python.values import Call, TrainingScript, Value
from firstfault.launch.text import Word

RANKS = word_set(
    "rank global_rank world_rank process_index ddp_rank get_rank get_global_rank slurm_procid"
)
LOCAL_RANKS = word_set("local_rank local_process_index ddp_local_rank get_local_rank slurm_localid")
FIRST_RANK_FLAGS = word_set(
    """is_main_process is_main is_master master_process is_master_process is_global_zero
    is_world_process_zero is_rank_zero is_rank0 is_rank_0 main_process"""
)
LOCAL_FIRST_FLAGS = word_set("is_local_main_process is_local_process_zero")
DISTRIBUTED_FLAGS = word_set("distributed is_distributed ddp use_ddp is_ddp")
FIRST_RANK_DECORATORS = word_set("rank_zero_only on_main_process on_local_main_process")
# Packages whose functions we know well enough to say that they hide no collective of the user's.
LIBRARIES = word_set(
    """torch torchvision numpy np tqdm transformers accelerate deepspeed datasets peft wandb
    tensorboard tensorboardX sklearn scipy pandas matplotlib yaml safetensors huggingface_hub
    bitsandbytes trl"""
).union(sys.stdlib_module_names)
# A script that imports only these defines every layer of its model itself.
BUILD_NO_MODELS = word_set("torch accelerate numpy tqdm").union(sys.stdlib_module_names)
# torch.distributed's collectives, each with the position of its `group` parameter.
COLLECTIVES = {
    **dict.fromkeys(("barrier", "monitored_barrier"), 0),
    **dict.fromkeys(word_set("all_reduce all_to_all broadcast broadcast_object_list"), 2),
    **dict.fromkeys(word_set("all_gather all_gather_into_tensor all_gather_object"), 2),
    **dict.fromkeys(word_set("gather gather_object scatter scatter_object_list"), 3),
    **dict.fromkeys(word_set("reduce reduce_scatter reduce_scatter_tensor"), 3),
    "all_to_all_single": 4,
}
ACCELERATE_COLLECTIVES = word_set(
    """wait_for_everyone gather gather_for_metrics gather_object reduce broadcast
    broadcast_object_list pad_across_processes check_trigger"""
)
# These give back their first argument, or their receiver, in another form.
WRAPPERS = word_set(
    """get_peft_model prepare_model_for_kbit_training compile DistributedDataParallel DDP FSDP
    FullyShardedDataParallel fully_shard unwrap_model prepare_model prepare_optimizer
    prepare_data_loader tqdm"""
)
FLUENT = word_set(
    """to cuda train eval half bfloat16 float map filter shuffle with_format remove_columns
    rename_column take skip detach add_argument_group add_mutually_exclusive_group"""
)
DATA_PARALLEL = word_set("DistributedDataParallel DDP FSDP FullyShardedDataParallel fully_shard")
# These call the function that they are given; the first two pass it the rank.
SPAWNERS = ("spawn", "start_processes")
ENTRY_POINTS = (*SPAWNERS, "Fire", "run", "notebook_launcher", "debug_launcher", "launch", "CLI")
READ_VARIABLE = "os.environ.__getitem__"  # the name of the call that stands for `os.environ[NAME]`
# Functions of PyTorch with a collective of the whole job inside, unless they are given a group.
_HIDE_COLLECTIVES = word_set(
    """init_device_mesh new_subgroups new_subgroups_by_enumeration DistributedDataParallel
    summon_full_params optim_state_dict full_optim_state_dict optim_state_dict_to_load
    distribute_tensor"""
)
_SAME_ON_EVERY_RANK = word_set("len size dim numel isinstance hasattr range keys")
_REDUCES = re.compile("reduce|gather|sync|broadcast|across|check_trigger")
_CLOCKS = word_set("time.time time.monotonic time.perf_counter datetime.datetime.now")
_DISTRIBUTED = re.compile(
    r"(?:torch\.distributed(?:\.distributed_c10d)?|dist|deepspeed\.comm)\.\w+"
)
_TRAINING_ARGUMENTS = re.compile(r"\w*TrainingArguments|(?:SFT|DPO|GRPO|KTO|ORPO|Reward)Config")
_CHANGES_ARGUMENTS = re.compile(r"setattr\(|__dict__|set_defaults|vars\(\w+\)(?:\.update|\[)")
_OF_A_MATRIX = re.compile(r"\b(?:q?lora|low.rank|adapter|matri[xc]|svd|powersgd)", re.IGNORECASE)


def package(name: str) -> str:
    return name.partition(".")[0]


def is_in_other_file(call: Call) -> bool:
    """Whether it runs code of the user's that is in another file."""
    return call.is_imported and package(call.name) not in LIBRARIES


def is_torch_dist(call: Call) -> bool:
    return bool(_DISTRIBUTED.fullmatch(call.name))


def is_training_arguments(call: Call) -> bool:
    """Whether it makes TrainingArguments, or one of TRL's configs, which build on them."""
    known = package(call.name) in ("transformers", "trl") or "." not in call.name
    return known and not call.bases and bool(_TRAINING_ARGUMENTS.fullmatch(call.method))


def is_trainer(call: Call) -> bool:
    """Whether it makes the Trainer of transformers, or one of TRL's, which build on it."""
    if not call.method.endswith("Trainer") or call.bases:
        return False
    unimported = "." not in call.name and ("args" in call.keywords or "model" in call.keywords)
    return unimported or package(call.name) in ("transformers", "trl")


def is_lightning_trainer(call: Call) -> bool:
    return call.method == "Trainer" and package(call.name) in ("lightning", "pytorch_lightning")


def is_deepspeed_initialize(call: Call) -> bool:
    return call.name == "deepspeed.initialize"


def is_accelerator(value: Value | None) -> bool:
    if value is None:
        return False
    return value.label == "accelerator" or bool(value.made_by("Accelerator", "PartialState"))


def is_prepare(call: Call) -> bool:
    return call.method == "prepare" and is_accelerator(call.receiver)


def is_engine(value: Value | None) -> bool:
    """Whether the value is an engine from `deepspeed.initialize`."""
    return value is not None and any(map(is_deepspeed_initialize, value.origins()))


def is_collective(call: Call) -> bool:
    """Whether every rank of the whole job must make this call."""
    if is_torch_dist(call):
        if call.method == "new_group":
            return call.constant("use_local_synchronization", False) is False
        return call.method in COLLECTIVES and _is_on_world(call)
    if call.name.startswith("accelerate.utils.") or is_accelerator(call.receiver):
        return call.method in ACCELERATE_COLLECTIVES
    owner = call.receiver.label if call.receiver else ""
    return owner in ("fabric", "strategy") and call.method in COLLECTIVES


def hides_collective(call: Call) -> bool:
    """Whether a library's function, which does not look like one, has a collective inside."""
    owner = call.receiver.label if call.receiver else ""
    if call.method in ("log", "log_dict"):  # Lightning's, which skips the sync for one rank's value
        is_synced = (
            call.constant("sync_dist", False) is True and "sync_dist_group" not in call.keywords
        )
        return is_synced and call.constant("rank_zero_only", False) is False
    if call.method in ("full_tensor", "consolidate_state_dict"):
        return not call.is_imported
    if owner == "fabric" and call.method in ("save", "load"):
        return True
    if call.method == "compute" and call.receiver:
        made = next((c for c in call.receiver.origins() if package(c.name) == "torchmetrics"), None)
        return bool(
            made
            and made.constant("sync_on_compute", True) is True
            and "process_group" not in made.keywords
        )
    has_group = not call.complete or {"group", "process_group", "src_data_rank"} & {*call.keywords}
    return package(call.name) == "torch" and call.method in _HIDE_COLLECTIVES and not has_group


def gives_own_group(call: Call) -> bool:
    """Whether it gives the ranks of this rank's group along one dimension of a device mesh."""
    group = call.argument("group", 0) if call.method == "get_process_group_ranks" else None
    return bool(group and group.made_by("get_group"))


def _is_on_world(call: Call) -> bool:
    group = call.argument("group", COLLECTIVES[call.method])
    if group is None:
        return call.complete
    return group.constant is None or group.name.endswith(".WORLD")


def gives_per_rank_value(call: Call, inputs: list[Value], *, seeded: bool) -> bool:
    """Whether the result differs from rank to rank."""
    if call.name in _CLOCKS:
        return True
    if call.method in _SAME_ON_EVERY_RANK or _REDUCES.search(call.method) or is_in_other_file(call):
        return False
    maker = call.receiver.call if call.receiver else None
    if maker and is_in_other_file(maker):
        return False  # its method is in another file too, and may reduce
    if call.method == "DistributedSampler":
        return True
    if not seeded and re.fullmatch(r"torch\.rand\w*|(?:numpy\.)?random\.\w+", call.name):
        return True
    return any(value.is_per_rank for value in inputs)


def may_reduce_in_place(call: Call) -> bool:
    """Whether the call may make its first argument the same on all ranks."""
    reduces = _REDUCES.search(call.method) and not is_accelerator(call.receiver)
    return bool(reduces) or is_in_other_file(call)


def declarations(script: TrainingScript, parser: Value | None) -> list[Call]:
    """The `add_argument` calls on this parser."""
    made = parser.made_by("ArgumentParser") if parser else None
    found = script.calls_to("add_argument") if made else []
    return [call for call in found if call.receiver and made in set(call.receiver.origins())]


def flags_of(declaration: Call) -> list[str]:
    """The flags that an `add_argument` call declares."""
    constants = (argument.constant for argument in declaration.arguments)
    return [text for text in constants if isinstance(text, str) and text.startswith("-")]


def parsed_fields(
    script: TrainingScript, parser: Value | None, given: ParsedOptions
) -> dict[str, Value]:
    """The attributes of `parser.parse_args()` that can be known."""
    may_change = _CHANGES_ARGUMENTS.search(script.source.text)
    fields = {}
    for declaration in declarations(script, parser):
        flags = [flag[2:].replace("-", "_") for flag in flags_of(declaration) if flag[1:2] == "-"]
        name = declaration.constant("dest", flags[0] if flags else ...)
        if "rank" in str(name):
            if _is_rank_of_a_matrix(declaration):
                fields[name] = Value(is_setting=True)
        elif name is not ... and "nargs" not in declaration.keywords and not may_change:
            fields[name] = _parsed(declaration, flags, given)
    return fields


def _is_rank_of_a_matrix(declaration: Call) -> bool:
    """Whether a `--rank` flag is LoRA's. A process's rank never has a default such as 8."""
    default, words = declaration.constant("default"), str(declaration.constant("help"))
    return (isinstance(default, int) and default > 1) or bool(_OF_A_MATRIX.search(words))


def _parsed(declaration: Call, flags: list[str], given: ParsedOptions) -> Value:
    """The value that argparse gives to one declared flag."""
    action = declaration.constant("action", "store")
    kind = declaration.keywords.get("type")
    convert = {"int": int, "float": float, "str": str, "pathlib.Path": str}.get(
        kind.name if kind else "str"
    )
    flag = next((flag for flag in flags if flag in given), None)
    if flag and action in ("store_true", "store_false"):
        return Value.of(action == "store_true", given.span(flag))
    if flag and action == "store" and convert and given.text(flag) is not None:
        with suppress(ValueError):
            return Value.of(convert(given.text(flag)), given.span(flag))
    may_be_given = any(full.startswith(short) for short in given.values for full in flags)
    if may_be_given or not given.complete:
        return Value()
    default = declaration.keywords.get("default")
    if default is None and action in ("store", "store_true", "store_false"):
        return Value.of(None if action == "store" else action == "store_false", declaration.span)
    is_converted = default and isinstance(default.constant, str) and convert is not str
    return Value() if default is None or is_converted else default


def training_arguments(given: ParsedOptions, *, has_defaults: bool) -> Call:
    """The TrainingArguments that these flags make. A subclass may have other defaults."""
    keywords = {name: _typed(word, given, name) for name, word in given.values.items()}
    return Call(
        "transformers.TrainingArguments",
        "TrainingArguments",
        next(filter(None, (flag.span for flag in given.flags.values())), None),
        keywords=keywords,
        complete=given.complete and has_defaults,
    )


def _typed(word: Word, given: ParsedOptions, name: str) -> Value:
    """A flag's value as the bool, number or text that it looks like."""
    value: Any = ... if word.known is None else TRUTH.get(word.text.lower(), word.text)
    for convert in (float, int) if isinstance(value, str) else ():
        with suppress(ValueError):
            value = convert(word.text)
    return Value.of(value, given.span(name))
