"""Rules that compare the ranks on a node with its GPUs."""

from __future__ import annotations

import re
from typing import Literal

from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.slurm import LocatedCount, read_step
from firstfault.launch.job import JobSpec
from firstfault.launch.python.values import Call, Value
from firstfault.launch.rules.problem import Problems, error, note
from firstfault.launch.text import Word
from firstfault.model.words import counted

_Limit = Literal["gpu_ids", "CUDA_VISIBLE_DEVICES", "task", "job"]
_TOO_FEW_GPUS = {
    "gpu_ids": "invalid-device-ordinal/listed",
    "CUDA_VISIBLE_DEVICES": "invalid-device-ordinal/listed",
    "task": "invalid-device-ordinal/per-task",
    "job": "invalid-device-ordinal/requested",
}
_CHOOSES_GPU = r"set_device|set_default_device|CUDA_VISIBLE_DEVICES|cuda\.device\(|Accelerator|gloo"


def _count_ids(word: Word | None) -> LocatedCount | None:
    if word and re.fullmatch(r"\d+(?:, ?\d+)*", word.text):
        return LocatedCount(word.text.count(",") + 1, word.span)
    return None


def visible_gpus(job: JobSpec) -> tuple[LocatedCount | None, _Limit]:
    """How many GPUs a launcher sees, and which setting decides that."""
    launch = job.launch
    chosen = launch.options.get("gpu_ids") if launch.launcher == "accelerate" else None
    if chosen and (not chosen.known or _count_ids(chosen)):
        return _count_ids(chosen), "gpu_ids"
    # Slurm sets the variable anew for each step, and the deepspeed launcher drops it.
    is_kept = launch.launcher != "deepspeed" and not launch.wrapper("srun")
    if is_kept and (ids := _count_ids(launch.environment.get("CUDA_VISIBLE_DEVICES"))):
        return ids, "CUDA_VISIBLE_DEVICES"
    if job.step and launch.has_launcher and job.step.gpus_per_task:
        return job.step.gpus_per_task, "task"
    step = job.step or (read_step(job.allocation, ParsedOptions()) if job.allocation else None)
    return (step.gpus_per_node if step else None), "job"


def ranks_against_gpus(job: JobSpec) -> Problems:
    """Find more ranks than GPUs on a node, or GPUs from Slurm that no rank uses."""
    launch, is_accelerate = job.launch, job.launch.launcher == "accelerate"
    ranks, (gpus, limit) = launch.processes_per_node, visible_gpus(job)
    # accelerate's default config cannot be seen, and is seldom one for several machines.
    is_guess = is_accelerate and launch.nodes is None and "nodes" not in launch.words
    if is_guess and not (launch.config_source or "config_file" in launch.options or job.step):
        ranks = launch.world_size
    if not ranks or not gpus or not gpus.value or launch.launcher == "other":
        return
    values = {"per_node": counted(ranks, "rank"), "gpus": counted(gpus.value, "GPU"), "key": limit}
    values["scheduler"] = job.scheduler
    if ranks > gpus.value:
        text = job.code + " ".join(word.text for word in launch.script_words)
        may_share = "gloo" in text or "CUDA_VISIBLE_DEVICES" in text or not launch.has_launcher
        may_share |= bool(job.allocation and "exclusive" in job.allocation)
        total = gpus.value * (launch.nodes or 1) if is_accelerate else gpus.value
        spans, is_wrong = (job.size_span, gpus.span), not may_share and not is_guess
        yield error(_TOO_FEW_GPUS[limit], *spans, suggest=total, certain=is_wrong, **values)
    elif ranks < gpus.value and launch.has_launcher and limit == "job":
        tasks = job.step.tasks_per_node if job.step else None
        if not job.has_other_launches and (not tasks or tasks.value == 1):
            spans = job.size_span or launch.span, gpus.span
            yield note("gpus-left-idle/requested", *spans, **values)


def _is_first_gpu(value: Value | None) -> bool:
    if value and value.call and value.call.name == "torch.device":
        return len(value.call.arguments) == 1 and _is_first_gpu(value.call.arguments[0])
    return value is not None and value.constant in ("cuda", "cuda:0", 0)


def _moves_to_first_gpu(call: Call) -> bool:
    if call.method == "cuda":
        return call.complete and not call.keywords and all(map(_is_first_gpu, call.arguments))
    return call.method == "to" and _is_first_gpu(call.argument("device", 0))


def all_ranks_on_one_gpu(job: JobSpec) -> Problems:
    """Find a DDP model that every rank moves to cuda:0."""
    if job.shares_node is False or (job.step and not job.launch.has_launcher):
        return
    chooses = re.search(_CHOOSES_GPU, job.code) or "virtual_local_rank" in job.launch.options
    if chooses or not job.calls_to("init_process_group"):
        return
    for wrap in job.calls_to("DistributedDataParallel", "DDP"):
        model = wrap.argument("module", 0)
        move = model.made_by("to", "cuda") if model else None
        if move and _moves_to_first_gpu(move) and not job.other_code_may(_CHOOSES_GPU, move):
            is_wrong = job.shares_node and move.surely_runs and wrap.surely_runs
            yield error("duplicate-gpu/no-set-device", move.span, job.size_span, certain=is_wrong)


def global_rank_as_device(job: JobSpec) -> Problems:
    """Find `set_device(rank)` in a job of several nodes."""
    for call in job.calls_to("set_device") if (job.launch.min_nodes or 0) > 1 else ():
        if call.arguments and call.arguments[0].is_global_rank:
            spans = call.span, job.span_of("nodes")
            yield error("invalid-device-ordinal/global-rank", *spans, certain=call.surely_runs)


RULES = (ranks_against_gpus, all_ranks_on_one_gpu, global_rank_as_device)
