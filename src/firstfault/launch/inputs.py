"""The files that lint reads: those that it is given, and those that a launch names."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from firstfault.decoding import decode
from firstfault.launch.project import SKIPPED_FOLDERS, Project
from firstfault.launch.recognise import (
    LAUNCH_SUFFIXES,
    SHELL_SUFFIXES,
    FileKind,
    kind_of,
    kind_of_text,
)
from firstfault.launch.text import UNKNOWN, SourceText, Word, split_at_unknowns
from firstfault.model.errors import InputError
from firstfault.model.report import Skipped

LARGEST_FILE = 2 * 2**20
MOST_FILES = 100_000
_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
# What a file in a folder must mention. A `train_batch_size` alone is in trainer_state.json too.
_LAUNCH_KEYWORDS = {
    "deepspeed": r"zero_optimization|train_micro_batch_size_per_gpu|steps_per_print",
    "shell": r"#SBATCH|torchrun|TORCHRUN|torch\.distributed|accelerate\b.{0,40}launch|deepspeed"
    r"|srun|mpirun"
    r"|mpiexec|jsrun|verl\.|actor_rollout_ref|torchtitan|run_train\.sh",
    "manifest": r"PyTorchJob|TrainJob|TrainingRuntime|torchrun|torch\.distributed|accelerate launch"
    r"|deepspeed|verl\.|\.com/gpu|(?m:^num_nodes:)",
    "python": r"torch\.distributed|import distributed|accelerate|deepspeed|Trainer|TrainingArg",
}
_FILE_NAME = re.compile(r"[\w.-]+\.(?:sh|bash|sbatch|slurm|sub|job|pbs|lsf|json|ya?ml)\b")
_REPLACED = re.compile(r"""["' ;]s[/|#@]([A-Z][A-Z\d_]+)[/|#@]""")
_FILLS_IN = re.compile(r"\.(?:format|replace|(?:safe_)?substitute|render)\(")


def source_from(name: str, text: str, first_line: int = 1) -> SourceText:
    """A source from `text`, with plain line ends and no byte-order mark."""
    plain = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return SourceText(name, plain.removesuffix("\x1a"), first_line, "\r\n" in text)


def path_key(path: Word) -> str:
    """A key that is equal for two mentions of one file, even if its path is unknown."""
    if path.text != UNKNOWN or not path.span:
        return os.path.normpath(path.text)
    variable = re.fullmatch(r"\$\{?(\w+)\}?", path.span.text)
    return f"${variable[1]}" if variable else f"{path.span.source.name}:{path.span.start}"


class FileFinder:
    """Opens each file once, and finds the files that a launch names.

    Without `disk` it looks only among the given texts, as for files that came with a log.
    """

    def __init__(self, *, disk: bool = True) -> None:
        self.given: list[SourceText] = []
        self.disk = disk
        self.missing: dict[str, str] = {}  # names that were asked for, and why they were not read
        self.read: dict[str, SourceText] = {}  # by real path, so that each file is one Source
        self.explicit: set[SourceText] = set()  # named by the user, and not found in a folder
        self.accelerate_default: SourceText | None = None  # a config given beside the launch
        # What a script writes before it launches, by `path_key`. None if its text is unknown.
        self.written: dict[str, SourceText | None] = {}
        self.projects: list[Project] = []  # the folders that were given, and then any others

    def project_around(self, folder: Path) -> Project:
        """The given folder that holds `folder`, or else our own if that does, or else `folder`."""
        if not any(project.holds(folder) for project in self.projects):
            self.projects.append(
                ours if (ours := Project(Path())).holds(folder) else Project(folder)
            )
        return next(project for project in self.projects if project.holds(folder))

    def open(self, path: Path) -> SourceText:
        """The file at `path`. Raises InputError if it is unreadable, large or binary."""
        key = os.path.realpath(path)
        if key not in self.read:
            try:
                with path.open("rb") as file:
                    data = file.read(LARGEST_FILE + 1)
            except OSError as error:
                raise InputError(f"{path}: {error.strerror}") from None
            if len(data) > LARGEST_FILE:
                raise InputError(f"{path}: over {LARGEST_FILE >> 20} MB, so not a config or script")
            text = decode(data)
            if "\0" in text:
                raise InputError(f"{path}: binary data, not a config or script")
            self.read[key] = source_from(os.path.normpath(path), text)
        return self.read[key]

    def forget(self, path: Path) -> None:
        """Free a file that turned out to be of no interest."""
        source = self.read.get(os.path.realpath(path))
        if source not in self.explicit:
            self.read.pop(os.path.realpath(path), None)

    def find(self, name: str, folders: Sequence[Path], *, quiet: bool = False) -> SourceText | None:
        """The file that `name` means to a program started in one of `folders`."""
        why = "not found"
        for folder in folders if self.disk else ():
            path = _shortened(folder / name)
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on names that are too long
                try:
                    return self.open(path)
                except InputError as error:
                    why = str(error).removeprefix(f"{path}: ")
        # A cluster's paths seldom exist where lint runs, so a given file of that name stands in.
        base = PurePosixPath(name).name
        alike = [source for source in self.given if PurePosixPath(source.name).name == base]
        if len(alike) == 1:
            return alike[0]
        if not quiet:
            self.missing[str(_shortened(Path(name))) if name.startswith("/") else name] = why
        return None

    def named(self, word: Word, folders: Sequence[Path]) -> SourceText | None:
        """The file that an argument names. For `$UNKNOWN/ds.json`, the known end is tried."""
        if (path := path_key(word)) in self.written:
            if not self.written[path] and word.span:
                self.missing[word.known or word.span.text] = "the script writes it as it runs"
            return self.written[path]
        if word.known is not None:
            return self.find(word.text, folders)
        *_, tail = split_at_unknowns(word.text)
        found = self.find(tail[1:], folders, quiet=True) if tail.startswith("/") else None
        if not found and word.span:
            self.missing[word.span.text] = "its path is known only when the job runs"
        return found


