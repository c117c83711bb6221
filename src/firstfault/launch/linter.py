"""Makes jobs of the inputs, runs every rule over them, and decides what is reported."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from firstfault.launch.assembly import JobAssembler, job_from_trace, peer_groups, possible_overrides
from firstfault.launch.commands.launch import Launch
from firstfault.launch.commands.launchers import apply_accelerate_config
from firstfault.launch.commands.reader import COMMAND_LINE, command_words, environment_words
from firstfault.launch.configs.accelerate import read_accelerate_config
from firstfault.launch.configs.hostfile import read_hostfile
from firstfault.launch.configs.tree import MalformedError, read_json, read_yaml
from firstfault.launch.inputs import LintInputs
from firstfault.launch.job import JobSpec
from firstfault.launch.manifests.jobs import ManifestReader
from firstfault.launch.recognise import JSON_SUFFIXES, YAML_SUFFIXES, FileKind
from firstfault.launch.reporting import Reporter, first_fault
from firstfault.launch.rules import (
    accelerate,
    arguments,
    dataclass_arguments,
    deepspeed,
    distributed,
    files,
    gpus,
    imports,
    launchers,
    library_variables,
    megatron,
    parallel,
    platforms,
    rank_variables,
    slurm,
    transformers,
)
from firstfault.launch.rules.environment import variable_problems
from firstfault.launch.rules.problem import LintProblem, closest_name
from firstfault.launch.rules.shell import trace_problems
from firstfault.launch.shell.tracer import MOST_LAUNCHES, ShellTrace, trace_command, trace_script
from firstfault.launch.text import SourceText
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError
from firstfault.model.report import Findings, Skipped

RULE_MODULES = (
    launchers,
    slurm,
    platforms,
    gpus,
    accelerate,
    deepspeed,
    transformers,
    distributed,
    parallel,
    megatron,
    library_variables,
    files,
    imports,
    arguments,
    dataclass_arguments,
    rank_variables,
)


class Linter:
    """One run of lint over some inputs. `is_paste` says that they were cut out of a post."""

    def __init__(self, inputs: LintInputs, *, is_paste: bool = False) -> None:
        self.inputs, self.files, self.is_paste = inputs, inputs.files, is_paste
        self.assembler = JobAssembler(self.files)
        self.problems, self.skipped = self.assembler.problems, self.assembler.skipped
        self.examined: set[SourceText] = set()
        self.partly_read: set[SourceText] = set()
        self.followed: set[SourceText] = set()  # every shell script that was entered
        self.job_problems: list[tuple[JobSpec, list[LintProblem]]] = []
        configs = inputs.of_kind("accelerate")
        if len(configs) == 1 and not inputs.roots:
            self.files.accelerate_default = configs[0]

    def run(
        self,
        causes: Mapping[str, Cause],
        command: Sequence[str] = (),
        ignored: Collection[str] = (),
    ) -> Findings:
        """The findings on the inputs and on `command`, but for those with an `ignored` id."""
        manifests = ManifestReader(self.inputs, self.assembler, self._jobs_in)
        jobs = manifests.jobs()
        self.partly_read |= manifests.partly_read
        traces = self._traces(command, manifests.started)
        jobs += [job for trace in traces for job in self._jobs_in(trace)]
        launched = {source for job in jobs for source in job.sources}
        jobs += self._unnamed_configs(jobs)
        # Two pasted configs may as well be one, before and after.
        for group in () if self.is_paste else peer_groups(jobs, self.files.explicit):
            self.problems += launchers.peer_problems(group)
            for job in group:
                job.has_peers = True
        together = self._check_as_one_job(jobs)
        together.update(source for job in jobs if job.has_peers for source in job.sources)
        for job in jobs:
            self._check_job(job)
        self._check_unused_files()
        reporter = Reporter(
            self.inputs, launched, self._spare(launched | together), is_paste=self.is_paste
        )
        problems = reporter.reportable(self.problems, ignored)
        self.skipped += reporter.skipped
        self._skip_failing_scripts(problems, ignored)
        return self._findings(problems, causes)

    def _skip_failing_scripts(
        self, reported: Sequence[LintProblem], ignored: Collection[str]
    ) -> None:
        """List the scripts whose launch fails in another file, such as a module that it imports."""
        listed = {quote.file for problem in reported for quote in problem.evidence}
        listed |= {each.what for each in self.skipped}
        for job, problems in self.job_problems:
            fault = first_fault(problems, ignored)
            own = {job.script.source} if job.script else set()
            for name in sorted({each.name for each in job.sources & self.followed | own} - listed):
                if fault:
                    why = f"its launch fails in {fault.source.name}"
                    self.skipped.append(Skipped(name, why))
                    listed.add(name)

    def _spare(self, used: set[SourceText]) -> set[SourceText]:
        """The configs that no job uses, unless the inputs hold nothing but one config."""
        kinds = self.inputs.kinds if len(self.inputs.kinds) > 1 else {}
        configs = (
            s for s, kind in kinds.items() if kind in ("accelerate", "deepspeed", "hostfile")
        )
        return set(configs) - used

    def _traces(self, command: Sequence[str], started: set[SourceText]) -> list[ShellTrace]:
        """The traces of the command, and of each script that no other one starts."""
        typed = [self._trace_command(command)] if command else []
        traces = {}
        for source in self.inputs.of_kind("shell"):
            try:
                traces[source] = trace_script(source, self.inputs.folders_of(source), self.files)
            except InputError as refusal:
                self.assembler.note_refused(refusal, source)
        # A script that another one starts is checked only with the variables that it gets there.
        started = started | {source for trace in typed for source in trace.scripts}
        for first, trace in traces.items():
            started |= set() if first in started else set(trace.scripts) - {first}
        return typed + [trace for source, trace in traces.items() if source not in started]

    def _trace_command(self, command: Sequence[str]) -> ShellTrace:
        environment = environment_words(None)
        trace = trace_command(command_words(command), environment, self.files, Path())
        if not trace.launches:
            self.problems += variable_problems(environment, None)
            why = "it starts no launcher that lint knows"
            self.skipped += [] if trace.unread else [Skipped(COMMAND_LINE, why)]
        return trace

    def _jobs_in(self, trace: ShellTrace) -> Iterator[JobSpec]:
        """The job of each launch in the trace. Records the problems of its scripts too."""
        self.examined.update(trace.scripts if trace.launches else ())
        self.followed.update(trace.scripts)
        self.partly_read.update(span.source for span in trace.unread)
        holders = [span.source for span in trace.unread]
        if holders and trace.scripts and trace.scripts[0] not in holders:
            why = f"it leads to {holders[0].name}, which was not read in full"
            self.skipped.append(Skipped(trace.scripts[0].name, why))
        self.problems += trace_problems(trace)
        for span, why in list(trace.unread.items())[:3]:
            self.skipped.append(
                Skipped(f"{span.source.name}{f':{span.line}' * bool(span.line)}", why)
            )
        if trace.scripts and not trace.launches and not trace.unread:
            self.skipped.append(Skipped(trace.scripts[0].name, "no launch command found in it"))
        if trace.has_more_launches:
            name = trace.scripts[0].name if trace.scripts else COMMAND_LINE
            self.skipped.append(Skipped(name, f"all after its first {MOST_LAUNCHES} launches"))
        for start in trace.launches:
            yield self.assembler.complete(job_from_trace(start, trace, on_disk=self.files.disk))

    def _unnamed_configs(self, jobs: Sequence[JobSpec]) -> list[JobSpec]:
        """A job for each accelerate config that no command names. Notes malformed ones."""
        named = [job.launch.config_source for job in jobs if job.launch.config_source]
        alone = []
        for source in dict.fromkeys([*named, *self.inputs.of_kind("accelerate")]):
            self.examined.add(source)
            language = "JSON" if source.name.endswith(".json") else "YAML"
            try:
                config = read_accelerate_config(source)
            except MalformedError as fault:
                self.assembler.note_malformed(fault, language)
                continue
            except InputError as refusal:
                self.assembler.note_refused(refusal, source)
                continue
            if config.is_sagemaker:
                self.skipped.append(Skipped(source.name, "a SageMaker config"))
            elif source not in named:
                folders = self.inputs.folders_of(source)
                launch = Launch("accelerate", folders=folders, config_source=source)
                overrides = possible_overrides(jobs)
                launch = apply_accelerate_config(launch, overrides, config, self.files)
                job = JobSpec(launch, is_config_alone=True, folders=folders)
                alone.append(self.assembler.complete(job))
        return alone

    def _unused(self, kind: FileKind | None, jobs: Iterable[JobSpec]) -> list[SourceText]:
        used = {source for job in jobs for source in job.sources}
        return [s for s in self.inputs.of_kind(kind) if s not in used and s not in self.examined]

    def _check_as_one_job(self, jobs: Sequence[JobSpec]) -> set[SourceText]:
        """Check files that nothing names as one job, if there is one of each kind.

        Returns those that surely are one.
        """
        launched = [job for job in jobs if job.launch.has_launcher] or jobs
        script, config = self._only_unused("python", jobs), self._only_unused("deepspeed", jobs)
        if len(launched) == 1:
            [base] = launched
        elif script and not launched:
            base = JobSpec(folders=self.inputs.folders_of(script))
        else:
            return set()
        if base.script or (base.launch.script and not self.is_paste):
            script = None
        rewritten = {Path(path).name for path in base.written}
        if base.deepspeed or (config and Path(config.name).name in rewritten):
            config = None
        whole = self.assembler.complete(base, script, config) if script or config else base
        if not _belongs_together(whole, base, is_explicit=script in self.files.explicit):
            return set()
        others = set(self.inputs.kinds) - whole.sources
        is_sure = not others or (not self.inputs.roots and not self.is_paste)
        problems = _job_problems(whole)
        self.problems += problems if is_sure else map(LintProblem.at_most_warning, problems)
        self.examined.update(whole.sources if is_sure else ())
        return whole.sources if is_sure else set()

    def _only_unused(self, kind: FileKind, jobs: Iterable[JobSpec]) -> SourceText | None:
        unused = self._unused(kind, jobs)
        return unused[0] if len(unused) == 1 else None

    def _check_job(self, job: JobSpec) -> None:
        self.examined.update(job.sources)
        problems = _job_problems(job)
        self.problems += problems
        self.job_problems.append((job, problems))

    def _check_unused_files(self) -> None:
        """Check, each by itself, the files that belong to no job."""
        for source in self._unused("python", ()):
            job = JobSpec(folders=self.inputs.folders_of(source))
            self._check_job(self.assembler.complete(job, source))
        for source in self._unused("deepspeed", ()):
            self._check_job(self.assembler.complete(JobSpec(), None, source))
        for source in self._unused("hostfile", ()):
            self.examined.add(source)
            self._check_unused_hostfile(source)
        for source in self._unused(None, ()):
            self._check_unrecognised_file(source)

    def _check_unused_hostfile(self, source: SourceText) -> None:
        """Check a hostfile that may be MPI's, which can repeat a host and give no slots."""
        problems = list(deepspeed.hostfile_problems(read_hostfile(source), is_used=False))
        if not source.text.strip():
            self.skipped.append(Skipped(source.name, "it is empty"))
        elif source in self.files.explicit:
            self.problems += problems
        elif "slots" in source.text:
            self.problems += map(LintProblem.at_most_warning, problems)
        else:
            self.skipped.append(Skipped(source.name, "not a DeepSpeed hostfile"))

    def _check_unrecognised_file(self, source: SourceText) -> None:
        """Skip a file of no known kind, unless it is a config that is too broken to recognise."""
        name = source.name.lower()
        try:
            if name.endswith(YAML_SUFFIXES) and "\n---" not in source.text:
                read_yaml(source)
            elif name.endswith(JSON_SUFFIXES):
                read_json(source)
        except MalformedError as fault:
            if source.text.strip() and "constructor" not in fault.problem:
                language = "YAML" if name.endswith(YAML_SUFFIXES) else "JSON"
                self.assembler.note_malformed(fault, language)
                return
        except InputError as refusal:
            self.assembler.note_refused(refusal, source)
            return
        why = "not an accelerate or DeepSpeed config, a hostfile, a job manifest or a script"
        self.skipped.append(Skipped(source.name, why if source.text.strip() else "it is empty"))

    def _findings(self, problems: Sequence[LintProblem], causes: Mapping[str, Cause]) -> Findings:
        findings = []
        for problem in problems:
            script = self.assembler.scripts.get(problem.spans[0].source) if problem.spans else None
            function = script.function_at(problem.spans[0]) if script else ""
            findings.append(problem.finding(causes, function))
        missing = map(Skipped._make, self.files.missing.items())
        read = {source.name for source in (*self.examined, *self.partly_read, *self.inputs.kinds)}
        unread = (name for name in self.inputs.passed_over if name not in read)
        others = (Skipped(name, "it names no launcher that lint knows") for name in unread)
        skipped = tuple(dict.fromkeys([*self.inputs.skipped, *self.skipped, *missing, *others]))
        passed = {source.name for source in self.examined - self.partly_read}
        passed -= {quote.file for problem in problems for quote in problem.evidence}
        passed -= {each.what for each in skipped}
        return Findings(tuple(findings), skipped, tuple(sorted(passed)))


