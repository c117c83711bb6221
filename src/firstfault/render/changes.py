"""The phrases for a comparison with good runs, which text, Markdown and HTML share."""

from __future__ import annotations

from firstfault.model.report import Change, Comparison
from firstfault.model.words import counted, name_hosts

_KINDS = {
    "package": "packages",
    "system": "system software",
    "code": "code",
    "launch": "the launch",
    "setting": "settings",
    "variable": "variables",
    "limit": "limits",
    "transport": "the transport",
    "step-time": "step time",
    "warning": "warnings",
}


def heading(comparison: Comparison) -> str:
    return f"what changed since {_names(comparison)}" if comparison.against else "what changed"


def sentence(change: Change) -> str:
    return f"{change.statement}; {change.bearing}" if change.bearing else change.statement


def remarks(comparison: Comparison, shown: int) -> list[str]:
    """The lines that follow the first `shown` changes."""
    lines = []
    if more := len(comparison.changes) - shown:
        lines.append(f"and {counted(more, 'more change')}")
    if comparison.against and not comparison.changes:
        kinds = ", ".join(text for kind, text in _KINDS.items() if kind in comparison.compared)
        lines.append(
            f"No change since {_names(comparison)} in what both runs show: {kinds}."
            if kinds
            else f"This run and {_names(comparison)} show nothing that can be compared."
        )
    if count := len(comparison.set_aside):
        lines.append(f"Set aside: {counted(count, 'warning')} that a good run printed too.")
    return [*lines, *comparison.notes]


def _names(comparison: Comparison) -> str:
    return name_hosts(comparison.against, most=2)
