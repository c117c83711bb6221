"""One process of the job as the monitor knows it: its reports, its timers and its end."""

from __future__ import annotations

import contextlib
import json
import os
import re
import threading
import time
from typing import Any, Callable

from .. import stacks
from ..stacks import Stack
from ..system import processes, py_spy
from .activity import WorkMeter
from .hardware import GpuReadings
from .memory import MemoryHistory
from .rhythm import Frame, RhythmMeter
from .waiting import ThreadLoad, WaitEvidence, awaited

_TWO_HEARTBEATS, _THREE_HEARTBEATS = 0.9, 1.5
_UNRESPONSIVE = 2.5
_SHORT_WAIT = 2.0
_AFTER_WAIT = 3.0  # a failure this soon after a wait belongs to that wait
_CLEAN_UP = 10.0  # the longest that a program takes to unwind after Ctrl-C
_MOST_VISITED, _MOST_FAULT_TEXT = 4096, 1 << 16
_CRASH = "Fatal Python error: "
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_JOINING_CALLS = (*stacks.JOINS, stacks.RENDEZVOUS)


class Timers:
    """The seconds since a process last showed each sign of life. Progress resets them all."""

    def __init__(self) -> None:
        self.since_report = 0.0
        self.since_progress = 0.0  # in a collective
        self.since_line_change = 0.0
        self.since_new_line = 0.0  # one that it has not been at since its last progress
        self.since_return = 0.0  # from a native call
        self._has_progressed = self._has_left_line = False
        self._line: Stack = []
        self._visited: set[int] = set()

    @property
    def is_silent(self) -> bool:
        return self.since_report >= _THREE_HEARTBEATS

    def tick(self, seconds: float, *, is_active: bool) -> None:
        """Let time pass. The line's timers go on after a script's end, as its exit may hang."""
        self.since_line_change += seconds
        self.since_new_line += seconds
        if is_active:
            self.since_report += seconds
            self.since_return += seconds
            self.since_progress = 0.0 if self._has_progressed else self.since_progress + seconds
            self._has_progressed = False

    def note_progress(self) -> None:
        self.since_progress, self._has_progressed = 0.0, True

    def note_movement(self) -> None:
        self.since_line_change = self.since_new_line = self.since_return = 0.0

    def note_stack(self, stack: Stack, *, has_progressed: bool) -> None:
        """Count a change of line only when two reports in a row show it.

        A loop that polls for a lock is caught on another line now and then, but not twice.
        """
        if has_progressed or len(self._visited) > _MOST_VISITED:
            self._visited.clear()
        if has_progressed or (self._has_left_line and stack != self._line):
            self.since_line_change, self._line = 0.0, stack
            if (key := hash(tuple(map(tuple, stack)))) not in self._visited:
                self.since_new_line = 0.0
                self._visited.add(key)
        self._has_left_line = stack != self._line


class OutsideView:
    """The stack of a process that has stopped reporting, from py-spy or from faulthandler."""

    def __init__(self, pid: int, timers: Timers) -> None:
        self._pid, self._timers, self._fault_text = pid, timers, ""
        self.reset()

    def reset(self) -> None:
        self.stack: Stack = []
        self.was_signalled, self._next_spy = False, _THREE_HEARTBEATS

    def spy_if_due(self, program: str, longest_gap: float) -> None:
        """Start py-spy in a thread, at gaps that grow with the silence."""
        silence = self._timers.since_report
        if silence >= self._next_spy:
            self._next_spy = silence + min(silence, longest_gap)
            threading.Thread(target=self._spy, args=(program,), daemon=True).start()

    def _spy(self, program: str) -> None:
        with contextlib.suppress(py_spy.PySpyError, ValueError, LookupError):
            threads = json.loads(py_spy.dump(program, self._pid, timeout=5, tries=1))
            stack = py_spy.working_stack(threads, follows_gil=True)
            if stack and self._timers.is_silent:
                if self.stack not in ([], stack):
                    self._timers.note_movement()
                self.stack = stack

    def send_signal(self, number: int) -> None:
        """Make faulthandler write the stack, once, unless the signal would kill the process."""
        if not self.was_signalled and processes.catches(self._pid, number):
            self.was_signalled = True
            with contextlib.suppress(OSError):
                os.kill(self._pid, number)

    def add_fault_text(self, text: str) -> None:
        self._fault_text = (self._fault_text + text)[-_MOST_FAULT_TEXT:]
        self.stack = _last_stack(self._fault_text)

    def crash(self) -> dict[str, Any]:
        """The first line and the stack of faulthandler's report of a crash; empty with none."""
        _, marker, report = self._fault_text.rpartition(_CRASH)
        report = marker and marker + report
        return {"crash": report.partition("\n")[0], "stack": _last_stack(report)}


