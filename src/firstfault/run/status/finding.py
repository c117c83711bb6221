"""Find the attempt that `status` is asked about."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from firstfault.model.errors import InputError
from firstfault.probe.system.files import LAUNCH, names_in, read_json
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.reader import attempts_in
from firstfault.run.status.silence import changed_at

_DEEPEST = 3  # as in runs/NAME/job-2/task-0


def find_run(given: Path | None, job: str | None) -> Path:
    """The run folder `given`, or else the one under it that has started last."""
    top = given or Path()
    if not os.path.isdir(top):  # noqa: PTH112 - Path.is_dir raises on names that are too long
        why = "a file, and not a run folder" if os.path.exists(top) else "no such folder"  # noqa: PTH110
        raise InputError(f"{top}: {why}")
    if not os.access(top, os.R_OK | os.X_OK):
        raise InputError(f"{top}: permission denied")
    if layout.is_run_folder(top):
        if job is None:
            return top
    elif given is None or os.path.isdir(top / layout.DEFAULT_PARENT):  # noqa: PTH112
        top /= layout.DEFAULT_PARENT
    started = {
        root: changed_at(folders[-1] / LAUNCH)
        for root in _runs_under(top, _DEEPEST)
        if (folders := _attempts(root, layout.attempt_numbers(names_in(root)), job))
    }
    if not started:
        what = "no run" if job is None else f"no run of job {job}"
        raise InputError(f"{what} in {top}: give the folder that `firstfault run` keeps")
    return max(started, key=started.__getitem__)


def last_attempt(root: Path, job: str | None) -> Path:
    """The folder of the run's last attempt, or of the last one that was this job's."""
    if not (folders := _attempts(root, attempts_in(root), job)):
        raise InputError(f"no run of job {job} in {root}")
    # A restart makes its folder a moment before it puts anything there.
    is_opening = folders[1:] and not names_in(folders[-1] / layout.LOGS)
    return folders[-2 if is_opening else -1]


def _runs_under(folder: Path, depth: int) -> Iterator[Path]:
    """The run folders at and below this one. An attempt, with its many files, is not entered."""
    is_run = layout.is_run_folder(folder)
    if is_run:
        yield folder
    for name in names_in(folder) if depth else ():
        if not (is_run and layout.attempt_numbers([name])):
            yield from _runs_under(folder / name, depth - 1)


def _attempts(root: Path, numbers: list[int], job: str | None) -> list[Path]:
    folders = (layout.attempt_folder(root, number) for number in numbers)
    return [folder for folder in folders if job is None or _is_of_job(folder, job)]


def _is_of_job(folder: Path, job: str) -> bool:
    """Whether launch.json names this job. Its key is `slurm-4821.0`, or `pbs-4821.server.0`."""
    launch = read_json(folder / LAUNCH) or {}
    has_key = re.match(rf"[a-z]+-{re.escape(job)}\.", str(launch.get("job"))) is not None
    return has_key or launch.get("array_task") == job
