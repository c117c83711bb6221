"""Write down what the script does, for firstfault to read, and end the script."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, NoReturn

PACKAGES = os.path.dirname(os.path.dirname(__file__))
with open(os.path.join(PACKAGES, "settings")) as _file:
    SETTINGS: dict[str, Any] = eval(_file.read())
_SIGKILL = 9
_noted: set[tuple[str, str]] = set()


def record(kind: str, what: str = "", frames: list[tuple[str, int, str]] | None = None) -> None:
    """Append one `Event`."""
    line = ascii((kind, os.getpid(), what, frames or [])) + "\n"
    file = os.open(SETTINGS["events"], os.O_WRONLY | os.O_APPEND)
    os.write(file, line.encode())
    os.close(file)


def note(kind: str, what: str = "") -> None:
    """Record an event, unless this process has done so already."""
    if not is_noted(kind, what):
        _noted.add((kind, what))
        record(kind, what)


def is_noted(kind: str, what: str) -> bool:
    return (kind, what) in _noted


def stop(kind: str, what: str) -> NoReturn:
    """End the script and its process group here. No `except`, `finally` or `atexit` runs."""
    try:
        record(kind, what, stack())
    finally:
        os.killpg(0, _SIGKILL)
        os._exit(1)


def callers() -> list[FrameType]:
    """The frames of this thread, innermost first, without the guard's."""
    found = []
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_code.co_filename.startswith(PACKAGES):
            found.append(frame)
        frame = frame.f_back
    return found


def stack() -> list[tuple[str, int, str]]:
    """The file, line and function of each frame, outermost first."""
    return [(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in reversed(callers())]


def is_installed(frame: FrameType) -> bool:
    return any(part in frame.f_code.co_filename for part in SETTINGS["installed"])


def importing_library() -> str | None:
    """The installed package whose import runs the calling code, if one does."""
    frame = next((each for each in callers() if each.f_code.co_name == "<module>"), None)
    name = str(frame.f_globals.get("__name__", "__main__")) if frame else "__main__"
    return name.partition(".")[0] if frame and name != "__main__" and is_installed(frame) else None
