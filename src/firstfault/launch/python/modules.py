"""Finds the user's own modules that a script imports. They are parsed, and not followed."""

from __future__ import annotations

import ast
import os
import re
import symtable
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.inputs import FileFinder
from firstfault.launch.project import names_in
from firstfault.launch.python.libraries import LIBRARIES, package
from firstfault.launch.python.statements import parse_python
from firstfault.launch.python.values import TrainingScript
from firstfault.launch.text import SourceText, Span
from firstfault.model.errors import InputError

MOST_MODULES = 60  # for one script; `run` waits for lint
_MAKES_NAMES = re.compile(
    r"(?m)import \*|^(?:def )?__getattr__|globals\(\)|locals\(\)|sys\.modules|__path__|\bexec\("
)


class Import(NamedTuple):
    """One module that an import statement names."""

    module: str  # dotted; it starts with a dot for each level of a relative import
    names: tuple[str, ...]  # those after `from module import`
    span: Span
    is_sure: bool  # it runs whenever the file does, and nothing catches its failure


class Unresolved(NamedTuple):
    """A sure import of a module or name that is not in `place`, the folder or file for it."""

    statement: Import
    name: str
    place: Path
    source: SourceText | None = None  # the file, if it is a name that is missing
    needs_package: bool = False  # the name is a module's, and `place` is a plain file


@dataclass
class LocalModules:
    """The modules that a script leads to, and the imports among them that would fail."""

    sources: dict[str, SourceText] = field(default_factory=dict)  # by absolute path
    homes: dict[str, Path] = field(default_factory=dict)  # the folder of each top-level name
    is_whole: bool = True  # False if some were left unread
    malformed: list[MalformedError] = field(default_factory=list)
    unresolved: list[Unresolved] = field(default_factory=list)
    foreign: list[Import] = field(default_factory=list)  # the script's sure imports of no such file

    def mention(self, pattern: str) -> bool:
        return any(re.search(pattern, source.text) for source in self.sources.values())

    def source_of(self, module: str) -> SourceText | None:
        """The file of a dotted module name, if it was read."""
        home = self.homes.get(package(module))
        file = _file_of(home.joinpath(*module.split("."))) if home else None
        return self.sources.get(str(file.absolute())) if file else None


def read_modules(
    script: TrainingScript, path: Sequence[Path], likely: Sequence[Path], files: FileFinder
) -> LocalModules:
    """The modules in the folders of `path`, and in `likely` ones that may be installed."""
    reader = _ModuleReader(path, likely, files)
    for statement in imports_of(script.source):
        sure = statement._replace(is_sure=statement.span.row + 1 in script.sure_import_lines)
        reader.resolve(sure)
        top = package(sure.module)
        if sure.is_sure and top not in LIBRARIES and top not in reader.found.homes:
            reader.found.foreign.append(sure)
    reader.read_waiting()
    return reader.found


