"""`run --inspect`: look at a rank's tensors for the first non-finite value, and for drift.

This is the only part of the probe that makes CUDA calls in a healthy job. It makes them on the
job's own threads. docs/inspect.md says what it does there.
"""

from __future__ import annotations

import atexit
import os
import sys
from typing import Any

from .hooks import Inspector

_NEEDED = ("export", "autograd", "nn", "optim")  # torch binds the first near its end


class Installer:
    """An import finder that only installs the hooks, near the end of torch's import."""

    def __init__(self) -> None:
        self._inspector: Inspector | None = None
        self._error: str | None = None
        sys.meta_path.insert(0, self)
        self.find_spec("")

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        torch = sys.modules.get("torch")
        names = getattr(torch, "__dict__", ())
        if self._inspector or self._error or not all(each in names for each in _NEEDED):
            return
        try:
            self._inspector = Inspector(torch)
            self._inspector.install()
            atexit.register(self._inspector.finish)  # it runs before the probe's last report
            os.register_at_fork(after_in_child=self._inspector.after_fork)
        except Exception as error:
            self._error = type(error).__name__

    def describe(self) -> dict[str, Any] | None:
        """The `inspection` field of the probe's state, or None before torch is imported."""
        if self._error:
            return {"limits": {"error": self._error}}
        return self._inspector.describe() if self._inspector else None
