"""Puts launches, scripts and configs together as jobs, and finds the jobs that are peers."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from firstfault.launch.commands.launch import Launch
from firstfault.launch.commands.launchers import ACCELERATE
from firstfault.launch.commands.options import ParsedOptions, read_script_options
from firstfault.launch.commands.wrappers import MULTI_NODE_WRAPPERS, UNKNOWN_WRAPPER
from firstfault.launch.configs.deepspeed import (
    ConfigConsumer,
    DeepSpeedConfig,
    read_deepspeed_config,
)
from firstfault.launch.configs.settings import Settings, read_settings
from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.inputs import FileFinder, path_key
from firstfault.launch.job import JobSpec
from firstfault.launch.python import libraries
from firstfault.launch.python.modules import LocalModules, read_modules
from firstfault.launch.python.statements import read_script
from firstfault.launch.python.values import TrainingScript, Value
from firstfault.launch.rules.problem import LintProblem, error
from firstfault.launch.shell.tracer import ShellTrace, TracedLaunch
from firstfault.launch.text import UNKNOWN, SourceText, Word, split_at_unknowns
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped

# Flags that only a program built on TrainingArguments has.
_TRAINER_FLAGS = {"per_device_train_batch_size", "load_best_model_at_end", "save_only_model"}
_NEWER_SYNTAX = re.compile(
    r"""\b[fFtT][rR]?["']|^\s*(?:type \w|(?:def|class) \w+\[|except(?:\*| \w[\w.]*,))"""
)
_ALWAYS_WRONG = re.compile("never closed|indent")
_NODE_NAME = re.compile(
    r"(?:node|machine|host|rank|server|worker)[-_]?(?:\d+|[a-z])(?![a-z])|master|main|head|worker|slave"
)


