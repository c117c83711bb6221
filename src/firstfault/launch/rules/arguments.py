"""Rules that compare a script's argparse parser with the arguments that it is given."""

from __future__ import annotations

import argparse
import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.job import JobSpec
from firstfault.launch.python.argument_classes import TRAINING_FIELDS, fields_of
from firstfault.launch.python.libraries import declarations, flags_of
from firstfault.launch.python.statements import parse_python, read_script
from firstfault.launch.python.values import Call, TrainingScript, Value
from firstfault.launch.rules.problem import LintProblem, Problems, closest_name, error
from firstfault.launch.text import Word, split_at_unknowns
from firstfault.model.errors import InputError

_DEEPSPEED_FLAGS = {"deepspeed": 0, "deepscale": 0, "deepspeed_config": 1, "deepscale_config": 1}
_SWITCHES = ("store_true", "store_false", "store_const", "append_const", "count", "version", "help")
_TRAINING_CLASS = r"transformers\.(?:\w+\.)?(?:Seq2Seq)?TrainingArguments"
_PLAIN_KEYWORDS = {"prog", "description", "usage", "epilog", "formatter_class", "add_help"}
_USES_ARGV = re.compile(r"len\(sys\.argv|import .*\bargv|sys\.argv(?!\)|\[0\]|\[1:\]\))")
_MOST_FLAGS = 3  # reported for one launch


class ScriptParser(NamedTuple):
    """A script's one `parse_args` call, and the `add_argument` calls on its parser."""

    parse: Call
    declared: list[Call]
    is_whole: bool  # the parser has no other arguments, and reads the command line as it stands
    has_deepspeed_flags: bool


def _reads_command_line(parse: Call) -> bool:
    given = parse.argument("args", 0)
    return (
        not given
        or given.constant is None
        or bool(given.span and given.span.text == "sys.argv[1:]")
    )


def _parser_of(script: TrainingScript) -> ScriptParser | None:
    parses = [
        c for c in script.calls_to("parse_args", "parse_known_args") if _reads_command_line(c)
    ]
    made = parses[0].receiver.made_by("ArgumentParser") if parses and parses[0].receiver else None
    if len({call.span for call in parses}) != 1 or not made or made.bases:
        return None
    declared = declarations(script, parses[0].receiver)
    takers = {
        call.name
        for call in script.calls
        for value in (*call.arguments, *call.keywords.values())
        if made in set(value.origins())
    }
    is_whole = takers <= {"deepspeed.add_config_arguments"} and not script.is_partial
    is_whole &= made.name == "argparse.ArgumentParser" and "parents" not in made.keywords
    is_whole &= len(declared) == len(script.calls_to("add_argument"))
    # Calls in a comprehension or a lambda are not followed.
    written = re.findall(r"(?m)^[^#\n]*\.add_argument\b", script.source.text)
    is_whole &= len(written) == len({call.span for call in declared})
    is_whole &= all(c.complete and ... not in (a.constant for a in c.arguments) for c in declared)
    is_whole &= not _USES_ARGV.search(script.source.text)
    return ScriptParser(parses[0], declared, is_whole, bool(takers))


def _imported_parser(job: JobSpec) -> ScriptParser | None:
    """The parser of a function in one of the user's modules, which the script surely calls."""
    for call in job.calls if job.modules and not _USES_ARGV.search(job.code) else ():
        is_bare = call.is_imported and call.surely_runs and not (call.arguments or call.keywords)
        module = call.name.rpartition(".")[0]
        source = job.modules.source_of(module) if job.modules and is_bare else None
        if source and ".parse_args()" in source.text:
            with suppress(MalformedError, InputError):
                script = read_script(source, then_call=call.method)
                found = _parser_of(script)
                if found and found.parse.surely_runs:
                    return found
    return None


