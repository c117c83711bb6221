"""What a rehearsal had to assume, and when it cannot take place at all."""

from __future__ import annotations

from typing import Literal, NamedTuple

Subject = Literal["python", "files", "made", "arguments", "numbers"]


class Doubt(NamedTuple):
    """A way in which the rehearsal may differ from the job. It is listed as skipped."""

    subject: Subject  # the failures that it may have caused
    what: str
    why: str
    stand_in: str = ""  # a value that we made up; a failure that quotes it is ours


class NoRehearsalError(Exception):
    """The script cannot be run here. The message says why."""
