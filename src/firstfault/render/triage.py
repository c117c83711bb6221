"""A triage as text and as Markdown, and the phrases that its HTML page shares with them."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from firstfault.model.grouped import grouped
from firstfault.model.triage import BlamedHost, CauseCount, Failure, TimeLost, Triage, TriagedJob
from firstfault.model.words import counted, duration
from firstfault.render import wording
from firstfault.render.markdown import MarkdownBuilder, code, inline
from firstfault.render.printable import (
    on_one_line,
    printable,
    shorten_end,
)
from firstfault.render.text import TextBuilder
from firstfault.render.wording import Tone, frame_text

_MOST_CAUSES = 10
_MOST_HOSTS = 8
_MOST_EARLIER = 3
JobResult = Literal["failed", "stalled", "recovered", "no verdict", "no failure"]


def as_text(
    triage: Triage, *, verbose: bool = False, width: int = 100, colour: bool = False
) -> str:
    report = _TriageText(width, colour, verbose)
    for section in (report.totals, report.causes, report.failures, report.hosts, report.footer):
        report.gap()
        section(triage)
    return str(report)


def as_markdown(triage: Triage, *, verbose: bool = False, redacted: bool = False) -> str:
    report = _TriageMarkdown(verbose)
    jobs, results, _ = headline(triage)
    report.heading(f"{jobs}: {results}", 2)
    report.labelled(total_rows(triage, None if verbose else _MOST_EARLIER))
    report.causes(triage)
    report.hosts(triage)
    report.bullets([inline(text) for _, text in report.skipped(triage.skipped, 3)], "Not read")
    report.paragraph(wording.footer_text(redacted, shortened=report.shortened))
    return str(report)


class _TriageText(TextBuilder):
    """The sections of a triage. Each shows its first few items, unless `verbose`."""

    def totals(self, triage: Triage) -> None:
        jobs, results, tone = headline(triage)
        rows = total_rows(triage, None if self.verbose else _MOST_EARLIER)
        column = max(map(len, [jobs, *(label for label, _ in rows)])) + 2
        self.field(f"{jobs}:", results, column=column, label_style=tone, style="strong")
        for label, text in rows:
            self.field(f"{label}:", text, column=column)

    def causes(self, triage: Triage) -> None:
        """Write the table of causes, with the time lost where the screen is wide enough."""
        shown = self.few(triage.causes, _MOST_CAUSES)
        if not shown:
            return
        times = [time_cell(cause.time_lost, cause.jobs) for cause in shown]
        wide = max(map(len, [*times, "time"])) + 2 if any(times) and self.width >= 60 else 0
        digits = max(len(f"{shown[0].jobs:,}"), len("jobs"))
        column = digits + wide + 2
        self.verbatim(f"{'jobs':>{digits}}{'time' if wide else '':>{wide}}  cause", "label")
        doubts = doubt_by_cause(triage)
        for cause, time in zip(shown, times, strict=True):
            doubt = doubts[cause.id]
            self.field(
                f"{cause.jobs:>{digits},}{time if wide else '':>{wide}}",
                cause.title + (f" ({doubt})" if doubt else ""),
                column=column,
                label_style="strong",
                aside=f"[{cause.id}]",
            )
        if rest := triage.causes[len(shown) :]:
            self.paragraph(other_causes(rest), indent=column)

    def failures(self, triage: Triage) -> None:
        failures = commonest_failures(triage)
        shown = self.few(failures, 5)
        if not shown:
            return
        self.paragraph(
            "the commonest failures" if len(shown) < len(failures) else "the failures", "label"
        )
        column = len(f"{len(shown[0][1].jobs):,}x") + 3
        for cause, failure in shown:
            most = None if self.verbose else max(self.width - column, 60)
            self.field(
                f"{len(failure.jobs):,}x".rjust(column - 1),
                failure_message(failure, most),
                label_style="strong",
                prose=False,
            )
            jobs = _jobs_line(cause, failure, self.verbose)
            self.paragraph(jobs, "faint", indent=column, prose=False)

    def hosts(self, triage: Triage) -> None:
        shown = self.few(triage.hosts, _MOST_HOSTS)
        if not shown and triage.causes and not triage.notes:
            self.field("hosts:", "the logs tie no infrastructure fault to a host")
        if shown:
            self.paragraph("hosts where infrastructure faults began", "label")
        names = max((len(host.name) for host in shown), default=0)
        for host in shown:
            self.field(
                f"{host.name:{names}}  {host.standing:7} ",
                host_record(host),
                indent=2,
                label_style="bad" if host.standing == "exclude" else "strong",
            )
            for fault in host.faults if self.verbose else ():
                quote = fault.evidence
                line = f"{wording.place(quote)}  {quote.text}" if quote else fault.jobs[0]
                self.field("-", line, indent=4, prose=False)
        if rest := len(triage.hosts) - len(shown):
            self.paragraph(f"and {rest:,} more", indent=2)
        self.gap()
        self.fields(host_advice(triage))

    def footer(self, triage: Triage) -> None:
        rows = self.skipped(triage.skipped, 3)
        if names := [job.name for job in triage.jobs if job_result(job) == "no verdict"]:
            listed = name_jobs(names, len(self.few(names, 2)))
            rows.insert(0, ("no end", f"{listed} (finished quietly, running, or cut off)"))
        self.fields(rows)
        if triage.causes or self.shortened:
            more = "`firstfault explain` on a job" + ("" if self.verbose else ", --verbose")
            self.paragraph(f"more: {more}", "faint")


def _jobs_line(cause: CauseCount, failure: Failure, verbose: bool) -> str:
    jobs = name_jobs(failure.jobs, len(failure.jobs) if verbose else 1)
    where = f" at {failure_location(failure)}" if failure.location else ""
    return f"{cause.id}{where}: {jobs}"


class _TriageMarkdown(MarkdownBuilder):
    """The sections of a triage. Unless `verbose`, their caps add up to less than 80 lines."""

    def causes(self, triage: Triage) -> None:
        shown = self.few(triage.causes, _MOST_CAUSES)
        if not shown:
            return
        doubts = doubt_by_cause(triage)
        rows = [
            (
                f"{cause.jobs:,}",
                time_cell(cause.time_lost, cause.jobs),
                inline(cause.title) + (f" ({doubt})" if (doubt := doubts[cause.id]) else ""),
                code(cause.id),
            )
            for cause in shown
        ]
        self.table(("Jobs", "Time lost", "Cause", "Id"), rows)
        if rest := triage.causes[len(shown) :]:
            self.paragraph(f"{other_causes(rest).capitalize()}.")
        self.heading("The commonest failures")
        self.fence(
            line
            for cause, failure in self.few(commonest_failures(triage), 8)
            for line in (
                f"{len(failure.jobs):,}x {_jobs_line(cause, failure, self.verbose)}",
                f"> {failure_message(failure)}",
            )
        )

    def hosts(self, triage: Triage) -> None:
        if not triage.hosts and not triage.notes:
            return
        self.heading("Hosts where infrastructure faults began")
        if shown := self.few(triage.hosts, _MOST_HOSTS):
            rows = ((code(host.name), host.standing, inline(host_record(host))) for host in shown)
            self.table(("Host", "Standing", "Record"), rows)
        self.labelled(self.few(host_advice(triage), 6))


def job_result(job: TriagedJob) -> JobResult:
    """What became of a job. A log that just stops has no verdict, and is not a success."""
    if job.outcome != "no-failure":
        return job.outcome
    if job.recovered:
        return "recovered"
    return "no failure" if job.ended else "no verdict"


def headline(triage: Triage) -> tuple[str, str, Tone]:
    """The number of jobs, what became of them, and the tone in which to show that."""
    results = Counter(map(job_result, triage.jobs))
    words = {"no verdict": "with no failure or end seen", "no failure": "ended with no failure"}
    parts = [
        f"{results[name]:,} {words.get(name, name)}"
        for name in get_args(JobResult)
        if results[name]
    ]
    has_doubt = results["no verdict"] or any(job.anomalies for job in triage.jobs)
    tone: Tone = "unsure" if has_doubt else "good"
    if results["failed"] or results["stalled"]:
        tone = "bad"
    return counted(len(triage.jobs), "job"), ", ".join(parts), tone


def total_rows(triage: Triage, most: int | None) -> list[tuple[str, str]]:
    """The time lost, restarts and anomalies, as (label, text). Each list names `most` items."""
    rows = [("time lost", _time_lost(triage)), ("restarts", _earlier(triage, most))]
    found = ((name, job.name) for job in triage.jobs for name in job.anomalies)
    for name, same in sorted(grouped(found, lambda pair: pair[0]).items()):
        jobs = name_jobs([job for _, job in same], most or len(same))
        rows.append(("anomaly", f"{name} in {counted(len(same), 'job')}: {jobs}"))
    return [row for row in rows if row[1]]


def _time_lost(triage: Triage) -> str:
    lost = triage.time_lost
    if not lost.seconds:
        return ""
    failed = [job for job in triage.jobs if job.outcome != "no-failure"]
    hours = lost.rank_seconds / 3600
    at_least = "at least " * any(job.seconds and not job.world_size for job in failed)
    by_ranks = f", or {at_least}{hours:,.0f} rank-hours," if hours >= 2 else ""
    known = f" ({lost.jobs:,} of {len(failed):,} have time stamps)" * (lost.jobs < len(failed))
    return f"{duration(lost.seconds)}{by_ranks} in jobs that then failed{known}"


def time_cell(lost: TimeLost, jobs: int) -> str:
    """The time lost to a cause, with a plus if some of the jobs' logs have no time stamps."""
    hours = lost.seconds / 3600
    text = duration(lost.seconds) if hours < 0.99 else f"{hours:,.{int(hours < 10)}f} h"
    return text + "+" * (lost.jobs < jobs) if lost.seconds else ""


