"""Complete a job script's launch: its folder, its variables, and the values that lint leaves open.

`replay` runs the lines that change the folder or activate an environment. The other commands are
not run, and each that may matter becomes a doubt.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from firstfault.check.rehearsal.doubts import Doubt, NoRehearsalError, Subject
from firstfault.check.rehearsal.lifting import LiftedLaunch
from firstfault.check.rehearsal.replay import replay
from firstfault.check.rehearsal.scheduler import HOST, batch_variables
from firstfault.launch.commands.options import ParsedOptions, word_set
from firstfault.launch.commands.wrappers import SHELLS, program_name, unwrap
from firstfault.launch.text import BATCH_NODE_ID, PROBABLY_EMPTY, Span, Word, unknowns_in

_SET_UP = re.compile(
    r"(?:cd|pushd|popd|ml)\b|module (?:load|add|use|purge|unload|swap|switch|restore|reset)\b"
    r"|(?:conda|mamba|micromamba) (?:de)?activate\b|spack (?:load|env activate)\b"
    r"|(?:source|\.) [^;]*?(?:activate|conda\.sh|mamba\.sh|bashrc|profile|/init/\w+|setup-env\.sh"
    r"|/profile\.d/\S+)(?: |$)|eval \$\(\S*(?:conda|mamba) shell"
)
_MAKES_NO_FILE = word_set(
    """echo printf set export unset ulimit umask date hostname pwd nvidia-smi scontrol which env
    printenv sleep trap true : cat ls df free shift read exit wait eval source .
    rm chmod sed grep module"""
)
_MAKERS = word_set("mkdir touch tee ln cp mv")  # their arguments show what they make
_INSTALLS = re.compile(
    r"\b(?:pip3?|uv|conda|mamba|poetry|setup\.py)\b.* (?:install|sync|develop)\b"
)
# They describe the other nodes, which the rehearsal replaces or never uses.
_OF_THE_NETWORK = re.compile(r"MASTER_|NCCL_|GLOO_|NODE_RANK|RDZV|(?i:head_node)")


@dataclass
class ShellResult:
    """The folder and the variables of the shell at the launch, and the values that it gave."""

    folder: Path
    variables: dict[str, str]
    values: dict[Span, str] = field(default_factory=dict)
    doubts: list[Doubt] = field(default_factory=list)
    new_folders: list[Path] = field(default_factory=list)  # those of its `mkdir -p` lines

    def text_of(self, word: Word, subject: Subject | None, name: str = "") -> str:
        """The word, with a stand-in for what stays unknown. That is a doubt about `subject`."""
        parts, guessed = [], []
        for char, origin in zip(word.text, word.origins, strict=True):
            if not unknowns_in(char) or char in (BATCH_NODE_ID, PROBABLY_EMPTY):
                parts.append({BATCH_NODE_ID: "0", PROBABLY_EMPTY: ""}.get(char, char))
            elif origin in self.values:
                parts.append(self.values[origin])
            else:
                parts.append(_stand_in(origin))
                written = origin.text if origin else "a variable"
                if (
                    written not in ("*", "?") and written.strip("${}") != name
                ):  # as in PATH=bin:$PATH
                    guessed.append((written, parts[-1]))
        text = "".join(parts)
        if subject:
            for written, value in guessed:
                why = f"only the job knows it, so it was taken to be {value or 'empty'}"
                self.doubts.append(Doubt(subject, f"the value of {written}", why, name or text))
        return text

    def sure_text(self, word: Word) -> str | None:
        """The word, or None if it would need a stand-in."""
        parts = zip(word.text, word.origins, strict=True)
        is_sure = all(origin in self.values for char, origin in parts if unknowns_in(char))
        return self.text_of(word, None) if is_sure else None

    def arguments(self, words: Sequence[Word]) -> Iterator[str]:
        """The words as the program gets them."""
        for word in words:
            text = self.text_of(word, "arguments")
            if word.known is not None:
                yield text
                continue
            is_pattern = "*" in text or "?" in text
            if names := is_pattern and glob.glob(text, root_dir=self.folder):  # noqa: PTH207
                yield from sorted(names)
            elif text:
                yield text


def complete(
    lifted: LiftedLaunch,
    environment: Mapping[str, str],
    start: Path,
    scratch: Path,
    deadline: float,
) -> ShellResult:
    """The shell's state at the launch. `environment` and `start` are those it began with."""
    launch, allocation = lifted.traced.launch, lifted.traced.allocation
    start = start.absolute()
    of_job = batch_variables(allocation, start) if allocation else {}
    result = ShellResult(start, {**environment, **of_job})
    _change_folder(result, allocation)
    set_up = [words for words in lifted.before if _SET_UP.match(_as_written(words))]
    makers = (word for words in lifted.before if words[0].text in _MAKERS for word in words)
    needed = [*lifted.words, *launch.script_words, *launch.environment.values(), *makers]
    replayed = replay(set_up, needed, result.variables, result.folder, scratch, deadline)
    result.variables, result.values = replayed.variables, replayed.values
    result.folder = Path(result.variables.get("PWD", result.folder))
    for words in replayed.failed:
        subject: Subject = "files" if words[0].text in ("cd", "pushd") else "python"
        result.doubts.append(Doubt(subject, f"`{_as_written(words)}`", "it failed here"))
    _add_exports(result, lifted, environment)
    others = [each for each in lifted.before if each not in set_up]
    result.new_folders += _folders_to_make(lifted.before, result)
    result.doubts += list(_not_run(others, lifted, result))
    for wrapper in launch.wrappers:
        _change_folder(result, wrapper.options if wrapper.options is not allocation else None)
    return result


