"""Put the notes of all nodes into one report, with one finding for each problem."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from firstfault.check.notes import Fault, Notes, Passed
from firstfault.model.cause import Cause
from firstfault.model.ranks import name_hosts
from firstfault.model.report import Finding, Findings, Skipped

MOST_EVIDENCE = 32
Conclude = Callable[[Notes, Sequence[tuple[str, Notes]]], Findings]
_SEVERITIES = ("error", "warning", "note", None)


def conclude(
    shared: Notes,
    by_host: Sequence[tuple[str, Notes]],
    catalogue: Mapping[str, Cause],
    setting: str | None,
) -> Findings:
    """`shared` are the notes on the nodes together, and `by_host` each node's own."""
    faults = [*shared.faults, *(each for _, notes in by_host for each in notes.faults)]
    findings = [*_worded(faults, catalogue, setting), *shared.findings, *_merged(by_host)]
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    cut = (
        Skipped(f"{more} more lines of evidence for {each.id}", f"{MOST_EVIDENCE} are shown")
        for each in findings
        if (more := len(each.evidence[MOST_EVIDENCE:]))
    )
    return Findings(
        tuple(replace(each, evidence=each.evidence[:MOST_EVIDENCE]) for each in findings),
        (*shared.skipped, *_skipped(by_host), *cut),
        (*(f"{each.topic}: {each.detail}" for each in shared.passed), *_passed(by_host)),
    )


def _worded(
    faults: Iterable[Fault], catalogue: Mapping[str, Cause], setting: str | None
) -> Iterable[Finding]:
    alike: dict[object, list[Fault]] = defaultdict(list)
    for each in faults:
        key = (each.cause, each.severity, each.confidence, *each.values.items())
        alike[key].append(each)
    for group in alike.values():
        first = group[0]
        hosts = sorted({host for each in group for host in each.hosts})
        evidence = list(dict.fromkeys(quote for each in group for quote in each.evidence))
        # A node with another release, or its own catalogue, may name a cause that we lack.
        cause = catalogue.get(first.cause) or catalogue["check-incomplete"]
        yield cause.finding(
            {"exclude": ",".join(hosts), **first.values},
            evidence=evidence,
            hosts=hosts,
            setting=setting,
            confidence=first.confidence,
            severity=first.severity,
        )


def _merged(by_host: Sequence[tuple[str, Notes]]) -> Iterable[Finding]:
    """A finding that only some nodes have is given their names."""
    everyone = {host for host, _ in by_host}
    alike: dict[object, list[tuple[str, Finding]]] = defaultdict(list)
    for host, notes in by_host:
        for each in notes.findings:
            alike[each.id, each.severity, each.title, each.why] += [(host, each)]
    for group in alike.values():
        hosts, first = {host for host, _ in group}, group[0][1]
        evidence = list(dict.fromkeys(quote for _, each in group for quote in each.evidence))
        named = first.hosts if hosts == everyone else tuple(sorted(hosts))
        yield replace(first, hosts=named, evidence=tuple(evidence))


def _skipped(by_host: Sequence[tuple[str, Notes]]) -> Iterable[Skipped]:
    everyone = {host for host, _ in by_host}
    hosts_of: dict[Skipped, set[str]] = defaultdict(set)
    for host, notes in by_host:
        for each in notes.skipped:
            hosts_of[each].add(host)
    for each, hosts in hosts_of.items():
        where = "" if hosts == everyone else f" on {name_hosts(sorted(hosts))}"
        yield each._replace(what=each.what + where)


def _passed(by_host: Sequence[tuple[str, Notes]]) -> Iterable[str]:
    """Only what passed on every node."""
    topics: dict[str, list[tuple[str, Passed]]] = defaultdict(list)
    for host, notes in by_host:
        for each in notes.passed:
            topics[each.topic].append((host, each))
    for topic, results in topics.items():
        if len(results) < len(by_host):
            continue
        host, least = min(results, key=lambda result: result[1].amount)
        if len({each.detail for _, each in results}) == 1:
            yield f"{topic}: {least.detail}"
        elif any(each.amount for _, each in results):
            yield f"{topic}: {least.detail} (on {host}, which has the least)"
        else:
            details = list(dict.fromkeys(f"{each.detail} on {host}" for host, each in results))
            rest = f"; and {len(details) - 3} more" if len(details) > 3 else ""
            yield f"{topic}: {'; '.join(details[:3])}{rest}"


def combine(verdicts: Sequence[Findings]) -> Findings:
    """Verdicts of nodes that never met, or that hold different parts of the check."""
    findings = list(dict.fromkeys(each for verdict in verdicts for each in verdict.findings))
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    gaps = dict.fromkeys(each for verdict in verdicts for each in verdict.skipped)
    lists = [verdict.passed for verdict in verdicts if verdict.passed] or [()]
    everywhere = [each for each in lists[0] if all(each in other for other in lists)]
    return Findings(tuple(findings), tuple(gaps), tuple(everywhere))
