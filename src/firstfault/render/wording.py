"""The phrases that text, Markdown and HTML share, so that all three say the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

from firstfault.model.frames import innermost_user_frame, is_user_code
from firstfault.model.problem import SEVERITIES
from firstfault.model.report import (
    WORKAROUND,
    Anomaly,
    Attempt,
    ChainLink,
    Diagnosis,
    Evidence,
    Finding,
    Findings,
    Frame,
    Inference,
    Job,
    RankGroup,
    Skipped,
    TimelineEntry,
)
from firstfault.model.words import counted, duration, name_hosts, name_ranks, ranges, size

Tone = Literal["bad", "unsure", "good"]

CERTAINTY = {"confirmed": "confirmed", "likely": "likely cause", "unknown": "cause unknown"}
PARTS = {"origin": "first fault", "silent": "silent", "undecided": "undecided", "victim": "victim"}
CHAIN = "from cause to effect"
ALSO_FOUND = "also found in the job's scripts and configs"
T = TypeVar("T")


class Headline(NamedTuple):
    """The first line of a report."""

    label: str
    text: str
    tone: Tone


def headline(diagnosis: Diagnosis) -> Headline:
    cause = diagnosis.cause
    if diagnosis.outcome == "no-failure":
        if count := len(diagnosis.anomalies):
            shown = "an anomaly" if count == 1 else f"{count} anomalies"
            if diagnosis.ended:
                return Headline("no failure", f"the job ended, but with {shown}", "unsure")
            text = f"the input stops before the job's end, with no failure but {shown}"
            return Headline("no verdict", text, "unsure")
        if diagnosis.ended:
            return Headline("no failure", "the job ended, and the input shows no fault", "good")
        text = "the input stops before the job's end, with no failure up to there"
        return Headline("no verdict", text, "unsure")
    text = summary(cause) if cause else "the input does not show why"
    known = cause is not None and cause.confidence != "unknown"
    label = "first fault" if known and diagnosis.outcome == "failed" else diagnosis.outcome
    return Headline(label, text, "bad" if known else "unsure")


def summary(finding: Finding) -> str:
    """The finding's title, with the ranks and hosts that it does not name itself."""
    title = finding.title
    words = f" {title.lower()} ".replace(",", " ").replace(":", " ")
    ranks = finding.ranks
    if ranks and f" {name_ranks(ranks)} ".replace(",", " ") in words:
        ranks = ()
    hosts = tuple(host for host in finding.hosts if host != "localhost")
    if all(f" {host.lower()} " in words for host in hosts):
        hosts = ()
    if not ranks and not hosts:
        return title
    if finding.ranks and not ranks:
        return f"{title} (on {name_hosts(hosts)})"
    return f"{title.rstrip('.')}, on {who(ranks, hosts)}"


def mention(finding: Finding) -> str:
    """A finding that is not the main one, in one line."""
    where = f" ({place(finding.evidence[0])})" if finding.evidence else ""
    return f"{summary(finding)}{where} [{finding.id}]"


