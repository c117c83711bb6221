"""A report as Markdown of under 80 lines, to paste into a bug report, a ticket or a chat."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from firstfault.model.report import Anomaly, ChainLink, Diagnosis, Evidence, Finding, Findings
from firstfault.model.words import name_ranks, ranges
from firstfault.render import changes, wording
from firstfault.render.printable import (
    clip,
    lines_after,
    on_one_line,
    printable,
    printable_lines,
)
from firstfault.render.wording import Truncator

# Our own `commands` stay code. What a forge would turn into a link or a mention becomes code.
_PIECE = re.compile(
    r"`(?P<code>[^`]+)`"
    r"|(?P<live>(?:\b[a-zA-Z]{2,12}://|\bwww\.|(?<!\w)[@#])[^\s`]*[^\s`.,;:)])"
    r"|[\\`*\[\]<~$]|&(?=#|\w+;)|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
)
_BLOCK_START = re.compile(r"^(\d*)([-+>#=]|(?<=\d)[.)](?= |$))")


def inline(text: str) -> str:
    """Prose as one line of Markdown, in which no text from a log can become markup.

    Escapes are kept few, since the source is often read as it is.
    """

    def piece(found: re.Match[str]) -> str:
        return f"`{found['code'] or found['live']}`" if found.lastgroup else f"\\{found[0]}"

    return _BLOCK_START.sub(r"\1\\\2", _PIECE.sub(piece, printable(text).strip()))


def code(text: str) -> str:
    """The text as a code span that it cannot close."""
    text = printable(text)
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


class MarkdownBuilder(Truncator):
    """Collects blocks. All but `fence` and `labelled` take Markdown from `inline` and `code`."""

    def __init__(self, verbose: bool = False) -> None:
        super().__init__(verbose)
        self._blocks: list[str] = []

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"

    def paragraph(self, text: str) -> None:
        if text:
            self._blocks.append(text)

    def heading(self, text: str, level: int = 3) -> None:
        self.paragraph(f"{'#' * level} {text}")

    def bullets(self, items: Sequence[str], heading: str | None = None) -> None:
        if items and heading:
            self.heading(heading)
        self.paragraph("\n".join(f"- {item}" for item in items))

    def labelled(self, rows: Iterable[tuple[str, str]], heading: str | None = None) -> None:
        """Add a list from plain (label, text) rows."""
        self.bullets([f"**{name.capitalize()}:** {inline(text)}" for name, text in rows], heading)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [
            "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
            for row in (header, ["---"] * len(header), *rows)
        ]
        self.paragraph("\n".join(lines))

    def fence(self, lines: Iterable[str]) -> None:
        """Add a code block, whose fence is longer than any run of backticks inside it."""
        if body := "\n".join(printable(line).rstrip() for line in lines):
            ticks = _ticks(body, 3)
            self.paragraph(f"{ticks}text\n{body}\n{ticks}")


def render_diagnosis(diagnosis: Diagnosis, *, verbose: bool = False, redacted: bool = False) -> str:
    """The report on a diagnosis. `redacted` says in its footer that names were replaced."""
    report = _MarkdownReport(verbose)
    report.verdict(diagnosis)
    for anomaly in report.few(diagnosis.anomalies, 1 if diagnosis.cause else 2):
        report.finding(anomaly)
    report.groups(diagnosis)
    report.changes(diagnosis)
    report.chain(diagnosis)
    report.reasoning(diagnosis)
    advice = wording.advice(diagnosis, verbose=verbose)
    report.labelled(report.few(advice, 7), "What to do")
    report.unknowns(diagnosis)
    report.job(diagnosis)
    report.paragraph(wording.footer_text(redacted, shortened=report.shortened))
    return str(report)


def render_findings(findings: Findings, *, verbose: bool = False, redacted: bool = False) -> str:
    """The report of `check` or `lint`."""
    report = _MarkdownReport(verbose)
    report.heading(f"Result: {wording.tally(findings)}", 2)
    for finding in wording.by_severity(findings.findings):
        report.finding(finding)
    skipped = [inline(f"{item.what}: {item.why}") for item in findings.skipped]
    report.bullets(skipped, "Not examined")
    report.bullets([inline(text) for text in findings.passed], "Passed")
    report.paragraph(wording.footer_text(redacted, shortened=report.shortened))
    return str(report)


class _MarkdownReport(MarkdownBuilder):
    """The sections of a report. Unless `verbose`, their caps add up to less than 80 lines."""

    def verdict(self, diagnosis: Diagnosis) -> None:
        label, text, _ = wording.headline(diagnosis)
        self.heading(f"{label.capitalize()}: {inline(text)}", 2)
        if (cause := diagnosis.cause) is None:
            return
        certainty = wording.CERTAINTY[cause.confidence].capitalize()
        where = cause.location and f" In the job's code: {code(wording.frame_text(cause.location))}"
        self.paragraph(f"**{certainty}** ({code(cause.id)}): {inline(cause.why)}{where or ''}")
        lines = [
            line
            for number, quote in enumerate(self.few(cause.evidence, 3))
            for line in self.quote(quote, in_context=number == 0)
        ]
        self.fence(lines)

    def quote(self, quote: Evidence, *, in_context: bool = False) -> list[str]:
        own = printable_lines(quote.text)
        before, after = quote.before, lines_after(quote)
        if not self.verbose:
            before, after = (before[-2:], after[:1]) if in_context else ((), ())
            if len(own) > (most := 3 if in_context else 1):
                own[most - 1 :] = [on_one_line("\n".join(own[most - 1 :]))]
        return [
            wording.place_and_rank(quote),
            *(f"  {clip(line, 200)}" for line in before),
            *(f"> {line}" for line in own),
            *(f"  {clip(line, 200)}" for line in after),
        ]

    def groups(self, diagnosis: Diagnosis) -> None:
        """Add the table of rank groups, and the stack of the one that the others wait for."""
        groups = wording.groups_by_interest(diagnosis)
        if not groups:
            return
        rows = [
            (
                ranges(group.ranks) or "unknown",
                wording.PARTS[group.part],
                inline(group.state)
                + "".join(
                    f", at {code(wording.frame_text(frame, short=True))}"
                    for frame in wording.key_frames(group.stack, 1)
                    if not wording.is_named(frame, group)
                ),
                code(wording.place(group.evidence[0])) if group.evidence else "",
            )
            for group in self.few(groups, 5)
        ]
        self.table(("Ranks", "Part", "State", "Line"), rows)
        stacked = [group for group in wording.notable_groups(groups) if group.stack]
        for group in groups if self.verbose else stacked[:1]:
            frames = group.stack if self.verbose else wording.key_frames(group.stack, 4)
            if frames:
                title = f"{wording.group_name(group)}, innermost call last:"
                self.fence([title, *(f"  {wording.frame_text(frame)}" for frame in frames)])

    def changes(self, diagnosis: Diagnosis) -> None:
        if comparison := diagnosis.comparison:
            shown = self.few(comparison.changes, 5)
            lines = [*map(changes.sentence, shown), *changes.remarks(comparison, len(shown))]
            heading = changes.heading(comparison)
            self.bullets([*map(inline, lines)], inline(heading[0].upper() + heading[1:]))

    def chain(self, diagnosis: Diagnosis) -> None:
        """Each link with both of its quotes. A short report has the links under "Reasoning"."""
        if not (self.verbose and diagnosis.chain):
            return
        self.heading(wording.CHAIN.capitalize())
        for number, link in enumerate(diagnosis.chain, 1):
            rule = f"{code(link.rule)}, {wording.link_details(link)}"
            self.paragraph(f"**{number}.** {inline(link.statement)} ({rule})")
            self.fence(
                line
                for label, quote in wording.link_quotes(link)
                for line in (
                    f"{label}: {wording.place_and_rank(quote)}",
                    *(f"> {own}" for own in printable_lines(quote.text)),
                )
            )

    def reasoning(self, diagnosis: Diagnosis) -> None:
        steps = wording.inferences_beyond_chain(diagnosis) if self.verbose else diagnosis.inferences
        rows = [("because", step.statement) for step in self.few(steps, 3)]
        if diagnosis.chain and not self.verbose:
            links = (
                _short_link(link, diagnosis.job.files) for link in self.few(diagnosis.chain, 6)
            )
            rows.append((wording.CHAIN, "; ".join(links)))
        rows += [("note", note) for note in self.few(diagnosis.notes, 3)]
        if attempts := wording.attempts(diagnosis, None if self.verbose else 4):
            rows.append(("attempts", attempts))
        rows += [
            (wording.ALSO_FOUND, " ".join((wording.mention(finding), *finding.fixes[:1])))
            for finding in self.few(wording.by_severity(diagnosis.findings), 2)
        ]
        if self.verbose:
            rows += [("then", wording.moment_text(moment)) for moment in diagnosis.timeline]
        self.labelled(rows, "Reasoning")

    def unknowns(self, diagnosis: Diagnosis) -> None:
        items = wording.open_questions(diagnosis)
        items += [
            f"It could also be: {wording.mention(other)}"
            for other in self.few(diagnosis.alternatives, 2)
        ]
        if skipped := self.few(diagnosis.skipped, 3):
            items.append("Not read: " + "; ".join(f"{what} ({why})" for what, why in skipped))
        self.bullets([inline(item) for item in items], "Still unknown")

    def job(self, diagnosis: Diagnosis) -> None:
        job = diagnosis.job
        rows = [
            *wording.job_facts(job),
            ("hosts", wording.hosts_text(diagnosis, None if self.verbose else 4)),
            ("versions", "" if job.versions else "not in the input"),
            ("read", wording.coverage(job)),
        ]
        self.labelled([row for row in rows if row[1]], "The job")

    def finding(self, finding: Finding) -> None:
        severity = wording.severity(finding).capitalize()
        self.heading(f"{severity}: {inline(wording.summary(finding))} ({code(finding.id)})")
        self.paragraph(inline(finding.why))
        if finding.location and isinstance(finding, Anomaly):
            self.paragraph(f"In the job's code: {code(wording.frame_text(finding.location))}")
        lines = [line for quote in self.few(finding.evidence, 4) for line in self.quote(quote)]
        if finding.correction:
            lines += ["should read", *(f"> {line}" for line in printable_lines(finding.correction))]
        self.fence(lines)
        self.labelled(wording.remedies(finding, confirm=self.verbose))


def _short_link(link: ChainLink, files: int) -> str:
    """A link as `rank 1 at line 41 -> ranks 0, 2 at line 118 (peer-died)`."""

    def end(quote: Evidence, ranks: Sequence[int] = ()) -> str:
        where = f"line {quote.line}" if files == 1 and quote.line else wording.place(quote)
        ranks = ranks or (() if quote.rank is None else (quote.rank,))
        return f"{name_ranks(ranks)} at {where}" if ranks else where

    return f"{end(link.cause)} -> {end(link.effect, link.ranks)} ({link.rule})"
