"""The shell's own commands, as far as they change its variables or decide a branch."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from firstfault.launch.shell.expansion import arithmetic, expand, expand_whole
from firstfault.launch.shell.scope import Scope
from firstfault.launch.shell.syntax import tokens
from firstfault.launch.text import BATCH_NODE_ID, UNKNOWN, Word

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=", re.ASCII)
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


def assign(written: Word, scope: Scope) -> str:
    """Carry out `NAME=value`, and give the name."""
    found = ASSIGNMENT.match(written.text)
    if not found:
        return written.text
    name, index, appends = found.groups()
    right, before = written.cut(found.end()), scope.get(name)
    if index:
        scope.forget([name])
    elif right.text.startswith("("):
        kept = (before if isinstance(before, list) else [before]) if appends else []
        scope.set(
            name, kept + [w for each in tokens(right.cut(1, -1)) for w in expand(each, scope)]
        )
    else:
        value = expand_whole(right, scope)
        if appends:
            value = Word.joined([before, value]) if isinstance(before, Word) else Word.of(UNKNOWN)
        scope.set(name, value)
    return name


def declare(keyword: str, written: Sequence[Word], scope: Scope) -> None:
    flags = "".join(word.text for word in written if word.text.startswith("-"))
    for word in written:
        if word.text.startswith("-"):
            continue
        if not ASSIGNMENT.match(word.text):  # export "NAME=value"
            word = expand_whole(word, scope)
            name, value = word.partition("=")
            if value is not None:
                scope.set(name.text, value)
            word = name
        variable = assign(word, scope)
        if set(flags) & set("inAlu"):
            scope.forget([variable])
        if keyword == "export" or "x" in flags:
            scope.exported.add(variable)


def run_builtin(name: str, arguments: Sequence[Word], scope: Scope) -> bool:
    """Whether `name` is one of those that are carried out here."""
    texts = [word.text for word in arguments]
    if name == "unset":
        for variable in texts if "-f" not in texts else ():
            scope.variables[variable] = Word.of("")
            scope.exported.discard(variable)
    elif name in ("read", "mapfile", "readarray", "getopts") or (
        name == "printf" and "-v" in texts
    ):
        scope.forget(text for text in texts if text.isidentifier())
    elif name == "let":
        for word in arguments:
            calculate(word, scope)
    elif name == "shift":
        known = scope.arguments is not None and not texts
        scope.arguments = scope.arguments[1:] if known and scope.arguments else None
    elif name == "set":
        if any(re.fullmatch(r"-\w*a\w*|allexport", text) for text in texts):
            scope.exports_all = True
        if "--" in texts:
            scope.arguments = list(arguments[texts.index("--") + 1 :])
    elif name in ("cd", "pushd") and arguments:
        scope.folders = _after_cd(arguments[-1], scope.folders)
    elif name in ("exit", "return", "break", "continue"):
        scope.ended = True
    else:
        return False
    return True


def files_changed(name: str, arguments: Sequence[Word]) -> Sequence[Word]:
    """The arguments that may name a file which the command writes."""
    in_place = any(re.match(r"-[A-Za-z]{0,2}i|--in-?place", word.text) for word in arguments)
    if name == "tee" or (name in ("sed", "perl", "yq") and in_place):
        return arguments
    return arguments[-1:] if name in ("cp", "mv", "ln") else ()


def _after_cd(target: Word, folders: tuple[Path, ...]) -> tuple[Path, ...]:
    """A folder that this machine lacks is most likely the cluster's copy of the one we are in."""
    moved = (folder / target.text for folder in folders if target.known)
    return tuple(dict.fromkeys(filter(os.path.isdir, moved))) or folders


def calculate(written: Word, scope: Scope) -> None:
    """The assignments of `((written))`."""
    simple = re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=([^=,]*)", written.text)
    if simple:
        scope.set(simple[1], arithmetic(written.cut(simple.start(2)), scope))
    else:
        scope.forget(assigned_in(written.text.replace(" ", "")))


def assigned_in(text: str) -> set[str]:
    """Every name that a stretch of script may set. Too many does no harm."""
    pattern = r"\b([A-Za-z_]\w*)(?:(?:\[[^]\n]{0,80}\])?[-+*/:]?=(?!=)|\+\+|--)|(?:\+\+|\(--)(\w+)"
    return {before or after for before, after in re.findall(pattern, text)}


def decide(written: Sequence[Word], scope: Scope) -> bool | None:
    """The result of a test with these operands. None where only the running job can tell."""
    if written and written[0].text == "!":
        result = decide(written[1:], scope)
        return None if result is None else not result
    words = [expand_whole(word, scope) for word in written]
    values = [Word.of(word.text.replace(BATCH_NODE_ID, "0")) for word in words]
    if not values or any(value.known is None for value in values):
        return None
    texts = [value.text for value in values]
    if len(texts) == 1 or (len(texts) == 2 and texts[0] in ("-n", "-z")):
        return bool(texts[-1]) != (len(texts) == 2 and texts[0] == "-z")
    if len(texts) != 3:
        return None
    if texts[1] in ("=", "==", "!=") and not set(texts[2]) & set("*?[("):
        return (texts[0] == texts[2]) != (texts[1] == "!=")
    left, right = values[0].number, values[2].number
    if texts[1] in _NUMERIC and left is not None and right is not None:
        return _NUMERIC[texts[1]](left, right)
    return None
