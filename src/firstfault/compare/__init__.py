"""Say what differs between a run that went badly and runs that went well."""

from __future__ import annotations

from collections.abc import Sequence

from firstfault.compare.bearing import FailureClues, new_hosts, ranked
from firstfault.compare.differences import differences
from firstfault.compare.profile import RunProfile
from firstfault.model.report import Comparison

_MOST_CHANGES, _MOST_SET_ASIDE = 200, 20
_ENOUGH_WORDINGS, _MANY_WORDINGS = 5, 10
_LITTLE, _MOST = 0.2, 0.8  # shares of the wordings that two runs have in common


def compare(bad: RunProfile, others: Sequence[RunProfile], failure: FailureClues) -> Comparison:
    """The changes from `others` to `bad`. One that is another job is left out, with a note."""
    goods, notes = [], []
    for run in others:
        if why := _why_unrelated(bad, run):
            notes.append(f"{run.name} seems to be another job, and was not compared: {why}.")
            continue
        goods.append(run)
        if not run.went_well:
            notes.append(f"{run.name} did not go well either, so what both have may be the cause.")
    if not goods:
        return Comparison(notes=tuple(notes))
    changes = [*new_hosts(bad, goods, failure.cause), *differences(bad, goods, failure.packages)]
    harmless = {wording for run in goods if run.went_well for wording in run.warnings}
    old = [quote for wording, quote in bad.warnings.items() if wording in harmless]
    return Comparison(
        against=tuple(run.name for run in goods),
        changes=ranked(changes, failure)[:_MOST_CHANGES],
        compared=_compared(bad, goods),
        set_aside=tuple(old[:_MOST_SET_ASIDE]),
        notes=tuple(notes),
    )


def _why_unrelated(bad: RunProfile, good: RunProfile) -> str | None:
    """What shows that two runs are of different jobs; None if they may be of one."""
    if bad.recorded("code", "script") & good.recorded("code", "script"):
        return None
    shared, fewer = len(bad.wordings & good.wordings), min(len(bad.wordings), len(good.wordings))
    ours, theirs = (run.recorded("launch", "the script") for run in (bad, good))
    if ours and theirs and ours.isdisjoint(theirs):
        is_renamed = shared >= max(_ENOUGH_WORDINGS, _MOST * fewer)
        return None if is_renamed else f"it ran {min(theirs)}, and this one {min(ours)}"
    # A run that failed at its start has printed little, and mostly what no good run prints.
    have_worked = bad.has_worked and good.has_worked
    if fewer >= _MANY_WORDINGS:
        is_other = shared < _LITTLE * fewer and (have_worked or not ours)
    else:
        is_other = have_worked and fewer > 0 and not shared
    if is_other:
        return "the two print next to nothing in common"
    return None


def _compared(bad: RunProfile, goods: Sequence[RunProfile]) -> tuple[str, ...]:
    """The kinds of fact that both sides have, which is all that an empty list vouches for."""

    def kinds(run: RunProfile) -> set[str]:
        found: set[str] = {key.kind for each in run.facts.values() for key in each.values}
        more = {
            "host": run.hosts,
            "step-time": run.step_seconds or run.pace,
            "warning": run.wordings,
        }
        return found | {kind for kind, known in more.items() if known}

    return tuple(sorted(kinds(bad) & {kind for run in goods for kind in kinds(run)}))
