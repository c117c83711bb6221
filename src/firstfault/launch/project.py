"""The user's folder of code, and what it shows about a file that a launch names and lacks.

A file that is not here may well be on the cluster. It counts as absent only where the launch's
folder, or the file's own, is known to be in this project.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from firstfault.launch.text import Word

MOST_ENTRIES = 30_000
# Other people's code, and copies that tools keep of the user's own.
SKIPPED_FOLDERS = ("node_modules", "site-packages", "__pycache__", "wandb", "mlruns")
TEMPLATE_NAME = re.compile(r"(?i)template|skeleton|[._]te?mpl\b|\.in\.")
_PLAIN_PATH = re.compile(r"[\w./+-]*\w")  # no address, pattern or list
_COMMON_STEMS = ("train", "main", "run", "finetune", "eval", "config", "args", "params", "env")
_ONLY_LOOK = ("echo", "printf", "cat", "ls")
_BRINGS_FILES = re.compile(
    r"\b(?:git (?:-C \S+ )?(?:clone|checkout|switch|pull|submodule)|wget|curl|tar|unzip|rsync|scp"
    r"|sbcast|make|cp -\w*[ra]\w*|s3|gsutil|download)(?: |$)"
)
# A version 1.x, and not a lower bound: `torch==1.8.0`, `pytorch=1.7`, `PyTorch 1.8.1`, `torch<2`.
_OLD_TORCH = re.compile(
    r"(?i)\b(?:py)?torch(?: *(?:[=~<]=|=)? *v?1\.\d+(?:\.\d+)?(?!\.?\d)"
    r"|[>=,. \d]*< *2(?:\.0)*(?![\d.]))(?!\+(?!c)| (?:or|and) )"
)
_SAYS_VERSIONS = re.compile(r"(?i)(?:requirements|environment|readme|install).*|setup\.py")


class Project:
    """A folder of the user's. It is searched only once a file is missed."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.abspath(root))  # noqa: PTH100 - resolve() would follow links

    def holds(self, path: Path) -> bool:
        return Path(os.path.abspath(path)).is_relative_to(self.root)  # noqa: PTH100

    def named(self, name: str) -> list[Path]:
        """Its files and folders of that name."""
        return self._by_name.get(name, [])

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        found, entries = defaultdict(list), 0
        for parent, folders, names in os.walk(self.root):
            folders[:] = sorted(f for f in folders if f[0] != "." and f not in SKIPPED_FOLDERS)
            for name in (*folders, *names):
                found[name].append(Path(parent, name))
            entries += len(folders) + len(names)
            if entries > MOST_ENTRIES:
                break
        return found

    def is_left_out(self, path: Path) -> bool:
        """Whether a .gitignore covers the path, so that a copy elsewhere may have it."""
        path = Path(os.path.abspath(path))  # noqa: PTH100
        for folder in filter(self.holds, path.parents):
            with suppress(OSError):
                patterns = (folder / ".gitignore").read_text(errors="replace").split("\n")
                inside = f"/{path.relative_to(folder)}/"
                cores = (each.strip().removeprefix("**").strip("/") for each in patterns)
                if any(core and fnmatchcase(inside, f"*/{core}/*") for core in cores):
                    return True
        return False

    def asks_for_old_torch(self, script: Path) -> bool:
        """Whether a list of requirements or a README above the script names a PyTorch 1.x."""
        for folder in filter(self.holds, script.absolute().parents):
            for name in filter(_SAYS_VERSIONS.fullmatch, names_in(folder)):
                with suppress(OSError):
                    if _OLD_TORCH.search((folder / name).read_text(errors="replace")):
                        return True
        return False


class Absence(NamedTuple):
    """What is known of a file that is not there."""

    is_placed: bool  # the folder that should hold it is surely one of the project's
    has_like: bool  # that folder has files with the same suffix
    is_nowhere: bool  # no folder of the project has a file of that name
    may_start_there: bool  # the path is right for a job that is started in a subfolder
    meant: str | None  # the path of a file that was probably meant


