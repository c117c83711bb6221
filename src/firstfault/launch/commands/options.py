"""Read flags as argparse and getopt do, from words of which some may be unknown."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from firstfault.launch.text import OPTIONAL_FLAGS, Span, Word

_SCRIPT_VARIABLE = re.compile(
    r"(?i)(?:script|program|py(?:thon)?_file|entry(?:point)?)(?:_path|_name)?\W*$|\.py\W+$"
)


class OptionGrammar(NamedTuple):
    """A program's flags, by their names with underscores and no leading dashes."""

    valued: frozenset[str]
    switches: frozenset[str]  # these take a value only after `=`
    aliases: Mapping[str, str] = {}
    abbreviates: bool = True
    dashes: bool = True  # whether `--a-b` means `--a_b`
    valued_prefixes: tuple[str, ...] = ()  # families of flags that each take a value
    is_slurms: bool = False  # it is srun or sbatch, which start any program

    @property
    def names(self) -> frozenset[str]:
        return self.valued | self.switches

    def resolve(self, flag: str) -> str | None:
        """The name that a flag stands for, after aliases and abbreviations, if it has one."""
        name = flag.lstrip("-")
        if not flag.startswith("--"):
            return self.aliases.get(name)
        name = name.replace("-", "_") if self.dashes else name
        names = self.names | {alias for alias in self.aliases if len(alias) > 1}
        if name in names or name.startswith(self.valued_prefixes):
            return self.aliases.get(name, name)
        longer = {self.aliases.get(full, full) for full in names if full.startswith(name)}
        return longer.pop() if self.abbreviates and len(longer) == 1 else None


def word_set(text: str) -> frozenset[str]:
    """The words of `text` as a set, for long lists of names."""
    return frozenset(text.split())


@dataclass
class ParsedOptions:
    """The flags that a program was given, by name. A switch has the value "true"."""

    values: dict[str, Word] = field(default_factory=dict)
    flags: dict[str, Word] = field(default_factory=dict)  # how each was spelled
    unknown: list[Word] = field(default_factory=list)  # flags that the program does not have
    complete: bool = True  # False when there may be more flags than can be seen

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str) -> Word | None:
        return self.values.get(name)

    def text(self, name: str, default: str | None = None) -> str | None:
        """The flag's value if it is known, or `default` if the flag was surely not given."""
        if name in self.values:
            return self.values[name].known
        return default if self.complete else None

    def number(self, name: str, default: int | None = None) -> int | None:
        """Like `text`, for a whole number."""
        if name in self.values:
            return self.values[name].number
        return default if self.complete else None

    def lacks(self, name: str) -> bool:
        """Whether it was surely not given."""
        return self.complete and name not in self.values

    def span(self, name: str) -> Span | None:
        """Where its value was written, or else the flag."""
        words = (self.values.get(name), self.flags.get(name))
        return next((word.span for word in words if word and word.span), None)

    def set(self, name: str, flag: Word, value: Word | None) -> None:
        self.flags[name] = flag
        self.values[name] = Word.of("true", flag.span) if value is None else value


def read_options(words: Sequence[Word], grammar: OptionGrammar) -> tuple[ParsedOptions, list[Word]]:
    """The flags before the first positional word, and the words from that one on."""
    options, rest = ParsedOptions(), list(reversed(words))
    while rest:
        word = rest[-1]
        if word.text == "--":
            rest.pop()
            break
        if word.text == "...":  # what people write for the flags that they leave out
            options.complete = False
            break
        if word.text == OPTIONAL_FLAGS:
            options.complete &= grammar.is_slurms
            rest.pop()
        elif word.starts_unknown and _may_be_value(word):
            # It may be more flags, or the program. Only a later program shows which.
            options.complete = False
            is_python = re.match(r"(?:-u )?-m \w+\.", " ".join(w.text for w in rest[-2:-5:-1]))
            has_later = any(_is_script(later) or _is_program(later) for later in rest[:-1])
            if not has_later or (is_python and grammar.is_slurms):
                break
            rest.pop()
        elif word.text.startswith("-") and len(word.text) > 1:
            _take_flag(rest, grammar, options)
        else:
            break
    return options, rest[::-1]


def _is_script(word: Word) -> bool:
    if word.starts_unknown and word.span and _SCRIPT_VARIABLE.search(word.span.text):
        return True
    return word.text.endswith((".py", ".sh")) and not word.text.startswith("-")


def _take_flag(rest: list[Word], grammar: OptionGrammar, options: ParsedOptions) -> None:
    """Move the next flag and its value from `rest`, which is reversed, into `options`."""
    word = rest.pop()
    flag, value = word.partition("=")
    if not word.text.startswith("--") and len(flag.text) > 2:
        flag, value = word.cut(0, 2), word.cut(2)
        # In `-lK`, a second switch follows the first; in `-K1`, its value does.
        if grammar.resolve(flag.text) in grammar.switches and value.text[0].isalpha():
            rest.append(Word.joined([word.cut(0, 1), value]))
            value = None
    name = grammar.resolve(flag.text) if flag.known else None
    if name is None:
        options.complete = False
        if flag.known:
            options.unknown.append(flag if word.text.startswith("--") else word)
        if value is None and len(rest) > 1 and _may_be_value(rest[-1]):
            rest.pop()
    elif name in grammar.switches or value is not None:
        options.set(name, flag, value)
    elif rest and (" " in rest[-1].text or not rest[-1].text.startswith("--")):
        options.set(name, flag, rest.pop())
    else:
        options.set(name, flag, Word.of(""))


def _may_be_value(word: Word) -> bool:
    """Whether the word after an unknown flag may be its value, and not the program."""
    return not (word.text.startswith("-") or _is_script(word) or _is_program(word))


def _is_program(word: Word) -> bool:
    programs = ("torchrun", "accelerate", "deepspeed", "python", "python3", "bash", "sh")
    return word.text.rpartition("/")[2] in programs


def read_script_options(words: Sequence[Word]) -> ParsedOptions:
    """A script's own flags, read on the assumption that each is `--name [value]`."""
    options = ParsedOptions()
    taken = False
    for word, following in zip(words, [*words[1:], None], strict=False):
        if taken:
            taken = False
        elif word.text.startswith("--"):
            flag, value = word.partition("=")
            if value is None and following and not following.text.startswith("--"):
                value, taken = following, True
            options.set(flag.text[2:].replace("-", "_"), flag, value)
        elif not (options.values and re.fullmatch(r"\w[\w.,+-]*", word.text)):  # a list's value
            options.complete = False  # a variable's worth of flags, or a file of arguments
    return options
