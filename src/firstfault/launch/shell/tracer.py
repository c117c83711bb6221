"""Follow commands from one shell into the next, and collect the launches that they reach."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from firstfault.launch.description import Launch
from firstfault.launch.inputs.files import Files, path_key
from firstfault.launch.launchers.program import describe, launcher_of
from firstfault.launch.launchers.wrappers import REMOTE, SHELLS, Unwrapped, program_name, unwrap
from firstfault.launch.options import Options
from firstfault.launch.recognise import SHELL_SUFFIXES
from firstfault.launch.shell.batch import Batch, job_variables, read_batch
from firstfault.launch.shell.builtins import (
    ASSIGNMENT,
    DECLARATIONS,
    assign,
    assigned_in,
    decide,
    declare,
    files_changed,
    run_builtin,
)
from firstfault.launch.shell.expansion import expand, expand_whole
from firstfault.launch.shell.flow import Flow, Statement
from firstfault.launch.shell.scope import OF_EACH_TASK, Scope
from firstfault.launch.shell.syntax import split_command
from firstfault.launch.text import Source, Span, Word
from firstfault.model.errors import InputError

MOST_COMMANDS, MOST_LAUNCHES, DEEPEST = 10_000, 100, 8
_BYTES_PER_COMMAND = 200  # what entering a script or function costs, whatever it holds
SPREADERS = ("srun", "mpirun", *REMOTE)


class Start(NamedTuple):
    """A launch, and where in a job it stands."""

    launch: Launch
    allocation: Options | None = None
    in_background: bool = False
    on_some_tasks: bool = False


class Stray(NamedTuple):
    """An option that the shell takes for a command, and the command that it was meant for."""

    option: Word
    after: Word


@dataclass
class Trace:
    starts: list[Start] = field(default_factory=list)
    scripts: list[Source] = field(default_factory=list)  # every script that was followed
    batches: list[Batch] = field(default_factory=list)
    commands: list[list[Word]] = field(default_factory=list)
    launch_texts: list[Word] = field(default_factory=list)  # the launches as written
    strays: list[Stray] = field(default_factory=list)
    written: dict[str, Source | None] = field(default_factory=dict)
    unparsed: list[Span] = field(default_factory=list)
    has_more_starts: bool = False  # than MOST_LAUNCHES
    reaches_other_nodes: bool = False  # through something that could not be followed


def trace_script(source: Source, folders: Sequence[Path], files: Files) -> Trace:
    tracer = _Tracer(files, source.name)
    tracer.run_script(source, Scope(tuple(folders)), None)
    return tracer.trace


def trace_command(
    words: list[Word], environment: Mapping[str, Word], files: Files, folder: Path
) -> Trace:
    tracer = _Tracer(files, "the command")
    scope = Scope((folder,), dict(environment), set(environment))
    tracer.start(words, scope, Statement(Word.of(""), None))
    return tracer.trace


class _Tracer:
    def __init__(self, files: Files, name: str) -> None:
        self.files, self.name, self.trace = files, name, Trace()
        files.written = self.trace.written
        self.functions: dict[str, tuple[Flow, Node]] = {}
        self.active: list[object] = []  # the scripts and functions that are being followed
        self.commands_left = MOST_COMMANDS
        self.last_launch: Word | None = None  # if the command before this one was a launch

    def define(self, name: str, flow: Flow, body: Node) -> None:
        self.functions[name] = flow, body

    def give_up_on(self, text: Word) -> None:
        self.trace.unparsed += filter(None, [text.span])
        self.trace.reaches_other_nodes = True

    def run_script(self, source: Source, scope: Scope, flags: Options | None) -> None:
        """`flags` are sbatch's own. Without them, only the first script counts as submitted."""
        submitted = flags is not None or not self.trace.scripts
        self.trace.scripts.append(source)
        batch = read_batch(source) if submitted and scope.role != "task" else None
        if batch:
            self.trace.batches.append(batch)
        if batch or flags is not None:
            written, given = batch.request if batch else Options(), flags or Options()
            # Flags that cannot be seen may override any directive.
            values = written.values | given.values if given.complete else given.values
            _enter_job(scope, Options(values, complete=written.complete and given.complete))
        self.run_code(Word.at(Span(source, 0, len(source.text))), scope, source)

    def run_code(self, code: Word, scope: Scope, key: object) -> None:
        flow = Flow(code, self)
        self._follow(flow, flow.root, scope, key)

    def _follow(self, flow: Flow, node: Node, scope: Scope, key: object) -> None:
        if key in self.active or len(self.active) >= DEEPEST:
            self.trace.reaches_other_nodes = True  # such as `srun bash $0`
            return
        self._spend((node.end_byte - node.start_byte) // _BYTES_PER_COMMAND)
        self.active.append(key)
        try:
            flow.run(node, scope)
        except RecursionError:
            raise InputError(f"{self.name}: too deeply nested to follow") from None
        self.active.pop()

    def _spend(self, commands: int) -> None:
        self.commands_left -= commands
        if self.commands_left < 0:
            raise InputError(
                f"{self.name}: runs over {MOST_COMMANDS:,} commands, too many to follow"
            )

    def execute(self, statement: Statement, scope: Scope) -> bool | None:
        self._spend(1)
        written, outputs = split_command(statement.text)
        settings = next((at for at, w in enumerate(written) if not ASSIGNMENT.match(w.text)), None)
        previous, self.last_launch = self.last_launch, None
        if settings is None:
            for word in written:
                assign(word, scope)
            return None if "$(" in statement.text.text else True
        keyword, rest = written[settings].text, written[settings + 1 :]
        if keyword in DECLARATIONS:
            declare(keyword, rest, scope)
            return True
        if keyword in ("test", "["):
            return decide(rest[:-1] if keyword == "[" else rest, scope)
        if previous and re.match(r"--[A-Za-z]", keyword):
            self.trace.strays.append(Stray(written[settings], previous))
            return None
        words = [word for each in written[settings:] for word in expand(each, scope)]
        for output in outputs:
            self._write(
                expand_whole(output, scope), statement.heredoc if keyword == "cat" else None
            )
        if not words:
            return None
        name = words[0].text
        for path in files_changed(name, words[1:]):
            self._write(path, None)
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "read" and statement.heredoc and "-d" in (word.text for word in words):
            scope.set(words[-1].text, statement.heredoc)
        elif name in self.functions:
            self._call(name, words[1:], scope)
        elif name in ("source", "."):
            self._source(words[1:], scope)
        elif name == "eval":
            if words[1:] and words[1].is_hole:
                scope.forget_all()
            self.run_code(_spaced(words[1:]), scope, object())
        elif not run_builtin(name, words[1:], scope):
            own = scope.copy() if settings else scope
            own.exported.update(assign(word, own) for word in written[:settings])
            self.start(words, own, statement)
        return None

    def _write(self, path: Word, text: Word | None) -> None:
        first = text.origins[0] if text and text.known else None
        made = text and first and Source(first.source.name, text.text, first.line)
        self.files.written[path_key(path)] = made or None

    def _call(self, name: str, arguments: list[Word], scope: Scope) -> None:
        flow, body = self.functions[name]
        text = flow.written(body).text
        outer, scope.arguments = scope.arguments, arguments
        local = {n: scope.get(n) for n in re.findall(r"\blocal +(?:-\w+ +)?(\w+)", text)}
        self._follow(flow, body, scope, name)
        scope.arguments = outer
        if re.search(r"\breturn\b", text):  # a branch that returned is missing from the scope
            scope.forget(assigned_in(text))
            scope.ended = False
        scope.variables.update(local)

    def _source(self, words: list[Word], scope: Scope) -> None:
        # Conda's and the user's own start-up files set nothing that a launch is judged by.
        if not words or re.search(r"(?:activate|conda\.sh|rc|profile)$", words[0].text):
            return
        source = self.files.named(words[0], scope.folders)
        if source:
            self.trace.scripts.append(source)
            self.run_code(Word.at(Span(source, 0, len(source.text))), scope, source)
            scope.ended = False
        else:
            scope.forget_all()

    def start(self, words: list[Word], scope: Scope, statement: Statement) -> None:
        unwrapped = unwrap(words, scope.environment())
        if self._enter_shell(unwrapped, scope, statement.heredoc):
            return
        self.trace.commands.append(words)
        if launcher_of(unwrapped.command) == "other":
            self.trace.reaches_other_nodes |= _may_reach_other_nodes(words, unwrapped)
        elif len(self.trace.starts) >= MOST_LAUNCHES:
            self.trace.has_more_starts = True
        else:
            self._launch(unwrapped, scope, statement)

    def _launch(self, unwrapped: Unwrapped, scope: Scope, statement: Statement) -> None:
        allocation = scope.allocation
        for wrapper in unwrapped.wrappers:
            allocation = wrapper.options if wrapper.name in ("salloc", "sbatch") else allocation
        whole = unwrapped._replace(wrappers=scope.wrappers + unwrapped.wrappers)
        launch = describe(whole, scope.folders, self.files, allocation)
        if launch.script_words or launch.launcher != "python":  # `python -c` is no launch
            start = Start(launch, allocation, scope.in_background, scope.on_some_tasks)
            self.trace.starts.append(start)
            self.last_launch = statement.text
            self.trace.launch_texts.append(statement.text)

    def _enter_shell(self, unwrapped: Unwrapped, scope: Scope, heredoc: Word | None) -> bool:
        """Follow the command if it is a shell or a shell script."""
        wrappers, environment, words = unwrapped
        sbatch = next((each.options for each in wrappers if each.name == "sbatch"), None)
        inner = scope.child(environment, tuple(each for each in wrappers if each.name != "sbatch"))
        for wrapper in wrappers:
            if wrapper.name in ("sbatch", "salloc"):
                _enter_job(inner, wrapper.options)
            elif wrapper.name in SPREADERS:
                _enter_task(inner, wrapper.name)
        code = sbatch.get("wrap") if sbatch else None
        if words and program_name(words[0]) in SHELLS:
            flags, words = _shell_flags(words[1:])
            code = words[0] if words and "c" in flags else None if words else heredoc
        elif not code and not (words and (sbatch or words[0].text.endswith(SHELL_SUFFIXES))):
            return False
        if code:
            self.run_code(code, inner, object())
        elif words and (source := self.files.named(words[0], scope.folders)):
            inner.arguments = words[1:]
            self.run_script(source, inner, sbatch)
        elif any(wrapper.name in SPREADERS for wrapper in wrappers):
            self.trace.reaches_other_nodes = True
        return True


def _may_reach_other_nodes(words: Sequence[Word], unwrapped: Unwrapped) -> bool:
    """Whether a command that starts no launcher that can be seen may start one elsewhere."""
    rest = unwrapped.command
    is_spread = any(wrapper.name in SPREADERS for wrapper in unwrapped.wrappers)
    if is_spread and rest and (rest[0].is_hole or "/" in rest[0].text):
        return True
    is_opaque = words[0].is_hole and not any(word.text.endswith(".py") for word in words)
    return is_opaque or program_name(words[0]) in REMOTE


def _shell_flags(words: list[Word]) -> tuple[str, list[Word]]:
    """A shell's one-letter flags, and the words after them."""
    flags = ""
    while words and words[0].text.startswith("-"):
        flag = words[0].text
        flags += "" if flag.startswith("--") else flag
        words = words[2 if flag.endswith("o") else 1 :]
    return flags, words


def _enter_job(scope: Scope, request: Options) -> None:
    scope.role, scope.allocation = "batch", request
    for name in [name for name in scope.variables if name.startswith("SLURM_")]:
        del scope.variables[name]
    variables = job_variables(request)
    scope.variables.update(variables)
    scope.exported.update(variables)


def _enter_task(scope: Scope, wrapper: str) -> None:
    scope.role = "task" if wrapper in ("srun", "mpirun") else "unknown"
    srun = next((each for each in reversed(scope.wrappers) if each.name == "srun"), None)
    if srun and {"nodes", "ntasks", "ntasks_per_node", "nodelist"} & srun.options.values.keys():
        # A step of its own size has its own counts; those of the job stay.
        scope.forget(("SLURM_NNODES", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"))
    for name in OF_EACH_TASK:
        scope.variables.pop(name, None)


def _spaced(words: Sequence[Word]) -> Word:
    return Word.joined(part for word in words for part in (word, Word.of(" ")))
