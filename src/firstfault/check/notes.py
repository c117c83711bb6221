"""What the check has seen so far. It becomes findings once every node's notes are together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from firstfault.model.report import QUOTE_LIMIT, Confidence, Evidence, Finding, Severity, Skipped

ENDED_EARLY = "an error ended the check early"


@dataclass(frozen=True)
class Fault:
    """A catalogue entry by its id, with the measurements that show it."""

    cause: str
    severity: Severity
    hosts: tuple[str, ...]
    evidence: tuple[Evidence, ...]
    values: Mapping[str, str] = field(default_factory=dict)
    confidence: Confidence = "confirmed"


class Passed(NamedTuple):
    """Where nodes give different details, the one with the least `amount` is shown."""

    topic: str
    detail: str
    amount: int = 0


@dataclass(frozen=True)
class Notes:
    faults: tuple[Fault, ...] = ()
    passed: tuple[Passed, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    findings: tuple[Finding, ...] = ()  # already worded, by lint or by the reader of logs

    @property
    def has_error(self) -> bool:
        return any(each.severity == "error" for each in self.faults) or any(
            each.severity == "error" for each in self.findings
        )

    def __add__(self, other: Notes) -> Notes:
        return Notes(
            self.faults + other.faults,
            self.passed + other.passed,
            self.skipped + other.skipped,
            self.findings + other.findings,
        )


def seen(host: str, text: str) -> Evidence:
    return Evidence(host, None, " ".join(text.split())[:QUOTE_LIMIT])


def fault(
    cause: str,
    severity: Severity,
    hosts: Iterable[str],
    evidence: Iterable[Evidence],
    *,
    sure: bool = True,
    **values: object,
) -> Notes:
    texts = {name: str(value) for name, value in values.items() if value is not None}
    confidence: Confidence = "confirmed" if sure else "likely"
    named = tuple(dict.fromkeys(hosts))
    return Notes(faults=(Fault(cause, severity, named, tuple(evidence), texts, confidence),))


def passed(topic: str, detail: str, amount: int = 0) -> Notes:
    return Notes(passed=(Passed(topic, detail, max(amount, 0)),))


def skipped(what: str, why: str) -> Notes:
    return Notes(skipped=(Skipped(what, why),))


def together(many: Iterable[Notes]) -> Notes:
    return sum(many, Notes())


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if count >= 10 or count == int(count) else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def speed(bytes_a_second: float) -> str:
    if bytes_a_second >= 1e9:
        return f"{bytes_a_second / 1e9:.1f} GB/s"
    return f"{bytes_a_second / 1e6:.{0 if bytes_a_second >= 1e7 else 2}f} MB/s"
