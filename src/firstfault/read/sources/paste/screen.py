"""Lines that a terminal broke at its width, as copying from tmux or screen keeps them."""

import re
from collections import Counter
from itertools import pairwise

from firstfault.read.sources.lines import FILLER
from firstfault.read.sources.paste.joined import begins_a_message

_NARROWEST, _WIDEST = 60, 400
_FEWEST_CUTS = 2
_CUT_FRAME = r'  File "[^"]*$'  # one of these is proof enough
# Progress bars, rules and boxes are drawn to fill a row, and end there.
_DRAWN = r"(?:(?:it/s|s/it|B/s)[^\]]{0,200}\]|([-=*#])\1{9}|[|\u2500-\u257f])$"


def join_wrapped_rows(text: bytes) -> bytes:
    """Each line goes where its first row was, so that line numbers hold."""
    if b"\r" in text:  # a screen holds none
        return text
    rows = [row.rstrip(" ") for row in text.decode(errors="surrogateescape").split("\n")]
    width = _width(rows)
    if width is None:
        return text
    lines = [[rows[0]]]
    for above, row in pairwise(rows):
        # A space in the last column is not copied.
        is_full = len(above) == width or (len(above) == width - 1 and row[:1] != " ")
        if is_full and _goes_on(above, row):
            lines[-1].append(" " * (width - len(above)) + row)
        else:
            lines.append([row])
    return b"\n".join(
        "".join(parts).encode(errors="surrogateescape") + (b"\n" + FILLER) * (len(parts) - 1)
        for parts in lines
    )


def _width(rows: list[str]) -> int | None:
    """The length of the longest rows, if several different ones stop within a word."""
    lengths = Counter(map(len, rows))
    longer = 0
    for width in sorted(lengths, reverse=True):
        # The question around a paste may have longer lines, but few.
        if _NARROWEST <= width <= _WIDEST and lengths[width] >= 4 * longer:
            cuts = {
                re.sub(r"\d+", "", above)
                for above, row in pairwise(rows)
                if len(above) == width and _is_cut_word(above, row) and _goes_on(above, row)
            }
            if len(cuts) >= _FEWEST_CUTS or any(re.search(_CUT_FRAME, cut) for cut in cuts):
                return width
        longer += lengths[width]
    return None


def _is_cut_word(above: str, row: str) -> bool:
    """Tables and lines of metrics have equal lengths too, but they are padded or end in digits."""
    left, right = above[-1], row[:1]
    if not (left.isalpha() or left in "/_-") or "    " in above.lstrip():
        return False
    return bool(re.fullmatch(r".[a-z\d/_.-]|[A-Z]{2}", left + right))


def _goes_on(above: str, row: str) -> bool:
    is_new = not row or begins_a_message(row.encode(errors="surrogateescape"))
    return not is_new and not re.search(_DRAWN, above)


def undo_double_spacing(text: bytes) -> bytes:
    """CRLF that was taken for two line ends. An empty line would end a message."""
    if text.count(b"\n\n") > 3 and not re.search(rb"\n(?<=[^\n]\n)[^\n]", text):
        return text.replace(b"\n\n", b"\n" + FILLER + b"\n")
    return text
