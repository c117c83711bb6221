"""Why a job is slow, on simulated jobs with seeded noise."""

import random

import pytest

from tests.anomalies.simulated import AUGMENT, EVALUATE, FORWARD, MAIN, SAVE, WAIT, Job, place

pytestmark = pytest.mark.thorough
SEEDS = range(2)
START, STEPS = 80, 200


def forward(chance, noise=0.05, seconds=0.1):
    return FORWARD, seconds * chance.uniform(1 - noise, 1 + noise)


def extra(where, seconds, when):
    """A job that does more at `where`, for each rank and step that `when` holds for."""
    return lambda rank, step, chance: [(where, seconds * when(rank, step)), forward(chance)]


def uneven(start):
    return lambda rank, step, chance: [forward(chance, 0.8 if step >= start else 0.05)]


def collects(rank, step, chance):
    is_due = step >= START and chance.random() < 0.1
    return [(place("clean_up", "gc"), 0.2 * is_due), forward(chance)]


def saves(rank, step, chance):
    seconds = 0.02 if step < START else 0.5
    return [(SAVE, seconds * (rank == 0 and step % 15 == 0)), forward(chance)]


def grows(rank, step, chance):
    return [(AUGMENT, max(step - START, 0) * 0.0005), forward(chance)]


LATER = lambda rank, step: step >= START  # noqa: E731
LOADER, COMPILER = place("next_batch", "loader"), place("compiled", "compile")
# The work of each job, then its id, variant, ranks, function, and whether it has a first step.
FAULTY = {
    "one rank, 15%": (extra(AUGMENT, 0.016, lambda rank, step: rank == 1 and step >= START), "slow-rank", None, (1,), "augment", True),
    "one rank, 3 times": (extra(AUGMENT, 0.2, lambda rank, step: rank == 0 and step >= START), "slow-rank", None, (0,), "augment", True),
    "one rank, always": (extra(AUGMENT, 0.018, lambda rank, step: rank == 1), "slow-rank", None, (1,), "augment", False),
    "one rank, under a long backward pass": (lambda rank, step, chance: [(AUGMENT, 0.018 * (rank == 1)), (FORWARD, 0.03), (WAIT, 0.08)], "slow-rank", None, (1,), "augment", False),
    "one rank, in the same line": (extra(FORWARD, 0.02, lambda rank, step: rank == 1), "slow-rank", None, (1,), "forward", False),
    "one rank, every fifth step": (extra(AUGMENT, 0.15, lambda rank, step: rank == 0 and step % 5 == 0), "slow-rank", None, (0,), "augment", False),
    "one rank's loader": (extra(LOADER, 0.05, lambda rank, step: rank == 1), "slow-rank", "loader", (1,), "next_batch", False),
    "all ranks, 15%": (extra(AUGMENT, 0.016, LATER), "job-slowed-down", None, (), "augment", True),
    "all loaders": (extra(LOADER, 0.04, LATER), "job-slowed-down", "loader", (), "next_batch", True),
    "all loaders, always": (extra(LOADER, 0.3, lambda rank, step: step % 4 == 0), "job-slowed-down", "loader", (), "next_batch", False),
    "recompiling": (extra(COMPILER, 0.5, lambda rank, step: step >= START and step % 6 == rank), "job-slowed-down", "compile", (), "compiled", True),
    "uneven data": (uneven(START), "job-slowed-down", "uneven", (), "forward", None),
    "uneven data, always": (uneven(0), "job-slowed-down", "uneven", (), "forward", False),
    "garbage": (collects, "job-slowed-down", "gc", (), "clean_up", True),
    "one rank's garbage": (extra(place("clean_up", "gc"), 0.2, lambda rank, step: rank == 1 and step >= START and step % 8 == 0), "slow-rank", "gc", (1,), "clean_up", None),
    "slower saving": (saves, "job-slowed-down", "checkpoints", (), "save_checkpoint", True),
    "saving every other step": (extra(SAVE, 0.15, lambda rank, step: rank == 0 and step >= START and step % 2), "job-slowed-down", "checkpoints", (), "save_checkpoint", True),
    "a growing list": (grows, "job-slowed-down", None, (), "augment", None),
}  # fmt: skip


def chores(rank, step, chance):
    evaluation = EVALUATE, 1.0 * (step % 40 == 39)
    return [evaluation, (SAVE, 0.6 * (rank == 0 and step % 25 == 24)), forward(chance)]


