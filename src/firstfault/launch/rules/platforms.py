"""Rules for what only Kubernetes, PBS and LSF jobs can get wrong."""

from __future__ import annotations

import re

from firstfault.launch.commands.options import read_script_options
from firstfault.launch.commands.schedulers import Request
from firstfault.launch.commands.slurm import count
from firstfault.launch.job import JobSpec
from firstfault.launch.rules.problem import Problems, error, warning
from firstfault.launch.text import Span
from firstfault.model.words import counted


def shared_memory(job: JobSpec) -> Problems:
    """Find a pod with the default /dev/shm, whose DataLoader workers or ranks need more."""
    request = job.allocation
    if not isinstance(request, Request) or not request.default_shm:
        return
    gpus, launch = count(request, "gpus_per_node"), job.launch
    if workers := _loader_workers(job):
        yield warning("shm-too-small/workers", request.default_shm, workers)
    elif gpus and gpus.value > 1 and launch.variable("NCCL_SHM_DISABLE") != "1":
        is_one_rank = launch.has_launcher and launch.processes_per_node == 1
        if not is_one_rank and (launch.has_launcher or "PET_NNODES" in launch.environment):
            values = {"gpus": counted(gpus.value, "GPU")}
            yield warning("shm-too-small/ranks", request.default_shm, gpus.span, **values)


def _loader_workers(job: JobSpec) -> Span | None:
    """Where the job asks for DataLoader workers, if it does."""
    for call in job.calls_to("DataLoader"):
        value = call.constant("num_workers", 0)
        if type(value) is int and value > 0:
            return call.span_of("num_workers")
    for name, word in read_script_options(job.launch.script_words[1:]).values.items():
        if re.fullmatch(r"(?:dataloader_)?num_workers", name) and (word.number or 0) > 0:
            return word.span
    return None


def directives(job: JobSpec) -> Problems:
    """Find #PBS lines that come too late, and sizes that are written as shell variables."""
    request = job.allocation
    if not isinstance(request, Request):
        return
    if request.ignored:
        *late, first_command = request.ignored
        yield warning("directive-ignored/too-late", *late[:3], first_command)
    for line in request.directives:
        found = re.search(r"\$\{?(\w+)\}?", line.text)
        # A variable that the script does not set is a template's placeholder.
        if found and line.span and re.search(rf"\b{found[1]}=", line.span.source.text):
            values = {"value": found[0], "scheduler": request.scheduler}
            yield error("directive-ignored/variable", line.cut(*found.span()).span, **values)


def starter_larger_than_job(job: JobSpec) -> Problems:
    """Find an mpiexec or jsrun that places its tasks on more nodes than the job has."""
    held, asked = count(job.allocation, "nodes"), job.step.nodes if job.step else None
    if job.scheduler in ("PBS", "LSF") and held and asked and asked.value > held.value:
        values = {"asked": asked.value, "held": held.value, "starter": job.starter_name}
        yield error("node-count-differs/starter", asked.span, held.span, **values)


RULES = (shared_memory, directives, starter_larger_than_job)
