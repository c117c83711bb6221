"""The `nodes` and `slurm` fixtures."""

import functools
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.cluster.namespaces import Cluster
from tests.cluster.slurm import Slurm
from tests.needs import need


@functools.cache
def _can_make_namespaces():
    if not all(map(shutil.which, ("ip", "nft", "unshare"))) or os.geteuid() != 0:
        return False
    return subprocess.run(["unshare", "-nmu", "true"], capture_output=True).returncode == 0


@pytest.fixture
def nodes(tmp_path, tmp_path_factory):
    """`nodes(3)` gives three connected nodes, whose commands start in `tmp_path`."""
    need(_can_make_namespaces(), "root, iproute2 and nftables, for network namespaces")
    with ExitStack() as stack:
        yield lambda count=2: stack.enter_context(
            Cluster(count, tmp_path, tmp_path_factory.mktemp("node-output"))
        )


@pytest.fixture
def slurm(nodes, request):
    """Slurm with two idle nodes, or as many as an indirect parameter says."""
    need(all(map(shutil.which, ("slurmctld", "slurmd", "srun", "munged"))), "Slurm and munge")
    cluster = nodes(getattr(request, "param", 2))
    # Not under tmp_path: the path of a Unix socket holds only 108 bytes.
    with tempfile.TemporaryDirectory(prefix="slurm-", ignore_cleanup_errors=True) as folder:
        try:
            yield Slurm(cluster, Path(folder))
        finally:
            cluster.close()
