"""`firstfault status` on folders that are written as a job would leave them."""

import gc
import json
import os
import re
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from firstfault.cli import status as command
from firstfault.cli.app import dispatch
from firstfault.model.report import Anomaly
from firstfault.run.status import silence
from tests.read.run_folder.folders import ended, measured, raised, rank, write_folder
from tests.render import samples
from tests.run.harness import RUN, clean_environment
from tests.schemas import validate

TOKEN = "hf_" + "q7Zk2Lw9Xb4Tn8Vc1Rm5"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Our clock, which only a sleep moves. `ahead` is its error, and `events` run at each sleep."""
    own, started = SimpleNamespace(now=0.0, ahead=0.0, events=[]), time.time()

    def sleep(seconds):
        own.now += seconds
        if own.events:
            own.events.pop(0)()

    own.sleep, own.monotonic, own.process_time = sleep, lambda: own.now, lambda: 0.0
    own.time = lambda: started + own.now + own.ahead
    monkeypatch.setattr(silence, "time", own)
    monkeypatch.setattr(command, "time", own)
    yield own
    gc.enable()


@pytest.fixture
def status(capsys):
    def read(*words):
        assert dispatch(["status", *map(str, words), "--format", "json"]) == 0
        validate(document := json.loads(capsys.readouterr().out), "status")
        return document

    return read


def running(root, **options):
    ranks = [measured(rank(n, still=0.2), step=0.8) for n in range(16)]
    ranks[9] = measured(rank(9, "saves", still=0.4), step=0.8, held=9 * 10**9)
    memory = {"free": 10**11, "limit": 5 * 10**11, "is_cgroup": True, "fall": 0}
    extra = {0: {"memory": memory}, 1: {"memory": {**memory, "free": 10**10}}}
    return write_folder(root, [ranks[:8], ranks[8:]], extra=extra, **options)


def set_times(root, when):
    for path in root.rglob("*"):
        os.utime(path, (when, when))


def write(root, name, document):
    (path := root / "attempt-1" / name).write_text(json.dumps(document))
    os.utime(path, (time.time() + 0.5,) * 2)


def test_a_running_job_in_each_format(tmp_path, status, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = status(running(Path("run")))
    assert (document["state"], document["step"]) == ("running", 899)
    assert (document["seconds_since_progress"], document["anomalies"]) == (0.2, [])
    assert dispatch(["status", "run"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "running:  run, attempt 1 (16 ranks on 2 hosts)",
        "step:     899",
        "speed:    800 ms a step, which is 62% of its best rate (500 ms)",
        "progress: last seen 0 s ago",
        "memory:   a rank holds 2.0 GB (rank 9: 9.0 GB)",
        "          a GPU holds 60 GB of 80 GB",
        "          gpu-0001 has 10 GB of 500 GB free, the least of any host",
        "",
        "the ranks",
        "  ranks 0-8, 10-15  waiting in all_reduce at train (train.py:61)",
        "  rank 9            running at save_checkpoint (train.py:80)",
    ]
    for name in ("now.md", "now.json", "now.txt") * 2:  # an old report may be replaced
        assert dispatch(["status", "run", "-o", name]) == 0
    assert "| rank 9 | running at save_checkpoint" in Path("now.md").read_text()
    assert dispatch(["status", "run", "-o", "run/attempt-1/launch.json"]) == 2


def test_a_job_that_prints_no_step_has_its_optimizers(tmp_path, status):
    assert status(running(tmp_path, output="hello\n"))["step"] == 300


@pytest.mark.parametrize(
    ("ranks", "exit_status", "state"),
    [
        ([], None, "starting"),
        ([rank(0, "saves", still=1, collectives=0)], None, "starting"),
        ([rank(0, still=30), rank(1, "saves", still=30)], None, "running"),
        ([rank(0), rank(1, "saves")], None, "stalled"),
        ([rank(0, still=0, ending=ended(5, 0))], 0, "ended"),
        ([rank(0, error=raised(5), ending=ended(5, 1))], 1, "ended"),
    ],
)
def test_the_states(tmp_path, status, ranks, exit_status, state):
    document = status(write_folder(tmp_path, [ranks], status=exit_status, output=""))
    assert (document["state"], document["exit_status"]) == (state, exit_status)


def test_a_job_has_not_ended_while_one_of_its_nodes_goes_on(tmp_path, status):
    (running(tmp_path) / "attempt-1/exits/gpu-0001.7.exit1").touch()
    document = status(tmp_path)
    assert document["state"] == "running"
    assert document["notes"] == ["The command has failed on gpu-0001."]


@pytest.mark.parametrize(
    ("age", "ahead", "state"),
    [(30, 0, "stalled"), (600, 0, "ended"), (10**7, 0, "ended"), (600, -3600, "stalled")],
)
def test_a_job_whose_files_have_stopped_is_not_running(tmp_path, status, clock, age, ahead, state):
    set_times(running(tmp_path), time.time() - age)
    clock.ahead = ahead
    document = status(tmp_path)
    assert (document["state"], document["exit_status"]) == (state, None)
    assert "Nothing has been written" in document["notes"][0]
    assert all(group["state"].startswith("last seen") for group in document["rank_groups"])


@pytest.mark.parametrize("ahead", [-7200, 40, 7200])
def test_a_clock_that_is_wrong_changes_nothing_for_a_live_job(tmp_path, status, clock, ahead):
    running(tmp_path)
    clock.ahead, clock.events = ahead, [*[int] * 7, lambda: write(tmp_path, "watch.json", {})]
    document = status(tmp_path)
    assert (document["state"], document["seconds_since_progress"]) == ("running", 0.2)


def test_watching_follows_a_restart_and_ends_with_the_job(tmp_path, clock, capsys):
    root = running(tmp_path / "run")

    def end(attempt, status):
        for host in ("gpu-0000", "gpu-0001"):
            (root / f"attempt-{attempt}/exits/{host}.7.exit{status}").touch()

    clock.events = [
        lambda: end(1, 1),
        lambda: write(root, "verdict.json", {"restart": True}),
        (root / "attempt-2").mkdir,
        lambda: (running(tmp_path / "next") / "attempt-1").replace(root / "attempt-2"),
        lambda: (end(2, 0), (root / "attempt-2/verdict.json").write_text('{"restart": false}')),
    ]
    assert dispatch(["status", str(root), "--watch", "--format", "json"]) == 0
    seen = map(json.loads, capsys.readouterr().out.strip().split("\n\n"))
    assert [(each["attempt"], each["state"]) for each in seen] == [
        *[(1, "running"), (1, "ended"), (1, "starting")],
        *[(2, "running"), (2, "ended")],
    ]


def test_watching_ends_when_the_job_falls_silent(tmp_path, capsys):
    assert dispatch(["status", str(running(tmp_path)), "--watch"]) == 0
    heads = re.findall(r"^(\w+):\s+/", capsys.readouterr().out, re.MULTILINE)
    assert [*dict.fromkeys(heads)] == ["running", "stalled", "ended"]


def test_the_newest_run_and_a_jobs_own_are_found(tmp_path, status, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {"b": "slurm-48.0", "b/job-2": "pbs-7.server.0", "a": "slurm-4821.1", "c": "slurm-9.0"}
    for started, (name, job) in zip((1, 2, 4, 3), runs.items(), strict=True):
        write(root := running(Path("firstfault-runs", name), status=0), "launch.json", {"job": job})
        set_times(root, started)
    for words, name in [
        ([], "a"),
        (["."], "a"),
        (["firstfault-runs/b"], "b"),
        (["--job", 48], "b"),
        (["--job", 7], "b/job-2"),
        (["firstfault-runs", "--job", 9], "c"),
    ]:
        assert status(*words)["folder"] == f"firstfault-runs/{name}"
    assert dispatch(["status", "--job", "4"]) == 2


def test_a_task_of_an_array_is_found_by_either_of_its_ids(tmp_path, status, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for task, own_id in (("3", "4825"), ("31", "4821")):
        ids = {"SLURM_ARRAY_JOB_ID": "4821", "SLURM_ARRAY_TASK_ID": task, "SLURM_JOB_ID": own_id}
        words = [*RUN, "true"]
        subprocess.run(words, env=clean_environment(**ids), check=True, capture_output=True)
    for job, own_id in (("4821_3", "4825"), ("4825", "4825"), ("4821_31", "4821")):
        assert status("--job", job)["folder"] == f"firstfault-runs/slurm-{own_id}"
    assert dispatch(["status", "--job", "4821_4"]) == 2


def test_anomalies_are_shown_masked_and_redacted(tmp_path, capsys):
    quote = samples.TIMEOUT._replace(text=f"\x1b[2Jloss nan in /home/mallory/job {TOKEN}")
    anomaly = Anomaly("loss-not-finite", "numerics", "A NaN", "confirmed", evidence=(quote,))
    write(
        running(tmp_path),
        "diagnosis.json",
        replace(samples.CUT_SHORT, anomalies=(anomaly,)).to_dict(),
    )
    for form in ("text", "json", "markdown"):
        assert dispatch(["status", str(tmp_path), "--format", form]) == 0
        report = capsys.readouterr().out
        assert "loss-not-finite" in report and TOKEN not in report and "\x1b" not in report
        assert ("mallory" in report) == (form != "markdown")


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        (shutil.rmtree, "no such folder"),
        (lambda root: (shutil.rmtree(root), root.touch()), "a file, and not a run folder"),
        (lambda root: (root / "firstfault-run.json").unlink(), "no run in"),
        (lambda root: (root / "firstfault-run.json").write_text("{"), "damaged"),
        (lambda root: (root / "firstfault-run.json").write_text('{"format": 2}'), "newer"),
        (lambda root: shutil.rmtree(root / "attempt-1"), "holds no attempt"),
        (lambda root: [path.write_text("[") for path in root.glob("*/nodes/*")], "damaged"),
        (lambda root: [path.unlink() for path in root.glob("*/**/*.*")], "missing"),
    ],
)
def test_a_missing_or_damaged_folder_gets_one_line(tmp_path, capsys, damage, why):
    damage(root := running(tmp_path / "run"))
    assert dispatch(["status", str(root)]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and why in err


def test_what_is_whole_is_shown_beside_a_damaged_file(tmp_path, status):
    for name in ("nodes/gpu-0001.1.json", "diagnosis.json"):
        running(tmp_path)
        write(tmp_path, name, {"ranks": [3]})
        document = status(tmp_path)
        assert document["state"] == "running" and document["skipped"][0]["what"].endswith(name)


def test_a_folder_of_the_first_release(status):
    document = status(Path(__file__).parents[2] / "read/run_folder/format-1")
    assert document["state"] == "ended" and document["rank_groups"]
