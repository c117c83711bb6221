"""Rules for the options that Megatron's `validate_args` refuses, apart from sizes."""

from __future__ import annotations

import re

from firstfault.launch.configs.frameworks import MEGATRON
from firstfault.launch.job import JobSpec
from firstfault.launch.rules.parallel import framework_of
from firstfault.launch.rules.problem import Problems, error, warning

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_MEGATRON_FSDP = ("use_torch_fsdp2", "use_megatron_fsdp", "use_custom_fsdp")
_EXCLUDES = {
    "use_torch_fsdp2": (
        "pipeline_model_parallel_size expert_model_parallel_size use_distributed_optimizer fp16"
    ),
    "bf16": "fp16",
    "train_iters": "train_samples lr_decay_samples lr_warmup_samples",
    "train_samples": "lr_decay_iters lr_warmup_iters",
    "lr_warmup_fraction": "lr_warmup_iters lr_warmup_samples",
}
# Options that are all chosen, and the others of which they need one.
_NEEDS = (
    ("use_torch_fsdp2", "untie_embeddings_and_output_weights"),
    ("use_torch_fsdp2", "no_gradient_accumulation_fusion"),
    ("overlap_param_gather", "overlap_grad_reduce"),
    ("overlap_param_gather", "use_distributed_optimizer use_megatron_fsdp optimizer"),
    ("fp8_param_gather", "use_distributed_optimizer use_torch_fsdp2 use_megatron_fsdp"),
    ("expert_model_parallel_size", "num_experts"),
    ("num_experts tensor_model_parallel_size", "sequence_parallel deepspeed"),
    ("tp_comm_overlap", "sequence_parallel"),
    ("fp16_lm_cross_entropy", "fp16"),
    ("save", "save_interval persistent_save_interval"),
)


def _is_chosen(job: JobSpec, name: str) -> bool:
    """Whether an option is given with a known value that is no number, or a number above 1."""
    word = job.settings.values.get(name)
    return bool(word and word.known and (word.number is None or word.number > 1))


def connections(job: JobSpec) -> Problems:
    """Find a CUDA_DEVICE_MAX_CONNECTIONS that Megatron refuses. An unset one may be inherited."""
    word, values = job.environment.get(_CONNECTIONS), job.settings.values
    if not word or not word.span or word.number is None or framework_of(job) is not MEGATRON:
        return
    fsdp = next((name for name in _MEGATRON_FSDP if _is_chosen(job, name)), None)
    if fsdp and word.number == 1:
        flag = job.settings.spellings[fsdp]
        yield error("megatron-connections-unset/fsdp", word.span, values[fsdp].span, flag=flag)
    if fsdp or word.number == 1 or job.settings.has_unseen:
        return
    source = word.span.source
    is_exempt = re.search(r"(?i)b[23]00|blackwell|rocm|overlap.moe", source.name + source.text)
    for name in () if is_exempt else ("tensor_model_parallel_size", "context_parallel_size"):
        if _is_chosen(job, name):
            spans, flag = (word.span, values[name].span), job.settings.spellings[name]
            yield warning("megatron-connections-unset/not-one", *spans, suggest=1, flag=flag)


def excluded_options(job: JobSpec) -> Problems:
    """Find options that exclude each other."""
    settings = job.settings
    if framework_of(job) is not MEGATRON or "skip_train" in settings.values:
        return
    for name, others in _EXCLUDES.items():
        for other in others.split():
            if _is_chosen(job, name) and _is_chosen(job, other):
                spans = settings.values[other].span, settings.values[name].span
                flags = {"flag": settings.spellings[name], "other": settings.spellings[other]}
                yield error("megatron-options-conflict/excludes", *spans, **flags)


def missing_options(job: JobSpec) -> Problems:
    """Find options that need another. Only Megatron's own scripts are known to fill in none."""
    settings = job.settings
    is_own = re.search(r"\bpretrain_(?:gpt|bert|t5|mamba|hybrid)\.py$", job.launch.script or "")
    may_fill_in = f"{MEGATRON.replaces_sizes}|{MEGATRON.other_defaults}|skip_train"
    if not is_own or settings.has_unseen or settings.has_any(may_fill_in):
        return
    for chosen, needed in _NEEDS:
        names = chosen.split()
        is_met = any(name in settings.values for name in needed.split())
        if not is_met and all(_is_chosen(job, name) for name in names):
            yield error(
                "megatron-options-conflict/needs",
                *(settings.values[name].span for name in names),
                certain=not settings.takes_arguments,
                flag=" with ".join(settings.spellings[name] for name in names),
                other="--" + needed.split()[0].replace("_", "-"),
            )


RULES = (connections, excluded_options, missing_options)
