"""`check`: prove that these nodes can run a launch, without starting its script."""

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
    """Call this on every node. When it returns, every node has let go of the rendezvous port.

    `progress` is told each stage as it begins. `known` are findings about this node's command
    from elsewhere; they become part of the verdict that all nodes share.
    """
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise InputError(f"--timeout must be above 0 and at most {LONGEST_TIMEOUT} seconds")
    if os.name != "posix":
        raise InputError("check needs Linux; on Windows, run it inside WSL")
    from firstfault.catalogue.loader import load
    from firstfault.check import relay
    from firstfault.check.notes import ENDED_EARLY, Notes, skipped
    from firstfault.check.patience import Patience
    from firstfault.check.plan import make_plan
    from firstfault.check.session import Session
    from firstfault.check.verdict import combine, conclude

    patience = Patience(timeout)
    known = known or Findings()
    notes = Notes(findings=known.findings, skipped=known.skipped)
    argv = relay.relayed(command, os.environ, timeout)
    if argv is None:
        return Session(command, make_plan(command, os.environ), patience, progress).run(notes)
    if notes.has_error:
        outcome: list[Findings] | Notes = skipped("the nodes", ENDED_EARLY)
    else:
        progress(f"starting the check on the nodes with {argv[0]}")
        outcome = relay.gather(argv, patience, progress)
    if isinstance(outcome, Notes):
        return conclude(notes + outcome, [], load(), None)
    return combine([*outcome, Findings(known.findings, known.skipped)])
