"""The command line and the pre-commit hook."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from firstfault.launch.lint import lint
from firstfault.model.errors import InputError
from tests.launch.samples import (
    CAUSES,
    DOOMED,
)
from tests.schemas import validate


def firstfault(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", "firstfault", *arguments], capture_output=True, text=True, **options
    )


@pytest.mark.slow
def test_the_command_line():
    Path("a.yaml").write_text(DOOMED)
    done = firstfault(
        "lint", "--format", "json", "--", "accelerate", "launch", "--config_file", "a.yaml", "t.py"
    )
    report = json.loads(done.stdout)
    validate(report, "findings")
    [finding] = report["findings"]
    assert done.returncode == 1
    assert finding["evidence"][0]["line"] == 2
    assert finding["correction"] == "num_processes: 2"
    assert report["skipped"] == [{"what": "t.py", "why": "not found"}]
    assert (
        firstfault("lint", "-", "--ignore", "zero-processes-per-node", input=DOOMED).returncode == 0
    )
    missing = firstfault("lint", "b.yaml")
    assert (missing.returncode, missing.stderr) == (
        2,
        "firstfault: b.yaml: No such file or directory\n",
    )


@pytest.mark.slow
def test_the_pre_commit_hook_fails_on_an_error():
    [hook] = yaml.safe_load((Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text())
    Path("a.yaml").write_text(DOOMED)
    assert firstfault(*hook["entry"].split()[1:]).returncode == 1


def test_wrong_usage():
    with pytest.raises(InputError, match="give a config"):
        lint([], [], CAUSES)
    with pytest.raises(InputError, match="did you mean duplicate-gpu"):
        lint(["."], [], CAUSES, ignore=["duplicate-gpus"])


@pytest.mark.slow
def test_the_warnings_of_run_name_their_file_and_line():
    Path("job.sh").write_text("N=0\n[ -f absent ] && torchrun --nproc-per-node $N t.py\nexit 0")
    done = firstfault("run", "--", "bash", "job.sh")
    assert "warning: job.sh:1: The launcher was asked for no processes" in done.stderr
