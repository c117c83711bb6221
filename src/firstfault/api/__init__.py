"""The one pipeline behind every command: the only place that wires the stages together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any

from firstfault.anomalies import find_anomalies, with_memory_readings, worded
from firstfault.api.gather import Gathered, read_inputs
from firstfault.catalogue.loader import load
from firstfault.catalogue.matcher import Matcher, vocabulary
from firstfault.diagnose import diagnose
from firstfault.diagnose.losses import non_finite_losses
from firstfault.model import report
from firstfault.model.errors import InputError
from firstfault.model.observations import Observations
from firstfault.model.plots import Plot
from firstfault.model.report import Findings
from firstfault.privacy.secrets import mask
from firstfault.read.dumps import MARKERS
from firstfault.read.log.reader import LogReader

Paths = Iterable[str | os.PathLike[str]]


@dataclass(frozen=True)
class Diagnosis(report.Diagnosis):
    """The verdict on one job. It has the keys of the JSON as fields, and prints as the report."""

    plots: tuple[Plot, ...] = field(default=(), repr=False, compare=False)  # for HTML alone

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "plots"}

    def __str__(self) -> str:
        from firstfault.render.text import render_diagnosis

        return render_diagnosis(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # IPython would otherwise list every rank

    def _repr_html_(self) -> str:
        from firstfault.render.html import render_fragment

        return render_fragment(self, self.plots)


def explain(
    paths: Paths,
    *,
    attempt: int | None = None,
    causes: Paths = (),
    observations: Observations | None = None,
    jobs: int = 1,
    progress: Callable[[int], None] | None = None,
    against: Paths = (),
    finds_good_run: bool = True,
    with_plots: bool = False,
) -> Diagnosis:
    """The diagnosis of the job whose output is at `paths`.

    `observations` are facts from a live job or a scheduler; `progress` is told of bytes read.
    `against` are good runs to compare it with. With none, and `finds_good_run`, a run folder that
    shows trouble is compared with the last good run of its script. `with_plots` also reads a run
    folder's history, which only HTML shows.
    """
    catalogue = load(causes)
    reader = LogReader(vocabulary(catalogue), MARKERS, jobs)
    matcher = Matcher(catalogue, reader.literals_in)
    found = read_inputs([os.fspath(path) for path in paths], reader, matcher, attempt, progress)
    if observations is not None:
        found.observations.add(observations)
    judge = partial(_judge, matcher=matcher, attempt=attempt, has_observer=observations is not None)
    verdict, goods = judge(found), [os.fspath(path) for path in against]
    if goods or (finds_good_run and found.run_state and (verdict.cause or verdict.anomalies)):
        from firstfault.api.against import Comparer, JudgedRun

        def read(names: list[str], number: int | None) -> JudgedRun:
            own = LogReader(reader.vocabulary, MARKERS, jobs)
            other = read_inputs(names, own, matcher, number, progress)
            return JudgedRun(other, _judge(other, matcher, number, has_observer=False), number)

        comparer = Comparer(catalogue.guidance().signs, read, judge)
        verdict = comparer.add_comparison(JudgedRun(found, verdict, attempt), goods)
    verdict = mask(verdict)
    result = Diagnosis(**{part.name: getattr(verdict, part.name) for part in fields(verdict)})
    if with_plots and found.run_state:
        from firstfault.api.plots import plots_of

        return replace(result, plots=plots_of(found.run_state, verdict))
    return result


def _judge(
    found: Gathered, matcher: Matcher, attempt: int | None, has_observer: bool
) -> report.Diagnosis:
    if not (found.files or has_observer):
        if found.saved:
            return found.saved[-1]
        raise InputError(found.why_nothing_was_read())
    beside = found.observed_files(matcher)
    mistakes = found.observations.mistakes = [*_lint_what_came_along(found, matcher)]
    diagnosis = diagnose(
        found.logs,
        beside,
        found.observations,
        matcher.by_kind,
        None if found.run_attempts else attempt,
        found.run_attempts,
    )
    if diagnosis.cause:
        from firstfault.api.advise import with_advice

        diagnosis = with_memory_readings(diagnosis, found.observations.trends, matcher.causes)
        diagnosis = with_advice(diagnosis, matcher.causes, is_watched=bool(found.run_attempts))
    printed = [*non_finite_losses(found.logs, None if found.run_attempts else attempt)]
    anomalies = find_anomalies(found.observations, printed)
    return replace(
        diagnosis,
        anomalies=tuple(worded(each, matcher.causes, diagnosis.job.setting) for each in anomalies),
        findings=tuple(_beside(diagnosis, each) for each in mistakes),
        job=replace(diagnosis.job, files=found.files, bytes=found.bytes),
        skipped=(*found.skipped, *found.observations.skipped),
    )


def _beside(diagnosis: report.Diagnosis, finding: report.Finding) -> report.Finding:
    """A finding of lint, with an error lowered to a warning unless the job failed of it."""
    is_borne_out = diagnosis.cause is not None and diagnosis.cause.id == finding.id
    is_doubted = finding.severity == "error" and not is_borne_out
    return replace(finding, severity="warning") if is_doubted else finding


def _lint_what_came_along(found: Gathered, matcher: Matcher) -> tuple[report.Finding, ...]:
    if not (found.launch_files or found.pastes):
        return ()
    from firstfault.launch.lint import lint_pasted, lint_texts

    results = [lint_texts(found.launch_files, matcher.causes)] if found.launch_files else []
    results += [lint_pasted(name, text, matcher.causes) for name, text in found.pastes.items()]
    return tuple(finding for result in results for finding in result.findings)


def lint(
    paths: Paths = (),
    command: Sequence[str] = (),
    *,
    ignore: Iterable[str] = (),
    causes: Paths = (),
) -> Findings:
    """The mistakes in configs, scripts and a launch command."""
    from firstfault.launch.lint import lint as lint_launch

    names = [os.fspath(path) for path in paths]
    return mask(lint_launch(names, list(command), load(causes), ignore=tuple(ignore)))
