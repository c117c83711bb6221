"""Work out the state that one process reports at each heartbeat."""

from __future__ import annotations

import os
import sys
import time
from collections import deque
from contextlib import suppress
from types import FrameType
from typing import Any

from . import collectives, environment, profiler, stacks, threads

_LAUNCHERS = frozenset(
    {
        *("torchrun", "torch.distributed.run", "torch.distributed.launch", "ft_launcher"),
        *("accelerate", "accelerate-launch", "accelerate.commands.launch"),
        *("deepspeed", "ds", "deepspeed.launcher.launch", "firstfault"),
    }
)
_DUMP_AFTER = 1.5  # seconds without progress
_DUMP_SHARE = 0.002  # of the time, at most, unless a stall is near
_DUMP_AHEAD = 1.5  # so that the entries are there when the wait becomes a stall
_LARGEST_JOB_DUMPED = 2048  # ranks. Each adds about 10 kB to the folder
_LONGEST_GAP = 2.0  # a longer gap means that the whole process was suspended
_LONGEST_BATCH = 10.0
_LEAST_WORKER_SAMPLES, _MOST_WORKER_SAMPLES = 3, 30


class Observer:
    """Keeps `state`, the process's role, rank, stack, counters and error, up to date.

    Only `collect` makes a CUDA call, or holds the GIL for more than a moment.
    """

    def __init__(self, thread: int, stall: float, *, inherited: bool) -> None:
        self.stall = stall
        rank, local_rank, world_size = (None, None, None) if inherited else environment.identity()
        role = None if inherited else "rank" if environment.names_a_rank() else "other"
        self.state: dict[str, Any] = {
            "role": "launcher" if role and _started_as_launcher() else role,
            "rank": rank,
            "local_rank": local_rank,
            "world_size": world_size,
            "setting": environment.setting(),
            "proved": False,
            "joined": False,
            "progress": 0,
            "traces": {},
        }
        self._sampler = threads.Sampler(thread)
        self._main_check = threads.MainThreadCheck()
        self._counters = collectives.GroupCounters()
        self._loader = LoaderWorker(stall)
        self.profiler = profiler.Profiler(self._sampler)
        self._signature: object = None
        self._since_progress = 0.0
        self._last = time.monotonic()
        self._next_dump = 0.0

    def sample(self) -> None:
        """Update the state from the threads' stacks and the groups' counters."""
        state = self.state
        error = stacks.uncaught()
        if error is not None or "error" in state:
            if error is not None and "error" not in state:
                self._record_error(error)
            return
        sample = self._sampler.sample()
        if state["role"] in (None, "worker") and stacks.in_loader_worker(sample.stack):
            state.update(
                self._loader.describe(self._sampler.main_frame(), sample.stack, time.monotonic())
            )
            return
        call = stacks.blocking_call(sample.stack)
        if not state["joined"]:
            self._identify(sample.stack, call)
        if not state["role"]:
            return
        # A loop over one line is told from one long call only where the counters do not move.
        is_checked = sample.holds_up_main and state["joined"] and self._since_progress > 0
        has_run = self._main_check.has_run() if is_checked else None
        state.update(
            stack=sample.stack,
            call=call,
            blocked=None if has_run is None else not has_run,
            sync=sample.sync,
            polls=sample.polls,
            thread=threads.native_id(sample.thread),
        )
        self._measure(call)
        self._report_steps()
        if self._since_progress >= _DUMP_AFTER:
            error = stacks.being_handled(sample.thread)
            state["handling"] = None if error is None else _describe_once(error, state["handling"])

    def collect(self) -> None:
        """Read NCCL's recorder entries, which is a risk, from a job that is about to be ended."""
        state = self.state
        state["collected"] = True
        # With blocking waits no entry is ever retired, and they point at events that are gone.
        is_readable = state.get("nccl") and state["blind_spot"] != "blocking-wait"
        if is_readable and (state["world_size"] or 0) <= _LARGEST_JOB_DUMPED:
            self._keep_trace("nccl", collectives.nccl_trace())

    def record_exit(self) -> None:
        """Update the state at an orderly exit, which may precede the first sample after joining."""
        state = self.state
        if not state["joined"]:
            self._identify([], None)
        if state["role"]:
            self._measure(None)
            self._report_steps()
            state.update(stack=[], call=None, sync=None, open=False)

    def _report_steps(self) -> None:
        if self.state["role"] == "rank":
            self.state["profile"] = self.profiler.report(*self._counters.pace())
            self.state["children"] = profiler.child_processes()

    def _identify(self, stack: stacks.Stack, call: str | None) -> None:
        """Find the process's role and rank, until torch.distributed has given them."""
        state = self.state
        member = collectives.membership()
        frame = (
            self._sampler.main_frame() if call == stacks.INIT or stacks.is_spawned(stack) else None
        )
        if member or call == stacks.INIT:
            rank, local_rank, size = environment.identity()
            given = member or [
                stacks.number_in(frame, "distributed_c10d.py", stacks.INIT, name)
                for name in ("rank", "world_size")
            ]
            index = stacks.spawn_index(frame)
            state.update(
                role="rank",
                proved=True,
                joined=bool(member),
                rank=rank if given[0] is None else given[0],
                local_rank=local_rank if index is None else index,
                world_size=given[1] or size,
                versions=collectives.versions(),
                ras_address=os.environ.get("NCCL_RAS_ADDR"),
            )
        elif state["proved"]:
            return
        elif state["role"] != "rank" and stacks.is_spawned(stack):
            state.update(role="rank", local_rank=stacks.spawn_index(frame))
        elif state["role"] and stacks.is_launcher(stack):
            state["role"] = "launcher"

    def _measure(self, call: str | None) -> None:
        """Count progress. While there is none, add the counters and Gloo's entries to the state."""
        state, counters, now = self.state, self._counters, time.monotonic()
        has_moved = False
        if state["joined"] and call != "destroy_process_group":
            with suppress(Exception):  # a group may be half made, or half gone
                has_moved = counters.update(is_blocked=bool(state.get("blocked")))
        state.update(
            nccl=state.get("nccl") or any("nccl" in each.kind for each in counters.backends),
            blind_spot=counters.blind_spot() if counters.backends else state.get("blind_spot"),
            cuda=collectives.uses_cuda(),
            visible_gpus=os.environ.get("CUDA_VISIBLE_DEVICES"),
        )
        # Before it joins, a rank that is still importing from a slow file system is not stuck.
        signature = call, None if state["proved"] or call else len(sys.modules)
        self._since_progress += min(now - self._last, _LONGEST_GAP)
        self._last = now
        if has_moved or signature != self._signature:
            self._signature, self._since_progress = signature, 0.0
            state.update(
                progress=state["progress"] + 1,
                collectives=sum(counters.entered.values()),
                open=counters.is_open(),
                inside=counters.is_inside(),
                timed=counters.is_timed(),
                launching=counters.is_launching(),
                blocked=None,
                counters=[],
                traces={},
                handling=None,
            )
            return
        state["counters"] = state.get("counters") or counters.rows()
        uses_gloo = any(kind == "gloo" for kind, _ in counters.status)
        is_due = self._since_progress >= _DUMP_AFTER and now >= self._next_dump
        is_near = self._since_progress >= self.stall - _DUMP_AHEAD
        if uses_gloo and not state["traces"] and (is_due or is_near):
            self._read_gloo()
            self._next_dump = now + (time.monotonic() - now) / _DUMP_SHARE

    def _read_gloo(self) -> None:
        state, trace = self.state, None
        with suppress(Exception):
            trace = collectives.gloo_trace()
        self._keep_trace("gloo", trace)
        if trace:  # Gloo's threads finish out of order, so its counters were only a hint
            is_open = not all(entry["retired"] for entry in trace["entries"])
            state["open"] = is_open or self._counters.is_open("nccl")

    def _keep_trace(self, name: str, trace: dict[str, Any] | None) -> None:
        described = trace and {**trace, "groups": self._counters.described}
        self.state["traces"] = {**self.state["traces"], name: described}

    def _record_error(self, error: BaseException) -> None:
        """Record an uncaught exception: where it was raised, and whether it ended a wait."""
        state, chain = self.state, stacks.describe(error)
        stack, text = chain[-1]["stack"], chain[-1]["text"].lower()
        call = stacks.blocking_call(stack)
        if not state["joined"]:
            self._identify(stack, call)
        # DDP's backward pass waits in C++, so there only the message shows the collective.
        from_backend = isinstance(error, RuntimeError) and ("gloo" in text or "nccl" in text)
        waited = from_backend or bool(call and isinstance(error, RuntimeError))
        if waited and state["joined"]:
            self._measure(None)
        if waited and state["joined"] and not state["nccl"]:
            self._read_gloo()
            is_recorded = call is None or not call.startswith(("send", "recv", "monitored", "new_"))
            entries = (state["traces"]["gloo"] or {}).get("entries")
            if entries and is_recorded and not state["open"]:
                entries[-1]["retired"] = False  # Gloo retires the operation that failed too
        if isinstance(error, Exception):  # Ctrl-C leaves the state as it was
            state.update(stack=stack, open=waited, call=call if waited else None, sync=None)
        state.update(error={"chain": chain, "waited": waited, "time": time.time()})


