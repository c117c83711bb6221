"""The watcher's entry point, and the election of the one watcher that leads the whole job."""

from __future__ import annotations

import gc
import json
import os
import sys
import threading
import time
from typing import TYPE_CHECKING, Any

from firstfault.probe.system import processes
from firstfault.probe.system.files import names_in
from firstfault.read.run_folder import layout
from firstfault.run.control_pipe import send, warn
from firstfault.run.folder import LONGEST_LEADER_SILENCE, AttemptFolder, pause
from firstfault.run.options import RunOptions, WrapperIdentity

# The leader and the conclusion are imported when needed: every node starts a watcher beside its
# ranks, often from a shared disk, and all but one of them only follow.
if TYPE_CHECKING:
    from firstfault.run.watcher.leader import LeadingWatcher

OBJECTS_BETWEEN_COLLECTIONS = 200_000  # a large job's state is a million objects, with no cycles
_SHORTEST_LEADER_SILENCE = 8.0
_POLL, _LEADER_POLL, _AFTER_AN_ERROR = 0.5, 0.25, 1.0
_CALM_POLL = 1.0
_AFTER_SUSPENSION = 5.0  # for the ranks to move again, and for their nodes to say so
_orphaned = threading.Event()  # our wrapper has been killed


def main() -> None:
    """Do the task in the wrapper's first message: "watch" the job, or "conclude" the attempt."""
    processes.ignore_job_signals()  # the wrapper decides when we end
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    config = json.loads(sys.stdin.buffer.readline())
    attempt = AttemptFolder(WrapperIdentity(*config["identity"]), RunOptions(**config["options"]))
    follower = threading.Thread(target=_follow_wrapper, args=(attempt, config["task"]), daemon=True)
    follower.start()
    try:
        if config["task"] == "conclude":
            from firstfault.run.watcher.conclusion import conclude

            conclude(attempt, layout.Exit(config["status"], config["signal"]), config["pid"])
            send(finished=True)
        elif (reason := _watch(attempt)) is not None:
            _stop_job(attempt, reason)
        if _orphaned.is_set():
            follower.join()
    except Exception as error:
        warn(f"the analysis failed, which does not affect the job: {error!r}")
    os._exit(0)


def _follow_wrapper(attempt: AttemptFolder, task: str) -> None:
    """Exit when our input ends, which means that the wrapper was killed: else it kills us first."""
    try:
        while os.read(0, 1024):
            pass
        _orphaned.set()
        if task == "watch":
            from firstfault.run.watcher.conclusion import record_killing

            record_killing(attempt)
    finally:
        os._exit(0)


def _watch(attempt: AttemptFolder) -> str | None:
    """Lead or follow until the job is to be ended, and return why. None if the wrapper has gone."""
    election, leader, has_failed = _Election(attempt), None, False
    while (reason := attempt.stop_reason()) is None:
        _wait_while_suspended()
        if _orphaned.is_set():
            return None
        if leader is None:
            leader = election.poll()
            continue
        try:
            leader.step()
        except Exception as error:  # the file system may come back, and --kill-after must hold
            if not has_failed:
                warn(f"the analysis failed, and will be tried again: {error!r}")
            has_failed = True
            time.sleep(0.0 if leader.has_stopped_job else _AFTER_AN_ERROR)
        if leader.has_stopped_job:
            return layout.STALL
        if leader.is_replaced:
            election, leader = _Election(attempt), None
        time.sleep(_CALM_POLL if leader and leader.is_calm else _LEADER_POLL)
    return reason


class _Election:
    """Follows the leader's heartbeat, and claims the next term if it is absent or has stopped."""

    def __init__(self, attempt: AttemptFolder) -> None:
        self._attempt, self._since = attempt, time.monotonic()
        self._heartbeat: dict[str, Any] = {}
        longest = max(attempt.options.stall / 3, _SHORTEST_LEADER_SILENCE)
        self._timeout = min(longest, LONGEST_LEADER_SILENCE)

    def poll(self) -> LeadingWatcher | None:
        """The new leader, if this watcher has become it. Otherwise it pauses, and returns None."""
        attempt, heartbeat = self._attempt, self._attempt.heartbeat()
        if heartbeat != self._heartbeat:
            self._heartbeat, self._since = heartbeat, time.monotonic()
        is_overdue = time.monotonic() - self._since > self._timeout
        if is_overdue or not heartbeat or heartbeat.get("resigned"):
            term = (self._latest_term() if is_overdue else int(heartbeat.get("term", 0))) + 1
            if attempt.claim(f"lead-{term}"):
                from firstfault.run.watcher.leader import LeadingWatcher

                return LeadingWatcher(attempt, term, heartbeat)
            if is_overdue:
                self._since = time.monotonic()
        pause(int(heartbeat.get("wrappers", 1)), _POLL)
        return None

    def _latest_term(self) -> int:
        names = names_in(self._attempt.path / layout.CLAIMS)
        return max((int(name[5:]) for name in names if name.startswith("lead-")), default=0)


def _stop_job(attempt: AttemptFolder, reason: str) -> None:
    # All wrappers close their logs first: one node's end would show in another's as a lost peer.
    send(cut=True)
    if (wrappers := len(attempt.wrappers())) > 1:
        pause(2 * wrappers, 2 * _POLL)
    send(stop=reason)


def _wait_while_suspended() -> None:
    """Wait out a Ctrl-Z, after which ranks that still run may wait for their stopped launcher."""
    was_suspended = False
    while (wrapper := processes.stat(os.getppid())) and wrapper.state == "T":
        was_suspended = True
        time.sleep(_POLL)
    if was_suspended:
        time.sleep(_AFTER_SUSPENSION)
