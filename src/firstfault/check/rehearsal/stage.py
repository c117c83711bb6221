"""Run rank 0 under the guard, and collect what happened."""

from __future__ import annotations

import ast
import os
import shutil
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from firstfault.check.rehearsal.keeper import run_kept
from firstfault.check.rehearsal.rank import FirstRank
from firstfault.launch.commands.options import word_set
from firstfault.launch.commands.wrappers import MPI, REMOTE
from firstfault.launch.recognise import SHELL_SUFFIXES
from firstfault.model.report import Frame
from firstfault.probe.stacks import INSTALLED
from firstfault.probe.system.processes import descendants

GUARD = "_firstfault_guard"
MOST_OUTPUT = 64 << 20
# The kinds of event at which the guard ends the script. The first three end a whole start-up.
GOALS = ("join", "device", "training")
STOPS = (*GOALS, "refused", "timeout")
_STARTERS = word_set(
    """srun sbatch salloc scancel scontrol qsub bsub scp rsync kubectl sky ray torchrun deepspeed
    accelerate horovodrun"""
).union(MPI, REMOTE)
_TIME_IS_UP = signal.SIGRTMAX - 1
_GRACE_SECONDS = 0.3  # for the guard to record where the script is, or how it failed


class GuardEvent(NamedTuple):
    """Something that the guard saw in the script, or in a Python that the script started."""

    kind: str
    pid: int
    what: str
    frames: tuple[Frame, ...]  # outermost first


class RankOutcome(NamedTuple):
    """How a rehearsal ended. `status` is None if time or room for output ran out."""

    status: int | None
    events: list[GuardEvent]
    log: Path

    def first(self, *kinds: str) -> GuardEvent | None:
        return next((each for each in self.events if each.kind in kinds), None)

    def texts(self, kind: str) -> list[str]:
        return list(dict.fromkeys(each.what for each in self.events if each.kind == kind))


def run_rank(
    rank: FirstRank, scratch: Path, deadline: float, meanwhile: Callable[[], object]
) -> RankOutcome:
    """Run the rank until the guard stops it, it ends, or `deadline` on the monotonic clock.

    `meanwhile` is called once, when the rank has been started.
    """
    log, journal = scratch / "rank.log", scratch / "events"
    log.touch()
    journal.touch()
    command = [*rank.python, str(_install_guard(rank, scratch, journal))]
    events: list[GuardEvent] = []
    unfinished = ""
    asked_at: float | None = None
    failed_at: float | None = None
    with journal.open() as lines, _folders_made(rank.new_folders):

        def read_events() -> None:
            nonlocal unfinished
            *whole, unfinished = (unfinished + lines.read()).split("\n")
            for kind, pid, what, frames in map(ast.literal_eval, whole):
                events.append(GuardEvent(kind, pid, what, tuple(map(Frame._make, frames))))

        def is_over() -> bool:
            nonlocal asked_at, failed_at
            read_events()
            now = time.monotonic()
            if events and asked_at is None and now > deadline:
                asked_at = now
                # A Python in a PID namespace of its own gives an id that is another's here.
                if events[0].pid in descendants([os.getpid()]):
                    with suppress(OSError):
                        os.kill(events[0].pid, _TIME_IS_UP)
            # Other threads may keep a script alive after its main one has failed.
            if any(each.kind == "uncaught" and each.pid == events[0].pid for each in events):
                failed_at = failed_at or now
            return (
                now > min(deadline, failed_at or deadline) + _GRACE_SECONDS
                or any(each.kind in STOPS for each in events)
                or log.stat().st_size > MOST_OUTPUT
            )

        status = run_kept(command, rank.environment, rank.folder, log, is_over, meanwhile)
        read_events()
    return RankOutcome(1 if failed_at else None if asked_at else status, events, log)


@contextmanager
def _folders_made(folders: Sequence[Path]) -> Iterator[None]:
    """Make the folders, and afterwards remove those of them that are new and still empty."""
    made = []
    for path in (each for folder in folders for each in (*reversed(folder.parents), folder)):
        with suppress(OSError):
            path.mkdir()
            made.append(path)
    try:
        yield
    finally:
        for path in reversed(made):
            with suppress(OSError):
                path.rmdir()


def _install_guard(rank: FirstRank, scratch: Path, journal: Path) -> Path:
    """Copy the guard and its settings to `scratch`, and return the file that starts the script."""
    packages = scratch / "site-packages"  # by this name, its frames never pass for the user's code
    guard = packages / GUARD
    guard.mkdir(parents=True)
    for file in Path(__file__).with_name("guard").glob("*.py"):
        shutil.copyfile(file, (packages if file.stem == "sitecustomize" else guard) / file.name)
    settings = {
        "arguments": list(rank.arguments),
        "is_legacy_launch": rank.is_legacy_launch,
        # A rehearsal must not show up as a run in the user's dashboard.
        "variables": {**rank.variables, "WANDB_MODE": "disabled"},
        "gpus": rank.gpus,
        "hosts": sorted(rank.hosts),
        "ports": sorted(rank.ports),
        "folder": str(rank.folder),
        "events": str(journal),
        "signal": int(_TIME_IS_UP),
        "installed": INSTALLED,
        "starters": sorted(_STARTERS),
        "shell_suffixes": SHELL_SUFFIXES,
    }
    (packages / "settings").write_text(ascii(settings))
    return guard / "start.py"
