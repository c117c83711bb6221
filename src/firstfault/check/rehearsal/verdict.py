"""Say what a rehearsal shows: an error of the job's own, a gap, or a start-up that passed."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from firstfault import api
from firstfault.catalogue.loader import load
from firstfault.check.rehearsal.doubts import Doubt
from firstfault.check.rehearsal.failure import ScriptFailure, excuses, may_explain
from firstfault.check.rehearsal.rank import FirstRank
from firstfault.check.rehearsal.stage import GOALS, MOST_OUTPUT, STOPS, GuardEvent, RankOutcome
from firstfault.check.results import Results, passed, skipped
from firstfault.decoding import decode
from firstfault.model.frames import innermost_user_frame
from firstfault.model.observations import Observations, Watch
from firstfault.model.report import QUOTE_LIMIT, Evidence, Finding, Frame


def judge(rank: FirstRank, outcome: RankOutcome, timeout: float) -> Results:
    """The results of one rehearsal."""
    doubts = list(rank.doubts)
    if outcome.first("counted") and not rank.is_gpu_count_known:
        why = f"the launch does not give it, so the script was told {rank.gpus}"
        doubts.append(Doubt("numbers", "the number of GPUs", why))
    results = _ending(rank, outcome, doubts, timeout) + Results(skipped=rank.skipped)
    for words in outcome.texts("left-over"):
        results += skipped(f"the arguments `{words}`", "the parser left them to the script")
    if outcome.first("pretended", "counted"):
        results += skipped("the GPUs", "the script was told that it has them, and none was tried")
    for doubt in doubts:
        if doubt.subject not in ("path", "variable"):
            results += skipped(doubt.what, doubt.why)
    return results


def _ending(
    rank: FirstRank, outcome: RankOutcome, doubts: Sequence[Doubt], timeout: float
) -> Results:
    if stop := outcome.first(*STOPS):
        return _stopped(rank, stop, timeout)
    if outcome.log.stat().st_size > MOST_OUTPUT:
        return skipped(f"the rest of {rank.name}", f"it printed over {MOST_OUTPUT >> 20} MB")
    if outcome.status is None:
        return skipped(f"the rest of {rank.name}", _too_slow(timeout))
    if not outcome.events:
        return skipped(rank.name, f"its Python did not start: {_last_line(outcome).text}")
    if outcome.status != 0:
        return _failed(rank, outcome, doubts)
    why = "it ended with status 0 before it joined a group or asked for a device"
    last = _last_line(outcome).text
    return skipped(rank.name, f"{why}; it last printed: {last}" if last else why)


def _stopped(rank: FirstRank, stop: GuardEvent, timeout: float) -> Results:
    frame = _user_frame(stop.frames)
    place = f"{_shown(frame, rank).file}:{frame.line}" if frame else None
    at = f", at {place}" if place else ""
    rest = f"everything from {place} on" if place else f"the rest of {rank.name}"
    if stop.kind in GOALS:
        reached = passed("rehearsal", f"{rank.name} starts without an error, and {stop.what}{at}")
        return reached + skipped(rest, "a rehearsal ends there")
    if stop.kind == "timeout":
        return skipped(rest, _too_slow(timeout))
    return skipped(rest, f"it was about to {stop.what}, which a rehearsal does not allow")


def _too_slow(timeout: float) -> str:
    return f"it had not joined a group or asked for a device after {timeout:g} s; raise --timeout"


def _failed(rank: FirstRank, outcome: RankOutcome, doubts: Sequence[Doubt]) -> Results:
    own = [each for each in outcome.events if each.pid == outcome.events[0].pid]
    starts = [at for at, each in enumerate(own) if each.kind in ("uncaught", "handled")]
    ending = own[starts[-1] :] if starts else own
    chain = [each for each in ending if each.kind == "link"]
    stacks = [each.frames for each in (*chain[:1], *(e for e in ending if e.kind == "exit"))]
    finding = _located(_cause(rank, outcome, ending[0] if starts else None), rank, stacks)
    said, at = finding.evidence[0].text, finding.location
    texts = [*(each.what for each in chain), said, *([] if chain else ["exit"])]
    frames = [frame for each in chain for frame in each.frames]
    failure = ScriptFailure(finding, "\n".join(texts), frames, _code_at(at))
    if excuse := next(excuses(failure, outcome, doubts), None):
        is_in_script = at != rank.launched_at
        rest = f"everything from {at.file}:{at.line} on" if at and is_in_script else rank.name
        return skipped(rest, f"{excuse}: {said}")
    # The compute nodes may well have another view of the network.
    if finding.category == "network" or any(may_explain(doubt, failure) for doubt in doubts):
        finding = replace(finding, severity="warning", confidence="likely")
    return Results(findings=(finding,))


def _cause(rank: FirstRank, outcome: RankOutcome, exception: GuardEvent | None) -> Finding:
    """explain's cause for the script's output, or for the traceback of its last exception.

    The traceback alone is surer, as the output may also hold errors that the script outlived. The
    output says more if the script worded the error itself, or if it came from a child process.
    """
    logs = [outcome.log]
    if exception:
        trace = outcome.log.with_name("traceback.log")
        trace.write_text(exception.what, encoding="utf-8", errors="replace")
        is_whole = exception.kind == "uncaught" and "CalledProcessError" not in exception.what
        logs = [trace] if is_whole else [*logs, trace]
    for log in logs:
        watch = Observations(watch=Watch(ended=True, exit_code=outcome.status))
        cause = api.explain([log], observations=watch).cause
        is_known = cause and cause.evidence and cause.category != "unknown"
        if cause and is_known and (cause.id != "logged-error" or log == logs[-1]):
            return cause
    quote = _last_line(outcome)
    return load()["exit-without-reason"].finding(
        {"code": outcome.status, "script": rank.name},
        variant="rehearsal",
        evidence=[quote._replace(text=quote.text or "(it printed nothing)")],
        confidence="confirmed",
    )


def _located(cause: Finding, rank: FirstRank, stacks: Sequence[Sequence[Frame]]) -> Finding:
    """The cause as an error, with a line of the user's code or else that of the launch."""
    places = map(_user_frame, [[cause.location] if cause.location else [], *stacks])
    location = next(filter(None, places), None)
    quotes = [each._replace(file=f"output of {rank.name}") for each in cause.evidence]
    location = _shown(location, rank) if location else rank.launched_at
    if location:
        linecache.checkcache(location.file)
        source = linecache.getline(location.file, location.line).strip()
        quotes[1:1] = [Evidence(location.file, location.line, source[:QUOTE_LIMIT])] * bool(source)
    return replace(cause, severity="error", location=location, evidence=tuple(quotes), ranks=())


def _code_at(frame: Frame | None) -> str:
    """The frame's line, after the `if` that leads to it."""
    if frame is None:
        return ""
    before, line = (linecache.getline(frame.file, frame.line - back) for back in (1, 0))
    return before + line if before.lstrip().startswith("if ") else line


def _last_line(outcome: RankOutcome) -> Evidence:
    lines = decode(outcome.log.read_bytes()).rstrip().split("\n")
    text, before = lines[-1].strip()[:QUOTE_LIMIT], (line[:QUOTE_LIMIT] for line in lines[-4:-1])
    return Evidence(str(outcome.log), len(lines) if text else None, text, before=tuple(before))


def _user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame in a file of the user's. A dataclass's `__init__` is in `<string>`."""
    return innermost_user_frame([each for each in frames if not each.file.startswith("<")])


def _shown(frame: Frame, rank: FirstRank) -> Frame:
    """The frame, with its file as seen from our own folder."""
    path = (rank.folder / frame.file).resolve()
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return frame._replace(file=str(shown))
