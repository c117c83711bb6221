"""On which rank a fault began, where its own line has no label."""

import pytest

from tests.logs import explain
from tests.reason.test_first_fault import CLOSED
from tests.simulated import banner, steps, summary, text, timeout, traceback

STUCK = "[rank2]:[E304 11:02:17.120000000 ProcessGroupNCCL.cpp:1375] [PG ID 0 Rank 2] ProcessGroupNCCL's watchdog got stuck for 480 seconds"
ASSERTION = "Indexing.cu:1290: indexSelectLargeIndex: block: [3,0,0], thread: [9,0,0] Assertion `srcIndex < srcSelectDimSize` failed."
ASSERTED = "[rank2]:[E304 11:02:17.120000000 ProcessGroupNCCL.cpp:1182] NCCL watchdog thread terminated with exception: CUDA error: device-side assert triggered"


@pytest.mark.parametrize(
    ("parts", "ranks"),
    [
        ([STUCK, map(timeout, (0, 1, 3))], (2,)),
        ([timeout(0), STUCK, map(timeout, (1, 3))], ()),  # it may only have waited too
        ([STUCK, map(timeout, (0, 3))], ()),  # rank 1 is as silent
        ([summary(1, 3, [0, 2])], (1,)),
        ([summary(1, 3, [2])], ()),  # rank 0 had gone already
        (
            [
                ASSERTION,
                traceback(None, "RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
                ASSERTED,
            ],
            (2,),
        ),
    ],
)
def test_the_other_lines_show_the_rank(tmp_path, parts, ranks):
    assert explain(tmp_path, text(steps(9), *parts)).cause.ranks == ranks


def test_a_groups_own_number_shows_that_a_local_rank_is_not_the_global_one(tmp_path):
    line = "[default0]:[E ProcessGroupNCCL.cpp:1515] [PG 0 (default_pg) Rank 12] Process group watchdog thread terminated with exception: CUDA error: uncorrectable ECC error encountered"
    assert explain(tmp_path, text(line)).cause.ranks == (12,)


def test_the_pod_that_kubectl_describes_is_the_host(tmp_path):
    def pod(name, reason):
        return [
            f"Name:             {name}",
            "Containers:",
            "    State:          Terminated",
            f"      Reason:       {reason}",
            "QoS Class:        Burstable",
        ]

    found = explain(tmp_path, text(pod("train-0", "Error"), pod("train-1", "OOMKilled")))
    assert (found.cause.id, found.cause.hosts, found.job.setting) == (
        "host-oom-kill",
        ("train-1",),
        "kubernetes",
    )


DIFFERS = "RuntimeError: [2]: params[0] in this process with sizes [5, 16] appears not to match sizes of the same param in process 0."


def test_the_one_rank_that_differs_while_the_others_only_lose_it(tmp_path):
    lost = [traceback(rank, CLOSED) for rank in (0, 1)]
    assert explain(tmp_path, text(traceback(2, DIFFERS), *lost)).cause.ranks == (2,)
    assert explain(tmp_path, text(traceback(1, DIFFERS), lost[0])).cause.ranks == ()


def test_a_rank_that_exited_with_a_status_was_not_killed(tmp_path):
    log = text(steps(9), traceback(1, CLOSED), traceback(2, CLOSED), summary(0, 3, [1, 2]))
    cause = explain(tmp_path, log).cause
    assert (cause.id, cause.ranks, cause.confidence) == ("exit-without-reason", (0,), "unknown")
    assert "code 3" in cause.title


def test_the_node_whose_output_just_stops_is_pointed_out(tmp_path):
    lost = text(banner(), traceback(0, CLOSED), traceback(1, CLOSED), summary(0, 1, [1]))
    notes = explain(tmp_path, {"a.log": lost, "b.log": text(banner(), steps(9))}).notes
    assert [note for note in notes if "b.log" in note and "look at that node" in note]