class JobAssembler:
    """Reads the files of jobs, and collects those that are malformed or have to be skipped."""

    def __init__(self, files: FileFinder) -> None:
        self.files = files
        self.problems: list[LintProblem] = []
        self.skipped: list[Skipped] = []
        self.scripts: dict[SourceText, TrainingScript] = {}
        self._modules: dict[object, LocalModules] = {}  # many launches start the same script

    def note_malformed(self, fault: MalformedError, language: str) -> None:
        """Record a config's syntax error, or skip the file if it is a template."""
        source = fault.span.source
        is_template = "template" in source.name.lower() or re.search(r"\{\{|\{%|\$\{", source.text)
        if is_template and source not in self.files.explicit:
            self.skipped.append(Skipped(source.name, "a template"))
            return
        self.problems.append(_syntax_problem(fault, language))

    def note_refused(self, refusal: InputError, source: SourceText) -> None:
        """Skip a file that cannot be read, or raise if the user named it."""
        if source in self.files.explicit:
            raise refusal
        self.skipped.append(Skipped(source.name, str(refusal).removeprefix(f"{source.name}: ")))

    def complete(
        self, job: JobSpec, script: SourceText | None = None, deepspeed: SourceText | None = None
    ) -> JobSpec:
        """A copy of `job` with its training script, arguments and DeepSpeed config filled in.

        `script` and `deepspeed` are files that came with the job, for where it names none.
        """
        launch, self.files.written = job.launch, job.written
        job = replace(job, sources={*job.sources, *filter(None, [launch.config_source])})
        if launch.hostfile:
            job.sources.add(launch.hostfile.source)
        words = launch.script_words
        given = read_script_options(words[1:]) if words else ParsedOptions(complete=False)
        source = script or self._find_script(job)
        if source:
            job.sources.add(source)
            is_named = script is None or script in self.files.explicit
            job.script = self._read_script(source, given, launch, is_named=is_named)
            job.is_script_sure = source in self.files.explicit or _is_at(source, launch)
            job.modules = self._read_modules(job) if job.is_script_sure else None
        made = {call.span: call for call in job.calls if libraries.is_training_arguments(call)}
        if len(made) == 1:
            [job.arguments] = made.values()
        # A script with its own training loop can have flags of these names, with other meanings.
        elif not made and given.values.keys() & _TRAINER_FLAGS and not job.calls_to("backward"):
            job.arguments = libraries.training_arguments(given, has_defaults=False)
        job.deepspeed = self._find_deepspeed(job, given, deepspeed)
        job.settings = self._read_settings(job)
        return job

    def _read_settings(self, job: JobSpec) -> Settings:
        """The framework's settings on the command line, with those of a torchtitan config."""
        settings = read_settings(job.launch)
        path = settings.values.get("job.config_file")
        if path and (source := self.files.named(path, job.folders)):
            job.sources.add(source)
            try:
                settings.add_toml(source)
            except MalformedError as fault:
                self.note_malformed(fault, "TOML")
        return settings

    def _find_script(self, job: JobSpec) -> SourceText | None:
        launch = job.launch
        if not launch.script_words or "no_python" in launch.options:
            return None
        if launch.is_module:
            path = (launch.script or "").replace(".", "/")
            on_disk = FileFinder(disk=self.files.disk)  # a given file of the same name is no module
            names = (f"{path}.py", f"{path}/__main__.py", f"src/{path}.py")
            found = next(filter(None, (on_disk.find(name, launch.folders) for name in names)), None)
            if not found and launch.script:
                self.files.missing[launch.script] = "not found"
            return self.files.open(Path(found.name)) if found else None
        first = launch.script_words[0]
        is_python = first.text.endswith(".py") or first.known is None
        return self.files.named(first, launch.folders) if is_python else None

    def _read_script(
        self, source: SourceText, given: ParsedOptions, launch: Launch, *, is_named: bool
    ) -> TrainingScript | None:
        """Follow the script, or record why not. A syntax error is certain only if `is_named`."""
        alone_on_node = launch.processes_per_node == 1
        try:
            self.scripts[source] = script = read_script(source, given, alone_on_node=alone_on_node)
        except InputError as refusal:
            self.note_refused(refusal, source)
            return None
        except MalformedError as fault:
            self._note_bad_python(fault, is_run=is_named)
            return None
        if script.is_partial:
            self.skipped.append(Skipped(source.name, "some calls lie too deep to be followed"))
        return script

    def _note_bad_python(self, fault: MalformedError, *, is_run: bool) -> None:
        is_newer = _NEWER_SYNTAX.search(fault.span.text) and not _ALWAYS_WRONG.search(fault.problem)
        if "f-string" in fault.problem or is_newer:
            why = f"line {fault.span.line} is wrong, or needs a newer Python than firstfault's"
            self.skipped.append(Skipped(fault.span.source.name, f"{why} ({fault.problem})"))
        else:
            problem = _syntax_problem(fault, "Python")
            self.problems.append(problem if is_run else problem.at_most_warning())

    def _read_modules(self, job: JobSpec) -> LocalModules | None:
        """The user's modules that the job's script imports. Records those that do not parse."""
        if not job.script or not job.folders:
            return None
        launch, own = job.launch, Path(job.script.source.name).parent
        listed = launch.environment.get("PYTHONPATH", Word.of("")).text.split(":")
        path = [*(job.folders if launch.is_module else [own])]
        path += [folder / each for each in filter(None, listed) for folder in job.folders]
        project = self.files.project_around(own)
        above = [
            each for each in dict.fromkeys((*own.parents, *job.folders)) if project.holds(each)
        ]
        likely = [folder for each in above for folder in (each, each / "src")]
        path = list(dict.fromkeys(filter(project.holds, path)))
        key = job.script.source, frozenset(job.script.sure_import_lines), *path
        if key not in self._modules:
            self._modules[key] = read_modules(job.script, path, likely, self.files)
            for fault in self._modules[key].malformed:
                self._note_bad_python(fault, is_run=True)
        return self._modules[key]

    def _find_deepspeed(
        self, job: JobSpec, given: ParsedOptions, beside: SourceText | None
    ) -> DeepSpeedConfig | None:
        """The DeepSpeed config that the job names or holds, or else the one `beside` it."""
        value, consumer = _deepspeed_argument(job)
        if value and value.items is not None and value.span:
            return DeepSpeedConfig(value.as_node(value.span), consumer, named_at=value.span)
        source = None
        if value and isinstance(value.constant, str) and value.constant.lower() != "none":
            source = self.files.named(Word.of(value.constant, value.span), job.folders)
        elif (value is None or value.constant is ...) and (path := _deepspeed_flag(given)):
            source = self.files.named(path, job.folders)
            value = value or Value(path.span)
        source = source or beside
        config = self._read_deepspeed(source, job) if source else None
        return config and config._replace(consumer=consumer, named_at=value.span if value else None)

    def _read_deepspeed(self, source: SourceText, job: JobSpec) -> DeepSpeedConfig | None:
        job.sources.add(source)
        try:
            return read_deepspeed_config(source)
        except MalformedError as fault:
            self.note_malformed(fault, "JSON")
        except InputError as refusal:
            self.note_refused(refusal, source)
        return None


def _is_at(source: SourceText, launch: Launch) -> bool:
    """Whether the launch's own path leads to this script, as far as that path is known."""
    if not launch.script_words or launch.is_module:
        return bool(launch.script_words)
    *unknown, path = split_at_unknowns(launch.script_words[0].text)
    places = (folder / (path.lstrip("/") if unknown else path) for folder in launch.folders)
    return os.path.realpath(source.name) in map(os.path.realpath, places)


def _syntax_problem(fault: MalformedError, language: str) -> LintProblem:
    """A parser's error, or the paste artifact behind it, which the parser's words would hide."""
    line = fault.span.whole_line.text
    if fault.span.source.text.lstrip().startswith("```"):
        in_python, in_config = "syntax-error/markdown", "bad-config-file/markdown"
    elif "\u00a0" in line:
        in_python, in_config = "syntax-error/no-break-space", "bad-config-file/no-break-space"
    elif set(line) & set("\u201c\u201d\u2018\u2019"):
        in_python, in_config = "syntax-error/curly-quotes", "bad-config-file/curly-quotes"
    else:
        in_python, in_config = "syntax-error/syntax", "bad-config-file/syntax"
    wording = in_python if language == "Python" else in_config
    return error(wording, fault.span, language=language, message=fault.problem)


