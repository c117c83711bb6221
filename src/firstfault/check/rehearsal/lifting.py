"""Find the launch in a command or a job script, without running the script's other commands."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault.check.rehearsal.doubts import NoRehearsalError
from firstfault.launch.commands.reader import command_words, environment_words, read_launch
from firstfault.launch.commands.wrappers import MULTI_NODE_WRAPPERS, starts_shell
from firstfault.launch.inputs import FileFinder
from firstfault.launch.recognise import kind_of
from firstfault.launch.shell.tracer import ShellTrace, TracedLaunch, trace_command
from firstfault.launch.text import UNKNOWN, Word
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped

# `${NAME:-default}` and `[ -z "$NAME" ]`, with which a script says that NAME may be unset.
_OPTIONAL = re.compile(r"""\$\{([A-Za-z_]\w*):[-=+]|-[nz] +"?\$\{?([A-Za-z_]\w*)""")
_CHANGED_BY_SET_UP = ("PWD", "OLDPWD", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "VIRTUAL_ENV")


class LiftedLaunch(NamedTuple):
    """The launch to rehearse, and what else its shell script holds."""

    traced: TracedLaunch
    words: list[Word]  # the whole command of the launch
    before: Sequence[list[Word]]  # the commands that the script runs first
    trace: ShellTrace
    unset: frozenset[str]  # variables that only look empty, so that the script takes its defaults
    skipped: tuple[Skipped, ...] = ()


def with_shell(command: Sequence[str], folder: Path) -> Sequence[str]:
    """The command, with `bash` before it if it names a job script that has no telling suffix.

    A whole command line in quotes is taken as `bash -c` would take it.
    """
    if len(command) == 1 and " " in command[0] and not os.path.exists(folder / command[0]):  # noqa: PTH110
        return ["bash", "-c", *command]
    source = FileFinder().find(command[0], [folder], quiet=True)
    is_script = source is not None and kind_of(source.name, source.text) == "shell"
    launch = read_launch(command, {}, folder)
    is_known = launch.wrappers or launch.launcher != "other"  # such as pyenv's torchrun
    return ["bash", *command] if is_script and not is_known else command


def lift(command: Sequence[str], environment: Mapping[str, str], folder: Path) -> LiftedLaunch:
    """The launch that `command` would reach. Raises `NoRehearsalError` if none can be found."""
    words, variables = command_words(command), environment_words(environment)
    variables |= {name: Word.of(UNKNOWN) for name in _CHANGED_BY_SET_UP if name in variables}
    trace = trace_command(words, variables, files := FileFinder(), folder)
    if not (trace.launches or trace.scripts) and files.missing:
        raise InputError("{}: {}".format(*files.missing.popitem()))
    # To the tracer, any variable may be inherited. We know the environment, so we can say better.
    found = (each for script in trace.scripts for each in _OPTIONAL.findall(script.text))
    names = {first or second for first, second in found} - environment.keys()
    if unset := frozenset(name for name in names if not name.startswith("SLURM")):
        empty = dict.fromkeys(unset, Word.of(""))
        trace = trace_command(words, variables | empty, FileFinder(), folder)
    if not trace.launches:
        return LiftedLaunch(_python_program(command, environment, folder), words, (), trace, unset)
    chosen = _training_launch(trace.launches)
    others = (
        Skipped(f"the launch at {span.source.name}:{span.line}", "only one launch is rehearsed")
        for each in trace.launches
        if (span := each.launch.span) and span != chosen.launch.span and span.line
    )
    *before, own = chosen.history or [words]
    return LiftedLaunch(chosen, own, before, trace, unset, tuple(dict.fromkeys(others)))


def _training_launch(launches: Sequence[TracedLaunch]) -> TracedLaunch:
    """The first launch of several ranks. Plain Pythons may as well prepare data or plot results."""
    ranked = (
        [each for each in launches if each.launch.has_launcher],
        [each for each in launches if each.launch.wrapper(*MULTI_NODE_WRAPPERS)],
        [each for each in launches if re.search("train|tune", each.launch.script or "")],
        launches[-1:],
    )
    return next(each for each in ranked if each)[0]


def _python_program(
    command: Sequence[str], environment: Mapping[str, str], folder: Path
) -> TracedLaunch:
    """The launch of a program that is written in Python, such as `llamafactory-cli`."""
    launch = read_launch(command, environment, folder)
    if not launch.script_words or starts_shell(launch.script_words[0]):
        raise NoRehearsalError("no launch of a Python script was found in it")
    return TracedLaunch(launch)
