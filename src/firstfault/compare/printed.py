"""Add to a run's profile what its logs print: versions, settings, the transport and warnings."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from firstfault.compare.profile import NETWORK, Facts, Key, RunProfile, wording_of
from firstfault.compare.recorded import package_key
from firstfault.compare.settings import settings_in
from firstfault.compare.step_times import StepTimes
from firstfault.model.events import Event
from firstfault.model.report import QUOTE_LIMIT, ChangeKind, Evidence
from firstfault.read.log.prefixes import Line, messages
from firstfault.read.log.progress import is_progress
from firstfault.reason.attempts import Section
from firstfault.reason.history import STRAY_PROGRESS

NOT_SHOWN = "not shown as set"
_MOST_BYTES, _LONGEST_LINE, _START = 2 << 20, 32 << 10, 128 << 10
_LEAD_IN = 16 << 10  # bytes, with the traceback that stands between
_TRAILING = 20  # lines of progress that may follow a failure
_REPEATED = 3  # lines of one wording, from which on they are a series and no configuration
_WARNING = re.compile(
    r"\b(?:[A-Z]\w*Warning: |NCCL WARN |(?:WARN(?:ING)?|ERROR|[Ww]arning)\b[]:]+ ?)"
)
_NOT_OWN = ("wandb: ", "firstfault: ", "[Gloo] ", "srun: ", "slurmstepd", "Setting OMP_NUM", "****")
_OF_A_RANK = re.compile(r"(?i)(?:rank|gpu|cuda|pid|device)\W{0,3}\d+")
_VARIABLE = re.compile(r"(NCCL_\w+) set (?:by environment )?to (\S+?)\.?$")
_OWN_TO_A_RUN = re.compile(r"_(?:COMM_ID|HOSTID|FILE|ADDR)$|^NCCL_DEBUG")
_NETWORK = re.compile(r"Using network (.*\S)")
_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is (\w+)")
_INTERFACE = re.compile(r"Bootstrap ?: Using (?:\[0\])?([\w.@-]+):")
_NETWORKS = {
    "Socket": "sockets",
    "tcp": "sockets",
    "sockets": "sockets",
    "efa": "RDMA",
    "cxi": "RDMA",
}
# The versions that are not a Python package's, with their names in a comparison.
_SYSTEM = {
    **{each: each for each in ("python", "nccl", "cuda", "cudnn")},
    "rccl": "nccl",
    "cuda-driver": "the driver's CUDA version",
    "nvidia-driver": "the GPU driver",
    "driver": "the GPU driver",
}
_VERSION = re.compile(
    r"(?i)^\W{0,4}(?:using )?([a-z][\w-]{1,40})(?:==|[ _.]+version_*(?: ?[:=])? v?)"
    r"(\d+(?:\.\d+){1,3}(?:[.+-]?[a-z][\w.]{0,30})?)\W{0,2}$"
)
_Quoted = Sequence[Evidence] | None  # the lines of a run's fault; None if it has no fault


class _Message(NamedTuple):
    line: Line
    quote: Evidence
    offset: int
    to_failure: float  # the bytes from its end to where the job begins to fail in its file

    @property
    def is_before_failure(self) -> bool:
        return self.to_failure >= 0


def add_printed(profile: RunProfile, sections: Sequence[Section], quoted: _Quoted) -> str:
    """Add what one launch printed, and return that text."""
    found = list(_without_stacks(_messages(profile, sections, quoted)))
    warnings, own = [], []
    for message in found:
        text = message.line.text.strip()
        if text.startswith("NCCL INFO "):
            _add_nccl(profile.of("printed"), text.removeprefix("NCCL INFO "), message)
        elif (warning := _WARNING.search(text, 0, 400)) or message.line.level in ("W", "E"):
            warnings.append((wording_of(text[warning.end() if warning else 0 :]), message))
        elif text and not text.startswith(_NOT_OWN):
            own.append(message)
    _add_own_lines(profile, own)
    _add_warnings(profile, warnings, own)
    profile.has_worked = any(e.end.progress - e.start.progress > STRAY_PROGRESS for e in sections)
    return "\n".join(each.line.text for each in found)


def message_key(event: Event) -> tuple[str, str]:
    """A value that is equal for the same message in two runs."""
    return event.entry.id, wording_of(event.text, 40)


def _messages(
    profile: RunProfile, sections: Sequence[Section], quoted: _Quoted
) -> Iterator[_Message]:
    """The messages in the parts of the logs that their reader kept: the start and the end."""
    left = _MOST_BYTES
    for section in sorted(sections, key=lambda each: each.log.name):
        start, end, log = section.start.offset, section.end.offset, section.log
        failure, reached, number = _failure_offset(section, quoted), 0, 1
        unread = end - start
        for offset, data in log.excerpts if left > 0 else ():
            is_numbered = offset == reached
            reached += len(data) if is_numbered else 0
            for raw in data.splitlines(keepends=True):
                if start <= offset < end:
                    unread, left = unread - len(raw), left - len(raw)
                    for line in messages(raw[:_LONGEST_LINE].decode(errors="replace").rstrip()):
                        place = number if is_numbered else None
                        quote = Evidence(log.name, place, line.text.strip()[:QUOTE_LIMIT])
                        yield _Message(line, quote, offset - start, failure - offset - len(raw))
                offset += len(raw)
                number += raw.endswith(b"\n")
        profile.is_read_whole &= unread <= 0


def _without_stacks(found: Iterable[_Message]) -> Iterator[_Message]:
    """The messages without the source code that tracebacks and Python's warnings quote."""
    quotes_code = False
    for message in found:
        text = message.line.text
        is_frame = text.lstrip().startswith(('File "', "Traceback ("))
        if not (is_frame or (quotes_code and text.startswith("  "))):
            yield message
        quotes_code = is_frame or "Warning: " in text or (quotes_code and text.startswith("    "))


