"""Python stacks as lists of (file, line, function), outermost first, and what they show."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any, List, Sequence, Tuple

Stack = List[Tuple[str, int, str]]

INIT = "init_process_group"
RENDEZVOUS = "rendezvous"
JOINS = (INIT, "new_group", "new_subgroups", "new_subgroups_by_enumeration", "split_group")
_BLOCKING = (
    *JOINS,
    *("all_", "barrier", "monitored_barrier", "broadcast", "reduce", "gather", "scatter"),
    *("send", "recv", "batch_isend_irecv", "destroy_process_group"),
)
# DDP and FSDP call these collectives from C++, so no frame of distributed_c10d.py shows them.
_DDP_CALLS = ("_verify_param_shape_across_processes", "_sync_params_and_buffers")
# Parts of the paths of installed libraries, and the ends of those of the launchers' own code.
INSTALLED = ("site-packages/", "dist-packages/", "/lib/python", "/lib64/python", "/Lib/")
LAUNCHER_FILES = (
    "torch/distributed/launcher/api.py",
    "deepspeed/launcher/launch.py",
    "deepspeed/launcher/runner.py",
    "accelerate/commands/launch.py",
)
LOADER = "torch/utils/data/dataloader.py"
_SPAWN = "torch/multiprocessing/spawn.py"
_OUTERMOST, _INNERMOST = 20, 60
_MOST_TEXT, _MOST_CHAINED = 4000, 4


def of_frame(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return _shortened(stack[::-1])


def of_traceback(link: TracebackType | None) -> Stack:
    stack = []
    while link is not None:
        code = link.tb_frame.f_code
        stack.append((code.co_filename, link.tb_lineno or 0, code.co_name))
        link = link.tb_next
    return _shortened(stack)


def _shortened(stack: Stack) -> Stack:
    # Our own frames show for a moment while the interpreter starts and exits.
    stack = [frame for frame in stack if "_firstfault_probe" not in frame[0]]
    del stack[_OUTERMOST:-_INNERMOST]
    return stack


def blocking_call(stack: Stack) -> str | None:
    """The function of torch.distributed in which this stack waits for other processes."""
    for file, _, function in stack:
        if file.endswith("distributed_c10d.py") and function.startswith(_BLOCKING):
            return function
        if function in _DDP_CALLS and file.endswith("torch/distributed/utils.py"):
            return function
        if function == "_rendezvous" and file.endswith("elastic/agent/server/api.py"):
            return RENDEZVOUS
    return None


def is_in_backward(stack: Sequence[tuple[str, int, str]]) -> bool:
    """Whether the stack ends where the autograd engine takes over."""
    return any(
        function in ("_engine_run_backward", "backward", "grad") and "torch/autograd/" in file
        for file, _, function in stack[-1:]
    )


def may_launch_collectives(stack: Stack) -> bool:
    """Whether the stack ends in a part of torch from which C++ starts or awaits collectives."""
    parts = ("torch/distributed/", "torch/nn/parallel/", "torch/_ops.py", "torchinductor")
    file = stack[-1][0] if stack else ""
    is_file_work = "torch/distributed/checkpoint/" in file
    return is_in_backward(stack) or (any(part in file for part in parts) and not is_file_work)


def waits_for_loader(stack: Sequence[tuple[str, int, str]]) -> bool:
    """Whether it waits for a batch from a DataLoader's worker processes."""
    return any(name == "_try_get_data" and file.endswith(LOADER) for file, _, name in stack)


def in_loader_worker(stack: Sequence[tuple[str, int, str]]) -> Stack:
    """The frames of a DataLoader worker's loop. A forked one has its parent's above them."""
    for at, (file, _, function) in enumerate(stack):
        if function == "_worker_loop" and file.endswith("data/_utils/worker.py"):
            return list(stack[at:])
    return []


def has_user_code(stack: Stack) -> bool:
    return any(not any(part in file for part in (*INSTALLED, "<frozen ")) for file, _, _ in stack)


