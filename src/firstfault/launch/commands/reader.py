"""Reads a command into a `Launch`: finds which launcher it starts, and with which Python."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from firstfault.launch.commands.launch import Launch, Launcher, Rendezvous
from firstfault.launch.commands.launchers import read_accelerate, read_deepspeed, read_torchrun
from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.slurm import step_of
from firstfault.launch.commands.wrappers import (
    CONTAINERS,
    ENVIRONMENT_MANAGERS,
    PYTHON,
    REMOTE,
    UNKNOWN_WRAPPER,
    UnwrappedCommand,
    program_name,
    starts_shell,
    unwrap,
)
from firstfault.launch.inputs import FileFinder
from firstfault.launch.text import SourceText, Span, Word, known, number
from firstfault.model.errors import InputError

COMMAND_LINE = "command line"
_LAUNCHERS: dict[str, Launcher] = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
    "deepspeed.pt": "deepspeed",
    "ds": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
}
_ACCELERATE_TEST = ("-m", "accelerate.test_utils.scripts.test_script")


def read_launch(
    argv: Sequence[str], environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> Launch:
    """What `argv` would start, run in `folder` with `environment` (by default, our own)."""
    words, variables = command_words(argv), environment_words(environment)
    unwrapped = unwrap(words, variables)
    launch = describe_launch(unwrapped, [folder or Path()], FileFinder())
    if launch.launcher == "other" and unwrapped.command and starts_shell(unwrapped.command[0]):
        from firstfault.launch.shell.tracer import trace_command  # imports tree-sitter

        with suppress(InputError):
            starts = trace_command(words, variables, FileFinder(), folder or Path()).launches
            starts = [start for start in starts if not start.launch.wrapper(UNKNOWN_WRAPPER)]
            launchers = [start.launch for start in starts if start.launch.launcher != "python"]
            launch = (launchers or [start.launch for start in starts] or [launch])[-1]
    return replace(launch, python=_find_python(launch))


def command_words(argv: Sequence[str]) -> list[Word]:
    """The arguments as words of one line, which a finding can quote and correct."""
    quoted = [shlex.quote(argument) for argument in argv]
    source = SourceText(COMMAND_LINE, " ".join(quoted).replace("\n", " "), first_line=None)
    words, at = [], 0
    for argument, shown in zip(argv, quoted, strict=True):
        span = Span(source, at, at + len(shown))
        inner = span if shown == argument else Span(source, at + 1, span.end - 1)
        same_length = inner.end - inner.start == len(argument)
        words.append(
            Word(argument, Word.at(inner).origins) if same_length else Word.of(argument, span)
        )
        at = span.end + 1
    return words


def environment_words(environment: Mapping[str, str] | None) -> dict[str, Word]:
    """The variables as words. None stands for our own environment."""
    variables = os.environ if environment is None else environment
    return {name: Word.of(value) for name, value in variables.items()}


def _find_python(launch: Launch) -> str | None:
    """The job's interpreter on this machine, if the command shows it."""
    srun = launch.wrapper("srun")
    if launch.wrapper(*CONTAINERS, *ENVIRONMENT_MANAGERS, *REMOTE) or (
        srun and any(name.startswith("container") for name in srun.options.values)
    ):
        return None
    if launch.python:
        return _which(launch.python, launch)
    program = _which(launch.program, launch) if launch.program else None
    if not program:
        return None
    try:
        with Path(program).open("rb") as file:
            head = os.fsdecode(file.read(1024))
    except OSError:
        return None
    # pip puts a path that is too long for a `#!` line on the next one, after `'''exec'`.
    first, _, more = head.partition("\n")
    line = more.partition("\n")[0] if more.startswith("'''exec'") else first.removeprefix("#!")
    for word in line.replace('"', " ").replace("'", " ").split() if head.startswith("#!") else ():
        if PYTHON.fullmatch(word.rpartition("/")[2]):
            return _which(word, launch)
    return None


def _which(program: str, launch: Launch) -> str | None:
    name = str((launch.folders[0] / program).absolute()) if "/" in program else program
    return shutil.which(name, path=launch.variable("PATH"))


