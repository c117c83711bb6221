"""A user's project on disk: a git checkout with a training script, and installed packages."""

import shutil
import subprocess
from pathlib import Path

from tests.run.harness import torchrun

PACKAGES = {
    "fastops": "",
    "plotting": "",
    "tracker": "",
    "shardreader": "def read(shards):\n    return {'tokens': 4}\n",
}


class Project:
    def __init__(self, root):
        self.code, self.packages = root / "code", root / "env/site-packages"
        self.script = self.code / "train.py"
        self.code.mkdir(parents=True)
        shutil.copy(Path(__file__).parent / "jobs/train.py", self.script)
        self._git("init")
        self.commit()
        for name, source in PACKAGES.items():
            self.install(name, "1.0", source)

    def install(self, name, version, source=""):
        """As pip would. The package has no `__version__`, so only the listing tells."""
        self.uninstall(name)
        (self.packages / f"{name}-{version}.dist-info").mkdir(parents=True)
        (self.packages / name).mkdir()
        (self.packages / name / "__init__.py").write_text(source)

    def uninstall(self, name):
        for path in self.packages.glob(f"{name}*"):
            shutil.rmtree(path)

    def edit(self, old, new):
        assert old in self.script.read_text()
        self.script.write_text(self.script.read_text().replace(old, new))

    def commit(self):
        self._git("add", ".")
        self._git("-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "work")

    def _git(self, *words):
        subprocess.run(["git", *words], cwd=self.code, check=True, capture_output=True)

    def command(self, *options, ranks=2, limits=(), **variables):
        """The launch. Each of `limits` is the arguments of one `ulimit`."""
        variables = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": 1, **variables}
        script = "".join(f"ulimit {each}; " for each in limits)
        script += f'PYTHONPATH="$PYTHONPATH:{self.packages}" exec "$@"'
        settings = [f"{name}={value}" for name, value in variables.items()]
        return ["sh", "-c", script, "sh", "env", *settings, *torchrun(ranks, self.script, *options)]
