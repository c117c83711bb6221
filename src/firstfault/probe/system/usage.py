"""Measure whether processes do work: their CPU time, file and TCP traffic, and new output."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
import time
from collections import defaultdict
from pathlib import Path
from typing import Collection, Iterable, Iterator, Mapping, NamedTuple

from . import processes

# A process that only sleeps or polls, with a backend's threads beside it, stays far below these.
_LEAST_CPU_SHARE = 0.05
LEAST_BYTES_A_SECOND = 16 << 10
_TORCH_THREADS = (b"pt_tcpstore", b"pt_nccl")  # they talk to the store all the time
# From linux/netlink.h, sock_diag.h, inet_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST, _INFO = 4, 20, 0x301, 2
_ESTABLISHED, _LISTEN = 1, 10
_HEADER, _MESSAGE, _BYTES_ACKED = 16, 72, 120
_TAIL, _MOST_LINES, _MOST_REMEMBERED, _LONGEST_LINE = 8192, 40, 4096, 400
_NOISE = re.compile(
    r"\x1b\[[0-9;?]*[A-Za-z]|\d+:\d\d(?::\d\d)?(?:[.,]\d+)?|\b\d{10}(?:\.\d+)?\b"
    r"|[\d.]+ ?(?:ms|s|secs?|seconds?|m|mins?|minutes?|h|hours?)\b"
    r"|[\d.?]+ ?(?:\w{1,12}/s|s/\w{1,12})\b|[^\w%]+"
)
_WAITS = re.compile(r"(?i)wait|retry|attempt|sleep|heartbeat|\balive\b|poll|reconnect")


class Usage(NamedTuple):
    """The totals of one process or socket: CPU seconds, bytes moved and bytes written."""

    cpu: float = 0.0
    transferred: int = 0
    written: int = 0
    stopped: bool = False


Usages = Mapping[int, Usage]  # by pid, and by the negative of a TCP socket's inode


def usage_of(pids: Collection[int], connections: Collection[TcpSocket]) -> Usages:
    """The usage of these processes, and of those among `connections` that they hold."""
    found, held = {}, set()
    for pid in pids:
        if status := processes.stat(pid):
            read, written = _io_of(pid)
            found[pid] = Usage(status.cpu, read + written, written, status.stopped)
            held |= sockets_of(pid)
    own = (each for each in connections if each.inode in held)
    return {**found, **{-each.inode: Usage(transferred=each.transferred) for each in own}}


def _io_of(pid: int) -> tuple[int, int]:
    """The bytes that a process has read and written, but for those of torch's own threads.

    Reads are summed over its live threads, which leaves out `ps` and the like in a polling loop.
    """

    def counts(task: str) -> dict[bytes, int]:
        lines = processes.read_proc(pid, task + "io").splitlines()
        return defaultdict(int, {line.split()[0]: int(line.split()[1]) for line in lines})

    whole = counts("")
    read, written = whole[b"read_bytes:"], whole[b"wchar:"]  # the first has mapped files' pages
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            own = counts(f"task/{thread}/")
            if processes.read_proc(pid, f"task/{thread}/comm").startswith(_TORCH_THREADS):
                written -= own[b"wchar:"]
            else:
                read += own[b"rchar:"]
    return read, written


def usage_under(roots: Collection[int]) -> Usages:
    """The usage of these processes and their helpers."""
    table = processes.all_processes()
    pids = {pid for root in roots for pid in with_helpers(root, table, roots, within=0.0)}
    return usage_of(pids, outgoing_sockets())


def with_helpers(
    root: int, table: Mapping[int, processes.Stat], spare: Collection[int], within: float
) -> set[int]:
    """A process and its descendants, but for `spare` and for services.

    A service has a session of its own, and was started over `within` seconds ago. Experiment
    trackers start one, which samples the machine whatever the job does.
    """
    session = table[root].session if root in table else None
    since = (time.clock_gettime(time.CLOCK_BOOTTIME) - within) * os.sysconf("SC_CLK_TCK")
    family = processes.descendants([root], [os.getpid(), *spare], table).items()
    return {root, *(pid for pid, each in family if each.session == session or each.started > since)}


def growth(before: Usages, after: Usages) -> Usage:
    """The difference of two readings: the largest in CPU time, and the sums of the bytes."""
    pairs = [(before.get(key, Usage()), now) for key, now in after.items()]
    return Usage(
        max((now.cpu - then.cpu for then, now in pairs), default=0.0),
        sum(max(now.transferred - then.transferred, 0) for then, now in pairs),
        sum(max(now.written - then.written, 0) for then, now in pairs),
    )


def has_worked(before: Usages, after: Usages, seconds: float) -> bool:
    """Whether anything computed or moved data between two readings, `seconds` apart."""
    grown = growth(before, after)
    is_computing = grown.cpu > _LEAST_CPU_SHARE * seconds
    return is_computing or grown.transferred > LEAST_BYTES_A_SECOND * seconds


class TcpSocket(NamedTuple):
    """An entry of the kernel's socket table, which has the traffic that /proc/PID/io leaves out."""

    inode: int
    port: int  # its own
    transferred: int  # bytes, both ways


