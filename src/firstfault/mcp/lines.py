"""The lines around a quote, read and numbered as `explain` reads and numbers them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from firstfault.mcp.answers import MARGIN, fitting
from firstfault.model.errors import InputError
from firstfault.model.report import Evidence
from firstfault.privacy.secrets import MASK, mask, secret_spans
from firstfault.read.log.progress import is_progress
from firstfault.read.sources import Source, open_sources
from firstfault.render.printable import shorten_middle

_UNSEEN = 100  # more lines on each side, for what announces a secret, such as a key's first line
_MOST_MESSAGES = 500  # of one line
_LONGEST_READ, _LONGEST_MARKED, _LONGEST_SHOWN = 4000, 780, 280


def on_disk(name: str) -> str:
    """The file that holds a quoted one: itself, or the archive that it is a member of."""
    for path in (name, *map(str, Path(name).parents)):
        if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on names that are too long
            return path
    raise InputError(f"{name}: no such file; give its whole path, as the report has it")


def excerpt(name: str, line: int, around: int, quoted: str) -> str:
    """The numbered lines, masked. If not all fit an answer, those nearest the quote are kept."""
    for source in open_sources([on_disk(name)], []):
        if Path(source.name) == Path(name) and not source.is_binary:
            read = list(_numbered(source, line - around - _UNSEEN, line + around + _UNSEEN))
            break
    else:
        raise InputError(f"{name}: not a text file that can be read")
    rows: list[str] = []
    own: list[int] = []  # the rows of the line that was asked for
    for (number, _), text in zip(read, _masked([text for _, text in read]), strict=True):
        if number == line:
            own.append(len(rows))
            rows.append(f"> {number} {shorten_middle(text, _LONGEST_MARKED)}")
        elif text and abs(number - line) <= around:
            rows.append(f"  {number} {shorten_middle(text, _LONGEST_SHOWN)}")
    if not own:
        raise InputError(f"{name} has no line {line}")
    # A paste can have a whole log on one line.
    centre = next((at for at in own if quoted.partition("\n")[0][:40] in rows[at]), own[-1])
    nearest = sorted(range(len(rows)), key=lambda at: abs(at - centre))
    heading, cut = f"{mask(name)}, without blank lines", "; only the nearest {} of {} fit"
    count = fitting([MARGIN + row for row in (heading + cut, *(rows[at] for at in nearest))]) - 1
    if count < len(rows):
        heading += cut.format(count, len(rows))
    return "\n".join([heading, *(rows[at] for at in sorted(nearest[:count]))])


def _numbered(source: Source, first: int, last: int) -> Iterator[tuple[int, str]]:
    """The lines from `first` to `last`. An export has its own numbers, in any order."""
    start = 1
    for text, labels in source.chunks():
        ends = text.count(b"\n")
        is_renumbered = any(label.line for label in labels.values())
        if start > last and not is_renumbered:
            return
        if start + ends >= first or is_renumbered:
            for index, row in enumerate(text.removesuffix(b"\n").split(b"\n")):
                number = (index in labels and labels[index].line) or start + index
                if first <= number <= last:
                    yield from ((number, message) for message in _messages(row))
        start += ends


def _messages(row: bytes) -> list[str]:
    """The messages on one line, with only the last drawing of a progress bar."""
    parts = row.rstrip().split(b"\r")[-_MOST_MESSAGES:]
    *earlier, last = (_bounded(part.decode(errors="replace").rstrip()) for part in parts)
    return [*(each for each in earlier if each and not is_progress(each)), last]


def _bounded(text: str) -> str:
    """Both ends of a huge line, much longer than what is shown, so that no secret is cut there."""
    half = _LONGEST_READ // 2
    return text if len(text) <= _LONGEST_READ else f"{text[:half]} ... {text[-half:]}"


def _masked(lines: list[str]) -> tuple[str, ...]:
    """As many lines, without their secrets. One that spans lines is masked on each of them."""
    text, hidden = "\n".join(lines), set[int]()
    for start, end in secret_spans(text):
        if breaks := text.count("\n", start, end):
            first = text.count("\n", 0, start)
            hidden.update(range(first, first + breaks + 1))
    rest = tuple(MASK if index in hidden else line for index, line in enumerate(lines))
    return mask(Evidence("", None, "", after=rest)).after
