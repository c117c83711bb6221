"""`firstfault status`: how a job under `run` is doing now."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from firstfault.cli.options import ANY_PATH, protect_inputs, refuse_job_id, report_options
from firstfault.cli.output import Destination, for_sharing, look, write
from firstfault.model.status import Status

if TYPE_CHECKING:
    from firstfault.run.status import StatusReader

_PERIOD = 2.0
_READING_SHARE = 0.2  # of a core, at most: a login node and the job's file system are shared


@click.command()
@click.argument("folder", required=False, type=ANY_PATH, metavar="[DIR]")
@click.option("--job", metavar="ID", help="The run of this scheduler's job.")
@click.option("--watch", is_flag=True, help="Keep it current until the job ends.")
@report_options()
def command(folder: Path | None, job: str | None, watch: bool, to: Destination) -> None:
    """Show how a job under `run` is doing now.

    DIR is its run folder, or a folder of runs, of which the newest is taken. The default is
    firstfault-runs.

    \b
    Example: firstfault status --job 4821 --watch
    """
    from firstfault.run.status import StatusReader

    gc.disable()  # a large job's state is a million objects, with no cycles
    refuse_job_id(folder)
    reader = StatusReader(folder, job)
    protect_inputs(to, [reader.root])
    if not watch:
        write(_rendered(reader.read(), to), to.path)
    elif to.form == "text" and to.path is None and sys.stdout.isatty():
        _redraw(_changes(reader, to))
    else:
        for report in _changes(reader, to):
            write(report if to.path else f"{report}\n", to.path)


def _rendered(status: Status, to: Destination) -> str:
    from firstfault.render.json import render_json
    from firstfault.render.status import as_markdown, as_text

    status = for_sharing(status) if to.redact else status
    if to.form == "json":
        return render_json(status.to_dict())
    if to.form == "markdown":
        return as_markdown(status, verbose=to.verbose, redacted=to.redact)
    return as_text(status, verbose=to.verbose, **look(to.path))


def _changes(reader: StatusReader, to: Destination) -> Iterator[str]:
    """The report each time that it differs, until the job is over."""
    last = None
    while True:
        started = time.process_time()
        if (report := _rendered(reader.read(), to)) != last:
            yield (last := report)
        if reader.is_over:
            return
        gc.collect()
        time.sleep(max(_PERIOD, (time.process_time() - started) / _READING_SHARE))


def _redraw(reports: Iterator[str]) -> None:
    """Draw each report over the one before, and leave the last on the screen."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    with Live(console=Console(), auto_refresh=False) as screen:
        for report in reports:
            screen.update(Text.from_ansi(report.rstrip("\n")), refresh=True)