HEALTHY = {
    **{
        f"{count} micro-batches": lambda *_, count=count: [(FORWARD, 0.1 / count), (WAIT, 0.1 / count)] * count
        for count in (2, 4, 6, 8, 25)
    },
    "steady": lambda rank, step, chance: [forward(chance)],
    "noisy": lambda rank, step, chance: [forward(chance, 0.3)],
    "warm-up": extra(COMPILER, 3.0, lambda rank, step: step in (0, 1, 4, 12)),
    "a rank's warm-up": extra(AUGMENT, 0.02, lambda rank, step: rank == 1 and step < 40),
    "speeds up": extra(AUGMENT, 0.05, lambda rank, step: step < START),
    "evaluation and saving": chores,
    "a first evaluation": extra(EVALUATE, 30.0, lambda rank, step: step == 150),
    "evaluations that begin late": extra(EVALUATE, 1.0, lambda rank, step: step > START and step % 20 == 0),
    "rank 0 saves often": extra(SAVE, 0.2, lambda rank, step: rank == 0 and step % 10 == 0),
    "unnamed pauses": extra(AUGMENT, 0.8, lambda rank, step: rank == 0 and step % 30 == 29),
    "rank 0 logs": extra(AUGMENT, 0.003, lambda rank, step: rank == 0),
    "a quick spell": extra(AUGMENT, 0.03, lambda rank, step: not 60 <= step < 85),
    "a little more of everything": lambda rank, step, chance: [(place("x" * n), 0.02 + 0.004 * (step > 150)) for n in range(1, 6)],
    "a spell of other load": lambda rank, step, chance: [(each, 0.04 * (1.8 if 50 <= step < 170 else 1)) for each in (FORWARD, AUGMENT, WAIT)],
    "a hiccup": extra(AUGMENT, 0.1, lambda rank, step: 100 <= step < 110),
    "long steps on all ranks": lambda rank, step, chance: [(FORWARD, 0.05 + step * 7919 % 13 / 100)],
}  # fmt: skip


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", FAULTY)
def test_the_first_alarm_tells_the_reason(name, seed):
    work, cause, variant, ranks, function, has_begun = FAULTY[name]
    found = Job(work, 2 + seed % 2, seed).first_alarm(STEPS)
    assert (found.id, found.variant, found.ranks) == (cause, variant, ranks)
    assert found.location.function == function
    if has_begun is not None:
        assert abs(found.since_step - START) <= 12 if has_begun else found.since_step is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_job_never_raises_an_alarm(name, seed):
    assert Job(HEALTHY[name], 2 + seed % 2, seed).first_alarm(300) is None


def test_a_slowdown_that_passes_is_withdrawn_and_a_later_one_is_found():
    is_slow = lambda rank, step: rank == 1 and (80 <= step < 160 or step >= 400)  # noqa: E731
    job = Job(extra(AUGMENT, 0.1, is_slow))
    assert job.run(160).anomalies()[0].since_step == pytest.approx(80, abs=8)
    assert not job.run(200).anomalies()
    assert job.run(140).anomalies()[0].since_step == pytest.approx(400, abs=8)


def test_a_slowdown_that_has_passed_leaves_the_earlier_steps_to_judge_by():
    def work(rank, step, chance):
        return [
            (AUGMENT, 0.03 * (rank == 1)),
            forward(chance, seconds=0.2 if 100 <= step < 150 else 0.1),
        ]

    found = Job(work).run(180).anomalies(has_ended=True)
    assert [(each.id, each.ranks) for each in found] == [("slow-rank", (1,))]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_ranks_that_are_late_one_at_a_time_are_not_taken_for_the_network(ranks, seed):
    turns = random.Random(seed).choices(range(ranks), k=300)
    update = "own", None, [MAIN], [("/env/site-packages/torch/optim/adam.py", 9, "adam")]

    def work(rank, step, chance):
        late = 0.08 * (step >= START)
        own = late * (turns[step] == rank)
        return [(FORWARD, 0.1 + own), (WAIT, late - own), (update, 0.03)]

    found = Job(work, ranks=ranks, seed=seed, communication=0.0).first_alarm(300)
    assert (found.id, found.variant, found.location.function) == (
        "job-slowed-down",
        "uneven",
        "forward",
    )


