"""Follow a launch to its script and its DeepSpeed config."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from firstfault.launch.description import Launch
from firstfault.launch.findings.problem import Problem, error
from firstfault.launch.formats.deepspeed_config import (
    DeepSpeedConfig,
    Reader,
    read_deepspeed_config,
)
from firstfault.launch.formats.document import MalformedError
from firstfault.launch.inputs.files import Files
from firstfault.launch.jobs.job import Job
from firstfault.launch.options import Options, read_script_options
from firstfault.launch.script import libraries
from firstfault.launch.script.arguments import training_arguments
from firstfault.launch.script.reader import read_script
from firstfault.launch.script.values import Call, Script, Value
from firstfault.launch.text import Source, Span, Word
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped

# Flags that only a program built on TrainingArguments has.
_TRAINER_FLAGS = ("per_device_train_batch_size", "load_best_model_at_end", "save_only_model")
_NEWER_SYNTAX = re.compile(
    r"""\b[fFtT][rR]?["']|^\s*(?:type \w|(?:def|class) \w+\[|except(?:\*| \w[\w.]*,))"""
)


class Assembler:
    """Reads the files of jobs, and keeps what it meets on the way."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.problems: list[Problem] = []
        self.skipped: list[Skipped] = []
        self.scripts: dict[Source, Script] = {}

    def malformed(self, fault: MalformedError, language: str) -> None:
        source = fault.span.source
        is_template = "template" in source.name.lower() or re.search(r"\{\{|\{%|\$\{", source.text)
        if is_template and source not in self.files.named_outright:
            self.skipped.append(Skipped(source.name, "a template"))
            return
        reason = f"It is not valid {language}: {_paste_damage(fault.span) or fault.problem}."
        fix = "Correct the syntax at that line, or just before it."
        self.problems.append(error("bad-config-file", reason, fault.span, fix=fix))

    def refused(self, refusal: InputError, source: Source) -> None:
        """A file that was named outright stops the command; one that was only met does not."""
        if source in self.files.named_outright:
            raise refusal
        self.skipped.append(Skipped(source.name, str(refusal).removeprefix(f"{source.name}: ")))

    def complete(
        self, job: Job, script: Source | None = None, deepspeed: Source | None = None
    ) -> Job:
        """`script` and `deepspeed` are files that came with the job, for where it names none."""
        launch, self.files.written = job.launch, job.written
        job = replace(job, sources={*job.sources, *filter(None, [launch.config_source])})
        if launch.hostfile:
            job.sources.add(launch.hostfile.source)
        words = launch.script_words
        given = read_script_options(words[1:]) if words else Options(complete=False)
        source = script or self._find_script(job)
        if source:
            job.sources.add(source)
            is_named = script is None or script in self.files.named_outright
            job.script = self._read_script(source, given, launch, is_named=is_named)
        made = {call.span: call for call in job.calls if libraries.is_training_arguments(call)}
        if len(made) == 1:
            [job.arguments] = made.values()
        elif not made and any(flag in given for flag in _TRAINER_FLAGS) and _may_use_trainer(job):
            job.arguments = training_arguments(given, has_defaults=False)
        job.deepspeed = self._find_deepspeed(job, given, deepspeed)
        return job

    def _find_script(self, job: Job) -> Source | None:
        launch = job.launch
        if not launch.script_words or "no_python" in launch.options:
            return None
        if launch.is_module:
            path = (launch.script or "").replace(".", "/")
            on_disk = Files(disk=self.files.disk)  # a given file of the same name is no module
            found = on_disk.find(f"{path}.py", launch.folders)
            return self.files.open(Path(found.name)) if found else None
        first = launch.script_words[0]
        is_python = first.text.endswith(".py") or first.known is None
        return self.files.named(first, launch.folders) if is_python else None

    def _read_script(
        self, source: Source, given: Options, launch: Launch, *, is_named: bool
    ) -> Script | None:
        alone_on_node = launch.processes_per_node == 1
        try:
            self.scripts[source] = script = read_script(source, given, alone_on_node=alone_on_node)
        except InputError as refusal:
            self.refused(refusal, source)
            return None
        except MalformedError as fault:
            if "f-string" in fault.problem or _NEWER_SYNTAX.search(fault.span.text):
                why = f"line {fault.span.line} is wrong, or needs a newer Python than firstfault's"
                self.skipped.append(Skipped(source.name, f"{why} ({fault.problem})"))
            else:
                reason = f"Python cannot parse it: {_paste_damage(fault.span) or fault.problem}."
                self.problems.append(
                    error("syntax-error", reason, fault.span).unless_sure(is_named)
                )
            return None
        if script.is_partial:
            self.skipped.append(Skipped(source.name, "some calls lie too deep to be followed"))
        return script

    def _find_deepspeed(
        self, job: Job, given: Options, beside: Source | None
    ) -> DeepSpeedConfig | None:
        value, reader = _deepspeed_argument(job)
        if value and value.items is not None and value.span:
            return DeepSpeedConfig(value.as_node(value.span), reader, named_at=value.span)
        source = None
        if value and isinstance(value.constant, str) and value.constant.lower() != "none":
            source = self.files.named(Word.of(value.constant, value.span), job.folders)
        elif (value is None or value.constant is ...) and (path := _deepspeed_flag(given)):
            source = self.files.named(path, job.folders)
            value = value or Value(path.span)
        source = source or beside
        config = self.read_deepspeed(source, job) if source else None
        return config and config._replace(reader=reader, named_at=value.span if value else None)

    def read_deepspeed(self, source: Source, job: Job) -> DeepSpeedConfig | None:
        job.sources.add(source)
        try:
            return read_deepspeed_config(source)
        except MalformedError as fault:
            self.malformed(fault, "JSON")
        except InputError as refusal:
            self.refused(refusal, source)
        return None


def _paste_damage(place: Span) -> str | None:
    """What copying from a web page left behind, which a parser's own words do not show."""
    line = place.whole_line.text
    if place.source.text.lstrip().startswith("```"):
        return "it still has the ``` lines of a Markdown code block"
    if "\u00a0" in line:
        return "this line has a no-break space"
    return "this line has curly quotes" if set(line) & set("\u201c\u201d\u2018\u2019") else None


def _deepspeed_flag(given: Options) -> Word | None:
    words = (given.get(name) for name in ("deepspeed_config", "deepspeed"))
    return next((word for word in words if word and word.text.endswith("json")), None)


def _may_use_trainer(job: Job) -> bool:
    """A loop of its own can have flags of the same names, and other rules for them."""
    return job.script is None or not job.named("backward")


def _deepspeed_argument(job: Job) -> tuple[Value | None, Reader | None]:
    """What names the job's DeepSpeed config, and who reads it."""
    value = job.arguments.keywords.get("deepspeed") if job.arguments else None
    if job.arguments and value and value.constant is not None:
        return (Value() if "deepspeed" in job.arguments.changed else value), "trainer"
    options = job.launch.options
    if job.launch.engine == "DEEPSPEED" and "deepspeed_config_file" in options:
        name = options.text("deepspeed_config_file")
        return Value.of(name or ..., options.span("deepspeed_config_file")), "accelerate"
    starts = _one_of([call for call in job.calls if libraries.is_deepspeed_initialize(call)])
    if starts:
        return starts.keywords.get("config") or starts.keywords.get("config_params"), "deepspeed"
    return None, None


def _one_of(calls: Sequence[Call]) -> Call | None:
    return calls[0] if len({call.span for call in calls}) == 1 else None
