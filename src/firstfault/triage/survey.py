"""From folders to the verdict on all their jobs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from firstfault.catalogue.loader import load
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped
from firstfault.model.triage import Triage
from firstfault.read.cores import usable_cores
from firstfault.render.secrets import mask
from firstfault.triage.examine import Examined, examine
from firstfault.triage.grouping import find_jobs
from firstfault.triage.pool import Died, in_parallel
from firstfault.triage.summary import summarise

_MOST_WORKERS = 8  # by default: a login node is shared


def survey(
    paths: Sequence[Path],
    *,
    causes: Sequence[Path] = (),
    per_folder: bool = False,
    min_faults: int = 2,
    workers: int | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Triage:
    """Raises `InputError` only when not one job can be read."""
    catalogue = load(causes)
    passed_over: list[Skipped] = []
    jobs = find_jobs(paths, passed_over, per_folder=per_folder)
    results = {}
    progress(0, len(jobs))
    # The largest first, so that no worker is left alone with a large one at the end.
    by_size = sorted(jobs, key=lambda job: -job.size)
    work = partial(examine, causes=causes)
    workers = workers or min(usable_cores(), _MOST_WORKERS)
    for job, result in in_parallel(work, by_size, workers):
        results[job.name] = _obituary(job.name, result) if isinstance(result, Died) else result
        progress(len(results), len(jobs))
    in_order = [results[job.name] for job in jobs]
    examined = [result for result in in_order if isinstance(result, Examined)]
    skipped = [*(result for result in in_order if isinstance(result, Skipped)), *passed_over]
    if not examined:
        why = f"{skipped[0].what}: {skipped[0].why}" if skipped else "there are no files"
        raise InputError(f"no job could be read: {why}")
    # Each diagnosis is masked already, but the names of jobs and the reasons for skipping are not.
    return mask(summarise(examined, skipped, catalogue, min_faults))


def _obituary(name: str, died: Died) -> Skipped:
    status = died.status or 0
    how = f"signal {-status}" if status < 0 else f"status {status}"
    return Skipped(name, f"the process that read it ended with {how}")