class Surroundings(NamedTuple):
    """What is known of the shell at the point where it starts a program."""

    project: Project | None = None  # None if the program's folder may be anywhere
    folders: tuple[Path, ...] = ()
    is_folder_known: bool = False  # otherwise `folders` are guesses
    earlier: Sequence[Sequence[Word]] = ()  # the programs that were run before
    tested: Collection[str] = ()  # the names of the files that the script looks for first
    has_unseen_variables: bool = True  # code that could not be read may have exported any

    def absence(self, name: str) -> Absence | None:
        """Why the file `name` seems absent, or None if it is here or may be there when needed."""
        project, path = self.project, Path(name)
        if not project or not _PLAIN_PATH.fullmatch(name):
            return None
        if path.name in self.tested or self._may_be_made(path):
            return None
        if any(os.path.lexists(folder / path) for folder in self.folders):
            return None
        places = [folder / path for folder in self.folders if project.holds(folder / path)]
        if not places or any(map(project.is_left_out, places)):
            return None
        place = next((each for each in places if names_in(each.parent)), places[0])
        siblings = names_in(place.parent)
        namesakes = project.named(path.name)
        if not siblings and not _may_have_moved(place, namesakes):
            return None
        # `site.yaml.example` is to be copied, and `small.py` may write `small.yaml`.
        if any(each.startswith(path.name) or each == f"{path.stem}.py" for each in siblings):
            return None
        like = [each for each in siblings if Path(each).suffix == path.suffix]
        # Other jobs fill in a template, and leave the results beside it.
        if path.suffix != ".py" and any(map(TEMPLATE_NAME.search, like)):
            return None
        is_known = self.is_folder_known or path.is_absolute()
        elsewhere = [] if is_known else [each for each in namesakes if _may_be(path, each, project)]
        is_below = Project(self.folders[0]).holds
        if elsewhere and (len(namesakes) > 1 or len(path.parts) > 1 or not is_below(elsewhere[0])):
            return None
        renamed = [place.with_name(each) for each in get_close_matches(path.name, like, 1, 0.8)]
        meant = namesakes[0] if len(namesakes) == 1 else next(iter(renamed), None)
        has_folder = any(part != ".." for part in path.parent.parts) and bool(like)
        start = self.folders[[folder / path for folder in self.folders].index(place)]
        return Absence(
            is_known or has_folder,
            bool(like),
            not namesakes,
            bool(elsewhere),
            os.path.relpath(meant, start) if meant else None,
        )

    def respelt(self, name: str) -> str | None:
        """The path of a file that differs from the absent `name` in case or punctuation only."""
        project, path = self.project, Path(name)
        if not project or not _PLAIN_PATH.fullmatch(name) or not path.suffix:
            return None
        if path.name in self.tested or self._may_be_made(path):
            return None
        places = [folder / path for folder in self.folders]
        if any(os.path.lexists(each) or project.is_left_out(each) for each in places):
            return None
        paths = (os.path.relpath(f, at) for f in project.named(path.name) for at in self.folders)
        return next((each for each in paths if _spelling(each) == _spelling(name)), None)

    def _may_be_made(self, path: Path) -> bool:
        """Whether an earlier command may make the file, or bring its folder."""
        commands = (
            " ".join(word.text for word in words)
            for words in self.earlier
            if words[0].text not in _ONLY_LOOK
        )
        return any(path.name in text or _BRINGS_FILES.search(text) for text in commands)


def _spelling(path: str) -> str:
    """The path without case and punctuation, but for each step to a parent."""
    return re.sub(r"[./_-]", "", os.path.normpath(path).replace("../", "^")).lower()


def _may_have_moved(place: Path, namesakes: Sequence[Path]) -> bool:
    """Whether a file whose folder is missing too has moved, and is no clone's or earlier run's."""
    nearest = next((each for each in place.parents if os.path.lexists(each)), place)
    if len(namesakes) != 1 or not names_in(nearest):  # an empty folder is a submodule of git
        return False
    is_near = nearest == place.parent.parent and place.suffix == ".py"
    return is_near or place.stem not in _COMMON_STEMS


def _may_be(path: Path, found: Path, project: Project) -> bool:
    """Whether `path` leads to `found` from some folder, or from outside a copy of the project."""
    parts = tuple(part for part in path.parts if part != "..")
    inside = found.relative_to(project.root).parts
    return found.parts[-len(parts) :] == parts or parts[-len(inside) :] == inside


def names_in(folder: Path) -> list[str]:
    """The sorted names in a folder, or none if it cannot be listed."""
    try:
        return sorted(each.name for each in folder.iterdir())
    except (OSError, ValueError):
        return []
