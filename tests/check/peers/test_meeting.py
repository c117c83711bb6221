from firstfault.check.node import network
from firstfault.check.node.machine import Machine
from firstfault.check.patience import Patience
from firstfault.check.peers.meeting import Approach
from firstfault.check.plan import Seat
from tests.check.samples import faults


def test_a_name_that_does_not_resolve_ends_the_wait_early(tmp_path, monkeypatch):
    def resolve(name, seconds):
        raise OSError(f"{name} does not resolve")

    monkeypatch.setattr(network, "resolve", resolve)
    monkeypatch.setattr(Patience, "grace", 0)
    seat = Seat(size=2, rank=1, host="main", port=29500)
    notes = Approach(Machine("node02", {}, tmp_path), seat, None, Patience(86_400)).meet(False)
    assert faults(notes) == [("hostname-unresolvable", "error")]
