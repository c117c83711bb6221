"""Inputs that belong together."""

import shutil
from pathlib import Path

import firstfault
from firstfault.read.slurm_job import locate
from tests.simulated import text, traceback

STORED = Path(__file__).parents[1] / "read" / "run_folder" / "format-1"
CONSOLE = [
    "firstfault: 2 of 2 ranks attached. Evidence goes in firstfault-runs/slurm-77-step0",
    "firstfault: no progress for 600 s; ending the job (--kill-after); the evidence is in firstfault-runs/slurm-77-step0",
    "Received 15 death signal, shutting down workers",
]


def test_a_watched_jobs_console_does_not_hide_its_run_folder(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path / "firstfault-runs" / "slurm-77-step0")
    (tmp_path / "slurm-77.out").write_text(text(CONSOLE))
    wanted = firstfault.explain(STORED).cause
    assert firstfault.explain(tmp_path / "slurm-77.out").cause.id == "ended-by-kill-after"
    found = firstfault.explain(tmp_path).cause
    assert (found.id, found.ranks) == (wanted.id, wanted.ranks)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # no Slurm
    assert locate("77")[0] == ["slurm-77.out", "firstfault-runs/slurm-77-step0"]


def test_our_own_report_beside_a_log_is_no_evidence(tmp_path):
    (tmp_path / "job.log").write_text(text(traceback(1, "KeyError: 1")))
    first = firstfault.explain(tmp_path)
    (tmp_path / "answer.txt").write_text(str(first))
    again = firstfault.explain(tmp_path)
    assert again.cause == first.cause
    assert [each.why for each in again.skipped] == ["a report of firstfault's own"]
