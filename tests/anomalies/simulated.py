"""Jobs in simulated time, whose steps and memory pass through the monitor's own meters."""

import json
import random
from itertools import islice

from firstfault.probe.monitor.memory import MemoryHistory
from firstfault.probe.monitor.rhythm import RhythmMeter
from firstfault.probe.profiler import pauses
from tests.read.run_folder import folders

MAIN = ("/job/train.py", 90, "<module>")
BACKWARD = ("/opt/venv/lib/python3.11/site-packages/torch/autograd/graph.py", 9, "backward")
WAIT = ("waits", None, [MAIN], [BACKWARD])
MB, GB = 1 << 20, 1 << 30


def place(function, activity=None, state="own"):
    frame = ("/job/train.py", len(function), function)
    return state, activity, [MAIN, frame], [frame]


FORWARD, AUGMENT = place("forward"), place("augment")
SAVE, EVALUATE = place("save_checkpoint", "save"), place("evaluate", "eval")


class Job:
    """Ranks that each do `work(rank, step, chance)`, a list of places with seconds, and then meet."""

    def __init__(self, work, ranks=2, seed=0, communication=0.005, **rhythm):
        self.work, self.chance, self.communication = work, random.Random(seed), communication
        self.meters = [RhythmMeter(1) for _ in range(ranks)]
        self.memories = [MemoryHistory() for _ in range(ranks)]
        self.now, self.step, self.rhythm = 0.0, 0, rhythm
        self.readings = lambda rank, step: {}
        self.memory = lambda rank, step: (GB, 0, 0)
        self._sampled, self._since = [0.0] * ranks, [0.0] * ranks
        self._pauses = [islice(pauses(), self.chance.randrange(999), None) for _ in range(ranks)]
        self._read = self._written = 0.0

    def run(self, steps):
        """Make so many more steps. The node's file is worked out as often as a monitor does it."""
        for _ in range(steps):
            works = [self.work(rank, self.step, self.chance) for rank in range(len(self.meters))]
            communication = self.communication
            communication = communication(self.step) if callable(communication) else communication
            length = max(sum(seconds for _, seconds in work) for work in works) + communication
            for rank, work in enumerate(works):
                self._report(rank, [*work, (WAIT, length)], length)
            self.now, self.step = self.now + length, self.step + 1
            if self.now - self._read >= 0.5:
                self._read = self.now
                for rank, history in enumerate(self.memories):
                    history.add(self.now, self.step, self.memory(rank, self.step))
            if self.now - self._written >= max(self.now / 10, 2.0):
                self._written = self.now
                self.document()
        return self

    def _report(self, rank, work, length):
        samples, start = [], self.now
        period = max(min(max(length / 4, self.now / 600, 0.025), 0.25), length / 40)
        for number, (_, seconds) in enumerate(work):
            end = min(start + seconds, self.now + length)
            while (time := self._sampled[rank]) < end:
                samples.append((time, self._since[rank] or period, number))
                self._since[rank] = period * next(self._pauses[rank])
                self._sampled[rank] += self._since[rank]
            start = end
        meter, ends = self.meters[rank], [(self.step + 1, self.now + length)]
        meter.count(**self.readings(rank, self.step))
        meter.take({"ends": ends, "samples": samples, "places": [where for where, _ in work]})

    def document(self, free=100 * GB, limit=128 * GB, has_ended=False):
        """The ranks' entries, and the other fields of their node's file."""
        frames, ranks = {}, []
        for number, (meter, memory) in enumerate(zip(self.meters, self.memories, strict=True)):
            rhythm = meter.document(lambda f: frames.setdefault(f, len(frames)), 0.0, is_final=True)
            amounts = memory.document(0.0)
            entry = folders.rank(
                number, "works", 0, ending=folders.ended(1, 0) if has_ended else None
            )
            entry["rhythm"] = rhythm and {**rhythm, **self.rhythm}
            entry["memory"] = amounts and {**amounts, "gpu_capacity": 80 * GB}
            ranks.append(entry)
        room = {"free": free, "limit": limit, "is_cgroup": True, "fall": 0}
        return json.loads(json.dumps([ranks, {"frames": list(frames), "memory": room}]))

    def anomalies(self, throttled=(), **node):
        """What would be reported now."""
        from firstfault.anomalies import find_anomalies
        from firstfault.read.run_folder.attempt import AttemptState
        from firstfault.read.run_folder.state import parse_node
        from firstfault.read.run_folder.trends import trends

        ranks, more = self.document(**node)
        for number in throttled:
            ranks[number]["throttled"] = "heat"
        state = parse_node("n", "n.json", folders.node_document(0, ranks, len(ranks), **more))
        return find_anomalies(trends(AttemptState([], nodes={"n": state})))

    def first_alarm(self, steps, every=10):
        """The first anomaly of the next steps, or else the one at the end."""
        for _ in range(steps // every):
            if found := self.run(every).anomalies():
                return found[0]
        return next(iter(self.anomalies(has_ended=True)), None)
