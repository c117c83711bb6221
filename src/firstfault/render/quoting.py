"""Fit a message from a log into the room that a report has for it."""

from __future__ import annotations

import re

from firstfault.model.report import Evidence
from firstfault.render.printable import clip

# The folders of the machine that built a library, as in [/pytorch/gloo/tcp/pair.cc:553].
_BUILD_PATH = re.compile(r"\[[\w./-]*/(?=\w+\.(?:cc|cpp|h):\d+\])")


def lines_after(quote: Evidence) -> tuple[str, ...]:
    """The lines that follow a message's first line start with the rest of the message itself."""
    after = quote.after
    for own in quote.text.splitlines()[1:]:
        if after and own.strip() and own.strip().removesuffix("...") in after[0]:
            after = after[1:]
    return after


def on_one_line(message: str) -> str:
    return " | ".join(" ".join(line.split()) for line in message.split("\n") if line.strip())


def gist(message: str, most: int) -> str:
    """A long message by its two ends: the error starts it, and its reason often ends it."""
    message = _BUILD_PATH.sub("[", message)
    # One that the reader has cut already holds what matters in its middle.
    if len(message) <= most or message.startswith("..."):
        return message
    head, tail = message[: most * 2 // 3], message[-(most // 3 - 5) :]
    return f"{head.rpartition(' ')[0] or head} ... {tail.partition(' ')[2] or tail}"


def clipped(text: str, most: int) -> str:
    """The start of a message, or its end where the reader has cut the start away as idle."""
    text = _BUILD_PATH.sub("[", text)
    if len(text) > most and text.startswith("...") and not text.endswith("..."):
        return "..." + text[3 - most :]
    return clip(text, most)