def awaited_thread(stack: Stack, others: Sequence[Stack]) -> int | None:
    """The index of the thread that does the work which `stack` only waits for.

    On a GPU the backward pass runs on a thread of autograd's. Ray Train and executors run the whole
    training on another thread.
    """
    pool = [at for at, other in enumerate(others) if other]
    if is_in_backward(stack):
        native = (at for at in pool if not others[at][0][0].endswith("threading.py"))
        return next(native, None)
    pool = [at for at in pool if has_user_code(others[at])]
    if _passes(stack[-3:], "/concurrent/futures/") and stack[-1][0].endswith("threading.py"):
        pool = [at for at in pool if _passes(others[at], "/concurrent/futures/")]
    elif has_user_code(stack) and not _waits_for_thread(stack):
        return None
    if _passes(stack, "/torch/") and not has_user_code(stack):
        return None
    in_torch = [at for at in pool if _passes(others[at], "/torch/")]
    pool = in_torch or pool
    return pool[0] if len(pool) == 1 or in_torch else None


def _waits_for_thread(stack: Stack) -> bool:
    waits = (("threading.py", "join"), ("/queue.py", "get"))
    return not waits_for_loader(stack) and any(
        function == name and file.endswith(end)
        for file, _, function in stack[-2:]
        for end, name in waits
    )


def _passes(stack: Stack, part: str) -> bool:
    """Whether the stack has a frame whose path holds `part`."""
    return any(part in file for file, _, _ in stack)


def followed(stack: Stack, others: Sequence[Stack]) -> Stack:
    """The main thread's stack, continued by those of the threads that it waits for."""
    rest, whole = list(others), list(stack)
    while (at := awaited_thread(stack, rest)) is not None:
        stack, rest[at] = rest[at], []
        whole += stack
    return whole


def is_launcher(stack: Stack) -> bool:
    """Whether the stack is that of a launcher which waits for its ranks."""
    return any(
        (file.endswith(LAUNCHER_FILES) and function != "<module>")
        or (function == "join" and file.endswith(_SPAWN))
        for file, _, function in stack
    )


def is_spawned(stack: Stack) -> bool:
    """Whether the stack is that of a child of mp.spawn."""
    return any(function == "_wrap" and file.endswith(_SPAWN) for file, _, function in stack)


def number_in(frame: FrameType | None, file: str, function: str, name: str) -> int | None:
    """A local variable of a function on the stack, if it is a count."""
    while frame is not None:
        if frame.f_code.co_name == function and frame.f_code.co_filename.endswith(file):
            value = frame.f_locals.get(name)
            return value if isinstance(value, int) and value >= 0 else None
        frame = frame.f_back
    return None


def spawn_index(frame: FrameType | None) -> int | None:
    """The number that mp.spawn gave this process."""
    return number_in(frame, _SPAWN, "_wrap", "i")


def fork_index(frame: FrameType | None) -> int | None:
    """The number that mp.start_processes gave a child which it has just forked."""
    found = (number_in(frame, _SPAWN, name, "i") for name in ("start_process", "start_processes"))
    return next((index for index in found if index is not None), None)


def describe(error: BaseException) -> list[dict[str, Any]]:
    """The exception and those that led to it, the earliest first."""
    chain: list[dict[str, Any]] = []
    link: BaseException | None = error
    explicit = False
    while link is not None and len(chain) < _MOST_CHAINED:
        kind = type(link)
        module = "" if kind.__module__ in ("builtins", "__main__") else kind.__module__ + "."
        try:
            text = str(link)
        except Exception:
            text = ""
        if len(text) > _MOST_TEXT:  # one from a DataLoader worker has its cause at the end
            text = text[: _MOST_TEXT // 2] + "\n...\n" + text[-_MOST_TEXT // 2 :]
        chain.append(
            {
                "type": module + kind.__qualname__,
                "text": text,
                "stack": of_traceback(link.__traceback__),
                "explicit": explicit,
            }
        )
        explicit = link.__cause__ is not None
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return chain[::-1]


def uncaught() -> BaseException | None:
    """The exception that is ending the program. Python keeps it, so no hook is needed."""
    error = getattr(sys, "last_value", None)
    trace = getattr(error, "__traceback__", None)
    # Debuggers and test runners set it too, for exceptions that never reached the top.
    if trace is None or trace.tb_frame.f_back is not None or hasattr(sys, "ps1"):
        return None
    return error if trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy") else None


def being_handled(thread: int) -> BaseException | None:
    """The exception whose `except` or `finally` block the thread is in. From Python 3.10."""
    handled: dict[int, Any] = getattr(sys, "_current_exceptions", dict)()
    found = handled.get(thread)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found
    return error
