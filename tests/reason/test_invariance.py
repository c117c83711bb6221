"""What must never move the blame: words, noise, an earlier job, and the catalogue's names."""

import random
from typing import get_args

import pytest

from firstfault import api
from firstfault.catalogue.entries import Catalogue
from firstfault.model.report import Category
from tests.logs import explain
from tests.reason.test_first_fault import CASES
from tests.simulated import FAULTS, Job, banner, steps, summary, text, traceback

SEEDS = range(6)
DEATHS = [name for name in FAULTS if name != "hang"]
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"
WAITS = (
    [f'  File "{C10D}", line 2806, in all_reduce', "    work.wait()"],
    [f'  File "{C10D}", line 4551, in barrier', "    work = group.barrier(opts=opts)"],
    [
        '  File "/env/site-packages/torch/autograd/graph.py", line 823, in _engine_run_backward',
        "    return run(",
    ],
)
FORMATS = (
    "[{0}/900] nll={1:.3f} tok/s=9{0}",
    "tick {0} | objective: {1:.4f}",
    "{{'t': {0}, 'reward': {1:.3f}}}",
    "   {0}   {1:.4f}   3.0e-04",
    "2025-03-04 11:02:17 INFO shard {0}/900 done",
)
HARMLESS = (
    "Loaded 3 files from the cache",
    "/env/site-packages/x/y.py:9: FutureWarning: this argument is deprecated",
    "the tokenizer has no padding token, so the end token is used",
    "",
)


def a_job(seed, fault):
    pick = random.Random(seed)
    hosts = [f"gpu-{number}" for number in range(pick.randint(1, 3))]
    return Job(fault, hosts, 4, pick.randrange(4 * len(hosts))), pick


def blame(folder, log):
    cause = explain(folder, log).cause
    return cause and (cause.id, cause.ranks)


def words(pick):
    syllables = ("ka", "lo", "mi", "zu", "ter", "van")
    return " ".join("".join(pick.choices(syllables, k=3)) for _ in range(pick.randint(1, 6)))


@pytest.mark.parametrize("fault", DEATHS)
def test_rewording_the_victims_errors(tmp_path, fault):
    for seed in SEEDS:
        job, pick = a_job(seed, fault)
        wait, error, own = pick.choice(WAITS), f"RuntimeError: {words(pick)}", job.end

        def end(rank, job=job, wait=wait, error=error, own=own):
            lines = [*traceback(None, error)[:-1], *wait, error]
            return own(rank) if rank == job.culprit else [f"[rank{rank}]: {e}" for e in lines]

        job.end = end
        assert blame(tmp_path, job.merged(pick)) == job.truth[:2], seed


@pytest.mark.parametrize("form", FORMATS)
def test_renaming_the_words_of_progress(tmp_path, form):
    work = [form.format(step, 1 / (step + 1)) for step in range(90)]
    printed = traceback(None, "OSError: [Errno 28] No space left on device")
    assert blame(tmp_path, text(work[:9], printed, work[9:])) is None
    assert blame(tmp_path, text(work, printed))[0] == "disk-full"
    killed = text(work[:9], printed, work[9:], summary(1, -9, [0]))
    assert blame(tmp_path, killed) == ("killed-by-sigkill", (1,))


@pytest.mark.parametrize(
    "line",
    [
        "2025-03-04 11:{0:02}:17 the queue is empty",
        "retry {0}/90 in 1.{0} s",
        "rank {0} holds 1.{0} GB",
        "        [0.{0}31, 0.2{0}, 1.0e-0{0}],",
    ],
)
def test_other_rising_numbers_are_no_progress(tmp_path, line):
    after = [line.format(number) for number in range(60)]
    assert explain(tmp_path, text(traceback(None, "KeyError: 1"), after)).outcome == "failed"


@pytest.mark.thorough
@pytest.mark.parametrize("fault", FAULTS)
def test_putting_harmless_output_anywhere(tmp_path, fault):
    for seed in SEEDS:
        job, pick = a_job(seed, fault)
        lines = job.merged(pick).splitlines()
        for _ in range(3):
            at = pick.randrange(len(lines) + 1)
            lines[at:at] = pick.choices(HARMLESS, k=pick.choice([1, 10, 150]))
        assert blame(tmp_path, text(lines)) == job.truth[:2], seed


@pytest.mark.thorough
@pytest.mark.parametrize("has_banner", [True, False])
@pytest.mark.parametrize("fault", FAULTS)
def test_putting_an_ended_job_in_front(tmp_path, fault, has_banner):
    for seed in SEEDS:
        job, pick = a_job(seed, fault)
        earlier, _ = a_job(seed + 50, pick.choice([name for name in FAULTS if name != fault]))
        old = earlier.merged(pick).replace(" 400", " 700").replace(":400", ":700")
        new = job.merged(pick)
        new = new if has_banner else new.partition("\n")[2]
        assert blame(tmp_path, old.replace("0304 11", "0303 09") + new) == job.truth[:2], seed


class Renamed(Catalogue):
    """The built-in entries under other ids, each in a category picked at random."""

    def __getitem__(self, name):
        entry, category = super().__getitem__(name), random.Random(name).choice(get_args(Category))
        refines = tuple(f"x-{each}" for each in entry.refines)
        return entry._replace(id=f"x-{name}", refines=refines, category=category)


@pytest.mark.thorough
def test_no_id_or_category_steers_the_reasoning(tmp_path, monkeypatch):
    def verdicts():
        for ending, *_ in CASES.values():
            found = explain(tmp_path, text(banner(), steps(40), *ending))
            yield found.cause.ranks, found.cause.evidence, found.inferences, found.chain

    monkeypatch.setattr("firstfault.api.advise.with_advice", lambda found, *_, **__: found)
    usual = list(verdicts())
    monkeypatch.setattr(api, "load", lambda _: Renamed())
    assert explain(tmp_path, text(summary(1, -11))).cause.id == "x-segmentation-fault"
    assert list(verdicts()) == usual
