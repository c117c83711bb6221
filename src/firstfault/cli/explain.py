"""`firstfault explain`: why a job failed."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import suppress
from pathlib import Path

import click

from firstfault.cli.options import (
    ANY_PATH,
    causes_option,
    exit_by_action_option,
    protect_inputs,
    refuse_job_id,
    report_options,
)
from firstfault.cli.output import Destination, emit, progress_bar, warn
from firstfault.model.errors import InputError
from firstfault.model.observations import Observations
from firstfault.model.statuses import ACTION_STATUSES, action_of
from firstfault.read.cores import usable_cores

_MOST_WARNINGS = 5
_USUAL_JOBS = 4  # login nodes are shared


class _Explain(click.Command):
    """A command whose `--against` takes all the paths up to the next option, as a glob gives."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spelled: list[str] = []
        for word in args:
            is_more = spelled[-2:-1] == ["--against"] and not word.startswith("-")
            spelled += ["--against", word] if is_more and "--" not in spelled else [word]
        return super().parse_args(ctx, spelled)


@click.command(cls=_Explain)
@click.argument("paths", nargs=-1, type=ANY_PATH, metavar="PATH...")
@report_options("html")
@click.option(
    "--attempt",
    type=click.IntRange(1),
    metavar="N",
    help="Which of several launches; default: the last.",
)
@click.option(
    "--against",
    type=ANY_PATH,
    multiple=True,
    metavar="GOOD...",
    help="Say what differs from these runs, which went well.",
)
@click.option("--job", metavar="ID", help="Find this Slurm job's logs and state.")
@click.option("--live", is_flag=True, help="Look at a running job; PATH is then an optional PID.")
@click.option("--exit-code", is_flag=True, help="Exit with 1 when the job failed or is stalled.")
@exit_by_action_option
@click.option(
    "--jobs",
    type=click.IntRange(1),
    metavar="N",
    help="Cores to use on a large input; default: half of them, up to 4.",
)
@causes_option
def command(
    paths: tuple[Path, ...],
    to: Destination,
    attempt: int | None,
    against: tuple[Path, ...],
    job: str | None,
    live: bool,
    exit_code: bool,
    exit_by_action: bool,
    jobs: int | None,
    causes: tuple[Path, ...],
) -> int:
    """Say why a job failed: what broke first, where, and what to do.

    A PATH is a log, a dump, a folder or an archive of one job; - is standard input.

    \b
    Example: firstfault explain slurm-4821.out slurm-4821.err
    """
    from firstfault import api

    gc.disable()  # a large job makes many objects and no cycles; looking took a fifth of the time
    if against[1:] and not (paths or job or live) and not _has_standard_input():
        raise InputError("name the failed job first: firstfault explain BAD --against GOOD")
    names, observations = _inputs([str(path) for path in paths], job, live)
    files, done = [*map(Path, names), *against], 0
    if job is not None:
        protect_inputs(to, files)
    # Only plain files have a total: a second walk over a large folder would cost too much.
    total = sum(map(os.path.getsize, files)) if all(map(os.path.isfile, files)) else None

    def progress(count: int) -> None:
        nonlocal done
        done += count
        show("reading", done, total)

    with progress_bar(in_bytes=True) as show:
        diagnosis = api.explain(
            names,
            attempt=attempt,
            causes=causes,
            observations=observations,
            jobs=jobs or max(1, min(_USUAL_JOBS, usable_cores() // 2)),
            progress=progress,
            against=against,
            with_plots=to.form == "html",
        )
    # The text report lists them too, and a terminal would show both.
    is_shown = to.form == "text" and to.path is None and sys.stdout.isatty()
    skipped = () if is_shown else diagnosis.skipped
    for what, why in skipped[:_MOST_WARNINGS]:
        warn(f"skipped {what}: {why}")
    if len(skipped) > _MOST_WARNINGS:
        warn(f"skipped {len(skipped) - _MOST_WARNINGS} more; --verbose lists them")
    emit(diagnosis, to, diagnosis.plots)
    if diagnosis.outcome == "no-failure":
        return 0
    return ACTION_STATUSES[action_of(diagnosis)] if exit_by_action else int(exit_code)


def _inputs(paths: list[str], job: str | None, live: bool) -> tuple[list[str], Observations | None]:
    """The files to read, and what a running job or the scheduler says besides."""
    if live:
        if job or len(paths) > 1 or not all(map(str.isdecimal, paths)):
            raise InputError("--live takes at most one process id, and no files or --job")
        from firstfault.run.live import observe

        return [], observe(int(paths[0]) if paths else None)
    if job is not None:
        from firstfault.read.slurm_job import locate

        files, observations = locate(job)
        return [*files, *paths], observations
    if not paths and not _has_standard_input():
        raise InputError("give a log file, a folder, or - for standard input (see --help)")
    if len(paths) == 1:
        refuse_job_id(Path(paths[0]))
    return paths or ["-"], None


def _has_standard_input() -> bool:
    """Whether it may hold a log. A terminal does not, nor the /dev/null of a batch job."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    with suppress(OSError):
        return not os.path.samestat(os.fstat(sys.stdin.fileno()), Path(os.devnull).stat())
    return True
