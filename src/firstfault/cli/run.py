"""`firstfault run`: start a job so that, if it fails or hangs, the evidence exists."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from firstfault.cli.options import (
    ANY_PATH,
    Amount,
    causes_option,
    complete_launch,
    exit_by_action_option,
)
from firstfault.cli.output import look, warn
from firstfault.model.errors import InputError
from firstfault.model.report import Finding

CHECK_FAILED = 125
_LEAST_SECONDS = 1.0
_MOST_WARNINGS = 5


# Whatever follows the command's first word is the command's, with or without `--`.
@click.command(context_settings={"allow_interspersed_args": False})
@click.argument(
    "words",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="-- COMMAND...",
    shell_complete=complete_launch,
)
@click.option(
    "--dir",
    "folder",
    type=ANY_PATH,
    metavar="DIR",
    help="Where the evidence goes, shared by all nodes (default: under firstfault-runs/).",
)
@click.option(
    "--stall",
    type=Amount("seconds"),
    default=60.0,
    metavar="S",
    help="Report when a rank has waited for S seconds (default: 60).",
)
@click.option(
    "--kill-after",
    type=Amount("seconds"),
    metavar="S",
    help="End a stalled job S seconds after progress stopped (default: never).",
)
@click.option(
    "--kill-idle",
    is_flag=True,
    help="Let --kill-after also end a job in which nobody waits and nothing works.",
)
@click.option(
    "--on-stall",
    metavar="CMD",
    help="Run this shell line at a stall, with the diagnosis as JSON on its input.",
)
@click.option(
    "--on-failure",
    metavar="CMD",
    help="Run this shell line once if the job fails for good, with the same input.",
)
@click.option(
    "--on-failure-timeout",
    type=Amount("seconds"),
    default=30.0,
    metavar="S",
    help="End the --on-failure command after S seconds (default: 30).",
)
@click.option(
    "--termination-message",
    type=ANY_PATH,
    metavar="FILE",
    help="Write the verdict here in at most 4,096 bytes, as for /dev/termination-log.",
)
@exit_by_action_option
@click.option("--group", metavar="GROUP", help="Let this Unix group read the run folder.")
@click.option(
    "--restarts",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Start again up to N times, where the cause allows it.",
)
@click.option(
    "--inspect",
    is_flag=True,
    help="Also look at tensors: the first NaN, and DDP replicas that drift apart.",
)
@click.option("--check", is_flag=True, help="Test the nodes first, and start only if they pass.")
@causes_option
def command(
    words: tuple[str, ...],
    folder: Path | None,
    stall: float,
    kill_after: float | None,
    kill_idle: bool,
    on_stall: str | None,
    on_failure: str | None,
    on_failure_timeout: float,
    termination_message: Path | None,
    exit_by_action: bool,
    group: str | None,
    restarts: int,
    inspect: bool,
    check: bool,
    causes: tuple[Path, ...],
) -> int:
    """Run a job and watch it: name the rank and line of a hang, and diagnose a failure.

    \b
    Example: firstfault run -- torchrun --nproc-per-node 8 train.py
    """
    if not words:
        raise InputError("give the command to run, as in `firstfault run -- torchrun train.py`")
    if os.name != "posix":
        raise InputError("`run` needs Linux; `explain` reads its folder on any system")
    times = {"stall": stall, "kill-after": kill_after, "on-failure-timeout": on_failure_timeout}
    for flag, seconds in times.items():
        if seconds is not None and not (math.isfinite(seconds) and seconds >= _LEAST_SECONDS):
            raise InputError(f"--{flag} must be a number of seconds, at least {_LEAST_SECONDS:g}")
    if kill_idle and kill_after is None:
        raise InputError("--kill-idle needs --kill-after, which says how long the job may be idle")
    if causes:
        from firstfault.catalogue.loader import load

        load(causes)  # a mistake in them is to show now, and not when the job has failed
    warnings: list[str] = []
    if not check:
        with contextlib.suppress(Exception):  # whatever goes wrong with advice, the job starts
            warnings += _mistakes(words, causes)

    from firstfault.run.options import RunOptions
    from firstfault.run.wrapper import refuse, run

    options = RunOptions(
        stall=min(stall, kill_after or stall),
        kill_after=kill_after,
        kill_idle=kill_idle,
        on_stall=on_stall,
        on_failure=on_failure,
        on_failure_timeout=on_failure_timeout,
        termination_message=str(termination_message) if termination_message else None,
        exit_by_action=exit_by_action,
        group=_group_id(group) if group else None,
        restarts=restarts,
        inspect=inspect,
        causes=tuple(map(str, causes)),
        **look(None, sys.stderr or sys.stdout),
    )
    if check and (error := _error_of_check(words)):
        return refuse(words, options, error, CHECK_FAILED)
    return run(words, folder, options, warnings)


def _group_id(name: str) -> int | None:
    """The group's id, or None with a warning: a node's view of groups must not cost the job."""
    from firstfault.run.sharing import group_id

    try:
        return group_id(name)
    except ValueError as error:
        warn(f"--group: {error}; the run folder stays private")
        return None


def _mistakes(words: tuple[str, ...], causes: tuple[Path, ...]) -> Iterator[str]:
    """Lint's warnings on the command. Of the tasks of srun or mpirun, only the first gives them."""
    if any(os.environ.get(name, "0") != "0" for name in ("SLURM_PROCID", "OMPI_COMM_WORLD_RANK")):
        return
    from firstfault import api

    # People do try two nodes on one machine.
    found = api.lint(command=words, causes=causes, ignore=("master-address-wrong",)).findings
    mistakes = [each for each in found if each.severity != "note"]
    for finding in mistakes[:_MOST_WARNINGS]:
        fix = f" {finding.fixes[0]}" if finding.fixes else ""
        where = f"{at.file}:{at.line}: " if (at := finding.location) else ""
        yield f"warning: {where}{finding.title} [{finding.id}]. {finding.why}{fix}"
    if len(mistakes) > _MOST_WARNINGS:
        yield f"{len(mistakes) - _MOST_WARNINGS} more: `firstfault lint -- COMMAND` lists them"


def _error_of_check(words: tuple[str, ...]) -> Finding | None:
    """Check the nodes, print the report, and return its first error."""
    from firstfault.cli.check import examine
    from firstfault.render.text import render_findings

    findings = examine(words)
    print(render_findings(findings, **look(None, sys.stderr)), end="", file=sys.stderr, flush=True)
    if findings.has_error:
        warn("the check failed, so the job was not started")
    return next((each for each in findings.findings if each.severity == "error"), None)
