"""What one attempt tells of the job itself, and of a log that shows no failure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from firstfault.model.events import Raised
from firstfault.model.report import Citation, Job
from firstfault.reason.graph import Graph
from firstfault.reason.history import Histories, ranks_of
from firstfault.reason.order import span

LAST_LINE = " Its last line: "  # in a note, before the quote


def describe_job(histories: Histories, blamed: Iterable[int]) -> Job:
    """The job's ranks, hosts, versions and length, as far as the attempt shows them."""
    table, observed = histories.ranks, histories.observations
    hosts: dict[str, list[int]] = defaultdict(list)
    for rank in sorted(table.host_of):
        hosts[table.host_of[rank]].append(rank)
    info_lines = histories.info_lines()
    for name in {info.process.host for info in info_lines}:
        if host := table.host_name(name):
            hosts.setdefault(host, [])
    versions = {info.version.package: info.version.number for info in info_lines if info.version}
    return Job(
        world_size=table.world_size,
        hosts={host: tuple(hosts[host]) for host in sorted(hosts)},
        ranks_seen=tuple(sorted({*table.known, *blamed, *ranks_of(histories.events)})),
        versions={**versions, **observed.versions},
        setting=setting_of(histories),
        launcher=table.properties.get("launcher"),
        seconds=_seconds(histories),
    )


def setting_of(histories: Histories) -> str | None:
    """What the job runs under, such as "slurm"."""
    named = any(section.log.launch and section.log.launch.job for section in histories.sections)
    stated = histories.observations.setting or histories.ranks.properties.get("setting")
    return stated or ("slurm" if named else None)


def _seconds(histories: Histories) -> float | None:
    times = []
    for section in histories.sections:
        log = section.log
        times += [event.time for event in section.events] if log.end.offset else []
        times += [log.first_time] if section.start.offset == 0 else []
        times += [log.last_time] if section.reaches_end else []
    known = {time for time in times if time is not None}
    years = ((section.log.last_stamp or "")[:5] for section in histories.sections)
    is_leap_year = any(
        year[:4].isdigit() and year[4:] in "-/" and int(year[:4]) % 4 == 0 for year in years
    )
    return span(known, is_leap_year=is_leap_year) if len(known) > 1 else None


def notes_without_failure(graph: Graph, ended: bool) -> Iterator[str | Citation]:
    """What a reader might take for a failure, and where the output stops."""
    histories = graph.histories
    raised = [each for each in (*histories.survived, *histories.events) if isinstance(each, Raised)]
    if graph.finish:
        text = "The job said here that its work was done, before any of its errors."
        yield Citation(text, graph.finish.evidence())
    elif raised := [each for each in raised if each.frames] or raised:
        first = raised[0]
        count = f"{len(raised)} exceptions, the first" if len(raised) > 1 else "an exception"
        text = f"No failure followed {count} at {first.file}:{first.line} ({first.exception})."
        yield Citation(text, first.evidence())
    logs = [section.log for section in histories.sections if section.log.last_line]
    if not ended and logs and not histories.observations.watch:
        log = max(logs, key=lambda log: (log.last_time or 0, log.end.offset))
        assert log.last_line
        when = f", last time stamp {log.last_stamp}" if log.last_stamp else ""
        words = log.last_line.text[:160]
        quote = f"{LAST_LINE}`{words}`" if any(map(str.isalpha, words)) else ""
        where = f"{log.name}:{log.last_line.line}{when}"
        text = f"The output stops at {where}, with no error and no sign of an end.{quote}"
        yield Citation(text, log.last_line)