def _describe_once(error: BaseException, known: dict[str, Any] | None) -> dict[str, Any]:
    """A description of the exception, reusing `known`, since `str` runs the user's code."""
    if known and known["stack"] == stacks.of_traceback(error.__traceback__):
        return known
    return stacks.describe(error)[-1]


def _started_as_launcher() -> bool:
    """Whether the command is a launcher's. Slurm or Kubernetes may give one a rank too."""
    with open("/proc/self/cmdline", "rb") as file:
        words = file.read(4096).decode(sys.getfilesystemencoding(), "replace").split("\0")
    program = next((word for word in words[1:] if not word.startswith("-")), "")
    return program.rpartition("/")[2] in _LAUNCHERS


class LoaderWorker:
    """The observer's part in a DataLoader worker, which reports only if stuck or never idle."""

    def __init__(self, stall: float) -> None:
        self._limit = min(stall / 3, _LONGEST_BATCH)
        self._since = 0.0
        self._lines: deque[object] = deque(maxlen=_MOST_WORKER_SAMPLES)  # since it was last idle

    def describe(self, frame: FrameType | None, stack: stacks.Stack, now: float) -> dict[str, Any]:
        """The worker's fields of the state. The stack is empty unless it is stuck."""
        task = _task_frame(frame)
        # The mark tells one long call from many short ones, and keeps no batch alive. It only
        # matters to a debugger that steps through this frame.
        if task is None or task.f_trace_lines:
            self._since = now
        if task is not None:
            task.f_trace_lines = False
        is_stuck = now - self._since >= self._limit
        stack = stacks.in_loader_worker(stack)
        found: dict[str, Any] = {"stack": stack if is_stuck else []}
        if task is None:
            self._lines.clear()
        elif own := [each for each in stack if stacks.has_user_code([each])]:
            self._lines.append(own[-1])
        if len(self._lines) >= _LEAST_WORKER_SAMPLES:
            found["busy_at"] = max(self._lines, key=self._lines.count)
        return {**found, "role": "worker"} if is_stuck or "busy_at" in found else found


def _task_frame(frame: FrameType | None) -> FrameType | None:
    """The frame that the worker's loop has called, or None while it waits for a task."""
    while frame is not None and frame.f_back is not None:
        if frame.f_back.f_code.co_name == "_worker_loop":
            return None if frame.f_code.co_filename.endswith("queues.py") else frame
        frame = frame.f_back
    return None
