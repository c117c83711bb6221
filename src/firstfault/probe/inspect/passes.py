"""Choose and read the tensors of one pass: its batch, modules, loss, gradients and update."""

from __future__ import annotations

import weakref
from itertools import islice
from typing import Any, Callable, Iterable, NamedTuple

from .operations import OperationFinder
from .origin import BACKWARD, FORWARD, INPUT, LOSS, UNSEEN, UPDATE, Check, Place, Site
from .places import is_users, users_line
from .readings import Reader

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_MOST_INPUTS, _MOST_OUTPUTS = 16, 2


class Known(NamedTuple):
    """A module's position in the outermost module that has been called."""

    name: str
    depth: int
    is_root: bool
    is_loss: bool
    is_transform: bool  # a root with no parameters, which may be a step of preparing the data
    forward: Place  # where its `forward` begins, if the user wrote that


class ModuleIndex:
    """The names and depths of modules. It changes no module, so copying one works as ever."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[Any, Known] = weakref.WeakKeyDictionary()
        self.deepest = 0

    def of(self, module: Any) -> Known:
        known = self._known.get(module)
        if known is None:
            self._add(module)
        return known or self._known[module]

    def _add(self, root: Any) -> None:
        for path, module in root.named_modules():
            parts = [part for part in path.split(".") if part and part not in _WRAPPERS]
            kind = type(module).__name__
            code = getattr(vars(type(module)).get("forward"), "__code__", None)
            is_own = code is not None and is_users(code.co_filename)
            self._known[module] = Known(
                f"{'.'.join(parts)} ({kind})" if parts else kind,
                len(parts),
                module is root,
                kind.endswith(("Loss", "Criterion")) and not _has_weights(module),
                module is root and not _has_weights(root),
                (code.co_filename, code.co_firstlineno, code.co_name) if code and is_own else None,
            )
            self.deepest = max(self.deepest, len(parts))


def _has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


class Pass:
    """The checks from the end of one backward pass to the end of the next, or of its update."""

    def __init__(self, reader: Reader, guarded: Callable[[Any], Any]) -> None:
        """`guarded` makes a function safe for torch to call."""
        self.checks: list[Check] = []
        self.readings: list[Any] = []
        self.calls = 0  # into and out of modules, whether checked or not
        self.has_loss = False
        self.operations: OperationFinder | None = None
        self._reader, self._guarded = reader, guarded
        self._last: tuple[weakref.ref[Any], int] | None = None  # the tensor, and its version
        self._entered: Known | None = None  # the module last entered, until one is left
        self._call: Place = None  # the user's line that last called a module
        self._users: list[Site] = []  # what the last tensors went into, once that is known
        self._handles: list[Any] = []

    def enter(self, known: Known, arguments: Any, is_outermost: bool) -> None:
        """Check what goes into a module: the whole batch, or else its first tensor."""
        self._entered, self._call = known, users_line()
        most = _MOST_INPUTS if is_outermost else 1
        for tensor in islice(self._reader.tensors_in(arguments), most):
            stage = LOSS if known.is_loss else FORWARD
            is_batch = is_outermost and not tensor.requires_grad
            self._follow(
                tensor, Site(INPUT if is_batch else stage, "before", known.name, self._call)
            )

    def leave(self, known: Known, output: Any) -> None:
        """Check what comes out of a module. If it called others, its own code came after them."""
        is_leaf = self._entered is known
        place = (known.forward if is_leaf else None) or self._call
        for tensor in islice(self._reader.tensors_in(output), _MOST_OUTPUTS):
            is_loss = known.is_loss or (known.depth == 0 and not is_leaf and tensor.dim() == 0)
            self._follow(tensor, Site(LOSS if is_loss else FORWARD, "in", known.name, place))
        self._entered, self._call = None, users_line()

    def watch_gradients(self, known: Known, module: Any) -> None:
        """Check the gradients of a module's own weights, before they are reduced over the ranks."""
        for weight in module._parameters.values():
            if weight is not None and weight.requires_grad:
                self._watch(weight, Site(BACKWARD, "in", known.name, known.forward or self._call))

    def watch_first_gradient(self, optimizer: Any) -> None:
        """Check the first layer's gradient, to which a non-finite one from any other flows back."""
        weights = (each for group in optimizer.param_groups for each in group["params"])
        first = next((each for each in weights if each.requires_grad), None)
        if first is not None and self._reader.plain(first) is first:
            self._watch(first, Site(BACKWARD, "anywhere", "", users_line()))

    def _watch(self, weight: Any, site: Site) -> None:
        hook = self._guarded(lambda gradient: self._read(gradient, site))
        self._handles.append(weight.register_hook(hook))

    def start_backward(self, losses: Iterable[Any]) -> None:
        site = Site(LOSS if self.checks else UNSEEN, "", "", users_line())
        self._users.append(site)
        self.has_loss = True
        self.calls += 1
        for loss in losses:  # a pipeline's earlier stage starts from its activations
            self._read(loss, site, is_loss=True)
            if self.operations and self._reader.plain(loss) is not None:
                self.operations.note(loss, site)

    def check_weights(self, weights: Iterable[Any]) -> None:
        site = Site(UPDATE, "", "", users_line())
        for weight in weights:
            self._read(weight, site)

    def close(self) -> tuple[list[Check], list[Any]]:
        """Its checks with their readings. A graph that outlives it does not keep them."""
        for handle in self._handles:
            handle.remove()
        made = self.checks, self.readings
        self.checks, self.readings, self._handles = [], [], []
        return made

    def _follow(self, tensor: Any, site: Site) -> None:
        """Check a tensor of the forward pass, and later its gradient."""
        version = 0 if tensor.is_inference() else tensor._version
        if self._last and self._last[0]() is tensor and self._last[1] == version:
            return
        self._last = weakref.ref(tensor), version
        self._read(tensor, site)
        if self.operations:
            self.operations.note(tensor, site)
        if site.stage != INPUT:
            self._users.append(site)
            self._users = []
        if tensor.grad_fn is not None:
            users, index = self._users, tensor.output_nr

            def check_gradient(gradients: Any) -> None:
                # It comes out of the backward pass of whatever used the tensor next.
                if users:
                    self._read(gradients[index], users[0]._replace(stage=BACKWARD))

            tensor.grad_fn.register_prehook(self._guarded(check_gradient))

    def _read(self, tensor: Any, site: Site, is_loss: bool = False) -> None:
        plain = self._reader.plain(tensor)
        if plain is not None:
            self.readings.append(self._reader.total(plain))
            self.checks.append(Check(site, self.calls, is_loss))
