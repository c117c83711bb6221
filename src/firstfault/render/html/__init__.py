"""A diagnosis as one HTML file, or as a piece of a notebook."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

from firstfault.model.frames import is_user_code
from firstfault.model.plots import Plot
from firstfault.model.report import ChainLink, Diagnosis, Evidence, Finding, Frame, RankGroup
from firstfault.model.words import counted, name_ranks
from firstfault.render import changes, wording
from firstfault.render.html.markup import (
    Markup,
    badge,
    definitions,
    folded,
    fragment,
    heading,
    join,
    page,
    prose,
    section,
    tag,
)
from firstfault.render.html.plots import draw
from firstfault.render.html.rank_map import NAMES, RankMap, sign
from firstfault.render.printable import (
    lines_after,
    on_one_line,
    printable_lines,
    shorten_end,
)

_MOST_FRAMES_OPEN = 12
_MOST_HOSTS_NAMED = 16


def render_page(diagnosis: Diagnosis, plots: Sequence[Plot] = (), *, redacted: bool = False) -> str:
    """The whole page, which has no script and loads nothing."""
    label, text, _ = wording.headline(diagnosis)
    return page(
        f"{label}: {text}",
        _sections(diagnosis, plots),
        tag("footer", wording.footer_text(redacted)),
    )


def render_fragment(diagnosis: Diagnosis, plots: Sequence[Plot] = ()) -> str:
    """The same sections for a notebook's cell."""
    # A plain str, since Jupyter would take a subclass for some other kind of value.
    return f"{fragment(_sections(diagnosis, plots))}\n"


def _sections(diagnosis: Diagnosis, plots: Sequence[Plot]) -> Markup:
    """Every section of a diagnosis that has content, in reading order."""
    groups = wording.groups_by_interest(diagnosis)
    # A notebook can hold several diagnoses, whose links must not lead into one another.
    prefix = f"ff-{zlib.crc32(ascii((diagnosis.cause, groups)).encode()):08x}"
    anchors = [f"{prefix}-{number}" for number in range(len(groups))]
    ranks = RankMap(diagnosis, anchors)
    notable = wording.notable_groups(groups)[:3]
    unknown = [("open", question) for question in wording.open_questions(diagnosis)]
    unknown += [("not read", f"{what}: {why}") for what, why in diagnosis.skipped]
    return join(
        _verdict(diagnosis),
        section("What to do", definitions(wording.advice(diagnosis))),
        section("Anomalies", map(_finding, diagnosis.anomalies)),
        _changes(diagnosis),
        section("Step time and memory", draw(plots)),
        section("Hosts and ranks", ranks.draw()),
        section(
            wording.groups_heading(diagnosis).capitalize(),
            (_group(each, at, each in notable) for each, at in zip(groups, anchors, strict=True)),
        ),
        section(wording.CHAIN.capitalize(), _chain(diagnosis.chain)),
        section("Timeline", _timeline(diagnosis, ranks)),
        section("Reasoning", definitions(_reasons(diagnosis))),
        section("It could also be", map(_finding, diagnosis.alternatives)),
        section(
            wording.ALSO_FOUND.capitalize(), map(_finding, wording.by_severity(diagnosis.findings))
        ),
        section("Still unknown", definitions(unknown)),
        section("The job", definitions(_job(diagnosis))),
    )


def _verdict(diagnosis: Diagnosis) -> Markup:
    label, text, tone = wording.headline(diagnosis)
    cause = diagnosis.cause
    top: list[Markup | None] = [tag("span", label, cls="ff-label")]
    details = None
    if cause:
        top.append(badge(wording.CERTAINTY[cause.confidence]))
        top.append(tag("span", tag("code", cause.id), f" {cause.category}", cls="ff-faint"))
        details = join(
            tag("p", prose(cause.why), cls="ff-why"),
            _location(cause.location),
            _quotes(cause.evidence, opened=1),
        )
    return tag(
        "header",
        tag("p", top, cls="ff-top"),
        tag("h1", prose(text if cause else text[0].upper() + text[1:])),
        details,
        cls=f"ff-verdict ff-{tone}",
    )


def _changes(diagnosis: Diagnosis) -> Markup | None:
    if (comparison := diagnosis.comparison) is None:
        return None
    rows: list[tuple[str, str]] = [
        (each.kind, join(changes.sentence(each), each.evidence and quote(each.evidence)))
        for each in comparison.changes
    ]
    remarks = [tag("p", line) for line in changes.remarks(comparison, len(rows))]
    title = changes.heading(comparison)
    body = definitions(rows), remarks, _quotes(comparison.set_aside)
    return section(title[0].upper() + title[1:], *body)


def _location(frame: Frame | None) -> Markup | None:
    return frame and tag("p", "In your code: ", tag("code", wording.frame_text(frame)))


def _group(group: RankGroup, anchor: str, notable: bool) -> Markup:
    name = join(sign(group.part), tag("b", wording.group_name(group)))
    title = heading(name, prose(group.state), badge(NAMES[group.part]))
    body = (_stack(group.stack, notable), _quotes(group.evidence))
    return tag("div", title, body, cls="ff-card", id=anchor, tabindex="-1")


