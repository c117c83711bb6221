import gc
import os
import pty
from contextlib import suppress

import pytest


class Terminal:
    """A pseudo-terminal. It holds a few kilobytes that nobody has read."""

    def __init__(self):
        ours, theirs = pty.openpty()
        self.screen, self.stream = os.fdopen(ours, "rb", 0), os.fdopen(theirs, "w")

    def close_and_read(self):
        self.stream.close()
        drawn = b""
        with suppress(OSError):  # Linux's word for the end
            while more := self.screen.read(4096):
                drawn += more
        return drawn.decode()


@pytest.fixture(autouse=True)
def _collector_back_on():
    """`explain` turns it off for the rest of its process, which here is pytest's."""
    yield
    gc.enable()


@pytest.fixture
def terminal():
    opened = Terminal()
    with opened.screen, opened.stream:
        yield opened
