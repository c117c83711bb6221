"""Hook into torch, at the moments when it is safe to look, and give the findings to the probe."""

from __future__ import annotations

import sys
import time
import weakref
from _thread import get_ident
from functools import wraps
from itertools import islice
from typing import Any, Callable

from ..steps import StepCounter
from .budget import EVERYTHING, NO_MODULES, TimeBudget
from .guards import has_compiled, hide_from_compiler, is_from_signal_handler
from .operations import OperationFinder
from .origin import BACKWARD, FORWARD, LOSS, FirstValue, OriginFinder, Place
from .passes import ModuleIndex, Pass
from .places import users_line
from .readings import Reader
from .replicas import Replica

_MOST_CHECKS = 20_000  # in a pass that never comes to a backward pass
_MOST_MODELS = 8
_LAST_WAIT = 0.1


class Inspector:
    """The hooks of one process, and what they have found."""

    def __init__(self, torch: Any, budget: TimeBudget | None = None) -> None:
        self._torch, self._budget = torch, budget or TimeBudget()
        self._make_grads = torch.autograd._make_grads
        self._release = tuple(int(part) for part in torch.__version__.split(".")[:2])
        self._is_on = True
        self._limits: dict[str, str] = {}  # what could not be inspected, by name, with a detail
        self._reader, self._modules, self._finder = Reader(torch), ModuleIndex(), OriginFinder()
        self._pass = Pass(self._reader, self._guarded)
        self._replicas: list[Replica] = []
        self._outside_ddp: dict[int, Place] = {}  # the outermost modules so called in this pass
        self._has_run_ddp = False
        self._thread: int | None = None  # the one that trains
        self._steps = StepCounter()
        self._optimizer: weakref.ref[Any] | None = None  # the one whose steps are counted
        self._passes = self._passes_at_step = self._steps_of_one_pass = 0
        self._hooks: list[Any] = []
        self._module_hooks: list[Any] = []
        self._narrowed: tuple[FirstValue | None, Place] = None, None  # an origin's own line

    def install(self) -> None:
        """Register the hooks. They are global, so that no module holds one when it is copied."""
        torch, make_grads = self._torch, self._make_grads
        start_backward = self._guarded(self._start_backward)

        # Torch calls this just before each backward pass. A wrapper of `backward` itself would
        # stand in the job's stacks and tracebacks.
        @wraps(make_grads)
        def watched(outputs: Any, *arguments: Any, **options: Any) -> Any:
            gradients = make_grads(outputs, *arguments, **options)
            start_backward(outputs)
            return gradients

        hide_from_compiler(torch, watched, start_backward)
        optimizers = sys.modules["torch.optim.optimizer"]
        modules = torch.nn.modules.module
        self._hooks = [
            optimizers.register_optimizer_step_post_hook(self._guarded(self._after_update)),
            modules.register_module_module_registration_hook(self._guarded(self._wrap)),
        ]
        torch.autograd._make_grads = watched
        self._hook_modules(self._budget.depth != NO_MODULES)

    def uninstall(self) -> None:
        """Take the hooks off. No hook may do so: torch goes through some of them without a copy."""
        self._torch.autograd._make_grads = self._make_grads
        self._hook_modules(False)
        while self._hooks:
            self._hooks.pop().remove()

    def describe(self) -> dict[str, Any]:
        """The `inspection` field of the probe's state. The probe's own thread calls this."""
        finder, origin = self._finder, self._finder.origin
        narrowed, operation = self._narrowed
        # An optimizer does not count the steps that a scaler skips.
        counts_passes = not self._steps.count or 2 * self._steps_of_one_pass > self._steps.count
        return {
            "passes": finder.passes,
            "bad_losses": finder.bad_losses,
            "bad_weights": finder.has_bad_weights,
            "origin": origin
            and {
                **origin.check.site._asdict(),
                "operation": operation if narrowed is origin else None,
                "number": origin.number,
                "order": origin.check.order,
                "step": origin.number if counts_passes else origin.updates,
            },
            "replicas": [each.describe() for each in self._replicas],
            "bypasses": [each.bypass for each in self._replicas],
            "limits": {**self._limits, **{each.limit: "" for each in self._replicas if each.limit}},
        }

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        """The function as a hook that returns nothing, is not compiled, and cannot fail."""
        torch = self._torch
        owner = "compiler" if self._release >= (2, 3) else "_utils"  # it may not be imported yet
        set_compiler, clock = torch._C._dynamo.eval_frame.set_eval_frame, self._budget.clock

        def hook(*arguments: Any) -> None:
            if not hasattr(torch, owner) or getattr(torch, owner).is_compiling() or not self._is_on:
                return
            compiler, start, before = set_compiler(None), clock(), self._reader.launches
            try:
                function(*arguments)
            except Exception as error:
                if is_from_signal_handler(error.__traceback__):
                    raise
                self._turn_off(error)
            finally:
                self._budget.charge(clock() - start, self._reader.launches - before)
                set_compiler(compiler)

        return hook

    def _turn_off(self, error: Exception) -> None:
        self._is_on = False
        self._limits["error"] = type(error).__name__
        self._hook_modules(False)
        self._stop_narrowing()

    def after_fork(self) -> None:
        """Stay off in the child of a process that has used the hooks, such as a loader's worker."""
        if self._passes or self._pass.checks:
            self._is_on = False

    def _hook_modules(self, wanted: bool) -> None:
        hooks = self._torch.nn.modules.module
        if wanted and not self._module_hooks:
            self._module_hooks = [
                hooks.register_module_forward_pre_hook(self._guarded(self._enter)),
                hooks.register_module_forward_hook(self._guarded(self._leave)),
            ]
        while self._module_hooks and not wanted:
            self._module_hooks.pop().remove()

    def _may_look(self) -> bool:
        """Whether an operation of ours would simply run, and not be recorded or transformed.

        During a backward pass, a module runs only for a checkpoint, which was seen before.
        """
        torch, native = self._torch, self._torch._C
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._limits["captured"] = ""
            return False
        return not (
            native._current_graph_task_id() != -1
            or native._len_torch_dispatch_stack()
            or native._get_tracing_state()
            or native._functorch.peek_interpreter_stack()
        )

    def _is_training(self) -> bool:
        return bool(self._torch.is_grad_enabled()) and self._thread in (None, get_ident())

    def _wrap(self, parent: Any, name: str, child: Any) -> None:
        """Notice that DDP or torch.compile wraps a model."""
        if name == "_orig_mod":  # it would warn of the hooks, and compile again if they change
            self._limits["compiled"] = ""
            self._hook_modules(False)
        elif name == "module" and isinstance(
            parent, self._torch.nn.parallel.DistributedDataParallel
        ):
            number = self._replicas[-1].number + 1 if self._replicas else 0
            others = [each for each in self._replicas if each.model() is not parent]
            self._replicas = [*others, Replica(parent, number)][-_MOST_MODELS:]

    def _enter(self, module: Any, arguments: Any) -> None:
        if not self._is_training():
            return
        known, depth = self._modules.of(module), self._budget.depth
        is_first = self._pass.has_loss or not self._pass.checks
        if (known.depth > depth and not is_first) or not self._may_look():
            self._pass.calls += 1
            return
        if known.is_transform and not self._tracks_gradient(arguments):
            return
        if self._pass.has_loss or len(self._pass.checks) > _MOST_CHECKS:
            self._end_pass()
        self._pass.calls += 1
        if is_first:
            self._start_narrowing()
        is_outermost = known.is_root or is_first
        if is_outermost:
            # A global hook is not given the keyword arguments, so they come from torch's frame.
            arguments = (*arguments, *sys._getframe(2).f_locals.get("kwargs", {}).values())
        if is_outermost or known.depth == 0:
            self._note_use_of_ddp(module)
        self._pass.enter(known, arguments, is_outermost)
        if depth == EVERYTHING:
            self._pass.watch_gradients(known, module)

    def _leave(self, module: Any, arguments: Any, output: Any) -> None:
        if not self._is_training():
            return
        known = self._modules.of(module)
        if known.is_transform and not self._tracks_gradient(output):
            return
        self._pass.calls += 1
        if known.depth <= self._budget.depth and self._may_look():
            self._pass.leave(known, output)

    def _start_narrowing(self) -> None:
        """Record one pass's operations, which is slow, once the weights are ruined anyway."""
        finder, origin = self._finder, self._finder.origin
        if not (origin and finder.has_bad_weights) or origin is self._narrowed[0]:
            return
        self._narrowed = origin, None
        site = origin.check.site
        is_between_checks = site.stage in (FORWARD, LOSS, BACKWARD) and site.where != "anywhere"
        if is_between_checks and not has_compiled():
            self._pass.operations = OperationFinder(self._torch, site)

    def _stop_narrowing(self) -> None:
        operations, self._pass.operations = self._pass.operations, None
        if operations:
            operations.stop()
            self._narrowed = self._narrowed[0], operations.place

    def _tracks_gradient(self, value: Any) -> bool:
        return any(each.requires_grad for each in self._reader.tensors_in(value))

    def _note_use_of_ddp(self, module: Any) -> None:
        if self._torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None:
            self._has_run_ddp = True
        elif self._replicas:
            self._outside_ddp[id(module)] = users_line()

    def _start_backward(self, losses: Any) -> None:
        # `torch.autograd.grad` comes this way too, and leaves the weights' gradients alone.
        if sys._getframe(3).f_code.co_name != "backward" or not self._may_look():
            self._stop_narrowing()
            return
        if self._pass.has_loss:
            self._end_pass()
        self._thread = get_ident()
        optimizer = self._optimizer and self._optimizer()
        if optimizer and not (self._budget.depth == EVERYTHING and self._pass.checks):
            self._pass.watch_first_gradient(optimizer)
        if not self._pass.checks and self._module_hooks:
            self._limits["compiled"] = ""
        self._pass.start_backward(losses)
        self._stop_narrowing()
        for replica in self._replicas:
            replica.start_backward(self._reader)
            model = replica.model()
            if self._outside_ddp and not self._has_run_ddp and model is not None:
                places = (self._outside_ddp.get(id(each)) for each in model.module.modules())
                replica.bypass = next(filter(None, places), replica.bypass)

    def _after_update(self, optimizer: Any, arguments: Any, options: Any) -> None:
        if not self._may_look():
            return
        groups = optimizer.param_groups
        weights = (each for group in groups for each in group["params"] if each.grad is not None)
        self._pass.check_weights(islice(weights, None if self._budget.depth == EVERYTHING else 1))
        self._end_pass()
        for replica in self._replicas:
            replica.note_update(optimizer)
        count = self._steps.count
        self._steps.note(optimizer)
        if self._steps.count != count:
            self._optimizer = weakref.ref(optimizer)
            self._steps_of_one_pass += self._passes == self._passes_at_step + 1
            self._passes_at_step = self._passes

    def _end_pass(self) -> None:
        """Send the pass's readings to be judged, and choose how deep to look in the next."""
        self._stop_narrowing()
        done, updates, budget = self._pass, self._steps.count, self._budget
        self._pass = Pass(self._reader, self._guarded)
        self._outside_ddp, self._has_run_ddp = {}, False
        checks, readings = done.close()
        # The step of a second optimizer belongs to the pass before it.
        number = self._passes - (not done.has_loss and not done.calls)
        self._passes += done.has_loss
        self._reader.fetch(readings, lambda got: self._finder.take(checks, got, number, updates))
        budget.settle(self._reader.gpu_bytes, self._modules.deepest)
        self._reader.gpu_bytes = 0
        if budget.depth < self._modules.deepest:
            self._limits["budget"] = ""
        if budget.depth == NO_MODULES or not (has_compiled() or "compiled" in self._limits):
            self._hook_modules(budget.depth != NO_MODULES)

    def finish(self) -> None:
        """Judge the last passes, unless the GPU is busy or stuck."""
        self._guarded(self._judge_rest)()

    def _judge_rest(self) -> None:
        cuda, readings = self._torch.cuda, self._pass.readings
        devices = {each.device for each in readings if type(each) is not float}
        if all(cuda.current_stream(each).query() for each in devices):
            self._end_pass()
            deadline = time.monotonic() + _LAST_WAIT
            while self._reader.is_waiting and time.monotonic() < deadline:
                self._reader.poll()
