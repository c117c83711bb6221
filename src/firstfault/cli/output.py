"""What the commands print: reports, warnings and progress bars."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO, TypedDict

from firstfault.model.errors import InputError
from firstfault.model.plots import Plot
from firstfault.model.report import Diagnosis, Findings
from firstfault.privacy import AnyReport
from firstfault.render.printable import printable

if TYPE_CHECKING:
    from rich.progress import Progress

WIDEST = 100  # longer lines of prose are hard to follow
_QUIET_SECONDS = 1.0  # most logs are read before rich would have loaded
_REDRAW_SECONDS = 0.1


class Destination(NamedTuple):
    """Where a command's report goes and in which form, as its options say."""

    form: str = "text"
    path: Path | None = None  # None is standard output
    verbose: bool = False
    redact: bool = False  # it is to be shared, so names and addresses are replaced


class Look(TypedDict):
    """The width and colour of text, as the text renderers take them."""

    width: int
    colour: bool


def warn(message: str) -> None:
    """Print one line on standard error."""
    if sys.stderr:  # where it is closed, print would write into the report
        print(f"firstfault: {printable(message)}", file=sys.stderr)


def emit(report: Diagnosis | Findings, to: Destination, plots: Sequence[Plot] = ()) -> None:
    """Write a report, whose secrets are masked already. Only its own renderer is imported."""
    report = for_sharing(report) if to.redact else report
    if to.form == "json":
        from firstfault.render.json import render_json

        written = render_json(report.to_dict())
    elif to.form == "html" and isinstance(report, Diagnosis):
        from firstfault.render.html import render_page

        written = render_page(report, plots, redacted=to.redact)
    elif to.form == "markdown":
        from firstfault.render import markdown

        if isinstance(report, Diagnosis):
            written = markdown.render_diagnosis(report, verbose=to.verbose, redacted=to.redact)
        else:
            written = markdown.render_findings(report, verbose=to.verbose, redacted=to.redact)
    else:
        from firstfault.render import text

        if isinstance(report, Diagnosis):
            written = text.render_diagnosis(report, verbose=to.verbose, **look(to.path))
        else:
            written = text.render_findings(report, verbose=to.verbose, **look(to.path))
    write(written, to.path)


def for_sharing(report: AnyReport) -> AnyReport:
    """The report redacted, also of the user names that this machine knows."""
    from firstfault.privacy.redact import redact

    return redact(report, _own_names(), _neighbours())


def _own_names() -> list[str]:
    """The names of this user. Containers and cron jobs often set none of the variables."""
    names = [os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME")]
    with suppress(ImportError, KeyError):  # Windows, or a user id with no entry
        import pwd

        names.append(pwd.getpwuid(os.getuid()).pw_name)
    return names


def _neighbours() -> list[str]:
    """The other users of this machine, by the home folders beside ours."""
    with suppress(OSError, RuntimeError):
        homes = Path.home().parent
        if homes != homes.parent:  # as it is for /root
            return [entry.name for entry in homes.iterdir()]
    return []


def look(output: Path | None, stream: TextIO | None = None) -> Look:
    """How text should look in the file `output`, or else on `stream` (default: stdout)."""
    if output is not None:
        return Look(width=WIDEST, colour=False)
    stream = stream or sys.stdout
    terminal = stream.isatty()
    columns = os.environ.get("COLUMNS", "")
    width = int(columns) if columns.isdecimal() else 0
    if not width and terminal:
        width = os.get_terminal_size(stream.fileno()).columns
    colour = terminal and os.environ.get("TERM") != "dumb"
    forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    return Look(
        width=min(width or WIDEST, WIDEST),
        colour=(colour or forced) and not os.environ.get("NO_COLOR"),
    )


def check_writable(output: Path | None) -> None:
    """Raise `InputError` now if `output` cannot be written, and not after long work."""
    if output is None:
        if sys.stdout is None:
            raise InputError("cannot write standard output: it is closed")
        return
    if output.is_dir():
        raise InputError(f"cannot write {output}: Is a directory")
    if not output.parent.is_dir():
        raise InputError(f"cannot write {output}: there is no folder {output.parent}")
    if not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: Permission denied")


def write(text: str, output: Path | None) -> None:
    """Write to a file as UTF-8, or to standard output with what the locale lacks escaped."""
    try:
        if output is not None:
            output.write_text(text, encoding="utf-8", errors="backslashreplace")
        else:
            encoding = sys.stdout.encoding or "utf-8"
            sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"cannot write {output or 'standard output'}: {error.strerror}") from None


@contextmanager
def progress_bar(*, in_bytes: bool = False) -> Iterator[Callable[[str, int, int | None], None]]:
    """Give a function that shows what is being done, how much is done, and of how much.

    The bar is drawn only on a terminal, and leaves nothing there. One that counts bytes waits a
    moment before it appears.
    """
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    due, shown = time.monotonic() + (_QUIET_SECONDS if in_bytes else 0), ""
    bar: Progress | None = None

    def show(what: str, done: int, total: int | None) -> None:
        nonlocal bar, due, shown
        is_due = time.monotonic() >= due
        if bar is None and is_watched and is_due:
            bar = stack.enter_context(_new_bar(in_bytes))
        if bar is not None:
            redraw, shown = is_due or what != shown, what
            bar.update(
                bar.task_ids[0], description=what, completed=done, total=total, refresh=redraw
            )
            due = time.monotonic() + _REDRAW_SECONDS if redraw else due

    with ExitStack() as stack:
        yield show


def _new_bar(in_bytes: bool) -> Progress:
    from rich import console, progress

    counts = progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn()
    pace = progress.TransferSpeedColumn() if in_bytes else progress.TimeRemainingColumn()
    # With no thread to refresh it and no stream redirected, workers can be forked under it.
    bar = progress.Progress(
        *("{task.description}", progress.BarColumn(), counts, pace),
        console=console.Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    )
    bar.add_task("", total=None)
    return bar
