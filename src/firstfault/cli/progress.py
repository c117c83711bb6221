"""Progress bars. They are drawn only on a terminal, and leave nothing on it."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

_QUIET_SECONDS = 1.0  # most logs are read before rich would have loaded
_REDRAW_SECONDS = 0.1


@contextmanager
def reading(paths: Sequence[str]) -> Iterator[Callable[[int], None] | None]:
    """Gives the function to call with each further count of bytes."""
    if not _is_watched():
        yield None
        return
    started, done = time.monotonic(), 0
    show: Callable[[int], None] | None = None
    with ExitStack() as stack:

        def advance(count: int) -> None:
            nonlocal done, show
            done += count
            if show is None and time.monotonic() - started > _QUIET_SECONDS:
                show = _start_bar(stack, _total(paths))
            if show:
                show(done)

        yield advance


@contextmanager
def explaining() -> Iterator[Callable[[int, int], None]]:
    """Gives the function to call with the number of jobs done, and of all."""
    if not _is_watched():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    # With no thread to refresh it and no stream redirected, workers can be forked under it.
    with Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task, drawn = bar.add_task("finding jobs", total=None), 0.0

        def advance(done: int, total: int) -> None:
            nonlocal drawn
            if time.monotonic() - drawn >= _REDRAW_SECONDS:
                bar.update(
                    task, description="explaining", completed=done, total=total, refresh=True
                )
                drawn = time.monotonic()

        yield advance


def _is_watched() -> bool:
    return sys.stderr is not None and sys.stderr.isatty()


def _total(paths: Sequence[str]) -> int | None:
    """Only for plain files: a second walk over a large folder would cost too much."""
    files = [Path(path) for path in paths]
    return sum(file.stat().st_size for file in files) if all(map(Path.is_file, files)) else None


def _start_bar(stack: ExitStack, total: int | None) -> Callable[[int], None]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    columns = ("reading", BarColumn(), DownloadColumn(), TransferSpeedColumn())
    bar = stack.enter_context(Progress(*columns, console=Console(stderr=True), transient=True))
    task = bar.add_task("", total=total)
    return lambda done: bar.update(task, completed=done)
