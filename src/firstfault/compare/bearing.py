"""Order the changes by how much each may bear on the failure, and say why it may."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firstfault.compare.profile import RunProfile
from firstfault.model.report import Category, Change, ChangeKind, Finding
from firstfault.model.words import name_hosts

# How often a change of each kind breaks a job, whatever the failure.
_WEIGHTS: dict[ChangeKind, int] = {
    "host": 50,
    "transport": 35,
    "code": 30,
    "launch": 30,
    "step-time": 28,
    "system": 25,
    "variable": 20,
    "limit": 20,
    "setting": 18,
    "package": 15,
    "warning": 5,
}
_NAMED, _ON_THE_HOST, _QUOTED, _INNERMOST, _IN_STACK, _OF_ITS_KIND, _ADVISED = (
    60,
    60,
    40,
    50,
    35,
    35,
    15,
)
_CORE = re.compile(
    r"torch|triton|nvidia|flash|deepspeed|accelerate|transformer|lightning|megatron|vllm|numpy"
)
_MODEL_SIZE = (
    r"batch|\bm?bs\b|seq|_len|length|tokens|accum|checkpointing|recompute|precision|(?:bf|fp)16"
    r"|dtype|zero|offload|fsdp|parallel|hidden|layers|model|lora|resolution|world size"
)
_LINKS = r"^transport|nccl|gloo|\bfi_|ucx|rdma|fabric|locked memory|world size|nodes|timeout"
_WAITS = rf"{_LINKS}|^code|^step-time|torch_|parallel|unused|drop_last|accum"
_NATIVE = r"^system|^package (?:torch|triton|nvidia|flash|numpy)|\bld_|cuda"
# What can lead to a failure of each category, as a pattern for "KIND NAME" in lower case.
_LEADS_TO: dict[Category, str] = {
    "gpu-memory": rf"{_MODEL_SIZE}|alloc_conf|the gpu$|memory_util",
    "host-memory": r"workers|prefetch|memory|shm|batch|offload|cache|stream|malloc|world size",
    "resource-limit": r"^limit|workers|prefetch|threads|world size",
    "network": _LINKS,
    "desync": _WAITS,
    "numerics": r"\blr\b|_lr|learning.rate|precision|(?:bf|fp)16|dtype|eps|clip|norm|warmup|scal"
    r"|tf32|attn|optim",
    "environment": rf"{_NATIVE}|offline",
    "native-crash": rf"{_NATIVE}|stack size|thread",
    "hardware": r"gpu|kernel|rdma ports",
    "launch-config": r"^launch|parallel|batch|ifname",
    "unknown": _WAITS,  # a wait that ran out, or an end without a word
    "code": r"^code|world size",
    "data": r"^code|data|path|file|tokenizer|resume|checkpoint$",
    "storage": r"save|file size|cache",
    "external": r"^step-time|^transport|max_steps|epochs|examples|iters|world size|partition",
}
# Here the stack shows only where the job happened to be.
_ANYWHERE = ("gpu-memory", "host-memory", "hardware", "external")
_OF_A_HOST = ("hardware", "network")


class FailureClues(NamedTuple):
    """The bad run's fault, as far as changes are weighed against it."""

    cause: Finding | None = None
    message: str = ""  # with the line of code that raised it
    packages: Sequence[str] = ()  # those in its stack, by pip's names, the innermost last


def ranked(changes: Sequence[Change], failure: FailureClues) -> tuple[Change, ...]:
    """The changes, each with its best reason to bear on the failure, the likeliest first."""
    scored = []
    for change in changes:
        reasons = sorted(_reasons(change, failure), reverse=True)
        is_core = change.kind == "package" and _CORE.match(change.name)
        score = _WEIGHTS[change.kind] + 10 * bool(is_core) + sum(weight for weight, _ in reasons)
        bearing = change.bearing or next((why for _, why in reasons if why), None)
        scored.append((score, change._replace(bearing=bearing)))
    return tuple(change for _, change in sorted(scored, key=lambda each: -each[0]))


def _reasons(change: Change, failure: FailureClues) -> Iterator[tuple[int, str]]:
    if (cause := failure.cause) is None:
        return
    if change.kind == "host":
        yield _ON_THE_HOST, ""
        return
    if change.kind == "warning":
        return
    if change.hosts and cause.hosts and {*cause.hosts} <= {*change.hosts}:
        yield _ON_THE_HOST, "the fault began there"
    if change.kind != "code" and _mentions(failure.message, change.name):
        yield _NAMED, "the error names it"
    elif _is_distinctive(change.bad) and _mentions(failure.message, change.bad):
        yield _QUOTED, "the error has this value"
    if change.kind == "package" and change.name in failure.packages:
        weight = _INNERMOST if change.name == failure.packages[-1] else _IN_STACK
        yield weight // (3 if cause.category in _ANYWHERE else 1), "it is in the failing stack"
    pattern = _LEADS_TO.get(cause.category)
    if pattern and re.search(pattern, f"{change.kind} {change.name}".lower()):
        yield _OF_ITS_KIND, "that can lead to such a failure"
    if change.kind != "code" and _mentions(" ".join((cause.why, *cause.fixes)), change.name):
        yield _ADVISED, ""


def _mentions(text: str, name: str) -> bool:
    """Whether the text has this name as a word of its own, and not as a part of a path."""
    words = re.findall(r"[^\W_]+", name.removeprefix("the "))
    pattern = r"(?<![\w/.])" + r"[\W_]".join(words) + r"(?![\w/])"
    return len("".join(words)) > 2 and re.search(pattern, text, re.IGNORECASE) is not None


def _is_distinctive(value: str) -> bool:
    return re.search(r"[\d/_]", value) is not None


def new_hosts(bad: RunProfile, goods: Sequence[RunProfile], cause: Finding | None) -> list[Change]:
    """The hosts where the fault began, if no good run used them and that may matter.

    A scheduler often gives a job other hosts each time, which by itself tells nothing.
    """
    known = {host.partition(".")[0] for run in goods for host in run.hosts}
    new = {host for host in bad.hosts if host.partition(".")[0] not in known}
    if not (cause and cause.hosts and known and {*cause.hosts} <= new):
        return []
    stands_out = len(new) * 2 <= len(bad.hosts) and cause.category != "external"
    if not (stands_out or cause.category in _OF_A_HOST or cause.action == "exclude-host"):
        return []
    names, verb = (
        name_hosts(cause.hosts),
        "is a new host" if len(cause.hosts) == 1 else "are new hosts",
    )
    why = "the fault began there"
    return [Change("host", "host", None, names, f"{names} {verb}", why, cause.hosts)]
