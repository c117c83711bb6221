"""A job's status as text of one screen, and as Markdown."""

from __future__ import annotations

import shlex

from firstfault.model.status import MemoryUse, Status
from firstfault.model.words import counted, duration, short_time, size
from firstfault.render import wording
from firstfault.render.markdown import MarkdownBuilder, inline
from firstfault.render.text import TextBuilder
from firstfault.render.wording import Tone, Truncator

_MOST_GROUPS = 6
_AT_ITS_BEST = 0.97  # of the best rate; the rest is noise
_HOLDERS = {"rank": "a rank holds", "workers": "a rank's loader workers hold", "gpu": "a GPU holds"}
Rows = list[tuple[str, str]]


def as_text(
    status: Status, *, verbose: bool = False, width: int = 100, colour: bool = False
) -> str:
    page = TextBuilder(width, colour, verbose)
    rows = _measures(status)
    column = max(map(len, [status.state, *(label for label, _ in rows)])) + 2
    page.field(
        f"{status.state}:", _job(status), column=column, label_style=_tone(status), style="strong"
    )
    for (label, text), (above, _) in zip(rows, [("", ""), *rows], strict=False):
        page.field("" if label == above else f"{label}:", text, column=column)
    page.gap()
    if groups := _groups(status, page):
        page.paragraph("the ranks", "label")
    column = max((len(name) for name, _ in groups if page.fits(len(name) + 4)), default=0) + 2
    for name, text in groups:
        page.field(f"{name} ", text, column=column, indent=2, label_style="strong")
    page.gap()
    page.fields(_remarks(status, page))
    return str(page)


def as_markdown(status: Status, *, verbose: bool = False, redacted: bool = False) -> str:
    page = MarkdownBuilder(verbose)
    page.heading(f"{status.state.capitalize()}: {inline(_job(status))}", 2)
    page.labelled(_measures(status))
    if groups := _groups(status, page):
        page.table(("Ranks", "State"), ((name, inline(text)) for name, text in groups))
    page.labelled(_remarks(status, page))
    page.paragraph(wording.footer_text(redacted, shortened=page.shortened))
    return str(page)


def _job(status: Status) -> str:
    text = f"{status.folder}, attempt {status.attempt}"
    if status.world_size:
        text += f" ({counted(status.world_size, 'rank')} on {counted(status.hosts, 'host')})"
    return text if status.exit_status is None else f"{text}, with status {status.exit_status}"


def _tone(status: Status) -> Tone:
    if status.state == "stalled" or status.cause or status.exit_status:
        return "bad"
    is_well = status.state == "running" or status.exit_status == 0
    return "good" if is_well and not status.anomalies else "unsure"


def _measures(status: Status) -> Rows:
    since, free = status.seconds_since_progress, status.least_free_memory
    memory = [*map(_memory, status.memory)]
    if free:
        memory.append(f"{free.host} has {size(free.free)} of {size(free.limit)} free")
        memory[-1] += ", the least of any host" * (status.hosts > 1)
    rows = [
        ("step", "" if status.step is None else f"{status.step:,}"),
        ("speed", _speed(status)),
        ("progress", "" if since is None else f"last seen {duration(since)} ago"),
        *(("memory", text) for text in memory),
    ]
    return [row for row in rows if row[1]]


def _speed(status: Status) -> str:
    if (speed := status.speed) is None:
        return ""
    text = f"{short_time(speed.seconds)} a {speed.unit}"
    if status.state != "running":
        text += " when it last moved"
    if speed.best_seconds >= _AT_ITS_BEST * speed.seconds:
        return f"{text}, which is the job's best"
    share = speed.best_seconds / speed.seconds
    return f"{text}, which is {share:.0%} of its best rate ({short_time(speed.best_seconds)})"


def _memory(use: MemoryUse) -> str:
    text = f"{_HOLDERS[use.holder]} {size(use.median)}"
    text += f" of {size(use.limit)}" if use.limit else ""
    return text + f" (rank {use.rank}: {size(use.most)})" * (use.most > 1.05 * use.median)


def _groups(status: Status, page: Truncator) -> Rows:
    """The first groups, with the ranks that are blamed before all others."""
    groups = sorted(status.rank_groups, key=lambda group: group.part != "origin")
    rows = [(wording.group_name(each), each.state) for each in page.few(groups, _MOST_GROUPS)]
    if rest := groups[len(rows) :]:
        ranks = counted(sum(len(group.ranks) for group in rest), "more rank")
        rows.append((ranks, f"in {counted(len(rest), 'other state')}"))
    return rows


def _remarks(status: Status, page: Truncator) -> Rows:
    rows = []
    if cause := status.cause:
        rows.append((wording.CERTAINTY[cause.confidence], f"{wording.summary(cause)} [{cause.id}]"))
    for anomaly in status.anomalies:
        facts = "".join(f": {quote.text}" for quote in anomaly.evidence[:1])
        rows.append(("anomaly", f"{wording.summary(anomaly)} [{anomaly.id}]{facts}"))
    is_more_to_say = bool(rows) or _tone(status) == "bad"
    rows += [("note", note) for note in status.notes]
    rows += page.skipped(status.skipped, 3)
    if is_more_to_say:
        command = f"firstfault explain {shlex.quote(status.folder)} --attempt {status.attempt}"
        rows.append(("next", f"`{command}` gives the evidence and the fix."))
    return rows
