"""The monitor's loop. It lasts as long as a process of the job is connected to it."""

from __future__ import annotations

import array
import contextlib
import json
import os
import selectors
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

from ..link import LARGEST_MESSAGE, peer
from . import processes
from .activity import Activity
from .files import LAUNCH, read_json
from .node import Node
from .orders import Orders
from .publisher import Publisher
from .subject import Subject

_TICK = 0.25
_LONGEST_TICK = 2.0  # a longer gap means that we were suspended, and probably the job too
_OOM_PERIOD = 2.0
_EXIT_PATIENCE = 30.0  # a process with much memory is slow to go after closing its files
_FIRST_CALLER_PATIENCE = 5.0


class Monitor:
    def __init__(self, archive: str, listener: socket.socket) -> None:
        folder = Path(archive).parent
        launch = read_json(folder / LAUNCH) or {}
        self.stall = float(launch["stall"])
        self.spy = launch["py_spy"] and (shutil.which(launch["py_spy"]) or shutil.which("py-spy"))
        self.node = Node()
        self.publisher = Publisher(folder, self.node, self.stall, launch["kill_after"])
        self.orders = Orders(folder, self.node, self.publisher)
        watches_work = launch.get("kill_idle")
        self.activity = Activity(archive, self.publisher.interval) if watches_work else None
        self.listener = listener
        self.selector = selectors.DefaultSelector()
        self.selector.register(listener, selectors.EVENT_READ)
        self.faults: dict[Subject, int] = {}
        self.leaving: dict[Subject, tuple[float, float]] = {}
        self.buffer = bytearray(LARGEST_MESSAGE)

    def run(self) -> None:
        started = ticked = counted = time.monotonic()
        while self._is_needed(started):
            for key, _ in self.selector.select(0.01 if self.leaving else _TICK):
                if key.fileobj is self.listener:
                    self._accept()
                elif isinstance(key.fileobj, socket.socket):
                    self._receive(key.fileobj, key.data)
                else:
                    self._read_faults(key.data)
            self._see_off()
            now = time.monotonic()
            if now - ticked < _TICK * 0.9:
                continue
            self._tick(min(now - ticked, _LONGEST_TICK))
            ticked = now
            if now - counted >= _OOM_PERIOD:
                counted = now
                self.node.count_oom_kills()
            self.publisher.update()
            self.orders.look()
        self.publisher.update(closing=True)
        self.listener.close()

    def _tick(self, seconds: float) -> None:
        # Once a rank has failed, the launcher soon ends the others: their stacks cannot wait.
        is_lost = any(each.failed for each in self.node.ranks())
        for subject in self.node.subjects:
            if subject not in self.leaving:
                subject.tick(seconds, self.spy, signal_after=0 if is_lost else self.stall - 1)
        if self.activity:
            self.activity.tick(seconds, self.node.subjects)
            self.node.idle = self.activity.idle

    def _is_needed(self, started: float) -> bool:
        if not self.node.subjects:
            return time.monotonic() - started < _FIRST_CALLER_PATIENCE
        return not all(each.ending for each in self.node.subjects) or bool(self.selector.select(0))

    def _accept(self) -> None:
        connection, _ = self.listener.accept()
        pid = peer(connection)
        if not pid:
            connection.close()
            return
        connection.setblocking(False)
        subject = Subject(pid)
        self.node.add(subject)
        self.selector.register(connection, selectors.EVENT_READ, subject)

    def _receive(self, connection: socket.socket, subject: Subject) -> None:
        try:
            size, rights, _, _ = connection.recvmsg_into([self.buffer], socket.CMSG_SPACE(4))
        except BlockingIOError:
            return
        except OSError:
            size, rights = 0, []
        if not size:
            self.selector.unregister(connection)
            connection.close()
            self.leaving[subject] = time.time(), time.monotonic()
            return
        for _, _, data in rights:
            self.faults[subject] = array.array("i", data[:4])[0]
            self.selector.register(self.faults[subject], selectors.EVENT_READ, subject)
        news = json.loads(self.buffer[:size])
        urgent = news.pop("urgent", False)
        subject.hear(news)
        if not news.keys().isdisjoint(("role", "rank", "proved")):
            self.node.place(subject)
        if urgent:
            self.node.count_oom_kills()
            self.publisher.update(urgent=True)
            with contextlib.suppress(OSError):
                connection.send(b"saved")

    def _read_faults(self, subject: Subject, *, last: bool = False) -> None:
        if subject not in self.faults:
            return
        with contextlib.suppress(BlockingIOError):
            text = os.read(self.faults[subject], 1 << 16)
            last = last or not text
            if text:
                subject.hear_fault(text.decode(errors="replace"))
        if last:
            self.selector.unregister(self.faults[subject])
            os.close(self.faults.pop(subject))

    def _see_off(self) -> None:
        ended = False
        for subject, (when, since) in list(self.leaving.items()):
            code = processes.exit_code(subject.pid, subject.pidfd)
            lingers = code is None and processes.stat(subject.pid) is not None
            if lingers and time.monotonic() - since < _EXIT_PATIENCE:
                continue
            self._read_faults(subject, last=True)
            del self.leaving[subject]
            subject.end(when, code)
            if lingers:  # it has replaced itself with another program, or closed our socket
                subject.said["role"] = None
            ended = True
        if ended:
            self.node.count_oom_kills()
            self.publisher.update(urgent=True)


def main() -> None:
    processes.outlast_the_jobs_signals()  # we are to see how the ranks take them
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    Monitor(sys.argv[1], socket.socket(fileno=int(sys.argv[2]))).run()
