"""A shell's variables, and the expansion of a word as written into the arguments that it gives."""

from __future__ import annotations

import ast
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from firstfault.launch.commands.launch import Wrapper
from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.commands.schedulers import TASK_RANKS, counted_lines
from firstfault.launch.shell.syntax import end_of_group, tokens
from firstfault.launch.text import (
    BATCH_NODE_ID,
    OPTIONAL_FLAGS,
    PER_NODE,
    PROBABLY_EMPTY,
    RANDOM_VALUE,
    UNKNOWN,
    Span,
    Word,
    unknowns_in,
)

# A batch shell runs once, on the first node; a task shell runs on every node.
_Role = Literal["batch", "task", "unknown"]
# Whether `folders` is the working directory, holds guesses at it, or was left by a `cd`.
Whereabouts = Literal["known", "guessed", "lost"]
ShellValue = Word | list[Word]
LONGEST_VALUE = 20_000
_NODE_IDS = ("SLURM_NODEID", "SLURM_PROCID", "PBS_NODENUM", "PBS_VNODENUM")
OF_EACH_TASK = (*_NODE_IDS, "SLURM_LOCALID", "HOSTNAME", "SLURMD_NODENAME", *TASK_RANKS)
_NAME = re.compile(r"[A-Za-z_]\w*|[0-9@*#?$!-]", re.ASCII)
_PARAMETER = re.compile(r"(#?)([A-Za-z_]\w*|\d+|[@*])(?:\[([^]]*)\])?(:?[-=+?]|\Z)", re.ASCII)
_RANDOM = re.compile(r"\s*(?:shuf\b|uuidgen\b|date +['\"]?\+\S*%[sSN])|.*\bRANDOM\b")
_OPTIONAL_FLAGS = re.compile(
    r"\s*(?:(?:--(?![\w-]*(?:node|task|gpu|gres|het|relative|multi|export|chdir|kill))[\w-]+"
    r"(?:=\S*|\s+[^-\s]\S*)?|-[luv])(?:\s+|\Z))*"
)
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),  # the shell rounds towards zero
    ast.Mod: lambda left, right: left - right * int(left / right),
}


