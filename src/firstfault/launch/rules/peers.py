"""The configs or scripts of several nodes of one job, against each other."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence

from firstfault.launch.description import Launch
from firstfault.launch.findings.problem import Problem, error
from firstfault.launch.jobs.job import Job
from firstfault.launch.text import Source

_NODE_NAME = re.compile(
    r"(?:node|machine|host|rank|server|worker)[-_]?(?:\d+|[a-z])(?![a-z])|master|main|head|worker|slave"
)
_SHARED: dict[str, tuple[str, str, Callable[[Launch], object]]] = {
    "nodes": ("node-count-differs", "number of nodes", lambda launch: launch.nodes),
    "processes": (
        "rank-outside-world",
        "num_processes",
        lambda launch: launch.options.number("num_processes"),
    ),
    "host": ("master-address-wrong", "main address", lambda launch: launch.rendezvous.host),
    "port": ("rendezvous-settings-differ", "port", lambda launch: launch.rendezvous.port),
    "id": ("rendezvous-settings-differ", "rendezvous id", lambda launch: launch.rendezvous.id),
}
_MUST_AGREE = ("distributed_type", "mixed_precision", "zero_stage", "fsdp_sharding_strategy")


def peer_problems(jobs: Sequence[Job], named_outright: Collection[Source]) -> Iterator[Problem]:
    by_file: dict[Source, list[Job]] = defaultdict(list)
    for job in jobs:
        place = job.given("node_rank") or job.given("nodes")
        if place and job.has_launcher and not job.step and not job.launch.starts_other_nodes:
            by_file[place.source].append(job)
    candidates = {source: found[0] for source, found in by_file.items() if len(found) == 1}
    groups: dict[object, list[Job]] = defaultdict(list)
    for source, job in candidates.items():
        stem, marks = _NODE_NAME.subn("", source.name.lower())
        groups[stem if marks else source].append(job)
    given = [job for source, job in candidates.items() if source in named_outright]
    if len(given) == len(candidates) and _are_alike(given):
        groups = {None: given}
    for group in groups.values():
        if len(group) > 1 and _may_be_one_job(group):
            yield from _compare(group)


def _are_alike(jobs: Sequence[Job]) -> bool:
    """Files with no telling names are one job's if they differ only as its nodes would."""
    if any((job.launch.nodes or 0) < max(2, len(jobs)) for job in jobs):
        return False
    if len({job.launch.node_rank for job in jobs}) == len(jobs):
        return True
    settings = [
        {name: word.text for name, word in job.launch.options.values.items()} for job in jobs
    ]
    return all(each == settings[0] for each in settings) and all(j.is_config_alone for j in jobs)


def _may_be_one_job(group: Sequence[Job]) -> bool:
    """node2.yaml and node4.yaml may as well be for jobs of two and of four nodes."""
    sizes = {job.launch.nodes for job in group}
    ranks = {job.launch.node_rank for job in group}
    return any((size or 0) > 1 for size in sizes) and (len(ranks) > 1 or len(sizes) == 1)


def _compare(group: Sequence[Job]) -> Iterator[Problem]:
    first, *others = sorted(group, key=lambda job: job.launch.node_rank or 0)
    taken = {first.launch.node_rank: first}
    for job in others:
        rank = job.launch.node_rank
        if rank is not None and rank in taken and job.launch.rendezvous.backend == "static":
            free = next(each for each in range(len(group) + 1) if each not in taken)
            place = job.given("node_rank")
            yield error(
                "duplicate-node-rank",
                f"Two nodes have the node rank {rank}, and both wait for rank {free}.",
                place or job.given("nodes"),
                taken[rank].given("node_rank"),
                to=place and free,
            )
        taken.setdefault(rank, job)
        yield from _differences(job, first)


def _differences(job: Job, first: Job) -> Iterator[Problem]:
    here, there = job.launch, first.launch
    is_accelerate = here.launcher == there.launcher == "accelerate"
    for key, (cause, what, read) in _SHARED.items():
        mine, theirs, place = read(here), read(there), job.given(key)
        if mine is None or theirs is None or mine == theirs:
            continue
        # A host has many names, and nodes may have unequal numbers of GPUs.
        are_addresses = all(re.fullmatch(r"(?!127|0)[\d.]+", str(each)) for each in (mine, theirs))
        reason = f"The {what} is {mine} on this node, and {theirs} on the other."
        yield error(
            cause, reason, place or here.span, first.given(key), to=place and theirs
        ).unless_sure(are_addresses if key == "host" else key != "processes")
    for name in _MUST_AGREE if is_accelerate else ():
        mine, theirs = here.options.text(name), there.options.text(name)
        if mine and theirs and mine != theirs:
            reason = f"{name} is {mine} on this node, and {theirs} on the other."
            places = here.options.span(name), there.options.span(name)
            yield error("accelerate-settings-conflict", reason, *places).unless_sure(False)
