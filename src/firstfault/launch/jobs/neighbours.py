"""What bears on a launch or a config from beside it: other launches, and other nodes' files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from firstfault.launch.inputs.files import path_key
from firstfault.launch.jobs.job import LAUNCHERS, Job
from firstfault.launch.launchers.accelerate import GRAMMAR
from firstfault.launch.options import Options
from firstfault.launch.shell.tracer import SPREADERS, Start, Trace
from firstfault.launch.text import UNKNOWN, Source, Word

_NODE_NAME = re.compile(
    r"(?:node|machine|host|rank|server|worker)[-_]?(?:\d+|[a-z])(?![a-z])|master|main|head|worker|slave"
)


def job_of(start: Start, trace: Trace, *, on_disk: bool) -> Job:
    others = [each for each in trace.starts if each is not start]
    return Job(
        start.launch,
        start.allocation,
        has_company=trace.reaches_other_nodes
        or start.on_some_tasks
        or _may_be_one_of_many(start)
        or any(_may_be_one_of_many(each) or each.launch.wrapper("ssh") for each in others),
        on_some_tasks=start.on_some_tasks,
        is_side_step=any(each.launch.wrapper(*SPREADERS) for each in others),
        folders=start.launch.folders if on_disk else (),
        written=trace.written,
        sources=set(trace.scripts),
    )


def _may_be_one_of_many(start: Start) -> bool:
    """A monitor in the background is not, nor is an srun over the whole job that is waited for."""
    launch, srun = start.launch, start.launch.wrapper("srun")
    sizes = ("nodes", "ntasks", "nodelist", "het_group")
    if not start.in_background or (srun and all(map(srun.options.lacks, sizes))):
        return False
    return launch.launcher in LAUNCHERS or bool(launch.wrapper(*SPREADERS))


def possible_overrides(jobs: Sequence[Job]) -> Options:
    """What launches that pick or fill in their accelerate config as they run may do to any one."""
    overrides = Options()
    for job in jobs:
        options = job.launch.options
        named = options.get("config_file")
        if not named or job.launch.config_source:
            continue
        if path_key(named) in job.written:
            overrides.complete = False
        elif named.known is None:
            overrides.complete &= not job.launch.has_unseen_flags
            for name in options.flags.keys() - GRAMMAR.switches - {"config_file"}:
                overrides.set(name, options.flags[name], Word.of(UNKNOWN))
    return overrides


def peer_groups(jobs: Sequence[Job], named_outright: Collection[Source]) -> list[list[Job]]:
    """The jobs that are each one node of the same job."""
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
    return [group for group in groups.values() if len(group) > 1 and _may_be_one_job(group)]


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
