"""Makes jobs of manifests: follows each command in a shell that has its platform's variables."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from firstfault.launch.assembly import JobAssembler
from firstfault.launch.commands.launch import Launch, Wrapper
from firstfault.launch.commands.schedulers import REPLICAS, Request
from firstfault.launch.commands.wrappers import SHELLS, program_name
from firstfault.launch.configs.tree import ConfigNode, MalformedError, read_yaml_documents
from firstfault.launch.inputs import LintInputs
from firstfault.launch.job import NO_LAUNCH, JobSpec
from firstfault.launch.manifests.kubernetes import read_workloads
from firstfault.launch.manifests.replicas import Replicas, Workload, total_of
from firstfault.launch.manifests.skypilot import read_tasks
from firstfault.launch.rules.launchers import peer_problems
from firstfault.launch.rules.problem import Problems, error
from firstfault.launch.shell.syntax import bash_syntax_error
from firstfault.launch.shell.tracer import ShellTrace, trace_in_state
from firstfault.launch.shell.variables import ShellState
from firstfault.launch.text import PROBABLY_EMPTY, SourceText, Span, Word
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped

_TEMPLATE = re.compile(r"(?m)^[^#\n]*(?:\{\{|\{%)|^\s*\$\{\w+\}\s*$")


class ManifestReader:
    """Reads all manifests among the inputs. `jobs_in` makes the jobs of a trace."""

    def __init__(
        self,
        inputs: LintInputs,
        assembler: JobAssembler,
        jobs_in: Callable[[ShellTrace], Iterator[JobSpec]],
    ) -> None:
        self.inputs, self.assembler, self.jobs_in = inputs, assembler, jobs_in
        self.started: set[SourceText] = set()  # the scripts that their commands run
        self.partly_read: set[SourceText] = set()

    def jobs(self) -> list[JobSpec]:
        """The jobs of all manifests. Their problems, and what is skipped, go to the assembler."""
        files = {source: self._documents(source) for source in self.inputs.of_kind("manifest")}
        everything = [document for documents in files.values() for document in documents]
        jobs = []
        for source, documents in files.items():
            workloads = [*read_workloads(documents, everything), *read_tasks(documents)]
            if documents and not workloads:
                self.assembler.skipped.append(Skipped(source.name, "it describes no job"))
            try:
                jobs += [job for workload in workloads for job in self._jobs_of(workload)]
            except InputError as refusal:
                self.assembler.note_refused(refusal, source)
        return jobs

    def _documents(self, source: SourceText) -> list[ConfigNode]:
        try:
            return read_yaml_documents(source)
        except MalformedError as fault:
            if _TEMPLATE.search(source.text) or "constructor" in fault.problem:
                why = "a template: render it first, as with `helm template`"
                self.assembler.skipped.append(Skipped(source.name, why))
            else:
                self.assembler.note_malformed(fault, "YAML")
        except InputError as refusal:
            self.assembler.note_refused(refusal, source)
        return []

    def _skip(self, span: Span, why: str) -> None:
        self.assembler.skipped.append(Skipped(f"{span.source.name}:{span.line}", why))
        self.partly_read.add(span.source)

    def _jobs_of(self, workload: Workload) -> list[JobSpec]:
        self.assembler.problems += workload.problems
        if not workload.replicas:
            self._skip(workload.span, workload.unread or "it has no container")
        groups = [self._run(replicas) for replicas in workload.replicas]
        jobs = [job for group in groups for job in group]
        for job in jobs if len(groups) > 1 else ():
            job.has_other_launches = job.has_peers = True
        if peers := _peers(workload, groups):
            self.assembler.problems += peer_problems(peers)
            counts = [each.count for each in workload.replicas]
            for each in workload.replicas if workload.is_whole else ():
                each.request.put("nodes", total_of(counts))
        return jobs

    def _run(self, replicas: Replicas) -> list[JobSpec]:
        """The jobs of one command. One that starts no known launcher still has its pod checked."""
        state, source = self._state(replicas), replicas.span.source
        self.assembler.problems += _code_problems(replicas.command)
        jobs = []
        if replicas.command:
            trace = trace_in_state(replicas.command, state, self.inputs.files, replicas.files)
            self.started.update(trace.scripts)
            jobs = list(self.jobs_in(trace))
        if not jobs:
            why = (
                "no launch command found in it" if replicas.command else "its image has the command"
            )
            self._skip(replicas.span, why)
            launch = replace(NO_LAUNCH, environment=replicas.environment, wrappers=state.wrappers)
            jobs = [JobSpec(launch, replicas.request)]
        for job in jobs:
            job.sources.add(source)
            job.launch = _with_operator(job.launch)
            if job.launch.nodes in replicas.separate_sizes and not _needs_more(job, replicas):
                job.allocation = _without_nodes(replicas.request)
        return jobs

    def _state(self, replicas: Replicas) -> ShellState:
        """The state in which each replica's command starts."""
        source, count = replicas.span.source, replicas.count
        options = Request()
        options.put("nodes", count)
        # A start-up file that the manifest writes may set any of these.
        unset = (name for name in replicas.unset if not re.search(rf"\b{name}=[^$]", source.text))
        return ShellState(
            self.inputs.folders_of(source),
            {**dict.fromkeys(unset, Word.of(PROBABLY_EMPTY)), **replicas.environment},
            set(replicas.environment),
            role="task" if count and count.value > 1 else "batch",
            wrappers=(Wrapper(REPLICAS, options, count.span if count else None),),
            allocation=replicas.request,
        )


