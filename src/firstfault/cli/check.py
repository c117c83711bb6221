"""`firstfault check`: can these nodes run that launch command?"""

from __future__ import annotations

from collections.abc import Sequence

import click

from firstfault.cli.options import Amount, complete_launch, report_options
from firstfault.cli.output import Destination, emit, warn
from firstfault.model.errors import InputError
from firstfault.model.report import Findings

DEFAULT_TIMEOUT = 60.0


def examine(command: Sequence[str], timeout: float = DEFAULT_TIMEOUT) -> Findings:
    """Lint the command and check the nodes, with each stage shown on standard error."""
    from firstfault import api
    from firstfault.check import check_launch
    from firstfault.privacy.secrets import mask

    known = api.lint(command=command) if command else None
    findings = check_launch(command, timeout=timeout, progress=_show, known=known)
    return mask(findings)


def _rehearse(command: Sequence[str], timeout: float) -> Findings:
    """Lint the command, and run its script's start-up on this machine."""
    from firstfault.check import rehearse_launch
    from firstfault.privacy.secrets import mask

    if not command:
        raise InputError("--rehearse needs a launch command or a job script after --")
    return mask(rehearse_launch(command, timeout=timeout, progress=_show))


def _show(stage: str) -> None:
    warn(f"check: {stage}")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument(
    "launch",
    nargs=-1,
    type=click.UNPROCESSED,
    metavar="[-- COMMAND...]",
    shell_complete=complete_launch,
)
@click.option(
    "--timeout",
    type=Amount("seconds"),
    default=DEFAULT_TIMEOUT,
    metavar="S",
    help="Seconds to wait for the other nodes, and for each stage (default: 60)."
    " Importing torch always gets at least 20. With --rehearse, seconds for the script.",
)
@click.option(
    "--rehearse",
    is_flag=True,
    help="Run the script here as rank 0, with no GPU and no peers, until it joins the group or"
    " asks for a device. No node is tested.",
)
@report_options()
def command(launch: tuple[str, ...], timeout: float, rehearse: bool, to: Destination) -> int:
    """Test whether these nodes can run a launch. Only --rehearse starts its script.

    Put it before your launch command, on each node or under srun. With no command, it checks
    this node, and the peers that Slurm, MPI or torchrun describe.

    \b
    Example: firstfault check -- torchrun --nnodes 2 --node-rank 0 --master-addr node01 train.py
    """
    findings = _rehearse(launch, timeout) if rehearse else examine(launch, timeout)
    emit(findings, to)
    return int(findings.has_error)
