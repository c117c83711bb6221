"""Network namespaces as the nodes of a cluster: one switch, no route and no DNS out."""

import itertools
import os
import shlex
import subprocess
from pathlib import Path

from tests.cluster.commands import Command, own_environment

SUBNET = "10.77.0"

# Waits for its input to close, which also happens when pytest is killed.
JANITOR = r"""
read -r _
for name in "$@"; do
    while pids=$(ip netns pids "$name" 2>/dev/null) && [ -n "$pids" ]; do kill -9 $pids; sleep 0.02; done
    ip netns del "$name"
    rm -rf "/etc/netns/$name"
done 2>/dev/null
"""
_serial = itertools.count()


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Node:
    """`node01` has 10.77.0.1 on eth0 and the index 0; and so on."""

    def __init__(self, cluster, index):
        self.cluster, self.index = cluster, index
        self.name, self.address = f"node{index + 1:02}", f"{SUBNET}.{index + 1}"
        self.namespace = f"{cluster.prefix}-{index + 1}"
        self.switch_port = f"p{index + 1}"
        self.etc = Path("/etc/netns", self.namespace)

    def argv(self, command):
        """`command` (words, or one shell line) as run on this node. It keeps its process id."""
        words = ["sh", "-c", command] if isinstance(command, str) else list(map(str, command))
        named = ["unshare", "-u", "sh", "-c", 'hostname "$0" && exec "$@"', self.name]
        return ["ip", "netns", "exec", self.namespace, *named, *words]

    def start(self, command, env=None, cwd=None):
        process = Command(
            self.argv(command),
            self.cluster.logs / f"{self.name}-{next(_serial)}",
            env={**self.cluster.env, **(env or {})},
            cwd=cwd or self.cluster.cwd,
        )
        self.cluster.processes.append(process)
        return process

    def run(self, command, env=None, cwd=None, timeout=140):
        return self.start(command, env, cwd).finish(timeout)

    def sh(self, line):
        """Run a shell line that must succeed, and give its output."""
        done = self.run(line)
        assert done.returncode == 0, f"{line}: {done.stderr}"
        return done.stdout

    def pids(self):
        """The processes that run on this node."""
        return subprocess.check_output(["ip", "netns", "pids", self.namespace], text=True).split()

    def resolve(self, name, address):
        """Change this node's hosts file; with no address, the name becomes unknown."""
        hosts = self.etc / "hosts"
        lines = [line for line in hosts.read_text().splitlines() if line.split()[1] != name]
        hosts.write_text("\n".join([*lines, f"{address} {name}"] if address else lines) + "\n")

    def firewall(self, rules, policy="accept", hook="input"):
        chain = f"chain {hook} {{ type filter hook {hook} priority 0; policy {policy}; {rules}; }}"
        self.sh("nft " + shlex.quote(f"table inet test {{ {chain}; }}"))

    def open_only(self, port):
        self.firewall(f"iif lo accept; tcp dport {port} accept; tcp sport {port} accept", "drop")

    def add_bridge(self, name="docker0", address="172.17.0.1/16"):
        self.sh(f"ip link add {name} type bridge && ip addr add {address} dev {name}")
        self.sh(f"ip link set {name} up")

    def raise_mtu(self):
        """Jumbo frames that the switch drops. It takes two such nodes to make a black hole."""
        self.sh("ip link set eth0 mtu 9000 gso_max_segs 1")

    def throttle(self, rate):
        self.sh(f"tc qdisc add dev eth0 root tbf rate {rate} burst 64k latency 50ms")

    def unplug(self):
        _ip("-n", self.cluster.switch, "link", "set", self.switch_port, "down")


class Cluster:
    """A sequence of nodes. Closing it ends every process on them."""

    def __init__(self, count, cwd, logs):
        self.prefix = f"firstfault-{os.getpid()}-{os.urandom(3).hex()}"
        self.switch = f"{self.prefix}-switch"
        self.cwd, self.logs, self.processes = cwd, logs, []
        self.env = own_environment()
        self.nodes = [Node(self, index) for index in range(count)]
        names = [*(node.namespace for node in self.nodes), self.switch]
        self.janitor = subprocess.Popen(
            ["sh", "-c", JANITOR, "janitor", *names], stdin=subprocess.PIPE, start_new_session=True
        )

    def __getitem__(self, index):
        return self.nodes[index]

    def __len__(self):
        return len(self.nodes)

    def __enter__(self):
        try:
            self._wire()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.janitor.stdin.close()
        self.janitor.wait()
        for process in self.processes:
            process.kill()  # one that has not yet entered its namespace
            process.wait()

    def run(self, command_for, env=None, cwd=None, timeout=140):
        """Run `command_for(node)` on all nodes at once, and give the results in node order."""
        started = [node.start(command_for(node), env, cwd) for node in self.nodes]
        return [process.finish(timeout) for process in started]

    def _wire(self):
        _ip("netns", "add", self.switch)
        _ip("-n", self.switch, "link", "add", "br0", "up", "type", "bridge")
        hosts = "".join(f"{node.address} {node.name}\n" for node in self.nodes)
        for node in self.nodes:
            _ip("netns", "add", node.namespace)
            cable = ["type", "veth", "peer", "name", "eth0", "netns", node.namespace]
            _ip("-n", self.switch, "link", "add", node.switch_port, "up", "master", "br0", *cable)
            _ip("-n", node.namespace, "addr", "add", f"{node.address}/24", "dev", "eth0")
            _ip("-n", node.namespace, "link", "set", "eth0", "up")
            _ip("-n", node.namespace, "link", "set", "lo", "up")
            node.etc.mkdir(parents=True)
            (node.etc / "hosts").write_text(f"127.0.0.1 localhost\n{hosts}")
            (node.etc / "resolv.conf").write_text(
                "nameserver 127.0.0.1\noptions timeout:1 attempts:1\n"
            )
