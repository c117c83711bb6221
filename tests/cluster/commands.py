"""Start a command apart from the tests' surroundings, and wait for what it does."""

import os
import subprocess
import sys
import time
from pathlib import Path

# What a scheduler or launcher around the tests would leak into them.
_FOREIGN = ("SLURM_", "OMPI_", "PMI", "NCCL_", "GLOO_", "TORCHELASTIC_", "PET_", "MASTER_")
_FOREIGN += ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_")


def own_environment():
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_FOREIGN)}
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**kept, "PATH": path, "OMP_NUM_THREADS": "1"}


def wait_for(condition, what, timeout=100):
    """Poll until `condition()` gives something, and give that."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


class Command(subprocess.Popen):
    """Its output goes to files, so that it never blocks on a full pipe."""

    def __init__(self, argv, stem, **options):
        self.out_path, self.err_path = stem.with_suffix(".out"), stem.with_suffix(".err")
        with self.out_path.open("wb") as out, self.err_path.open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            super().__init__(list(map(str, argv)), **{**streams, **options})

    @property
    def out(self):
        return self.out_path.read_text(errors="replace")

    @property
    def err(self):
        return self.err_path.read_text(errors="replace")

    def finish(self, timeout=140):
        try:
            self.wait(timeout)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"{self.args} is still running:\n{self.out}\n{self.err}") from None
        return subprocess.CompletedProcess(self.args, self.returncode, self.out, self.err)
