"""Memory that grows, and what the readings say after a kill."""

import pytest

import firstfault
from firstfault.probe.monitor.memory import Point, steady_growth
from tests.anomalies.simulated import FORWARD, GB, MB, Job, place
from tests.read.run_folder import folders

pytestmark = pytest.mark.thorough


def job_with(memory, seed=0, step=0.1):
    """`memory(rank, step)` gives the bytes of a rank, its workers and its GPU."""
    job = Job(lambda rank, number, chance: [(FORWARD, step)], seed=seed)
    job.memory = lambda rank, number: tuple(
        each and int(each + job.chance.uniform(0, 4 * MB)) for each in memory(rank, number)
    )
    return job


LEAKS = {
    "one rank": (lambda rank, step: (GB + rank * step * MB, 0, 0), None, (1,), 0),
    "all ranks": (lambda rank, step: (GB + step * MB, 0, 0), None, (0, 1), 0),
    "from a later step": (lambda rank, step: (GB + rank * max(step - 150, 0) * MB, 0, 0), None, (1,), 150),
    "quicker at first": (lambda rank, step: (GB + rank * (max(step - 60, 0) + min(max(step - 60, 0), 60)) * MB, 0, 0), None, (1,), 60),
    "by stairs": (lambda rank, step: (GB + (step + 20 * rank) // 45 * 60 * MB, 0, 0), None, (0, 1), 20),
    "under a saw": (lambda rank, step: (GB + (step + step % 10 * 3) * MB, 0, 0), None, (0, 1), 0),
    "workers": (lambda rank, step: (GB, GB + (rank == 0) * step * MB, 0), "workers", (0,), 0),
    "the GPU": (lambda rank, step: (GB, 0, GB + rank * step * 10 * MB), "gpu", (1,), 0),
}  # fmt: skip
HEALTHY = {
    "flat": lambda rank, step: (GB, GB, GB),
    "a cache that fills": lambda rank, step: (GB + min(step, 220) * MB, 0, 0),
    "a cache that fills by stairs": lambda rank, step: (GB + min(step, 200) // 40 * 60 * MB, 0, 0),
    "a saw": lambda rank, step: (GB + step % 80 * 4 * MB, 0, 0),
    "workers for each epoch": lambda rank, step: (GB, step % 100 * 2 * MB, 0),
    "one jump": lambda rank, step: (GB + (step > 200) * GB, 0, 0),
    "a rise that levels off": lambda rank, step: (2 * GB - GB * 0.98**step, 0, 0),
    "too slow to matter": lambda rank, step: (GB + step * 1000, 0, 0),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", LEAKS)
def test_steady_growth_names_who_grows_and_since_when(name, seed):
    memory, variant, ranks, since = LEAKS[name]
    found = job_with(memory, seed).first_alarm(300, every=50)
    assert (found.id, found.variant, sorted(found.ranks)) == ("memory-growing", variant, [*ranks])
    assert abs(found.since_step - since) <= 25


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", HEALTHY)
def test_memory_that_does_not_keep_growing_is_no_alarm(name, seed):
    assert job_with(HEALTHY[name], seed).first_alarm(300, every=20) is None


def test_readings_that_only_scatter_less_are_no_growth():
    # A compiled job's megabytes, twice a second.
    amounts = [305, 332, 334, 358, 354, 370, 366, 372, 374, 373, 378, 376, 374, 364, 372, 379, 362, 375, 382, 382, 382, 376, 380, 381, 374, 387, 369, 382, 387, 379, 376, 383, 376, 381, 383, 385, 385, 385, 387, 390, 383, 385, 387, 387]  # fmt: skip
    points = [Point(at / 2, at + 1, (each * MB,), (each * MB,)) for at, each in enumerate(amounts)]
    assert not any(steady_growth(points[:end], 0) for end in range(30, len(points) + 1))


def test_the_less_time_is_left_the_sooner_it_is_said():
    job = job_with(LEAKS["all ranks"][0]).run(100)
    assert not job.anomalies(free=100 * GB)
    (found,) = job.anomalies(free=2 * GB, limit=8 * GB)
    # Two ranks of about 10 MB a second each.
    assert "reaches the limit of 8.6 GB in about 2 min" in found.values["outlook"]


def test_growth_that_stops_is_withdrawn():
    job = job_with(lambda rank, step: (GB + min(step, 800) * MB, 0, 0))
    assert job.run(800).anomalies(free=4 * GB)
    assert not job.run(400).anomalies(free=4 * GB)


def killed(tmp_path, memory, free, *, counted=True):
    """The cause of a job whose rank 0 was killed, with or without the cgroup's count of it."""
    ranks, node = job_with(memory).run(200).document(free=free, limit=8 * GB)
    ranks[0]["ending"], ranks[1]["ending"] = folders.ended(100.0, -9), folders.ended(101.0, -15)
    kills = [{"counter": "/sys/fs/cgroup/memory.events", "count": 1, "time": 100.0}] * counted
    root = folders.write_folder(
        tmp_path, [ranks], status=1, extra={0: {**node, "oom_kills": kills}}
    )
    return firstfault.explain(root).cause


@pytest.mark.parametrize(("counted", "confidence"), [(True, "confirmed"), (False, "likely")])
def test_a_leak_is_blamed_on_the_rank_that_grew_and_not_on_the_one_killed(
    tmp_path, counted, confidence
):
    cause = killed(
        tmp_path, lambda rank, step: (GB + rank * step * 30 * MB, 0, 0), 50 * MB, counted=counted
    )
    assert (cause.id, cause.ranks, cause.confidence) == ("host-oom-kill", (1,), confidence)
    assert "grew steadily" in cause.title
    assert "rank 1 grew from" in cause.evidence[1].text


def test_a_spike_is_no_leak(tmp_path):
    cause = killed(tmp_path, lambda rank, step: (GB + rank * (step > 190) * 5 * GB, 0, 0), 90 * MB)
    assert (cause.id, cause.ranks) == ("host-oom-kill", (1,))
    assert "jumped" in cause.title


def test_a_neighbour_is_blamed_on_no_rank(tmp_path):
    cause = killed(tmp_path, lambda rank, step: (GB, 0, 0), 90 * MB)
    assert (cause.id, cause.ranks, cause.action) == ("host-oom-kill", (), "investigate")
    assert "not the ranks'" in cause.title


def test_a_job_that_always_needed_too_much_keeps_the_usual_advice(tmp_path):
    cause = killed(tmp_path, lambda rank, step: (3.9 * GB, 0, 0), 90 * MB)
    assert cause.title == "The job ran out of RAM and was killed"
    assert "the job held 8.4 GB" in cause.evidence[1].text


def test_a_kill_with_memory_to_spare_stays_unexplained(tmp_path):
    cause = killed(tmp_path, lambda rank, step: (GB, 0, 0), 5 * GB, counted=False)
    assert (cause.id, cause.confidence) == ("killed-by-sigkill", "unknown")


def test_the_code_that_recompiling_keeps_is_no_second_anomaly():
    def work(rank, step, chance):
        return [(place("compiled", "compile"), 0.5 * (step % 6 == 0)), (FORWARD, 0.1)]

    job = Job(work)
    job.memory = lambda rank, step: (GB + step * MB // 3, 0, 0)
    assert [each.variant for each in job.run(200).anomalies(has_ended=True)] == ["compile"]
