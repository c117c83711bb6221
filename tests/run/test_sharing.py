"""`run --group`: an operator in the group reads all of a run, and nobody else reads any."""

import json
import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from firstfault.run import sharing
from firstfault.run.folder import enter_first
from firstfault.run.options import JobName, RunOptions
from firstfault.run.relay.saver import OutputSaver
from tests.needs import need, need_module
from tests.run.harness import FAULTY, RUN, Started, forked

GROUP, OPERATOR = 54321, 54322
# The first round imports all that is needed, since this Python may be in root's home.
TRIAGE_AS = """
import contextlib, io, os, sys
from firstfault.cli.app import dispatch
words = ["triage", "firstfault-runs", "--format", "json", "--jobs", "1"]
with contextlib.redirect_stdout(io.StringIO()):
    dispatch(["explain", "firstfault-runs/open"])
    dispatch(words)
user, *groups = map(int, sys.argv[1:])
os.setgroups(groups)
os.setgid(user)
os.setuid(user)
sys.exit(dispatch(words))
"""


@pytest.fixture
def project():
    """A folder that other users can enter, which those under `tmp_path` are not."""
    need(os.geteuid() == 0, "root, to act as other users")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


def run_in(folder, *words, umask=0o077):
    job = Started([*RUN, *words], folder, "job", umask=umask)
    try:
        return job.finish()
    finally:
        job.sweep()


def access(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777, path.stat().st_gid


def triage_as(folder, *ids):
    argv = [sys.executable, "-c", TRIAGE_AS, *map(str, ids)]
    return subprocess.run(argv, cwd=folder, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.cluster
def test_an_operator_can_triage_the_runs_that_were_opened_and_no_others(project):
    need_module("torch")
    run_in(project, "--dir", "firstfault-runs/private", "--", "sh", "-c", "exit 3")
    flags = ["--group", GROUP, "--dir", "firstfault-runs/open", "--stall", 2, "--kill-after", 3]
    done = run_in(project, *flags, "--", *forked(2, FAULTY, "stuck-saving", 1))
    assert (done.returncode, "--group" in done.stderr) == (124, False), done.stderr
    opened, private = project / "firstfault-runs/open", project / "firstfault-runs/private"
    assert list(opened.glob("attempt-1/nodes/*.json"))
    for path in [opened, *opened.rglob("*")]:
        assert access(path) == (0o750 if path.is_dir() else 0o640, GROUP), path
    assert not [path for path in [private, *private.rglob("*")] if access(path)[0] & 0o077]

    report = json.loads(triage_as(project, OPERATOR, GROUP).stdout)
    assert [job["cause_id"] for job in report["jobs"]] == ["rank-never-arrived"]
    assert [each["what"] for each in report["skipped"]] == ["firstfault-runs/private"]
    outsider = triage_as(project, OPERATOR)
    assert (outsider.returncode, outsider.stdout) == (2, "")


@pytest.mark.cluster
@pytest.mark.parametrize("umask", [0o077, 0o027])
@pytest.mark.parametrize("where", [None, Path("a/b/run")])
def test_the_folders_on_the_way_are_opened(project, monkeypatch, where, umask):
    monkeypatch.chdir(project)
    before = os.umask(umask)
    try:
        enter_first(where, JobName("job", False, ""), RunOptions(group=GROUP))
    finally:
        os.umask(before)
    folders = [path for path in project.rglob("*") if path.is_dir()]
    assert set(map(access, folders)) == {(0o750, GROUP)}


@pytest.mark.slow
@pytest.mark.cluster
def test_a_folder_with_the_users_own_files_stays_closed_and_one_line_says_so(project):
    (project / "out").mkdir(0o700)
    (project / "out/weights.pt").touch()
    done = run_in(project, "--group", GROUP, "--dir", "out", "--", "true")
    assert (done.returncode, access(project / "out")) == (0, (0o700, os.getegid()))
    assert done.stderr.count(f"the mode of {project}/out keeps the group out") == 1


@pytest.mark.slow
@pytest.mark.cluster
def test_a_later_run_in_the_same_folder_is_private_again(project):
    run_in(project, "--group", GROUP, "--dir", "run", "--", "true")
    run_in(project, "--dir", "run", "--", "true", umask=0)
    later = [project / "run/diagnosis.json", *project.glob("run/attempt-2/**/*")]
    assert not [path for path in later if access(path)[0] & 0o077]


@pytest.mark.slow
def test_a_group_that_does_not_exist_costs_the_job_nothing(run):
    job = run(["true"], "--group", "no-such-group")
    assert (job.status(), access(job.folder)[0]) == (0, 0o700)
    assert "there is no group no-such-group on this node; the run folder stays private" in job.err


def test_only_a_member_shares_with_a_group(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: OPERATOR)
    assert sharing.group_id(str(os.getegid())) == os.getegid()
    with pytest.raises(ValueError, match="not a member"):
        sharing.group_id(str(GROUP))


def test_later_parts_of_the_output_are_opened_too(tmp_path):
    logs = tmp_path / "attempt-1/logs"
    logs.mkdir(parents=True)
    sharing.open_attempt(logs.parent, os.getegid())
    saver = OutputSaver(logs, "host.1", pytest.fail, lambda: None, part_size=10)
    for line in (b"step 1\n", b"step 2\n", b"step 3\n"):
        saver.add(line)
    saver.finish()
    saver.run()
    assert [access(path) for path in logs.iterdir()] == [(0o640, os.getegid())] * 2
