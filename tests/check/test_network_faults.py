"""Faults of the network, on real namespace nodes."""

import pytest

from tests.check.launches import PORT, Verdict, agreed, c10d, check, static

pytestmark = [pytest.mark.slow, pytest.mark.cluster, pytest.mark.usefixtures("script")]
BOTH = ["node01", "node02"]


def test_only_the_rendezvous_port_is_open(nodes):
    cluster = nodes(2)
    for node in cluster:
        node.open_only(PORT)
    verdict = agreed(cluster.run(lambda node: check(*static(node), timeout=6)))
    words = verdict.only_error("firewall-blocks-ports", BOTH)
    assert "firewall" in words and "all TCP ports" in words
    assert {"large packets", "collectives"} <= set(verdict.skipped)


def test_a_firewall_that_rejects_on_one_node_of_three(nodes):
    cluster = nodes(3)
    cluster[2].firewall("iifname eth0 tcp flags == syn reject with tcp reset")
    verdict = agreed(cluster.run(lambda node: check(*static(node, 3))))
    assert "Exclude list: node03" in verdict.only_error("firewall-blocks-ports", ["node03"])


def test_a_firewall_on_the_rendezvous_port(nodes):
    cluster = nodes(2)
    cluster[0].firewall("iifname eth0 drop")
    verdict = Verdict(cluster[1].run(check(*static(cluster[1]), timeout=2)))
    assert "firewall" in verdict.only_error("rendezvous-unreachable", ["10.77.0.1", "node02"])


def test_own_name_resolves_to_loopback(nodes):
    cluster = nodes(2)
    for node in cluster:
        node.resolve(node.name, "127.0.1.1")
    verdict = agreed(cluster.run(lambda node: check(*static(node, master="node01"))))
    words = verdict.only_error("hostname-resolves-to-loopback", BOTH)
    assert "loopback" in words and "127.0.1.1" in words
    assert "set GLOO_SOCKET_IFNAME=eth0" in words


@pytest.mark.parametrize(
    ("other", "severity"), [("10.77.0.1", "warning"), ("192.168.7.1", "error")]
)
def test_loopback_on_one_node_is_an_error_only_if_gloo_fails(nodes, other, severity):
    """Of two ends, Gloo lets the one with the higher address connect."""
    cluster = nodes(2)
    for node in cluster:
        node.sh(f"ip addr add 192.168.7.{node.index + 1}/24 dev eth0")
    cluster[0].resolve("node01", other)
    cluster[1].resolve("node02", "127.0.1.1")
    verdict = agreed(cluster.run(lambda node: check(*static(node))))
    verdict.finding("hostname-resolves-to-loopback", ["node02"])
    assert [each["severity"] for each in verdict.findings if each["severity"] != "note"] == [
        severity
    ]
    assert "connections" not in verdict.passed


def test_nobody_hosts_the_c10d_store_until_the_fixes_are_applied(nodes):
    cluster = nodes(2)
    cluster[0].resolve("node01", "127.0.1.1")
    launch = c10d("10.77.0.1:29400")
    verdict = agreed(cluster.run(lambda node: check(*launch)))
    assert "is_host=1` on node01" in verdict.finding("rendezvous-store-not-hosted", ["node01"])

    told = [*launch[:-1], "--rdzv-conf", "is_host=1", launch[-1]]
    cured = cluster.run(
        lambda node: check(*(launch if node.index else told)), env={"GLOO_SOCKET_IFNAME": "eth0"}
    )
    assert agreed(cured).is_healthy(2)


def test_the_c10d_endpoint_is_no_node_of_the_job(nodes):
    cluster = nodes(2)
    verdict = Verdict(cluster[1].run(check(*c10d(), timeout=1)))
    assert "Nobody hosts" in verdict.only_error("rendezvous-store-not-hosted", ["node01"])


def test_the_same_docker0_address_on_both(nodes):
    cluster = nodes(2)
    for node in cluster:
        node.add_bridge()
    results = cluster.run(lambda node: check(*static(node)), env={"GLOO_SOCKET_IFNAME": "docker0"})
    words = agreed(results).only_error("bridge-address-advertised", BOTH)
    assert "172.17.0.1 on docker0" in words and "Set GLOO_SOCKET_IFNAME=eth0" in words


def test_an_interface_that_leads_nowhere_is_not_called_a_firewall(nodes):
    cluster = nodes(2)
    cluster[1].add_bridge("mgmt0", "192.168.7.2/24")
    cluster[1].resolve("node02", "192.168.7.2")
    verdict = agreed(cluster.run(lambda node: check(*static(node))))
    words = verdict.only_error("wrong-interface-advertised", ["node02"])
    assert "192.168.7.2 on mgmt0" in words and "Set GLOO_SOCKET_IFNAME=eth0" in words


def test_the_masters_name_is_unknown_to_the_workers_of_c10d(nodes):
    cluster = nodes(2)
    cluster[1].resolve("node01", None)
    verdict = agreed(cluster.run(lambda node: check(*c10d("10.77.0.1:29400"))))
    words = verdict.only_error("hostname-unresolvable", ["node02"])
    assert "node01 does not resolve" in words and "--local-addr 10.77.0.1" in words


def test_the_master_address_does_not_resolve(nodes):
    cluster = nodes(2)
    cluster[1].resolve("node01", None)
    done = cluster[1].run(check(*static(cluster[1], master="node01"), timeout=1))
    assert "/etc/hosts" in Verdict(done).only_error("hostname-unresolvable", ["node02"])


def test_an_mtu_black_hole(nodes):
    cluster = nodes(2)
    for node in cluster:
        node.raise_mtu()
    verdict = agreed(cluster.run(lambda node: check(*static(node), timeout=6)))
    words = verdict.only_error("mtu-black-hole", BOTH)
    assert "MTU 9000" in words and "ip link set eth0 mtu 1500" in words
    assert "connections: 1 pair" in verdict.passed
