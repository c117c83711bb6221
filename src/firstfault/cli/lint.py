"""`firstfault lint`: mistakes in configs, job scripts and training scripts."""

from __future__ import annotations

import os
from pathlib import Path

import click

from firstfault.cli.options import ANY_PATH, causes_option, complete_cause, report_options
from firstfault.cli.output import Destination, emit
from firstfault.model.errors import InputError


class _PathsThenCommand(click.Command):
    """Keeps what follows `--` apart from the paths, which the usual parser runs together."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        at = args.index("--") if "--" in args else len(args)
        ctx.meta["command"] = args[at + 1 :]
        try:
            return super().parse_args(ctx, args[:at])
        except click.NoSuchOption as error:
            if "--" in args or error.possibilities:
                raise
            hint = "a launch command goes after --"
            raise click.UsageError(f"lint has no option {error.option_name}: {hint}") from None


@click.command(cls=_PathsThenCommand)
@click.argument("paths", nargs=-1, type=ANY_PATH, metavar="PATH... [-- COMMAND...]")
@click.option(
    "--ignore",
    multiple=True,
    metavar="ID",
    shell_complete=complete_cause,
    help="Leave out the findings with this id.",
)
@report_options()
@causes_option
@click.pass_context
def command(
    context: click.Context,
    paths: tuple[Path, ...],
    ignore: tuple[str, ...],
    to: Destination,
    causes: tuple[Path, ...],
) -> int:
    """Find mistakes in a launch before it waits in the queue. Nothing is run.

    A PATH is a config, a script or a folder; - is standard input.

    \b
    Example: firstfault lint job.sbatch

    \b
    Example: firstfault lint -- accelerate launch --config_file fsdp.yaml train.py
    """
    from firstfault import api

    if paths[1:] and _is_program(first := paths[0]):
        raise InputError(f"{first}: no such file; a launch command goes after --")
    findings = api.lint(paths, context.meta["command"], ignore=ignore, causes=causes)
    emit(findings, to)
    return int(findings.has_error)


def _is_program(path: Path) -> bool:
    """Whether this is a bare word such as `torchrun`, which names no file here."""
    return str(path).isidentifier() and not os.path.lexists(path)
