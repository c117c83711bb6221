"""Order the problems, drop those that are found twice, and say which files passed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from firstfault.launch.findings.problem import SEVERITIES, Problem
from firstfault.launch.script.values import Script
from firstfault.launch.text import Source
from firstfault.model.cause import Cause
from firstfault.model.report import Findings, Skipped


def report(
    problems: Iterable[Problem],
    skipped: Sequence[Skipped],
    examined: Iterable[Source],
    scripts: Mapping[Source, Script],
    causes: Mapping[str, Cause],
) -> Findings:
    distinct: dict[object, Problem] = {}
    for problem in sorted(problems, key=_order):
        distinct.setdefault(_identity(problem), problem)
    findings = []
    for problem in distinct.values():
        script = scripts.get(problem.spans[0].source) if problem.spans else None
        function = script.function_at(problem.spans[0]) if script else ""
        findings.append(problem.finding(causes, function))
    troubled = {span.source.name for each in distinct.values() for span in each.spans}
    troubled |= {each.what for each in skipped}
    passed = sorted({source.name for source in examined} - troubled)
    return Findings(tuple(findings), tuple(dict.fromkeys(skipped)), tuple(passed))


def _identity(problem: Problem) -> object:
    """Several launches can lead to one line, or to one variable of our own environment."""
    places = [(s.source.name, s.line, s.start, s.whole_line.text) for s in problem.spans[:1]]
    return problem.id, *places


def _order(problem: Problem) -> tuple[int, str, int]:
    first = problem.spans[0] if problem.spans else None
    place = (first.source.name, first.line or 0) if first else ("", 0)
    return SEVERITIES.index(problem.severity), *place
