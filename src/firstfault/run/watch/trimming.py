"""Bound a folder that is used again and again: old attempts give up the middle of their output."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from firstfault.probe.monitor.files import names_in, write_private
from firstfault.read.run_folder import layout
from firstfault.run.folder import is_watched

_KEPT_WHOLE = 3  # attempts, with the present one
KEPT = 2 << 20  # of a wrapper's output, at either end


def trim_old_attempts(root: Path, present: int, kept: int = KEPT) -> None:
    """Their diagnoses and the probes' records are left alone."""
    for number in layout.attempt_numbers(names_in(root)):
        folder = layout.attempt_folder(root, number)
        with contextlib.suppress(OSError):
            # Another job may still be running in this folder.
            if number <= present - _KEPT_WHOLE and not is_watched(folder):
                for wrapper, parts in layout.log_parts(names_in(folder / layout.LOGS)).items():
                    _trim(folder / layout.LOGS, wrapper, parts, kept)


def _trim(logs: Path, wrapper: str, parts: list[int], kept: int) -> None:
    """We may be killed at any moment, so the end is safe in its new file before anything goes."""
    paths = [logs / layout.log_name(wrapper, part) for part in parts]
    if sum(path.stat().st_size for path in paths) > 2 * kept:
        # The reader learns of the gap from the part that is missing.
        write_private(logs / layout.log_name(wrapper, parts[-1] + 2), _tail(paths, kept))
        for path in paths[1:]:
            path.unlink()
        _keep_start(paths[0], kept)
    with contextlib.suppress(FileNotFoundError):
        _keep_start(logs / layout.log_name(wrapper, None), kept)


def _tail(paths: list[Path], size: int) -> bytes:
    tail = b""
    for path in reversed(paths):
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - (size - len(tail)), 0))
            tail = file.read() + tail
    return tail[tail.find(b"\n") + 1 :]


def _keep_start(path: Path, size: int) -> None:
    if path.stat().st_size > size:
        with path.open("r+b") as file:
            file.truncate(file.read(size).rfind(b"\n") + 1 or size)
