"""Make jobs of the given files, run every rule over them, and gather the findings."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from firstfault.launch.command import COMMAND_LINE, command_words, environment_words
from firstfault.launch.description import Launch
from firstfault.launch.findings.ignoring import is_waived
from firstfault.launch.findings.problem import SEVERITIES, Problem
from firstfault.launch.formats.accelerate_config import read_accelerate_config
from firstfault.launch.formats.document import MalformedError
from firstfault.launch.formats.hostfile import read_hostfile
from firstfault.launch.formats.json_file import read_json
from firstfault.launch.formats.yaml_file import read_yaml
from firstfault.launch.inputs.given import Inputs
from firstfault.launch.jobs.assembly import Assembler
from firstfault.launch.jobs.job import Job
from firstfault.launch.launchers.accelerate import configured
from firstfault.launch.options import Options
from firstfault.launch.recognise import JSON_SUFFIXES, YAML_SUFFIXES, Kind
from firstfault.launch.rules import job_problems
from firstfault.launch.rules.deepspeed_launcher import hostfile_problems
from firstfault.launch.rules.environment import variable_problems
from firstfault.launch.rules.peers import peer_problems
from firstfault.launch.rules.shell import trace_problems
from firstfault.launch.shell.tracer import Trace, trace_command, trace_script
from firstfault.launch.text import Source
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError
from firstfault.model.report import Findings, Skipped

MOST_LAUNCHES = 100
# What a paste does to a file by itself, or what people do to it to hide their names and hosts.
_PASTE_DAMAGE = frozenset(
    """bad-argument bad-config-file broken-line-continuation endpoint-malformed not-executable
    process-count-malformed shell-syntax-error syntax-error variable-probably-empty
    yaml-indentation-lost""".split()  # noqa: SIM905
)


class Review:
    def __init__(self, inputs: Inputs, command: Sequence[str] = (), *, is_paste: bool = False):
        self.inputs, self.files, self.is_paste = inputs, inputs.files, is_paste
        self.assembler = Assembler(self.files)
        self.problems, self.skipped = self.assembler.problems, self.assembler.skipped
        self.examined: dict[Source, None] = {}
        configs = inputs.of_kind("accelerate")
        if len(configs) == 1 and not inputs.roots:
            self.files.accelerate_default = configs[0]
        jobs = [job for trace in self._traces(command) for job in self._jobs_in(trace)]
        jobs += self._configs_alone(jobs)
        self._judge(jobs)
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
        self.examined.update(dict.fromkeys(trace.scripts))
        self.problems += trace_problems(trace)
        for span in trace.unparsed[:3]:
            self.skipped.append(Skipped(f"{span.source.name}:{span.line}", "could not be parsed"))
        if trace.scripts and not trace.starts and trace.scripts[0] in self.files.named_outright:
            self.skipped.append(Skipped(trace.scripts[0].name, "no launch command found in it"))
        if len(trace.starts) > MOST_LAUNCHES:
            name = trace.scripts[0].name if trace.scripts else COMMAND_LINE
            self.skipped.append(Skipped(name, f"all after its first {MOST_LAUNCHES} launches"))
        for start in trace.starts[:MOST_LAUNCHES]:
            others = [each for each in trace.starts if each is not start]
            company = start.in_background or trace.reaches_other_nodes
            company |= any(each.in_background or each.launch.wrapper("ssh") for each in others)
            folders = start.launch.folders if self.files.disk else ()
            job = Job(
                start.launch, start.allocation, company, folders=folders, written=trace.written
            )
            job.sources.update(trace.scripts)
            yield self.assembler.complete(job)

    def _configs_alone(self, jobs: Sequence[Job]) -> list[Job]:
        """Each accelerate config that no command names, as if no flag overrode it."""
        named = {job.launch.config_source: job.launch for job in jobs if job.launch.config_source}
        alone = []
        for source in dict.fromkeys([*named, *self.inputs.of_kind("accelerate")]):
            self.examined[source] = None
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
                launch = configured(launch, Options(), config, self.files)
                job = Job(launch, is_config_alone=True, folders=folders)
                alone.append(self.assembler.complete(job))
        return alone

    def _spare(self, kind: Kind | None, jobs: Iterable[Job]) -> list[Source]:
        used = {source for job in jobs for source in job.sources}
        return [s for s in self.inputs.of_kind(kind) if s not in used and s not in self.examined]

    def _judge(self, jobs: list[Job]) -> None:
        """Files that nothing names belong together when there is one of each kind."""
        launchers = [job for job in jobs if job.has_launcher] or jobs
        scripts, configs = self._spare("python", jobs), self._spare("deepspeed", jobs)
        script = scripts[0] if len(scripts) == 1 else None
        config = configs[0] if len(configs) == 1 else None
        if len(launchers) == 1 or (not launchers and script):
            base = launchers[0] if launchers else Job()
            if base.script or (base.launch.script and not self.is_paste):
                script = None
            if not launchers and script:
                base.folders = self.inputs.folders_of(script)
            config = None if base.deepspeed else config
            whole = self.assembler.complete(base, script, config) if script or config else base
            if _belongs_together(whole, base, is_asked=script in self.files.named_outright):
                others = set(self.inputs.kinds) - whole.sources
                is_sure = not others or (not self.inputs.roots and not self.is_paste)
                self.problems += (each.unless_sure(is_sure) for each in job_problems(whole))
                self.examined.update(dict.fromkeys(whole.sources if is_sure else ()))
        for job in jobs:
            self._judge_one(job)
        if not self.is_paste:  # two pasted configs may as well be one, before and after
            self.problems += peer_problems(jobs, self.files.named_outright)

    def _judge_one(self, job: Job) -> None:
        self.examined.update(dict.fromkeys(job.sources))
        self.problems += job_problems(job)

    def _judge_the_rest(self) -> None:
        for source in self._spare("python", ()):
            job = Job(folders=self.inputs.folders_of(source))
            self._judge_one(self.assembler.complete(job, source))
        for source in self._spare("deepspeed", ()):
            self._judge_one(self.assembler.complete(Job(), None, source))
        for source in self._spare("hostfile", ()):
            self.examined[source] = None
            self.problems += hostfile_problems(read_hostfile(source), is_used=False)
        for source in self._spare(None, ()):
            self._not_a_launch_file(source)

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
        kept: dict[object, Problem] = {}
        for problem in sorted(self.problems, key=_order):
            is_damage = self.is_paste and problem.id in _PASTE_DAMAGE
            if problem.id not in ignored and not is_damage and not is_waived(problem):
                kept.setdefault(_identity(problem), problem)
        findings = []
        for problem in kept.values():
            script = self.assembler.scripts.get(problem.spans[0].source) if problem.spans else None
            findings.append(
                problem.finding(causes, script.function_at(problem.spans[0]) if script else "")
            )
        missing = map(Skipped._make, self.files.missing.items())
        skipped = tuple(dict.fromkeys([*self.inputs.skipped, *self.skipped, *missing]))
        troubled = {span.source.name for each in kept.values() for span in each.spans}
        troubled |= {each.what for each in skipped}
        passed = sorted({source.name for source in self.examined} - troubled)
        return Findings(tuple(findings), skipped, tuple(passed))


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


def _identity(problem: Problem) -> object:
    """Several launches can lead to one line, or to one variable of our own environment."""
    places = [(s.source.name, s.line, s.start, s.whole_line.text) for s in problem.spans[:1]]
    return problem.id, *places


def _order(problem: Problem) -> tuple[int, str, int]:
    first = problem.spans[0] if problem.spans else None
    place = (first.source.name, first.line or 0) if first else ("", 0)
    return SEVERITIES.index(problem.severity), *place
