"""Tell the lines of the user's own code from those of libraries."""

from __future__ import annotations

import sys
from functools import lru_cache
from types import FrameType

from ..stacks import INSTALLED
from .origin import Place

_NOT_THE_USERS = (*INSTALLED, "/torch/", "<", __file__.rpartition("/inspect/")[0])


def users_line() -> Place:
    """The innermost line of the user's own code that this thread is in."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name) if frame else None


@lru_cache(maxsize=1024)
def is_users(file: str) -> bool:
    return not any(part in file for part in _NOT_THE_USERS)
