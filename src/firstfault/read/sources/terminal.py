"""Removing what was meant for a terminal: colours, cursor moves, NULs and doubled line ends."""

import re

_ESCAPE = re.compile(
    rb"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]"  # colours and cursor moves
    rb"|\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"  # titles and links
    rb"|_[^\x07\x1b\n]{0,64}\x07"  # Buildkite's time stamps
    rb"|[()][0-9A-B]|[78=>M]|)"
)
_TO_FIRST_COLUMN = re.compile(rb"\x1b\[[01]?G")
_HOLE = re.compile(rb"\0\0\0\0\0\0\0\0+")
_SMALL = 1 << 18


def strip_terminal_codes(text: bytes) -> bytes:
    """On clean text this costs three memchr passes."""
    if b"\0" in text:
        # What follows a hole was written at another time, so it is another message.
        text = _HOLE.sub(b"\r", text).replace(b"\0", b"")
    if b"\x1b" in text:
        text = _ESCAPE.sub(b"", _TO_FIRST_COLUMN.sub(b"\r", text))
    # Searching a large piece of progress bars for CRLF is slow, and a stray one does no harm.
    if b"\r" in text and (len(text) < _SMALL or text.endswith(b"\r\n")):
        text = text.replace(b"\r\n", b"\n")
        if b"\r" in text:  # a terminal adds a CR of its own
            text = text.replace(b"\r\n", b"\n")
    return text
