"""Rules that compare a script's argparse parser with the arguments that it is given."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.job import JobSpec
from firstfault.launch.python.libraries import flags_of
from firstfault.launch.python.statements import read_script
from firstfault.launch.python.values import Call, TrainingScript
from firstfault.launch.rules.problem import LintProblem, Problems, closest_name, error, note
from firstfault.launch.text import Word, split_at_unknowns
from firstfault.model.errors import InputError

_DEEPSPEED_FLAGS = {"deepspeed": 0, "deepscale": 0, "deepspeed_config": 1, "deepscale_config": 1}
_SWITCHES = ("store_true", "store_false", "store_const", "append_const", "count", "version", "help")
_PLAIN_KEYWORDS = {"prog", "description", "usage", "epilog", "formatter_class", "add_help"}
_USES_ARGV = re.compile(r"len\(sys\.argv|import .*\bargv|sys\.argv(?!\)|\[0\]|\[1:\]\))")
_CHANGES_PARSER = re.compile(r"add_subparsers|\.register\(|_actions\b")
_MANY = re.compile(r"(?i)[@*]|args|opt|flags|extra")
MOST_FLAGS = 3  # reported for one launch


class ScriptParser(NamedTuple):
    """A script's one `parse_args` call, and the `add_argument` calls on its parser."""

    made: Call  # to ArgumentParser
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


def _parse_call(script: TrainingScript) -> Call | None:
    """The script's one call that parses the command line."""
    calls = script.calls_to("parse_args", "parse_known_args")
    parses = list(filter(_reads_command_line, calls))
    return parses[0] if len({call.span for call in parses}) == 1 else None


def _additions(script: TrainingScript, made: Call, code: str) -> tuple[list[Call], set[str], bool]:
    """The declarations on the parser `made`, the functions that get it, and whether that is all.

    `code` is the part of the script in which the parser can be reached.
    """
    declared = [
        call
        for call in script.calls_to("add_argument")
        if call.receiver and made in set(call.receiver.origins())
    ]
    takers = {
        call.name
        for call in script.calls
        for value in (*call.arguments, *call.keywords.values())
        if made in set(value.origins())
    }
    is_whole = takers <= {"deepspeed.add_config_arguments"} and not script.is_partial
    # Calls in a comprehension or a lambda are not followed.
    written = re.findall(r"(?m)^[^#\n]*\.add_argument\b", code)
    is_whole &= len(written) == len({call.span for call in declared})
    is_whole &= all(c.complete and ... not in (a.constant for a in c.arguments) for c in declared)
    return declared, takers, is_whole and not _USES_ARGV.search(code)


def _is_plain(made: Call) -> bool:
    return made.name == "argparse.ArgumentParser" and "parents" not in made.keywords


def _parser_of(script: TrainingScript) -> ScriptParser | None:
    parse = _parse_call(script)
    made = parse.receiver.made_by("ArgumentParser") if parse and parse.receiver else None
    if not parse or not made or made.bases:
        return None
    declared, takers, is_whole = _additions(script, made, script.source.text)
    is_whole &= _is_plain(made) and len(declared) == len(script.calls_to("add_argument"))
    return ScriptParser(made, parse, declared, is_whole, bool(takers))


def _imported_parser(job: JobSpec) -> ScriptParser | None:
    """The parser of a function in one of the user's modules, which the script surely calls."""
    for call in job.calls if job.modules and not _USES_ARGV.search(job.code) else ():
        is_bare = call.is_imported and call.surely_runs and not (call.arguments or call.keywords)
        module = call.name.rpartition(".")[0]
        source = job.modules.source_of(module) if job.modules and is_bare else None
        if source and job.script and "ArgumentParser(" in source.text:
            with suppress(MalformedError, InputError):
                script = read_script(source, then_call=call.method)
                found = _parser_of(script)
                if found and found.parse.surely_runs:
                    return found
                if found := _returned_parser(job.script, call, script):
                    return found
    return None


