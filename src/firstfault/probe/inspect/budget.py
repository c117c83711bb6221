"""Keep the checks of modules within a share of the job's time, by choosing how deep they go."""

from __future__ import annotations

import time
from typing import Callable

_SHARE = 0.015
_ADVANCE = 3.0  # seconds that may be spent once beyond that, so that a short job is seen in full
_SAVINGS = 0.05  # seconds at most. To spend more at a time would show as a slowdown
_CALLING = 1.4  # a hook's whole cost, as a multiple of the time that is spent inside it
_LONGEST_LAUNCH = 1e-4  # any longer is a wait for room in the GPU's queue, which costs nothing
_GPU_BYTES_A_SECOND = 1e12
NO_MODULES, EVERYTHING = -1, 1000


class TimeBudget:
    """`depth` is that of the deepest modules to check. `EVERYTHING` adds the weights."""

    def __init__(
        self, clock: Callable[[], float] = time.perf_counter, advance: float = _ADVANCE
    ) -> None:
        self.clock = clock
        self.depth = EVERYTHING
        self.spent = 0.0  # seconds, since the last `settle`
        self._advance, self._saved, self._settled = advance, _SAVINGS, clock()

    def charge(self, seconds: float, launches: int) -> None:
        """Count a hook that ran for so long, and launched so many kernels."""
        self.spent += _CALLING * (min(seconds, launches * _LONGEST_LAUNCH) if launches else seconds)

    def settle(self, gpu_bytes: int, deepest: int) -> None:
        """After a pass, look less deep if the savings are gone, and deeper if they are whole."""
        now = self.clock()
        gain = (now - self._settled) * _SHARE - self.spent - gpu_bytes / _GPU_BYTES_A_SECOND
        self._saved = min(self._saved + gain, _SAVINGS)
        drawn = min(max(-self._saved, 0.0), self._advance)
        self._advance, self._saved = self._advance - drawn, self._saved + drawn
        self._settled, self.spent = now, 0.0
        if self._saved < 0 and gain < 0:
            self.depth = max(min(self.depth, deepest + 1) - 1, NO_MODULES)
        elif self._saved == _SAVINGS:
            self.depth = self.depth + 1 if self.depth < deepest else EVERYTHING
