"""Where things are in a run folder. docs/run-folder.md describes each file."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import NamedTuple

from firstfault.model.errors import InputError
from firstfault.probe.system.files import ATTEMPT, DRAFT

FORMAT = 1
DEFAULT_PARENT = Path("firstfault-runs")
MARKER = "firstfault-run.json"
DIAGNOSIS = "diagnosis.json"
WATCH = "watch.json"
VERDICT = "verdict.json"
BEFORE_STOP = "before-stop.json"
PROBE = "probe.zip"
INDEPENDENT = "independent"  # a claim: the wrappers of this attempt have proved to be separate jobs
LOGS, EXITS, CLAIMS = "logs", "exits", "claims"
STALL, RESTART = "stall", "restart"  # why `run` ended a job


class Exit(NamedTuple):
    """How one wrapper's command ended."""

    status: int
    signal: int | None = None  # one that the wrapper itself got


def is_run_folder(path: Path) -> bool:
    """Whether `firstfault run` made this folder."""
    try:
        return (path / MARKER).is_file()
    except OSError:
        return False


def final_name(name: str) -> str:
    """The name that a file will have once it is written."""
    return draft[1] if (draft := DRAFT.fullmatch(name)) else name


def is_own_in_root(name: str) -> bool:
    """Whether `run` makes a file or an attempt of this name at the top of a run folder."""
    return final_name(name) in (MARKER, DIAGNOSIS) or bool(ATTEMPT.fullmatch(name))


def run_folders_in(path: Path) -> list[Path]:
    """The run folder itself, or the copies of one job's folders from its nodes."""
    if is_run_folder(path):
        return [path]
    try:
        with os.scandir(path) as entries:  # it tells folders from thousands of logs with no stat
            folders = sorted(Path(entry.path) for entry in entries if entry.is_dir())
        found = list(filter(is_run_folder, folders))
    except OSError:
        return []
    hosts = [
        {host_of(log.name.rpartition(".part")[0]) for log in each.glob("*/logs/*.part0.log")}
        for each in found
    ]
    if sum(map(len, hosts)) > len(set().union(*hosts)):
        raise InputError(
            f"{path} holds {len(found)} runs: name one, such as {found[-1]}, "
            "or use `firstfault triage`"
        )
    return found


def attempt_folder(root: Path, number: int) -> Path:
    """The folder of one attempt, counted from 1."""
    return root / f"attempt-{number}"


def attempt_numbers(names: list[str]) -> list[int]:
    """The attempts among the names in a run folder, in order."""
    matches = (ATTEMPT.fullmatch(name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def host_of(name: str) -> str:
    """The host in the name of a wrapper (HOST.PID) or of a node (HOST.TAG)."""
    return name.rpartition(".")[0]


def log_name(wrapper: str, part: int | None) -> str:
    """The file of one part of a wrapper's output.

    Part None is what came after `run` ended the job.
    """
    return f"{wrapper}.after-stop.log" if part is None else f"{wrapper}.part{part}.log"


def log_parts(names: list[str]) -> dict[str, list[int]]:
    """The parts of saved output that each wrapper still has. Every wrapper has a first one."""
    parts: dict[str, list[int]] = {}
    for name in names:
        if match := re.fullmatch(r"(.+\.\d+)\.part(\d{1,9})\.log", name):
            parts.setdefault(match[1], []).append(int(match[2]))
    return {wrapper: sorted(numbers) for wrapper, numbers in parts.items()}


def exit_name(wrapper: str, end: Exit) -> str:
    """The name of the file that records how a wrapper's command ended."""
    return f"{wrapper}.exit{end.status}" + (f".signal{end.signal}" if end.signal else "")


def exits(names: list[str]) -> dict[str, Exit]:
    """Each wrapper's exit, from the names of those files.

    So one listing tells them for any number of nodes.
    """
    pattern = r"(.+\.\d+)\.exit(\d{1,3})(?:\.signal(\d{1,2}))?"
    matches = (re.fullmatch(pattern, name) for name in names)
    return {m[1]: Exit(int(m[2]), int(m[3]) if m[3] else None) for m in matches if m}
