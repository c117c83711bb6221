"""One process of the job, as the monitor knows it."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from .. import stacks
from . import memory, outside, processes

_SILENT = 1.5  # three heartbeats
_UNRESPONSIVE = 2.5
_SHORT_WAIT = 2.0
_AFTERMATH = 3.0  # a failure this soon after a wait belongs to that wait
_MOST_FAULT_TEXT = 1 << 16
_CRASH = "Fatal Python error: "


class Subject:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.pidfd = processes.open_pidfd(pid)
        self.command = processes.read_proc(pid, "cmdline")
        self.ancestors = processes.ancestors(pid)
        self.oom_counter = memory.oom_counter(pid)
        self.said: dict[str, Any] = {}
        self.placed = False  # its claim to a rank has been weighed against the others'
        self.still = 0.0  # seconds since it last made progress
        self.silent = 0.0  # since it was last heard from
        self.rested = 0.0  # since it last made progress or went to another line
        self._resting_stack: object = None
        self._has_strayed = False
        self.stopped = self._has_moved = False
        self.ending: dict[str, Any] | None = None
        self.pace = dict.fromkeys(("samples", "waits", "distinct_waits", "unseen"), 0)
        self._fault_text = ""
        self._outside: stacks.Stack = []  # taken since it fell silent
        self._next_spy, self._signalled = _SILENT, False
        self._last_wait: tuple[float, dict[str, Any]] | None = None
        self._final: dict[str, Any] | None = None
        self._goodbye: float | None = None

    @property
    def role(self) -> str | None:
        return self.said.get("role")

    @property
    def failed(self) -> bool:
        return "error" in self.said or bool(self.ending and self.ending["code"])

    @property
    def active(self) -> bool:
        return self._final is None

    def hear(self, news: dict[str, Any]) -> None:
        if self.active and "error" not in news:
            self._count(news)
        if "progress" in news and self.active:
            self.still, self._has_moved = 0.0, True
        self.said.update(news)
        self._follow(has_progressed="progress" in news)
        self.silent, self.stopped, self._outside = 0.0, False, []
        self._next_spy, self._signalled = _SILENT, False
        if self.active and "error" in news:
            self._freeze()
        elif self.active and news.get("orderly"):
            self._final = self._scene()
        if news.get("orderly"):
            self._goodbye = time.time()

    def _follow(self, *, has_progressed: bool) -> None:
        """A loop that polls for a lock is caught on another line now and then, but not twice."""
        stack = self.said.get("stack")
        if has_progressed or (self._has_strayed and stack != self._resting_stack):
            self.rested, self._resting_stack = 0.0, stack
        self._has_strayed = stack != self._resting_stack

    def _count(self, news: dict[str, Any]) -> None:
        now, pace = {**self.said, **news}, self.pace
        if not now.get("collectives") or news.get("orderly"):
            return
        waits = bool(now.get("open") or now.get("call"))
        pace["samples"] += 1
        pace["waits"] += waits
        pace["distinct_waits"] += waits and "progress" in news
        pace["unseen"] = now["collectives"] - self.said.get("collectives", 0)

    def hear_fault(self, text: str) -> None:
        self._fault_text = (self._fault_text + text)[-_MOST_FAULT_TEXT:]
        self._outside = outside.dumped_stack(self._fault_text)

    def tick(self, seconds: float, spy: str | None, signal_after: float) -> None:
        """Let time pass, and get the stack of one that has fallen silent."""
        self.rested += seconds
        if not self.active:
            return
        self.silent += seconds
        if self.silent >= _SILENT:
            found = processes.stat(self.pid)
            self.stopped = bool(found and found.stopped)
            if self.role == "rank":
                self._look(spy, signal_after)
        # A job that is suspended as a whole has not stalled when it wakes up.
        self.still = 0.0 if self.stopped or self._has_moved else self.still + seconds
        self._has_moved = False
        if self.still >= _SHORT_WAIT and self.waiting:
            self._last_wait = time.monotonic(), self._scene()

    def _look(self, spy: str | None, signal_after: float) -> None:
        if spy and self.silent >= self._next_spy:
            self._next_spy = 2 * self.silent
            self._outside = outside.spy(spy, self.pid) or self._outside
        # The last resort: a signal cuts a sleep in C short, and kills where it is not caught.
        number = self.said.get("stack_signal")
        due = self.silent >= signal_after and not (self._outside or self._signalled or self.stopped)
        if due and number and processes.catches(self.pid, number):
            self._signalled = True
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    def end(self, when: float, code: int | None) -> None:
        crash = self._fault_text.rpartition(_CRASH)
        self.ending = {
            "code": code,
            "orderly": self._goodbye is not None,
            "time": self._goodbye or when,
            "crash": _CRASH + crash[2].partition("\n")[0] if crash[1] else "",
            "stack": outside.dumped_stack(crash[2]) if crash[1] else [],
        }
        if self.active:
            self._freeze()
        if self.pidfd is not None:
            os.close(self.pidfd)

    def _freeze(self) -> None:
        """Keep what it did when it failed: clean-up code may have run since its wait ended."""
        self._final = scene = self._scene()
        if self._last_wait and time.monotonic() - self._last_wait[0] < _AFTERMATH:
            earlier = self._last_wait[1]
            if self.said.get("error", {}).get("waited"):
                scene["still"] = max(scene["still"], earlier["still"])
                scene["groups"] = scene["groups"] or earlier["groups"]

    @property
    def _call(self) -> str | None:
        return stacks.blocking_call(self._outside) if self._outside else self.said.get("call")

    @property
    def waiting(self) -> bool:
        if self._outside and not self.said.get("nccl"):  # fresher than its last report
            return not self.stopped and bool(self._call)
        return not self.stopped and bool(self.said.get("open") or self._call)

    @property
    def waited(self) -> float:
        return self.still if self.active and self.waiting else 0.0

    @property
    def stale(self) -> bool:
        """Whether its stack is only the last that it sent before it fell silent."""
        return self.silent >= _SILENT and not self._outside

    @property
    def condition(self) -> str:
        if self.stopped:
            return "stopped"
        if self._call in (*stacks.JOINS, stacks.RENDEZVOUS) and not self.stale:
            return "joining"
        if self.silent >= _UNRESPONSIVE:  # it may have joined since its last report
            return "unresponsive"
        return "running" if self.said.get("proved") else "starting"

    def _scene(self) -> dict[str, Any]:
        return {
            "condition": self.condition,
            "still": round(self.still, 2),
            "waiting": self.waiting,
            "call": self._call,
            "stack": self._outside or self.said.get("stack") or [],
            "stale": self.stale,
            "groups": self.said.get("groups") or [],
            "handling": self.said.get("handling"),
        }

    def document(self) -> dict[str, Any]:
        said = self.said
        # Until its exit is seen, which a scheduler may not leave us the time for.
        leaving = {"code": None, "orderly": True, "time": self._goodbye, "crash": "", "stack": ()}
        return {
            "pid": self.pid,
            **{key: said.get(key) for key in ("rank", "local_rank", "world_size", "error")},
            "proved": bool(said.get("proved")),
            "scene": dict(self._final or self._scene()),
            "pace": {**self.pace, "collectives": said.get("collectives", 0)},
            "ending": self.ending or (self._goodbye and leaving),
        }
