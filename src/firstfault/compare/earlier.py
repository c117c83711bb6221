"""Find the last good run of a launch, in its own run folder or beside it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from firstfault.probe.system.files import LAUNCH, PROVENANCE, names_in, read_json
from firstfault.read.run_folder import layout
from firstfault.read.run_folder.provenance import read_record

_MOST_LISTED, _MOST_LOOKED_AT, _MOST_RECORDS = 2000, 100, 16
_NO_SCRIPT = {"", "-", "-c", "-m"}


def last_good_attempt(root: Path) -> int | None:
    """The number of the last attempt in a run folder that ended well."""
    numbers = reversed(layout.attempt_numbers(names_in(root)))
    return next((each for each in numbers if _ended_well(layout.attempt_folder(root, each))), None)


def earlier_good_run(attempt: Path) -> tuple[Path, int] | None:
    """The run folder and the number of the last good attempt before this one, of the same script.

    Folders beside this one count only in the default place, where each launch gets its own.
    """
    scripts, root = _scripts(attempt), attempt.parent
    if not scripts:
        return None
    own = layout.attempt_numbers([attempt.name])[0]
    earlier = [(root, each) for each in layout.attempt_numbers(names_in(root)) if each < own]
    if root.absolute().parent.name == layout.DEFAULT_PARENT.name:
        earlier[:0] = _beside(root if root.name else root.absolute(), _changed(attempt / LAUNCH))
    for folder, number in reversed(earlier[-_MOST_LOOKED_AT:]):
        other = layout.attempt_folder(folder, number)
        if _ended_well(other) and scripts & _scripts(other):
            return folder, number
    return None


def _beside(root: Path, before: float) -> Iterator[tuple[Path, int]]:
    """The attempts of the newest folders beside `root` that ended before a time, oldest first."""
    folders = (root.parent / name for name in names_in(root.parent)[-_MOST_LISTED:])
    ended = sorted((_changed(each / layout.DIAGNOSIS), each) for each in folders)
    earlier = [each for time, each in ended if 0 < time <= before and each != root]
    for folder in earlier[-_MOST_LOOKED_AT:]:
        yield from ((folder, number) for number in layout.attempt_numbers(names_in(folder)))


def _changed(path: Path) -> float:
    with suppress(OSError):
        return path.stat().st_mtime
    return 0.0


def _ended_well(attempt: Path) -> bool:
    saved = read_json(attempt / layout.DIAGNOSIS) or {}
    is_sound = saved.get("outcome") == "no-failure" and not saved.get("anomalies")
    return is_sound and saved.get("ended") is True


def _scripts(attempt: Path) -> set[str]:
    names = names_in(attempt / PROVENANCE)[:_MOST_RECORDS]
    records = filter(None, (read_record(attempt, name) for name in names))
    return {record.script for record in records} - _NO_SCRIPT
