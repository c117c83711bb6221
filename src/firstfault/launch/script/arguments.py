"""The values that a script gets from its command line, through argparse or HfArgumentParser."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from firstfault.launch.options import Options
from firstfault.launch.script.values import Call, Script, Value
from firstfault.launch.text import Word

_TRUTH = {"true": True, "yes": True, "false": False}
_CHANGES_ARGUMENTS = re.compile(r"setattr\(|__dict__|set_defaults|vars\(\w+\)(?:\.update|\[)")
_OF_A_MATRIX = re.compile(r"\b(?:q?lora|low.rank|adapter|matri[xc]|svd|powersgd)", re.IGNORECASE)


def declarations(script: Script, parser: Value | None) -> list[Call]:
    made = parser.made_by("ArgumentParser") if parser else None
    found = script.named("add_argument") if made else []
    return [call for call in found if call.receiver and made in set(call.receiver.origins())]


def flags_of(declaration: Call) -> list[str]:
    constants = (argument.constant for argument in declaration.arguments)
    return [text for text in constants if isinstance(text, str) and text.startswith("-")]


def parsed_fields(script: Script, parser: Value | None, given: Options) -> dict[str, Value]:
    """The attributes of `parser.parse_args()` that can be known."""
    may_change = _CHANGES_ARGUMENTS.search(script.source.text)
    fields = {}
    for declaration in declarations(script, parser):
        flags = [flag[2:].replace("-", "_") for flag in flags_of(declaration) if flag[1:2] == "-"]
        name = declaration.constant("dest", flags[0] if flags else ...)
        if "rank" in str(name):
            if _is_rank_of_a_matrix(declaration):
                fields[name] = Value(is_setting=True)
        elif name is not ... and "nargs" not in declaration.keywords and not may_change:
            fields[name] = _parsed(declaration, flags, given)
    return fields


def _is_rank_of_a_matrix(declaration: Call) -> bool:
    """LoRA scripts have a `--rank` too. A process's rank never has a default such as 8."""
    default, words = declaration.constant("default"), str(declaration.constant("help"))
    return (isinstance(default, int) and default > 1) or bool(_OF_A_MATRIX.search(words))


def _parsed(declaration: Call, flags: list[str], given: Options) -> Value:
    action = declaration.constant("action", "store")
    kind = declaration.keywords.get("type")
    convert = {"int": int, "float": float, "str": str}.get(kind.name if kind else "str")
    flag = next((flag for flag in flags if flag in given), None)
    if flag and action in ("store_true", "store_false"):
        return Value.of(action == "store_true", given.span(flag))
    if flag and action == "store" and convert and given.text(flag) is not None:
        with suppress(ValueError):
            return Value.of(convert(given.text(flag)), given.span(flag))
    may_be_given = any(full.startswith(short) for short in given.values for full in flags)
    if may_be_given or not given.complete:
        return Value()
    default = declaration.keywords.get("default")
    if default is None and action in ("store", "store_true", "store_false"):
        return Value.of(None if action == "store" else action == "store_false", declaration.span)
    is_converted = default and isinstance(default.constant, str) and convert is not str
    return Value() if default is None or is_converted else default


def training_arguments(given: Options, *, has_defaults: bool) -> Call:
    """The TrainingArguments that these flags make. A subclass may have other defaults."""
    keywords = {name: _typed(word, given, name) for name, word in given.values.items()}
    return Call(
        "transformers.TrainingArguments",
        "TrainingArguments",
        next(filter(None, (flag.span for flag in given.flags.values())), None),
        keywords=keywords,
        complete=given.complete and has_defaults,
    )


def _typed(word: Word, given: Options, name: str) -> Value:
    value: Any = ... if word.known is None else _TRUTH.get(word.text.lower(), word.text)
    for convert in (float, int) if isinstance(value, str) else ():
        with suppress(ValueError):
            value = convert(word.text)
    return Value.of(value, given.span(name))
