"""The jobs on which the working tree and a commit give different verdicts.

python benchmarks/changed_verdicts.py COMMIT JOB...
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_VERDICTS = """
import json, sys, firstfault
for job in sys.argv[1:]:
    try:
        found = firstfault.explain(job).to_dict()
    except firstfault.InputError as error:
        found = {"outcome": str(error)}
    cause = found.get("cause") or {}
    quoted = [f"{each['file']}:{each['line']}" for each in cause.get("evidence", [])[:1]]
    parts = ("id", "category", "confidence", "ranks", "hosts", "location", "action")
    verdict = {"outcome": found["outcome"], "ended": found.get("ended"), "line": quoted}
    print(json.dumps(verdict | {part: cause.get(part) for part in parts}))
"""


def verdicts(source: Path, jobs: list[str]) -> list[dict[str, object]]:
    environment = {**os.environ, "PYTHONPATH": str(source)}
    printed = subprocess.check_output([sys.executable, "-c", _VERDICTS, *jobs], env=environment)
    return [json.loads(line) for line in printed.splitlines()]


def main() -> None:
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    commit, *jobs = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "src"])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before = verdicts(Path(folder, "src"), jobs)
    changed = 0
    for job, old, new in zip(jobs, before, verdicts(ROOT / "src", jobs), strict=True):
        if differences := [
            f"{key}: {old[key]} -> {new[key]}" for key in old if old[key] != new[key]
        ]:
            changed += 1
            print(job, *differences, sep="\n  ")
    print(f"{changed} of {len(jobs)} verdicts changed")


if __name__ == "__main__":
    main()
