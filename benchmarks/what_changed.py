"""How often `explain --against` puts a planted change first, and is silent when nothing changed.

Usage: python benchmarks/what_changed.py [--keep DIR] [--before COMMAND]

Of the 20 pairs with a planted change, 10 are real Gloo jobs under `run` and 10 are written logs. In
each, the failed run also has five harmless changes, so that the order matters. The 20 unchanged
pairs differ in a fault, and in all that always differs. `--keep` saves the runs for the next time.
"""

from __future__ import annotations

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import firstfault
from tests.compare.project import PACKAGES, Project
from tests.compare.written import Run
from tests.run.harness import RUN, clean_environment

BROKEN_READER = "def read(shards):\n    raise TypeError('expected a path, got a list')\n"
BROKEN_IMPORT = "raise ImportError('_C.so: undefined symbol: _ZN3c105ErrorC2E')\n"
HOSTS = ("gpu-001", "gpu-002", "gpu-003", "gpu-004")
STYLES = ("lines", "dots", "dict")

# Each planted change, by a word that its line must hold: what is done to the project, and how the
# launch differs.
REAL = {
    "shardreader": (lambda it: it.install("shardreader", "2.0", BROKEN_READER), {}),
    "fastops is 2.0": (lambda it: it.install("fastops", "2.0", BROKEN_IMPORT), {}),
    "fastops is not installed": (lambda it: it.uninstall("fastops"), {}),
    "GLOO_SOCKET_IFNAME": (None, {"GLOO_SOCKET_IFNAME": "ib7"}),
    "open files": (None, {"limits": ["-n 128"]}),
    "git commit": (lambda it: (it.edit('"tokens"', '"ids"'), it.commit()), {}),
    "uncommitted": (lambda it: it.edit("Linear(4, 1)", "Linear(5, 1)"), {}),
    "world size": (None, {"ranks": 3}),
    "step takes": (None, {"STEP_SECONDS": 0.2, "FAULT": "SIGTERM"}),
    "batch-size": (None, {"options": ["--batch-size", "16"]}),
}
WRITTEN = {
    "sockets": {"fault": "timeout", "network": "Socket"},
    "gpu-117": {"fault": "ecc", "hosts": ("gpu-001", "gpu-002", "gpu-117", "gpu-004")},
    "2.27.3": {"fault": "nccl", "nccl": "2.27.3"},
    "batch_size": {"fault": "oom", "settings": {"per_device_train_batch_size": 16}},
    "transformers": {"fault": "api", "versions": {"transformers": "4.56.0"}},
    "NCCL_P2P_DISABLE": {"fault": "timeout", "variables": {}},
    "step takes": {"fault": "time-limit", "step_seconds": 3.1},
    "learning_rate": {"fault": "nan", "settings": {"learning_rate": 0.003}},
    "num_workers": {"fault": "shm", "settings": {"dataloader_num_workers": 32}},
    "driver": {"fault": "driver", "driver": 12020},
}
HARMLESS = {
    "versions": {"datasets": "3.6.0", "peft": "0.16.0"},
    "settings": {"logging_steps": 5, "save_total_limit": 2},
    "warnings": ("/opt/venv/peft/config.py:165: FutureWarning: `eva_config` will be renamed",),
}
REAL_FAULTS = ("exception", "exit", "SIGKILL", "SIGSEGV", "SIGTERM", "missing-file", None, None)
WRITTEN_FAULTS = ("oom", "api", "own", "nan", "shm", "nccl", "driver", "timeout", "time-limit")

Pair = tuple[str | None, Path, Path]  # the planted word, the failed run and the good one


def real_pairs(root: Path, before: list[str]) -> Iterator[Pair]:
    original, place = root / "original", root / "project"
    if not original.exists():
        Project(original)

    def launched(name, alter=None, *, noisy=False, options=(), limits=(), **more) -> Path:
        if not (root / name).exists():
            shutil.rmtree(place, ignore_errors=True)
            project = Project(place)
            shutil.rmtree(project.code)
            shutil.copytree(original / "code", project.code)  # with the same commit
            options = ["--batch-size", "8", "--lr", "0.02" if noisy else "0.01", *options]
            if noisy:
                for package in ("plotting", "tracker"):
                    project.install(package, "1.1", PACKAGES[package])
                more, limits = {**more, "TOKENIZERS_PARALLELISM": "false"}, [*limits, "-s 16384"]
            if alter:
                alter(project)
            command = project.command(*options, limits=limits, **more)
            words = [*before, *RUN, "--dir", root / name, "--", *command]
            subprocess.run(list(map(str, words)), env=clean_environment(), capture_output=True)
        return root / name

    good = launched("good")
    for number, (word, (alter, launch)) in enumerate(REAL.items()):
        yield word, launched(f"planted-{number}", alter, noisy=True, **launch), good
    for number, fault in enumerate(REAL_FAULTS):
        yield None, launched(f"unchanged-{number}", FAULT=fault), good


def written_pairs(root: Path) -> Iterator[Pair]:
    def saved(run: Run) -> Path:
        path = root / f"{run.seed}.log"
        path.write_text(run.text())
        return path

    for number, (word, planted) in enumerate(WRITTEN.items()):
        good = Run(number, hosts=HOSTS if "hosts" in planted else (), style=STYLES[number % 3])
        merged = {name: {**HARMLESS[name], **planted.get(name, {})} for name in list(HARMLESS)[:2]}
        bad = replace(good, seed=100 + number, **{**HARMLESS, **planted, **merged})
        yield word, saved(bad), saved(good)
    for number in range(20 - len(REAL_FAULTS)):
        good = Run(200 + number, style=STYLES[number % 3])
        fault = WRITTEN_FAULTS[number % len(WRITTEN_FAULTS)]
        yield None, saved(replace(good, seed=300 + number, fault=fault)), saved(good)


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--keep", type=Path, metavar="DIR")
    parser.add_argument("--before", type=shlex.split, default=[], help="a prefix for each launch")
    given = parser.parse_args()
    found = first = silent = 0
    with tempfile.TemporaryDirectory() as temporary:
        root = (given.keep or Path(temporary)).absolute()
        root.mkdir(exist_ok=True)
        for word, bad, good in [*real_pairs(root, given.before), *written_pairs(root)]:
            comparison = firstfault.explain(bad, against=good).comparison
            lines = [change.statement for change in comparison.changes]
            place = next((at for at, line in enumerate(lines, 1) if word and word in line), None)
            is_silent = not lines and not comparison.notes
            found += place in (1, 2, 3)
            first += place == 1
            silent += word is None and is_silent
            if word:
                print(f"{bad.name}: {word!r} is line {place} of {len(lines)}")
            elif not is_silent:
                print(f"{bad.name}: nothing changed, but: {[*lines, *comparison.notes]}")
    print(f"planted change in the first three lines: {found} of 20 (goal 18); first: {first}")
    print(f"nothing said of an unchanged pair: {silent} of 20 (goal 20)")
    return found < 18 or silent < 20


if __name__ == "__main__":
    sys.exit(main())
