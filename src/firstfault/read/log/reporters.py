"""Which rank a program's own error line is from, where only its words say so."""

from __future__ import annotations

import re
from itertools import islice

from firstfault.read.log import ordinary
from firstfault.read.log.prefixes import Line

# Only at the start of the message: further on, the rank may be a peer's.
_OWN_RANK = re.compile(
    r"(?:\S+ ){0,2}?[\[(]rank[ :=]{0,2}(\d{1,7})(?:/\d+)?[\])]"
    r"|(?:(?:error|critical|fatal):? )?rank[ :=]{0,2}(\d{1,7})(?::| (?:failed|crashed|caught)\b)"
    r"|(?:\w+:? ){0,2}?(?:error|exception|failed|crashed) (?:on|in|at) rank (\d{1,7})\b",
    re.IGNORECASE,
)
_BAD_NEWS = re.compile(r"error|exception|fail|crash|fatal", re.IGNORECASE)
# No Python logger wrote these, and their `[Rank 1]` counts within a group.
_BY_TORCH = re.compile(rb"\[rank\d+\]:|\.cpp:\d+\]|\] (?:Watchdog|NCCL) ")


def reporter(line: Line, raw: bytes) -> int | None:
    if b"ank" not in raw.lower() or _BY_TORCH.search(raw):
        return None
    if line.process.rank is not None:
        return line.process.rank
    found = _OWN_RANK.match(line.text.lstrip())
    return int(found[found.lastindex or 0]) if found else None


def announcer(text: bytes, end: int) -> int | None:
    """The rank that reports an error on the line before `end`, as `logger.exception` does."""
    for start, line in islice(ordinary.lines_backward(text, end, 1), 1):
        if line.level in ("E", "C", "F") or _BAD_NEWS.search(line.text, 0, 200):
            return reporter(line, text[start:end])
    return None