def _returned_parser(
    script: TrainingScript, call: Call, module: TrainingScript
) -> ScriptParser | None:
    """The parser that the script gets from `call` into `module`, may add to, and then uses."""
    parse = _parse_call(script)
    if not parse or not parse.receiver or parse.receiver.call is not call:
        return None
    made = module.result.call if module.result else None
    body = next((span for span, name in module.functions if name == call.method), None)
    if not made or not made.span or not body or not body.start < made.span.start < body.end:
        return None
    if not _is_plain(made) or _CHANGES_PARSER.search(body.text):
        return None
    first, takers, is_whole = _additions(module, made, body.text)
    more, more_takers, is_more_whole = _additions(script, call, script.source.text)
    has_deepspeed_flags = bool(takers | more_takers)
    return ScriptParser(made, parse, first + more, is_whole and is_more_whole, has_deepspeed_flags)


def local_rank_flag(job: JobSpec) -> Problems:
    """Find a `--local-rank` that the launcher passes and the script lacks, or the reverse."""
    launch = job.launch
    found = _parser_of(job.script) if job.script and launch.has_launcher else None
    if not found:
        return
    _, parse, declared, is_whole, _ = found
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
            if passed == "--local-rank" and _may_have_old_torch(job):
                yield note(wording, *spans, suggest=right)
            else:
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


def _may_have_old_torch(job: JobSpec) -> bool:
    """Whether the job is meant for a PyTorch before 2.0, which needs Python 3.8."""
    project, script = job.surroundings.project, job.script
    if re.search(r"python3\.[5-7]$", job.launch.python or ""):
        return True
    return bool(project and script and project.asks_for_old_torch(Path(script.source.name)))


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
    made = found.made
    if not made.complete or made.keywords.keys() - _PLAIN_KEYWORDS - {"allow_abbrev"}:
        return None
    abbreviates = made.constant("allow_abbrev", True) is not False
    parser = _Parser(add_help=False, allow_abbrev=abbreviates, conflict_handler="resolve")
    for name, takes in _DEEPSPEED_FLAGS.items() if found.has_deepspeed_flags else ():
        parser.add_argument(f"--{name}", action="store" if takes else "store_true")
    for call in {call.span: call for call in found.declared}.values():
        action, nargs = call.constant("action", "store"), call.constant("nargs", None)
        named = call.keywords.get("nargs")
        nargs = argparse.REMAINDER if named and named.name == "argparse.REMAINDER" else nargs
        # Another branch may declare it otherwise, and a variable may hold several values.
        nargs = "*" if type(nargs) is int and nargs > 1 else nargs
        convert = _converter(call) if call.surely_runs else str
        settings: dict[str, Any] = {"nargs": nargs, "type": convert}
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
    """Whether an unknown word follows no flag, or is named like a list of arguments."""
    before = [Word.of(""), *words]
    return any(
        word.starts_unknown
        and (
            not re.fullmatch(r"--?[A-Za-z][\w-]*", flag.text)
            or (word.span and _MANY.search(word.span.text))
        )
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
    if _CHANGES_PARSER.search(job.code):
        return
    parser = _rebuilt(found, sees_all=launch.options.complete and not _may_be_flags(words))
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
    flags = [flag for flag in flags if flag.text not in known]  # after `--`, its own are left too
    for flag in flags[:MOST_FLAGS]:
        yield unknown_flag(flag, closest_name(flag.text, known), found.parse, job)
    stray = [word for word in left if word.text.strip()]
    if stray and not flags and all(word.known is not None for word in words):
        yield _refused(stray[-1], f"no argument takes {stray[-1].text!r}", found.parse, job)


def _refused(word: Word, message: str, parse: Call, job: JobSpec) -> LintProblem:
    spans = word.span, parse.span
    return error("bad-argument/refused", *spans, certain=job.is_script_sure, message=message)


def unknown_flag(flag: Word, meant: str | None, parse: Call, job: JobSpec) -> LintProblem:
    """The problem of a flag that the parser in the call `parse` does not have."""
    values = {"flag": flag.text, "script": parse.span and parse.span.source.name}
    wording, is_wrong = "bad-argument/not-in-script", job.is_script_sure
    return error(wording, flag.span, parse.span, suggest=meant, certain=is_wrong, **values)


RULES = (local_rank_flag, refused_arguments)