def _deepspeed_flag(given: ParsedOptions) -> Word | None:
    words = (given.get(name) for name in ("deepspeed_config", "deepspeed"))
    return next((word for word in words if word and word.text.endswith("json")), None)


def _deepspeed_argument(job: JobSpec) -> tuple[Value | None, ConfigConsumer | None]:
    """The value that names or holds the job's DeepSpeed config, and what reads it."""
    value = job.arguments.keywords.get("deepspeed") if job.arguments else None
    if job.arguments and value and value.constant is not None:
        return (Value() if "deepspeed" in job.arguments.changed else value), "trainer"
    options = job.launch.options
    if job.launch.engine == "DEEPSPEED" and "deepspeed_config_file" in options:
        name = options.text("deepspeed_config_file")
        return Value.of(name or ..., options.span("deepspeed_config_file")), "accelerate"
    calls = [call for call in job.calls if libraries.is_deepspeed_initialize(call)]
    if len({call.span for call in calls}) == 1:
        keywords = calls[0].keywords
        return keywords.get("config") or keywords.get("config_params"), "deepspeed"
    return None, None


def job_from_trace(start: TracedLaunch, trace: ShellTrace, *, on_disk: bool) -> JobSpec:
    """The job of one launch in a shell script, with what its other launches imply."""
    launch, others = start.launch, [each for each in trace.launches if each is not start]
    return JobSpec(
        launch,
        start.allocation,
        has_other_launches=trace.reaches_other_nodes
        or start.on_some_tasks
        or bool(launch.wrapper(UNKNOWN_WRAPPER) and not launch.wrapper(*MULTI_NODE_WRAPPERS))
        or _may_start_one_node(start)
        or any(_may_start_one_node(each) or each.launch.wrapper("ssh") for each in others),
        on_some_tasks=start.on_some_tasks,
        is_auxiliary=any(each.launch.wrapper(*MULTI_NODE_WRAPPERS) for each in others),
        surroundings=start.surroundings,
        folders=launch.folders if on_disk else (),
        written=trace.written,
        sources=set(trace.scripts),
    )


def _may_start_one_node(start: TracedLaunch) -> bool:
    """Whether it may be one of several background launches that together span the nodes."""
    launch, srun = start.launch, start.launch.wrapper("srun")
    sizes = ("nodes", "ntasks", "nodelist", "het_group")
    if not start.in_background or (srun and all(map(srun.options.lacks, sizes))):
        return False
    return launch.has_launcher or bool(launch.wrapper(*MULTI_NODE_WRAPPERS))


def possible_overrides(jobs: Sequence[JobSpec]) -> ParsedOptions:
    """The flags that may override any config, from launches that choose theirs as they run."""
    overrides = ParsedOptions()
    for job in jobs:
        options = job.launch.options
        named = options.get("config_file")
        if not named or job.launch.config_source:
            continue
        if path_key(named) in job.written:
            overrides.complete = False
        elif named.known is None:
            overrides.complete &= not job.launch.has_unseen_flags
            for name in options.flags.keys() - ACCELERATE.switches - {"config_file"}:
                overrides.set(name, options.flags[name], Word.of(UNKNOWN))
    return overrides


def peer_groups(jobs: Sequence[JobSpec], explicit: Collection[SourceText]) -> list[list[JobSpec]]:
    """Groups of jobs in which each job is one node of the same distributed job."""
    by_file: dict[SourceText, list[JobSpec]] = defaultdict(list)
    for job in jobs:
        place = job.span_of("node_rank") or job.span_of("nodes")
        if place and job.launch.has_launcher and not job.step and not job.launch.starts_other_nodes:
            by_file[place.source].append(job)
    candidates = {source: found[0] for source, found in by_file.items() if len(found) == 1}
    groups: dict[object, list[JobSpec]] = defaultdict(list)
    for source, job in candidates.items():
        stem, marks = _NODE_NAME.subn("", source.name.lower())
        groups[stem if marks else source].append(job)
    given = [job for source, job in candidates.items() if source in explicit]
    if len(given) == len(candidates) and _are_alike(given):
        groups = {None: given}
    return [group for group in groups.values() if len(group) > 1 and _may_be_one_job(group)]


def _are_alike(jobs: Sequence[JobSpec]) -> bool:
    """Whether the launches differ only as the nodes of one job would."""
    if any((job.launch.nodes or 0) < max(2, len(jobs)) for job in jobs):
        return False
    if len({job.launch.node_rank for job in jobs}) == len(jobs):
        return True
    settings = [
        {name: word.text for name, word in job.launch.options.values.items()} for job in jobs
    ]
    return all(each == settings[0] for each in settings) and all(j.is_config_alone for j in jobs)


def _may_be_one_job(group: Sequence[JobSpec]) -> bool:
    """Whether they may be one job. node2.yaml and node4.yaml may be for 2 and for 4 nodes."""
    sizes = {job.launch.nodes for job in group}
    ranks = {job.launch.node_rank for job in group}
    return any((size or 0) > 1 for size in sizes) and (len(ranks) > 1 or len(sizes) == 1)
