"""Build Markdown in which no text from a log can become markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from firstfault.render.brevity import Brevity
from firstfault.render.printable import printable

# Our own `commands` stay code. What a forge would turn into a link or a mention becomes code.
_PIECE = re.compile(
    r"`(?P<code>[^`]+)`"
    r"|(?P<live>(?:\b[a-zA-Z]{2,12}://|\bwww\.|(?<!\w)[@#])[^\s`]*[^\s`.,;:)])"
    r"|[\\`*\[\]<~$]|&(?=#|\w+;)|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])"
)
_BLOCK_START = re.compile(r"^(\d*)([-+>#=]|(?<=\d)[.)](?= |$))")


def inline(text: str) -> str:
    """Prose on one line. Escapes are kept few, since the source is often read as it is."""

    def piece(found: re.Match[str]) -> str:
        return f"`{found['code'] or found['live']}`" if found.lastgroup else f"\\{found[0]}"

    return _BLOCK_START.sub(r"\1\\\2", _PIECE.sub(piece, printable(text).strip()))


def code(text: str) -> str:
    text = printable(text)
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text or not text else f"`{text}`"


def _ticks(text: str, fewest: int) -> str:
    return "`" * max([fewest, *(len(run) + 1 for run in re.findall("`+", text))])


class Document(Brevity):
    """Collects blocks. All but `fence` take Markdown, as `inline` and `code` give it."""

    def __init__(self, verbose: bool = False) -> None:
        super().__init__(verbose)
        self._blocks: list[str] = []

    def __str__(self) -> str:
        return "\n\n".join(self._blocks) + "\n"

    def paragraph(self, text: str) -> None:
        if text:
            self._blocks.append(text)

    def heading(self, text: str, level: int = 3) -> None:
        self.paragraph(f"{'#' * level} {text}")

    def bullets(self, items: Sequence[str], heading: str | None = None) -> None:
        if items and heading:
            self.heading(heading)
        self.paragraph("\n".join(f"- {item}" for item in items))

    def labelled(self, rows: Iterable[tuple[str, str]], heading: str | None = None) -> None:
        """Takes plain text, as (label, text)."""
        self.bullets([f"**{name.capitalize()}:** {inline(text)}" for name, text in rows], heading)

    def table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        lines = [
            "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |"
            for row in (header, ["---"] * len(header), *rows)
        ]
        self.paragraph("\n".join(lines))

    def fence(self, lines: Iterable[str]) -> None:
        """The fence is longer than any run of backticks inside it, so nothing can close it."""
        if body := "\n".join(printable(line).rstrip() for line in lines):
            ticks = _ticks(body, 3)
            self.paragraph(f"{ticks}text\n{body}\n{ticks}")
