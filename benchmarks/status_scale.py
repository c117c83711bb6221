"""The time of `firstfault status` on a simulated job of 2,048 nodes of 8 ranks.

Usage: python benchmarks/status_scale.py

It runs a real job of two ranks, of which one becomes slow, and copies its node's file 2,048 times
on a local disk. That job's code is shallow, so a second folder has each table of places filled to
its limit. The time is the whole command's. The baseline only parses the same files with `json`.
"""

from __future__ import annotations

import json
import random
import sys
import tempfile
import threading
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.measure import best
from firstfault import api
from tests.cluster.commands import wait_for
from tests.read.run_folder.folders import host_name, write_folder
from tests.run.harness import JOBS, RUN, Started, torchrun

NODES, CULPRIT, MOST_PLACES, GOAL = 2048, 9001, 24, 3.0
PARSE = "import glob, json, sys; [bool(json.load(open(f))) for f in glob.glob(sys.argv[1])]"


def real_node(folder: Path) -> dict:
    """The node's file of a running job, once rank 1 has been found to be slow."""
    command = torchrun(2, JOBS / "anomalous.py", "slow-rank", 500)
    job = Started([*RUN, "--dir", folder / "run", "--", *command], folder, "job")
    try:
        wait_for(lambda: "[slow-rank]" in job.out + job.err, "the anomaly")
        return json.loads(next(job.folder.glob("*/nodes/*.json")).read_text())
    finally:
        job.sweep()


def deepen(node: dict) -> None:
    chance, first = random.Random(0), len(node["frames"])
    node["frames"] += [["/job/model.py", line, "forward"] for line in range(MOST_PLACES)]
    for rhythm in (each["rhythm"] for each in node["ranks"]):
        for sums in (*rhythm["recent"].values(), *rhythm["change"]["before"].values()):
            places = sums.setdefault("places", [])
            more = range(len(places), MOST_PLACES)
            places += [[first + at, at, round(chance.random() / 100, 7)] for at in more]


def write_job(root: Path, node: dict) -> None:
    write_folder(root, [[]] * NODES)
    usual, slow = sorted(node["ranks"], key=lambda each: each["rank"])
    for index in range(NODES):
        ranks = [
            {**(slow if rank == CULPRIT else usual), "rank": rank, "world_size": 8 * NODES}
            for rank in range(8 * index, 8 * index + 8)
        ]
        document = {**node, "host": host_name(index), "ranks": ranks}
        path = root / f"attempt-1/nodes/{host_name(index)}.1.json"
        path.write_text(json.dumps(document, separators=(",", ":")))
    diagnosis = api.explain([root]).to_dict()  # as the leader saves it
    (root / "attempt-1/diagnosis.json").write_text(json.dumps(diagnosis, indent=2))


def time_status(what: str, root: Path) -> float:
    done = threading.Event()

    def beat() -> None:  # as the leader does
        while not done.wait(1):
            (root / "attempt-1/watch.json").touch()

    threading.Thread(target=beat, daemon=True).start()
    baseline = best([sys.executable, "-c", PARSE, root / "*/nodes/*.json"], 3)
    cost = best([sys.executable, "-m", "firstfault", "status", root, "--format", "json"], 3)
    done.set()
    status = json.loads(cost.output)
    found = status["state"], [(each["id"], each["ranks"]) for each in status["anomalies"]]
    if found != ("running", [("slow-rank", [CULPRIT])]):
        raise SystemExit(f"wrong answer: {found}")
    size = sum(path.stat().st_size for path in root.glob("*/nodes/*")) / 1e6
    print(
        f"{what}, {size:.0f} MB of files: {cost.wall:.2f} s, {cost.cpu:.2f} s of CPU "
        f"({cost.cpu / baseline.cpu:.1f} x baseline), {cost.megabytes:.0f} MB"
    )
    return cost.wall


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        node = real_node(folder)
        write_job(folder / "shallow", node)
        deepen(node)
        write_job(folder / "deep", node)
        return max(time_status(each, folder / each) for each in ("shallow", "deep")) >= GOAL


if __name__ == "__main__":
    sys.exit(main())
