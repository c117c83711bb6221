"""Have bash run a job script's set-up lines, and work out the values that only a shell knows."""

from __future__ import annotations

import os
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from firstfault.check.rehearsal.doubts import NoRehearsalError
from firstfault.check.rehearsal.keeper import run_kept
from firstfault.launch.commands.options import word_set
from firstfault.launch.shell.syntax import tokens
from firstfault.launch.text import SourceText, Span, Word, unknowns_in

# The commands that may run inside `$(...)`. They only print.
_PRINTERS = word_set(
    "cd pwd dirname basename realpath readlink date hostname whoami nproc echo head cut tr"
)
_PRINTING = re.compile(r"\S*(?:conda|mamba) (?:info|shell)\b|git rev-parse\b")
# Redirections that only silence, arithmetic, and the start of an array.
_HARMLESS = re.compile(r"[&\d]?> */dev/null|2>&1|\$\(\((?:[^`$]|\$(?!\())*?\)\)|\A\(")
_OWN_PATH = re.compile(r"\$(?:0|BASH_SOURCE\b|\{(?:0|BASH_SOURCE(?:\[0\])?)\})")
_VALUE, _FAILED = "FIRSTFAULT_VALUE_", "FIRSTFAULT_FAILED_"


class Replayed(NamedTuple):
    """What bash was left with."""

    variables: dict[str, str]
    values: dict[Span, str]  # of the substitutions that it could work out
    failed: list[list[Word]]  # the set-up commands that did not succeed


def replay(
    set_up: Sequence[list[Word]],
    needed: Sequence[Word],
    variables: Mapping[str, str],
    folder: Path,
    scratch: Path,
    deadline: float,
) -> Replayed:
    """Run `set_up` in `folder`, and work out the unknown parts of the `needed` words."""
    numbers: dict[Span, int] = {}
    if not (lines := list(_lines(set_up, needed, numbers))):
        return Replayed({**variables, "PWD": str(folder)}, {}, [])
    dump = scratch / "variables"
    command = ["bash", "-c", "\n".join([*lines, f"env -0 > {shlex.quote(str(dump))}"])]
    log = scratch / "set-up.log"
    status = run_kept(command, variables, folder, log, lambda: time.monotonic() > deadline)
    if status != 0 or not dump.exists():
        ending = "ran out of time" if status is None else "ended the shell"
        raise NoRehearsalError(f"the lines that set up its environment {ending}")
    pairs = (os.fsdecode(each).partition("=") for each in dump.read_bytes().split(b"\0") if each)
    left = {name: value for name, _, value in pairs}
    dump.unlink()
    names = {span: f"{_VALUE}{number}" for span, number in numbers.items()}
    values = {span: left.pop(name) for span, name in names.items() if name in left}
    failed = [words for at, words in enumerate(set_up) if left.pop(f"{_FAILED}{at}", None)]
    return Replayed(left, values, failed)


def _lines(
    set_up: Sequence[list[Word]], needed: Sequence[Word], numbers: dict[Span, int]
) -> Iterator[str]:
    """bash's lines for the set-up and the values. `numbers` gets the number of each value."""

    def evaluate(spans: Iterable[Span]) -> Iterator[str]:
        for span in spans:
            if span not in numbers:
                numbers[span] = len(numbers)
                code = shlex.quote(_evaluation(span))
                yield f'value=$(eval {code}) && export {_VALUE}{numbers[span]}="$value"'

    def quoted(word: Word) -> str:
        return "''" + "".join(
            f'"${{{_VALUE}{numbers.get(origin, "") if origin else ""}?}}"'
            if unknowns_in(char)
            else shlex.quote(char)
            for char, origin in zip(word.text, word.origins, strict=True)
        )

    wanted = list(_unknown_parts(needed))
    for number, words in enumerate(set_up):
        if place := words[0].span:  # `$PWD` is the folder in which the script stood at its line
            yield from evaluate(
                s for s in wanted if s.source is place.source and s.start < place.start
            )
        yield from evaluate(_unknown_parts(words))
        line = " ".join(map(quoted, words))
        yield f"(: {line}) && {line} || export {_FAILED}{number}=1"
    yield from evaluate(wanted)


def _evaluation(span: Span) -> str:
    """Shell code that prints the value of a substitution, or fails."""
    text = "$HOME" if span.text == "~" else span.text
    lines = [*_assignments(text, span.source, span.start), f"value={text}", 'printf %s "$value"']
    script = shlex.quote(str(Path(span.source.name).absolute()))
    # An unset variable may be one of the script's own, and must not pass for empty.
    return f"set -u; script={script}; " + _OWN_PATH.sub("${script}", " && ".join(lines))


def _assignments(text: str, source: SourceText, before: int) -> Iterator[str]:
    """The script's assignments that `text` rests on, or `false` for one that is not plain."""
    for name in dict.fromkeys(re.findall(r"[A-Za-z_]\w*", text)):
        earlier = source.text[:before]
        if not (count := len(re.findall(rf"(?:^|[\s;]){name}\+?=", earlier))):
            continue
        # One that is indented may lie in a branch or a loop.
        found = re.search(rf"(?m)^(?:export +)?({name}=.*)", earlier)
        value = next(tokens(Word.of(found[1]))).text.partition("=")[2] if found else ""
        if found and count == 1 and _only_prints(value):
            yield from _assignments(value, source, found.start())
            yield f"{name}={value}"
        else:
            yield "false"


def _unknown_parts(words: Sequence[Word]) -> Iterator[Span]:
    """The substitutions in the words that bash may work out."""
    for word in (each for each in words if each.known is None):
        for char, origin in zip(word.text, word.origins, strict=True):
            is_substitution = origin and unknowns_in(char) and origin.text[:1] in ("$", "`", "~")
            if origin and is_substitution and _only_prints(origin.text):
                yield origin


def _only_prints(code: str) -> bool:
    """Whether expanding it runs no command with an effect, and needs no argument of the script."""
    text = _HARMLESS.sub("", code)
    commands = re.findall(r"[(|;&`\n]+\s*([^()|;&`\n]*)", text.removesuffix("`"))
    return not re.search(r"[<>]|\$\{?[1-9@*]", text) and all(
        each.partition(" ")[0] in _PRINTERS or _PRINTING.match(each) for each in commands
    )
