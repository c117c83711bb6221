"""Takes off the programs that only start the rest of a command: srun, mpirun, env and the like."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from firstfault.launch.commands.launch import Wrapper
from firstfault.launch.commands.options import OptionGrammar, ParsedOptions, read_options, word_set
from firstfault.launch.commands.schedulers import REPLICAS, starter_options
from firstfault.launch.commands.slurm import SBATCH, SRUN
from firstfault.launch.recognise import SHELL_SUFFIXES
from firstfault.launch.text import Word

PYTHON = re.compile(r"python[\d.]*")
SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
MPI = ("mpirun", "mpiexec", "mpiexec.hydra", "orterun")
CONTAINERS = ("apptainer", "singularity", "docker", "podman", "enroot", "shifter")
ENVIRONMENT_MANAGERS = ("conda", "mamba", "micromamba", "uv", "poetry", "pixi", "pdm", "pipenv")
REMOTE = ("ssh", "pdsh", "clush", "jsrun", "aprun", "blaunch", "pbsdsh", "ibrun")
MULTI_NODE_WRAPPERS = ("srun", "mpirun", REPLICAS, *REMOTE)
UNKNOWN_WRAPPER = "unknown"  # a program that we do not know, with a launch among its arguments
_LOCAL_WRAPPERS = word_set(
    """exec time nohup timeout nice ionice stdbuf setsid numactl taskset sudo prlimit nsys ncu
    unbuffer firstfault"""
)
_STARTED_PROGRAMS = word_set("torchrun accelerate accelerate-launch deepspeed ds env srun").union(
    SHELLS, MPI
)
# `sudo pip install deepspeed` and `ssh HOST pkill torchrun` start neither.
_NOT_STARTING = word_set("install uninstall build pull push which pkill pgrep killall grep")
# Their value is a name or a folder, as in `conda run -n deepspeed` and `docker run -w /deepspeed`.
_NAMING_FLAGS = word_set(
    "--with --extra --group --name -n --python -e -w --workdir --pwd --bind -B --prefix"
)
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_ENV = OptionGrammar(
    word_set("unset chdir"),
    word_set("ignore_environment"),
    {"u": "unset", "C": "chdir", "i": "ignore_environment"},
)
_MPI_COUNTS = {
    **dict.fromkeys(("n", "np", "c"), "ntasks"),
    **dict.fromkeys(("N", "npernode", "ppn", "perhost"), "ntasks_per_node"),
    **dict.fromkeys(("hostfile", "machinefile", "f"), "hostfile"),
    **dict.fromkeys(("H", "host", "hosts"), "hosts"),
}


class UnwrappedCommand(NamedTuple):
    """The innermost command, with its wrappers and the environment that they leave it."""

    wrappers: tuple[Wrapper, ...]
    environment: Mapping[str, Word]
    command: list[Word]


def program_name(word: Word) -> str:
    return word.text.rpartition("/")[2]


def starts_shell(word: Word) -> bool:
    """Whether the word names a shell or a shell script."""
    return program_name(word) in SHELLS or word.text.endswith(SHELL_SUFFIXES)


def unwrap(words: Sequence[Word], environment: Mapping[str, Word]) -> UnwrappedCommand:
    """Split a command into its wrappers and what they start."""
    wrappers, variables, rest = [], dict(environment), list(words)
    while rest:
        name, span = program_name(rest[0]), rest[0].span
        if _ASSIGNMENT.match(rest[0].text):
            _assign(variables, rest.pop(0))
            continue
        if name == "env":
            options, rest = read_options(rest[1:], _ENV)
            if "ignore_environment" in options:
                variables.clear()
            variables.pop(options.text("unset") or "", None)
        elif name in ("srun", "sbatch", "salloc"):
            options, rest = read_options(rest[1:], SRUN if name == "srun" else SBATCH)
            for item in re.finditer("[^,]+", options.text("export") or ""):
                _assign(variables, options.values["export"].cut(*item.span()))
        elif name in (*MPI, *CONTAINERS, *ENVIRONMENT_MANAGERS, *REMOTE, *_LOCAL_WRAPPERS):
            start = start_of_command(name, rest)
            if start is None:
                break
            if name in ("docker", "podman", "ssh", "pdsh", "clush"):
                variables.clear()  # these do not hand the environment on
            own = rest[1:start]
            options = _mpi_options(own, variables) if name in MPI else starter_options(name, own)
            name, rest = "mpirun" if name in MPI else name, rest[start:]
        else:
            break
        wrappers.append(Wrapper(name, options, span))
    return UnwrappedCommand(tuple(wrappers), variables, rest)


def _assign(variables: dict[str, Word], word: Word) -> None:
    name, value = word.partition("=")
    if value is not None:
        variables[name.text] = value


def start_of_command(wrapper: str, words: Sequence[Word]) -> int | None:
    """The index of the program that a wrapper starts, found by its name.

    These wrappers have too many flags to list.
    """
    if wrapper in ENVIRONMENT_MANAGERS and "run" not in (word.text for word in words[1:4]):
        return None
    for at in range(1, len(words)):
        name = program_name(words[at])
        if name in _NOT_STARTING:
            return None
        is_mount = ":/" in words[at].text or (words[at].text[:1] == "-" and "=" in words[at].text)
        if is_mount or words[at - 1].text in _NAMING_FLAGS:
            continue
        if name in _STARTED_PROGRAMS or PYTHON.fullmatch(name) or name.endswith((".py", ".sh")):
            return at
    return None


def _mpi_options(words: Sequence[Word], variables: dict[str, Word]) -> ParsedOptions:
    """mpirun's counts and hosts under Slurm's names. Adds what it exports to `variables`."""
    options = ParsedOptions(complete=not any(word.starts_unknown for word in words))
    words = [*words, Word.of("")]
    for at, word in enumerate(words[:-1]):
        flag = word.text.lstrip("-") if word.text.startswith("-") else ""
        if flag in _MPI_COUNTS:
            options.set(_MPI_COUNTS[flag], word, words[at + 1])
        elif flag == "map-by" and (found := re.match(r"ppr:([^:]+):node", words[at + 1].text)):
            options.set("ntasks_per_node", word, words[at + 1].cut(*found.span(1)))
        elif flag in ("map-by", "pernode"):
            options.set("ntasks_per_node" if flag == "pernode" else "map_by", word, Word.of("1"))
        elif flag == "x":
            _assign(variables, words[at + 1])
        elif flag in ("genv", "env") and at + 2 < len(words):
            variables[words[at + 1].text] = words[at + 2]
    return options
