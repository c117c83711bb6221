"""`prune` deletes what `run` wrote in old runs, when asked, and nothing else."""

import os
import shutil
import socket
import time
from pathlib import Path

import pytest

from firstfault.cli.app import dispatch
from firstfault.run import pruning
from tests.needs import need, need_module
from tests.run.harness import FAULTY, RUN, Started, forked

RELEASED = Path(__file__).parents[1] / "read/run_folder/format-1"


@pytest.fixture
def prune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(*words):
        status, (out, err) = dispatch(["prune", *words]), capsys.readouterr()
        return status, out + err

    return call


def backdate(folder, days=40):
    then = time.time() - days * 86_400
    for path in Path(folder).rglob("*"):
        os.utime(path, (then, then), follow_symlinks=False)


def make_run(path, *more, wrapper="gpu-7.41", ended=True, days=40):
    names = [f"logs/{wrapper}.part0.log", "probe.zip", *more]
    names += [f"exits/{wrapper}.exit1", "verdict.json"] * ended
    for name in names:
        file = Path(path, "attempt-1", name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("12345")
    Path(path, "firstfault-run.json").write_text('{"format": 1}')
    backdate(path, days)
    return Path(path)


def files_in(folder="."):
    return sorted(str(path) for path in Path(folder).rglob("*") if not path.is_dir())


def test_it_says_so_when_no_run_is_old_enough(prune):
    make_run("firstfault-runs/new", days=3)
    assert prune() == (0, "no run in firstfault-runs is older than 30 days (see --older-than)\n")


def test_it_only_lists_until_it_is_asked_to_delete(prune):
    old, new = make_run("firstfault-runs/old"), make_run("firstfault-runs/new", days=3)
    before = files_in()
    assert prune() == (
        0,
        "would delete firstfault-runs/old: 40 days old, 33 bytes\n"
        "would delete 1 run, 33 bytes; add --delete to do so\n",
    )
    assert files_in() == before
    assert prune("--delete")[1].endswith("\ndeleted 1 run, 33 bytes\n")
    assert (old.exists(), new.exists()) == (False, True)
    prune("--delete", "--older-than", "2.5")
    assert not new.exists()


def test_the_users_own_files_stay_wherever_they_are(prune):
    run = make_run("out", "notes.txt", "logs/train.log", "nodes/hosts.json", "ckpt/launch.json")
    for path in (run / "model.pt", Path("other/attempt-1/verdict.json")):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    backdate(".")
    assert prune(".", "--delete")[0] == 0
    inside = ("ckpt/launch.json", "logs/train.log", "nodes/hosts.json", "notes.txt")
    kept = ["other/attempt-1/verdict.json", *(f"out/attempt-1/{name}" for name in inside)]
    assert files_in() == [*kept, "out/model.pt"]


def test_no_symbolic_link_is_followed(prune):
    outside = make_run("outside").resolve()
    before = files_in(outside)
    Path("runs").mkdir()
    Path("runs/linked").symlink_to(outside)
    (make_run("runs/a") / "attempt-2").symlink_to(outside / "attempt-1")
    shutil.rmtree(make_run("runs/b") / "attempt-1/logs")
    Path("runs/b/attempt-1/logs").symlink_to(outside / "attempt-1/logs")
    status, text = prune("runs", "--delete")
    assert (status, "kept runs/a: a part of it is a symbolic link" in text) == (0, True)
    assert prune("runs/linked/", "--delete") == (
        2,
        f"firstfault: runs/linked is a symbolic link, which prune never follows; give {outside}\n",
    )
    assert (files_in(outside), Path("runs/b/attempt-1/logs").is_symlink()) == (before, True)


def test_runs_within_a_run_are_judged_apart(prune):
    make_run("run"), make_run("run/task-1"), make_run("run/job-2", days=0)
    before = files_in("run/job-2")
    text = prune("run", "--delete", "--older-than", "0")[1]
    assert "kept run/job-2: it changed in the last 10 minutes" in text
    assert files_in() == before


def test_a_run_with_no_recorded_end_goes_only_on_request_or_if_it_is_seen_to_be_dead(prune):
    far = make_run("runs/far", ended=False)
    near = make_run("runs/near", ended=False, wrapper=f"{socket.gethostname()}.{2**22 + 1}")
    assert "kept runs/far: its end is not recorded" in prune("runs", "--delete")[1]
    assert (far.exists(), near.exists()) == (True, False)
    prune("runs", "--delete", "--unfinished")
    assert not far.exists()


def test_a_job_that_enters_the_folder_meanwhile_keeps_its_attempt_and_the_marker(
    prune, monkeypatch
):
    run = make_run("run")
    monkeypatch.setattr(pruning, "_reason_to_keep", lambda *_: (run / "attempt-2").mkdir())
    prune("run", "--delete")
    assert sorted(path.name for path in run.iterdir()) == ["attempt-2", "firstfault-run.json"]


def test_the_run_of_another_user_or_a_newer_release_is_kept(prune, monkeypatch):
    (make_run("newer") / "firstfault-run.json").write_text('{"format": 2}')
    make_run("theirs")
    backdate(".")
    before = files_in()
    assert "from a newer firstfault" in prune("newer", "--delete")[1]
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    assert "belongs to another user" in prune("theirs", "--delete")[1]
    assert files_in() == before


def test_a_folder_of_the_first_release_goes_whole(prune):
    shutil.copytree(RELEASED, "old")
    backdate("old")
    prune("old", "--delete")
    assert files_in() == []


@pytest.mark.parametrize(
    ("words", "line"),
    [
        (["missing"], "cannot read missing: No such file or directory"),
        (["--older-than", "-1"], "--older-than must be a number of days, at least 0"),
        (["--older-than", "nan"], "--older-than must be a number of days, at least 0"),
    ],
)
def test_bad_input_gets_one_line_and_deletes_nothing(prune, words, line):
    run = make_run("run")
    assert prune("run", "--delete", *words) == (2, f"firstfault: {line}\n")
    assert run.exists()


@pytest.mark.slow
@pytest.mark.cluster
def test_a_file_that_cannot_be_deleted_gets_one_line_and_status_1(prune, tmp_path):
    need(os.geteuid() == 0, "root, for a mount namespace")
    make_run("run")
    line = 'mount --bind -o ro run run && exec "$@" prune run --delete'
    done = Started(["unshare", "-m", "sh", "-c", line, "sh", *RUN[:-1]], tmp_path, "p").finish()
    assert (done.returncode, done.stdout.count("Read-only file system")) == (1, 1)


@pytest.mark.slow
def test_a_real_job_is_kept_while_it_runs_and_goes_whole_afterwards(prune, tmp_path, monkeypatch):
    need_module("torch")
    flags = ["--stall", 2, "--on-failure", "true"]
    job = Started([*RUN, *flags, "--", *forked(2, FAULTY, "stuck-saving", 1)], tmp_path, "job")
    try:
        job.await_text("no progress for")
        monkeypatch.setattr(pruning, "_IN_USE", float("-inf"))  # as if it had long been suspended
        assert "its job is still running" in prune("--delete", "--older-than", "0")[1]
        os.killpg(job.pid, 15)
        job.finish()
    finally:
        job.sweep()
    prune("--delete", "--older-than", "0")
    assert [path.name for path in Path("firstfault-runs").rglob("*")] == [".gitignore"]