def doubt_by_cause(triage: Triage) -> dict[str, str]:
    """For each cause's id, words on how many of its jobs are not confirmed."""
    unknown = Counter(job.cause_id for job in triage.jobs if job.confidence == "unknown")
    return {
        cause.id: ", ".join(
            word if jobs == cause.jobs else f"{word} in {jobs:,}"
            for word, jobs in (("likely", cause.inferred), ("cause unknown", unknown[cause.id]))
            if jobs
        )
        for cause in triage.causes
    }


def failure_message(failure: Failure, most: int | None = None) -> str:
    """The failure's quote in at most `most` characters or, without one, its whole title."""
    if failure.evidence is None:
        return failure.title
    quote = failure.evidence
    text = printable(on_one_line(quote.text))
    if quote.line is None and quote.rank is not None and text[:1].islower():
        text = f"rank {quote.rank} {text}"  # what `run` or a dump shows of a rank has no subject
    return shorten_end(text, most) if most else text


def commonest_failures(triage: Triage) -> list[tuple[CauseCount, Failure]]:
    failures = [(cause, failure) for cause in triage.causes for failure in cause.failures]
    return sorted(failures, key=lambda each: -len(each[1].jobs))


def failure_location(failure: Failure) -> str:
    return frame_text(failure.location, short=True) if failure.location else ""


