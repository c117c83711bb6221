"""What a rehearsal had to assume, and when it cannot take place at all."""

from __future__ import annotations

from typing import Literal, NamedTuple

# What the rehearsal may have got wrong. A `path` or `variable` counts only if a failure names it.
Subject = Literal["python", "files", "arguments", "numbers", "path", "variable"]


class Doubt(NamedTuple):
    """A way in which the rehearsal may differ from the job."""

    subject: Subject
    what: str
    why: str
    name: str = ""  # the made-up value, or the path or variable in doubt


class NoRehearsalError(Exception):
    """The script cannot be run here. The message says why."""
