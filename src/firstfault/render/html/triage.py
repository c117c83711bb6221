"""A triage as one HTML file."""

from __future__ import annotations

from collections.abc import Sequence

from firstfault.model.triage import BlamedHost, CauseCount, Failure, Triage, TriagedJob
from firstfault.model.words import counted, duration
from firstfault.render import triage as words
from firstfault.render import wording
from firstfault.render.html import quote
from firstfault.render.html.markup import (
    Markup,
    badge,
    definitions,
    folded,
    heading,
    page,
    prose,
    section,
    table,
    tag,
)

_MOST_FAILURES_OPEN = 5


def render_page(triage: Triage, *, redacted: bool = False) -> str:
    """The whole page, which has no script and loads nothing."""
    jobs, results, tone = words.headline(triage)
    facts = [("hosts to exclude", ", ".join(triage.exclude)), *words.total_rows(triage, 6)]
    header = tag(
        "header",
        tag("p", tag("span", "triage", cls="ff-label"), cls="ff-top"),
        tag("h1", f"{jobs}: {results}"),
        (tag("p", f"{label.capitalize()}: {text}.") for label, text in facts if text),
        cls=f"ff-verdict ff-{tone}",
    )
    anchors = {cause.id: f"cause-{number}" for number, cause in enumerate(triage.causes)}
    unread = [("skipped", f"{what}: {why}") for what, why in triage.skipped]
    return page(
        f"triage of {jobs}",
        header,
        section("What fails most", _ranking(triage, anchors)),
        section(
            "Hosts where infrastructure faults began",
            definitions(words.host_advice(triage)),
            map(_host, triage.hosts),
        ),
        section("The failures", (_cause(cause, anchors[cause.id]) for cause in triage.causes)),
        section("Every job", _jobs(triage.jobs, anchors)),
        section("Not read", definitions(unread)),
        tag("footer", wording.footer_text(redacted)),
    )


def _ranking(triage: Triage, anchors: dict[str, str]) -> Markup | None:
    causes, doubts = triage.causes, words.doubt_by_cause(triage)
    rows = [
        (
            f"{cause.jobs:,}",
            tag("span", cls="ff-bar", style=f"width: {cause.jobs / causes[0].jobs:.0%}"),
            (
                tag("a", prose(cause.title), href=f"#{anchors[cause.id]}"),
                " ",
                badge(doubts[cause.id]),
            ),
            words.time_cell(cause.time_lost, cause.jobs),
        )
        for cause in causes
    ]
    ranking = table(("Jobs", "Share", "Cause", "Time lost"), rows)
    return tag("div", ranking, cls="ff-ranking") if rows else None


def _host(host: BlamedHost) -> Markup:
    return tag(
        "div",
        heading(tag("b", host.name), badge(host.standing), words.host_record(host)),
        (quote(fault.evidence) for fault in host.faults if fault.evidence),
        cls="ff-card ff-blamed" if host.standing == "exclude" else "ff-card",
    )


def _cause(cause: CauseCount, anchor: str) -> Markup:
    title = heading(tag("b", prose(cause.title)), tag("code", cause.id), cause.category)
    first, rest = cause.failures[:_MOST_FAILURES_OPEN], cause.failures[_MOST_FAILURES_OPEN:]
    label = tag("summary", f"and in {counted(len(rest), 'other way')}")
    more = tag("details", label, map(_failure, rest)) if rest else None
    return tag("div", title, map(_failure, first), more, cls="ff-card", id=anchor, tabindex="-1")


def _failure(failure: Failure) -> Markup:
    where = words.failure_location(failure)
    label = counted(len(failure.jobs), "job") + (where and f" at {where}")
    shown = failure.evidence and quote(failure.evidence, opened=True)
    body = tag("div", shown, definitions([("jobs", ", ".join(failure.jobs))]), cls="ff-inner")
    return folded(label, words.failure_message(failure, 200), body)


def _jobs(jobs: Sequence[TriagedJob], anchors: dict[str, str]) -> Markup:
    rows = (
        (
            job.name,
            words.job_result(job),
            job.cause_id and tag("a", job.cause_id, href=f"#{anchors[job.cause_id]}"),
            wording.who(job.ranks, job.hosts),
            "" if job.seconds is None else duration(job.seconds),
        )
        for job in jobs
    )
    listing = table(("Job", "Result", "Cause", "Began on", "Ran for"), rows)
    return tag("details", tag("summary", counted(len(jobs), "job")), listing)
