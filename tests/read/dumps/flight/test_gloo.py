"""Dumps that real Gloo jobs wrote."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import need_module
from tests.read.dumps.reading import judge, read, verdict

pytestmark = pytest.mark.slow

ABSENT, MISMATCH = ("rank-never-arrived", (2,)), ("collective-mismatch", (2,))
VERDICTS = {
    "healthy": None,
    "every_operation": None,
    "absent": ABSENT,
    "other_operation": MISMATCH,
    "subgroups": ABSENT,
    "timed_out": ABSENT,
    "other_operation_timed_out": MISMATCH,
}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    need_module("torch")
    folder = tmp_path_factory.mktemp("gloo")
    job = Path(__file__).with_name("gloo_job.py")
    subprocess.run([sys.executable, job, folder, *VERDICTS], check=True, timeout=300)
    return folder


@pytest.mark.parametrize("form", ["pickle", "json", ""])
@pytest.mark.parametrize("scenario", VERDICTS)
def test_verdict(dumps, scenario, form):
    found = read(*(dumps / scenario).glob(f"{form or '*'}/trace_*"))
    assert (verdict(found), found.skipped) == (VERDICTS[scenario], [])


@pytest.mark.parametrize("scenario", ["absent", "timed_out", "subgroups"])
def test_the_culprit_left_no_dump(dumps, scenario, tmp_path):
    shutil.copytree(dumps / scenario / "pickle", tmp_path, dirs_exist_ok=True)
    (tmp_path / "trace_2").unlink()
    assert verdict(read(tmp_path)) == ABSENT


def test_the_waiters_call_site_is_shown(dumps):
    waiters = judge(read(dumps / "absent" / "pickle")).groups[1]
    frame = next(each for each in waiters.stack if each.function == "absent")
    assert Path(frame.file).read_text().splitlines()[frame.line - 1].endswith("# the wait")


def test_a_dump_cut_anywhere_blames_no_innocent_rank(dumps, tmp_path):
    shutil.copytree(dumps / "absent" / "pickle", tmp_path, dirs_exist_ok=True)
    whole = (tmp_path / "trace_1").read_bytes()
    for size in range(50, len(whole), 7):
        (tmp_path / "trace_1").write_bytes(whole[:size])
        found = read(tmp_path)
        assert verdict(found) == ABSENT and len(found.skipped) == 1
