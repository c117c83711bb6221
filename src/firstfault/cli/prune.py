"""`firstfault prune`: list or delete old run folders."""

from __future__ import annotations

import math
import os
from pathlib import Path

import click

from firstfault.cli.options import ANY_PATH, Amount
from firstfault.cli.output import write
from firstfault.model.errors import InputError
from firstfault.model.words import counted, size
from firstfault.read.run_folder.layout import DEFAULT_PARENT
from firstfault.render.printable import printable


@click.command()
@click.argument("folders", nargs=-1, type=ANY_PATH, metavar="[DIR...]")
@click.option(
    "--older-than",
    type=Amount("days"),
    default=30.0,
    metavar="DAYS",
    help="Take the runs that have not changed for so long (default: 30).",
)
@click.option("--unfinished", is_flag=True, help="Also take runs whose end was never recorded.")
@click.option("--delete", is_flag=True, help="Delete them; by default they are only listed.")
def command(folders: tuple[Path, ...], older_than: float, unfinished: bool, delete: bool) -> int:
    """List your old run folders, or delete them.

    DIR is searched to any depth; the default is firstfault-runs. Only what `run` wrote is deleted.

    \b
    Example: firstfault prune --older-than 14 --delete
    """
    if os.name != "posix":
        raise InputError("`prune` needs Linux")
    if not (math.isfinite(older_than) and older_than >= 0):
        raise InputError("--older-than must be a number of days, at least 0")
    if not folders and os.path.lexists(DEFAULT_PARENT):
        folders = (DEFAULT_PARENT,)
    for folder in folders:
        _check(folder)

    from firstfault.run.pruning import DAY, prune

    sizes, has_failed, has_old = [], False, False
    verb = "deleted" if delete else "would delete"
    for folder in folders:
        for run in prune(folder, older_than * DAY, delete=delete, unfinished=unfinished):
            if run.kept_because:
                line = f"kept {run.path}: {run.kept_because}"
            else:
                age = counted(int(run.age // DAY), "day")
                line = f"{verb} {run.path}: {age} old, {size(run.size)}"
                sizes.append(run.size)
            has_old = True
            has_failed |= run.has_failed
            write(f"{printable(line)}\n", None)
    if not has_old:
        where = printable(", ".join(map(str, folders or [DEFAULT_PARENT])))
        write(f"no run in {where} is older than {older_than:g} days (see --older-than)\n", None)
        return 0
    hint = "; add --delete to do so" if sizes and not delete else ""
    write(f"{verb} {counted(len(sizes), 'run')}, {size(sum(sizes))}{hint}\n", None)
    return int(has_failed)


def _check(folder: Path) -> None:
    """Raise `InputError` unless the folder can be searched."""
    if os.path.islink(folder):  # noqa: PTH114
        real = os.path.realpath(folder)
        raise InputError(f"{folder} is a symbolic link, which prune never follows; give {real}")
    try:
        os.scandir(folder).close()
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