@dataclass
class ShellState:
    """What is known of a shell at one point of a script.

    A variable that the script never set may be inherited, so it is unknown and not empty.
    """

    folders: tuple[Path, ...]
    variables: dict[str, ShellValue] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: list[Word] | None = None
    role: _Role = "unknown"
    wrappers: tuple[Wrapper, ...] = ()  # what started this shell
    allocation: ParsedOptions | None = None
    exports_all: bool = False
    in_background: bool = False
    on_some_tasks: bool = False  # past a test that only some of srun's tasks may pass
    ended: bool = False
    script: Path | None = None  # the file that is running, if its path is what `$0` gives
    whereabouts: Whereabouts = "guessed"
    pushed: tuple[tuple[tuple[Path, ...], Whereabouts], ...] = ()  # what each `popd` returns to
    tested: set[str] = field(default_factory=set)  # file names; all shells of a trace share it
    has_unseen_variables: bool = False  # code that could not be read may have exported any

    def copy(self) -> ShellState:
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    def get(self, name: str) -> ShellValue:
        """The value of a variable or parameter, or the marker for what is known of it."""
        if name in self.variables:
            return self.variables[name]
        if name.isdecimal() and name != "0" and len(name) < 4 and self.arguments is not None:
            # Arguments that may split into several hide the place of all that follow.
            before = self.arguments[: int(name)]
            if not any(word.starts_unknown for word in before[:-1]):
                return before[-1] if len(before) == int(name) else Word.of("")
        if name in ("@", "*") and self.arguments is not None:
            return self.arguments
        if name in ("0", "BASH_SOURCE") and self.script:
            return Word.of(str(self.script))
        if name == "PWD" and self.whereabouts == "known":
            return Word.of(os.path.abspath(self.folders[0]))  # noqa: PTH100
        if name in ("RANDOM", "SRANDOM", "$"):
            return Word.of(self.random_marker)
        if name in _NODE_IDS and self.role == "batch":
            return Word.of(BATCH_NODE_ID)
        if name in OF_EACH_TASK:
            return Word.of(self.node_marker)
        return Word.of(UNKNOWN)

    @property
    def random_marker(self) -> str:
        """The marker for a random value that this shell expands."""
        return {"batch": UNKNOWN, "task": PER_NODE, "unknown": RANDOM_VALUE}[self.role]

    @property
    def node_marker(self) -> str:
        """The marker for this node's own name or number."""
        return PER_NODE if self.role == "task" else UNKNOWN

    def set(self, name: str, value: ShellValue) -> None:
        size = len(value.text) if isinstance(value, Word) else sum(len(w.text) + 1 for w in value)
        self.variables[name] = value if size <= LONGEST_VALUE else Word.of(UNKNOWN)
        if self.exports_all:
            self.exported.add(name)

    def forget(self, names: Iterable[str]) -> None:
        """Make these variables unknown."""
        for name in names:
            self.variables[name] = Word.of(UNKNOWN)

    def forget_all(self) -> None:
        """Make all variables but Slurm's unknown, after code that could not be read."""
        self.forget([name for name in self.variables if not name.startswith("SLURM_")])
        self.has_unseen_variables = True

    def environment(self) -> dict[str, Word]:
        """The exported variables."""
        found = self.variables.items()
        return {name: v for name, v in found if name in self.exported and isinstance(v, Word)}

    def child(self, environment: Mapping[str, Word], wrappers: tuple[Wrapper, ...]) -> ShellState:
        """The state of a shell that this one starts through `wrappers`."""
        hidden = {name: Word.of(PROBABLY_EMPTY) for name in self.variables.keys() - self.exported}
        return ShellState(
            self.folders,
            {**hidden, **environment},
            set(environment),
            role=self.role,
            wrappers=self.wrappers + wrappers,
            allocation=self.allocation,
            in_background=self.in_background,
            on_some_tasks=self.on_some_tasks,
            whereabouts=self.whereabouts,
            tested=self.tested,
            has_unseen_variables=self.has_unseen_variables,
        )

    def join(self, branches: list[ShellState]) -> None:
        """Keep only what is true after every one of `branches` that goes on."""
        live = [branch for branch in branches if not branch.ended]
        if not live:
            self.ended = True
            return
        if len(live) < len(branches):
            self.on_some_tasks = any(branch.on_some_tasks for branch in live)
        variables: dict[str, ShellValue] = {}
        for name in dict.fromkeys(name for branch in live for name in branch.variables):
            first, *others = (branch.get(name) for branch in live)
            same = all(other is first or _text(other) == _text(first) for other in others)
            variables[name] = first if same else _either([first, *others])
        self.variables = variables
        self.exported = {name for branch in live for name in branch.exported}
        self.exports_all = any(branch.exports_all for branch in live)
        self.folders = tuple(dict.fromkeys(path for each in live for path in each.folders))[:8]
        self.has_unseen_variables = any(branch.has_unseen_variables for branch in live)
        kinds = {branch.whereabouts for branch in live}
        is_known = kinds == {"known"} and len(self.folders) == 1
        self.whereabouts = "lost" if "lost" in kinds else "known" if is_known else "guessed"
        self.pushed = live[0].pushed if all(b.pushed == live[0].pushed for b in live) else ()
        if any(branch.arguments is not self.arguments for branch in live):
            self.arguments = None


def _text(value: ShellValue) -> str | list[str]:
    return value.text if isinstance(value, Word) else [word.text for word in value]


def _either(values: Iterable[ShellValue]) -> Word:
    """The marker for a value that is one of these."""
    texts = (text if isinstance(text, str) else " ".join(text) for text in map(_text, values))
    are_flags = all(_OPTIONAL_FLAGS.fullmatch(text.replace(OPTIONAL_FLAGS, "")) for text in texts)
    return Word.of(OPTIONAL_FLAGS if are_flags else UNKNOWN)


class _WordPart(NamedTuple):
    """A stretch of an expanded word, before it is split into arguments."""

    word: Word
    splits: bool = False  # the result of an expansion outside quotes
    starts_word: bool = False  # a later element of "${array[@]}"


def expand(written: Word, state: ShellState) -> list[Word]:
    """The arguments that one word of a command gives."""
    fields: list[list[Word]] = [[]]
    for part in _word_parts(written, state, quoted=False):
        if part.starts_word:
            fields.append([])
        if not part.splits:
            fields[-1].append(part.word)
            continue
        for found in re.finditer(r"([ \t\n]+)|[^ \t\n]+", part.word.text):
            if found[1]:
                fields.append([])
            else:
                fields[-1].append(part.word.cut(*found.span()))
    return [Word.joined(parts) for parts in fields if parts]


