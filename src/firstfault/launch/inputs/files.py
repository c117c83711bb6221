"""Find the files that a launch names: on disk, or among texts that came with a log."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from firstfault.launch.text import UNKNOWN, Source, Word, split_at_holes
from firstfault.model.encodings import marked_encoding
from firstfault.model.errors import InputError

LARGEST_FILE = 2 * 2**20


def source_from(name: str, text: str, first_line: int = 1) -> Source:
    """`text` with plain line ends and no byte-order mark."""
    plain = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return Source(name, plain.removesuffix("\x1a"), first_line, "\r\n" in text)


def decode(data: bytes) -> str:
    if encoding := marked_encoding(data):
        return data.decode(encoding, "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def path_key(path: Word) -> str:
    """What two mentions of one file share. Wholly unknown paths differ by where they come from."""
    if path.text != UNKNOWN or not path.span:
        return os.path.normpath(path.text)
    variable = re.fullmatch(r"\$\{?(\w+)\}?", path.span.text)
    return f"${variable[1]}" if variable else f"{path.span.source.name}:{path.span.start}"


class Files:
    """The files that were given, and on `disk`, those that they name."""

    def __init__(self, *, disk: bool = True) -> None:
        self.given: list[Source] = []
        self.disk = disk
        self.missing: dict[str, str] = {}  # names that were asked for, and why they were not read
        self.read: dict[str, Source] = {}  # by real path, so that each file is one Source
        self.named_outright: set[Source] = set()  # by the user, and not through a folder
        self.accelerate_default: Source | None = None  # a config given beside the launch
        # What a script writes before it launches, by `path_key`. None if its text is unknown.
        self.written: dict[str, Source | None] = {}

    def open(self, path: Path) -> Source:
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
        if source not in self.named_outright:
            self.read.pop(os.path.realpath(path), None)

    def find(self, name: str, folders: Sequence[Path], *, quiet: bool = False) -> Source | None:
        """The file that `name` means to a program started in one of `folders`."""
        why = "not found"
        for folder in folders if self.disk else ():
            path = folder / name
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
            self.missing[name] = why
        return None

    def named(self, word: Word, folders: Sequence[Path]) -> Source | None:
        """The file that an argument names. Of `$UNKNOWN/ds.json`, the known end is tried."""
        if (path := path_key(word)) in self.written:
            if not self.written[path] and word.span:
                self.missing[word.known or word.span.text] = "the script writes it as it runs"
            return self.written[path]
        if word.known is not None:
            return self.find(word.text, folders)
        *_, tail = split_at_holes(word.text)
        found = self.find(tail[1:], folders, quiet=True) if tail.startswith("/") else None
        if not found and word.span:
            self.missing[word.span.text] = "its path is known only when the job runs"
        return found
