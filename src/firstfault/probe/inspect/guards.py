"""Keep the hooks from disturbing torch.compile and the job's signal handlers."""

from __future__ import annotations

import sys
from types import FrameType, TracebackType
from typing import Any

from .places import users_line


def has_compiled() -> bool:
    """Whether torch.compile has made code, which it would make anew if hooks came and went."""
    utilities = sys.modules.get("torch._dynamo.utils")
    return bool(getattr(utilities, "counters", {}).get("stats"))


def hide_from_compiler(torch: Any, *functions: Any) -> None:
    """Keep torch.compile from compiling these functions' own frames, where it runs eager code."""
    frames = torch._C._dynamo.eval_frame
    for code in (each.__code__ for each in functions):
        if hasattr(frames, "skip_code"):  # before 2.7
            frames.skip_code(code)
        else:
            actions = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(*actions))


def is_from_signal_handler(link: TracebackType | None) -> bool:
    """Whether the job's own handler raised it. Python calls one with the frame that it stopped."""
    while link is not None:
        frame = link.tb_frame
        values = (each if type(each) is tuple else (each,) for each in frame.f_locals.values())
        frames = (item for each in values for item in each if type(item) is FrameType)
        if any(each is frame.f_back for each in frames) and frame.f_code is not users_line.__code__:
            return True
        link = link.tb_next
    return False
