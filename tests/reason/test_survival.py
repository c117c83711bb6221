"""Errors that the job outlived, and errors of other jobs."""

import json

import pytest

from tests.logs import explain
from tests.simulated import NOISE, steps, summary, text, traceback

MMU = "NVRM: Xid (PCI:0000:18:00): 31, pid=881, name=python, Ch 00000008, intr 00000000. MMU Fault: ENGINE GRAPHICS"
TIME_LIMIT = (
    "slurmstepd: error: *** JOB 77 ON gpu-1 CANCELLED AT 2025-03-04T20:30:00 DUE TO TIME LIMIT ***"
)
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


def stamped(lines, hour):
    return [f"2025-03-04 {hour}:00:00,000 - INFO - {line}" for line in lines]


@pytest.mark.parametrize(("last_work", "outcome"), [(15, "no-failure"), (12, "failed")])
def test_the_clock_shows_that_work_in_another_file_went_on(tmp_path, last_work, outcome):
    error = text("2025-03-04 12:00:00,000 - ERROR - the grader failed", NOISE[-1])
    assert (
        explain(tmp_path, {"job.err": error, "job.out": text(stamped(steps(9), last_work))}).outcome
        == outcome
    )


def test_an_exception_after_the_last_work_outranks_the_time_limit(tmp_path):
    error = text(
        "2025-03-04 12:00:01,000 - ERROR - [rank 6] crashed",
        traceback(None, "KeyError: 1"),
        TIME_LIMIT,
    )
    cause = explain(tmp_path, {"job.err": error, "job.out": text(stamped(steps(9), 12))}).cause
    assert (cause.id, cause.ranks) == ("uncaught-exception", (6,))


@pytest.mark.parametrize(("level", "outcome"), [("WARNING", "no-failure"), ("ERROR", "failed")])
def test_a_traceback_logged_as_a_warning_is_no_failure(tmp_path, level, outcome):
    error = text(f"{level}:grader:failed, so it scores 0", NOISE[-1])
    assert explain(tmp_path, {"job.err": error, "job.out": text(steps(9))}).outcome == outcome


def test_a_caught_exception_does_not_explain_a_kill(tmp_path):
    caught = [*NOISE[-1][:-1], "OSError: image file is truncated (25 bytes not processed)"]
    assert explain(tmp_path, text(caught, summary(1, -9, [0]))).cause.id == "killed-by-sigkill"


def test_one_line_that_looks_like_a_step_is_no_work(tmp_path):
    error = text(traceback(None, "KeyError: 1"), "srun: error: gpu-1: task 3: Segmentation fault")
    assert (
        explain(tmp_path, {"job.err": error, "job.out": "resume from step 0\n"}).cause.id
        == "uncaught-exception"
    )


def test_a_caught_error_that_one_process_meets_again_is_routine(tmp_path):
    caught = [f"(Grader pid=812) {line}" for line in NOISE[-1]]
    once = explain(tmp_path, {"job.err": text(caught), "job.out": text(steps(9))})
    assert (once.outcome, once.cause.confidence) == ("failed", "likely")
    assert (
        explain(tmp_path, {"job.err": text(caught, caught), "job.out": text(steps(9))}).outcome
        == "no-failure"
    )


def test_a_json_loggers_rank_does_not_make_its_traceback_uncaught(tmp_path):
    def logged(level, message, **more):
        return json.dumps({"level": level, "rank": 3, "message": message, **more})

    error = logged("ERROR", "the grader failed", exc_info="\n".join(NOISE[-1]))
    work = [logged("INFO", line) for line in steps(40)]
    assert explain(tmp_path, text(error, work)).outcome == "no-failure"
    assert explain(tmp_path, text(work, error)).cause.ranks == (3,)
