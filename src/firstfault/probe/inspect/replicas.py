"""Take fingerprints of a DDP model's parameters, at steps that every rank chooses alike."""

from __future__ import annotations

import math
import sys
import weakref
import zlib
from typing import Any, Sequence

from .origin import Place
from .readings import Numbers, Reader

_MOST_PARTS = 64  # of a fingerprint. In a larger model, neighbouring parameters share one
_EARLY, _EARLY_GAP, _GAP = 256, 4, 16  # steps
# The last two multiples of each of these are kept, so that nodes whose files were written at
# different times still have a step in common.
_STRIDES = (1, 128, 2048)
_DIGESTS_AN_OCTAVE = 16


class Replica:
    """One DDP model on this rank."""

    def __init__(self, model: Any, number: int) -> None:
        """Ranks wrap their models in the same order, so the `number` tells which this is."""
        self.model, self.number = weakref.ref(model), number
        self.limit: str | None = None  # why it is not compared
        self.group: list[int] = []  # a digest of its ranks, and their number
        self.bypass: Place = None  # the line that last called it without DDP
        self._names: list[tuple[str, int]] = []  # each part's first parameter, and how many it has
        self._fingerprints: dict[int, Numbers] = {}  # by step
        self._digests: dict[int, int] = {}  # the same in short, which is kept for longer
        self._step = -1
        self._is_updated = self._is_synchronized = True  # since the last step
        self._owners: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._has_optimizer = False

    def note_update(self, optimizer: Any) -> None:
        """Take a step of any optimizer. Only those of its own count: one rank may have more."""
        model = self.model()
        if model is None:
            return
        if optimizer not in self._owners:
            own = {id(each) for each in model.parameters()}
            held = (each for group in optimizer.param_groups for each in group["params"])
            self._owners[optimizer] = any(id(each) in own for each in held)
        if self._owners[optimizer]:
            if not self._has_optimizer:  # it was wrong to count each pass as a step
                self._step = min(self._step, 0)
                self._keep_until(0)
            self._has_optimizer = self._is_updated = True

    def start_backward(self, reader: Reader) -> None:
        """Take a fingerprint if one is due.

        Now the parameters are whole. After an optimizer's step they may not be, as under ZeRO.
        """
        model = self.model()
        if model is None or self.limit or not hasattr(model, "reducer"):
            return
        if self._is_updated:
            self.limit = _reason_to_differ(model, is_synchronized=self._is_synchronized)
            self._step, self._is_synchronized = self._step + 1, False
            gap = _EARLY_GAP if self._step < _EARLY else _GAP
            if not self.limit and (self._step < _EARLY_GAP or self._step % gap == 0):
                self._read(model, reader)
        self._is_synchronized |= model.require_backward_grad_sync
        self._is_updated = not self._has_optimizer and model.require_backward_grad_sync

    def _read(self, model: Any, reader: Reader) -> None:
        if not self.group:
            ranks = sys.modules["torch.distributed"].get_process_group_ranks(model.process_group)
            self.group = [zlib.crc32(repr(ranks).encode()), len(ranks)]
        shared = [
            (name, each)
            for name, each in model.module.named_parameters()
            if name not in model.parameters_to_ignore and reader.plain(each) is each
        ]
        size, step = math.ceil(len(shared) / _MOST_PARTS) or 1, self._step
        starts = range(0, len(shared), size)
        self._names = [(shared[at][0], min(size, len(shared) - at)) for at in starts]

        def take(numbers: Numbers) -> None:
            parts = [numbers[2 * at : 2 * (at + size)] for at in starts]
            self._add(step, [n for p in parts for n in (sum(p[::2]), math.hypot(*p[1::2]))])

        reader.fetch([each for _, weight in shared for each in reader.fingerprint(weight)], take)

    def _add(self, step: int, numbers: Sequence[float]) -> None:
        if step > self._step or not all(map(math.isfinite, numbers)):
            return
        rounded = [float(f"{each:.8g}") for each in numbers]
        fingerprints = {**self._fingerprints, step: rounded}
        kept = {
            each
            for stride in _STRIDES
            for each in [each for each in fingerprints if each % stride == 0][-2:]
        }
        digests = {**self._digests, step: zlib.crc32(repr(rounded).encode())}
        # New objects, since the probe's thread reads them.
        self._fingerprints = {each: fingerprints[each] for each in sorted(kept)}
        self._digests = {
            each: digest
            for each, digest in digests.items()
            if each < _EARLY_GAP or step - each <= _DIGESTS_AN_OCTAVE * (each & -each)
        }

    def _keep_until(self, step: int) -> None:
        self._fingerprints = {at: each for at, each in self._fingerprints.items() if at <= step}
        self._digests = {at: each for at, each in self._digests.items() if at <= step}

    def describe(self) -> dict[str, Any]:
        """Its part of the state, which is the same on all ranks that agree."""
        return {
            "number": self.number,
            "group": self.group,
            "names": self._names,
            "fingerprints": [] if self.limit else list(self._fingerprints.items()),
            "digests": list(self._digests.items()),
        }


def _reason_to_differ(model: Any, *, is_synchronized: bool) -> str | None:
    """The name of a limit, if the job lets its replicas or their counts of steps differ."""
    hooks = (getattr(hook, "__name__", "") for hook, _ in getattr(model, "_comm_hooks", ()))
    if not is_synchronized or "post_localSGD_hook" in hooks:
        return "local-updates"
    return "join" if model._join_config.enable else None
