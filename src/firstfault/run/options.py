"""The values that the wrapper and its watcher share: the options, the job's name, the wrapper."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

# Whether other wrappers belong to the job: its launch rules that out, says so, or does not tell.
Peers = Literal["none", "declared", "possible"]


class RunOptions(NamedTuple):
    """The options of `firstfault run`. Times are in seconds."""

    stall: float = 60.0
    kill_after: float | None = None
    kill_idle: bool = False
    on_stall: str | None = None
    on_failure: str | None = None
    on_failure_timeout: float = 30.0
    termination_message: str | None = None  # the file's path
    exit_by_action: bool = False
    group: int | None = None  # the id of the group that may read the run folder
    restarts: int = 0
    inspect: bool = False
    causes: tuple[str, ...] = ()
    width: int = 100
    colour: bool = False

    @property
    def hands_over(self) -> bool:
        """Whether a hook or a scheduler is to get the verdict."""
        return bool(self.on_failure or self.termination_message or self.exit_by_action)


class JobName(NamedTuple):
    """What a wrapper's command and environment tell of the job that it belongs to."""

    name: str  # of the default folder
    shared: bool  # other wrappers are expected to come up with the same name
    key: str  # the scheduler's job and run, if there is one
    container: str | None = None
    peers: Peers = "possible"
    marks: Mapping[str, str] = {}  # where two wrappers have one of these and differ, so do the jobs
    place: str | None = None  # two wrappers of one job on one host never have the same
    task: str | None = None  # its name among the tasks of srun or mpirun
    is_first: bool = True  # no task number, rank or node rank says that it is a later wrapper
    array_task: str | None = None  # the id that squeue shows for a task of an array, as 4821_3


class WrapperIdentity(NamedTuple):
    """One wrapper, that is one `firstfault run`, with the run folder and attempt that it is in."""

    root: str
    attempt: int
    wrapper: str
    earlier: Sequence[int] = ()  # the attempts that this wrapper has restarted
    own_folder: str | None = None  # set if the others here may prove to be other jobs
