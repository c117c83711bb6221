"""--on-failure, --termination-message and --exit-by-action."""

import json
import os
import signal
import sys

import pytest

from tests.cluster.commands import wait_for
from tests.needs import need_module
from tests.run.harness import (
    FAULTY,
    RUN,
    blame,
    forked,
    is_running,
    python,
    rendezvous,
    saved_diagnosis,
)

pytestmark = pytest.mark.slow
ALL = ["--exit-by-action", "--termination-message", "message", "--on-failure", "cat >> sent"]
BUG = python("raise ValueError('no labels')")
# One child leaves the hook's session and loses its parent.
HANGING = "(setsid sh -c 'echo $$ > child; exec sleep 600' &); echo $$ > shell; sleep 600"
TOKEN = "hf_" + "aB3dE5gH7jK9mN1pQ3sT5vW7yZ9bC1dE3f"


def lines_about(text, word):
    return [line for line in text.splitlines() if word in line]


def hanging_pids(folder):
    paths = [folder / "child", folder / "shell"]
    wait_for(lambda: all(path.exists() and path.read_text() for path in paths), "the hook")
    return [int(path.read_text()) for path in paths]


def test_all_nodes_get_the_verdict_of_the_last_attempt_and_one_runs_the_hook(run, tmp_path):
    need_module("torch")
    hook = 'cat >> sent; echo "$FIRSTFAULT_DIR" > folder; until [ -e go ]; do sleep 0.05; done'
    place = {**rendezvous(), "WORLD_SIZE": "2"}
    jobs = [
        run(
            [sys.executable, FAULTY, "segfault", 1],
            *("--restarts", 1, "--exit-by-action", "--on-failure", hook),
            *("--termination-message", f"message{rank}"),
            env={**place, "RANK": rank},
        )
        for rank in "01"
    ]
    messages = [tmp_path / "message0", tmp_path / "message1"]
    wait_for(lambda: all(map(os.path.exists, [*messages, tmp_path / "folder"])), "the hook")
    assert [job.poll() for job in jobs] == [None, None]
    (tmp_path / "go").touch()
    assert [job.status() for job in jobs] == [90, 90]
    sent = json.loads((tmp_path / "sent").read_text())  # a second document would not parse
    assert sent == saved_diagnosis(tmp_path / "run")
    assert (blame(sent), len(sent["attempts"])) == (("segmentation-fault", [1], "decode_image"), 2)
    assert (tmp_path / "folder").read_text() == f"{tmp_path}/run\n"
    assert messages[0].read_text() == messages[1].read_text()
    assert "rank 1" in messages[0].read_text().partition("[segmentation-fault]")[0]


def test_a_hook_that_hangs_and_a_file_that_cannot_be_written_cost_the_job_nothing(run, tmp_path):
    need_module("torch")
    flags = ["--on-failure", HANGING, "--on-failure-timeout", 2, "--termination-message", "no/file"]
    job = run(forked(2, FAULTY, "exception", 1), *flags)
    assert job.status() == 1
    assert blame(saved_diagnosis(job.folder)) == ("uncaught-exception", [1], "compute_loss")
    assert job.err.splitlines()[-2:] == [
        "firstfault: cannot write the termination message to no/file: No such file or directory",
        "firstfault: the --on-failure command was ended, with all that it started, after 2 s",
    ]
    assert not any(map(is_running, hanging_pids(tmp_path)))


@pytest.mark.parametrize(
    ("hook", "line"), [("exit 7", "exited with status 7"), ("kill -9 $$", "was ended by SIGKILL")]
)
def test_a_hook_that_fails_gets_one_line_and_changes_no_status(run, hook, line):
    job = run(["sh", "-c", "exit 3"], "--on-failure", hook)
    assert job.status() == 3
    assert lines_about(job.err, "--on-failure") == [f"firstfault: the --on-failure command {line}"]


def test_what_a_hook_leaves_in_the_background_may_finish(run, tmp_path):
    job = run(BUG, "--on-failure", "(sleep 0.5; touch posted) &")
    assert (job.status(), (tmp_path / "posted").exists()) == (1, True)
    assert "--on-failure" not in job.err


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 93), (signal.SIGKILL, -9)])
def test_a_hook_does_not_outlive_its_wrapper(run, tmp_path, number, status):
    job = run(BUG, "--exit-by-action", "--on-failure", HANGING, "--on-failure-timeout", 600)
    pids = hanging_pids(tmp_path)
    job.send_signal(number)
    assert job.status() == status
    wait_for(lambda: not any(map(is_running, pids)), "the end of the hook")


