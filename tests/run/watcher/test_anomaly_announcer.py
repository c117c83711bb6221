"""Each anomaly is printed once, and withdrawn if it passes."""

import pytest

import firstfault
from firstfault.anomalies import worded
from firstfault.catalogue.loader import load
from firstfault.model.anomalies import ObservedAnomaly
from firstfault.run import control_pipe
from firstfault.run.folder import AttemptFolder
from firstfault.run.options import RunOptions, WrapperIdentity
from firstfault.run.watcher.anomalies import AnomalyAnnouncer
from tests.read.run_folder.folders import rank, write_folder

CAUSES = load()
IDS = ("slow-rank", "job-slowed-down", "memory-growing", "loss-not-finite", "replicas-diverged")


def anomaly(cause="slow-rank", ranks=(1,), variant=None):
    return worded(ObservedAnomaly(cause, variant, ranks=ranks), CAUSES, None)


class Watch:
    def __init__(self, root):
        self.attempt = AttemptFolder(WrapperIdentity(str(root), 1, "gpu-0000.7"), RunOptions())
        self.now, self.said = 0.0, ""
        self.announcer = self.successor({})

    def successor(self, printed):
        return AnomalyAnnouncer(self.attempt, {"anomalies": printed}, lambda: self.now)

    def hear(self, **message):
        self.said += f"{message.get('say', '')}\n"

    def sees(self, *anomalies, seconds=30, **options):
        for _ in range(seconds // 5):
            self.now += 5
            self.announcer.update(anomalies, **options)


@pytest.fixture
def watch(tmp_path, monkeypatch):
    found = Watch(write_folder(tmp_path / "run", [[rank(0)]]))
    monkeypatch.setattr(control_pipe, "send", found.hear)
    return found


def test_a_short_absence_is_no_withdrawal(watch):
    watch.sees(anomaly())
    watch.sees(seconds=5)
    watch.sees(anomaly())
    assert (watch.said.count("[slow-rank]"), watch.said.count("withdrawn")) == (1, 0)


def test_one_that_comes_and_goes_is_printed_three_times_at_most(watch):
    for _ in range(10):
        watch.sees(anomaly())
        watch.sees()
    assert (watch.said.count("[slow-rank]"), watch.said.count("withdrawn")) == (3, 3)


def test_another_rank_to_blame_replaces_the_first_but_one_more_leak_is_no_news(watch):
    watch.sees(anomaly(), anomaly("memory-growing"))
    watch.sees(anomaly(ranks=(2,)), anomaly("memory-growing", (1, 2)))
    assert watch.said.count("[slow-rank]") == 2
    assert watch.said.count("[memory-growing]") == watch.said.count("replaces") == 1


def test_the_end_prints_only_what_the_leader_has_not(watch):
    watch.sees(anomaly(), anomaly("loss-not-finite"))
    watch.announcer = watch.successor(watch.announcer.printed)
    watch.sees(anomaly(), anomaly("memory-growing"), seconds=5, has_ended=True)
    assert watch.said.count("[slow-rank]") == watch.said.count("[memory-growing]") == 1
    assert "loss-not-finite has passed" in watch.said


@pytest.mark.parametrize("cause", IDS)
def test_what_is_printed_does_not_pass_for_a_failure_of_the_job(watch, tmp_path, cause):
    for variant in (None, *CAUSES[cause].variants):
        watch.announcer._show(anomaly(cause, variant=variant), replaces=False, has_ended=False)
    log = tmp_path / "job.log"
    log.write_text(f"step 1 loss 0.5\n{watch.said}")
    diagnosis = firstfault.explain(log)
    assert (diagnosis.outcome, diagnosis.anomalies) == ("no-failure", ())
