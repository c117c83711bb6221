"""Count a rank's training steps and note when each ends, with torch's hook for all optimizers."""

from __future__ import annotations

import sys
from collections import deque
from time import monotonic
from typing import Any

_TAKEOVER = 16  # steps of another optimizer in a row, after which it sets the count
_MOST_ENDS = 24  # between two reports; quicker steps are timed together


class StepCounter:
    """The steps of one optimizer. A GAN has two, and ZeRO steps once for each parameter group."""

    def __init__(self) -> None:
        self.count = 0
        self.phase = 0  # rises when a new optimizer takes over, as in the next trial of a sweep
        self.ends: deque[tuple[int, float]] = deque(maxlen=_MOST_ENDS)  # counts with their times
        self._counted: tuple[int, int] | None = None
        self._others: dict[tuple[int, int], int] = {}

    def note(self, optimizer: Any) -> None:
        """Take a step of any optimizer."""
        key = id(optimizer), id(optimizer.param_groups[0])
        steps = 1
        if key != self._counted:
            steps = self._others[key] = self._others.get(key, 0) + 1
            if self._counted and steps < _TAKEOVER:
                if len(self._others) > 1 << 16:
                    self._others = {}
                return
            # `load_state_dict` gives the same optimizer new groups.
            self.phase += self._counted is None or self._counted[0] != key[0]
            self._counted = key
        self._others = {}
        self.count += steps
        self.ends.append((self.count, monotonic()))


counter = StepCounter()
_torch: Any = None


def install() -> None:
    """Register the hook. It is called while torch is being imported, so no optimizer runs yet."""
    global _torch
    torch, module = sys.modules["torch"], sys.modules["torch.optim.optimizer"]
    release = tuple(int(part) for part in torch.__version__.split(".")[:2])
    # Before 2.3, the hook could not tell that torch.compile traces it.
    if _torch is None and release >= (2, 3):
        _torch = torch
        module.register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: Any, arguments: object, options: object) -> None:
    if _torch.compiler.is_compiling():  # the compiled code stays as it is without us
        return
    try:  # noqa: SIM105
        counter.note(optimizer)
    except (AttributeError, LookupError, TypeError):  # a signal handler's exception must pass
        pass
