"""`triage`: find the jobs under some folders, explain each, and add the verdicts up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from firstfault import api
from firstfault.catalogue.loader import load
from firstfault.model.errors import InputError
from firstfault.model.report import RECOVERED, Diagnosis, Skipped
from firstfault.model.triage import Triage, TriagedJob
from firstfault.privacy.secrets import mask
from firstfault.read.cores import usable_cores
from firstfault.read.log.clock import STAMP
from firstfault.read.sources.opening import EMPTY
from firstfault.triage.grouping import JobFiles, find_jobs
from firstfault.triage.hosts import LaunchRecord, is_hosts_fault
from firstfault.triage.pool import Died, in_parallel
from firstfault.triage.summary import Examined, summarise

_MOST_WORKERS = 8  # by default: a login node is shared
_MOST_REREADS = 8  # each earlier launch that is looked into costs a pass over the job's files


def survey(
    paths: Sequence[Path],
    causes: Sequence[Path] = (),
    progress: Callable[[str, int, int | None], None] = lambda what, done, total: None,
    *,
    per_folder: bool = False,
    min_faults: int = 2,
    workers: int | None = None,
) -> Triage:
    """The verdict on all jobs under `paths`. Raises `InputError` only if none can be read."""
    catalogue = load(causes)
    passed_over: list[Skipped] = []
    progress("finding jobs", 0, None)
    jobs = find_jobs(paths, passed_over, per_folder=per_folder)
    results = {}
    progress("explaining", 0, len(jobs))
    # The largest first, so that no worker is left alone with a large one at the end.
    by_size = sorted(jobs, key=lambda job: -job.size)
    work = partial(examine, causes=causes)
    workers = workers or min(usable_cores(), _MOST_WORKERS)
    for job, result in in_parallel(work, by_size, workers):
        results[job.name] = (
            _skipped_by_crash(job.name, result) if isinstance(result, Died) else result
        )
        progress("explaining", len(results), len(jobs))
    in_order = [results[job.name] for job in jobs]
    examined = [result for result in in_order if isinstance(result, Examined)]
    skipped = [*(result for result in in_order if isinstance(result, Skipped)), *passed_over]
    if not examined:
        why = f"{skipped[0].what}: {skipped[0].why}" if skipped else "there are no files"
        raise InputError(f"no job could be read: {why}")
    # Each diagnosis is masked already, but the names of jobs and the reasons for skipping are not.
    return mask(summarise(examined, skipped, catalogue, min_faults))


def _skipped_by_crash(name: str, died: Died) -> Skipped:
    status = died.status or 0
    how = f"signal {-status}" if status < 0 else f"status {status}"
    return Skipped(name, f"the process that read it ended with {how}")


def examine(files: JobFiles, causes: Sequence[Path] = ()) -> Examined | Skipped:
    """Explain one job, and keep only what the sums need, since diagnoses would fill memory."""
    try:
        return _examine(files, causes)
    except InputError as error:
        return Skipped(files.name, str(error).removeprefix(f"{files.name}: "))
    except Exception as error:  # a defect that one log brings out must not cost all the others
        return Skipped(files.name, f"firstfault failed on it: {type(error).__name__}: {error}")


def _examine(files: JobFiles, causes: Sequence[Path]) -> Examined:
    diagnosis = api.explain(files.paths, causes=causes, finds_good_run=False)
    cause, job = diagnosis.cause, diagnosis.job
    earlier = tuple(each for each in diagnosis.attempts if each.cause_id and not each.reported)
    launches = [_launch(files.name, diagnosis)]
    # A job that was requeued and then finished still tells of the host that it lost.
    catalogue = load(causes) if earlier else {}
    by_hosts = [each for each in earlier if is_hosts_fault(catalogue.get(each.cause_id or ""))]
    for attempt in by_hosts[-_MOST_REREADS:]:
        try:
            again = api.explain(
                files.paths, attempt=attempt.number, causes=causes, finds_good_run=False
            )
        except InputError:  # a saved diagnosis holds one launch only
            break
        launches.append(_launch(files.name, again))
    triaged = TriagedJob(
        name=files.name,
        paths=files.paths,
        outcome=diagnosis.outcome,
        ended=diagnosis.ended,
        cause_id=cause.id if cause else None,
        confidence=cause.confidence if cause else None,
        ranks=cause.ranks if cause else (),
        hosts=cause.hosts if cause else (),
        world_size=job.world_size,
        seconds=job.seconds,
        recovered=any(each.name == RECOVERED for each in diagnosis.inferences),
        anomalies=tuple(dict.fromkeys(each.id for each in diagnosis.anomalies)),
    )
    # A job with nothing to say on one of its streams is the rule, and no loss.
    skipped = tuple(item for item in diagnosis.skipped if item.why != EMPTY)
    if unread := len(by_hosts[:-_MOST_REREADS]):
        why = f"{unread:,} of its {len(by_hosts):,} earlier host faults were not traced to a host"
        skipped += (Skipped(files.name, why),)
    return Examined(triaged, launches[0].cause, tuple(launches), earlier, skipped)


def _launch(name: str, diagnosis: Diagnosis) -> LaunchRecord:
    cause = diagnosis.cause
    return LaunchRecord(
        job=name,
        cause=cause and replace(cause, evidence=cause.evidence[:1], fixes=()),
        hosts=tuple(diagnosis.job.hosts),
        time=_time_of_fault(diagnosis),
        in_pods=diagnosis.job.setting == "kubernetes",
    )


def _time_of_fault(diagnosis: Diagnosis) -> str | None:
    """The first time stamp of the failure. A scheduler writes it inside its message."""
    if stamped := [moment.time for moment in diagnosis.timeline if moment.time]:
        return stamped[0]
    quotes = diagnosis.cause.evidence if diagnosis.cause else ()
    found = STAMP.search("\n".join(line for each in quotes for line in (each.text, *each.after)))
    return found and found[0]