def test_a_job_that_ends_well_after_a_restart_runs_no_hook(run, tmp_path):
    (tmp_path / "message").write_text("the verdict on an earlier job, which was much longer" * 9)
    job = run(["sh", "-c", "[ -e once ] || { touch once; kill -SEGV $$; }"], *ALL, "--restarts", 1)
    assert (job.status(), (tmp_path / "sent").exists()) == (0, False)
    assert (tmp_path / "message").read_text() == "no failure: the command exited with status 0\n"


def test_a_failure_that_the_command_hides_is_handed_over_and_keeps_status_0(run, tmp_path):
    need_module("torch")
    command = ["sh", "-c", '"$@" | cat', "sh", sys.executable, FAULTY, "exception", 0]
    job = run(command, *ALL, env={**rendezvous(), "RANK": "0", "WORLD_SIZE": "1"})
    assert job.status() == 0
    assert blame(json.loads((tmp_path / "sent").read_text()))[:2] == ("uncaught-exception", [0])
    assert "the batch has no labels" in (tmp_path / "message").read_text()


def test_a_job_that_is_told_to_stop_keeps_its_status(run, tmp_path):
    job = run(["sh", "-c", "echo started; exec sleep 600"], *ALL)
    job.await_text("started")
    job.terminate()
    assert job.status() == 143
    assert json.loads((tmp_path / "sent").read_text())["cause"]["category"] == "external"
    assert "SIGTERM" in (tmp_path / "message").read_text()


def test_each_task_of_a_sweep_has_its_own_ending(run, tmp_path):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    flags = ["--exit-by-action", "--on-failure", 'echo "$FIRSTFAULT_DIR" >> sent']
    code = "import os, time\nprint('up', flush=True)\nwhile not os.path.exists('go'): time.sleep(0.05)\n"
    jobs = [
        run(python(code + end), *flags, env={**step, "SLURM_PROCID": task})
        for task, end in (("0", "pass"), ("1", "1 / 0"))
    ]
    for job in jobs:
        job.await_text("up")
    (tmp_path / "go").touch()
    assert [job.status() for job in jobs] == [0, 93]
    assert len((tmp_path / "sent").read_text().splitlines()) == 1


@pytest.mark.parametrize(
    "command", [python(f"raise ValueError('bad token {TOKEN}')"), [f"HF_TOKEN={TOKEN}", "python"]]
)
def test_secrets_are_masked_also_when_the_command_is_not_found(run, tmp_path, command):
    assert run(command, *ALL).status() == 93
    for name in ("message", "sent"):
        text = (tmp_path / name).read_text()
        assert "***" in text
        assert TOKEN not in text


def test_a_check_that_fails_is_handed_over_by_the_first_task(run, tmp_path):
    launch = ["torchrun", "--nproc-per-node", 0, "missing.py"]
    assert run(launch, "--check", *ALL[1:], env={"SLURM_PROCID": "1"}).status() == 125
    assert ((tmp_path / "message").exists(), (tmp_path / "sent").exists()) == (True, False)
    assert run(launch, "--check", *ALL).status() == 93
    cause = json.loads((tmp_path / "sent").read_text())["cause"]
    assert (cause["severity"], f"[{cause['id']}]" in (tmp_path / "message").read_text()) == (
        "error",
        True,
    )


def test_a_job_that_cannot_be_explained_is_still_handed_over(run, tmp_path):
    (tmp_path / "causes").mkdir()
    job = run(["sh", "-c", "echo [ > causes/broken.toml; exit 3"], *ALL, "--causes", "causes")
    assert job.status() == 90
    assert json.loads((tmp_path / "sent").read_text())["outcome"] == "failed"
    assert "exited with status 3" in (tmp_path / "message").read_text()


def test_the_message_neither_waits_for_a_reader_nor_empties_the_jobs_log(start, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    job = start([*RUN, "--termination-message", "fifo", "--", "true"])
    assert (job.status(), len(lines_about(job.err, "termination message to fifo"))) == (0, 1)
    job = start([*RUN, "--termination-message", "/dev/stdout", "--", "echo", "step 1"])
    assert job.status() == 0
    assert job.out == "step 1\nno failure: the command exited with status 0\n"