def _stack(stack: Sequence[Frame], opened: bool) -> Markup | None:
    if not stack:
        return None
    key_frame = wording.frame_text(wording.key_frames(stack, 1)[0], short=True)
    frames = (
        tag("li", wording.frame_text(frame), cls="ff-own" if is_user_code(frame) else None)
        for frame in stack
    )
    label = f"stack of {counted(len(stack), 'call')}, innermost last"
    listing = tag("ol", frames, cls="ff-log ff-stack")
    return folded(label, key_frame, listing, opened=opened and len(stack) <= _MOST_FRAMES_OPEN)


def _chain(links: Sequence[ChainLink]) -> Markup | None:
    items = [
        tag(
            "li",
            heading(
                tag("b", f"{number}."),
                prose(link.statement),
                tag("code", link.rule),
                badge(wording.link_details(link)),
            ),
            definitions([(label, quote(each)) for label, each in wording.link_quotes(link)]),
            cls="ff-card",
        )
        for number, link in enumerate(links, 1)
    ]
    return tag("ol", items, cls="ff-chain") if items else None


def _signs(diagnosis: Diagnosis, ranks: RankMap) -> list[Markup]:
    """The sign for each step of the timeline.

    The first fault's sign goes only where the cause is quoted, and not on its rank's teardown. So a
    rank that hung in silence has no step with that sign.
    """
    parts = [ranks.part_of(moment.ranks) for moment in diagnosis.timeline]
    parts = ["none" if part == "origin" else part for part in parts]
    if (cause := diagnosis.cause) and cause.confidence != "unknown":
        quoted = set(map(wording.place, cause.evidence))
        for at, moment in enumerate(diagnosis.timeline):
            if moment.ranks == cause.ranks and wording.place(moment.evidence) in quoted:
                parts[at] = "origin"
                break
    return list(map(sign, parts))


def _timeline(diagnosis: Diagnosis, ranks: RankMap) -> Markup | None:
    steps = [
        tag(
            "li",
            mark,
            tag(
                "p",
                moment.time and tag("span", moment.time, " ", cls="ff-time"),
                tag("b", name_ranks(moment.ranks), ": ") if moment.ranks else None,
                prose(moment.what),
            ),
            quote(moment.evidence),
        )
        for moment, mark in zip(diagnosis.timeline, _signs(diagnosis, ranks), strict=True)
    ]
    return tag("ol", steps, cls="ff-timeline") if steps else None


def _reasons(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """The inferences and notes, each followed by the lines that it rests on."""
    rows = [("because", step.statement) for step in wording.inferences_beyond_chain(diagnosis)]
    if rows and diagnosis.cause and diagnosis.cause.evidence:
        rows.append(("because", _quotes(diagnosis.cause.evidence)))
    for note in diagnosis.notes:
        cited = [each.evidence for each in diagnosis.citations if each.note == note]
        rows.append(("note", join(prose(note), _quotes(cited))))
    return rows


def _finding(finding: Finding) -> Markup:
    rows = [("should read", finding.correction)] if finding.correction else []
    title = tag("b", prose(wording.summary(finding)))
    return tag(
        "div",
        heading(title, badge(finding.severity or finding.confidence), tag("code", finding.id)),
        tag("p", prose(finding.why)),
        _location(finding.location),
        _quotes(finding.evidence),
        definitions(rows + wording.remedies(finding)),
        cls="ff-card",
    )


def _job(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    rows = wording.job_facts(diagnosis.job)
    if diagnosis.job.hosts:
        rows.append(("hosts", wording.hosts_text(diagnosis, _MOST_HOSTS_NAMED)))
    if len(diagnosis.attempts) > 1:
        rows += [
            (
                f"attempt {attempt.number}",
                wording.attempt_result(attempt) + (" (this report)" if attempt.reported else ""),
            )
            for attempt in diagnosis.attempts
        ]
    read = wording.coverage(diagnosis.job)
    return [*rows, ("read", read)] if read else rows


def quote(evidence: Evidence, *, opened: bool = False) -> Markup:
    """A quoted line that opens in place to show its neighbours."""
    own = join(tag("span", line) for line in printable_lines(evidence.text))
    # Its neighbours cannot be numbered: blank lines are left out, and a message may span lines.
    lines = [
        *(_line(None, text) for text in evidence.before),
        _line(evidence.line, tag("mark", own), "ff-line ff-hit"),
        *(_line(None, text) for text in lines_after(evidence)),
    ]
    preview = shorten_end(on_one_line(evidence.text), 160)
    body = tag("div", lines, cls="ff-log")
    return folded(wording.place_and_rank(evidence), preview, body, opened=opened)


def _quotes(evidence: Sequence[Evidence], *, opened: int = 0) -> Markup:
    return join(quote(each, opened=at < opened) for at, each in enumerate(evidence))


def _line(number: int | None, text: str, cls: str = "ff-line") -> Markup:
    shown = str(number or "")
    return tag("div", tag("span", shown, cls="ff-number"), tag("span", text), cls=cls)
