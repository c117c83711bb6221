"""The rule that compares HfArgumentParser's dataclasses with the flags that a script is given."""

from __future__ import annotations

import ast
import re
from contextlib import suppress

from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.job import JobSpec
from firstfault.launch.python.argument_classes import TRAINING_FIELDS, fields_of
from firstfault.launch.python.statements import parse_python
from firstfault.launch.python.values import Value
from firstfault.launch.rules.arguments import MOST_FLAGS, unknown_flag
from firstfault.launch.rules.problem import Problems, closest_name
from firstfault.model.errors import InputError

_TRAINING_CLASS = r"transformers\.(?:\w+\.)?(?:Seq2Seq)?TrainingArguments"
_CHANGES_FLAGS = re.compile(r"add_argument|sys\.argv *[+.=]|sys\.argv\[.*\] *=[^=]")


def _class_fields(kind: Value, job: JobSpec) -> set[str] | None:
    """The fields of a class that HfArgumentParser is given, or None if some may be unseen."""
    if re.fullmatch(_TRAINING_CLASS, kind.name):
        return set(TRAINING_FIELDS)
    module, _, name = kind.name.rpartition(".")
    source = job.modules.source_of(module) if job.modules and module else None
    nodes: list[ast.stmt] = [kind.definition.node] if kind.definition else []
    if source:
        with suppress(MalformedError, InputError):
            nodes = [n for n in parse_python(source).body if getattr(n, "name", "") == name]
    if len(nodes) != 1 or not isinstance(node := nodes[0], ast.ClassDef):
        return None
    text = source.text if source else job.code
    # A base that is imported under this name from elsewhere, or that is redefined, has more.
    is_stock = not re.search(r"(?m)^from (?!transformers).* import .*TrainingArguments", text)
    bases = [ast.unparse(base).removeprefix("transformers.") for base in node.bases]
    is_stock &= all(f"class {base}" not in text or base == node.name for base in bases)
    if bases and not (
        is_stock and all(re.fullmatch(_TRAINING_CLASS, f"transformers.{b}") for b in bases)
    ):
        return None
    return None if "aliases" in text else {*fields_of(node), *(TRAINING_FIELDS if bases else ())}


def unused_by_dataclasses(job: JobSpec) -> Problems:
    """Find flags that are no field of the dataclasses that HfArgumentParser fills."""
    parses = job.calls_to("parse_args_into_dataclasses")
    if len(parses) != 1 or parses[0].arguments or parses[0].keywords or parses[0].is_caught:
        return
    parse, words = parses[0], job.launch.script_words[1:]
    made = parse.receiver.call if parse.receiver else None
    if not made or not made.name.startswith("transformers.") or not made.arguments:
        return
    if not parse.is_run or _CHANGES_FLAGS.search(job.code):
        return
    kinds = (made.arguments[0].items or {0: made.arguments[0]}).values()
    classes = [_class_fields(kind, job) for kind in kinds]
    if None in classes or any(word.text.endswith((".json", ".yaml")) for word in words[:1]):
        return
    fields = {name for each in classes for name in each or ()}
    names = {*fields, *(f"no_{name}" for name in fields), "help"}
    flags = [word.partition("=")[0] for word in words if re.match(r"--[\w-]+(?:=|$)", word.text)]
    typed = {flag.text[2:].replace("-", "_"): flag for flag in flags}
    unknown = [name for name in typed if not any(each.startswith(name) for each in names)]
    for name in unknown[:MOST_FLAGS]:
        meant = closest_name(name, fields)
        problem = unknown_flag(typed[name], meant and f"--{meant}", parse, job)
        # A newer transformers, or a fork, may have a field unlike any that we know.
        yield problem.at_most_warning() if fields >= TRAINING_FIELDS and not meant else problem


RULES = (unused_by_dataclasses,)
