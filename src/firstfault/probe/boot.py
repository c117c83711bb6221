"""Start the probe in a process that has a rank or imports torch, and do nothing in any other."""

from __future__ import annotations

import atexit
import os
import sys

from . import environment

_started = False


class _TorchImportHook:
    """An import finder that only notices that torch is being imported."""

    def __init__(self, archive: str) -> None:
        self.archive = archive

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("torch", "torch.distributed"):
            _on_torch_import(self.archive)
        elif name == "torch.optim.sgd":  # by now, the optimizers' base class is whole
            _count_steps()


def install(archive: str) -> None:
    """Set the probe up in a Python that is starting. `archive` is the probe's zip file."""
    try:
        environment.hide_defaults()
        if environment.is_later_job(archive):
            return
        sys.meta_path.insert(0, _TorchImportHook(archive))
        if "torch" in sys.modules:
            _on_torch_import(archive)
            _count_steps()
        elif environment.names_a_rank() and not environment.is_inherited():
            _start_early(archive)
        elif not environment.is_inherited():
            atexit.register(_record_early_failure, archive, sys.path.copy())
    except Exception:
        pass


def _record_early_failure(archive: str, path: list[str]) -> None:
    """Record what a script ran on that failed before it imported torch, and so has no probe."""
    if _started or not isinstance(getattr(sys, "last_value", None), Exception):
        return
    own, sys.path = sys.path, path  # the script's files must not pass for Python's modules
    try:
        from .monitor.provenance import record_early_failure

        record_early_failure(archive, own)
    except Exception:
        pass
    finally:
        sys.path = own


def _start_early(archive: str) -> None:
    """Start before the script, then unload the modules that its own files would have shadowed.

    The script's folder is not on the path yet, and its own `signal.py` must still be found.
    """
    before = set(sys.modules)
    _start(archive)
    script = getattr(sys, "argv", [""])[0]
    folder = os.path.dirname(os.path.realpath(script)) if os.path.isfile(script) else "."
    own = {
        name.partition(".")[0]
        for name in os.listdir(folder)
        if name.endswith(".py")
        or (name in sys.modules and os.path.isfile(f"{folder}/{name}/__init__.py"))
    }
    for name in sys.modules.keys() - before - set(sys.builtin_module_names):
        if name.partition(".")[0] in own:
            del sys.modules[name]


def _on_torch_import(archive: str) -> None:
    try:
        if version := getattr(sys.modules.get("torch"), "__version__", None):
            environment.set_defaults(str(version))
        _start(archive)
        if _started:
            sys.modules[f"{__package__}.rank"].start_sampling()
    except Exception:
        pass


def _count_steps() -> None:
    try:  # noqa: SIM105
        sys.modules[f"{__package__}.steps"].install()  # which is loaded only with a probe
    except Exception:
        pass


def _start(archive: str) -> None:
    global _started
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()  # or reading a stack may crash
    if not _started and has_gil and sys.platform == "linux" and os.access("/proc/self", os.R_OK):
        _started = True
        from .rank import start

        start(archive)