class _ModuleReader:
    """Reads modules breadth first, and those that are surely imported before the others."""

    def __init__(self, path: Sequence[Path], likely: Sequence[Path], files: FileFinder) -> None:
        self.path, self.likely, self.files = path, likely, files
        self.found = LocalModules()
        self.sought = set(sys.stdlib_module_names)
        self.sure: deque[SourceText] = deque()
        self.unsure: deque[SourceText] = deque()

    def read_waiting(self) -> None:
        done = set()
        while self.sure or self.unsure:
            is_sure = bool(self.sure)
            source = (self.sure or self.unsure).popleft()
            if source in done:
                continue
            done.add(source)
            try:
                for statement in imports_of(source):
                    self.resolve(statement._replace(is_sure=statement.is_sure and is_sure))
            except MalformedError as fault:
                self.found.malformed += [fault] * is_sure
            except InputError:
                self.found.is_whole = False

    def resolve(self, statement: Import) -> None:
        """Open each package on the way to the module, and look for the names in the last."""
        dotted = statement.module.lstrip(".")
        level = len(statement.module) - len(dotted)
        own = Path(statement.span.source.name).parent
        place = Path(os.path.normpath(own.joinpath(*[".."] * (level - 1)))) if level else None
        place = place or self._home_of(package(dotted))
        if not place:
            return
        source = self._open(place / "__init__.py", statement) if level else None
        parts = list(filter(None, dotted.split(".")))
        for part, following in zip_longest(parts, parts[1:]):
            if not _has_module(place, part):
                if not (source and _MAKES_NAMES.search(source.text)):
                    self._miss(Unresolved(statement, part, place))
                return
            place /= part
            source = self._open(_file_of(place), statement)
            if following and not os.path.isdir(place):  # noqa: PTH112
                # A file off the path does not hide an installed package of its name.
                is_found = level or part != parts[0] or place.parent in self.path
                if is_found and source and not _MAKES_NAMES.search(source.text):
                    self._miss(Unresolved(statement, following, Path(source.name), source, True))
                return
        bound = names_bound_in(source) if source and statement.names else None
        for name in statement.names:
            if name in (bound or ()):
                continue
            if _has_module(place, name):
                self._open(_file_of(place / name), statement)
            elif source and bound is not None:
                self._miss(Unresolved(statement, name, Path(source.name), source))
            elif not _file_of(place):
                self._miss(Unresolved(statement, name, place))

    def _miss(self, unresolved: Unresolved) -> None:
        self.found.unresolved += [unresolved] * unresolved.statement.is_sure

    def _home_of(self, name: str) -> Path | None:
        """The folder that holds a top-level module. A bare folder loses to any other package."""
        if name not in self.sought:
            self.sought.add(name)
            folders = [*self.path, *(() if name in LIBRARIES else self.likely)]
            homes = [each for each in folders if _file_of(each / name)]
            if not homes and name not in LIBRARIES:
                homes = [each for each in folders if any(map(_is_python, names_in(each / name)))]
            if homes:
                self.found.homes[name] = homes[0]
        return self.found.homes.get(name)

    def _open(self, file: Path | None, statement: Import) -> SourceText | None:
        if not file or not os.path.isfile(file):  # noqa: PTH113
            return None
        key = str(file.absolute())
        if key not in self.found.sources and len(self.found.sources) < MOST_MODULES:
            with suppress(InputError):
                self.found.sources[key] = self.files.open(file)
        if source := self.found.sources.get(key):
            (self.sure if statement.is_sure else self.unsure).append(source)
        self.found.is_whole &= source is not None
        return source


def _is_python(name: str) -> bool:
    return name.endswith(".py")


def _file_of(module: Path) -> Path | None:
    """The source of the package or module at this path, which has no suffix."""
    files = (module / "__init__.py", Path(f"{module}.py"))
    return next(filter(os.path.isfile, files), None)


def _has_module(folder: Path, name: str) -> bool:
    """Whether the folder has that module, as source, a folder, or something to be compiled."""
    return bool(_file_of(folder / name)) or any(
        package(each) == name and not each.endswith((".bak", ".orig")) for each in names_in(folder)
    )


@lru_cache(maxsize=2048)
def imports_of(source: SourceText) -> tuple[Import, ...]:
    """Every import of a file. Raises MalformedError if it does not parse."""
    return tuple(_imports_in(parse_python(source).body, source, is_sure=True))


def _imports_in(nodes: Sequence[ast.AST], source: SourceText, *, is_sure: bool) -> Iterator[Import]:
    for node in nodes:
        if isinstance(node, ast.Import):
            span = source.line_span(node.lineno - 1)
            yield from (Import(each.name, (), span, is_sure) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            names = tuple(each.name for each in node.names if each.name != "*")
            yield Import(module, names, source.line_span(node.lineno - 1), is_sure)
        else:
            inner = [each for each in ast.iter_child_nodes(node) if not isinstance(each, ast.expr)]
            yield from _imports_in(inner, source, is_sure=False)


@lru_cache(maxsize=2048)
def names_bound_in(source: SourceText) -> frozenset[str] | None:
    """The names that a module may define, or None if its text cannot tell."""
    if _MAKES_NAMES.search(source.text):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            symbols = symtable.symtable(source.text, source.name, "exec").get_symbols()
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None
    bound = (s for s in symbols if s.is_assigned() or s.is_imported() or s.is_declared_global())
    return frozenset(symbol.get_name() for symbol in bound)
