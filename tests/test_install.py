"""Installed as users install it, away from the checkout and with no torch."""

import json
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.needs import need

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def call(*command, **options):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=600, **options
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_explains_and_lints_with_its_own_catalogue(tmp_path, source):
    if source == "git":
        need((ROOT / ".git").exists(), "a git checkout")
        package = f"git+{ROOT.as_uri()}"
    else:
        call(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    call(programs / "pip", "install", "-q", package)
    assert "torch" not in call(programs / "pip", "list")
    assert "name: firstfault" in call(programs / "firstfault", "mcp", "--skill")
    report = call(
        programs / "firstfault",
        "explain",
        ROOT / "examples/missing-shard.log",
        "--format",
        "json",
        cwd=tmp_path,
    )
    assert json.loads(report)["cause"]["id"] == "file-not-found"
    assert "<html" in call(
        programs / "firstfault",
        "explain",
        ROOT / "examples/missing-shard.log",
        "--format",
        "html",
        cwd=tmp_path,
    )
    assert "no problems found" in call(
        programs / "firstfault",
        "lint",
        "-v",
        "--",
        "torchrun",
        "--nproc-per-node=2",
        ROOT / "examples/train.py",
        cwd=tmp_path,
    )
