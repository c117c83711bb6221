"""Read a launch command: the one reader that `lint`, `check` and `run` share."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from firstfault.launch.description import Launch
from firstfault.launch.inputs.files import Files
from firstfault.launch.launchers.program import describe
from firstfault.launch.launchers.wrappers import (
    CONTAINERS,
    ENVIRONMENT_MANAGERS,
    PYTHON,
    REMOTE,
    starts_shell,
    unwrap,
)
from firstfault.launch.text import Source, Span, Word
from firstfault.model.errors import InputError

COMMAND_LINE = "command line"


def read_launch(
    argv: Sequence[str], environment: Mapping[str, str] | None = None, folder: Path | None = None
) -> Launch:
    """What `argv` would start, run in `folder` with `environment` (by default, our own)."""
    words, variables = command_words(argv), environment_words(environment)
    unwrapped = unwrap(words, variables)
    launch = describe(unwrapped, [folder or Path()], Files())
    if launch.launcher == "other" and unwrapped.command and starts_shell(unwrapped.command[0]):
        from firstfault.launch.shell.tracer import trace_command  # imports tree-sitter

        with suppress(InputError):
            starts = trace_command(words, variables, Files(), folder or Path()).starts
            launchers = [start.launch for start in starts if start.launch.launcher != "python"]
            launch = (launchers or [start.launch for start in starts] or [launch])[-1]
    return replace(launch, python=_find_python(launch))


def command_words(argv: Sequence[str]) -> list[Word]:
    """The arguments, placed in one line that can be quoted and corrected."""
    quoted = [shlex.quote(argument) for argument in argv]
    source = Source(COMMAND_LINE, " ".join(quoted).replace("\n", " "), first_line=None)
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
