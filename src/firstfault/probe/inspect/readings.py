"""Reduce tensors to single numbers, and fetch those from a GPU without waiting for it."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, Callable, Iterator, List

Numbers = List[float]
_DEEPEST, _WIDEST = 3, 32  # of the lists and dicts around a batch's tensors
_MOST_PENDING = 256


class Reader:
    """Makes readings. One of a CPU tensor is a float, and one of a GPU tensor stays on its GPU."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._types = (torch.Tensor, torch.nn.Parameter)
        # The type that each is summed in. That of float16 would overflow.
        self._sum_types = {
            torch.float16: torch.float32,
            **{each: each for each in (torch.bfloat16, torch.float32, torch.float64)},
        }
        self._pending: deque[tuple[list[Any], Callable[[], None]]] = deque()
        self.launches = 0  # on a GPU
        self.gpu_bytes = 0  # that readings have covered

    def plain(self, value: Any) -> Any:
        """The value as a dense floating-point tensor that is safe to read, or else None.

        A subclass may compute, communicate or wait in any operation. A DTensor gives its shard.
        """
        if type(value).__name__ == "DTensor":
            value = value._local_tensor
        is_plain = (
            type(value) in self._types
            and value.dtype in self._sum_types
            and value.layout is self._torch.strided
            and (value.is_cuda or value.is_cpu)
            and not value.is_nested
        )
        return value if is_plain else None

    def tensors_in(self, value: Any, depth: int = 0) -> Iterator[Any]:
        """The readable tensors in a module's arguments or result."""
        if isinstance(value, self._torch.Tensor):
            if self.plain(value) is not None:
                yield value
        elif depth <= _DEEPEST and isinstance(value, (tuple, list, Mapping)):
            for each in islice(value.values() if isinstance(value, Mapping) else value, _WIDEST):
                yield from self.tensors_in(each, depth + 1)

    def total(self, tensor: Any) -> Any:
        """A reading of a plain tensor's sum, which is finite only if all its elements are."""
        tensor = tensor.detach()
        if tensor.is_cuda:
            self.launches += 1
            self.gpu_bytes += tensor.numel() * tensor.element_size()
            return tensor.sum(dtype=self._wide_type(tensor))
        return tensor.sum(dtype=self._sum_types[tensor.dtype]).item()

    def fingerprint(self, tensor: Any) -> list[Any]:
        """Readings of its sum and its norm. Some updates keep the one, and none both."""
        tensor = tensor.detach()
        wide = self._wide_type(tensor)
        both = tensor.sum(dtype=wide), self._torch.linalg.vector_norm(tensor, dtype=wide)
        self.launches += 2 * tensor.is_cuda
        return [each if tensor.is_cuda else each.item() for each in both]

    def _wide_type(self, tensor: Any) -> Any:
        return tensor.dtype if tensor.element_size() > 4 else self._torch.float32

    def fetch(self, readings: list[Any], take: Callable[[Numbers], None]) -> None:
        """Have `take` called with the numbers, now or in a later `poll`, in the order of asking."""
        if len(self._pending) >= _MOST_PENDING:
            return
        torch, numbers = self._torch, list(readings)
        places: dict[Any, list[int]] = {}
        for at, each in enumerate(readings):
            if type(each) is not float:
                places.setdefault(each.device, []).append(at)
        events, copies = [], []
        for device, own in places.items():
            # Torch gives a copy that must not block pinned memory.
            copy = torch.stack([readings[at] for at in own]).to("cpu", non_blocking=True)
            copies.append((own, copy))
            self.launches += 2
            events.append(torch.cuda.current_stream(device).record_event())

        def finish() -> None:
            for own, copy in copies:
                for at, number in zip(own, copy.tolist()):
                    numbers[at] = number
            take(numbers)

        self._pending.append((events, finish))
        self.poll()

    def poll(self) -> None:
        """Hand over the numbers that have arrived."""
        while self._pending and all(event.query() for event in self._pending[0][0]):
            self._pending.popleft()[1]()

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)
