"""Follows commands from one shell into the next, and collects the launches that they reach."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from firstfault.launch.commands.launch import Launch, Wrapper
from firstfault.launch.commands.options import ParsedOptions, read_options
from firstfault.launch.commands.reader import describe_launch, launcher_of
from firstfault.launch.commands.schedulers import TASK_STARTERS, batch_variables, read_request
from firstfault.launch.commands.slurm import SBATCH, count, read_step
from firstfault.launch.commands.wrappers import (
    MULTI_NODE_WRAPPERS,
    REMOTE,
    SHELLS,
    UnwrappedCommand,
    program_name,
    unwrap,
)
from firstfault.launch.inputs import FileFinder, path_key
from firstfault.launch.recognise import SHELL_SUFFIXES
from firstfault.launch.shell.statements import (
    ASSIGNMENT,
    DECLARATIONS,
    ShellCode,
    SimpleCommand,
    assign,
    assigned_in,
    declare,
    evaluate_test,
    files_changed,
    run_builtin,
)
from firstfault.launch.shell.syntax import parse, split_command
from firstfault.launch.shell.variables import OF_EACH_TASK, ShellState, expand, expand_whole
from firstfault.launch.text import PROBABLY_EMPTY, SourceText, Span, Word
from firstfault.model.errors import InputError

MOST_COMMANDS, MOST_LAUNCHES = 10_000, 100
MAX_DEPTH = 8  # of scripts and functions inside each other
_BYTES_PER_COMMAND = 200  # what entering a script or function costs, whatever it holds
_ARGUMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s#])+|#.*""")


class BatchScript(NamedTuple):
    """A script's #SBATCH lines, as sbatch(1) reads them."""

    source: SourceText
    request: ParsedOptions
    ignored: list[Span]  # directives that come too late
    first_command: Span | None


class TracedLaunch(NamedTuple):
    """A launch, with the Slurm request and the state of the shell that starts it."""

    launch: Launch
    allocation: ParsedOptions | None = None
    in_background: bool = False
    on_some_tasks: bool = False


class StrayOption(NamedTuple):
    """An option that the shell takes for a command, and the command that it was meant for."""

    option: Word
    after: Word


@dataclass
class ShellTrace:
    """All that was met while following one script or command."""

    launches: list[TracedLaunch] = field(default_factory=list)
    scripts: list[SourceText] = field(default_factory=list)  # every script that was followed
    batches: list[BatchScript] = field(default_factory=list)
    commands: list[list[Word]] = field(default_factory=list)  # every program that is run
    launch_texts: list[Word] = field(default_factory=list)  # the launches as written
    stray_options: list[StrayOption] = field(default_factory=list)
    written: dict[str, SourceText | None] = field(default_factory=dict)  # as in `FileFinder`
    unparsed: list[Span] = field(default_factory=list)
    has_more_launches: bool = False  # there were over MOST_LAUNCHES
    reaches_other_nodes: bool = False  # through something that could not be followed


def trace_script(source: SourceText, folders: Sequence[Path], files: FileFinder) -> ShellTrace:
    """Follow a script that is started in one of `folders`, with an unknown environment."""
    tracer = _Tracer(files, source.name)
    tracer.run_script(source, ShellState(tuple(folders)), None)
    return tracer.trace


def trace_command(
    words: list[Word], environment: Mapping[str, Word], files: FileFinder, folder: Path
) -> ShellTrace:
    """Follow a command that is started in `folder`, into any script that it runs."""
    state = ShellState((folder,), dict(environment), set(environment))
    return trace_in_state(words, state, files, {})


def trace_in_state(
    words: list[Word], state: ShellState, files: FileFinder, mounted: Mapping[str, SourceText]
) -> ShellTrace:
    """Follow a command from `state`. `mounted` are files, by path, that only this command has."""
    tracer = _Tracer(files, "the command")
    tracer.trace.written.update(mounted)
    tracer.start(words, state, SimpleCommand(Word.of(""), None))
    return tracer.trace


