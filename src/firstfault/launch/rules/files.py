"""Rules for the scripts, configs and other files that a launch needs and its project lacks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from firstfault.launch.commands.options import word_set
from firstfault.launch.inputs import path_key
from firstfault.launch.job import JobSpec
from firstfault.launch.project import Absence, Surroundings
from firstfault.launch.python.libraries import is_in_other_file
from firstfault.launch.python.values import Call, Value
from firstfault.launch.rules.problem import LintProblem, Problems, error, warning
from firstfault.launch.text import Span, Word

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".json", ".gin", ".py")
_CONFIG_FLAG = re.compile(r"config|--(?!.*(?:out|save|dump)).*(?:config|cfg|recipe|deepspeed).*")
_OUTPUT_FLAG = re.compile("out|save|dump|log|result")
_READERS = word_set("open io.open omegaconf.OmegaConf.load toml.load")
_MAY_WRITE = re.compile("open|write|save|dump|to_|copy|move|download|retrieve|touch")


def absent_script(word: Word, surroundings: Surroundings) -> Problems:
    """Find a script that is started, and that its project lacks."""
    absence = surroundings.absence(word.text) if word.known and word.span else None
    if not absence or not word.span:
        return
    # A command may be typed in a folder that has nothing to do with it; a script names its own.
    is_named = (surroundings.folders[0] / word.text).is_absolute()
    problem = _not_found("script-not-found/absent", word.text, word.span, absence)
    if absence.may_start_there:
        yield problem.at_most_warning()
    elif absence.meant or (absence.is_placed and (absence.has_like or is_named)):
        yield problem
    elif absence.is_nowhere and absence.has_like and word.text.endswith(".py"):
        yield problem.at_most_warning()


def _not_found(wording: str, path: str, span: Span, absence: Absence) -> LintProblem:
    right = absence.meant if span.text == path else None
    return error(wording, span, suggest=right, path=path, hint=hint(absence.meant))


def hint(meant: object) -> str:
    """The words with which a fix names what was probably meant."""
    return f" (perhaps to {meant})" if meant else ""


def script(job: JobSpec) -> Problems:
    """Find a training script that is not where the launch says."""
    for word in () if job.launch.is_module else job.launch.script_words[:1]:
        if word.text.endswith(".py") and path_key(word) not in job.written:
            yield from absent_script(word, job.surroundings)


def _named_configs(job: JobSpec) -> Iterator[tuple[Word, bool]]:
    """Each config in the command, and whether its path surely starts at the working directory."""
    for name in ("config_file", "deepspeed_config_file"):
        if word := job.launch.options.get(name):
            yield word, True
    words = job.launch.script_words
    for at, word in enumerate(words[1:]):
        flag, value = word.partition("=") if "=" in word.text else (words[at], word)
        is_first = at == 0 and value is word and word.text.endswith("ml")
        is_config = is_first or _CONFIG_FLAG.fullmatch(flag.text)
        if value and is_config and value.text.endswith(_CONFIG_SUFFIXES):
            yield value, flag.text.startswith("--deepspeed")


def _path_read_by(call: Call) -> Value | None:
    """The path that the call opens for reading, if it is such a call."""
    path, mode = call.argument("file", 0), call.constant("mode", "r", 1)
    if call.method in ("open", "read_text", "read_bytes") and call.receiver and not call.name:
        made = call.receiver.made_by("Path")
        path = made.arguments[0] if made and len(made.arguments) == 1 else call.receiver
        mode = call.constant("mode", "r", 0) if call.method == "open" else "r"
    elif call.name not in _READERS:
        return None
    return path if mode in ("r", "rb", "rt") else None


def _opened_files(job: JobSpec) -> Iterator[Word]:
    """The paths that the script surely reads, and that it cannot have written first."""
    tests_first = re.search(r"exists\(|isfile\(|is_file\(|chdir\(", job.code)
    written: set[object] = set()
    for call in () if tests_first else job.calls:
        path = _path_read_by(call)
        if path and isinstance(path.constant, str) and call.surely_runs:
            yield from [Word.of(path.constant, path.span)] * (path.constant not in written)
        elif _MAY_WRITE.search(call.method) or is_in_other_file(call):
            given = (call.receiver, *call.arguments, *call.keywords.values())
            written |= {each.constant for each in given if each}


def inputs(job: JobSpec) -> Problems:
    """Find a config, or a file that the script opens, that is not where the launch says."""
    launch, surroundings = job.launch, job.surroundings
    if any(_may_write_files(words, job) for words in surroundings.earlier):
        return
    # The folder from which the script is found is the one in which the job starts.
    starts = [
        each for each in job.folders if launch.script and os.path.lexists(each / launch.script)
    ]
    pinned = surroundings
    if len({each.absolute() for each in starts}) == 1:
        pinned = surroundings._replace(folders=(starts[0],), is_folder_known=True)
    named = [(word, pinned if is_sure else None, True) for word, is_sure in _named_configs(job)]
    opened = [(word, pinned, word.text.endswith("ml")) for word in _opened_files(job)]
    for word, start, is_config in (*opened, *named):
        if not word.known or not word.span or path_key(word) in job.written:
            continue
        # A program may look for its config in a folder of its own.
        absence = (start or surroundings._replace(is_folder_known=False)).absence(word.text)
        if (
            absence
            and not absence.may_start_there
            and (absence.meant or (absence.is_placed and absence.has_like and is_config))
        ):
            yield _not_found("file-not-found/absent", word.text, word.span, absence)


def misspelt_folders(job: JobSpec) -> Problems:
    """Find any argument that would name a file of the project, but for its folder's spelling."""
    words = job.launch.script_words
    given = [job.launch.options.get("hostfile")]
    for before, word in pairwise(words):
        flag, value = word.partition("=") if "=" in word.text else (before, word)
        given += [] if _OUTPUT_FLAG.search(flag.text) else [value]
    for word in filter(None, given):
        is_relative = word.known and "/" in word.text[1:] and not word.text.startswith("/")
        meant = job.surroundings.respelt(word.text) if is_relative else None
        if meant and word.span and path_key(word) not in job.written:
            right = meant if word.span.text == word.text else None
            values = {"path": word.text, "hint": hint(meant)}
            yield warning("file-not-found/absent", word.span, suggest=right, **values)


def _may_write_files(words: Sequence[Word], job: JobSpec) -> bool:
    """Whether an earlier command runs another program of the user's."""
    programs = {word.text for word in words if word.text.endswith(".py") or word.text == "-m"}
    return bool(programs - {job.launch.script})


RULES = (script, inputs, misspelt_folders)
