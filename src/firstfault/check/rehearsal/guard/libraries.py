"""Change libraries as they are imported, so that they stop the script or pretend to have GPUs."""

from __future__ import annotations

import os
import sys

from .events import SETTINGS, importing_library, note, stop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_JOIN = ("join", "joins the group")
_RANKS = ("join", "starts its ranks")
_DEVICE = ("device", "asks for a device")
_TRAINING = ("training", "runs a model or loads batches")
_LIGHTNING_RUNS = ("Trainer.fit", "Trainer.validate", "Trainer.test", "Trainer.predict")
# For each module, the functions at which the script ends. init_process_group and init_device_mesh
# run until they open a store, so that they still complain of a missing RANK or a wrong backend.
_STOPS: dict[str, dict[str, tuple[str, str]]] = {
    "torch.distributed.distributed_c10d": {"_new_process_group_helper": _JOIN},
    "torch.distributed": dict.fromkeys(("TCPStore.__init__", "FileStore.__init__"), _JOIN),
    "torch.distributed.rpc": {"init_rpc": _JOIN},
    "torch.distributed.launcher.api": {"launch_agent": _RANKS},
    "torch.multiprocessing.spawn": {"start_processes": _RANKS},
    "torch.cuda": dict.fromkeys(("_lazy_init", "set_device"), _DEVICE),
    "torch.xpu": dict.fromkeys(("_lazy_init", "set_device"), _DEVICE),
    "torch.accelerator": dict.fromkeys(
        ("set_device_index", "set_device_idx", "current_device_index"), _DEVICE
    ),
    "torch.nn.modules.module": {"Module.__call__": _TRAINING},
    "torch.utils.data.dataloader": {"DataLoader.__iter__": _TRAINING},
    "torch.autograd": dict.fromkeys(("backward", "grad"), ("training", "computes gradients")),
    "accelerate.state": {"PartialState.__init__": ("join", "sets up accelerate's processes")},
    "accelerate.commands.launch": {"launch_command": _RANKS},
    "deepspeed.comm.comm": {"init_distributed": _JOIN},
    "deepspeed.launcher.runner": {"main": _RANKS},
    "lightning.pytorch.trainer.trainer": dict.fromkeys(_LIGHTNING_RUNS, _RANKS),
    "pytorch_lightning.trainer.trainer": dict.fromkeys(_LIGHTNING_RUNS, _RANKS),
    "lightning.fabric.fabric": {"Fabric.launch": _RANKS},
    "lightning_fabric.fabric": {"Fabric.launch": _RANKS},
    "horovod.common.basics": {"HorovodBasics.init": _JOIN},
    "ray._private.worker": {"init": _JOIN},
    "jax._src.distributed": {"initialize": _JOIN},
    "jax._src.xla_bridge": {"backends": _DEVICE},
    "torch_xla.core.xla_model": {"xla_device": _DEVICE},
}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """An import finder that has the real loader's module patched as soon as it has run."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _STOPS and name not in _PATCHES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            spec.loader = _PatchingLoader(spec.loader)
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def create_module(self, spec: Any) -> Any:
        if spec.name == "mpi4py.MPI":  # importing it calls MPI_Init
            stop(*_JOIN)
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        for path, reason in _STOPS.get(name, {}).items():
            _replace(module, path, _stopping(*reason))
        _PATCHES.get(name, id)(module)


def _replace(owner: Any, path: str, call: Callable[..., Any]) -> None:
    """Put `call` in the place of a function, if this release has it. It gets the original first."""
    from functools import wraps

    *classes, name = path.split(".")
    for each in classes:
        owner = getattr(owner, each, None)
    if original := getattr(owner, name, None):
        setattr(owner, name, wraps(original)(lambda *args, **named: call(original, args, named)))


def _stopping(kind: str, what: str) -> Callable[..., Any]:
    def call(original: Any, args: Any, named: Any) -> Any:
        # Libraries try things out as they are imported, and expect that there may be no GPU.
        library = importing_library() if kind in ("device", "training") else None
        if library is None:
            stop(kind, what)
        if kind == "training":
            return original(*args, **named)
        note("denied", library)
        raise RuntimeError("No CUDA GPUs are available")

    return call


def _answering(event: str, with_gpus: object, without: object) -> Callable[..., Any]:
    """A question about GPUs, which is answered as on a compute node.

    The script then takes the path that it will take there. A library that is being imported is
    told that there are none, or it would go on to use them before the script has begun.
    """

    def call(*_: object) -> object:
        if not SETTINGS["gpus"]:
            return without
        if library := importing_library():
            note("denied", library)
            return without
        note(event)
        return with_gpus

    return call


def _pretend_gpus(module: Any) -> None:
    _replace(module, "is_available", _answering("pretended", True, False))
    _replace(module, "is_bf16_supported", _answering("pretended", True, False))
    _replace(module, "device_count", _answering("counted", SETTINGS["gpus"], 0))
    has_gpus = _answering("pretended", True, False)
    torch = sys.modules["torch"]
    _replace(module, "current_accelerator", lambda *_: torch.device("cuda") if has_gpus() else None)


def _save(original: Any, args: Any, named: Any) -> Any:
    """Stop before torch.save replaces a checkpoint. Pickling a tensor calls it with a buffer."""
    target = args[1] if len(args) > 1 else named.get("f")
    if isinstance(target, (str, os.PathLike)):
        stop("refused", f"write {os.fspath(target)} with torch.save")
    return original(*args, **named)


class _TrainerArguments:
    """Puts off the join in TrainingArguments until its parser has had its say.

    HfArgumentParser builds the dataclasses first, and only then complains of unknown flags.
    """

    depth = 0
    is_due = False

    def patch_parser(self, module: Any) -> None:
        def construct(original: Any, args: Any, named: Any) -> None:
            parser = type(args[0])  # subclasses, such as TRL's, add methods of their own
            for name in dir(parser):
                if name.startswith("parse_"):
                    _replace(parser, name, self.run_then_stop)
            original(*args, **named)

        _replace(module, "HfArgumentParser.__init__", construct)

    def patch_arguments(self, module: Any) -> None:
        arguments = module.TrainingArguments
        _replace(arguments, "__post_init__", self.run_then_stop)
        arguments._setup_devices = property(self.device)
        arguments.world_size = property(lambda _: int(os.environ.get("WORLD_SIZE", "1")))
        for name in ("is_torch_bf16_gpu_available", "is_torch_tf32_available"):
            _replace(module, name, _answering("pretended", True, False))

    def device(self, arguments: Any) -> Any:
        self.is_due = True
        self.stop_if_due()
        arguments.distributed_state, arguments._n_gpu = None, 1
        return sys.modules["torch"].device("cuda:0" if SETTINGS["gpus"] else "cpu")

    def run_then_stop(self, original: Any, args: Any, named: Any) -> Any:
        self.depth += 1
        try:
            result = original(*args, **named)
        finally:
            self.depth -= 1
        rest = result[-1] if isinstance(result, tuple) and result else None
        if self.is_due and not self.depth and rest and isinstance(rest, list):
            note("left-over", " ".join(map(str, rest)))
        self.stop_if_due()
        return result

    def stop_if_due(self) -> None:
        if self.is_due and not self.depth:
            stop("join", "sets up Trainer's processes")


_trainer = _TrainerArguments()
_PATCHES: dict[str, Callable[[Any], object]] = {
    "torch.cuda": _pretend_gpus,
    "torch.accelerator": _pretend_gpus,
    "torch.serialization": lambda module: _replace(module, "save", _save),
    "transformers.hf_argparser": _trainer.patch_parser,
    "transformers.training_args": _trainer.patch_arguments,
    "mpi4py.MPI": id,
}
