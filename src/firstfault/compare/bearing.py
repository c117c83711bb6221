"""Order the changes by how much each may bear on the failure, and say why it may."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firstfault.compare.profile import RunProfile, short_host
from firstfault.model.report import Category, Change, ChangeKind, Finding
from firstfault.model.words import name_hosts

# A judgement of how readily a change of each kind breaks a job, whatever the failure.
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
# What each reason adds to that.
_NAMED = _ON_THE_HOST = 60
_INNERMOST, _QUOTED, _IN_STACK, _OF_ITS_KIND, _ADVISED, _CENTRAL = 50, 40, 35, 35, 15, 10
_MODEL_SIZE = (
    r"batch|\bm?bs\b|seq|_len|length|tokens|accum|checkpointing|recompute|precision|(?:bf|fp)16"
    r"|dtype|zero|offload|fsdp|parallel(?!ism)|hidden|layers|model|lora|resolution|world.size"
)
_CENTRAL_NAMES: dict[ChangeKind, str] = {
    "package": "torch|triton|nvidia|flash|deepspeed|accelerate|transformer|lightning|megatron|vllm",
    "setting": _MODEL_SIZE,
}
_LINKS = r"^transport|nccl|gloo|\bfi_|ucx|rdma|fabric|locked memory|world.size|nodes|timeout"
_WAITS = rf"{_LINKS}|^code|^step-time|torch_|parallel(?!ism)|unused|drop_last|accum"
_NATIVE = r"^system|^package (?:torch|triton|nvidia|flash|numpy)|\bld_|cuda"
# What can lead to a failure of each category, as a pattern for "KIND NAME" in lower case.
_LEADS_TO: dict[Category, str] = {
    "gpu-memory": rf"{_MODEL_SIZE}|alloc_conf|the gpu$|memory_util",
    "host-memory": r"workers|prefetch|memory|shm|batch|offload|cache|stream|malloc|world.size",
    "resource-limit": r"^limit|workers|prefetch|threads|world.size",
    "network": _LINKS,
    "desync": _WAITS,
    "numerics": r"\blr\b|_lr|learning.rate|precision|(?:bf|fp)16|dtype|eps|clip|norm|warmup|scal"
    r"|tf32|attn|optim",
    "environment": rf"{_NATIVE}|offline",
    "native-crash": rf"{_NATIVE}|stack size|thread",
    "hardware": r"gpu|kernel|rdma ports",
    "launch-config": r"^launch|parallel(?!ism)|batch|ifname",
    "unknown": _WAITS,  # a wait that ran out, or an end without a word
    "code": r"^code|world.size",
    "data": r"^code|data|path|file|tokenizer(?!s_)|resume|checkpoint$",
    "storage": r"save|file size|cache",
    "external": r"^step-time|^transport|max_steps|epochs|examples|iters|world.size|partition",
}
# Here the stack shows only where the job happened to be.
_ANYWHERE = ("gpu-memory", "host-memory", "hardware", "external")
_BEGAN_THERE = "the fault began there"
_OF_A_HOST = ("hardware", "network")


class FailureClues(NamedTuple):
    """The bad run's fault, as far as changes are weighed against it."""

    cause: Finding | None = None
    message: str = ""
    packages: Sequence[str] = ()  # those in its stack, by pip's names, the innermost last


def ranked(changes: Sequence[Change], failure: FailureClues) -> tuple[Change, ...]:
    """The changes, each with its best reason to bear on the failure, the likeliest first."""
    scored = []
    for change in changes:
        reasons = sorted(_reasons(change, failure), reverse=True)
        score = _WEIGHTS[change.kind] + sum(weight for weight, _ in reasons)
        bearing = next((why for _, why in reasons if why), None)
        scored.append((score, change._replace(bearing=bearing)))
    return tuple(change for _, change in sorted(scored, key=lambda each: -each[0]))


def _reasons(change: Change, failure: FailureClues) -> Iterator[tuple[int, str]]:
    """Each weight that the change gains, with the words for it if there are any."""
    if (names := _CENTRAL_NAMES.get(change.kind)) and re.search(names, change.name.lower()):
        yield _CENTRAL, ""
    if (cause := failure.cause) is None:
        return
    if change.kind == "host":
        yield _ON_THE_HOST, _BEGAN_THERE
        return
    if change.kind == "warning":
        return
    if change.hosts and cause.hosts and {*cause.hosts} <= {*change.hosts}:
        yield _ON_THE_HOST, _BEGAN_THERE
    if change.kind != "code" and _mentions(failure.message, change.name):
        yield _NAMED, "the error names it"
    elif _is_distinctive(change.bad) and _mentions(failure.message, change.bad):
        yield _QUOTED, "the error has this value"
    if change.kind == "package" and change.name in failure.packages:
        weight = _INNERMOST if change.name == failure.packages[-1] else _IN_STACK
        yield weight // (3 if cause.category in _ANYWHERE else 1), "it is in the failing stack"
    pattern = _LEADS_TO.get(cause.category)
    if pattern and re.search(pattern, f"{change.kind} {change.name}".lower()):
        yield _OF_ITS_KIND, "it can matter in a failure of this kind"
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
    # A log that went well may name only the host of rank 0.
    listed = (run for run in goods if run.has_all_hosts or len(run.hosts) >= len(bad.hosts))
    known = {short_host(host) for run in goods for host in run.hosts} if any(listed) else set()
    new = {host for host in bad.hosts if short_host(host) not in known}
    if not (cause and cause.hosts and known and {*cause.hosts} <= new):
        return []
    stands_out = len(new) * 2 <= len(bad.hosts) and cause.category != "external"
    if not (stands_out or cause.category in _OF_A_HOST or cause.action == "exclude-host"):
        return []
    names = name_hosts(cause.hosts)
    statement = f"{names} are new hosts" if cause.hosts[1:] else f"{names} is a new host"
    return [Change("host", "host", None, names, statement, hosts=cause.hosts)]