def _failure_offset(section: Section, quoted: _Quoted) -> float:
    """Where the job begins to fail in this file. What follows are effects, and no changes."""
    if quoted is None:
        return math.inf
    places = {(each.file, each.line) for each in quoted}
    signs = (
        each.at.offset
        for each in section.events
        if section.end.progress - each.at.progress <= _TRAILING and each.entry.role != "benign"
        if each.is_death
        or each.begins_teardown
        or each.entry.role == "symptom"
        or (each.file, each.quoted_line) in places
    )
    return min(signs, default=math.inf)


def _add(facts: Facts, kind: ChangeKind, name: str, value: str, message: _Message) -> None:
    facts.add(kind, name, value, filter(None, [message.line.process.host]))
    facts.quotes.setdefault((Key(kind, name), value), message.quote)


def _add_nccl(facts: Facts, text: str, message: _Message) -> None:
    if (found := _VARIABLE.match(text)) and not _OWN_TO_A_RUN.search(found[1]):
        _add(facts, "variable", found[1], found[2], message)
    elif found := _NETWORK.match(text) or _PROVIDER.match(text):
        network = "RDMA" if found[1].startswith("IB") else _NETWORKS.get(found[1], found[1])
        if "fabric" not in network:  # libfabric's own line tells which
            _add(facts, *NETWORK, network, message)
    elif found := _INTERFACE.match(text):
        _add(facts, "transport", "NCCL's interface", found[1], message)
    elif text.endswith("Init COMPLETE"):  # by then it has named the variables that it read
        facts.otherwise["variable"] = NOT_SHOWN


def _add_own_lines(profile: RunProfile, own: Sequence[_Message]) -> None:
    """Add the versions, settings and step times in the lines that the program itself printed."""
    facts, steps = profile.of("printed"), StepTimes()
    wordings = [wording_of(each.line.text, 4) for each in own]
    # What every rank prints once is no series.
    texts = (_OF_A_RANK.sub("", each.line.text[:1000]) for each in own)
    times = Counter(wording for wording, _ in set(zip(wordings, texts, strict=True)))
    at_work = set()
    for message, wording in zip(own, wordings, strict=True):
        text, file = message.line.text.strip(), message.quote.file
        is_step = times[wording] >= _REPEATED and is_progress(text)
        steps.add(message.line, wording, is_step=is_step)
        if found := _VERSION.match(text):
            add_version(profile, found[1], found[2], message.quote)
            continue
        if wording and message.is_before_failure:
            profile.wordings.add(wording)
        if is_step:
            at_work.add(file)
        else:
            for name, value, written in settings_in(text, is_at_work=file in at_work):
                # Buffered output lands after the error, but so does what the error says.
                if message.is_before_failure or ("setting", name) not in facts.values:
                    quote = message.quote._replace(text=written[:QUOTE_LIMIT])
                    _add(facts, "setting", name, value, message._replace(quote=quote))
    profile.step_seconds.update(steps.series)


def add_version(
    profile: RunProfile, name: str, version: str, quote: Evidence | None = None
) -> None:
    """Add a version that a log gives, unless one of that name is known already."""
    name = package_key(name)
    package = "torch" if name == "pytorch" else name
    key = Key("system", _SYSTEM[name]) if name in _SYSTEM else Key("package", package)
    facts = profile.of("printed")
    if key not in facts.values:
        facts.add(*key, version)
        profile.packages.add(package)
        if quote:
            facts.quotes[key, version] = quote


def _add_warnings(
    profile: RunProfile, warnings: Sequence[tuple[str, _Message]], own: Sequence[_Message]
) -> None:
    """Add the first of each wording, but for those that belong to the failure."""
    last_own = {each.quote.file: each.offset for each in own if each.is_before_failure}
    for wording, message in warnings:
        # What a library logs last before the failure is the failure's own first sign.
        is_last = message.offset > last_own.get(message.quote.file, -1)
        leads_in = (
            is_last and message.to_failure < _LEAD_IN and "Warning: " not in message.line.text
        )
        if wording and message.is_before_failure and not (leads_in or wording in profile.warnings):
            profile.warnings[wording] = message.quote
            if message.offset > _START:
                profile.late_warnings.add(wording)
