"""Follows commands from one shell into the next, and collects the launches that they reach."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Node

from firstfault.launch.commands.launch import Launch, Wrapper
from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.prefixes import (
    launch_in_string,
    start_of_launch,
    unknown_wrapper,
    unwrap_any,
    why_partly_read,
    why_unread,
)
from firstfault.launch.commands.reader import describe_launch, launcher_of
from firstfault.launch.commands.schedulers import (
    REPLICAS,
    TASK_STARTERS,
    batch_variables,
    read_request,
)
from firstfault.launch.commands.slurm import JOB_VARIABLES
from firstfault.launch.commands.wrappers import (
    CONTAINERS,
    MULTI_NODE_WRAPPERS,
    REMOTE,
    SHELLS,
    UNKNOWN_WRAPPER,
    UnwrappedCommand,
    program_name,
)
from firstfault.launch.inputs import FileFinder, path_key
from firstfault.launch.project import Surroundings
from firstfault.launch.recognise import SHELL_SUFFIXES
from firstfault.launch.shell.batch import BatchScript, job_variables, read_batch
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
from firstfault.launch.shell.syntax import split_command
from firstfault.launch.shell.variables import OF_EACH_TASK, ShellState, expand, expand_whole
from firstfault.launch.text import PROBABLY_EMPTY, SourceText, Span, Word, slip_of
from firstfault.model.errors import InputError

MOST_COMMANDS, MOST_LAUNCHES = 10_000, 100
MAX_DEPTH = 8  # of scripts and functions inside each other
_BYTES_PER_COMMAND = 200  # what entering a script or function costs, whatever it holds
_SETUP = re.compile(r"conda|mamba|pyenv")


class TracedLaunch(NamedTuple):
    """A launch, with the Slurm request and the state of the shell that starts it."""

    launch: Launch
    allocation: ParsedOptions | None = None
    in_background: bool = False
    on_some_tasks: bool = False
    surroundings: Surroundings = Surroundings()
    history: tuple[list[Word], ...] = ()  # every simple command so far, builtins included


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
    unread: dict[Span, str] = field(default_factory=dict)  # what may hide a launch, and why
    unfound: list[tuple[Word, Surroundings]] = field(default_factory=list)  # scripts that it runs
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
    state = ShellState((folder,), dict(environment), set(environment), whereabouts="known")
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
        self.history: list[list[Word]] = []
        self.last_launch: Word | None = None  # if the command before this one may be a launch

    def define(self, name: str, flow: ShellCode, body: Node) -> None:
        self.functions[name] = flow, body

    def skip_unparsed(self, text: Word) -> None:
        self._skip(text.span, "could not be parsed")
        self.trace.reaches_other_nodes = True

    def _skip(self, span: Span | None, why: str | None) -> None:
        if span and why:
            self.trace.unread.setdefault(span.whole_line, why)

    def run_script(
        self, source: SourceText, state: ShellState, flags: ParsedOptions | None
    ) -> None:
        """Follow a script, as a batch script if it is the first or sbatch's `flags` are given."""
        submitted = flags is not None or not self.trace.scripts
        self.trace.scripts.append(source)
        batch = read_batch(source) if submitted and state.role != "task" else None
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
        state.variables.update(dict.fromkeys(_misspelt_in(source, state), Word.of(PROBABLY_EMPTY)))
        # A scheduler runs a copy of its batch script, in a folder of its own.
        is_copy = state.role == "batch" and not state.wrappers and submitted
        state.script = self._path_of(source) if not is_copy else None
        self.run_code(Word.at(Span(source, 0, len(source.text))), state, source)

    def _path_of(self, source: SourceText) -> Path | None:
        is_file = self.files.disk and source in self.files.read.values()
        return Path(source.name).absolute() if is_file else None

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
        if previous and re.match(r"""["']?--[A-Za-z]""", keyword):
            self.trace.stray_options.append(StrayOption(written[settings], previous))
            return None
        words = [word for each in written[settings:] for word in expand(each, state)]
        for output in outputs:
            content = statement.heredoc if keyword == "cat" else None
            self._write(expand_whole(output, state), content)
        if not words:
            return None
        name = words[0].text
        self.history.append(words)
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
                was_unseen = state.has_unseen_variables
                state.forget_all()
                state.has_unseen_variables = was_unseen or not _SETUP.search(statement.text.text)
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
            outer, state.script = state.script, None  # `$0` and BASH_SOURCE differ in it
            self.run_code(Word.at(Span(source, 0, len(source.text))), state, source)
            state.script, state.ended = outer, False
        else:
            self._note_unfound(words[0], state)
            state.forget_all()

    def _note_unfound(self, script: Word, state: ShellState) -> None:
        if path_key(script) not in self.files.written:
            self.trace.unfound.append((script, self._surroundings(state, state.wrappers)))

    def start(self, words: list[Word], state: ShellState, statement: SimpleCommand) -> None:
        """Follow a program that the shell starts: another shell, a launcher or anything else."""
        unwrapped = unwrap_any(words, state.environment())
        if self._enter_shell(unwrapped, state, statement):
            return
        is_other = launcher_of(unwrapped.command) == "other"
        if is_other and (code := launch_in_string(unwrapped.command)):
            inner = state.child({}, (*unwrapped.wrappers, unknown_wrapper(unwrapped.command[0])))
            inner.variables, inner.role, inner.whereabouts = {}, "unknown", "lost"
            self.trace.reaches_other_nodes |= _may_reach_other_nodes(words, unwrapped)
            self.run_code(code, inner, object())
        elif is_other:
            why = why_unread(unwrapped)
            self._skip(statement.text.span or words[0].span, why)
            self.last_launch = statement.text if why else None
            self.trace.reaches_other_nodes |= _may_reach_other_nodes(words, unwrapped)
        elif len(self.trace.launches) >= MOST_LAUNCHES:
            self.trace.has_more_launches = True
        else:
            self._launch(unwrapped, state, statement)
        self.trace.commands.append(words)

    def _surroundings(self, state: ShellState, wrappers: Sequence[Wrapper]) -> Surroundings:
        is_here = self.files.disk and state.folders and state.whereabouts != "lost"
        is_here = is_here and not any(map(_may_change_folder, wrappers))
        return Surroundings(
            self.files.project_around(state.folders[0]) if is_here else None,
            state.folders,
            state.whereabouts == "known",
            tuple(self.trace.commands),
            frozenset(state.tested),
            state.has_unseen_variables,
        )

    def _launch(
        self, unwrapped: UnwrappedCommand, state: ShellState, statement: SimpleCommand
    ) -> None:
        allocation = state.allocation
        for wrapper in unwrapped.wrappers:
            allocation = wrapper.options if wrapper.name in ("salloc", "sbatch") else allocation
        whole = unwrapped._replace(wrappers=state.wrappers + unwrapped.wrappers)
        launch = describe_launch(whole, state.folders, self.files, allocation)
        is_tool = launch.is_module and launch.script in ("pip", "venv", "virtualenv", "ensurepip")
        if launch.has_launcher or (launch.script_words and not is_tool):  # nor is `python -c` one
            around = self._surroundings(state, whole.wrappers)
            start = TracedLaunch(
                launch,
                allocation,
                state.in_background,
                state.on_some_tasks,
                around,
                tuple(self.history),
            )
            self._skip(launch.span, why_partly_read(launch))
            self.trace.launches.append(start)
            self.last_launch = statement.text
            self.trace.launch_texts.append(statement.text)

    def _enter_shell(
        self, unwrapped: UnwrappedCommand, state: ShellState, statement: SimpleCommand
    ) -> bool:
        """Follow the command if it is a shell or a shell script, and return whether it was."""
        wrappers, environment, words = unwrapped
        sbatch = next((each.options for each in wrappers if each.name == "sbatch"), None)
        inner = state.child(environment, tuple(each for each in wrappers if each.name != "sbatch"))
        if any(map(_may_change_folder, wrappers)):
            inner.whereabouts = "lost"
        for wrapper in wrappers:
            if wrapper.name in ("sbatch", "salloc"):
                _enter_job(inner, wrapper.options)
            elif wrapper.name in MULTI_NODE_WRAPPERS:
                _enter_task(inner, wrapper)
        code = sbatch.get("wrap") if sbatch else None
        if words and program_name(words[0]) in SHELLS:
            flags, words = _shell_flags(words[1:])
            code = words[0] if words and "c" in flags else None if words else statement.heredoc
        elif not code and not (words and (sbatch or words[0].text.endswith(SHELL_SUFFIXES))):
            return False
        if code:
            self.run_code(code, inner, object())
            return True
        launches, source = (
            len(self.trace.launches),
            words and self.files.named(words[0], state.folders),
        )
        if source:
            self.run_script(source, replace(inner.copy(), arguments=words[1:]), sbatch)
        # A script that is handed a launch, and is not seen to start it, is an unknown wrapper.
        if words and len(self.trace.launches) == launches and (start := start_of_launch(words)):
            inner.wrappers += (unknown_wrapper(words[0]),)
            self.start(words[start:], inner, statement)
        elif not source:
            self.trace.reaches_other_nodes |= any(w.name in MULTI_NODE_WRAPPERS for w in wrappers)
            self._skip(statement.text.span, "the script that it starts was not read")
            if words:
                self._note_unfound(words[0], inner)
        return True


def _misspelt_in(source: SourceText, state: ShellState) -> set[str]:
    """The variables that a script uses by a slip, for Slurm's or for an unused one of its own."""
    used = set(re.findall(r"\$\{?([A-Za-z_]\w*)", source.text))
    mentions = Counter(re.findall(r"\w+", source.text))
    assigned = set(re.findall(r"(?m)^\s*(\w+)=", source.text))
    meant = {name for name in assigned if mentions[name] == 1}
    meant |= JOB_VARIABLES if state.allocation else set()
    unset = used - JOB_VARIABLES - state.variables.keys() - assigned_in(source.text)
    return {name for name in unset if slip_of(name, meant)}


def _may_change_folder(wrapper: Wrapper) -> bool:
    """Whether what the wrapper starts may see other files than its own shell does."""
    is_elsewhere = wrapper.name in (*CONTAINERS, *REMOTE, REPLICAS, UNKNOWN_WRAPPER)
    flags = wrapper.options.values
    return is_elsewhere or any(re.match("chdir|container|environment", flag) for flag in flags)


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
    if "chdir" in request:
        state.whereabouts = "lost"
    for name in [name for name in state.variables if name.startswith("SLURM_")]:
        del state.variables[name]
    variables = job_variables(request)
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