def expand_whole(written: Word, state: ShellState, *, quoted: bool = False) -> Word:
    """The value of an assignment or, if `quoted`, of a here-document: nothing is split."""
    parts = _word_parts(written, state, quoted=quoted)
    return Word.joined(
        word for part in parts for word in (Word.of(" " * part.starts_word), part.word)
    )


def _word_parts(written: Word, state: ShellState, *, quoted: bool) -> Iterator[_WordPart]:
    """The parts of a word after quotes are removed and substitutions are made."""
    text, at, size = written.text, 0, 0
    special = re.compile(r"[\\$`]" if quoted else r"""[\\$`'"]|\A~|[*?]|\{[^{}]*(?:,|\.\.)""")
    while found := special.search(text, at):
        if found.start() > at:
            yield _WordPart(written.cut(at, found.start()))
        at, char = found.start(), found[0][0]
        end, following = at + 1, text[at + 1 : at + 2]
        if char == "\\":
            end += 1
            if following != "\n":
                kept = quoted and following not in '$`"\\'
                yield _WordPart(written.cut(at if kept else at + 1, end))
            elif quoted:  # quotes make an argument even if they hold nothing else
                yield _WordPart(Word.of(""))
        elif char in "'\"":
            end = end_of_group(text, at)
            inner = written.cut(at + 1, end - 1)
            if char == "'" or not inner.text:
                yield _WordPart(inner)
            else:
                yield from _word_parts(inner, state, quoted=True)
        elif char in "$`":
            end, value = _substitution(written, at, state, quoted)
            span = written.cut(at, end).span
            for index, word in enumerate([value] if isinstance(value, Word) else value):
                size += len(word.text)
                word = word if size < 5 * LONGEST_VALUE else Word.of(UNKNOWN)
                yield _WordPart(_with_origin(word, span), not quoted, index > 0)
        else:  # a home folder, a glob or a brace list
            yield _WordPart(Word.of(UNKNOWN, written.origins[at]))
        at = end
    if at < len(text):
        yield _WordPart(written.cut(at))


def _with_origin(word: Word, span: Span | None) -> Word:
    """`word`, with `span` as its origin if it has none."""
    return Word.of(word.text, span) if word.origins[:1] == (None,) else word


def _substitution(
    written: Word, at: int, state: ShellState, quoted: bool
) -> tuple[int, ShellValue]:
    """The end and the value of the `$` or backtick substitution that starts at `at`."""
    text = written.text
    opener = at if text[at] == "`" else at + 1
    bracket = text[opener : opener + 1]
    if bracket not in ("`", "(", "{", "[") and (quoted or bracket != "'"):
        name = _NAME.match(text, at + 1)
        return (
            (name.end(), _variable(name[0], state)) if name else (at + 1, written.cut(at, at + 1))
        )
    end = end_of_group(text, opener)
    inner = written.cut(opener + 1, end - 1)
    if bracket == "{":
        return end, _parameter(inner, state)
    if bracket == "[" or (text.startswith("$((", at) and inner.text.endswith(")")):
        return end, arithmetic(inner, state)
    if bracket == "'":
        return end, Word.of(UNKNOWN)
    return end, _output_of(inner, state)


def _variable(name: str, state: ShellState) -> ShellValue:
    """The value of `$name`, which for an array is its first element."""
    value = state.get(name)
    if isinstance(value, Word) or name == "@":
        return value
    return Word.of(UNKNOWN) if name == "*" else value[0] if value else Word.of("")


def _parameter(inner: Word, state: ShellState) -> ShellValue:
    """The value of `${inner}`."""
    found = _PARAMETER.match(inner.text)
    if state.script and re.fullmatch(r"(?:0|BASH_SOURCE(?:\[0\])?)%/\*", inner.text):
        return Word.of(str(state.script.parent))
    if not found:
        return Word.of(UNKNOWN)
    length, name, index, action = found.groups()
    value = _variable(name, state) if index is None else _element(state.get(name), index)
    if length:
        whole = isinstance(value, list) and all(word.known is not None for word in value)
        return Word.of(str(len(value)) if whole else UNKNOWN)
    if not action or action.endswith("?"):
        return value
    if isinstance(value, list) or value.text in (UNKNOWN, PROBABLY_EMPTY, OPTIONAL_FLAGS):
        if action.endswith("+"):
            return _either([Word.of(re.sub(r"[\"']", "", inner.text[found.end() :]))])
        if action.endswith("="):
            state.forget([name])
        return Word.of(UNKNOWN)
    if not value.text and not action.startswith(":"):
        return Word.of(UNKNOWN)  # it matters whether it is empty or unset
    if bool(value.text) != action.endswith("+"):
        return value
    other = expand_whole(inner.cut(found.end()), state)
    if action.endswith("="):
        state.set(name, other)
    is_one_word = " " in other.text and re.search(r"""['"]""", inner.text)
    return Word.of(UNKNOWN) if is_one_word else other


