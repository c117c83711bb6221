"""Control characters that were spelled out: by repr, by syslog, by a pager, or by a browser."""

import re

_SPELLED_ESC = (
    rb"(?:\^\[|\\x1[bB]|\\033|\\u001[bB]|\\e|#033|<0x1b>|ESC"
    rb"|\xe2\x90\x9b|\xe2\x86\x90|\xef\xbf\xbd)"  # the ESC symbol, a left arrow, U+FFFD
)
_RESETS = (b"[0m", b"[00m", b"[39m")
_REPR_ESCAPES = {b"n": b"\r", b"r": b"\r", b"t": b"\t"}


def strip_spelled_codes(text: bytes) -> bytes:
    # rsyslog's line ends follow the text directly, where "shard #012" has a space.
    if b"#01" in text and len(re.findall(rb"#01(?<! #01)[25]", text)) > 1:
        text = re.sub(rb"#01[25]", b"\r", text)
    if b"^M\n" in text or b"]^M" in text:  # after a line or a progress bar
        text = text.replace(b"^M\n", b"\n").replace(b"^M", b"\r")
    if any(reset in text for reset in _RESETS) or b"^[[" in text:
        text = re.sub(_SPELLED_ESC + rb"\[[0-9;?]{0,32}[A-HJKhlm]", b"", text)
        # With ESC lost altogether, only colours can be told from text such as "[A] " or "[5m]".
        text = re.sub(rb"\[[0-9]{1,3}(?:;[0-9]{1,3}){0,9}m(?!s?\]|in\b)", b"", text)
    return text


def expand_repr(text: bytes) -> bytes:
    """Expands a log that was printed as a string literal.

    A literal inside a line of an ordinary log stays: it is data, such as a tool's output that a
    model was shown, and a traceback in it did not happen to this job.
    """
    escaped = text.count(b"\\n") if b"\\" in text else 0
    if escaped < 2:
        return text
    lines = text.split(b"\n")
    all_there_is = len(lines) <= 5 and escaped > len(lines)
    return b"\n".join(
        _expand(line) if _is_literal(line) or (all_there_is and _is_escaped_log(line)) else line
        for line in lines
    )


def _is_literal(line: bytes) -> bool:
    return line.startswith((b"b'", b'b"', b"'", b'"')) and line.count(b"\\n") > 2


def _is_escaped_log(line: bytes) -> bool:
    return line.count(b"\\n") > 1 and not line.startswith(b"{")


def _expand(line: bytes) -> bytes:
    if literal := re.fullmatch(rb"""\[?b?(['"])(.*)['"]\]? *""", line, re.DOTALL):
        # A list of lines, as readlines gives.
        line = re.sub(rb"""\\n['"], b?['"]""", rb"\\n", literal[2])
    escape = rb"""\\(?:([nrt\\'"])|x([89a-f][0-9a-f])|u(?!00[01]|[dD][89a-fA-F])([0-9a-fA-F]{4}))"""
    return re.sub(escape, _character, line)


def _character(match: re.Match[bytes]) -> bytes:
    simple, byte, point = match.groups()
    if simple:
        return _REPR_ESCAPES.get(simple, simple)
    return bytes([int(byte, 16)]) if byte else chr(int(point, 16)).encode()
