"""From recording to the report, with real ranks."""

import shutil
import sys

import pytest

import firstfault
from tests.compare.project import Project
from tests.needs import need, need_module
from tests.run.conftest import run, start  # noqa: F401
from tests.run.harness import saved_diagnosis

pytestmark = pytest.mark.slow
SECRETS = ("hf_Zq8wLmN3pRt7vXy2Bc5dKe", "48151623")


def test_run_says_what_changed_since_the_last_good_run(run, start, tmp_path):  # noqa: F811
    need_module("torch")
    need(shutil.which("git"), "git")
    project = Project(tmp_path)
    secret = ["--token", SECRETS[0], "--pin", SECRETS[1]]
    assert run(project.command("--lr", "0.01", *secret, HF_TOKEN=SECRETS[0])).status() == 0

    same = run(project.command("--lr", "0.01", FAULT="SIGSEGV"))
    assert same.status() == 1
    steps_aside = (saved_diagnosis(same.folder)["comparison"] or {"changes": []})["changes"]
    assert [each for each in steps_aside if each["kind"] != "step-time"] == []  # on a busy machine

    project.install("fastops", "2.0", "raise ImportError('undefined symbol: _ZN3c105Error')")
    project.install("tracker", "1.1")  # which this run does not live to import
    project.edit("a test can choose", "are chosen")
    project.commit()
    command = project.command("--lr", "0.02", ranks=3, limits=["-n 900"], NCCL_IB_DISABLE=1)
    failed = run(command)
    assert failed.status() == 1
    assert "what changed since attempt 1\n  - fastops is 2.0 (was 1.0); " in failed.err
    changes = saved_diagnosis(failed.folder)["comparison"]["changes"]
    assert {each["name"]: each["bad"] for each in changes if each["name"] != "commit"} == {
        "fastops": "2.0",
        "tracker": "1.1",
        "--lr": "0.02",
        "the world size": "3",
        "open files": "900",
        "NCCL_IB_DISABLE": "1",
    }
    assert sum(each["name"] == "commit" for each in changes) == 1

    stored = b"".join(each.read_bytes() for each in failed.folder.rglob("*") if each.is_file())
    assert not any(each.encode() in stored for each in SECRETS)

    # Another script, which fails before it has a probe.
    (tmp_path / "serve.py").write_text("import fastops_gpu")
    other = tmp_path / "other"
    words = ["-m", "firstfault", "run", "--dir", other, "--", sys.executable, "serve.py"]
    assert start([sys.executable, *words]).status() == 1
    diagnosis = firstfault.explain(other, against=failed.folder)
    assert diagnosis.cause.id == "module-not-found"
    assert diagnosis.comparison.changes == ()
    (note,) = diagnosis.comparison.notes
    assert note.endswith("it ran train.py, and this one serve.py.")