def _change_folder(result: ShellResult, options: ParsedOptions | None) -> None:
    """Follow the `--chdir` of sbatch, srun or env."""
    if word := options and options.get("chdir"):
        result.folder /= result.text_of(word, "files")
        if not result.folder.is_dir():
            raise NoRehearsalError(f"its working directory, {result.folder}, is not here")


def _add_exports(result: ShellResult, lifted: LiftedLaunch, began: Mapping[str, str]) -> None:
    """Apply what the script exports and unsets to the variables that its set-up left."""
    exported = lifted.traced.launch.environment
    for name in began.keys() - exported.keys():
        if not name.startswith("SLURM"):
            result.variables.pop(name, None)
    for name, word in exported.items():
        if word.text in (began.get(name, "" if name in lifted.unset else None), PROBABLY_EMPTY):
            continue
        if word.known is None and word.span is None:  # it depends on a branch, or on unread code
            result.doubts.append(Doubt("variable", f"${name}", "only the job knows it", name))
            continue
        subject: Subject = "python" if name in ("PATH", "PYTHONPATH") else "variable"
        text = result.text_of(word, None if _OF_THE_NETWORK.search(name) else subject, name)
        if name.endswith("PATH") and began.get(name) and name in result.variables:
            text = text.replace(began[name], result.variables[name])  # keep what was activated
        result.variables[name] = text


def _folders_to_make(commands: Sequence[list[Word]], shell: ShellResult) -> Iterator[Path]:
    """The folders of the script's `mkdir -p` lines, as far as their paths are sure."""
    has_moved = False
    for name, *words in reversed(commands):
        has_moved |= name.text in ("cd", "pushd", "popd")
        for word in words[1:] if name.text == "mkdir" and words and words[0].text == "-p" else ():
            path = shell.sure_text(word)
            if path and not path.startswith("-") and (path.startswith("/") or not has_moved):
                yield shell.folder / path


def _as_written(words: Sequence[Word]) -> str:
    """The command, with each unknown part as the script has it."""
    return " ".join(
        "".join(
            origin.text if origin and unknowns_in(char) else char
            for char, origin in zip(word.text, word.origins, strict=True)
        )
        for word in words
    )


def _stand_in(origin: Span | None) -> str:
    text = origin.text if origin else ""
    if len(text) == 1:  # the start of a glob or of a brace list
        return text
    if re.search(r"(?i)host|addr|nodelist|_ip\b", text):
        return HOST
    return "" if re.fullmatch(r"\$\{?(?!SLURM|RANDOM)[\w@*]+\}?", text) else "1"


def _not_run(
    commands: Sequence[list[Word]], lifted: LiftedLaunch, shell: ShellResult
) -> Iterator[Doubt]:
    """A doubt for each earlier command that may prepare something for the launch."""
    followed = {Path(script.name).name for script in lifted.trace.scripts}
    code = "\n".join(script.text for script in lifted.trace.scripts)
    functions = {*re.findall(r"(\w+) *\(\)", code), *re.findall(r"function +(\w+)", code)}
    why = "the job script's other commands are not run"
    for words in commands:
        started = unwrap(words, {}).command or words
        name, text = program_name(started[0]), _as_written(words)
        what = f"`{' '.join(text.split()[:4])}`"
        if _INSTALLS.search(text):
            yield Doubt("python", what, why)
        elif name in ("source", ".") and Path(text.split()[:2][-1]).name not in followed:
            yield Doubt("python", what, "the file was not read")
        elif name in _MAKERS:
            paths = [shell.text_of(word, None) for word in words[1:] if word.text[:1] != "-"]
            if name in ("ln", "cp", "mv") and paths:
                paths = [paths[-1], *(f"{paths[-1]}/{Path(each).name}" for each in paths[:-1])]
            yield from (Doubt("path", what, why, os.path.normpath(path)) for path in paths)
        elif name not in {*_MAKES_NO_FILE, *SHELLS, *followed, *functions}:
            yield Doubt("files", what, why)
    named = " ".join(word.text for word in lifted.traced.launch.script_words)
    for path in lifted.trace.written:
        # An old copy of a file that the script is given may be wrong, as well as missing.
        yield Doubt("arguments" if path in named else "path", f"the writing of {path}", why, path)
