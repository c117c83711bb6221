"""Make jobs of the given files, run every rule over them, and gather the findings."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from firstfault.launch.command import COMMAND_LINE, command_words, environment_words
from firstfault.launch.description import Launch
from firstfault.launch.findings.ignoring import PASTE_DAMAGE, is_placeholder, is_waived
from firstfault.launch.findings.report import report
from firstfault.launch.formats.accelerate_config import read_accelerate_config
from firstfault.launch.formats.document import MalformedError
from firstfault.launch.formats.hostfile import read_hostfile
from firstfault.launch.formats.json_file import read_json
from firstfault.launch.formats.yaml_file import read_yaml
from firstfault.launch.inputs.given import Inputs
from firstfault.launch.jobs.assembly import Assembler
from firstfault.launch.jobs.job import Job
from firstfault.launch.jobs.neighbours import job_of, peer_groups, possible_overrides
from firstfault.launch.launchers.accelerate import configured
from firstfault.launch.recognise import JSON_SUFFIXES, YAML_SUFFIXES, Kind
from firstfault.launch.rules import job_problems
from firstfault.launch.rules.deepspeed_launcher import hostfile_problems
from firstfault.launch.rules.environment import variable_problems
from firstfault.launch.rules.peers import peer_problems
from firstfault.launch.rules.shell import trace_problems
from firstfault.launch.shell.tracer import MOST_LAUNCHES, Trace, trace_command, trace_script
from firstfault.launch.text import Source
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError
from firstfault.model.report import Findings, Skipped


class Review:
    def __init__(self, inputs: Inputs, command: Sequence[str] = (), *, is_paste: bool = False):
        self.inputs, self.files, self.is_paste = inputs, inputs.files, is_paste
        self.assembler = Assembler(self.files)
        self.problems, self.skipped = self.assembler.problems, self.assembler.skipped
        self.examined: set[Source] = set()
        self.partly_read: set[Source] = set()
        configs = inputs.of_kind("accelerate")
        if len(configs) == 1 and not inputs.roots:
            self.files.accelerate_default = configs[0]
        jobs = [job for trace in self._traces(command) for job in self._jobs_in(trace)]
        jobs += self._configs_alone(jobs)
        # Two pasted configs may as well be one, before and after.
        for group in () if is_paste else peer_groups(jobs, self.files.named_outright):
            self.problems += peer_problems(group)
            for job in group:
                job.has_peers = True
        self._judge_as_one(jobs)
        for job in jobs:
            self._judge_one(job)
        self._judge_the_rest()

    def _traces(self, command: Sequence[str]) -> list[Trace]:
        typed = [self._trace_command(command)] if command else []
        traces = {}
        for source in self.inputs.of_kind("shell"):
            try:
                traces[source] = trace_script(source, self.inputs.folders_of(source), self.files)
            except InputError as refusal:
                self.assembler.refused(refusal, source)
        # A script that another one starts is judged only with what that one gives it.
        started = {source for trace in typed for source in trace.scripts}
        for first, trace in traces.items():
            started |= set() if first in started else set(trace.scripts) - {first}
        return typed + [trace for source, trace in traces.items() if source not in started]

    def _trace_command(self, command: Sequence[str]) -> Trace:
        environment = environment_words(None)
        trace = trace_command(command_words(command), environment, self.files, Path())
        if not trace.starts:
            self.problems += variable_problems(environment, None)
            self.skipped.append(Skipped(COMMAND_LINE, "it starts no launcher that lint knows"))
        return trace

    def _jobs_in(self, trace: Trace) -> Iterator[Job]:
        self.examined.update(trace.scripts)
        self.partly_read.update(span.source for span in trace.unparsed)
        self.problems += trace_problems(trace)
        for span in trace.unparsed[:3]:
            self.skipped.append(Skipped(f"{span.source.name}:{span.line}", "could not be parsed"))
        if trace.scripts and not trace.starts and trace.scripts[0] in self.files.named_outright:
            self.skipped.append(Skipped(trace.scripts[0].name, "no launch command found in it"))
        if trace.has_more_starts:
            name = trace.scripts[0].name if trace.scripts else COMMAND_LINE
            self.skipped.append(Skipped(name, f"all after its first {MOST_LAUNCHES} launches"))
        for start in trace.starts:
            yield self.assembler.complete(job_of(start, trace, on_disk=self.files.disk))

    def _configs_alone(self, jobs: Sequence[Job]) -> list[Job]:
        """Each accelerate config that no command names, with only the flags that may reach it."""
        named = [job.launch.config_source for job in jobs if job.launch.config_source]
        alone = []
        for source in dict.fromkeys([*named, *self.inputs.of_kind("accelerate")]):
            self.examined.add(source)
            try:
                config = read_accelerate_config(source)
            except MalformedError as fault:
                self.assembler.malformed(fault, "JSON" if source.name.endswith(".json") else "YAML")
                continue
            except InputError as refusal:
                self.assembler.refused(refusal, source)
                continue
            if config.root.at("compute_environment") == "AMAZON_SAGEMAKER":
                self.skipped.append(Skipped(source.name, "a SageMaker config"))
            elif source not in named:
                folders = self.inputs.folders_of(source)
                launch = Launch("accelerate", folders=folders, config_source=source)
                launch = configured(launch, possible_overrides(jobs), config, self.files)
                job = Job(launch, is_config_alone=True, folders=folders)
                alone.append(self.assembler.complete(job))
        return alone

    def _spare(self, kind: Kind | None, jobs: Iterable[Job]) -> list[Source]:
        used = {source for job in jobs for source in job.sources}
        return [s for s in self.inputs.of_kind(kind) if s not in used and s not in self.examined]

    def _judge_as_one(self, jobs: Sequence[Job]) -> None:
        """Files that nothing names belong together when there is one of each kind."""
        launchers = [job for job in jobs if job.has_launcher] or jobs
        script, config = self._only_spare("python", jobs), self._only_spare("deepspeed", jobs)
        if len(launchers) == 1:
            [base] = launchers
        elif script and not launchers:
            base = Job(folders=self.inputs.folders_of(script))
        else:
            return
        if base.script or (base.launch.script and not self.is_paste):
            script = None
        rewritten = {Path(path).name for path in base.written}
        if base.deepspeed or (config and Path(config.name).name in rewritten):
            config = None
        whole = self.assembler.complete(base, script, config) if script or config else base
        if _belongs_together(whole, base, is_asked=script in self.files.named_outright):
            others = set(self.inputs.kinds) - whole.sources
            is_sure = not others or (not self.inputs.roots and not self.is_paste)
            self.problems += (each.unless_sure(is_sure) for each in job_problems(whole))
            self.examined.update(whole.sources if is_sure else ())

    def _only_spare(self, kind: Kind, jobs: Iterable[Job]) -> Source | None:
        spare = self._spare(kind, jobs)
        return spare[0] if len(spare) == 1 else None

    def _judge_one(self, job: Job) -> None:
        self.examined.update(job.sources)
        self.problems += job_problems(job)

    def _judge_the_rest(self) -> None:
        for source in self._spare("python", ()):
            job = Job(folders=self.inputs.folders_of(source))
            self._judge_one(self.assembler.complete(job, source))
        for source in self._spare("deepspeed", ()):
            self._judge_one(self.assembler.complete(Job(), None, source))
        for source in self._spare("hostfile", ()):
            self.examined.add(source)
            self._spare_hostfile(source)
        for source in self._spare(None, ()):
            self._not_a_launch_file(source)

    def _spare_hostfile(self, source: Source) -> None:
        """MPI's have the same name, and may repeat a host or give no slots."""
        problems = list(hostfile_problems(read_hostfile(source), is_used=False))
        if not source.text.strip():
            self.skipped.append(Skipped(source.name, "it is empty"))
        elif source in self.files.named_outright:
            self.problems += problems
        elif "slots" in source.text:
            self.problems += (each.unless_sure(False) for each in problems)
        else:
            self.skipped.append(Skipped(source.name, "not a DeepSpeed hostfile"))

    def _not_a_launch_file(self, source: Source) -> None:
        """It may be one all the same, too broken to be recognised."""
        name = source.name.lower()
        try:
            if name.endswith(YAML_SUFFIXES) and "\n---" not in source.text:
                read_yaml(source)
            elif name.endswith(JSON_SUFFIXES):
                read_json(source)
        except MalformedError as fault:
            if source.text.strip() and "constructor" not in fault.problem:
                self.assembler.malformed(fault, "YAML" if name.endswith(YAML_SUFFIXES) else "JSON")
                return
        except InputError as refusal:
            self.assembler.refused(refusal, source)
            return
        why = "not an accelerate or DeepSpeed config, a hostfile, or a shell or Python script"
        self.skipped.append(Skipped(source.name, why if source.text.strip() else "it is empty"))

    def findings(self, causes: Mapping[str, Cause], ignored: Collection[str] = ()) -> Findings:
        problems, skipped = [], [*self.inputs.skipped, *self.skipped]
        for problem in self.problems:
            place = problem.spans[0] if problem.spans else None
            if place and place.source not in self.files.named_outright and is_placeholder(problem):
                skipped.append(Skipped(place.source.name, "a template"))
            elif not (self.is_paste and problem.id in PASTE_DAMAGE):
                problems.append(problem)
        skipped += map(Skipped._make, self.files.missing.items())
        kept = [each for each in problems if each.id not in ignored and not is_waived(each)]
        whole = self.examined - self.partly_read
        return report(kept, skipped, whole, self.assembler.scripts, causes)


def _belongs_together(whole: Job, base: Job, *, is_asked: bool) -> bool:
    """Whether the files that were added to `base` are ones that such a job reads."""
    if whole.sources == base.sources:
        return False
    if base.is_config_alone and whole.script and not base.script and not is_asked:
        text = whole.script.source.text
        if "Accelerator" not in text and "Trainer" not in text:
            return False
    if whole.deepspeed and not base.deepspeed and whole.deepspeed.reader is None:
        is_other_engine = base.launch.engine not in (None, "DEEPSPEED")
        has_own_settings = base.launch.engine == "DEEPSPEED" and "zero_stage" in base.launch.options
        mentions = whole.script is None or "deepspeed" in whole.script.source.text.lower()
        if is_other_engine or has_own_settings or not mentions:
            whole.sources.discard(whole.deepspeed.root.span.source)
            whole.deepspeed = None
    return whole.sources != base.sources