def _last_stack(fault_text: str) -> Stack:
    frames = _FRAME.findall(fault_text.rpartition("(most recent call first)")[2])
    return [(file, int(line), function) for file, line, function in reversed(frames)]


class MonitoredProcess:
    """Turns one process's reports into its entry in the node's file.

    The entry's `scene` is the activity of the process. It is frozen when the process fails or ends,
    and before the job is stopped.
    """

    def __init__(self, pid: int, stall: float) -> None:
        self.pid, self.stall = pid, stall
        self.pidfd = processes.open_pidfd(pid)
        self.command = processes.read_proc(pid, "cmdline")
        self.ancestors = processes.ancestors(pid)
        self.oom_counter = processes.oom_counter(pid)
        self.reported: dict[str, Any] = {}  # the probe's state
        self.placed = False  # its claim to a rank has been compared with the others'
        self.stopped = False
        self.ending: dict[str, Any] | None = None
        self.gpu: GpuReadings | None = None
        self.shares_gpu = False
        self.loader: Stack = []  # that of the DataLoader worker which it waits for
        self.loader_line: Frame | None = None  # at which a worker that was never idle mostly stood
        self.timers, self.work, self._load = Timers(), WorkMeter(pid, stall), ThreadLoad(pid)
        self.outside = OutsideView(pid, self.timers)
        self._progressed_at = time.time()
        self._exited_at: float | None = None  # when its exit handlers ran
        self.rhythm, self.memory = RhythmMeter(), MemoryHistory()
        self._unseen = 0  # the collectives that it may have entered since its last report
        self._last_wait: tuple[float, dict[str, Any]] | None = None  # its time and activity
        self._final_activity: dict[str, Any] | None = None
        self._activity_before_stop: dict[str, Any] | None = None

    @property
    def role(self) -> str | None:
        return self.reported.get("role")

    @property
    def rank(self) -> int | None:
        return self.reported.get("rank")

    @property
    def proved(self) -> bool:
        """Whether torch.distributed gave its rank, which otherwise comes from the environment."""
        return bool(self.reported.get("proved"))

    @property
    def failed(self) -> bool:
        return "error" in self.reported or bool(self.ending and self.ending["code"])

    @property
    def active(self) -> bool:
        """Whether its script is still running."""
        return self._final_activity is None

    def update(self, changes: dict[str, Any]) -> None:
        """Take in a report, which holds the fields that have changed."""
        timers, reported, has_progressed = self.timers, self.reported, "progress" in changes
        if self.active and "error" not in changes:
            self._follow_steps(changes)
        if has_progressed and self.active:
            timers.note_progress()
            self._progressed_at, self.work.worked, self.work.wrote = time.time(), None, None
            if "collectives" in changes and "error" not in changes:
                self._last_wait = None
        was_synchronizing = bool(reported.get("sync") and reported.get("cuda"))
        reported.update(changes)
        blocked = reported.get("blocked")
        # A loop that replays CUDA graphs moves no counter, and is always found at the same line.
        has_returned = was_synchronizing and blocked is False
        has_moved = has_progressed or has_returned or "orderly" in changes
        timers.note_stack(self._own_stack, has_progressed=has_moved)
        if has_progressed or blocked is False or (blocked is None and not timers.since_line_change):
            timers.since_return = 0.0
        timers.since_report, self.stopped = 0.0, False
        self.outside.reset()
        if self.active and "error" in changes:
            self._freeze()
        elif self.active and changes.get("orderly"):
            self._final_activity = self._activity()
        if changes.get("orderly"):
            self._exited_at = time.time()

    def _follow_steps(self, changes: dict[str, Any]) -> None:
        """Add a report's steps and samples to the history, with what NCCL and NVML show."""
        now, profile = {**self.reported, **changes}, changes.get("profile")
        if now.get("collectives") and not changes.get("orderly"):
            self._unseen = now["collectives"] - self.reported.get("collectives", 0)
        if profile:
            if profile["phase"] != self.rhythm.phase:
                self.rhythm = RhythmMeter(profile["phase"])
            self.rhythm.take(profile)
            self.rhythm.count(looks=1, inside=int(bool(now.get("inside"))))
        if profile and self.gpu and self.gpu.load and not (self.shares_gpu or self.gpu.is_shared):
            busy, traffic = (percent / 100 for percent in self.gpu.load)
            self.gpu.load = None
            self.rhythm.count(readings=1, busy=busy, traffic=traffic, traffic_squares=traffic**2)

    def tick(self, seconds: float, spy: str | None) -> None:
        """Let time pass, and look from outside at a process that has stopped reporting."""
        timers = self.timers
        timers.tick(seconds, is_active=self.active)
        if not self.active:
            return
        self.work.tick(seconds)
        if timers.is_silent:
            found = processes.stat(self.pid)
            self.stopped = bool(found and found.stopped)
            # Until it imports torch it has no probe thread, so a short silence is normal.
            is_late = self.reported.get("sampling") or timers.since_report >= self.stall / 2
            if spy and self.role == "rank" and (is_late or self.stopped):
                self.outside.spy_if_due(spy, self.stall / 2)
        if self.stopped:  # a job that is suspended as a whole has not stalled when it wakes up
            timers.since_progress = 0.0
            timers.note_movement()
        thread = self.pid if timers.is_silent else self.reported.get("thread")
        is_standing = self.role == "rank" and timers.since_progress >= _TWO_HEARTBEATS
        self._load.tick(seconds, thread if is_standing else None)
        if timers.since_progress >= self.stall / 4 and self.gpu and self.gpu.state == "working":
            self.work.worked = 0.0
        if self.waited >= _SHORT_WAIT or self.stood >= self.stall:
            self._last_wait = time.monotonic(), self._activity()

    def ask_by_signal(self) -> None:
        """Get a silent rank's stack from a job that is lost. The signal cuts a sleep in C short."""
        number = self.reported.get("stack_signal")
        if number and self.active and self.stale and not self.stopped:
            self.outside.send_signal(number)

    def freeze_before_stop(self) -> None:
        """Freeze the activity, since taking the last evidence may block or wake the process."""
        self._activity_before_stop = self._activity()

    @property
    def is_collected(self) -> bool:
        """Whether the last evidence has been taken, or none is to be had."""
        if self.timers.is_silent and not (self._activity_before_stop or {}).get("counters"):
            return not self.stale or not self.outside.was_signalled
        return not self.active or self.role != "rank" or bool(self.reported.get("collected"))

    def end(self, when: float, code: int | None) -> None:
        """Record that the process is gone."""
        exited = {"orderly": self._exited_at is not None, "time": self._exited_at or when}
        self.ending = {"code": code, "seen": True, **exited, **self.outside.crash()}
        if self.active:
            self._freeze()
        if self.pidfd is not None:
            os.close(self.pidfd)

    def _freeze(self) -> None:
        """Keep the activity of a failure, with the wait that came before any clean-up code."""
        self._final_activity = activity = self._activity()
        if not self._last_wait:
            return
        age, earlier = time.monotonic() - self._last_wait[0], self._last_wait[1]
        if self.reported.get("error", {}).get("waited") and age < _AFTER_WAIT:
            for name in ("still", "waited"):
                activity[name] = max(activity[name], earlier[name])
            for name in ("traces", "counters"):
                activity[name] = activity[name] or earlier[name]
        elif self._is_interrupted and age < _CLEAN_UP:
            self._final_activity = earlier

    @property
    def _is_interrupted(self) -> bool:
        """Whether Ctrl-C ended it, or a signal that let no exit handler run."""
        if "error" in self.reported:
            return bool(self.reported["error"]["chain"][-1]["type"] == "KeyboardInterrupt")
        return self.ending is not None and not (self.ending["orderly"] or self.ending["crash"])

    @property
    def _own_stack(self) -> Stack:
        return self.outside.stack or self.reported.get("stack") or []

    @property
    def _stack(self) -> Stack:
        stack = self._own_stack
        return stack + self.loader if stacks.waits_for_loader(stack) else stack

    @property
    def _call(self) -> str | None:
        seen = self.outside.stack
        return stacks.blocking_call(seen) if seen else self.reported.get("call")

    @property
    def _awaited(self) -> str | None:
        if "error" in self.reported and not self._is_interrupted:
            return "ranks" if self.reported["error"]["waited"] else None
        return None if self.stopped else awaited(self._evidence())

    def _evidence(self) -> WaitEvidence:
        reported, gpu = self.reported, self.gpu.state if self.gpu else None
        joined, nccl, cuda = (bool(reported.get(name)) for name in ("joined", "nccl", "cuda"))
        known = WaitEvidence(self._stack, joined, nccl, cuda, thread=self._load.state, gpu=gpu)
        if self.timers.is_silent:  # it has gone on since its last report
            call = None if self.stale and self._call not in _JOINING_CALLS else self._call
            known = known._replace(stack=self.outside.stack, call=call, shares_gpu=self.shares_gpu)
            return known._replace(blocked=True, holds_gil=True)
        names = ("call", "sync", "blocked", "open", "launching", "polls")
        return known._replace(**{name: reported[name] for name in names if name in reported})

    @property
    def is_known_to_wait(self) -> bool:
        """Whether a call or a counter shows its wait. One that is only inferred may be work."""
        return bool(self._awaited and (self._call or self.reported.get("open")))

    @property
    def waited(self) -> float:
        """The seconds for which it has been in its present wait."""
        return self._wait_time if self.active else 0.0

    @property
    def _wait_time(self) -> float:
        still = self.timers.since_progress
        if still < _TWO_HEARTBEATS or not self._awaited:
            return 0.0
        is_polling = self._call in _JOINING_CALLS or self.reported.get("polls")
        return still if is_polling else min(still, self.timers.since_return)

    @property
    def stood(self) -> float:
        """The seconds for which it has stayed at one line or in one loop; 0 if that is not seen."""
        is_seen = self.reported.get("sampling") or self.outside.stack
        return self.timers.since_new_line if is_seen else 0.0

    @property
    def stale(self) -> bool:
        """Whether its stack is only the last that it sent before it stopped reporting."""
        return self.timers.is_silent and not self.outside.stack

    @property
    def condition(self) -> str:
        if self.stopped:
            return "stopped"
        if self._call in _JOINING_CALLS and not self.stale:  # or it may have joined since
            return "joining"
        is_overdue = self.timers.since_report >= _UNRESPONSIVE and self.reported.get("sampling")
        if is_overdue and self._awaited != "gpu":
            return "unresponsive"
        return "running" if self.proved else "starting"

    def _activity(self) -> dict[str, Any]:
        """What the process is doing now, or was doing just before the job was stopped."""
        reported, seen = self.reported, self.outside.stack
        if self._activity_before_stop:
            late = {"stack": seen, "stale": False} if seen else {}
            traces = reported["traces"] if reported.get("collected") else {}
            return {**self._activity_before_stop, **late, "traces": traces}
        is_current = self.stopped or not self.timers.is_silent
        return {
            "condition": self.condition,
            "still": round(self.timers.since_progress, 2),
            "waiting": self._awaited is not None,
            "waited": round(self._wait_time, 2),
            "awaited": self._awaited,
            "stood": round(self.stood, 2),
            "worked": self.work.worked and round(self.work.worked, 2),
            "wrote": self.work.wrote and round(self.work.wrote, 2),
            "call": self._call,
            "stack": self._stack,
            "stale": self.stale,
            "thread": self._load.state,
            "gpu": None if self.shares_gpu else self.gpu and self.gpu.state,
            "counters": (is_current and reported.get("counters")) or [],
            "traces": (is_current and reported.get("traces")) or {},
            "handling": reported.get("handling"),
        }

    def trends(self, index: Callable[[Frame], int]) -> dict[str, Any]:
        """The fields of a rank's entry that tell of its steps and its memory."""
        clock = time.time() - time.monotonic()
        rhythm = self.rhythm.document(index, clock, is_final=not self.active)
        memory = self.memory.document(clock)
        facts = {name: bool(self.reported.get(name)) for name in ("cuda", "timed")}
        capacity = self.gpu.capacity if self.gpu else 0
        return {
            "rhythm": rhythm and {**rhythm, **facts, "loader_line": self.loader_line},
            "memory": memory and {**memory, "gpu_capacity": capacity},
        }

    def history(self) -> dict[str, Any]:
        """Its entry in the node's history."""
        clock = time.time() - time.monotonic()
        series = {"steps": self.rhythm.history(clock), "memory": self.memory.history(clock)}
        return {"rank": self.rank, **series}

    def document(self) -> dict[str, Any]:
        """Its entry in the node's file. docs/run-folder.md describes the fields."""
        reported, activity = self.reported, dict(self._final_activity or self._activity())
        # This stands until its exit is seen, which a scheduler may not leave us the time for.
        leaving = {"code": None, "orderly": True, "time": self._exited_at, "crash": "", "stack": ()}
        if self._exited_at and not self.ending:
            activity["stood"] = round(self.stood, 2)
        return {
            "pid": self.pid,
            **{key: reported.get(key) for key in ("rank", "local_rank", "world_size", "error")},
            "proved": self.proved,
            **({"inspection": {**reported["inspection"]}} if reported.get("inspection") else {}),
            "gpu": self.gpu and self.gpu.number,
            "throttled": self.gpu and self.gpu.throttling,
            "progressed": round(self._progressed_at, 2),
            "scene": activity,
            "pace": {"unseen": self._unseen, "collectives": reported.get("collectives", 0)},
            "ending": self.ending or (self._exited_at and leaving),
        }
