"""Become the script, with the rank's variables and the guard. Its syntax suits any Python.

It runs after any wrapper such as `conda run`, which therefore cannot drop the guard's PYTHONPATH.
"""

import os
import sys


def main():  # type: () -> None
    packages = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    if sys.version_info[:2] < (3, 8) or sys.flags.ignore_environment:
        sys.exit("a rehearsal needs Python 3.8 or later, which must heed PYTHONPATH")
    with open(os.path.join(packages, "settings")) as file:
        settings = eval(file.read())
    arguments = settings["arguments"]
    if settings["is_legacy_launch"] and _is_torch_1():
        arguments[arguments.index("--local-rank=0")] = "--local_rank=0"
    os.environ.update(settings["variables"])
    paths = [packages, os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    arguments[:0] = [sys.executable, "-u"]
    os.execv(sys.executable, arguments)


def _is_torch_1():  # type: () -> bool
    from importlib import metadata

    return any(each.version.startswith("1.") for each in metadata.distributions(name="torch"))


if __name__ == "__main__":
    main()
