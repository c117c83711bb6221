"""A diagnosis as a Kubernetes termination message, of which the kubelet keeps 4,096 bytes."""

from __future__ import annotations

from dataclasses import replace

from firstfault.model.report import Diagnosis
from firstfault.model.statuses import action_of
from firstfault.render.printable import printable
from firstfault.render.text import render_diagnosis

MOST_BYTES = 4096


def render_termination_message(diagnosis: Diagnosis, folder: str | None) -> str:
    """The text report, and a last line with the action and the run folder."""
    where = f"; the evidence is in {printable(folder)}" if folder else ""
    ending = _cut(f"action: {action_of(diagnosis)}{where}\n", MOST_BYTES // 4)
    room = MOST_BYTES - len(ending.encode())
    report = render_diagnosis(diagnosis)
    if len(report.encode()) > room:  # the fix comes late in a report, and must not be what is cut
        essentials = replace(diagnosis, rank_groups=(), inferences=(), notes=(), alternatives=())
        report = render_diagnosis(essentials)
    return _cut(report, room) + ending


def _cut(text: str, most: int) -> str:
    """The text in at most `most` bytes of UTF-8, cut between two characters."""
    data, mark = text.encode(), "...\n"
    return text if len(data) <= most else data[: most - len(mark)].decode(errors="ignore") + mark
