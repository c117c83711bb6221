"""Print each anomaly once when it is found, and withdraw it if it passes."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from firstfault.model.report import Anomaly
from firstfault.run.control_pipe import say, warn
from firstfault.run.folder import AttemptFolder

_MOST_PRINTS = 3  # of one kind, in a job where it comes and goes
_GONE = 10.0  # seconds for which one must be absent, since the nodes' files differ in age
_SPEED = ("slow-rank", "job-slowed-down")  # two answers to one question


class AnomalyAnnouncer:
    """Knows what has been printed. That is kept in the heartbeat, for whoever speaks next."""

    def __init__(
        self,
        attempt: AttemptFolder,
        heartbeat: Mapping[str, Any],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.attempt, self.clock = attempt, clock
        saved = heartbeat.get("anomalies")
        # By kind: how often it was printed, and the id and ranks that stand, if any do.
        self.printed: dict[str, list[Any]] = dict(saved) if isinstance(saved, dict) else {}
        self._absent_since: dict[str, float] = {}

    def update(self, anomalies: Sequence[Anomaly], *, has_ended: bool = False) -> bool:
        """Print and withdraw. Returns whether `printed` has changed."""
        before, now = dict(self.printed), self.clock()
        present = {"speed" if each.id in _SPEED else each.id: each for each in anomalies}
        for kind, anomaly in present.items():
            self._absent_since.pop(kind, None)
            count, *standing = self.printed.get(kind, [0])
            # More ranks that grow as well are no news, but a first rank to blame is.
            key = [anomaly.id, zlib.crc32(repr(anomaly.ranks).encode()) if anomaly.ranks else 0]
            is_news = standing != key and not (kind != "speed" and standing and standing[1])
            if is_news and (count < _MOST_PRINTS or has_ended):
                self.printed[kind] = [count + 1, *key]
                if self.attempt.claim(f"anomaly-{kind}-{count}"):
                    self._show(anomaly, replaces=bool(standing), has_ended=has_ended)
        for kind, (count, *standing) in before.items():
            if kind in present or not standing:
                continue
            if has_ended or now - self._absent_since.setdefault(kind, now) >= _GONE:
                self.printed[kind] = [count]
                if self.attempt.claim(f"anomaly-{kind}-{count}-passed"):
                    warn(f"the anomaly {standing[0]} has passed, and is withdrawn")
        return self.printed != before

    def _show(self, anomaly: Anomaly, *, replaces: bool, has_ended: bool) -> None:
        from firstfault.render.text import render_anomaly

        options = self.attempt.options
        heading = "the job had an anomaly" if has_ended else "an anomaly; the job is left running"
        heading += "; this replaces the one above" if replaces else ""
        report = render_anomaly(anomaly, width=options.width, colour=options.colour)
        say(f"\nfirstfault: {heading}\n\n{report}")
