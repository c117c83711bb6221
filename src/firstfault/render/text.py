"""A diagnosis, or the findings of `check` and `lint`, as text that fits one screen."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from firstfault.model.report import Anomaly, Diagnosis, Evidence, Finding, Findings, RankGroup
from firstfault.model.words import counted, name_ranks
from firstfault.render import changes, wording
from firstfault.render.printable import (
    lines_after,
    on_one_line,
    printable,
    printable_lines,
    shorten_middle,
)
from firstfault.render.wording import Truncator

Style = Literal["plain", "strong", "faint", "bad", "unsure", "good", "label"]

NARROWEST = 20
_CODES = {
    "strong": "1",
    "faint": "2",
    "bad": "1;31",
    "unsure": "1;33",
    "good": "1;32",
    "label": "1;36",
}
_WORD = re.compile(r" *\S+")
# A `command` is never split, so that it can be copied.
_WORD_OR_COMMAND = re.compile(r" *(?:`[^`]*`|\S)+")
ONE_SCREEN = 40  # lines
_FIRST_QUOTE, _OTHER_QUOTES = 280, 140  # characters
_SEVERITY_STYLES: dict[str, Style] = {
    "error": "bad",
    "warning": "unsure",
    "anomaly": "unsure",
    "note": "label",
}


def wrap(text: str, width: int, *, first: int | None = None, prose: bool = True) -> list[str]:
    """The text as lines, broken at spaces only. The first may have a width of its own."""
    lines, room = [""], width if first is None else first
    for word in (_WORD_OR_COMMAND if prose else _WORD).findall(text.rstrip(" ")):
        if lines[-1] and len(lines[-1]) + len(word) > room:
            lines.append(word.lstrip())
            room = width
        else:
            lines[-1] += word
    return lines


class TextBuilder(Truncator):
    """Collects the lines of a report for a terminal, and makes all text printable.

    Colour only ever repeats what the words say.
    """

    def __init__(self, width: int, colour: bool, verbose: bool = False) -> None:
        super().__init__(verbose)
        self.width = max(width, NARROWEST)
        self._colour = colour
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines).rstrip("\n") + "\n"

    def gap(self) -> None:
        if self._lines and self._lines[-1]:
            self._lines.append("")

    def verbatim(self, text: str, style: Style = "plain", *, indent: int = 0) -> None:
        """A line that is to be copied or compared, and so is never wrapped."""
        self._lines.append(" " * indent + self._paint(printable(text), style))

    def paragraph(
        self, text: str, style: Style = "plain", *, indent: int = 0, prose: bool = True
    ) -> None:
        for line in wrap(printable(text), self.width - indent, prose=prose):
            self.verbatim(line, style, indent=indent)

    def field(
        self,
        label: str,
        text: str,
        *,
        column: int = 0,
        indent: int = 0,
        label_style: Style = "label",
        style: Style = "plain",
        prose: bool = True,
        aside: str = "",
    ) -> None:
        """A label, with its text hanging from `column`, and a faint `aside` at its end."""
        label, text, aside = printable(label), printable(text), printable(aside)
        start = indent + max(column, len(label) + 1)
        head = " " * indent + self._paint(label, label_style)
        # Where hanging text would be squeezed against the right edge, it goes below instead.
        hang = start if self.fits(start) or start + len(text) <= self.width else indent + 2
        if hang < start and start + len(text.partition(" ")[0]) > self.width:
            self._lines += [head] if label else []
            head, start = " " * hang, hang
        elif label:
            start = start if hang == start else indent + len(label) + 1
            head += " " * (start - indent - len(label))
        else:
            head, start = " " * hang, hang
        lines = wrap(text, self.width - hang, first=self.width - start, prose=prose)
        used = (hang if lines[1:] else start) + len(lines[-1])
        self._lines.append(head + self._paint(lines[0], style))
        self._lines += [" " * hang + self._paint(line, style) for line in lines[1:]]
        if aside and used + 2 + len(aside) <= self.width:
            self._lines[-1] += "  " + self._paint(aside, "faint")
        elif aside:
            self.paragraph(aside, "faint", indent=hang)

    def fields(self, rows: Sequence[tuple[str, str]], *, indent: int = 0) -> None:
        """Aligned fields. A label that repeats is written once, and its texts become a list."""
        labels = [label for label, _ in rows]
        column = max(map(len, labels), default=0) + 2
        for number, (label, text) in enumerate(rows):
            shown = "" if label in labels[:number] else f"{label}:"
            if labels.count(label) == 1:
                self.field(shown, text, column=column, indent=indent)
            elif self.fits(indent + column + 2):
                self.field(f"{shown:{column}}-", text, indent=indent)
            else:
                if shown:
                    self.paragraph(shown, "label", indent=indent)
                self.field("-", text, indent=indent + 2)

    def fits(self, column: int) -> bool:
        """Whether text that hangs from `column` keeps room enough to be read."""
        return column <= self.width * 0.36

    def _paint(self, text: str, style: Style) -> str:
        if not self._colour or not text or style == "plain":
            return text
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m"


def render_diagnosis(
    diagnosis: Diagnosis, *, verbose: bool = False, width: int = 100, colour: bool = False
) -> str:
    """The report on a diagnosis. Unless `verbose`, a long one drops its lesser parts."""
    text = _TextReport(width, colour, verbose).diagnosis(diagnosis)
    if verbose or text.count("\n") <= ONE_SCREEN:
        return text
    return _TightReport(width, colour).diagnosis(diagnosis)


def render_findings(
    findings: Findings, *, verbose: bool = False, width: int = 100, colour: bool = False
) -> str:
    """The report of `check` or `lint`."""
    report = _TextReport(width, colour, verbose)
    for finding in wording.by_severity(findings.findings):
        report.finding(finding)
        report.gap()
    passed = [("passed", text) for text in report.few(findings.passed, 12)]
    report.fields(passed + report.skipped(findings.skipped, 12))
    report.gap()
    clean = not findings.findings and not findings.skipped
    report.field(
        "result:",
        wording.tally(findings),
        label_style="bad" if findings.has_error else "good" if clean else "unsure",
        aside="(more with --verbose)" if report.shortened else "",
    )
    return str(report)


def render_anomaly(anomaly: Anomaly, *, width: int = 100, colour: bool = False) -> str:
    """One anomaly, as a diagnosis's report shows it."""
    report = _TextReport(width, colour)
    report.finding(anomaly)
    return str(report)


