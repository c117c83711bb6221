import subprocess
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.cluster]


def test_nodes_have_no_way_out_and_leave_nothing_behind(nodes):
    cluster = nodes(2)
    assert cluster[1].sh("hostname; getent hosts node01").split() == [
        "node02",
        "10.77.0.1",
        "node01",
    ]
    assert "default" not in cluster[0].sh("ip route; ip -6 route")
    daemon = Path("/proc", cluster[0].sh("setsid sleep 600 & echo $!").strip())
    assert daemon.exists()

    cluster.close()

    assert not (daemon / "ns/net").exists()
    assert cluster.prefix not in subprocess.check_output(["ip", "netns"], text=True)
    assert not list(Path("/etc/netns").glob(f"{cluster.prefix}*"))