def _shortened(path: Path) -> Path:
    """The path from our own folder, if it is an absolute one that leads into it."""
    is_inside = path.is_absolute() and path.is_relative_to(Path.cwd())
    return path.relative_to(Path.cwd()) if is_inside else path


@dataclass
class LintInputs:
    """The files that were given or found in a given folder, each with its kind."""

    files: FileFinder
    kinds: dict[SourceText, FileKind | None] = field(default_factory=dict)  # None: unrecognised
    roots: list[Path] = field(default_factory=list)  # the folders that were given
    skipped: list[Skipped] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # shell scripts with no sign of a launch
    filled_in: set[str] = field(default_factory=set)  # the names of templates that another fills in
    replaced: set[str] = field(default_factory=set)  # the placeholders that some `sed` replaces

    def add(self, source: SourceText, kind: FileKind | None) -> None:
        if source not in self.kinds:
            self.files.given.append(source)
        self.kinds[source] = kind

    def of_kind(self, kind: FileKind | None) -> list[SourceText]:
        return [source for source, each in self.kinds.items() if each == kind]

    def folders_of(self, source: SourceText) -> tuple[Path, ...]:
        """The folders in which a job that uses `source` may be started, likeliest first."""
        if not self.files.disk:
            return ()
        own = Path(source.name).parent
        above = [p for p in own.parents if any(p.is_relative_to(root) for root in self.roots)]
        return tuple(dict.fromkeys([own, *above, Path()]))


def read_inputs(paths: Sequence[str | os.PathLike[str]]) -> LintInputs:
    """Read these files, standard input for `-`, and the launch files in these folders."""
    inputs = LintInputs(FileFinder())
    for path in map(Path, paths):
        if os.path.isdir(path):  # noqa: PTH112 - Path.is_dir raises on names that are too long
            _add_folder(inputs, path)
            continue
        source = _standard_input() if str(path) == "-" else inputs.files.open(path)
        inputs.files.explicit.add(source)
        inputs.add(source, kind_of(source.name, source.text) or kind_of_text(source.text))
    return inputs


def _standard_input() -> SourceText:
    data = sys.stdin.buffer.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise InputError(f"standard input: over {LARGEST_FILE >> 20} MB, so not a config or script")
    return source_from("standard input", decode(data))


def _add_folder(inputs: LintInputs, folder: Path) -> None:
    inputs.roots.append(Path(os.path.normpath(folder)))
    inputs.files.projects.append(Project(folder))
    before = len(inputs.kinds)
    for path in _candidates(folder, inputs.skipped):
        try:
            source = inputs.files.open(path)
        except InputError as refusal:
            if path.suffix:
                inputs.skipped.append(Skipped(str(path), str(refusal).removeprefix(f"{path}: ")))
            continue
        kind = kind_of(source.name, source.text)
        inputs.filled_in |= _templates_of(source, kind) - {path.name}
        inputs.replaced.update(_REPLACED.findall(source.text) if kind == "shell" else ())
        if kind and re.search(_LAUNCH_KEYWORDS.get(kind, ""), source.text):
            inputs.add(source, kind)
        else:
            inputs.passed_over += [source.name] * (kind == "shell")
            inputs.files.forget(path)
    if len(inputs.kinds) == before:
        inputs.skipped.append(Skipped(str(folder), "holds no launch file"))


def _templates_of(source: SourceText, kind: FileKind | None) -> set[str]:
    """The names of the files that a script fills in, with envsubst, sed or Python's strings."""
    text = source.text.replace("\\\n", " ")
    if kind == "python":
        is_submitter = "sbatch" in text and _FILLS_IN.search(text)
        names = _FILE_NAME.findall(text) if is_submitter else []
        return {name for name in names if name.endswith(SHELL_SUFFIXES)}
    if kind != "shell" and not source.name.endswith("Makefile"):
        return set()
    lines = re.findall(r"(?m)^[^#\n]*\b(?:envsubst|sed|m4|j2|jinja2?)\b.*", text)
    # The template may be named in a variable.
    variables = {name for line in lines for name in re.findall(r"\$\{?(\w+)", line)}
    lines += [value for name, value in re.findall(r"(\w+)=(\S+)", text) if name in variables]
    return set(_FILE_NAME.findall("\n".join(lines)))


def _candidates(folder: Path, skipped: list[Skipped]) -> Iterator[Path]:
    """The files under `folder` whose name and size are those of a launch file."""

    def unreadable(error: OSError) -> None:
        skipped.append(Skipped(str(error.filename), str(error.strerror)))

    seen = 0
    for parent, folders, names in os.walk(folder, onerror=unreadable):
        if parent != str(folder) and any(
            name in _ENVIRONMENT_MARKERS for name in (*names, *folders)
        ):
            folders.clear()
            continue
        folders[:] = sorted(f for f in folders if f[0] != "." and f not in SKIPPED_FOLDERS)
        for name in sorted(names):
            path = Path(parent, name)
            wanted = name.lower().endswith(LAUNCH_SUFFIXES) or "." not in name or "hostfile" in name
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
