"""What the leading wrapper asks of a node, where it may have no process of its own."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from pathlib import Path

from . import outside, processes
from .files import RAS_REPORT, RAS_REQUEST, STOP, names_in, read_json, write_private
from .node import Node
from .publisher import Publisher

_HEAD_START = 2.5  # for a wrapper on this node, so that no rank gets SIGTERM from both of us
_LAG_PER_RANK = 0.0007  # the wrappers of a large job look for the order less often
_DEFAULT_RAS = "localhost:28028"


class Orders:
    def __init__(self, folder: Path, node: Node, publisher: Publisher) -> None:
        self.folder, self.node, self.publisher = folder, node, publisher
        self._ending: threading.Thread | None = None
        self._answered: object = None
        self._looked = 0.0

    def look(self) -> None:
        publisher, now = self.publisher, time.monotonic()
        idle = any(each.stopped or each.still >= publisher.stall for each in self.node.subjects)
        if self._ending or now - self._looked < (1.0 if idle else publisher.interval):
            return
        self._looked = now
        names = names_in(self.folder)
        if STOP in names:
            self._ending = threading.Thread(target=self._end_job)
            self._ending.start()
        elif RAS_REQUEST in names and publisher.alerting:
            request = read_json(self.folder / RAS_REQUEST) or {}
            if request.get("node") == publisher.name and request != self._answered:
                self._answered = request
                threading.Thread(target=self._ask_ras, daemon=True).start()

    def _end_job(self) -> None:
        # Now, while workers still have the parents that show whose they are.
        family = self._family()
        size = max((each.said.get("world_size") or 0 for each in self.node.ranks()), default=0)
        deadline = time.monotonic() + _HEAD_START + size * _LAG_PER_RANK
        while time.monotonic() < deadline and processes.alive(family):
            time.sleep(0.1)
        processes.end_all(lambda: {**processes.alive(family), **self._family()})

    def _family(self) -> dict[int, processes.Stat]:
        pids = [each.pid for each in list(self.node.subjects) if not each.ending]
        own = {pid: found for pid, found in zip(pids, map(processes.stat, pids)) if found}
        return {**processes.descendants(pids, spare=[os.getpid()]), **processes.alive(own)}

    def _ask_ras(self) -> None:
        given = (each.said.get("ras_address") for each in self.node.ranks())
        answer = outside.ask_ras(next(filter(None, given), _DEFAULT_RAS))
        if answer:
            with contextlib.suppress(OSError):
                write_private(self.folder / RAS_REPORT, answer)
