"""`check`: test whether these nodes can run a launch, or rehearse the start of its script."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from firstfault.model.errors import InputError
from firstfault.model.report import Findings

LONGEST_TIMEOUT = 86_400


def check_launch(
    command: Sequence[str],
    *,
    timeout: float,
    progress: Callable[[str], None],
    known: Findings | None = None,
) -> Findings:
    """The verdict on a launch command, which is the same on every node that calls this.

    When it returns, the rendezvous port is free again. `progress` is told each stage as it begins.
    `known` are lint's findings on this node's command, which become part of the verdict.
    """
    _validate(timeout)
    # Imported late, since they need modules that Windows lacks.
    from firstfault.check import remote
    from firstfault.check.plan import make_plan
    from firstfault.check.results import ENDED_EARLY, Results, combine, conclude, skipped
    from firstfault.check.session import Session
    from firstfault.check.timeouts import Timeouts

    timeouts = Timeouts(timeout)
    known = known or Findings()
    results = Results(findings=known.findings, skipped=known.skipped)
    argv = remote.starter_command(command, os.environ, timeout)
    if argv is None:
        return Session(command, make_plan(command, os.environ), timeouts, progress).run(results)
    if results.has_error:
        outcome: list[Findings] | Results = skipped("the nodes", ENDED_EARLY)
    else:
        progress(f"starting the check on the nodes with {argv[0]}")
        outcome = remote.run_starter(argv, timeouts, progress)
    if isinstance(outcome, Results):
        return conclude(results + outcome, [])
    return combine([*outcome, Findings(known.findings, known.skipped)])


def rehearse_launch(
    command: Sequence[str], *, timeout: float, progress: Callable[[str], None]
) -> Findings:
    """The verdict on the start-up of the command's script, which runs here as rank 0."""
    _validate(timeout)
    from firstfault.check.rehearsal import rehearse

    return rehearse(command, timeout, progress)


def _validate(timeout: float) -> None:
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise InputError(f"--timeout must be above 0 and at most {LONGEST_TIMEOUT} seconds")
    if os.name != "posix":
        raise InputError("check needs Linux; on Windows, run it inside WSL")
