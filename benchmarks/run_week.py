"""Whether a monitor's memory, files and work stay bounded over a simulated week of one node.

Usage: python benchmarks/run_week.py [--days N]

Two ranks make steps of 5 s, evaluate each hour and save each half hour. On the last day, rank 1
becomes 15% slower. Their reports pass through the monitor's own meters, in simulated time.
"""

from __future__ import annotations

import argparse
import json
import pickle
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tests.anomalies.simulated import AUGMENT, EVALUATE, SAVE, Job, place

STEP, DAY, MOST_GROWTH = 5.0, 86_400, 2.0  # with no bound, it would be the number of days
LAYERS = [place("x" * length) for length in range(1, 200)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=7)
    days, daily = parser.parse_args().days, int(DAY / STEP)
    change = (days - 1) * daily + daily // 2

    def work(rank, step, chance):
        chores = (EVALUATE, 120.0 * (step % 720 == 719)), (SAVE, 30.0 * (step % 360 == rank == 0))
        late = AUGMENT, 0.15 * STEP * (rank == 1 and step >= change)
        return [*chores, late, (chance.choice(LAYERS), STEP * chance.uniform(0.97, 1.03))]

    job, rows, alarms = Job(work), [], []
    for day in range(1, days + 1):
        started = time.process_time()
        for _ in range(24):
            alarms += [(job.step, each) for each in job.run(daily // 24).anomalies()]
        seconds = time.process_time() - started
        history = [each.history(0.0) for each in (*job.meters, *job.memories)]
        held = pickle.dumps((job.meters, job.memories))
        rows.append((len(held), len(json.dumps(job.document())), len(json.dumps(history))))
        sizes = "{:,} bytes held, {:,} in the node's file, {:,} of history".format(*rows[-1])
        print(f"day {day}: {sizes}; {seconds:.1f} s of CPU with the simulation")
    step, first = alarms[0]
    print(f"first alarm at step {step}: {first.id} {first.ranks} since step {first.since_step}")
    assert step > change and (first.id, first.ranks) == ("slow-rank", (1,)), change
    growth = max(rows[-1][at] / rows[0][at] for at in (0, 2))
    print(f"the last day against the first: {growth:.2f} times (limit {MOST_GROWTH})")
    return growth > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
