"""`check --rehearse`: run a script's start-up here, alone, with no GPU and no peers.

lifting     finds the launch in a command or job script, and `shell` and `replay` complete it
rank        works out rank 0, with the variables of `launchers` and `scheduler`
stage       runs it under `guard/`, which ends it in time, and `keeper` cleans up
verdict     has `explain` diagnose a failure, and `failure` says whether it is the job's own
"""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from firstfault.check.rehearsal.doubts import NoRehearsalError
from firstfault.check.rehearsal.lifting import with_shell
from firstfault.check.rehearsal.rank import MissingProgramError, first_rank
from firstfault.check.rehearsal.stage import run_rank
from firstfault.check.results import Results, conclude, observed, problem, skipped
from firstfault.model.report import Finding, Findings

_MOST_WRITTEN = 5


def rehearse(command: Sequence[str], timeout: float, progress: Callable[[str], None]) -> Findings:
    """The verdict on the start-up of the launch in `command`, together with lint's findings."""

    # Lint and the diagnosis are slow to import, so that is done while the script starts.
    @cache
    def lint() -> Findings:
        from firstfault import api

        return api.lint(command=with_shell(command, Path()))

    with tempfile.TemporaryDirectory(prefix="firstfault-") as scratch:
        results = _rehearse(command, timeout, progress, Path(scratch), meanwhile=lint)
    known = lint()
    more = tuple(each for each in known.findings if not _is_repeated(each, results.findings))
    unread = tuple(each._replace(what=f"lint of {each.what}") for each in known.skipped)
    return conclude(results + Results(findings=more, skipped=unread), [])


def _rehearse(
    command: Sequence[str],
    timeout: float,
    progress: Callable[[str], None],
    scratch: Path,
    meanwhile: Callable[[], object],
) -> Results:
    deadline = time.monotonic() + timeout
    try:
        rank = first_rank(command, os.environ, Path(), scratch, deadline)
    except NoRehearsalError as reason:
        return skipped("the rehearsal", str(reason))
    except MissingProgramError as missing:
        program, doubts = missing.args
        text = f"there is no executable {program}{'' if '/' in program else ' on PATH'}"
        if doubt := next((each for each in doubts if each.subject in ("python", "files")), None):
            return skipped(
                "the rehearsal", f"{text}, perhaps for want of {doubt.what}: {doubt.why}"
            )
        return problem(
            "program-not-found", "error", [], [observed("rehearsal", text)], program=program
        )
    progress(f"rehearsing {rank.name} with {rank.python[0]}")
    outcome = run_rank(rank, scratch, deadline, meanwhile)
    written = [path for path in outcome.texts("wrote") if Path(path).exists()]
    if outermost := [path for path in written if str(Path(path).parent) not in written]:
        rest = len(outermost[_MOST_WRITTEN:])
        names = ", ".join(map(os.path.relpath, outermost[:_MOST_WRITTEN]))
        progress(f"{rank.name} wrote {names}" + (f" and {rest} more" if rest else ""))
    from firstfault.check.rehearsal.verdict import judge

    return judge(rank, outcome, timeout)


def _is_repeated(finding: Finding, seen: Sequence[Finding]) -> bool:
    """Whether lint's finding is of a mistake that the rehearsal ran into as well."""
    lines = {(quote.file, quote.line) for quote in finding.evidence}
    return any(
        (each.id, each.severity) == (finding.id, "error")
        and (each.location is None or each.location[:2] in lines)
        for each in seen
    )
