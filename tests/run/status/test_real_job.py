"""`firstfault status` beside real ranks."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from firstfault.probe.system import processes
from firstfault.run.status import StatusReader
from tests.cluster.commands import wait_for
from tests.needs import need_module
from tests.run.harness import FAULTY, clean_environment, forked
from tests.schemas import validate

pytestmark = pytest.mark.slow
STATUS = [sys.executable, "-m", "firstfault", "status"]


def test_a_job_is_watched_in_a_terminal_through_a_stall_to_its_end(run, tmp_path):
    need_module("torch")
    job = run(forked(2, FAULTY, "alone", 1), "--stall", "2")
    job.await_text("in evaluate")
    stalled = StatusReader(job.folder).read()
    validate(json.loads(json.dumps(stalled.to_dict())), "status")
    assert (stalled.state, stalled.step, stalled.cause.ranks) == ("stalled", 3, (1,))
    assert stalled.seconds_since_progress >= 1 and stalled.memory[0].median > 10**6
    assert any(each.ranks == (1,) and "evaluate" in each.state for each in stalled.rank_groups)

    ours, theirs = pty.openpty()
    environment = clean_environment(TERM="xterm")
    watcher = subprocess.Popen([*STATUS, job.folder, "--watch"], stdout=theirs, env=environment)
    os.close(theirs)
    drawn = b""
    with os.fdopen(ours, "rb", 0) as screen, suppress(OSError):  # Linux's word for the end
        while more := screen.read(4096):
            if b"stalled:" in (drawn := drawn + more):
                (tmp_path / "resume").touch()
    assert (watcher.wait(), job.status()) == (0, 0)
    last = drawn.decode().rpartition("\x1b[2K")[2]  # after the last erasing
    assert last.startswith("ended:") and "with status 0" in " ".join(last.split())


def test_a_job_that_was_killed_with_its_wrapper_has_ended(run):
    need_module("torch")
    job = run(forked(2, FAULTY, "endless", 0))
    job.await_text("step 7")
    wait_for(lambda: StatusReader(job.folder).read().state == "running", "a running job")
    family = [*processes.descendants([job.pid]), job.pid]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that none can record another's end
        for pid in family:
            with suppress(ProcessLookupError):
                os.kill(pid, number)
    job.wait()
    killed = StatusReader(job.folder).read()
    assert (killed.state, killed.exit_status) == ("ended", None)
    assert "no end is recorded" in killed.notes[0]
