"""Nodes that pass every probe and then fail, crawl or vanish."""

import pytest

from tests.check.launches import PORT, Verdict, agreed, check, static
from tests.cluster.commands import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.usefixtures("script")]

# Stands in for broken hardware: it changes torch in the job's Python on one node.
SABOTAGE = """
import os, signal, sys, time
if any(word.endswith("agent") for word in sys.orig_argv):
    import torch.distributed as dist
    real = dist.all_reduce
    def all_reduce(tensor, *arguments):
        {}
    dist.all_reduce = all_reduce
"""


def sabotaged(tmp_path, body, command):
    folder = tmp_path / "sabotage"
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(SABOTAGE.format(body))
    return ["env", f"PYTHONPATH={folder}", *command]


def run_with_one_sabotaged(cluster, tmp_path, body, **options):
    def command(node):
        plain = check(*static(node, len(cluster)), **options)
        return sabotaged(tmp_path, body, plain) if node.index == 1 else plain

    return [node.start(command(node)) for node in cluster]


def test_one_node_of_three_whose_link_gives_out_under_load(nodes):
    cluster = nodes(3)
    # The probes need less than this, and a collective more.
    cluster[1].firewall(
        f"iifname eth0 tcp sport != {PORT} quota over 300 kbytes reject with tcp reset"
    )
    verdict = agreed(cluster.run(lambda node: check(*static(node, 3), timeout=6)))
    words = verdict.finding("bad-node", ["node02"])
    assert "Exclude list: node02" in words
    assert "fails with node01" in words and "fails with node03" in words
    assert "large packets" in verdict.passed and "round 2" in verdict.progress


def test_one_slow_node_of_three(nodes):
    cluster = nodes(3)
    cluster[2].throttle("16mbit")
    verdict = agreed(cluster.run(lambda node: check(*static(node, 3))))
    assert "Exclude list: node03" in verdict.finding("slow-node", ["node03"])
    assert "bandwidth" not in verdict.passed


def test_a_node_that_adds_wrongly(nodes, tmp_path):
    body = "real(tensor, *arguments); tensor[-1] += tensor.numel() > 1"
    started = run_with_one_sabotaged(nodes(2), tmp_path, body)
    words = agreed(each.finish() for each in started).only_error("bad-node", ["node02"])
    assert "all_reduce gave 1 wrong values" in words


def test_a_cause_that_the_ranks_state_is_named(nodes, tmp_path):
    body = "raise RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    started = run_with_one_sabotaged(nodes(2), tmp_path, body)
    verdict = agreed(each.finish() for each in started)
    verdict.finding("gpu-ecc-error", ["node02"])
    verdict.finding("bad-node", ["node02"])


def test_a_stuck_rank_is_killed(nodes, tmp_path):
    (node,) = nodes(1)
    body = "signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(1000)"
    verdict = Verdict(node.run(sabotaged(tmp_path, body, check(timeout=3))))
    assert "was still running" in verdict.only_error("collective-failed", ["node01"])
    assert not node.pids()


def test_the_leader_is_killed_half_way(nodes, tmp_path):
    cluster = nodes(2)
    leader, follower = run_with_one_sabotaged(cluster, tmp_path, "time.sleep(1000)")
    wait_for(lambda: "collectives" in follower.err, "the collectives")
    leader.kill()
    Verdict(follower.finish()).only_error("rank-unreachable", ["node01"])
    wait_for(lambda: not cluster[0].pids() + cluster[1].pids(), "the end of the check's children")


def test_a_follower_is_killed_half_way(nodes, tmp_path):
    cluster = nodes(2)
    leader, follower = run_with_one_sabotaged(cluster, tmp_path, "time.sleep(1000)", timeout=8)
    wait_for(lambda: "collectives" in follower.err, "the collectives")
    follower.kill()
    Verdict(leader.finish()).only_error("rank-unreachable", ["node02"])
