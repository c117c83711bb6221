"""Errors that the job outlived, and errors of other jobs."""

import pytest

from tests.logs import explain
from tests.simulated import NOISE, steps, summary, text, traceback

MMU = "NVRM: Xid (PCI:0000:18:00): 31, pid=881, name=python, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS"
LOST = (
    "NVRM: Xid (PCI:0000:4e:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus."
)


def test_a_job_that_has_outlived_a_childs_traceback_outlives_the_next(tmp_path):
    first, last = traceback(None, "NameError: np"), traceback(None, "AssertionError: wrong")
    assert (
        explain(tmp_path / "again", text(first, steps(30), last, steps(9))).outcome == "no-failure"
    )
    assert explain(tmp_path / "once", text(steps(30), last, steps(9))).outcome == "failed"


@pytest.mark.parametrize(
    ("request_line", "outcome"), [("POST /v1/completions", "no-failure"), ("GET /health", "failed")]
)
def test_a_server_that_answers_requests_has_outlived_its_error(tmp_path, request_line, outcome):
    answers = [f'INFO:     10.0.0.7:40001 - "{request_line} HTTP/1.1" 200 OK'] * 9
    assert explain(tmp_path, text(NOISE[-1], answers)).outcome == outcome


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("[Tue Jan 14 19:40:51 2025]", "[Tue Mar  4 11:12:15 2025]"),
        ("[  512.000000]", "[912345.000000]"),
    ],
)
def test_a_kernel_log_reaches_back_over_other_jobs(tmp_path, earlier, later):
    assert (
        explain(tmp_path, {"dmesg.txt": text(f"{earlier} {MMU}", f"{later} {LOST}")}).cause.id
        == "gpu-lost"
    )


@pytest.mark.parametrize(
    ("day", "wanted"), [("Jan 14", "killed-by-sigkill"), ("Mar  4", "host-oom-kill")]
)
def test_a_kernels_line_explains_only_a_failure_of_its_own_day(tmp_path, day, wanted):
    killed = "Out of memory: Killed process 4001 (python) total-vm:91283312kB, anon-rss:61922012kB"
    files = {
        "dmesg.txt": text(f"[Tue {day} 03:12:15 2025] {killed}"),
        "job.log": text(steps(9), summary(1, -9, [0])),
    }
    assert explain(tmp_path, files).cause.id == wanted
