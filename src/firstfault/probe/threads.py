"""Find the thread that does a rank's work, and the call that it stands in."""

from __future__ import annotations

import os
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple

from . import stacks

# Methods without arguments that return only once the GPU, or a collective, has caught up.
_SYNCHRONIZING = frozenset(
    {"item", "cpu", "tolist", "nonzero", "synchronize", "_cuda_synchronize", "wait"}
)
_BETWEEN_LOAD_AND_CALL = ("PRECALL", "PUSH_NULL", "CACHE")


class Sample(NamedTuple):
    """Where a process's work stands at one moment."""

    stack: stacks.Stack  # the main thread's, continued by those of the threads that it waits for
    thread: int  # the one in which that stack ends
    holds_up_main: bool  # no work gets done while the main thread runs no Python
    sync: str | None  # the native method that it is calling, if that waits for the GPU
    polls: bool  # its function asks a collective's `Work` whether it has finished


class _ThreadView(NamedTuple):
    """What the sampler needs of one thread, copied so that its frames can be dropped at once.

    The frames own the job's tensors and CUDA events, which the last to hold them would destroy.
    """

    stack: stacks.Stack
    code: CodeType
    offset: int
    joins: int | None  # the thread that it waits for in `join`


class Sampler:
    """Takes the stack of the thread `main`, and follows it into the threads that it waits for."""

    def __init__(self, main: int) -> None:
        self.main = main
        self._trainer: int | None = None  # the thread last seen to wait for ranks or the GPU
        self._working = main

    def sample(self) -> Sample:
        found = {
            thread: _ThreadView(stacks.of_frame(frame), frame.f_code, frame.f_lasti, _joins(frame))
            for thread, frame in sys._current_frames().items()
            if thread == self.main or not _is_ours(frame)
        }
        if self.main not in found:
            return Sample([], self.main, False, None, False)
        if len(found) > 1:
            self._trainer = next((each for each in found if _waits(found[each])), self._trainer)
        thread, holds_up_main = self.main, True
        own = found.pop(thread)
        stack = list(own.stack)
        while found and (other := self._awaited(own, found)) is not None:
            holds_up_main = holds_up_main and stacks.is_in_backward(own.stack)
            thread, own = other, found.pop(other)
            stack += own.stack
        self._working = self.main if holds_up_main else thread  # autograd's is followed anew
        polls = "is_completed" in own.code.co_names
        return Sample(stack, thread, holds_up_main, _synchronizing_call(own), polls)

    def glance(self, *, follows_backward: bool) -> Sample:
        """A cheaper sample, of the one thread that worked at the last full one."""
        frame = sys._current_frames().get(self._working)
        if frame is None:
            return self.sample()
        own = _ThreadView(stacks.of_frame(frame), frame.f_code, frame.f_lasti, None)
        del frame
        if follows_backward and stacks.is_in_backward(own.stack):
            return self.sample()
        return Sample(own.stack, self._working, False, _synchronizing_call(own), False)

    def _awaited(self, own: _ThreadView, others: dict[int, _ThreadView]) -> int | None:
        """The thread that `own` waits for, if any."""
        # A main thread that only waits for an event has left the work to the trainer.
        is_idle = any(
            file.endswith(("threading.py", "asyncio/base_events.py"))
            for file, _, _ in own.stack[-2:]
        )
        known = own.joins or (is_idle and self._trainer)
        if known and known in others and not stacks.waits_for_loader(own.stack):
            return known
        at = stacks.awaited_thread(own.stack, [each.stack for each in others.values()])
        return None if at is None else list(others)[at]

    def main_frame(self) -> FrameType | None:
        return sys._current_frames().get(self.main)


def _waits(thread: _ThreadView) -> bool:
    """Whether the thread runs the user's code and waits for other ranks or for the GPU."""
    call = stacks.blocking_call(thread.stack) or ""
    # A thread that listens for commands is in a receive for the whole of the job.
    waits_for_ranks = bool(call) and not call.startswith("recv")
    is_waiting = waits_for_ranks or _synchronizing_call(thread) in ("item", "cpu")
    return is_waiting and stacks.has_user_code(thread.stack)


