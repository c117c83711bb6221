"""The leader's side of the collectives, for GPUs and cluster sizes that tests cannot have."""

from collections import defaultdict

from firstfault.catalogue.loader import load
from firstfault.check.notes import fault
from firstfault.check.patience import Patience
from firstfault.check.peers.collectives import Collectives, Trial
from firstfault.check.peers.messages import Report
from tests.check.samples import faults, gaps, hosts, member, said, topics

GB = 1e9


class Team:
    """Gives each group the result that `outcome` has for its set of member numbers."""

    name = "test"

    def __init__(self, outcome):
        self.outcome, self.rounds = outcome, []

    def ask(self, stage, orders, seconds, groups):
        self.rounds.append(orders)
        names = defaultdict(set)
        for number, order in orders.items():
            names[order.group.name].add(number)
        assert sorted(map(sorted, names.values())) == sorted(map(sorted, groups))
        return {number: self.outcome(set(group)) for group in groups for number in group}


def examine(count, outcome, **fields):
    fields = {"gpus": 8, "ranks": 8, "rdma_gigabits": 400.0} | fields
    team = Team(outcome)
    members = {index: member(index, count, **fields) for index in range(count)}
    return Collectives(team, members, Patience(60)).examine(), team.rounds


def test_healthy_gpu_nodes_need_one_round_of_nccl():
    notes, (orders,) = examine(4, lambda group: Report(bandwidth=45 * GB))
    assert topics(notes) == ["collectives", "bandwidth"] and not notes.faults + notes.skipped
    groups = [order.group for order in orders.values()]
    assert [(each.backend, each.size, each.first_rank) for each in groups] == [
        ("nccl", 32, first) for first in (0, 8, 16, 24)
    ]


def test_three_slow_nodes_of_64():
    slow = {4, 5, 40}
    notes, rounds = examine(64, lambda group: Report(bandwidth=(2 if group & slow else 45) * GB))
    assert faults(notes) == [("slow-node", "warning")]
    assert hosts(notes) == ["node05", "node06", "node41"] and len(rounds) <= 4


def test_a_fabric_that_is_slow_everywhere_blames_no_node():
    notes, _ = examine(8, lambda group: Report(bandwidth=1.5 * GB))
    assert faults(notes) == [("collective-slow", "note")] and not hosts(notes)


def test_two_nodes_that_each_work_alone_are_not_told_apart():
    notes, _ = examine(2, lambda group: Report(failure="timed out" if len(group) > 1 else None))
    assert faults(notes) == [("collective-failed", "error")] and "each works alone" in said(notes)


def test_a_fault_on_every_node_excludes_none():
    notes, _ = examine(
        4, lambda group: Report(failure="all_reduce gave 3 wrong values", wrong=True)
    )
    assert faults(notes) == [("collective-wrong-result", "error")]


def test_a_cause_that_two_nodes_state_names_both():
    def report(host):
        return host, Report(failure="x", causes=(load()["gpu-ecc-error"].finding(hosts=[host]),))

    (cause,) = Trial((), [report("node02"), report("node01")]).stated()
    assert cause.hosts == ("node01", "node02")


def test_gpus_that_another_job_uses_are_left_alone():
    busy = fault("gpu-busy", "warning", ["node01"], [])
    notes, rounds = examine(2, lambda group: Report(), notes=busy)
    assert gaps(notes) == ["collectives"] and not rounds
