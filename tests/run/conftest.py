import os
import sys
from pathlib import Path

import pytest

from firstfault.probe.system.processes import oom_counter
from tests.cluster.commands import wait_for
from tests.needs import need
from tests.run.harness import RUN, Started


@pytest.fixture
def start(tmp_path):
    """`start(argv)` runs a command in `tmp_path`."""
    need(sys.platform == "linux", "Linux")
    started = []

    def begin(argv, **options):
        started.append(Started(argv, tmp_path, f"command{len(started)}", **options))
        return started[-1]

    yield begin
    for each in started:
        each.sweep()


@pytest.fixture
def run(start, tmp_path):
    """`run(command, *flags)` starts it under `firstfault run --dir tmp_path/run`."""
    return lambda command, *flags, **options: start(
        [*RUN, "--dir", tmp_path / "run", *flags, "--", *command], **options
    )


@pytest.fixture
def in_small_cgroup():
    """`in_small_cgroup(limit)` gives words that start a command in a child of our memory cgroup."""
    counter = oom_counter(os.getpid())
    need(counter and os.access(counter.parent, os.W_OK), "a memory cgroup that we may divide")
    group = Path(counter.parent, f"firstfault-test-{os.getpid()}")
    group.mkdir()

    def enter(limit):
        limits = [group / name for name in ("memory.limit_in_bytes", "memory.max")]
        need(any(map(Path.exists, limits)), "a memory controller in a new cgroup")
        swaps = [(group / "memory.swappiness", 0), (group / "memory.swap.max", 0)]
        for path, value in [*((each, limit) for each in limits), *swaps]:
            if path.exists():
                path.write_text(str(value))
        return ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]

    yield enter
    wait_for(lambda: not (group / "cgroup.procs").read_text(), "the cgroup to empty")
    group.rmdir()