def _element(value: ShellValue, index: str) -> ShellValue:
    """The value of `${name[index]}`."""
    if isinstance(value, Word):
        return value if index in ("@", "*", "0") else Word.of(UNKNOWN)
    if index == "@":
        return value
    if index == "*":
        return Word.joined([part for word in value for part in (Word.of(" "), word)][1:])
    at = int(index) if index.isdecimal() and len(index) < 6 else len(value)
    known = at < len(value) and all(word.known is not None for word in value[:at])
    return value[at] if known else Word.of(UNKNOWN)


def _output_of(command: Word, state: ShellState) -> Word:
    """The output of `$(command)`: known for `expr`, and otherwise a marker."""
    text = command.text.strip()
    if text.startswith("#") and "\n" not in text:  # `# a comment` between continued lines
        return Word.of("")
    if path := _path_from(command, state):
        return Word.of(path)
    if text.startswith("expr ") and not re.search(r"[|;&]", text):
        return arithmetic(Word.of(re.sub(r"[\\\"']", "", text[5:])), state)
    if "PBS_NODEFILE" not in state.variables and (lines := counted_lines(text, state.allocation)):
        return Word.of(str(lines))
    if re.match(r"hostname(?: +-\w+| +--[\w-]+)* *(?:\|(?!.*(?:sed|rev|-d *.?-))|\Z)", text):
        return Word.of(state.node_marker)
    return Word.of(state.random_marker if _RANDOM.match(text) else UNKNOWN)


def _path_from(command: Word, state: ShellState) -> str | None:
    """The output of the commands with which a script finds its own folder, if it is known."""
    if not re.match(r"\s*(?:dirname|realpath|readlink|cd|pwd)\b", command.text):
        return None
    plain = re.search(r"(?: *[&\d]?> *(?:/dev/null|&\d))* *(?:&&|;) *pwd(?: -P)? *\Z", command.text)
    written = tokens(command.cut(0, plain.start()) if plain else command)
    name, *words = [expand_whole(word, state).text for word in written if word.text[0] != "-"] or [
        ""
    ]
    here = state.get("PWD")
    if name == "pwd" and not words and isinstance(here, Word):
        return here.known
    if len(words) != 1 or not words[0].startswith("/") or (name == "cd") != bool(plain):
        return None
    path = os.path.normpath(Path(words[0]).parent if name == "dirname" else words[0])
    return Word.of(path).known if name in ("dirname", "realpath", "readlink", "cd") else None


def arithmetic(written: Word, state: ShellState) -> Word:
    """The value of `$((written))`. If it rests on one kind of marker, it is that marker."""

    def value_of(name: re.Match[str]) -> str:
        value = _variable(name[0], state)
        return f"({value.text})" if isinstance(value, Word) else UNKNOWN

    text = expand_whole(written, state, quoted=True).text
    text = re.sub(r"\b[A-Za-z_]\w*", value_of, text)
    if markers := set(unknowns_in(text)):
        return Word.of(markers.pop() if len(markers) == 1 else UNKNOWN)
    # Only what Python's parser reads as the shell does: it would take `2 (3)` for a call.
    if re.fullmatch(r"[\d\s()*/%+-]{1,499}", text) and not re.search(r"[)\d]\s*\(", text):
        with suppress(SyntaxError, ValueError, ArithmeticError, MemoryError):
            return Word.of(str(_evaluate(ast.parse(" ".join(text.split()), mode="eval").body)))
    return Word.of(UNKNOWN)


def _evaluate(node: ast.expr) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.UnaryOp):
        return _evaluate(node.operand) * (-1 if isinstance(node.op, ast.USub) else 1)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right))
    raise ValueError
