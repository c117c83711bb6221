"""The files that `lint` is given, and the launch files in its folders."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from firstfault.launch.inputs.files import LARGEST_FILE, Files, decode, source_from
from firstfault.launch.recognise import (
    JSON_SUFFIXES,
    SHELL_SUFFIXES,
    YAML_SUFFIXES,
    Kind,
    kind_of,
    kind_of_text,
)
from firstfault.launch.text import Source
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped

MOST_FILES = 100_000
_SUFFIXES = (".py", *SHELL_SUFFIXES, *YAML_SUFFIXES, *JSON_SUFFIXES)
# Other people's code, and copies that tools keep of the user's own.
_NOT_ENTERED = ("node_modules", "site-packages", "__pycache__", "wandb", "mlruns")
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")
_TELLING = {
    "shell": r"#SBATCH|torchrun|torch\.distributed|accelerate[ -]launch|deepspeed|srun|mpirun",
    "python": r"torch\.distributed|import distributed|accelerate|deepspeed|Trainer|TrainingArg",
}


@dataclass
class Inputs:
    files: Files
    kinds: dict[Source, Kind | None] = field(default_factory=dict)  # None is no launch file
    roots: list[Path] = field(default_factory=list)  # the folders that were given
    skipped: list[Skipped] = field(default_factory=list)

    def add(self, source: Source, kind: Kind | None) -> None:
        if source not in self.kinds:
            self.files.given.append(source)
        self.kinds[source] = kind

    def of_kind(self, kind: Kind | None) -> list[Source]:
        return [source for source, each in self.kinds.items() if each == kind]

    def folders_of(self, source: Source) -> tuple[Path, ...]:
        """Where a job that `source` belongs to may be started."""
        if not self.files.disk:
            return ()
        own = Path(source.name).parent
        above = [p for p in own.parents if any(p.is_relative_to(root) for root in self.roots)]
        return tuple(dict.fromkeys([own, *above, Path()]))


def read_inputs(paths: Sequence[str | os.PathLike[str]]) -> Inputs:
    inputs = Inputs(Files())
    for path in map(Path, paths):
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on names that are too long
            _add_folder(inputs, path)
            continue
        source = _standard_input() if str(path) == "-" else inputs.files.open(path)
        inputs.files.named_outright.add(source)
        inputs.add(source, kind_of(source.name, source.text) or kind_of_text(source.text))
    return inputs


def _standard_input() -> Source:
    data = sys.stdin.buffer.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise InputError(f"standard input: over {LARGEST_FILE >> 20} MB, so not a config or script")
    return source_from("standard input", decode(data))


def _add_folder(inputs: Inputs, folder: Path) -> None:
    inputs.roots.append(Path(os.path.normpath(folder)))
    before = len(inputs.kinds)
    for path in _candidates(folder, inputs.skipped):
        try:
            source = inputs.files.open(path)
        except InputError as refusal:
            if path.suffix:
                inputs.skipped.append(Skipped(str(path), str(refusal).removeprefix(f"{path}: ")))
            continue
        kind = kind_of(source.name, source.text)
        if kind and re.search(_TELLING.get(kind, ""), source.text) and _is_config(source, kind):
            inputs.add(source, kind)
        else:
            inputs.files.forget(path)
    if len(inputs.kinds) == before:
        inputs.skipped.append(Skipped(str(folder), "holds no launch file"))


def _is_config(source: Source, kind: Kind) -> bool:
    """trainer_state.json and other records of a run have a `train_batch_size` too."""
    signs = r"zero_optimization|train_micro_batch_size_per_gpu|steps_per_print"
    return kind != "deepspeed" or bool(re.search(signs, source.text))


def _candidates(folder: Path, skipped: list[Skipped]) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        skipped.append(Skipped(str(error.filename), str(error.strerror)))

    seen = 0
    for parent, folders, names in os.walk(folder, onerror=unreadable):
        if parent != str(folder) and any(name in _ENVIRONMENTS for name in (*names, *folders)):
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in _NOT_ENTERED)
        for name in sorted(names):
            path = Path(parent, name)
            wanted = name.lower().endswith(_SUFFIXES) or "." not in name or "hostfile" in name
            if wanted and not name.startswith(".") and _is_small_file(path):
                yield path
        seen += len(names)
        if seen > MOST_FILES:
            skipped.append(Skipped(str(folder), f"all after its first {MOST_FILES:,} files"))
            return


def _is_small_file(path: Path) -> bool:
    try:
        return path.is_file() and path.stat().st_size <= LARGEST_FILE
    except OSError:
        return False