def _job_problems(job: JobSpec) -> list[LintProblem]:
    return [problem for module in RULE_MODULES for rule in module.RULES for problem in rule(job)]


def _belongs_together(whole: JobSpec, base: JobSpec, *, is_explicit: bool) -> bool:
    """Whether the files that were added to `base` are ones that such a job reads."""
    if whole.sources == base.sources:
        return False
    is_guessed = base.is_config_alone and whole.script and not base.script and not is_explicit
    if is_guessed and "Accelerator" not in whole.code and "Trainer" not in whole.code:
        return False
    if whole.deepspeed and not base.deepspeed and whole.deepspeed.consumer is None:
        is_other_engine = base.launch.engine not in (None, "DEEPSPEED")
        has_own_settings = base.launch.engine == "DEEPSPEED" and "zero_stage" in base.launch.options
        mentions = whole.script is None or "deepspeed" in whole.code.lower()
        if is_other_engine or has_own_settings or not mentions:
            whole.sources.discard(whole.deepspeed.root.span.source)
            whole.deepspeed = None
    return whole.sources != base.sources


def ignored_ids(given: Iterable[str], causes: Mapping[str, Cause]) -> set[str]:
    """The cause ids in the values of `--ignore`. Raises InputError for an unknown one."""
    ids = {each.strip("[] ") for text in given for each in text.split(",")} - {""}
    for name in sorted(ids - causes.keys()):
        meant = closest_name(name, causes, 0.7)
        hint = f"did you mean {meant}?" if meant else "`firstfault causes` lists them"
        raise InputError(f"--ignore: there is no cause {name!r}: {hint}")
    return ids
