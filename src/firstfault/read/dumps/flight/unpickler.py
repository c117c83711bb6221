"""Read large pickles at the standard unpickler's speed, in a process that may fail.

That unpickler loads no globals here, but one damaged byte can still make it fill the memory,
and a crafted file can crash it or keep it busy for ever.
"""

from __future__ import annotations

import contextlib
import gc
import io
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import IO, Any, NoReturn

from firstfault.read.dumps.flight.skimming import skimmed, without_gap
from firstfault.read.dumps.flight.trace import Trace, summarize

_MEMORY_FLOOR, _MEMORY_PER_BYTE = 192 << 20, 24
_SECONDS = 20
_START = "import sys; sys.path.insert(0, sys.argv[1]); import {0} as m; m.serve()"


class Unpickler:
    """One child process for any number of dumps."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None

    def trace(self, data: bytes) -> Trace | None:
        """None if the dump is not whole and plain, or if no child can be had."""
        try:
            child = self._child = self._child or _start()
            assert child.stdin and child.stdout
            _send(child.stdin, data)
            trace: Trace | None = pickle.load(child.stdout)  # written by `serve`, not by the input
        except (OSError, EOFError, pickle.UnpicklingError):
            self.close()
            return None
        return trace

    def close(self) -> None:
        if child := self._child:
            self._child = None
            child.kill()
            with contextlib.suppress(OSError), child:
                pass


def _start() -> subprocess.Popen[bytes]:
    root = Path(__file__).parents[__name__.count(".")]
    return subprocess.Popen(
        [sys.executable or "python3", "-I", "-S", "-c", _START.format(__name__), str(root)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )


def _send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8, "little"))
    pipe.write(data)
    pipe.flush()


class _NoGlobals(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("globals are forbidden")


def serve() -> None:
    """The child's loop. It ends when its input is closed."""
    gc.disable()
    bytes(16 << 20)  # once glibc has freed this much, it stops returning each dump's pages
    source, sink = sys.stdin.buffer, sys.stdout.buffer
    skims = True
    while size := int.from_bytes(source.read(8), "little"):
        _confine(size)
        data = source.read(size)
        trace = _attempt(data, skim=True) if skims else None
        if trace is None:
            # One job's dumps are alike, so skimming would fail on the others too.
            trace, skims = _attempt(data, skim=False), False
        pickle.dump(trace, sink)
        sink.flush()
        _set_alarm(0)  # the parent may take long over a log between two dumps


def _attempt(data: bytes, skim: bool) -> Trace | None:
    try:
        shorter = skimmed(data) if skim else None
        # Given `peek`, the unpickler reads in blocks and not opcode by opcode.
        file: Any = io.BytesIO(shorter or data)
        document = _NoGlobals(io.BufferedReader(file, min(len(data), 1 << 22))).load()
        return summarize(without_gap(document) if shorter else document)
    except Exception:  # the careful reader will say what is wrong
        return None


def _set_alarm(seconds: int) -> None:
    if sys.platform != "win32":
        signal.alarm(seconds)


def _confine(size: int) -> None:
    if sys.platform == "win32":
        return
    import resource

    _set_alarm(_SECONDS)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force already
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_FLOOR + _MEMORY_PER_BYTE * size, hard))
