"""The meters and the detectors on erratic jobs and on damaged files."""

import json
import random

import pytest

import firstfault
from tests.anomalies.simulated import AUGMENT, EVALUATE, FORWARD, GB, SAVE, WAIT, Job, place
from tests.read.run_folder import folders

PLACES = [AUGMENT, EVALUATE, FORWARD, SAVE, WAIT, place("f", "gc"), place("g", None, "native")]


def erratic_job(seed):
    """Phases of any pace, in which ranks do anything and hold any memory."""
    chance = random.Random(seed)
    job = Job(None, chance.choice([1, 2, 3]), seed, cuda=seed % 2 == 0, timed=seed % 4 == 0)
    for _ in range(5):
        scale, spread = 10 ** chance.uniform(-2.5, 1.5), chance.choice([0, 0.1, 2])
        where, slope = chance.sample(PLACES, 3), chance.choice([0, 1e6, -1e6, 1e8])
        job.work = lambda rank, step, own, w=where, a=scale, b=spread: [
            (w[rank], a * own.lognormvariate(0, b))
        ]
        job.memory = lambda rank, step, a=slope: (max(int(GB + a * step), 1), rank * GB, step)
        job.readings = lambda rank, step: {"looks": 1, "readings": step % 2, "inside": rank % 2}
        yield job.run(chance.choice([1, 3, 60]))


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(40))
def test_any_job_gives_anomalies_that_are_well_formed(seed):
    for job in erratic_job(seed):
        for found in job.anomalies(has_ended=seed % 3 == 0):
            assert set(found.ranks) <= set(range(len(job.meters)))
            assert found.since_step is None or 0 <= found.since_step <= job.step
            assert (found.id == "job-slowed-down") == (not found.ranks)
            assert found.evidence


def numbers_in(value, path=()):
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(item, (*path, key))
    else:
        yield path


@pytest.mark.thorough
def test_a_damaged_measurement_never_stops_the_diagnosis(tmp_path):
    job = Job(lambda rank, step, _: [(AUGMENT, 0.1 + 0.1 * rank * (step > 60))], cuda=True)
    job.memory = lambda rank, step: (GB + step * 10**7, 0, 0)
    job.readings = lambda rank, step: {"looks": 1, "readings": 1}
    whole, chance = job.run(140).document(has_ended=True), random.Random(0)
    paths = [each for each in numbers_in(whole) if {"rhythm", "memory"} & set(each)]
    for path in chance.sample(paths, 150):
        ranks, node = target = damaged = json.loads(json.dumps(whole))
        for key in path[:-1]:
            target = target[key]
        target[path[-1]] = chance.choice([0, 0, -1, 10**12, "x", None])
        root = folders.write_folder(tmp_path, [ranks], status=0, extra={0: node})
        assert firstfault.explain(root).outcome == "no-failure", (path, damaged)