def local_rank_flag(job: JobSpec) -> Problems:
    """Find a `--local-rank` that the launcher passes and the script lacks, or the reverse."""
    launch = job.launch
    found = _parser_of(job.script) if job.script and launch.has_launcher else None
    if not found:
        return
    parse, declared, is_whole, _ = found
    own = next((c for c in declared if {"--local_rank", "--local-rank"} & {*flags_of(c)}), None)
    passed = wording = ""
    if launch.launcher == "torch.distributed.launch" and launch.options.lacks("use_env"):
        passed, wording = "--local-rank", "local-rank-argument/legacy-launcher"
    elif launch.launcher == "deepspeed" and launch.options.lacks("no_local_rank"):
        passed, wording = "--local_rank", "local-rank-argument/deepspeed"
    if passed and (own or is_whole) and not any(passed in flags_of(call) for call in declared):
        is_strict = parse.method == "parse_args"
        if is_strict or (own and "LOCAL_RANK" not in job.code):
            spans = own.arguments[0].span if own else parse.span, launch.span
            right = '"--local-rank", "--local_rank"' if own and len(own.arguments) == 1 else None
            is_wrong = is_strict and is_whole and parse.surely_runs
            yield error(wording, *spans, suggest=right, certain=is_wrong)
    elif launch.launcher == "torchrun" and own and job.shares_node is not False:
        is_given = any("local" in word.text and "rank" in word.text for word in launch.script_words)
        is_required = own.constant("required", False) is True
        uses_it = re.search(r"(?:set_device|\.to|\.cuda)\(\w+\.local_rank\)", job.code)
        may_set_it = re.search(r"LOCAL_RANK|\.local_rank *=[^=]", job.code)
        is_needed = is_required or (
            uses_it and not may_set_it and not job.other_code_may("LOCAL_RANK|local_rank *=")
        )
        if is_needed and not is_given:
            yield error("local-rank-argument/torchrun", own.span, launch.span, certain=is_required)


class _RefusedError(Exception):
    """argparse's message on a command line."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _RefusedError(message)


def _converter(declaration: Call) -> Callable[[str], str]:
    """A `type` that refuses what the declared type and choices surely would."""
    kind, listed = declaration.keywords.get("type"), declaration.keywords.get("choices")
    convert = {"int": int, "float": float, "str": str}.get(kind.name if kind else "str")
    choices = [item.constant for item in (listed.items or {}).values()] if listed else []
    is_listed = listed and listed.is_list and choices and ... not in choices

    def check(text: str) -> str:
        if convert and Word.of(text).known is not None:
            try:
                value = convert(text)
            except ValueError:
                raise argparse.ArgumentTypeError(f"{text!r} is no {convert.__name__}") from None
            if is_listed and value not in choices:
                raise argparse.ArgumentTypeError(f"{text!r} is not one of {choices}")
        return text

    return check


def _rebuilt(found: ScriptParser, *, sees_all: bool) -> _Parser | None:
    """A parser that refuses no more than the script's, or None if that cannot be made."""
    made = found.parse.receiver.made_by("ArgumentParser") if found.parse.receiver else None
    if not made or not made.complete or made.keywords.keys() - _PLAIN_KEYWORDS - {"allow_abbrev"}:
        return None
    abbreviates = made.constant("allow_abbrev", True) is not False
    parser = _Parser(add_help=False, allow_abbrev=abbreviates, conflict_handler="resolve")
    for name, takes in _DEEPSPEED_FLAGS.items() if found.has_deepspeed_flags else ():
        parser.add_argument(f"--{name}", action="store" if takes else "store_true")
    for call in {call.span: call for call in found.declared}.values():
        action, nargs = call.constant("action", "store"), call.constant("nargs", None)
        named = call.keywords.get("nargs")
        nargs = argparse.REMAINDER if named and named.name == "argparse.REMAINDER" else nargs
        settings: dict[str, Any] = {"nargs": nargs, "type": _converter(call)}
        if action in _SWITCHES:
            settings = {"action": "store_true"}
        elif action is ... and call.keywords["action"].name.endswith(".BooleanOptionalAction"):
            settings = {"action": argparse.BooleanOptionalAction}
        elif action is ... or nargs is ...:
            settings = {"nargs": "*"}
        is_required = sees_all and call.surely_runs
        if flags_of(call):
            is_passed = any(re.fullmatch("--local.rank", flag) for flag in flags_of(call))
            is_required &= call.constant("required", False) is True and not is_passed
            settings["required"] = is_required
        elif not is_required and nargs != argparse.REMAINDER:
            settings = {"nargs": "*"}
        try:
            parser.add_argument(*(each.constant for each in call.arguments), **settings)
        except (TypeError, ValueError, IndexError):
            return None
    return parser