def _peers(workload: Workload, groups: Sequence[Sequence[JobSpec]]) -> list[JobSpec]:
    """The one launcher of each kind of pod, if each waits for more nodes than its own kind."""
    peers = []
    for replicas, group in zip(workload.replicas, groups, strict=True):
        launchers = [job for job in group if job.launch.runs_on_each_node]
        if len(launchers) != 1 or launchers[0].on_some_tasks:
            return []
        peers += launchers if _needs_more(launchers[0], replicas) else []
    return peers if len(peers) == len(groups) > 1 else []


def _with_operator(launch: Launch) -> Launch:
    """`launch`, with what Kubeflow's variables add to the launcher's own settings."""
    nodes = launch.environment.get("PET_NNODES")
    if launch.launcher == "accelerate" and launch.nodes == 1 and nodes and nodes.number != 1:
        # For one machine, accelerate leaves the nodes to torchrun's variables.
        return replace(launch, nodes=None, min_nodes=None, world_size=None)
    if launch.rendezvous.backend == "c10d" and launch.variable("PET_NODE_RANK") == "0":
        return replace(launch, node_rank=0)  # the Master, which may name itself localhost
    return launch


def _needs_more(job: JobSpec, replicas: Replicas) -> bool:
    return bool(replicas.count and (job.launch.min_nodes or 0) > replicas.count.value)


def _without_nodes(request: Request) -> Request:
    return replace(request, values={k: v for k, v in request.values.items() if k != "nodes"})


def _code_problems(command: Sequence[Word]) -> Problems:
    """Find what YAML or bash makes of a script inside the manifest, against its author's will."""
    if (
        len(command) < 3
        or program_name(command[0]) not in SHELLS
        or not command[1].text.endswith("c")
    ):
        return
    code = command[2]
    for found in re.finditer(r"(?<!\\)\\ (?=-)", code.text):
        span = code.origins[found.start()]
        if span and span.end == span.whole_line.end:
            yield error("broken-line-continuation/folded", span)
            return
    if code.known and (wrong := bash_syntax_error(SourceText("", code.text))):
        line, message = wrong
        at = min(line.start + len(line.text) - len(line.text.lstrip()), len(code.text) - 1)
        yield error("shell-syntax-error/bash", code.origins[at], message=message)
