"""Keep the checks of modules within a share of the job's time, by choosing how deep they go."""

from __future__ import annotations

_SHARE = 0.015
_SAVINGS = 1.0  # seconds that may be spent ahead, so that a job's first steps are seen in full
_GPU_BYTES_A_SECOND = 1e12
NO_MODULES, EVERYTHING = -1, 1000


class TimeBudget:
    """`depth` is that of the deepest modules to check. `EVERYTHING` adds the weights."""

    def __init__(self, now: float) -> None:
        self.depth = EVERYTHING
        self.spent = 0.0  # seconds, since the last `settle`
        self._saved, self._settled = _SAVINGS, now

    def settle(self, now: float, gpu_bytes: int, deepest: int) -> None:
        """After a pass, look less deep if the savings are gone, and deeper if they are whole."""
        gain = (now - self._settled) * _SHARE - self.spent - gpu_bytes / _GPU_BYTES_A_SECOND
        self._saved = min(self._saved + gain, _SAVINGS)
        self._settled, self.spent = now, 0.0
        if self._saved < 0 and gain < 0:
            self.depth = max(min(self.depth, deepest + 1) - 1, NO_MODULES)
        elif self._saved == _SAVINGS:
            self.depth = self.depth + 1 if self.depth < deepest else EVERYTHING