def outgoing_sockets() -> list[TcpSocket]:
    """The connections that this side opened. Answering others, as a store does, is no work."""
    served = {each.port for each in listening_sockets()}
    return [each for each in _sockets_in(_ESTABLISHED) if each.port not in served]


def listening_sockets() -> list[TcpSocket]:
    return _sockets_in(_LISTEN)


def sockets_of(pid: int) -> set[int]:
    """The inodes of a process's sockets."""
    inodes = set()
    with contextlib.suppress(OSError):
        for path in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                kind, _, inode = os.readlink(path).partition(":[")
                if kind == "socket":
                    inodes.add(int(inode[:-1]))
    return inodes


def _sockets_in(state: int) -> list[TcpSocket]:
    """The TCP sockets in one state; none where the kernel does not tell, as in some sandboxes."""
    found: list[TcpSocket] = []
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError):
            found += map(_parse_socket, _socket_messages(family, state))
    return found


def _socket_messages(family: int, state: int) -> Iterator[bytes]:
    """The kernel's netlink answer for each TCP socket of this family and state."""
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_INFO - 1), 1 << state)
    header = struct.pack("IHHII", _HEADER + len(request), _BY_FAMILY, _DUMP_REQUEST, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(2.0)
        kernel.send(header + request)
        while data := kernel.recv(1 << 16):
            at = 0
            while at < len(data):
                size, kind = struct.unpack_from("IH", data, at)
                if kind != _BY_FAMILY:  # the end, or an error
                    return
                yield data[at + _HEADER : at + size]
                at += size + -size % 4


def _parse_socket(message: bytes) -> TcpSocket:
    (port,), (inode,) = struct.unpack_from("!H", message, 4), struct.unpack_from("I", message, 68)
    at, transferred = _MESSAGE, 0
    while at < len(message):
        size, kind = struct.unpack_from("HH", message, at)
        if kind == _INFO and size >= 4 + _BYTES_ACKED + 16:
            transferred = sum(struct.unpack_from("QQ", message, at + 4 + _BYTES_ACKED))
        at += max(size + -size % 4, 4)
    return TcpSocket(inode, port, transferred)


def fingerprint(line: str) -> str:
    """The line without what changes while nothing is done: times, rates, spinners, retries."""
    line = _NOISE.sub(" ", line[:_LONGEST_LINE])
    return " ".join((re.sub(r"\d+", "", line) if _WAITS.search(line) else line).split())


class OutputFollower:
    """Follows the ends of files, to tell output that advances from lines that only repeat."""

    def __init__(self) -> None:
        self._sizes: dict[Path, int] = {}
        self._seen: dict[str, None] = {}  # the oldest first
        self.fresh: list[tuple[float, bytes]] = []  # the last call's new ends, with their mtimes

    def has_advanced(self, paths: Iterable[Path]) -> bool:
        """Whether any of the files has gained a line with a new fingerprint since the last call."""
        self.fresh = []
        fingerprints = [fingerprint(line) for path in paths for line in self._new_lines(path)]
        unseen = [each for each in fingerprints if each and each not in self._seen]
        self._seen.update(dict.fromkeys(unseen))
        for old in list(self._seen)[:-_MOST_REMEMBERED] if unseen else ():
            del self._seen[old]
        return bool(unseen)

    def _new_lines(self, path: Path) -> list[str]:
        try:
            with path.open("rb") as file:  # opening makes NFS ask the server
                size = file.seek(0, os.SEEK_END)
                if size == self._sizes.get(path):
                    return []
                self._sizes[path], start = size, file.seek(max(size - _TAIL, 0))
                self.fresh.append((os.fstat(file.fileno()).st_mtime, file.read(size - start)))
        except OSError:
            return []
        lines = self.fresh[-1][1].decode(errors="replace").splitlines()
        return (lines[1:] if start else lines)[-_MOST_LINES:]
