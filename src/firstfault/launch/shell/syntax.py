"""Shell syntax: statements from tree-sitter, and the words of one simple command."""

from __future__ import annotations

import re
import shutil
import subprocess
from collections.abc import Iterator
from functools import cache, lru_cache

import tree_sitter
import tree_sitter_bash

from firstfault.launch.text import SourceText, Span, Word

_PAIRS = {"(": ")", "{": "}", "[": "]", '"': '"', "'": "'", "`": "`"}
_REDIRECT = re.compile(r"(?:\d*|&)(?:<<<|>>|>&|<&|>\||[<>])(?!\()")
IN_ANGLES = r"(?<![<\w$)])<[A-Za-z#](?:[\w .,:/'()|-]*[\w.)])?(?<! \d)>"
_NO_CODE = re.compile(
    r"""(?ms)<<-? *['"]?(\w+).*?^\s*\1$|(?<!\S)#[^\n]*|"(?:\\.|[^"\\])*"|'[^']*'|\(\(.*?\)\)"""
    r"|\\[^\n]"
)


@cache
def _parser() -> tree_sitter.Parser:
    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def parse(text: str) -> tree_sitter.Node:
    """The syntax tree of `text`, with offsets that count characters.

    The parser gets a copy of the same length in which what it misreads is masked, so callers must
    cut words from `text`, and never from the tree.
    """
    lines = []
    for line in re.sub(r"[^\x01-\x7f]", "x", text).split("\n"):
        # The grammar takes an escaped space for white space, and runs on past an empty line.
        line = re.sub(r"\\[\\ \t]", "xx", line)
        # It also misparses what follows `# a comment` in backticks, or a line `A=1 B=2`.
        line = re.sub(r"`#[^`]*`", lambda found: "x" * len(found[0]), line)
        if re.fullmatch(r"""\s*(?:\w+=[^\s"'`()\\;&|]* +)+\w+=[^\s"'`()\\;&|]*\s*""", line):
            line = re.sub(r"(?<=\S) (?= *\w+=)", ";", line)
        continued = line.endswith("\\") and not re.search(r"(?:^|\s)#", line)
        lines.append(f"{line[:-1]}  " if continued else f"{line}\n")
    return _parser().parse("".join(lines).encode()).root_node


def bash_syntax_error(source: SourceText) -> tuple[Span, str] | None:
    """The line and message of a syntax error that bash confirms.

    The grammar alone refuses some valid scripts.
    """
    refusal = _run_bash_parser(source.text) if parse(source.text).has_error else None
    # bash reads as it goes, so it never sees the notes that people keep after the last `exit`.
    end = re.search(r"(?m)^exit\b.*", source.text)
    if not refusal or (end and not _run_bash_parser(source.text[: end.end()])):
        return None
    last = source.text.rstrip().count("\n")
    return source.line_span(min(refusal[0] - 1, last)), refusal[1]


def bare_placeholder(source: SourceText) -> Span | None:
    """The first `<words>` outside quotes, comments and here-documents."""
    code = _NO_CODE.sub(lambda found: "\n" * len(found[0]), source.text)
    found = re.search(IN_ANGLES, code)
    return Span(source, *found.span()) if found else None


def find_in_code(pattern: str, source: SourceText) -> Span | None:
    """The first group of the first match, outside comments, here-documents and literal text."""
    found = re.search(pattern, _code_of(source), re.MULTILINE)
    return Span(source, *found.span(1)) if found else None


@lru_cache(maxsize=8)
def _code_of(source: SourceText) -> str:
    """The text with all that is no code masked, but for the `${...}` in double quotes."""

    def masked(found: re.Match[str]) -> str:
        text = found[0]
        if text[0] == '"' and not re.search(r"['`\\]|\$\(", text):
            return re.sub(r"(\$\{[^\s}]*\})|.", lambda part: part[1] or "x", text, flags=re.DOTALL)
        return (" " if text[0] in "#<" else "x") * len(text)

    return _NO_CODE.sub(masked, source.text)


def _run_bash_parser(text: str) -> tuple[int, str] | None:
    """The line and the message of `bash -n`, which runs nothing."""
    bash = shutil.which("bash")
    if not bash:
        return None
    try:
        done = subprocess.run(
            [bash, "--norc", "-n", "-O", "extglob"],
            input=text,
            encoding="utf-8",
            errors="replace",
            capture_output=True,
            env={"LC_ALL": "C"},
            timeout=10,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    said = re.search(r"line (\d+): (?!warning)(.*)", done.stderr)
    # After an error in `[[ ]]` bash stops reading, and still exits with 0.
    return (int(said[1]), said[2]) if said else None


def end_of_group(text: str, start: int) -> int:
    """The offset after the quote or bracket that closes the one at `start`."""
    awaited, at = [_PAIRS[text[start]]], start + 1
    while awaited and at < len(text):
        char, inside = text[at], awaited[-1]
        if char == inside:
            awaited.pop()
        elif inside == "'":
            pass
        elif char == "\\":
            at += 1
        elif inside == "`":
            pass
        elif char == "$" and text[at + 1 : at + 2] in ("(", "{"):
            at += 1
            awaited.append(_PAIRS[text[at]])
        elif char == "`" or (inside != '"' and char in "\"'("):
            awaited.append(_PAIRS[char])
        elif char == "#" and inside == ")" and text[at - 1].isspace():
            at = max(text.find("\n", at), at)
        at += 1
    return min(at, len(text))


def split_lines(text: Word) -> Iterator[Word]:
    """The commands in `text`. The grammar can join a line of assignments to the next one."""
    start = end = 0
    for first, last in _token_places(text.text):
        if end and re.search(r"(?<!\\)\n", text.text[end:first]):
            yield text.cut(start, end)
            start = first
        end = last
    yield text.cut(start)


def split_command(command: Word) -> tuple[list[Word], list[Word]]:
    """A simple command's words as written, and the files that it redirects output to."""
    words: list[Word] = []
    outputs: list[Word] = []
    operator = ""
    for token in tokens(command):
        if _REDIRECT.fullmatch(token.text):
            operator = token.text
            continue
        if not operator:
            words.append(token)
        elif operator.endswith(">"):
            outputs.append(token)
        operator = ""
    return words, outputs


def tokens(command: Word) -> Iterator[Word]:
    """The words and redirection operators of a simple command, not yet expanded."""
    return (command.cut(*place) for place in _token_places(command.text))


def _token_places(text: str) -> Iterator[tuple[int, int]]:
    """The start and end of each token, without comments."""
    at = 0
    while at < len(text):
        if text[at] in " \t\n" or text.startswith("\\\n", at):
            at += 1
        elif text[at] == "#":
            at = end if (end := text.find("\n", at)) > 0 else len(text)
        else:
            redirect = _REDIRECT.match(text, at)
            end = redirect.end() if redirect else _end_of_word(text, at)
            yield at, end
            at = end


def _end_of_word(text: str, at: int) -> int:
    while at < len(text) and text[at] not in " \t\n":
        if text[at] in "<>" and text[at + 1 : at + 2] != "(":
            break
        if text[at] in "\"'`(":
            at = end_of_group(text, at)
        elif text.startswith(("${", "$["), at):
            at = end_of_group(text, at + 1)
        else:
            at += 2 if text[at] == "\\" else 1
    return min(at, len(text))
