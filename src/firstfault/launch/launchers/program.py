"""Tell which launcher a command starts, and have it describe the launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from firstfault.launch.description import Launch, Launcher, Rendezvous
from firstfault.launch.inputs.files import Files
from firstfault.launch.launchers.deepspeed import read_deepspeed
from firstfault.launch.launchers.slurm import step_of
from firstfault.launch.launchers.torchrun import read_torchrun
from firstfault.launch.launchers.wrappers import PYTHON, Unwrapped, program_name
from firstfault.launch.options import Options
from firstfault.launch.text import Word, known, number

_LAUNCHERS: dict[str, Launcher] = {
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate-launch": "accelerate",
    "accelerate.commands.launch": "accelerate",
    "deepspeed": "deepspeed",
    "deepspeed.pt": "deepspeed",
    "ds": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
}
_ACCELERATE_TEST = ("-m", "accelerate.test_utils.scripts.test_script")


class _Program(NamedTuple):
    launcher: Launcher
    arguments: Sequence[Word]  # the launcher's; or, with none, the script and its arguments
    python: str | None = None
    is_module: bool = False


def launcher_of(words: Sequence[Word]) -> Launcher:
    return _identify(words).launcher if words else "other"


def describe(
    unwrapped: Unwrapped, folders: Sequence[Path], files: Files, allocation: Options | None = None
) -> Launch:
    """`allocation` is what the job asked Slurm for, where a batch script says so."""
    wrappers, environment, words = unwrapped
    launch = Launch("other", wrappers=wrappers, environment=environment, folders=tuple(folders))
    if not words:
        return launch
    launcher, arguments, python, is_module = _identify(words)
    launch = replace(
        launch,
        launcher=launcher,
        program=words[0].known,
        span=words[0].span,
        python=python,
        is_module=is_module,
    )
    if launcher == "accelerate":
        from firstfault.launch.launchers.accelerate import read_accelerate  # imports PyYAML

        launch = read_accelerate(launch, arguments, files)
    elif launcher == "deepspeed":
        launch = read_deepspeed(launch, arguments, files)
    elif launcher in ("torchrun", "torch.distributed.launch"):
        launch = read_torchrun(launch, arguments)
    else:
        launch = _without_launcher(replace(launch, script_words=tuple(arguments)), allocation)
    return replace(launch, script=known(launch.script_words[0]) if launch.script_words else None)


def _identify(words: Sequence[Word]) -> _Program:
    name, arguments = program_name(words[0]), words[1:]
    if PYTHON.fullmatch(name) or (words[0].is_hole and arguments and arguments[0].text == "-m"):
        is_module, script = _python_target(arguments)
        program = _Program("python", script, words[0].known, is_module)
        name, arguments = script[0].text if is_module and script else "", script[1:]
    else:
        program = _Program("python" if name.endswith(".py") else "other", words)
    if name in ("accelerate", "accelerate.commands.accelerate_cli") and arguments:
        action, *arguments = arguments
        name = "accelerate-launch" if action.text in ("launch", "test") else ""
        arguments += map(Word.of, _ACCELERATE_TEST if action.text == "test" else ())
    if name in _LAUNCHERS:
        return program._replace(launcher=_LAUNCHERS[name], arguments=arguments)
    return program


def _python_target(arguments: Sequence[Word]) -> tuple[bool, list[Word]]:
    """Whether Python is given a module, and the module or script with its arguments."""
    rest = list(arguments)
    while rest and rest[0].text.startswith("-"):
        flag = rest.pop(0)
        if flag.text in ("-W", "-X"):
            rest = rest[1:]
        elif flag.text[1:2] in ("W", "X") or flag.text.startswith("--"):
            continue
        elif (at := flag.text.find("m")) > 0:
            return True, [flag.cut(at + 1), *rest] if flag.text[at + 1 :] else rest
        elif "c" in flag.text or flag.text == "-":
            return False, []
    return False, rest


def _without_launcher(launch: Launch, allocation: Options | None) -> Launch:
    """Each task of srun or mpirun is one rank. A lone script may start any number itself."""
    nodes = each = total = None
    if srun := launch.wrapper("srun"):
        step = step_of(srun.options, allocation, launch.environment)
        nodes = step.nodes.value if step.nodes else None
        each = step.tasks_per_node.value if step.tasks_per_node else None
        total = step.tasks or srun.options.number("ntasks")
    elif mpirun := launch.wrapper("mpirun"):
        total, each = mpirun.options.number("ntasks"), mpirun.options.number("ntasks_per_node")
        nodes = -(-total // each) if total and each else None
    address = launch.variable("MASTER_ADDR")
    port = number(launch.environment.get("MASTER_PORT"))
    return replace(
        launch,
        nodes=nodes,
        min_nodes=nodes,
        processes_per_node=each,
        world_size=total,
        rendezvous=Rendezvous("env" if address else None, address, port),
    )