def name_jobs(names: Sequence[str], most: int) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def other_causes(causes: Sequence[CauseCount]) -> str:
    jobs = sum(cause.jobs for cause in causes)
    return f"and {counted(jobs, 'job')} with {counted(len(causes), 'other cause')}"


def host_record(host: BlamedHost) -> str:
    """A host's faults and jobs in one line."""
    causes = Counter(fault.cause_id for fault in host.faults).most_common()
    named = ", ".join(name if times == 1 else f"{name} ({times:,})" for name, times in causes)
    jobs = len({job for fault in host.faults for job in fault.jobs})
    faults = counted(len(host.faults), "fault")
    share = "its only job" if host.jobs_seen == 1 else f"{jobs:,} of its {host.jobs_seen:,} jobs"
    return f"{faults}, in {share}: {named}"


def host_advice(triage: Triage) -> list[tuple[str, str]]:
    """What to do about the hosts, and what else there is to know."""
    standings = {host.standing for host in triage.hosts}
    rows = []
    if triage.exclude:
        option = shlex.quote(f"--exclude={','.join(triage.exclude)}")
        rows.append(("exclude", f"Submit with `{option}`, and tell the operator."))
    if "suspect" in standings:
        text = "Faults gather on such a host, but the logs do not prove it broken: test it."
        rows.append(("suspect", text))
    if "watch" in standings:
        rows.append(("watch", "Too few faults so far to exclude it (see `--min-faults`)."))
    return rows + [("note", note) for note in triage.notes]


def _earlier(triage: Triage, most: int | None) -> str:
    if not triage.earlier:
        return ""
    launches = sum(cause.launches for cause in triage.earlier)
    named = ", ".join(f"{cause.id} ({cause.launches:,})" for cause in triage.earlier[:most])
    more = " and others" if most and triage.earlier[most:] else ""
    return f"{counted(launches, 'earlier launch')} of these jobs had failed too: {named}{more}"