@pytest.mark.parametrize("seed", [3, 15])
def test_the_rank_that_chance_gave_most_collections_is_not_blamed(seed):
    found = Job(collects, 2, seed).first_alarm(STEPS)
    assert (found.id, found.variant) == ("job-slowed-down", "gc")


@pytest.mark.parametrize("change", [1.3, 1 / 1.3])
def test_a_host_that_changes_its_speed_hides_no_slow_rank(change):
    def work(rank, step, chance):
        factor = change if step >= 160 else 1
        return [(AUGMENT, 0.018 * (rank == 1)), (FORWARD, 0.03 * factor), (WAIT, 0.06 * factor)]

    found = Job(work).run(205).anomalies(has_ended=True)
    assert [(each.id, each.ranks) for each in found] == [("slow-rank", (1,))]


def test_a_slower_network_blames_no_rank():
    job = Job(HEALTHY["steady"], 3, communication=lambda step: 0.005 if step < START else 0.05)
    found = job.first_alarm(600, 50)
    assert (found.id, found.variant, found.ranks) == ("job-slowed-down", "waiting", ())


def test_one_slow_rank_of_many_and_no_other():
    found = Job(extra(AUGMENT, 0.016, lambda rank, step: rank == 41), 64).first_alarm(200, 100)
    assert (found.id, found.ranks) == ("slow-rank", (41,))


def on_gpus(slow_step, readings, **rhythm):
    """CPUs that only wait. From `START` on, a step takes `slow_step` seconds in place of 0.2."""
    job = Job(
        lambda rank, step, chance: [(FORWARD, 0.02)],
        communication=lambda step: (0.2 if step < START else slow_step) - 0.02,
        cuda=True,
        **rhythm,
    )
    job.readings = lambda rank, step: {"looks": 1, **readings(rank, step, job.chance)}
    return job.run(300)


def memory_traffic(rank, step, chance):
    """NVML's reading where rank 1's GPU works all the time, and the others wait for it."""
    traffic = 0.2 * chance.uniform(0.9, 1.1) / (1.3 if rank != 1 and step >= START else 1)
    return {"readings": 1, "busy": 1.0, "traffic": traffic, "traffic_squares": traffic**2}


def timing(rank, step, chance):
    return {"inside": int(chance.random() < (0.4 if rank != 1 and step >= START else 0.05))}


@pytest.mark.parametrize(
    ("readings", "rhythm", "throttled", "expected"),
    [
        (memory_traffic, {}, (), ("slow-rank", "gpu", (1,))),
        (timing, {"timed": True}, (), ("slow-rank", "gpu", (1,))),
        (timing, {}, (), ("job-slowed-down", "gpu-or-network", ())),
        (timing, {}, (1,), ("slow-rank", "throttled", (1,))),
        (timing, {}, (0, 1), ("job-slowed-down", "throttled", ())),
    ],
)
def test_a_slow_gpu_is_named_only_on_evidence(readings, rhythm, throttled, expected):
    (found,) = on_gpus(0.26, readings, **rhythm).anomalies(throttled)
    assert (found.id, found.variant, found.ranks) == expected


@pytest.mark.parametrize(
    ("gpu", "cpu", "is_slower"), [(0.1, 0.01, False), (0.1, 0.03, False), (0.125, 0.01, True)]
)
def test_a_cpu_that_waits_for_its_gpu_only_when_it_logs(gpu, cpu, is_slower):
    def wait(step):
        own = (gpu, cpu) if step >= 300 else (0.1, 0.01)
        return 20 * (own[0] - own[1]) if step % 20 == 19 else 0.0

    job = Job(
        lambda rank, step, _: [(FORWARD, cpu if step >= 300 else 0.01)],
        communication=wait,
        cuda=True,
    )
    found = job.run(700).anomalies(has_ended=True)
    assert [each.variant for each in found] == ["gpu-or-network"] * is_slower


def test_the_history_is_bounded():
    lines = [place("x" * length) for length in range(1, 400)]
    job = Job(lambda rank, step, chance: [(chance.choice(lines), 10.0)], 1).run(3000)
    (meter,), (memory,) = job.meters, job.memories
    assert (len(meter.windows), len(memory.points)) == (96, 128)
    assert max(len(each.usual.places) for each in meter.windows) == 64
    assert sum(each.seconds for each in meter.windows) == pytest.approx(2999 * 10.005)