def _may_be_flags(words: Sequence[Word]) -> bool:
    """Whether an unknown word stands where it is not the value of a flag."""
    before = [Word.of(""), *words]
    return any(
        word.known is None
        and not re.match(r"--[\w-]+=", word.text)
        and not re.fullmatch(r"--?[A-Za-z][\w-]*", flag.text)
        for flag, word in zip(before, words, strict=False)
    )


def refused_arguments(job: JobSpec) -> Problems:
    """Find arguments that the script's parser refuses, by giving them to a copy of it."""
    launch, words = job.launch, job.launch.script_words[1:]
    if not job.script or not launch.script_words or {"-h", "--help"} & {w.text for w in words}:
        return
    has_own = job.calls_to("ArgumentParser")
    found = _parser_of(job.script) if has_own else _imported_parser(job)
    if not found or not found.is_whole or not found.parse.surely_runs:
        return
    if re.search(r"add_subparsers|\.register\(|_actions\b", job.code):
        return
    sees_all = not _may_be_flags(words) and launch.options.complete
    sees_all &= not any(word.starts_unknown and _is_many(word) for word in words)
    parser = _rebuilt(found, sees_all=sees_all)
    if not parser:
        return
    try:
        _, extra = parser.parse_known_args([word.text for word in words])
    except _RefusedError as refusal:
        message = "...".join(split_at_unknowns(str(refusal)))
        named = (w for w in words if re.search(rf"(?<![\w-]){re.escape(w.text)}[:/ ]", message))
        place = next((word for word in named if word.text.startswith("-")), launch.script_words[0])
        yield _refused(place, message, found.parse, job)
        return
    left = [w for w in words if w.text in extra and found.parse.method == "parse_args"]
    known = [flag for call in found.declared for flag in flags_of(call)]
    flags = [
        word.partition("=")[0] for word in left if re.match(r"--?[A-Za-z][\w.-]*(?:=|$)", word.text)
    ]
    for flag in flags[:_MOST_FLAGS]:
        yield _unknown_flag(flag, closest_name(flag.text, known), found.parse, job)
    stray = [word for word in left if word.text.strip()]
    if stray and not flags and all(word.known is not None for word in words):
        yield _refused(stray[-1], f"no argument takes {stray[-1].text!r}", found.parse, job)


def _refused(word: Word, message: str, parse: Call, job: JobSpec) -> LintProblem:
    spans = word.span, parse.span
    return error("bad-argument/refused", *spans, certain=job.is_script_sure, message=message)


def _unknown_flag(flag: Word, meant: str | None, parse: Call, job: JobSpec) -> LintProblem:
    spans, values = (
        (flag.span, parse.span),
        {"flag": flag.text, "script": parse.span and parse.span.source.name},
    )
    return error(
        "bad-argument/not-in-script", *spans, suggest=meant, certain=job.is_script_sure, **values
    )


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
    if not parse.is_run or re.search(
        r"add_argument|sys\.argv *[+.=]|sys\.argv\[.*\] *=[^=]", job.code
    ):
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
    for name in unknown[:_MOST_FLAGS]:
        meant = closest_name(name, fields)
        problem = _unknown_flag(typed[name], meant and f"--{meant}", parse, job)
        # A newer transformers, or a fork, may have a field unlike any that we know.
        yield problem.at_most_warning() if fields >= TRAINING_FIELDS and not meant else problem


def _is_many(word: Word) -> bool:
    """Whether an unknown word is written as a list of arguments."""
    return bool(word.span and re.search(r"(?i)[@*]|args|opt|flags|extra", word.span.text))


RULES = (local_rank_flag, refused_arguments, unused_by_dataclasses)
