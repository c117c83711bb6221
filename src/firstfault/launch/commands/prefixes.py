"""Finds a launch behind words that lint does not know, and says why a command was not read."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from firstfault.launch.commands.launch import Launch, Wrapper
from firstfault.launch.commands.options import ParsedOptions, word_set
from firstfault.launch.commands.reader import launcher_of
from firstfault.launch.commands.wrappers import (
    MULTI_NODE_WRAPPERS,
    UNKNOWN_WRAPPER,
    UnwrappedCommand,
    program_name,
    start_of_command,
    starts_shell,
    unwrap,
)
from firstfault.launch.text import OPTIONAL_FLAGS, UNKNOWN, Word

# These take a command for text or for a file's name, and never run it.
_STARTS_NOTHING = re.compile(
    r"echo|printf|cat|tee|sed|awk|e?grep|p?kill\w*|pgrep|which|type|hash|alias|trap|man|ls|cp|mv|ln"
    r"|rm|chmod|git|pip[\d.]*|apt\S*|module|ml|pytest|\w*(?:log|print|info|warn|error|usage|die)\w*"
)
_OTHER_LAUNCHERS = word_set(
    """axolotl colossalai composer fabric horovodrun lightning litgpt llamafactory-cli nemo
    swift torchx trl tune xtuner"""
)
_LAUNCH_IN_TEXT = re.compile(
    r"(?:^|[\s/])(?:torchrun|accelerate launch|deepspeed|torch\.distributed\.(?:run|launch)) +-"
)
_PROGRAM = r"(?:\S*/)?(torchrun|deepspeed|accelerate|python[\d.]*|srun)"
# `${PYTHON:-python3}`, `$(which torchrun)`, and `$PYTHON_BIN` or `$TORCHRUN`.
_STANDS_FOR = re.compile(
    rf"""\$\{{\w+:?[-=]"?{_PROGRAM}"?\}}|(?:\$\(|`)(?:which|command -v) {_PROGRAM}[)`]"""
    r"|\$\{?(python|torchrun)\d?(?:_?(?:bin|exe|exec|executable|path))?\}?",
    re.IGNORECASE,
)
_CHOOSES_LAUNCHER = re.compile(r"--[\w-]*(?:launcher|backend|strategy|engine|framework|mode|type)")


def unwrap_any(words: Sequence[Word], environment: Mapping[str, Word]) -> UnwrappedCommand:
    """Like `unwrap`, but it also takes off any unknown program that a whole launch follows."""
    wrappers: list[Wrapper] = []
    words = [_program_for(word) for word in words]
    while True:
        more, environment, rest = unwrap(words, environment)
        wrappers += more
        if rest and rest[0].text.endswith(".py"):
            # In `srun $LAUNCHER train.py`, the variable is the program, and no flag of srun's.
            rest = [*[word for word in words[: -len(rest)] if word.text == UNKNOWN][-1:], *rest]
        is_known = not rest or launcher_of(rest) != "other" or starts_shell(rest[0])
        start = None if is_known else start_of_launch(rest)
        if start is None:
            # What has no bearing on srun may have any on the program.
            rest = [word._replace(text=word.text.replace(OPTIONAL_FLAGS, UNKNOWN)) for word in rest]
            return UnwrappedCommand(tuple(wrappers), environment, rest)
        wrappers.append(unknown_wrapper(rest[0]))
        words = rest[start:]


def unknown_wrapper(program: Word) -> Wrapper:
    return Wrapper(UNKNOWN_WRAPPER, ParsedOptions(), program.span)


def _program_for(word: Word) -> Word:
    """The program that a variable stands for, by its default or its name, or else `word`."""
    found = _STANDS_FOR.fullmatch(word.span.text) if word.text == UNKNOWN and word.span else None
    name = found and next(filter(None, found.groups())).lower()
    return Word.of(f"{UNKNOWN}/{name}", word.span) if name else word


def start_of_launch(words: Sequence[Word]) -> int | None:
    """The index at which a launch begins among the arguments of an unknown program."""
    if _STARTS_NOTHING.fullmatch(program_name(words[0])):
        return None
    start = start_of_command(program_name(words[0]), words)
    if start is None or _CHOOSES_LAUNCHER.fullmatch(words[start - 1].text):
        return None
    has_target = any(
        word.starts_unknown
        or word.text.endswith((".py", ".sh"))
        or re.fullmatch(r"-l?[mc]", word.text)
        for word in words[start + 1 :]
    )
    return start if has_target and not words[start].text.endswith(".py") else None


def launch_in_string(words: Sequence[Word]) -> Word | None:
    """The argument that is a whole launch, as in `ssh HOST "torchrun ..."`."""
    is_program = words and not _STARTS_NOTHING.fullmatch(program_name(words[0]))
    return next((word for word in words[1:] if is_program and holds_launch([word])), None)


def why_partly_read(launch: Launch) -> str | None:
    """What keeps the rules from judging the whole of a launch, if anything does."""
    if (wrapper := launch.wrapper(UNKNOWN_WRAPPER)) and wrapper.span:
        return f"lint does not know what {wrapper.span.text} does to the launch"
    if not launch.has_launcher:
        is_passed_on = holds_launch(launch.script_words[1:])
        return "lint does not know what the script does to the launch" if is_passed_on else None
    options = launch.options
    is_unseen = launch.has_unseen_flags if launch.launcher == "accelerate" else not options.complete
    if is_unseen and not options.unknown:
        return f"some arguments of {launch.launcher} are known only when the job runs"
    return None


def why_unread(unwrapped: UnwrappedCommand) -> str | None:
    """Why a command may start a launch that lint cannot see, or None if it hardly does."""
    words = unwrapped.command
    name = program_name(words[0]) if words else ""
    if not words or _STARTS_NOTHING.fullmatch(name):
        return None
    at = 1 if name in ("exec", "time", "nohup") and words[1:] else 0
    if Word.of(program_name(words[at])).known is None:
        # `eval "$(conda shell.bash hook)"` only sets up the shell.
        is_setup = (span := words[at].span) and re.match(r"\$\(|`", span.text) and not words[1:]
        return None if is_setup else "its command is known only when the job runs"
    is_spread = any(wrapper.name in MULTI_NODE_WRAPPERS for wrapper in unwrapped.wrappers)
    is_spread &= "/" in words[0].text
    if name in _OTHER_LAUNCHERS or is_spread or holds_launch(words[1:]):
        return f"lint does not know what {name} starts"
    return None


def holds_launch(arguments: Sequence[Word]) -> bool:
    """Whether a program is handed a launcher's command, as one argument or as several."""
    kept = (
        word.text
        for before, word in zip([Word.of(""), *arguments], arguments, strict=False)
        if not _CHOOSES_LAUNCHER.fullmatch(before.text)
    )
    text = " ".join(kept)
    return bool(_LAUNCH_IN_TEXT.search(text)) and ".py" in text and "install " not in text
