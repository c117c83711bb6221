"""Rules that compare a framework's parallel sizes with its ranks, its model and its batches."""

from __future__ import annotations

import re
from math import prod
from typing import NamedTuple

from firstfault.launch.commands.schedulers import REPLICAS
from firstfault.launch.configs.frameworks import FRAMEWORKS, Framework, Requirement
from firstfault.launch.job import JobSpec
from firstfault.launch.rules.gpus import visible_gpus
from firstfault.launch.rules.problem import Problems, error
from firstfault.launch.text import Span

_WORDINGS = {
    "multiple": "parallel-sizes-do-not-divide/multiple",
    "nested": "parallel-sizes-do-not-divide/nested",
    "equal": "parallel-sizes-do-not-divide/equal",
    "at-least": "parallel-sizes-do-not-divide/at-least",
}
# In any other program, a group of ranks has one of these names. A server has ranks of its own.
_GROUP_SIZE = re.compile(
    r"(?!.*(?:vllm|sglang|rollout|generat|infer|teacher|target|serve))(?:.*\.)?"
    r"(?:(?:(?:ulysses_)?sequence|context|(?:tensor|pipeline|expert)(?:_model)?)_parallel"
    r"|ulysses|tp|pp|cp|sp)_(?:size|degree|dim)"
)


class _Size(NamedTuple):
    """A number, with the words and the places that explain it."""

    value: int
    words: str = ""
    spans: tuple[Span | None, ...] = ()
    is_certain: bool = True


def _product(sizes: list[_Size]) -> _Size:
    shown = [size for size in sizes if size.value > 1] or [size for size in sizes if size.words][:1]
    value, words = prod(size.value for size in sizes), " x ".join(size.words for size in shown)
    spans = tuple(span for size in shown for span in size.spans)
    is_certain = all(size.is_certain for size in sizes)
    return _Size(value, f"{words} = {value}" if len(shown) > 1 else words, spans, is_certain)


def _launched_ranks(job: JobSpec) -> _Size | None:
    """The world size that the launch gives, if it is known."""
    launch, spans = job.launch, (job.size_span, job.span_of("nodes"))
    size, is_certain = launch.world_size, True
    if not launch.has_launcher:
        size = size or (job.step.tasks if job.step else None)
        # With one task on a node, the program may start the node's ranks itself.
        each = job.step.tasks_per_node if job.step else None
        is_certain = (each.value if each else launch.processes_per_node) != 1
        size = None if size == 1 or launch.wrapper(REPLICAS) else size
    elif not size and launch.nodes and launch.nodes == launch.min_nodes:
        gpus = visible_gpus(job)[0]
        may_have_more = job.allocation and "exclusive" in job.allocation
        if gpus and launch.options.text("nproc_per_node") in ("gpu", "auto") and not may_have_more:
            size, spans = launch.nodes * gpus.value, (gpus.span, job.span_of("nodes"))
    if not size or size < 1:
        return None
    return _Size(size, f"the world size ({size})", spans, is_certain)