class _Program(NamedTuple):
    """What the first words of a command run."""

    launcher: Launcher
    arguments: Sequence[Word]  # the launcher's; or, with none, the script and its arguments
    python: str | None = None
    is_module: bool = False


def launcher_of(words: Sequence[Word]) -> Launcher:
    """The launcher that a command without wrappers starts."""
    return _identify(words).launcher if words else "other"


def describe_launch(
    unwrapped: UnwrappedCommand,
    folders: Sequence[Path],
    files: FileFinder,
    allocation: ParsedOptions | None = None,
) -> Launch:
    """What the command starts. `allocation` is its job's Slurm request, if that is known."""
    wrappers, environment, words = unwrapped
    launch = Launch("other", wrappers=wrappers, environment=environment, folders=tuple(folders))
    if not words:
        return launch
    launcher, arguments, python, is_module = _identify(words)
    launch = replace(
        launch,
        launcher=launcher,
        program=words[0].known,
        span=words[0].span,
        python=python,
        is_module=is_module,
    )
    if launcher == "accelerate":
        launch = read_accelerate(launch, arguments, files)
    elif launcher == "deepspeed":
        launch = read_deepspeed(launch, arguments, files)
    elif launcher in ("torchrun", "torch.distributed.launch"):
        launch = read_torchrun(launch, arguments)
    else:
        launch = _without_launcher(replace(launch, script_words=tuple(arguments)), allocation)
    return replace(launch, script=known(launch.script_words[0]) if launch.script_words else None)


def _identify(words: Sequence[Word]) -> _Program:
    """What the command runs, through `python -m` and accelerate's subcommands."""
    name, arguments = program_name(words[0]), words[1:]
    if PYTHON.fullmatch(name) or (
        words[0].starts_unknown and arguments and arguments[0].text == "-m"
    ):
        is_module, script = _python_target(arguments)
        program = _Program("python", script, words[0].known, is_module)
        name, arguments = script[0].text if is_module and script else "", script[1:]
    else:
        program = _Program("python" if name.endswith(".py") else "other", words)
    if name in ("accelerate", "accelerate.commands.accelerate_cli") and arguments:
        action, *arguments = arguments
        name = "accelerate-launch" if action.text in ("launch", "test") else ""
        arguments += map(Word.of, _ACCELERATE_TEST if action.text == "test" else ())
    if name in _LAUNCHERS:
        return program._replace(launcher=_LAUNCHERS[name], arguments=arguments)
    return program


def _python_target(arguments: Sequence[Word]) -> tuple[bool, list[Word]]:
    """Whether Python is given a module, and the module or script with its arguments."""
    rest = list(arguments)
    while rest and rest[0].text.startswith("-"):
        flag = rest.pop(0)
        if flag.text in ("-W", "-X"):
            rest = rest[1:]
        elif flag.text[1:2] in ("W", "X") or flag.text.startswith("--"):
            continue
        elif (at := flag.text.find("m")) > 0:
            return True, [flag.cut(at + 1), *rest] if flag.text[at + 1 :] else rest
        elif "c" in flag.text or flag.text == "-":
            return False, []
    return False, rest


def _without_launcher(launch: Launch, allocation: ParsedOptions | None) -> Launch:
    """The launch of a plain program, in which each task of srun or mpirun is one rank."""
    nodes = each = total = None
    if srun := launch.wrapper("srun"):
        step = step_of(srun.options, allocation, launch.environment)
        nodes = step.nodes.value if step.nodes else None
        each = step.tasks_per_node.value if step.tasks_per_node else None
        total = step.tasks or srun.options.number("ntasks")
    elif mpirun := launch.wrapper("mpirun"):
        total, each = mpirun.options.number("ntasks"), mpirun.options.number("ntasks_per_node")
        nodes = -(-total // each) if total and each else None
    address = launch.variable("MASTER_ADDR")
    port = number(launch.environment.get("MASTER_PORT"))
    return replace(
        launch,
        nodes=nodes,
        min_nodes=nodes,
        processes_per_node=each,
        world_size=total,
        rendezvous=Rendezvous("env" if address else None, address, port),
    )
