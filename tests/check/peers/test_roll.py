import pytest

from firstfault.check.peers import roll
from tests.check.samples import faults, hosts, member, said


def test_the_odd_size_of_three_is_named():
    notes = roll.disagreements([member(0, 3), member(1, 4), member(2, 3)])
    assert faults(notes) == [("node-count-differs", "error")] and hosts(notes) == ["node02"]


def test_node_ranks_counted_from_one():
    notes = roll.disagreements([member(0, seat={"rank": 1}), member(1, seat={"rank": 2})])
    assert faults(notes) == [("rank-outside-world", "error")] and hosts(notes) == ["node02"]
    assert "no node has node rank 0" in said(notes)


def test_two_launchers_on_one_node():
    c10d = {"backend": "c10d", "rank": None}
    members = [member(index, seat=c10d) for index in (0, 1, 1)]
    notes = roll.attendance(members, [], (), 1)
    assert faults(notes) == [("node-surplus", "error")] and hosts(notes) == ["node02"]


@pytest.mark.parametrize(
    ("listed", "absent"),
    [
        (["node01.site", "node02.site", "node03.site"], ["node03.site"]),
        (["10.0.0.1", "10.0.0.2", "10.0.0.3"], []),
        (["node01", "node02", "node03", "node04"], []),
    ],
)
def test_a_missing_node_is_named_only_where_the_list_shows_it(listed, absent):
    notes = roll.attendance([member(0, 3), member(1, 3)], [], listed, 60)
    assert faults(notes) == [("node-missing", "error")] and hosts(notes) == absent


def test_an_elastic_launch_needs_only_its_least():
    elastic = {"backend": "c10d", "rank": None, "least": 2}
    notes = roll.attendance([member(index, 4, elastic) for index in (0, 1)], [], (), 10)
    assert not notes.faults and "2 of 4 nodes" in notes.passed[0].detail


def test_the_default_master_address_leads_each_node_to_itself():
    notes = roll.attendance([member(1, seat={"host": "127.0.0.1"})], [], (), 60)
    assert faults(notes) == [("master-address-wrong", "error")] and "loopback" in said(notes)


def test_another_rendezvous_id_is_another_job_until_a_node_is_missed():
    leader, other = member(0), member(1, seat={"run_id": "8213"})
    assert list(roll.members_among({0: leader, 1: other}, leader.seat)) == [0]
    assert faults(roll.attendance([leader], [other], (), 60)) == [
        ("rendezvous-settings-differ", "error")
    ]


def test_within_one_slurm_job_another_rendezvous_id_is_a_mistake_at_once():
    arrived = {index: member(index, seat={"job_id": "7", "run_id": str(index)}) for index in (0, 1)}
    members = list(roll.members_among(arrived, arrived[0].seat).values())
    assert faults(roll.disagreements(members)) == [("rendezvous-settings-differ", "error")]


def test_a_node_that_was_started_and_also_summoned_counts_once():
    arrived = {0: member(0), 1: member(1, seat={"summoned": True}), 2: member(1)}
    assert list(roll.members_among(arrived, arrived[0].seat)) == [0, 1]
