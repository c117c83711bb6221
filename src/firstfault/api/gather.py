"""Hand each input to the reader that knows it."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from firstfault.catalogue.matcher import Matcher
from firstfault.launch.recognise import is_launch_file, may_hold_launch_text
from firstfault.model.chunks import Chunk, join_chunks
from firstfault.model.errors import InputError
from firstfault.model.events import Event
from firstfault.model.logs import Log
from firstfault.model.observations import Observations
from firstfault.model.report import Attempt, Diagnosis, Skipped
from firstfault.read.dumps import DumpReader, embedded
from firstfault.read.log.reader import LogReader, unwrapped
from firstfault.read.names import describe
from firstfault.read.run_folder import read_run_folders
from firstfault.read.run_folder.layout import DEFAULT_PARENT, run_folders_in
from firstfault.read.saved_reports import is_own_report, is_saved_diagnosis, load_diagnosis
from firstfault.read.sources import Source, open_sources
from firstfault.read.sources.limits import Refused

if TYPE_CHECKING:
    from firstfault.read.run_folder.attempt import AttemptState

_LARGEST_SAVED = 256 << 20
_LARGEST_PASTE, _LARGEST_SCRIPT, _MOST_LINTED = 256 << 10, 1 << 20, 32
_MANY_FILES = 64  # past these, each is taken to be one rank's, and less is asked of it
_LOGS = (".log", ".out", ".err")
_NOT_LOGS = (
    "README.md",
    ".rst",
    ".toml",
    ".cfg",
    ".ini",
    ".lock",
    ".c",
    ".cc",
    ".cpp",
    ".cu",
    ".h",
)


@dataclass
class Gathered:
    """Everything that was read from the inputs."""

    logs: list[Log] = field(default_factory=list)
    observations: Observations = field(default_factory=Observations)
    launch_files: dict[str, str] = field(default_factory=dict)
    pastes: dict[str, str] = field(default_factory=dict)  # logs that may quote such files
    saved: list[Diagnosis] = field(default_factory=list)
    run_attempts: tuple[Attempt, ...] = ()
    run_state: AttemptState | None = None
    skipped: list[Skipped] = field(default_factory=list)
    files: int = 0  # that hold evidence
    bytes: int = 0

    def observed_files(self, matcher: Matcher) -> list[Log]:
        """The events from dumps and watchers, file by file.

        Those whose path names an attempt go among the logs; the rest are returned.
        """
        by_file: dict[str, list[Event]] = defaultdict(list)
        for event in self.observations.events:
            by_file[event.file].append(unwrapped(event))
        files = [
            Log(name, matcher.matched(events), launch=describe(name)[1])
            for name, events in by_file.items()
        ]
        self.logs += [file for file in files if file.launch]
        return [file for file in files if not file.launch]

    def why_nothing_was_read(self) -> str:
        if self.launch_files and not self.skipped:
            name = next(iter(self.launch_files))
            return f"{name}: a config or script, not a log; `firstfault lint` checks those"
        if not self.skipped:
            return "give a log file, a folder, or - for standard input"
        others = len(self.skipped) - 1
        more = f" (and {others} more that cannot be read)" if others else ""
        return f"{self.skipped[0].what}: {self.skipped[0].why}{more}"


def read_inputs(
    paths: list[str],
    reader: LogReader,
    matcher: Matcher,
    attempt: int | None,
    progress: Callable[[int], None] | None,
) -> Gathered:
    found = Gathered()
    named = set(paths)
    paths = [each for path in paths for each in _beside_run_folders(path)]
    runs = {path: run_folders_in(Path(path)) for path in paths if os.path.isdir(path)}  # noqa: PTH112
    if folders := [folder for each in runs.values() for folder in each]:
        paths = [path for path in paths if not runs.get(path)] + _open_runs(folders, attempt, found)
    sorter = _Sorter(found, reader, matcher, named)
    for source in open_sources(paths, found.skipped, progress):
        try:
            sorter.take(source)
        except Refused:
            raise
        except InputError as error:
            why = str(error).removeprefix(f"{source.name}: ")
            found.skipped.append(Skipped(source.name, why))
    found.observations.add(sorter.dumps.finish())
    return found


def _beside_run_folders(path: str) -> list[str]:
    """The path, or its entries if it is a working folder that holds run folders."""
    runs = Path(path, DEFAULT_PARENT)
    return sorted(map(str, runs.parent.glob("[!.]*"))) if os.path.isdir(runs) else [path]  # noqa: PTH112


def _open_runs(folders: list[Path], attempt: int | None, found: Gathered) -> list[str]:
    run = read_run_folders(folders, attempt)
    found.observations.add(run.observations)
    found.run_attempts, found.run_state = tuple(run.attempts), run.state
    found.files += not run.logs
    return [os.fspath(path) for path in run.logs]


class _Sorter:
    """Hands each source to its reader.

    `named` are the paths that the user gave, as opposed to those found in a folder.
    """

    def __init__(
        self, found: Gathered, reader: LogReader, matcher: Matcher, named: set[str]
    ) -> None:
        self.dumps = DumpReader()
        self._found, self._reader, self._matcher, self._named = found, reader, matcher, named

    def take(self, source: Source) -> None:
        found, name = self._found, source.name
        may_be_other = len(found.logs) < _MANY_FILES or not name.endswith(_LOGS)
        if may_be_other and is_saved_diagnosis(source.head):
            found.saved.append(load_diagnosis(source.read_all(_LARGEST_SAVED), name))
        elif self.dumps.accepts(source):
            self.dumps.add(source)
            found.files += 1
            found.bytes += source.size or 0
        elif source.is_binary:
            found.skipped.append(Skipped(name, "a binary file, not a log"))
        elif may_be_other and is_launch_file(name, source.head):
            if len(found.launch_files) < _MOST_LINTED and (source.size or 0) < _LARGEST_SCRIPT:
                found.launch_files[name] = join_chunks(source.chunks()).text.decode(
                    errors="replace"
                )
            else:
                found.skipped.append(
                    Skipped(name, "too many or too large to lint here; use `lint`")
                )
        elif name.endswith(_NOT_LOGS) and name not in self._named:
            found.skipped.append(Skipped(name, "not a log, by its name"))
        elif may_be_other and name not in self._named and is_own_report(source.head):
            found.skipped.append(Skipped(name, "a report of firstfault's own"))
        else:
            self._read_log(source)

    def _read_log(self, source: Source) -> None:
        count = len(self._found.logs)
        chunks = self._watch_for_pastes(source) if count < _MOST_LINTED else source.chunks()
        self._keep(self._reader.read(source.name, chunks, among_many=count >= _MANY_FILES))

    def _keep(self, log: Log) -> None:
        found = self._found
        for first_line, text in log.embedded_dumps:
            found.observations.add(embedded(log.name, text, first_line))
        log.announcements = [self._matcher.catalogued(each) for each in log.announcements]
        log.events, log.embedded_dumps = self._matcher.matched(log.events), []
        found.logs.append(log)
        found.skipped += log.skipped
        found.files += 1
        found.bytes += log.end.offset

    def _watch_for_pastes(self, source: Source) -> Iterator[Chunk]:
        chunks = source.chunks()
        first = next(chunks, Chunk(b""))
        if len(first.text) < _LARGEST_PASTE:
            text = first.text.decode(errors="replace")
            if may_hold_launch_text(text):
                self._found.pastes[source.name] = text
        yield first
        yield from chunks
