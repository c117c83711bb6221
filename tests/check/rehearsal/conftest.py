import os
import shlex
import sys
from subprocess import CompletedProcess
from textwrap import dedent
from unittest import mock

import pytest

from firstfault.cli.app import dispatch
from tests.check.launches import Verdict
from tests.cluster.commands import Command, own_environment


def arguments(launch, timeout):
    return [*f"check --rehearse --format json --timeout {timeout} --".split(), *shlex.split(launch)]


class Project:
    """A folder of scripts, in which `firstfault check --rehearse` is run as a user would."""

    def __init__(self, folder, output, capture):
        self.folder, self.output, self.capture = folder, output, capture
        self.environment = own_environment() | {"HF_HOME": str(output), "HF_HUB_OFFLINE": "1"}
        self.environment["PWD"] = str(folder)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text).lstrip("\n"))
        path.chmod(0o755)

    def start(self, argv, **variables):
        environment = self.environment | variables
        return Command(argv, self.output / "command", cwd=self.folder, env=environment)

    def start_rehearsal(self, launch):
        return self.start([sys.executable, "-m", "firstfault", *arguments(launch, 120)])

    def rehearse(self, launch, script=None, timeout=120, **variables):
        """The verdict. A script that is allowed to go too far says so with a file named `ran`."""
        if script:
            self.write("train.py", script)
        with mock.patch.dict(os.environ, self.environment | variables, clear=True):
            status = dispatch(arguments(launch, timeout))
        verdict = Verdict(CompletedProcess(launch, status, *self.capture.readouterr()))
        verdict.gaps = "\n".join(
            "{what}: {why}".format(**gap) for gap in verdict.document["skipped"]
        )
        assert not (self.folder / "ran").exists(), verdict
        return verdict


@pytest.fixture
def project(tmp_path, tmp_path_factory, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path, tmp_path_factory.mktemp("output"), capfd)
