"""A process's connection to its node's monitor, which the first process to look for it starts."""

from __future__ import annotations

import array
import errno
import json
import os
import select
import socket
import struct
import sys
import time
import zlib
from typing import Any

LARGEST_MESSAGE = 1 << 20
# It forks first, so that the rank has no child of ours for its own `os.wait()` to find.
_MONITOR = (
    "import os, sys; os.fork() and os._exit(0); "
    "sys.path[0] = sys.argv[1]; import {0}.monitor.main as m; m.main()"
)
_OF_THE_JOB = ("PYTHONPATH", "FIRSTFAULT_PROBE")  # the monitor is no process of the job
_TRIES = 50
_START_PATIENCE = 10.0


def node_tag() -> int:
    """The same for processes that see each other's pids and sockets, whatever the host's name."""
    parts = []
    for path in ("/proc/self/ns/pid", "/proc/self/ns/net", "/proc/sys/kernel/random/boot_id"):
        try:
            if "/ns/" in path:
                parts.append(os.readlink(path))
            else:
                with open(path) as file:
                    parts.append(file.read())
        except OSError:
            continue
    return zlib.crc32(" ".join(parts).encode())


def peer(connection: socket.socket) -> int | None:
    """The process at the other end, if it is this user's."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid if uid == os.geteuid() else None


class Link:
    """Sending never blocks. Each message holds only the fields that have changed."""

    def __init__(self, archive: str, token: str, faults: int) -> None:
        self.archive, self.faults = archive, faults
        # In the abstract namespace: no file, no port, and gone with the monitor.
        where = f"{os.fsencode(archive)!r} {socket.gethostname()} {node_tag()} {os.geteuid()}"
        self.address = f"\0firstfault-{token}-{zlib.crc32(where.encode())}"
        self.connection: socket.socket | None = None
        self._sent: dict[str, Any] = {}

    def connect(self) -> None:
        for _ in range(_TRIES):
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            try:
                connection.setblocking(False)
                connection.connect(self.address)
                if peer(connection) is None:
                    raise PermissionError("another user holds the monitor's address")
                rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [self.faults]))
                connection.sendmsg([b"{}"], [rights], socket.MSG_NOSIGNAL)
            except ConnectionError:
                connection.close()
                self._start_monitor()
                continue
            except BaseException:
                connection.close()
                raise
            self.connection, self._sent = connection, {}
            return
        raise ConnectionError("no monitor")

    def _start_monitor(self) -> None:
        import subprocess

        if not os.path.basename(sys.executable or "").startswith(("python", "pypy")):
            raise FileNotFoundError("a program that embeds Python cannot run the monitor")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(self.address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(0.002)  # another process is starting it
                return
            listener.listen(1024)
            code = _MONITOR.format(__package__)
            subprocess.call(
                [sys.executable, "-S", "-B", "-c", code, self.archive, str(listener.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                start_new_session=True,
                cwd="/",
                env={name: text for name, text in os.environ.items() if name not in _OF_THE_JOB},
                timeout=_START_PATIENCE,
            )

    def send(self, state: dict[str, Any], *, patience: float = 0.0) -> None:
        """With `patience`, wait that long for the monitor to have saved it."""
        assert self.connection is not None
        sent = self._sent
        news = {key: value for key, value in state.items() if key not in sent or sent[key] != value}
        try:
            try:
                self._write({**news, "urgent": True} if patience else news)
            except OSError as error:
                if error.errno != errno.EMSGSIZE:
                    raise
                self._write({**news, "groups": (state.get("groups") or [])[:2], "urgent": True})
        except BlockingIOError:
            return
        sent.update(news)
        if patience:
            poller = select.poll()
            poller.register(self.connection, select.POLLIN)
            if poller.poll(patience * 1000):
                self.connection.recv(16)

    def _write(self, message: dict[str, Any]) -> None:
        assert self.connection is not None
        self.connection.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        if self.connection is not None:
            self.connection.close()
        self.connection = None
