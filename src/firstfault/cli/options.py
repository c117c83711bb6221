"""The options that several commands share, and the guard that keeps `-o` off their inputs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from firstfault.cli.output import Destination, check_writable
from firstfault.model.errors import InputError
from firstfault.model.statuses import ACTION_STATUSES

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Command = Callable[..., Any]
# Whether a path can be read is for its reader to say, in one line.
ANY_PATH = click.Path(readable=False, path_type=Path)
_JOB_ID = re.compile(r"\d+(?:_\d+)?")
_FORMAT_OF_SUFFIX = {
    ".json": "json",
    ".md": "markdown",
    ".markdown": "markdown",
    ".html": "html",
    ".htm": "html",
}


class Amount(click.types.FloatParamType):
    """A number whose unit is named when a value such as `10m` is refused."""

    def __init__(self, unit: str) -> None:
        self.name = f"number of {unit}"


def refuse_job_id(path: Path | None) -> None:
    """Raise `InputError` if a scheduler's job id stands where a path belongs."""
    if path and _JOB_ID.fullmatch(str(path)) and not os.path.lexists(path):
        raise InputError(f"{path}: no such file or folder; for a job's id, use --job {path}")


def report_options(*more_formats: str, redacts: bool = True) -> Callable[[Command], Command]:
    """Add `--format`, `-o`, `-v` and `--no-redact`, which the command gets as `to`."""
    formats = ["text", "json", "markdown", *more_formats]

    def decorate(command: Command) -> Command:
        @click.option(
            "--format",
            "form",
            type=click.Choice(formats),
            metavar="FORM",
            help=f"One of {', '.join(formats)} (default: by FILE's suffix, or else text).",
        )
        @click.option(
            "-o", "--output", type=ANY_PATH, metavar="FILE", help="Write the report to FILE."
        )
        @click.option("-v", "--verbose", is_flag=True, help="Show everything.")
        @wraps(command)
        def with_destination(
            form: str | None, output: Path | None, verbose: bool, **rest: Any
        ) -> Any:
            path = None if str(output) == "-" else output
            check_writable(path)
            form = form or (_format_of(path, formats) if path else "text")
            redact = not rest.pop("no_redact", True) and form in ("markdown", "html")
            to = Destination(form, path, verbose, redact)
            protect_inputs(to, _inputs(rest))
            return command(to=to, **rest)

        return _no_redact_option(with_destination) if redacts else with_destination

    return decorate


def _format_of(output: Path, formats: Sequence[str]) -> str:
    form = _FORMAT_OF_SUFFIX.get(output.suffix.lower(), "text")
    if form not in formats:
        raise InputError(f"-o {output}: this command writes no {form}, only {', '.join(formats)}")
    return form


def _inputs(arguments: dict[str, Any]) -> list[Path]:
    """The paths that the command may read: any file that its words name, and standard input."""
    words = click.get_current_context().meta.get("command") or arguments.get("launch", ())
    named = (Path(word.rpartition("=")[2]) for word in words)
    paths = (path for name in ("paths", "against", "causes") for path in arguments.get(name, ()))
    return [*paths, Path("-"), *filter(os.path.isfile, named)]


def protect_inputs(to: Destination, inputs: Sequence[Path]) -> None:
    """Raise `InputError` if the report could destroy an input, which may be the only copy.

    An old report may be replaced, unless it is itself named as an input.
    """
    if (output := to.path) is None or not output.is_file():
        return
    from firstfault.launch.recognise import is_launch_file
    from firstfault.read.saved_reports import is_own_report, is_saved_diagnosis
    from firstfault.triage.grouping import head_and_tail, is_like_output

    command, text = click.get_current_context().command.name, head_and_tail(str(output))
    is_report, is_diagnosis = not text or is_own_report(text), is_saved_diagnosis(text)
    is_renewed = is_report or (is_diagnosis and (command, to.form) == ("explain", "json"))
    if _is_among(output, inputs, or_inside=not is_renewed):
        raise InputError(f"cannot write {output}: it is one of the inputs")
    if is_report or is_diagnosis or command == "causes":  # `causes` reads no job's files
        return
    # `-o node*.log` takes the first log for the report, and scripts name files of their own.
    family = re.sub(r"\d+", "0", output.name)
    if (
        output.suffix.lower() not in (".txt", *_FORMAT_OF_SUFFIX)
        or any(re.sub(r"\d+", "0", path.name) == family for path in inputs)
        or text.lstrip().startswith((b"{", b"["))
        or is_like_output(text)
        or is_launch_file(output.name, text)
    ):
        raise InputError(
            f"cannot write {output}: it is no report of firstfault's, and may be a log or a part "
            "of a job; delete it first, or give -o another name"
        )


def _is_among(file: Path, inputs: Sequence[Path], *, or_inside: bool) -> bool:
    """Whether the file is one of the inputs or, with `or_inside`, lies in a folder that is."""
    folders = {*file.resolve().parents, *(each.resolve() for each in file.absolute().parents)}
    for path in inputs:
        with suppress(OSError, ValueError):
            status = os.fstat(0) if str(path) == "-" else path.stat()
            same = (file, *(folders if or_inside else ()))
            if any(os.path.samestat(status, each.stat()) for each in same):
                return True
    return False


def complete_cause(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    """The shell's completions for a cause id."""
    from firstfault.catalogue.loader import load

    return sorted(name for name in load() if name.startswith(start))


def complete_launch(
    context: click.Context, parameter: click.Parameter, start: str
) -> list[CompletionItem]:
    """The shell's completions for a launch command: a program on the PATH, and then files."""
    from click.shell_completion import CompletionItem

    if context.params.get(parameter.name or "") or os.sep in start or start.startswith((".", "~")):
        return [CompletionItem(start, type="file")]
    programs = set()
    for folder in os.get_exec_path():
        with suppress(OSError), os.scandir(folder) as entries:
            programs |= {entry.name for entry in entries if entry.name.startswith(start)}
    return [CompletionItem(name) for name in sorted(programs)]


_no_redact_option = click.option(
    "--no-redact", is_flag=True, help="Keep user names and addresses in Markdown and HTML."
)
exit_by_action_option = click.option(
    "--exit-by-action",
    is_flag=True,
    help="For a failed job, exit with "
    + ", ".join(f"{status} ({action})" for action, status in ACTION_STATUSES.items())
    + ".",
)
causes_option = click.option(
    "--causes",
    type=ANY_PATH,
    multiple=True,
    metavar="DIR",
    help="A folder of your site's own catalogue entries.",
)