class _Tracer:
    """The `CommandRunner` that enters other scripts and shells, and records launches."""

    def __init__(self, files: FileFinder, name: str) -> None:
        self.files, self.name, self.trace = files, name, ShellTrace()
        files.written = self.trace.written
        self.functions: dict[str, tuple[ShellCode, Node]] = {}
        self.active: list[object] = []  # the scripts and functions that are being followed
        self.commands_left = MOST_COMMANDS
        self.last_launch: Word | None = None  # if the command before this one was a launch

    def define(self, name: str, flow: ShellCode, body: Node) -> None:
        self.functions[name] = flow, body

    def skip_unparsed(self, text: Word) -> None:
        self.trace.unparsed += filter(None, [text.span])
        self.trace.reaches_other_nodes = True

    def run_script(
        self, source: SourceText, state: ShellState, flags: ParsedOptions | None
    ) -> None:
        """Follow a script, as a batch script if it is the first or sbatch's `flags` are given."""
        submitted = flags is not None or not self.trace.scripts
        self.trace.scripts.append(source)
        batch = _read_batch(source) if submitted and state.role != "task" else None
        if batch:
            self.trace.batches.append(batch)
        if batch or flags is not None:
            written, given = batch.request if batch else ParsedOptions(), flags or ParsedOptions()
            # Flags that cannot be seen may override any directive.
            values = written.values | given.values if given.complete else given.values
            _enter_job(state, ParsedOptions(values, complete=written.complete and given.complete))
        elif not state.allocation and state.role != "task" and (request := read_request(source)):
            state.role, state.allocation = "batch", request
            variables = batch_variables(request, source.text)
            state.variables.update(variables)
            state.exported.update(name for name, word in variables.items() if word.known)
        self.run_code(Word.at(Span(source, 0, len(source.text))), state, source)

    def run_code(self, code: Word, state: ShellState, key: object) -> None:
        flow = ShellCode(code, self)
        self._follow(flow, flow.root, state, key)

    def _follow(self, flow: ShellCode, node: Node, state: ShellState, key: object) -> None:
        """Run a script or function, unless `key` shows that it is running already."""
        if key in self.active or len(self.active) >= MAX_DEPTH:
            self.trace.reaches_other_nodes = True  # such as `srun bash $0`
            return
        self._count_commands((node.end_byte - node.start_byte) // _BYTES_PER_COMMAND)
        self.active.append(key)
        try:
            flow.run(node, state)
        except RecursionError:
            raise InputError(f"{self.name}: too deeply nested to follow") from None
        self.active.pop()

    def _count_commands(self, commands: int) -> None:
        self.commands_left -= commands
        if self.commands_left < 0:
            raise InputError(
                f"{self.name}: runs over {MOST_COMMANDS:,} commands, too many to follow"
            )

    def execute(self, statement: SimpleCommand, state: ShellState) -> bool | None:
        """Run a simple command, and return whether it succeeds, if that is known."""
        self._count_commands(1)
        written, outputs = split_command(statement.text)
        settings = next((at for at, w in enumerate(written) if not ASSIGNMENT.match(w.text)), None)
        previous, self.last_launch = self.last_launch, None
        if settings is None:
            for word in written:
                assign(word, state)
            return None if "$(" in statement.text.text else True
        keyword, rest = written[settings].text, written[settings + 1 :]
        if keyword in DECLARATIONS:
            declare(keyword, rest, state)
            return True
        if keyword in ("test", "["):
            return evaluate_test(rest[:-1] if keyword == "[" else rest, state)
        if previous and re.match(r"--[A-Za-z]", keyword):
            self.trace.stray_options.append(StrayOption(written[settings], previous))
            return None
        words = [word for each in written[settings:] for word in expand(each, state)]
        for output in outputs:
            content = statement.heredoc if keyword == "cat" else None
            self._write(expand_whole(output, state), content)
        if not words:
            return None
        name = words[0].text
        for path in files_changed(name, words[1:]):
            self._write(path, None)
        if name in ("true", ":", "false"):
            return name != "false"
        if name == "read" and statement.heredoc and "-d" in (word.text for word in words):
            state.set(words[-1].text, statement.heredoc)
        elif name in self.functions:
            self._call(name, words[1:], state)
        elif name in ("source", "."):
            self._source(words[1:], state)
        elif name == "eval":
            if words[1:] and words[1].starts_unknown:
                state.forget_all()
            self.run_code(_spaced(words[1:]), state, object())
        elif not run_builtin(name, words[1:], state):
            own = state.copy() if settings else state
            own.exported.update(assign(word, own) for word in written[:settings])
            self.start(words, own, statement)
        return None

    def _write(self, path: Word, text: Word | None) -> None:
        """Record that the script writes `path`, with the text if all of it is known."""
        first = text.origins[0] if text and text.known else None
        made = text and first and SourceText(first.source.name, text.text, first.line)
        self.files.written[path_key(path)] = made or None

    def _call(self, name: str, arguments: list[Word], state: ShellState) -> None:
        """Run a shell function with its own arguments and `local` variables."""
        flow, body = self.functions[name]
        text = flow.written(body).text
        outer, state.arguments = state.arguments, arguments
        local = {n: state.get(n) for n in re.findall(r"\blocal +(?:-\w+ +)?(\w+)", text)}
        self._follow(flow, body, state, name)
        state.arguments = outer
        if re.search(r"\breturn\b", text):  # a branch that returned is missing from the state
            state.forget(assigned_in(text))
            state.ended = False
        state.variables.update(local)

    def _source(self, words: list[Word], state: ShellState) -> None:
        """Run a sourced file. If it cannot be found, it may have set any variable."""
        # Conda's and the user's own start-up files set nothing that the rules read.
        if not words or re.search(r"(?:activate|conda\.sh|rc|profile)$", words[0].text):
            return
        source = self.files.named(words[0], state.folders)
        if source:
            self.trace.scripts.append(source)
            self.run_code(Word.at(Span(source, 0, len(source.text))), state, source)
            state.ended = False
        else:
            state.forget_all()

    def start(self, words: list[Word], state: ShellState, statement: SimpleCommand) -> None:
        """Follow a program that the shell starts: another shell, a launcher or anything else."""
        unwrapped = unwrap(words, state.environment())
        if self._enter_shell(unwrapped, state, statement.heredoc):
            return
        self.trace.commands.append(words)
        if launcher_of(unwrapped.command) == "other":
            self.trace.reaches_other_nodes |= _may_reach_other_nodes(words, unwrapped)
        elif len(self.trace.launches) >= MOST_LAUNCHES:
            self.trace.has_more_launches = True
        else:
            self._launch(unwrapped, state, statement)

    def _launch(
        self, unwrapped: UnwrappedCommand, state: ShellState, statement: SimpleCommand
    ) -> None:
        allocation = state.allocation
        for wrapper in unwrapped.wrappers:
            allocation = wrapper.options if wrapper.name in ("salloc", "sbatch") else allocation
        whole = unwrapped._replace(wrappers=state.wrappers + unwrapped.wrappers)
        launch = describe_launch(whole, state.folders, self.files, allocation)
        if launch.script_words or launch.launcher != "python":  # `python -c` is no launch
            start = TracedLaunch(launch, allocation, state.in_background, state.on_some_tasks)
            self.trace.launches.append(start)
            self.last_launch = statement.text
            self.trace.launch_texts.append(statement.text)

    def _enter_shell(
        self, unwrapped: UnwrappedCommand, state: ShellState, heredoc: Word | None
    ) -> bool:
        """Follow the command if it is a shell or a shell script, and return whether it was."""
        wrappers, environment, words = unwrapped
        sbatch = next((each.options for each in wrappers if each.name == "sbatch"), None)
        inner = state.child(environment, tuple(each for each in wrappers if each.name != "sbatch"))
        for wrapper in wrappers:
            if wrapper.name in ("sbatch", "salloc"):
                _enter_job(inner, wrapper.options)
            elif wrapper.name in MULTI_NODE_WRAPPERS:
                _enter_task(inner, wrapper)
        code = sbatch.get("wrap") if sbatch else None
        if words and program_name(words[0]) in SHELLS:
            flags, words = _shell_flags(words[1:])
            code = words[0] if words and "c" in flags else None if words else heredoc
        elif not code and not (words and (sbatch or words[0].text.endswith(SHELL_SUFFIXES))):
            return False
        if code:
            self.run_code(code, inner, object())
        elif words and (source := self.files.named(words[0], state.folders)):
            inner.arguments = words[1:]
            self.run_script(source, inner, sbatch)
        elif any(wrapper.name in MULTI_NODE_WRAPPERS for wrapper in wrappers):
            self.trace.reaches_other_nodes = True
        return True


def _may_reach_other_nodes(words: Sequence[Word], unwrapped: UnwrappedCommand) -> bool:
    """Whether a command that starts no launcher that can be seen may start one elsewhere."""
    rest = unwrapped.command
    is_spread = any(wrapper.name in MULTI_NODE_WRAPPERS for wrapper in unwrapped.wrappers)
    if is_spread and rest and (rest[0].starts_unknown or "/" in rest[0].text):
        return True
    is_opaque = words[0].starts_unknown and not any(word.text.endswith(".py") for word in words)
    return is_opaque or program_name(words[0]) in REMOTE


def _shell_flags(words: list[Word]) -> tuple[str, list[Word]]:
    """A shell's one-letter flags, and the words after them."""
    flags = ""
    while words and words[0].text.startswith("-"):
        flag = words[0].text
        flags += "" if flag.startswith("--") else flag
        words = words[2 if flag.endswith("o") else 1 :]
    return flags, words


def _enter_job(state: ShellState, request: ParsedOptions) -> None:
    """Make `state` that of a batch shell with this request."""
    state.role, state.allocation = "batch", request
    for name in [name for name in state.variables if name.startswith("SLURM_")]:
        del state.variables[name]
    variables = _job_variables(request)
    state.variables.update(variables)
    state.exported.update(variables)


def _enter_task(state: ShellState, wrapper: Wrapper) -> None:
    """Make `state` that of a shell which `wrapper` starts on other nodes."""
    is_on_all = wrapper.name in TASK_STARTERS and wrapper.options.complete
    state.role = "task" if is_on_all or wrapper.name in ("srun", "mpirun") else "unknown"
    srun = next((each for each in reversed(state.wrappers) if each.name == "srun"), None)
    if srun and {"nodes", "ntasks", "ntasks_per_node", "nodelist"} & srun.options.values.keys():
        # A step of its own size has its own counts; those of the job stay.
        state.forget(("SLURM_NNODES", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"))
    for name in OF_EACH_TASK:
        state.variables.pop(name, None)


def _spaced(words: Sequence[Word]) -> Word:
    return Word.joined(part for word in words for part in (word, Word.of(" ")))


def _read_batch(source: SourceText) -> BatchScript | None:
    """The script's #SBATCH lines, or None if it has none."""
    if not re.search(r"(?m)^#SBATCH\b", source.text):
        return None
    request, ignored = ParsedOptions(), []
    first_command = None
    tree = parse(source.text)
    for line in source.lines():
        if not line.text.startswith("#SBATCH"):
            is_command = line.text.strip()[:1] not in ("", "#")
            first_command = first_command or (line if is_command else None)
        elif not first_command:
            _add_directive(request, Word.at(line).cut(len("#SBATCH")))
        # In a here-document or a string, it belongs to a job script that this one writes.
        elif (node := tree.descendant_for_byte_range(line.start, line.start + 1)) and (
            node.type == "comment"
        ):
            ignored.append(line)
    has_directives = request.values or request.unknown or ignored
    return BatchScript(source, request, ignored, first_command) if has_directives else None


def _add_directive(request: ParsedOptions, line: Word) -> None:
    words = [
        _unquoted(line.cut(*found.span()))
        for found in _ARGUMENT.finditer(line.text)
        if not found[0].startswith("#")
    ]
    options, rest = read_options(words, SBATCH)
    if any(word.text in ("hetjob", "packjob") for word in rest):
        request.complete = False
    request.values |= options.values
    request.flags |= options.flags
    request.unknown += options.unknown


def _unquoted(word: Word) -> Word:
    parts = re.finditer(r"""[^"']+""", word.text)
    return Word.joined(word.cut(*part.span()) for part in parts)


def _job_variables(request: ParsedOptions) -> dict[str, Word]:
    """What Slurm sets in the batch shell, as far as the request tells."""
    step = read_step(request, ParsedOptions())
    asked_tasks = count(request, "ntasks")
    values: dict[str, object] = {
        "SLURM_NNODES": step.nodes and step.nodes.value,
        "SLURM_JOB_NUM_NODES": step.nodes and step.nodes.value,
        "SLURM_NTASKS_PER_NODE": request.text("ntasks_per_node"),
        "SLURM_CPUS_PER_TASK": request.text("cpus_per_task"),
        "SLURM_GPUS_PER_NODE": request.text("gpus_per_node"),
    }
    if asked_tasks or "ntasks_per_node" in request:
        values["SLURM_NTASKS"] = asked_tasks.value if asked_tasks else step.tasks
    if step.gpus_per_node and "exclusive" not in request:
        values["SLURM_GPUS_ON_NODE"] = step.gpus_per_node.value
    if step.gpus_per_node and "gpus_per_node" not in request:
        values["SLURM_GPUS_PER_NODE"] = PROBABLY_EMPTY  # only --gpus-per-node sets it
    known = values.items() if request.complete else ()
    return {name: Word.of(str(value)) for name, value in known if value and "$" not in str(value)}