def _synchronizing_call(thread: _ThreadView) -> str | None:
    """The name of the method that the thread is calling, if that waits for the GPU."""
    if _SYNCHRONIZING.isdisjoint(thread.code.co_names):
        return None
    name = _method_called(thread.code, thread.offset)
    return name if name in _SYNCHRONIZING else None


@lru_cache(maxsize=256)
def _method_called(code: CodeType, offset: int) -> str | None:
    """The method that the instruction at `offset` calls with no arguments, if it does."""
    dis: Any = sys.modules.get("dis")  # torch has imported it
    owner = before = current = None
    for each in dis.get_instructions(code) if dis else ():
        if each.offset > offset:
            break
        if current is not None and current.opname not in _BETWEEN_LOAD_AND_CALL:
            owner, before = before, current
        current = each
    if before is None or current is None or "CALL" not in current.opname or current.arg:
        return None
    is_method = before.opname in ("LOAD_METHOD", "LOAD_ATTR", "LOAD_SUPER_ATTR")
    is_of_os = owner is not None and owner.argval == "os"  # `os.wait()` is for a child
    return str(before.argval) if is_method and not is_of_os else None


def native_id(thread: int) -> int | None:
    """The kernel's number for a thread that `threading` knows."""
    known = getattr(sys.modules.get("threading"), "_active", {})
    return getattr(known.get(thread), "native_id", None)


def _joins(frame: FrameType | None) -> int | None:
    """The thread that this frame waits for in `Thread.join`."""
    while frame is not None and frame.f_code.co_filename.endswith("threading.py"):
        if frame.f_code.co_name == "join":
            return getattr(frame.f_locals.get("self"), "ident", None)
        frame = frame.f_back
    return None


def _is_ours(frame: FrameType) -> bool:
    """Whether the frame is on the probe's own thread."""
    while frame.f_back is not None:
        frame = frame.f_back
    return frame.f_globals.get("__package__") == __package__


class SpinCheck:
    """Tells whether a thread runs native code just now, as it does while it waits for the GPU.

    Our thread has the GIL, so one that runs Python, or makes only short calls, sleeps by now.
    """

    def __init__(self) -> None:
        self._libc: Any = None

    def is_running(self, thread: int) -> bool:
        """Whether the kernel has it as running. In doubt, it is."""
        ctypes: Any = sys.modules.get("ctypes")
        if self._libc is None and hasattr(ctypes, "PyDLL"):
            # Python's own calls would let go of the GIL.
            self._libc, self._text = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        path = f"/proc/self/task/{native_id(thread)}/stat".encode()
        number = self._libc.open(path, os.O_RDONLY | os.O_CLOEXEC) if self._libc else -1
        if number < 0:
            return True
        size = self._libc.read(number, self._text, ctypes.c_size_t(len(self._text)))
        self._libc.close(number)
        return size <= 0 or self._text.raw[:size].rpartition(b") ")[2][:1] not in (b"S", b"D")


class MainThreadCheck:
    """Tells a main thread that is inside one long native call from one that loops over one line.

    Python runs a "pending call" the next time that its main thread executes any bytecode. Ours is
    libc's `sem_post`, so no Python code, signal or trace function is involved.
    """

    def __init__(self) -> None:
        self._libc: Any = None
        self._is_pending = False

    def has_run(self) -> bool | None:
        """Whether the main thread ran Python since the last call. None where we cannot tell."""
        if self._libc is None and not self._prepare():
            return None
        if self._is_pending and self._libc.sem_trywait(self._semaphore) != 0:
            return False
        self._is_pending = self._libc.Py_AddPendingCall(self._libc.sem_post, self._semaphore) == 0
        return True

    def _prepare(self) -> bool:
        """Create the semaphore. False until the job has imported ctypes, or if it cannot work."""
        ctypes: Any = sys.modules.get("ctypes")
        libc: Any = ctypes.PyDLL(None) if hasattr(ctypes, "pythonapi") else None
        if not hasattr(libc, "Py_AddPendingCall") or not hasattr(libc, "sem_post"):
            return False
        self._libc = libc
        self._libc.malloc.restype = ctypes.c_void_p
        # Never freed: Python may make the call as late as its own shutdown.
        self._semaphore = ctypes.c_void_p(self._libc.malloc(ctypes.c_size_t(64)))
        self._libc.sem_init(self._semaphore, 0, 0)
        return True