class _Sizes:
    """The sizes of one job under one framework."""

    def __init__(self, job: JobSpec, framework: Framework) -> None:
        self.job, self.framework, self.settings = job, framework, job.settings
        settings = job.settings
        self.is_own_script = re.search(framework.own_script, job.launch.script or "")
        self.has_defaults = not (
            settings.has_unseen
            or settings.has_any(framework.other_defaults)
            or not self.is_own_script
            or ("job.config_file" in settings.values and not settings.has_file)
        )

    def size(self, short: str) -> _Size | None:
        """The size with this short name, if it is known."""
        framework, settings = self.framework, self.settings
        if short.isdigit():
            return _Size(int(short), short)
        if short == "world":
            own = self.product(framework.world) if framework.world else None
            if own:
                return own._replace(words=f"the world size ({own.value})")
            return None if framework.own_script else _launched_ranks(self.job)
        if short in framework.quotients:
            words, *operands = framework.quotients[short]
            whole, parts = map(self.product, operands)
            if not whole or not parts or whole.value % parts.value:
                return None
            value, is_certain = whole.value // parts.value, whole.is_certain and parts.is_certain
            return _Size(value, f"{words} ({value})", whole.spans + parts.spans, is_certain)
        for name in framework.sizes[short].split():
            if name in settings.values:
                return _given(self.job, name)
        is_one = short in framework.ones.split() and self.has_defaults
        return _Size(1, is_certain=not settings.takes_arguments) if is_one else None

    def product(self, names: str, *, of_known: bool = False) -> _Size | None:
        """The product of these sizes. With `of_known`, the others are left out."""
        sizes = [self.size(short) for short in names.split()]
        known = [size for size in sizes if size and (size.words or not of_known)]
        return _product(known) if known and (of_known or len(known) == len(sizes)) else None

    def problems(self, rule: Requirement) -> Problems:
        """Find whether the job breaks the requirement."""
        condition = self.size(rule.when) if rule.when else _Size(2)
        least = 1 if rule.relation == "equal" else 2
        if (
            not condition
            or condition.value < least
            or (rule.unless and self.settings.has_any(rule.unless))
        ):
            return
        if rule.in_own_script and not self.is_own_script:
            return
        # No further factor can mend a product that is already too large, or does not divide.
        whole = self.product(rule.whole)
        parts = self.product(rule.parts, of_known=rule.relation != "equal")
        if not whole or not parts:
            return
        is_broken = {
            "multiple": whole.value % parts.value != 0,
            "nested": whole.value % parts.value != 0 and parts.value % whole.value != 0,
            "equal": whole.value % parts.value == 0 and whole.value != parts.value,
            "at-least": whole.value < parts.value,
        }[rule.relation]
        if is_broken:
            yield error(
                _WORDINGS[rule.relation],
                *parts.spans,
                *whole.spans,
                certain=rule.is_certain and whole.is_certain and parts.is_certain,
                framework=self.framework.name,
                whole=whole.words,
                parts=parts.words,
            )


def _given(job: JobSpec, name: str) -> _Size | None:
    """The setting, if it is a positive number."""
    settings, value = job.settings, job.settings.number(name)
    if not value or value < 1:
        return None
    words, span = f"{settings.spellings[name]} ({value})", settings.values[name].span
    return _Size(value, words, (span,), name not in settings.may_be_overridden)


def framework_of(job: JobSpec) -> Framework | None:
    """The framework that the job's script or settings belong to."""
    names = [job.launch.script or "", *job.settings.values]
    marked = (each for each in FRAMEWORKS if any(re.fullmatch(each.marks, n) for n in names))
    return next(marked, None)


def sizes_divide(job: JobSpec) -> Problems:
    """Find sizes that a framework refuses, for this number of ranks or for each other."""
    if framework := framework_of(job):
        sizes = _Sizes(job, framework)
        for rule in (
            () if job.settings.has_any(framework.replaces_sizes) else framework.requirements
        ):
            yield from sizes.problems(rule)


def groups_divide_ranks(job: JobSpec) -> Problems:
    """Find, in any other program, a size of a group of ranks that does not divide the ranks."""
    world = _launched_ranks(job) if job.launch.has_launcher and not framework_of(job) else None
    for name in filter(_GROUP_SIZE.fullmatch, job.settings.values):
        size = _given(job, name)
        if world and size and world.value % size.value:
            # verl's other trainers build the same mesh.
            is_verl = (job.launch.script or "").startswith("verl.trainer.")
            yield error(
                "parallel-sizes-do-not-divide/multiple",
                *size.spans,
                *world.spans,
                certain=is_verl and size.is_certain,
                framework="verl" if is_verl else "The program probably",
                whole=world.words,
                parts=size.words,
            )


RULES = (sizes_divide, groups_divide_ranks)
