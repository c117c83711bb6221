"""A triage as text and as Markdown."""

from __future__ import annotations

from firstfault.model.triage import CauseCount, Failure, Triage
from firstfault.render import quoting, wording
from firstfault.render import triage_wording as words
from firstfault.render.document import Document, code, inline
from firstfault.render.printable import printable
from firstfault.render.screen import Screen

_MOST_CAUSES = 10
_MOST_HOSTS = 8
_MOST_EARLIER = 3


def as_text(
    triage: Triage, *, verbose: bool = False, width: int = 100, colour: bool = False
) -> str:
    report = _Text(width, colour, verbose)
    for section in (report.totals, report.causes, report.failures, report.hosts, report.footer):
        report.gap()
        section(triage)
    return str(report)


def as_markdown(triage: Triage, *, verbose: bool = False, redacted: bool = False) -> str:
    report = _Markdown(verbose)
    jobs, results, _ = words.tally(triage)
    report.heading(f"{jobs}: {results}", 2)
    report.labelled(words.totals(triage, None if verbose else _MOST_EARLIER))
    report.causes(triage)
    report.hosts(triage)
    report.bullets([inline(text) for _, text in report.skipped(triage.skipped, 3)], "Not read")
    report.paragraph(wording.colophon(redacted, shortened=report.shortened))
    return str(report)


class _Text(Screen):
    def totals(self, triage: Triage) -> None:
        jobs, results, tone = words.tally(triage)
        rows = words.totals(triage, None if self.verbose else _MOST_EARLIER)
        column = max(map(len, [jobs, *(label for label, _ in rows)])) + 2
        self.field(f"{jobs}:", results, column=column, label_style=tone, style="strong")
        for label, text in rows:
            self.field(f"{label}:", text, column=column)

    def causes(self, triage: Triage) -> None:
        shown = self.few(triage.causes, _MOST_CAUSES)
        if not shown:
            return
        times = [words.time_cell(cause.time_lost, cause.jobs) for cause in shown]
        wide = max(map(len, [*times, "time"])) + 2 if any(times) and self.width >= 60 else 0
        digits = max(len(f"{shown[0].jobs:,}"), len("jobs"))
        column = digits + wide + 2
        self.verbatim(f"{'jobs':>{digits}}{'time' if wide else '':>{wide}}  cause", "label")
        doubts = words.doubts(triage)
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
            self.say(words.rest_of(rest), indent=column)

    def failures(self, triage: Triage) -> None:
        failures = words.commonest(triage)
        shown = self.few(failures, 5)
        if not shown:
            return
        self.say(
            "the commonest failures" if len(shown) < len(failures) else "the failures", "label"
        )
        column = len(f"{len(shown[0][1].jobs):,}x") + 3
        for cause, failure in shown:
            text = printable(words.message(failure))
            self.field(
                f"{len(failure.jobs):,}x".rjust(column - 1),
                text if self.verbose else quoting.clipped(text, max(self.width - column, 60)),
                label_style="strong",
                prose=False,
            )
            jobs = _jobs_line(cause, failure, self.verbose)
            self.say(jobs, "faint", indent=column, prose=False)

    def hosts(self, triage: Triage) -> None:
        shown = self.few(triage.hosts, _MOST_HOSTS)
        if not shown and triage.causes and not triage.notes:
            self.field("hosts:", "the logs tie no infrastructure fault to a host")
        if shown:
            self.say("hosts where infrastructure faults began", "label")
        names = max((len(host.name) for host in shown), default=0)
        for host in shown:
            self.field(
                f"{host.name:{names}}  {host.standing:7} ",
                words.record(host),
                indent=2,
                label_style="bad" if host.standing == "exclude" else "strong",
            )
            for fault in host.faults if self.verbose else ():
                quote = fault.evidence
                line = f"{wording.place(quote)}  {quote.text}" if quote else fault.jobs[0]
                self.field("-", line, indent=4, prose=False)
        if rest := len(triage.hosts) - len(shown):
            self.say(f"and {rest:,} more", indent=2)
        self.gap()
        self.fields(words.advice(triage))

    def footer(self, triage: Triage) -> None:
        rows = self.skipped(triage.skipped, 3)
        if names := [job.name for job in triage.jobs if words.result(job) == "no verdict"]:
            listed = words.some_jobs(names, len(self.few(names, 2)))
            rows.insert(0, ("no end", f"{listed} (finished quietly, running, or cut off)"))
        self.fields(rows)
        if triage.causes or self.shortened:
            more = "`firstfault explain` on a job" + ("" if self.verbose else ", --verbose")
            self.say(f"more: {more}", "faint")


def _jobs_line(cause: CauseCount, failure: Failure, verbose: bool) -> str:
    jobs = words.some_jobs(failure.jobs, len(failure.jobs) if verbose else 1)
    where = f" at {words.where(failure)}" if failure.location else ""
    return f"{cause.id}{where}: {jobs}"


class _Markdown(Document):
    """The caps on the sections add up to less than 80 lines."""

    def causes(self, triage: Triage) -> None:
        shown = self.few(triage.causes, _MOST_CAUSES)
        if not shown:
            return
        doubts = words.doubts(triage)
        rows = [
            (
                f"{cause.jobs:,}",
                words.time_cell(cause.time_lost, cause.jobs),
                inline(cause.title) + (f" ({doubt})" if (doubt := doubts[cause.id]) else ""),
                code(cause.id),
            )
            for cause in shown
        ]
        self.table(("Jobs", "Time lost", "Cause", "Id"), rows)
        if rest := triage.causes[len(shown) :]:
            self.paragraph(f"{words.rest_of(rest).capitalize()}.")
        self.heading("The commonest failures")
        self.fence(
            line
            for cause, failure in self.few(words.commonest(triage), 8)
            for line in (
                f"{len(failure.jobs):,}x {_jobs_line(cause, failure, self.verbose)}",
                f"> {words.message(failure)}",
            )
        )

    def hosts(self, triage: Triage) -> None:
        if not triage.hosts and not triage.notes:
            return
        self.heading("Hosts where infrastructure faults began")
        if shown := self.few(triage.hosts, _MOST_HOSTS):
            rows = ((code(host.name), host.standing, inline(words.record(host))) for host in shown)
            self.table(("Host", "Standing", "Record"), rows)
        self.labelled(self.few(words.advice(triage), 6))
