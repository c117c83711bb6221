"""Write the file of --termination-message."""

from __future__ import annotations

import os
from pathlib import Path


def write_in_place(path: str, text: str) -> None:
    """Replace the file's content, but not the file, which Kubernetes mounts. Raises OSError."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK  # a FIFO may have no reader
    with os.fdopen(os.open(path, flags, 0o666), "wb") as file:
        is_output = any(os.path.sameopenfile(file.fileno(), stream) for stream in (1, 2))
        if Path(path).is_file() and not is_output:  # /dev/stderr may be the job's log
            file.truncate(0)
        file.write(text.encode())