def who(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    if ranks and hosts:
        return f"{name_ranks(ranks)} ({name_hosts(hosts)})"
    return name_ranks(ranks) if ranks else name_hosts(hosts)


def group_name(group: RankGroup) -> str:
    return name_ranks(group.ranks) if group.ranks else "unknown ranks"


def is_about_waiting(diagnosis: Diagnosis) -> bool:
    """Whether it matters more where the ranks stand than what they printed."""
    category = diagnosis.cause and diagnosis.cause.category
    return diagnosis.outcome == "stalled" or category in ("desync", "unknown")


def groups_heading(diagnosis: Diagnosis) -> str:
    return "how the ranks ended" if diagnosis.outcome == "failed" else "where the ranks are"


def groups_by_interest(diagnosis: Diagnosis) -> list[RankGroup]:
    """The rank groups with the first fault's first. Silent ranks are next in a hang, else last."""
    order = list(PARTS)
    if not is_about_waiting(diagnosis):
        order.sort(key=lambda part: part == "silent")
    return sorted(diagnosis.rank_groups, key=lambda group: order.index(group.part))


def notable_groups(groups: Sequence[RankGroup]) -> list[RankGroup]:
    """The groups whose stacks tell why the others wait."""
    named = [group for group in groups if group.part in ("origin", "silent")]
    most = max((len(group.ranks) for group in groups), default=0)
    fewer = [group for group in groups if len(group.ranks) < most]
    return named or fewer or list(groups)


def key_frames(stack: Sequence[Frame], most: int) -> list[Frame]:
    """At most `most` frames, outermost first: the user's own, and where the process stands."""
    if most == 1:
        return [innermost_user_frame(stack) or stack[-1]] if stack else []
    own = [frame for frame in stack[:-1] if is_user_code(frame)] or list(stack[:-1])
    return [*own[1 - most :], *stack[-1:]]


def is_named(frame: Frame, group: RankGroup) -> bool:
    """Whether the group's state says already that it stands in this frame."""
    return f"{frame.file.rpartition('/')[2]}:{frame.line})" in group.state


def place(evidence: Evidence) -> str:
    return evidence.file if evidence.line is None else f"{evidence.file}:{evidence.line}"


def place_and_rank(evidence: Evidence) -> str:
    return place(evidence) + ("" if evidence.rank is None else f", rank {evidence.rank}")


def short_path(path: str) -> str:
    """Enough of a long path to tell it from its neighbours."""
    installed = path.rpartition("-packages/")[2]
    if installed != path or len(path) <= 40:
        return installed
    parts = path.split("/")
    return path if len(parts) <= 3 else "/".join(["...", *parts[-2:]])


def frame_text(frame: Frame, *, short: bool = False) -> str:
    where = f"{short_path(frame.file) if short else frame.file}:{frame.line}"
    return f"{where} in {frame.function}" if frame.function else where


def advice(diagnosis: Diagnosis, *, verbose: bool = False) -> list[tuple[str, str]]:
    """What to do, as (label, text), with nothing said twice."""
    cause, steps = diagnosis.cause, list(dict.fromkeys(diagnosis.next_steps))
    if cause is None:
        return [("next", step) for step in steps]
    rows = remedies(cause, confirm=verbose or cause.confirm in steps)
    further = [("next", step) for step in steps if all(step != text for _, text in rows)]
    if cause.confidence == "unknown":  # finding out comes first, and no remedy is a sure fix
        checks = [("next", text) for label, text in rows if label == "confirm"]
        rows = [*checks, *further, *(("try", text) for label, text in rows if label != "confirm")]
    else:
        rows += further
    if verbose or cause.action != "investigate":
        rows.append(("retry", retry_advice(cause)))
    return rows


def remedies(finding: Finding, *, confirm: bool = False) -> list[tuple[str, str]]:
    """A finding's confirmation, fixes and workaround, as (label, text).

    A confirmed finding needs no confirmation, unless `confirm` asks for it.
    """
    rows = [("fix", fix) for fix in finding.fixes if not fix.startswith(WORKAROUND)]
    if finding.confirm and (confirm or finding.confidence != "confirmed"):
        rows.insert(0, ("confirm", finding.confirm))
    if finding.workaround:
        rows.append(("workaround", finding.workaround))
    return rows


def retry_advice(cause: Finding) -> str:
    """A sentence on whether running the job again would help."""
    if cause.action == "exclude-host":
        return f"Only without {name_hosts(cause.hosts) or 'the faulty host'}."
    if cause.action == "fix":
        return "Expect the same failure until this is fixed."
    if cause.action == "retry":
        return "Worth trying."
    return "The input does not tell whether a retry would help."


def open_questions(diagnosis: Diagnosis) -> list[str]:
    """What the input leaves unsettled, for a reader who cannot see the input."""
    cause, job = diagnosis.cause, diagnosis.job
    questions = []
    if cause and cause.confidence == "unknown":
        questions.append("The cause: the input shows the failure, but not what led to it.")
    if cause and cause.confidence == "likely":
        questions.append("The cause is inferred: the input does not state it.")
    if cause and not cause.ranks and not cause.hosts:
        questions.append("The input does not single out a rank or host.")
    if not diagnosis.ended:
        questions.append("How the job ended: the input stops before that.")
    if job.world_size and job.ranks_seen and len(job.ranks_seen) < job.world_size:
        unseen = counted(job.world_size - len(job.ranks_seen), "rank")
        questions.append(f"Nothing in the input could be tied to {unseen} of {job.world_size:,}.")
    return questions


def job_facts(job: Job) -> list[tuple[str, str]]:
    """The job's size, launcher and versions, as (label, text)."""
    shape = [
        counted(job.world_size, "rank") if job.world_size else None,
        counted(len(job.hosts), "host") if job.hosts else None,
        job.launcher,
        job.setting,
        f"{duration(job.seconds)} of output" if job.seconds else None,
    ]
    facts = [
        ("job", ", ".join(filter(None, shape))),
        ("versions", ", ".join(map(" ".join, job.versions.items()))),
    ]
    return [fact for fact in facts if fact[1]]


def hosts_text(diagnosis: Diagnosis, most: int | None) -> str:
    """The job's hosts with their ranks, those where it began first."""
    ranks_of = diagnosis.job.hosts
    blamed = set(diagnosis.cause.hosts if diagnosis.cause else ())
    hosts = [
        f"{host} ({name_ranks(ranks_of[host])})" if ranks_of[host] else host
        for host in sorted(ranks_of, key=lambda host: host not in blamed)
    ]
    return name_hosts(hosts, most or len(hosts))


def moment_text(moment: TimelineEntry) -> str:
    what = f"{name_ranks(moment.ranks)}: {moment.what}" if moment.ranks else moment.what
    return " ".join(filter(None, (moment.time, what, f"({place(moment.evidence)})")))


def inferences_beyond_chain(diagnosis: Diagnosis) -> list[Inference]:
    """The inferences that no link repeats, for a report that shows the chain too."""
    shown = {link.statement for link in diagnosis.chain}
    return [step for step in diagnosis.inferences if step.statement not in shown]


def link_details(link: ChainLink) -> str:
    """A link's strength and, unless its quote shows them, the ranks that its effect befell."""
    is_shown = link.ranks in ((), (link.effect.rank,))
    return link.strength if is_shown else f"{link.strength}; {name_ranks(link.ranks)}"


def link_quotes(link: ChainLink) -> list[tuple[str, Evidence]]:
    """The labelled quotes of a link. One line can show both the cause and its effect."""
    if link.cause == link.effect:
        return [("both", link.cause)]
    return [("cause", link.cause), ("effect", link.effect)]


def footer_text(redacted: bool, *, shortened: bool = False) -> str:
    """The last line of a report that is passed on."""
    hidden = "; user names, e-mail and public addresses are replaced" if redacted else ""
    rest = " `--verbose` shows what was left out." if shortened else ""
    return f"Written by firstfault. Recognised secrets are masked{hidden}.{rest}"


def attempts(diagnosis: Diagnosis, most: int | None) -> str:
    """A sentence on how the other launches in the input ended, in at most `most` ways."""
    ways: dict[str, list[int]] = {}
    for attempt in diagnosis.attempts:
        if not attempt.reported:
            ways.setdefault(attempt.cause_id or attempt_result(attempt), []).append(attempt.number)
    if not ways:
        return ""
    latest = sorted(ways.items(), key=lambda way: way[1][-1])[-(most or len(ways)) :]
    others = "; ".join(f"{ranges(numbers, 3)}: {result}" for result, numbers in latest)
    this = next((each.number for each in diagnosis.attempts if each.reported), "one")
    cut = "...; " if len(latest) < len(ways) else ""
    return f"This is launch {this} of {len(diagnosis.attempts)} ({cut}{others})."


def attempt_result(attempt: Attempt) -> str:
    if attempt.title is None:
        return "no failure seen" if attempt.outcome == "no-failure" else attempt.outcome
    return f"{attempt.title} [{attempt.cause_id}]"


def coverage(job: Job) -> str:
    """What was read, as in `1 file (25 kB), 4 of 4 ranks, 1 host`. Empty if nothing is known."""
    parts = []
    if job.files:
        parts.append(counted(job.files, "file") + (f" ({size(job.bytes)})" if job.bytes else ""))
    if job.world_size and not job.ranks_seen:
        parts.append(f"a job of {counted(job.world_size, 'rank')}")
    elif job.world_size:
        parts.append(f"{len(job.ranks_seen):,} of {counted(job.world_size, 'rank')}")
    elif job.ranks_seen:
        parts.append(counted(len(job.ranks_seen), "rank"))
    if job.hosts:
        parts.append(counted(len(job.hosts), "host"))
    return ", ".join(parts)


def tally(report: Findings) -> str:
    """The counts of findings, passed tests and skipped ones, as one line."""
    severities = Counter(severity(finding) for finding in report.findings)
    found = [counted(severities[name], name) for name in SEVERITIES]
    parts = [", ".join(text for text in found if not text.startswith("0 "))]
    if report.skipped and not report.findings and not report.passed:
        parts = ["nothing could be examined"]
    elif not report.findings:
        parts = ["no problems found" + (" in what could be examined" if report.skipped else "")]
    if report.passed:
        parts.append(f"{len(report.passed)} passed")
    if report.skipped:
        parts.append(f"{len(report.skipped)} skipped")
    return "; ".join(parts)


def severity(finding: Finding) -> str:
    return "anomaly" if isinstance(finding, Anomaly) else finding.severity or "note"


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(severity(found)))


class Truncator:
    """Shows only the first few items of each list, and remembers whether it left any out."""

    def __init__(self, verbose: bool) -> None:
        self.verbose = verbose
        self.shortened = False

    def few(self, items: Sequence[T], most: int) -> Sequence[T]:
        """The first `most` items, or all of them in a verbose report."""
        if self.verbose or len(items) <= most:
            return items
        self.shortened = True
        return items[:most]

    def skipped(self, skipped: Sequence[Skipped], most: int) -> list[tuple[str, str]]:
        """The rows for what was skipped, with a count of those beyond `most`."""
        shown = self.few(skipped, most)
        rows = [("skipped", f"{item.what}: {item.why}") for item in shown]
        if len(shown) < len(skipped):
            rows.append(("skipped", f"and {len(skipped) - len(shown):,} more"))
        return rows
