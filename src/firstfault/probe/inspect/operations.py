"""Narrow an origin down to a line, from autograd's record of one more pass of a job that is lost.

A check stands between two modules, so it does not tell which operation between them was at fault.
"""

from __future__ import annotations

import re
from typing import Any, Iterator

from .origin import LOSS, Place, Site
from .places import is_users

# The nodes of operations whose result or gradient is not finite for some finite inputs.
_RISKY = re.compile(
    r"(?:Log(?:it|2|10|1P|det)?|Xlogy|Div|Reciprocal|Sqrt|Rsqrt|Pow|Exp|Acos|Asin|Atanh|Std|Var"
    r"|(?:LinalgVector)?Norm|NllLoss\w*|BinaryCrossEntropy|CtcLoss)Backward"
)
_FRAME = re.compile(r'File "(.*)", line (\d+), in (.*)')


class OperationFinder:
    """Has autograd record where each operation is called, from now until `stop`."""

    def __init__(self, torch: Any, sought: Site) -> None:
        self.place: Place = None
        self._torch, self._sought = torch, sought
        self._seen: set[Any] = set()
        self._checked_for_nan = torch.is_anomaly_check_nan_enabled()
        self._was_recording = torch.is_anomaly_enabled()
        torch.set_anomaly_enabled(True, self._checked_for_nan)

    def stop(self) -> None:
        """End the recording, before the backward pass, in which it would raise an error."""
        self._torch.set_anomaly_enabled(self._was_recording, self._checked_for_nan)
        self._seen = set()

    def note(self, tensor: Any, site: Site) -> None:
        """Take a checked tensor. At the origin, find the first risky operation since the last."""
        nodes = list(self._new_nodes(tensor.grad_fn))
        if self.place or site[1:] != self._sought[1:]:
            return
        risky = [each for each in nodes if _RISKY.match(each.name())]
        # Any line that computes the loss is nearer than the one that starts the backward pass.
        candidates = risky + nodes if site.stage == LOSS else risky
        self.place = next(filter(None, map(_place_of, candidates)), None)

    def _new_nodes(self, last: Any) -> Iterator[Any]:
        """The nodes that lead to `last` and have not been seen, each after those that it uses."""
        pending = [(last, False)]
        while pending:
            node, is_due = pending.pop()
            if is_due:
                yield node
            elif node is not None and node not in self._seen:
                self._seen.add(node)
                pending.append((node, True))
                pending += [(each, False) for each, _ in reversed(node.next_functions)]


def _place_of(node: Any) -> Place:
    if node.name().endswith("AccumulateGrad"):  # DDP makes these, when it wraps the model
        return None
    frames = _FRAME.findall("".join(node.metadata.get("traceback_", ())))
    own = ((file, int(line), name) for file, line, name in reversed(frames) if is_users(file))
    return next(own, None)