class _TextReport(TextBuilder):
    """The sections of a report. Each shows its best few items, unless `verbose`."""

    most_quotes = 3
    most_groups = 6
    most_stacks = 3
    most_reasons = 3
    most_steps = 4
    most_changes = 5

    def diagnosis(self, diagnosis: Diagnosis) -> str:
        for section in (
            self.verdict,
            *[self.anomalies] * (diagnosis.cause is None),
            self.groups,
            self.changes,
            self.chain,
            self.timeline,
            self.reasoning,
            self.advice,
            *[self.anomalies] * (diagnosis.cause is not None),
            self.lint,
            self.footer,
        ):
            self.gap()
            section(diagnosis)
        return str(self)

    def verdict(self, diagnosis: Diagnosis) -> None:
        label, text, tone = wording.headline(diagnosis)
        cause = diagnosis.cause
        if cause is None:
            self.field(f"{label}:", text, label_style=tone, style="strong")
            return
        certainty = f"{wording.CERTAINTY[cause.confidence]}:"
        column = max(len(certainty), len("in your code:")) + 1
        name = f"[{cause.id}]"
        self.field(f"{label}:", text, column=column, label_style=tone, style="strong", aside=name)
        self.field(certainty, cause.why or "see the lines below", column=column)
        if cause.location:
            self.field("in your code:", wording.frame_text(cause.location), column=column)
        self.gap()
        self.quotes(self.few(cause.evidence, self.most_quotes))

    def quotes(self, quotes: Sequence[Evidence], indent: int = 2) -> None:
        """Write quoted lines beside their places, with those that many ranks repeat folded."""
        if self.verbose:
            for quote in quotes:
                self.paragraph(_label(quote), "faint", indent=indent)
                self.in_context(quote, indent)
            return
        # Many ranks print the same words, and once is enough.
        repeats = [each for each in quotes[1:] if _alike(each.text, quotes[0].text)]
        distinct = [*quotes[:1], *(each for each in quotes[1:] if each not in repeats)]
        rows = [
            (_label(quote), self.one_line(quote.text, _OTHER_QUOTES if number else _FIRST_QUOTE))
            for number, quote in enumerate(distinct)
        ]
        column = max((len(label) for label, _ in rows), default=0) + 2
        beside = self.fits(indent + column) or all(
            indent + column + len(text) <= self.width for _, text in rows
        )
        if not beside and distinct[1:] and len({quote.file for quote in distinct}) == 1:
            self.paragraph(distinct[0].file, "faint", indent=indent)  # a long path is written once
            labels = [_label(quote, with_file=False) for quote in distinct]
            rows = [(label, text) for label, (_, text) in zip(labels, rows, strict=True)]
            beside, column, indent = True, max(map(len, labels)) + 2, indent + 2
        for number, (label, text) in enumerate(rows):
            if beside:
                self.field(
                    label, text, column=column, indent=indent, label_style="faint", prose=False
                )
            else:
                self.paragraph(label, "faint", indent=indent)
                self.paragraph(text, indent=indent + 2, prose=False)
            if repeats and number == 0:
                places = ", ".join(_repeat(quote, quotes[0]) for quote in repeats)
                self.paragraph(f"likewise at {places}", "faint", indent=indent)

    def one_line(self, text: str, most: int) -> str:
        whole = printable(on_one_line(text))
        short = shorten_middle(whole, most)
        self.shortened |= short != whole
        return short

    def in_context(self, quote: Evidence, indent: int) -> None:
        for line in quote.before:
            self.verbatim(f"| {line}".rstrip(), "faint", indent=indent)
        for line in printable_lines(quote.text):
            self.verbatim(f"> {line}".rstrip(), indent=indent)
        for line in lines_after(quote):
            self.verbatim(f"| {line}".rstrip(), "faint", indent=indent)

    def groups(self, diagnosis: Diagnosis) -> None:
        """Write how each group of ranks ended and, in a hang, where it stands."""
        groups = wording.groups_by_interest(diagnosis)
        waiting = wording.is_about_waiting(diagnosis)
        cause = diagnosis.cause
        in_headline = cause and cause.ranks and [group.ranks for group in groups] == [cause.ranks]
        if not groups or (in_headline and not waiting and not self.verbose):
            return
        notable = wording.notable_groups(groups)[: self.most_stacks]
        shown = self.few(groups, self.most_groups)
        names = [wording.group_name(group) for group in shown]
        column = max((len(name) for name in names if self.fits(len(name) + 4)), default=0) + 2
        self.paragraph(wording.groups_heading(diagnosis), "label")
        for name, group in zip(names, shown, strict=True):
            self.field(
                f"{name} ",
                group.state,
                column=column,
                indent=2,
                label_style="bad" if group.part == "origin" else "strong",
                aside="" if self.verbose else _reference(group, diagnosis.job.files),
            )
            below = 2 + column if self.fits(2 + column) else 4
            if self.verbose:
                self.stack(group, len(group.stack), below)
                self.quotes(group.evidence, below)
            elif waiting:
                self.stack(group, 4 if group in notable else 1, below)
        if rest := groups[len(shown) :]:
            ranks = counted(sum(len(group.ranks) for group in rest), "more rank")
            self.paragraph(f"and {ranks} in {counted(len(rest), 'other state')}", indent=2)

    def stack(self, group: RankGroup, most: int, indent: int) -> None:
        frames = group.stack if self.verbose else wording.key_frames(group.stack, most)
        if len(frames) == 1 and not self.verbose:
            frames = [frame for frame in frames if not wording.is_named(frame, group)]
        for number, frame in enumerate(reversed(frames)):
            text = wording.frame_text(frame, short=not self.verbose)
            self.paragraph(f"{'from' if number else 'at'} {text}", indent=indent + 2, prose=False)

    def changes(self, diagnosis: Diagnosis) -> None:
        if (comparison := diagnosis.comparison) is None:
            return
        shown = self.few(comparison.changes, self.most_changes)
        if shown:
            self.paragraph(changes.heading(comparison), "label")
        for change in shown:
            self.field("-", changes.sentence(change), indent=2, prose=False)
            if self.verbose and change.evidence:
                self.paragraph(wording.place(change.evidence), "faint", indent=4)
        for line in changes.remarks(comparison, len(shown)):
            self.paragraph(line, indent=2 * bool(shown))
        if self.verbose:
            self.quotes(comparison.set_aside)

    def chain(self, diagnosis: Diagnosis) -> None:
        if not (self.verbose and diagnosis.chain):
            return
        self.paragraph(wording.CHAIN, "label")
        column = len(str(len(diagnosis.chain))) + 2
        for number, link in enumerate(diagnosis.chain, 1):
            rule = f"[{link.rule}, {wording.link_details(link)}]"
            self.field(f"{number}.", link.statement, column=column, indent=2, aside=rule)
            for label, quote in wording.link_quotes(link):
                text = f"{_label(quote)}  {self.one_line(quote.text, _OTHER_QUOTES)}"
                self.field(
                    f"{label}:", text, column=8, indent=2 + column, label_style="faint", prose=False
                )

    def timeline(self, diagnosis: Diagnosis) -> None:
        if self.verbose:
            self.fields([("in order", wording.moment_text(each)) for each in diagnosis.timeline])

    def reasoning(self, diagnosis: Diagnosis) -> None:
        steps = wording.inferences_beyond_chain(diagnosis) if self.verbose else diagnosis.inferences
        rows = [
            ("because", step.statement + (f" [{step.name}]" if self.verbose else ""))
            for step in self.few(steps, self.most_reasons)
        ]
        rows += [("note", note) for note in self.few(diagnosis.notes, self.most_reasons + 1)]
        rows += [
            ("or else", _alternative(other, self.verbose))
            for other in self.few(diagnosis.alternatives, self.most_reasons)
        ]
        if attempts := wording.attempts(diagnosis, None if self.verbose else 3):
            rows.append(("attempts", f"{attempts} `--attempt N` shows another."))
        self.fields(rows)

    def advice(self, diagnosis: Diagnosis) -> None:
        rows = wording.advice(diagnosis, verbose=self.verbose)
        steps = self.few([row for row in rows if row[0] == "next"], self.most_steps)
        self.fields([row for row in rows if row[0] != "next" or row in steps])

    def anomalies(self, diagnosis: Diagnosis) -> None:
        for anomaly in diagnosis.anomalies:
            self.finding(anomaly)
            self.gap()

    def lint(self, diagnosis: Diagnosis) -> None:
        if diagnosis.findings:
            self.paragraph(wording.ALSO_FOUND, "label")
        for finding in self.few(wording.by_severity(diagnosis.findings), 2):
            self.finding(finding)
            self.gap()

    def finding(self, finding: Finding) -> None:
        severity = wording.severity(finding)
        self.field(
            f"{severity}:",
            wording.summary(finding),
            label_style=_SEVERITY_STYLES[severity],
            style="strong",
            aside=f"[{finding.id}]",
        )
        if finding.why:
            self.paragraph(finding.why, indent=2)
        self.quotes(self.few(finding.evidence, 4), 4)
        if finding.location and isinstance(finding, Anomaly):
            self.field("in your code:", wording.frame_text(finding.location), indent=2)
        elif finding.location and not finding.evidence:
            self.paragraph(wording.frame_text(finding.location), "faint", indent=4)
        if finding.correction:
            self.paragraph("should read:", "label", indent=2)
            for line in printable_lines(finding.correction):
                self.verbatim(line, indent=4)
        self.fields(wording.remedies(finding, confirm=self.verbose), indent=2)

    def footer(self, diagnosis: Diagnosis) -> None:
        self.fields(self.skipped(diagnosis.skipped, self.most_reasons))
        job, cause = diagnosis.job, diagnosis.cause
        if self.verbose:
            rows = wording.job_facts(job)
            rows += [
                ("hosts", f"{host}: {name_ranks(ranks)}" if ranks else host)
                for host, ranks in job.hosts.items()
            ]
            self.fields(rows)
        more = [] if self.verbose or not (cause or self.shortened) else ["--verbose"]
        more += [f"`firstfault causes {cause.id}`"] if cause else []
        read = wording.coverage(job)
        parts = [f"read {read}"] * bool(read) + [f"more: {', '.join(more)}"] * bool(more)
        for line in parts if len(joined := "; ".join(parts)) > self.width else [joined]:
            self.paragraph(line, "faint")


