"""`status`: how a job under `run` is doing now, from its folder alone, which is only read.

The cause and the anomalies are those of the diagnosis that the leading watcher keeps current.
"""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from firstfault.model.errors import InputError
from firstfault.model.report import Diagnosis, Skipped
from firstfault.model.status import JobState, Status
from firstfault.model.words import duration, name_hosts
from firstfault.privacy.secrets import mask
from firstfault.probe.system.files import LAUNCH, read_json
from firstfault.read.run_folder import layout, notes
from firstfault.read.run_folder.attempt import AttemptState, load_attempt
from firstfault.read.saved_reports import load_diagnosis
from firstfault.run.pruning import is_local, is_running
from firstfault.run.status import groups, measures
from firstfault.run.status.finding import find_run, last_attempt
from firstfault.run.status.silence import SILENT, SilenceMeter
from firstfault.run.watcher.tracking import longest_live_wait

# The seconds of silence after which a job has ended. A file system that fails over takes a while.
_GONE, _GONE_FROM_HERE = 120.0, 10.0


class StatusReader:
    """Reads the status of one run, again and again. It follows the job through its restarts."""

    def __init__(self, folder: Path | None, job: str | None = None) -> None:
        self.root, self.job = find_run(folder, job), job
        self.is_over = False  # the last status was the job's last
        self._meter: SilenceMeter | None = None

    def read(self) -> Status:
        """The status now, with secrets masked. Raises `InputError` if the folder is damaged."""
        attempt = last_attempt(self.root, self.job)
        if self._meter is None or self._meter.attempt != attempt:
            self._meter = SilenceMeter(attempt)
        # The verdict is written last, so what is read after it is whole.
        verdict = read_json(attempt / layout.VERDICT)
        state = load_attempt([attempt], brief=True)
        if not state.nodes and (state.skipped or read_json(attempt / LAUNCH) is None):
            damaged = state.skipped[0].what if state.skipped else attempt / LAUNCH
            raise InputError(f"{damaged}: missing, damaged or unreadable")
        restarts = bool(verdict and verdict.get("restart"))
        number = layout.attempt_numbers([attempt.name])[0]
        status = Status("ended", str(self.root), number)
        if state.all_exited and not restarts:
            # Until the verdict, a failed job may yet be restarted.
            self.is_over = verdict is not None or self._meter.age() >= SILENT
            return mask(_filled(status, state, 0.0))
        word, note, silence = _judge_silence(state, self._meter) or _judge(state, restarts)
        self.is_over = word == "ended"
        status = replace(status, state=word, notes=(note,) if note else ())
        return mask(_filled(status, state, silence))


class _Judgement(NamedTuple):
    """The state of a job that has recorded no end."""

    state: JobState
    note: str | None
    silence: float = 0.0  # the seconds for which its files have not changed, if that matters


def _judge(state: AttemptState, restarts: bool) -> _Judgement:
    """The state of a job whose files are current."""
    if restarts:
        return _Judgement("starting", "This attempt has failed, and `run` is starting the next.")
    waited = state.stall_length(
        longest_live_wait(state), has_failed=state.first_failure is not None
    )
    failed = sorted({layout.host_of(name) for name, end in state.exits.items() if end.status})
    note = f"The command has failed on {name_hosts(failed)}." if failed else None
    is_cut_off = state.ranks and not state.heard()
    if waited >= state.stall or state.stopped_for or is_cut_off:
        return _Judgement("stalled", note)
    has_begun = any(each.wait_counters.collectives or each.rhythm for each in state.ranks)
    has_begun = has_begun or measures.step(state) is not None
    return _Judgement("running" if has_begun else "starting", note)


def _judge_silence(state: AttemptState, meter: SilenceMeter) -> _Judgement | None:
    """The state of a job whose files have stopped changing; None if they have not."""
    wrappers = state.logs.keys() - state.exits.keys()
    local = [*filter(is_local, wrappers)]
    is_there = any(map(is_running, local))
    # A container may have our host's name and hide its processes, so their absence is no proof.
    seems_gone = bool(local) and len(local) == len(wrappers) and not is_there
    silence = meter.seconds(wait_until=_GONE_FROM_HERE if seems_gone else 0.0)
    fact = f"Nothing has been written to the folder for {duration(silence)}"
    if not is_there and silence >= (_GONE_FROM_HERE if seems_gone else _GONE):
        why = "`run` was killed or lost its node, unless the job is suspended or cut off"
        return _Judgement("ended", f"{fact}, and no end is recorded: {why}.", silence)
    why = "the job may be killed, suspended, or cut off from the folder"
    if is_there:
        why = "`run` is still there, so the job is suspended or cannot write"
    return _Judgement("stalled", f"{fact}: {why}.", silence) if silence >= SILENT else None


def _filled(status: Status, state: AttemptState, silence: float) -> Status:
    """The status with all that the attempt's files hold."""
    skipped = [*state.skipped]
    saved = _saved_diagnosis(state.folders[0] / layout.DIAGNOSIS, skipped)
    is_halted = status.state in ("stalled", "ended")
    cause = saved.cause if saved and is_halted else None
    diagnosed = saved.rank_groups if saved and cause else ()
    is_current = not silence and status.state != "ended"
    remarks = [notes.silent_nodes(state), notes.still_working(state)]
    if status.state != "starting":
        remarks.append(notes.missing_ranks(state))
    exits = [end.status for end in state.exits.values()]
    return replace(
        status,
        step=measures.step(state),
        seconds_since_progress=None if status.state == "ended" else _still(state, silence),
        speed=measures.speed(state),
        exit_status=max(exits) if state.all_exited else None,
        world_size=state.world_size,
        hosts=len({node.host for node in state.nodes.values()}),
        rank_groups=diagnosed or tuple(groups.by_line(state, is_current=is_current)),
        memory=tuple(measures.memory(state)),
        least_free_memory=measures.least_free_memory(state),
        anomalies=saved.anomalies if saved else (),
        cause=cause,
        notes=(*status.notes, *filter(None, remarks)),
        skipped=tuple(skipped),
    )


def _still(state: AttemptState, silence: float) -> float | None:
    """The seconds since any rank made progress, as its own node counted them."""
    counted = (each.activity.still for each in state.heard() if each.active)
    # Where no rank is attached, new output is the only progress to be seen.
    seconds = min(counted, default=state.output_age) + silence
    return round(seconds, 1) if math.isfinite(seconds) else None


def _saved_diagnosis(path: Path, skipped: list[Skipped]) -> Diagnosis | None:
    try:
        return load_diagnosis(path.read_bytes(), str(path))
    except FileNotFoundError:
        return None
    except (OSError, InputError):
        skipped.append(Skipped(str(path), "damaged or unreadable"))
        return None
