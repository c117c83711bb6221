"""Find the first fault in a failed or hung distributed PyTorch job.

The names in `__all__` are the whole public Python interface. Every submodule is internal.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from firstfault.model.errors import InputError

if TYPE_CHECKING:
    from firstfault.api import Diagnosis

__version__ = "0.1.0"
__all__ = ["Diagnosis", "InputError", "__version__", "explain"]


def explain(
    *paths: str | os.PathLike[str],
    attempt: int | None = None,
    causes: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    against: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
) -> Diagnosis:
    """Diagnose one job from its logs, dumps or `run` folder; "-" is standard input.

    `attempt` picks one of several appended launches, counted from 1 (default: the last).
    `causes` are folders of further catalogue entries. `against` are runs that went well, to
    compare this one with. Raises `InputError` when no input can be read.
    """
    from firstfault import api

    folders = [causes] if isinstance(causes, str | os.PathLike) else causes
    goods = [against] if isinstance(against, str | os.PathLike) else against
    return api.explain(paths, attempt=attempt, causes=folders, against=goods, with_plots=True)


def __getattr__(name: str) -> object:
    # Imported late, so that the process which relays a job's output stays small.
    if name == "Diagnosis":
        from firstfault.api import Diagnosis

        return Diagnosis
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