class _TightReport(_TextReport):
    """A report with fewer items, for when the verdict would scroll out of sight."""

    most_quotes = 1
    most_groups = 3
    most_stacks = 1
    most_reasons = 1
    most_steps = 2
    most_changes = 3

    def anomalies(self, diagnosis: Diagnosis) -> None:
        whole = 0 if diagnosis.cause else 1
        super().anomalies(replace(diagnosis, anomalies=diagnosis.anomalies[:whole]))
        self.fields([("also", wording.mention(each)) for each in diagnosis.anomalies[whole:]])
        self.shortened |= len(diagnosis.anomalies) > whole

    def lint(self, diagnosis: Diagnosis) -> None:
        findings = self.few(wording.by_severity(diagnosis.findings), 2)
        self.fields([("also", wording.mention(finding)) for finding in findings])


def _label(quote: Evidence, *, with_file: bool = True) -> str:
    line = "" if quote.line is None else f"line {quote.line}"
    rank = "" if quote.rank is None else f"rank {quote.rank}"
    return f"{wording.place(quote) if with_file else line}  {rank}".strip()


def _alike(text: str, first: str) -> bool:
    """Whether quoting the text after the first would show nothing new."""
    text, first = on_one_line(text), on_one_line(first)
    return all(part in first for part in shorten_middle(text, _OTHER_QUOTES).split(" ... "))


def _repeat(quote: Evidence, first: Evidence) -> str:
    near = quote.file == first.file and quote.line is not None
    place = f"line {quote.line}" if near else wording.place(quote)
    return place if quote.rank is None else f"{place} (rank {quote.rank})"


def _reference(group: RankGroup, files: int) -> str:
    if not group.evidence or group.evidence[0].line is None:
        return ""
    quote = group.evidence[0]
    if files == 1:
        return f"(line {quote.line})"
    return f"({wording.place(quote._replace(file=wording.short_path(quote.file)))})"


def _alternative(finding: Finding, verbose: bool) -> str:
    text = wording.mention(finding)
    return " ".join(filter(None, (text, finding.why, finding.confirm))) if verbose else text
