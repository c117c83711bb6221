"""What is known of a fault and its job, for choosing the advice that suits them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from firstfault.model.cause import Cause, Match
from firstfault.model.logs import Log
from firstfault.model.report import Finding, Frame, Job


class NativeFrame(NamedTuple):
    """A place in compiled code. Either part is empty where the backtrace does not give it."""

    library: str  # the file name of the shared object, or else of the source
    function: str


class Situation(NamedTuple):
    """One fault, with the catalogue entry that was chosen for it."""

    entry: Cause
    match: Match | None = None
    variant: str | None = None
    values: Mapping[str, object] = {}  # for the entry's placeholders
    exception: str | None = None  # its type
    message: str = ""  # whole, from the exception's type on
    frames: tuple[Frame, ...] = ()  # outermost first
    source_line: str | None = None  # of the innermost frame
    phrases: Mapping[str, str] = {}  # placeholders that a common text fills, each with its name
    has_progress: bool = False  # the job had printed training steps
    # The pipeline adds the rest, after the reasoning.
    job: Job = Job()
    is_watched: bool = False  # the input is a folder of `firstfault run`
    native: tuple[NativeFrame, ...] = ()  # innermost first
    log: str = ""  # the start of the launch's output, and the text around the fault
    before: str = ""  # the lines that lead up to the fault
    after: str = ""  # those from an exception's own line on


class LogSpan(NamedTuple):
    """The part of a log that belongs to one launch, in bytes."""

    log: Log
    start: int
    end: int


@dataclass(frozen=True, kw_only=True)
class SituatedFinding(Finding):
    """A finding in its entry's general words, on its way from the reasoning to the advice."""

    situation: Situation
    spans: Sequence[LogSpan]  # the fault's own log first
    offset: int | None  # of the fault in that log
    pid: int | None  # of the failing process
