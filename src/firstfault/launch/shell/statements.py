"""Runs shell statements on a `ShellState`: branches, loops, functions and builtins.

Where a test cannot be decided, both sides are followed, and only what they agree on is kept.
"""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import NamedTuple, Protocol

from tree_sitter import Node

from firstfault.launch.shell.syntax import parse, split_lines, tokens
from firstfault.launch.shell.variables import (
    ShellState,
    ShellValue,
    arithmetic,
    expand,
    expand_whole,
)
from firstfault.launch.text import BATCH_NODE_ID, PER_NODE, PROBABLY_EMPTY, UNKNOWN, Word

MOST_ITERATIONS = 16  # of nested loops together; beyond that, one iteration stands for all
_SIMPLE = ("command", "declaration_command", "unset_command")
_ASSIGNMENTS = ("variable_assignment", "variable_assignments")
ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\[[^]]*\])?(\+?)=", re.ASCII)
DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_COMPARES = re.compile(r"\s(?:[=!]?=|=~|-(?:eq|ne|[lg][te]))\s|\bgrep\b")
_DOUBTED = Word.of(UNKNOWN)  # told from other unknowns by its identity
_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


class SimpleCommand(NamedTuple):
    """A simple command as written, with its here-document."""

    text: Word
    heredoc: Word | None  # expanded


class CommandRunner(Protocol):
    """What `ShellCode` hands simple commands, function definitions and unparsed text to."""

    def execute(self, statement: SimpleCommand, state: ShellState) -> bool | None: ...
    def define(self, name: str, flow: ShellCode, body: Node) -> None: ...
    def skip_unparsed(self, text: Word) -> None: ...


class ShellCode:
    """One parsed text of shell code. A method `_kind` runs the tree-sitter node of that kind."""

    def __init__(self, code: Word, shell: CommandRunner) -> None:
        self.code, self.shell = code, shell
        self.root = parse(code.text)
        self.redirects: dict[int, list[Node]] = {}  # by where their command ends
        self.iterations = 1

    def written(self, node: Node) -> Word:
        """The text of a node, with its origins."""
        return self.code.cut(node.start_byte, node.end_byte)

    def run_all(self, nodes: Iterable[Node], state: ShellState) -> bool | None:
        """Run statements in turn, and return the result of the last in the foreground."""
        result: bool | None = True
        for node in nodes:
            if state.ended:
                break
            if not node.is_named or node.type == "comment":
                continue
            if node.next_sibling and node.next_sibling.type == "&":
                self.run(node, _background(state))
            else:
                result = self.run(node, state)
        return result

    def run(self, node: Node, state: ShellState) -> bool | None:
        """Run a statement, and return whether it succeeds, or None if that cannot be known."""
        kind = node.type
        if kind == "ERROR" or (node.has_error and kind in (*_SIMPLE, *_ASSIGNMENTS)):
            state.forget(assigned_in(self.written(node).text))
            self.shell.skip_unparsed(self.written(node))
        elif kind in _SIMPLE or kind in _ASSIGNMENTS:
            statement = self._statement(node, state)
            lines = split_lines(statement.text)
            return [self.shell.execute(statement._replace(text=line), state) for line in lines][-1]
        elif self.code.text.startswith("((", node.start_byte):
            run_arithmetic(self.written(node).cut(2, -2), state)
        elif kind in ("program", "compound_statement", "do_group"):
            return self.run_all(node.children, state)
        elif kind in ("subshell", "pipeline"):
            inner = state.copy()
            self.run_all(node.children, inner)
        elif kind == "test_command":
            return evaluate_test(list(tokens(self.written(node)))[1:-1], state)
        elif kind == "negated_command":
            result = self.run_all(node.children, state)
            return None if result is None else not result
        elif follow := getattr(self, f"_{kind}", None):
            result = follow(node, state)
            return result if isinstance(result, bool) else None
        return None

    def _redirected_statement(self, node: Node, state: ShellState) -> bool | None:
        body = node.child_by_field_name("body")
        if body is None:
            return None
        self.redirects[body.end_byte] = node.children_by_field_name("redirect")
        # The grammar puts the `&` of `bash <<END &` inside the here-document.
        opening = self.written(node).text[body.end_byte - node.start_byte :].partition("\n")[0]
        return self.run(body, _background(state) if re.search(r"<<.*& *$", opening) else state)

    def _statement(self, node: Node, state: ShellState) -> SimpleCommand:
        """The simple command of `node`, with the redirections that the tree keeps apart from it."""
        parts, heredoc = [self.written(node)], None
        for redirect in self.redirects.get(node.end_byte, ()):
            if redirect.type != "heredoc_redirect":
                parts += [Word.of(" "), self.written(redirect)]
                continue
            heredoc = self._heredoc(redirect, state)
            for child in redirect.children:
                parts += [Word.of(" "), self.written(child)] * (child.type == "file_redirect")
        return SimpleCommand(Word.joined(parts), heredoc)

    def _heredoc(self, redirect: Node, state: ShellState) -> Word | None:
        parts = {child.type: child for child in redirect.children}
        if "heredoc_start" not in parts or "heredoc_end" not in parts:
            return None
        start = self.code.text.find("\n", parts["heredoc_start"].end_byte) + 1
        body = self.code.cut(start, parts["heredoc_end"].start_byte)
        is_literal = re.search(r"""['"\\]""", self.written(parts["heredoc_start"]).text)
        return body if is_literal else expand_whole(body, state, quoted=True)

    def _list(self, node: Node, state: ShellState) -> bool | None:
        """Run `left && right` or `left || right`."""
        left, *_, right = (child for child in node.named_children if child.type != "comment")
        goes_on_after = any(child.type == "&&" for child in node.children)
        first = self.run(left, state)
        if state.ended or (first is not None and first != goes_on_after):
            return first
        # `cd x && launch` is assumed to succeed; `[ test ] && A=1` may go either way.
        if first is not None or (
            goes_on_after and left.type in _SIMPLE and self._is_setup_command(left)
        ):
            return self.run(right, state)
        passed_over = state.copy()
        self._note_per_task_test([left], passed_over)
        doubted = self._doubt([left], passed_over)
        taken = passed_over.copy()
        second = self.run(right, taken)
        _join(state, [taken, passed_over], doubted)
        return second if second is not None and second != goes_on_after else None

    def _note_per_task_test(self, test: Iterable[Node], state: ShellState) -> None:
        """Set `on_some_tasks` if the test reads a task's own number or name."""
        for node in test if state.role == "task" else ():
            text = self.written(node)
            read = expand_whole(text, state.copy(), quoted=True).text
            if text.text.startswith("(("):  # where a name needs no `$`
                read = arithmetic(text, state.copy()).text
            state.on_some_tasks |= PER_NODE in read

    def _doubt(self, test: Iterable[Node], state: ShellState) -> dict[str, ShellValue]:
        """Hide the known variables that an undecided test compares, and return their values.

        Such a value may be just what rules a branch out, so no finding there may rest on it.
        """
        text = " ".join(self.written(node).text for node in test)
        names = re.findall(r"\$\{?#?(\w+)", text) if _COMPARES.search(text) else []
        values = {name: state.variables.get(name) for name in names}
        known = {n: v for n, v in values.items() if isinstance(v, Word) and v.known is not None}
        state.variables.update(dict.fromkeys(known, _DOUBTED))
        return dict(known)

    def _is_setup_command(self, node: Node) -> bool:
        return self.written(node).text.startswith(("cd ", "source ", ". ", "module ", "conda "))

    def _if_statement(self, node: Node, state: ShellState) -> None:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        own = [child for child in node.children if child not in clauses]
        outcomes, rest, doubted = [], state.copy(), {}
        for children in (own, *(clause.children for clause in clauses)):
            then = next((at for at, child in enumerate(children) if child.type == "then"), 0)
            result = self.run_all(children[:then], rest)
            self._note_per_task_test(children[:then], rest)
            if result is None:
                doubted.update(self._doubt(children[:then], rest))
            if result is not False:
                outcomes.append(rest.copy())
                self.run_all(children[then:], outcomes[-1])
            if result:
                break
        else:
            outcomes.append(rest)
        changed = assigned_in(self.written(node).text) if doubted else ()
        _join(state, outcomes, {name: doubted[name] for name in doubted.keys() - changed})

    def _case_statement(self, node: Node, state: ShellState) -> None:
        subject = node.child_by_field_name("value")
        value = expand_whole(self.written(subject), state).known if subject else None
        outcomes, entry = [], state.copy()
        self._note_per_task_test(filter(None, [subject]), entry)
        for item in (child for child in node.children if child.type == "case_item"):
            labels = item.children_by_field_name("value")
            patterns = [self.written(label).text.strip("\"'") for label in labels]
            unsure = value is None or any("$" in pattern for pattern in patterns)
            matches = any(fnmatchcase(value or "", p) for p in patterns) and not unsure
            if unsure or matches:
                outcomes.append(entry.copy())
                self.run_all((c for c in item.children if c not in labels), outcomes[-1])
            if matches or "*" in patterns:
                break
        else:
            outcomes.append(entry)
        state.join(outcomes or [entry])

    def _for_statement(self, node: Node, state: ShellState) -> None:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        if variable is None or body is None:
            return
        name, listed = self.written(variable).text, node.children_by_field_name("value")
        values = [word for each in listed for word in expand(self.written(each), state)]
        leaves = re.search(r"\b(?:break|continue)\b", self.written(body).text)
        is_few = 0 < self.iterations * len(values) <= MOST_ITERATIONS
        if leaves or not is_few or any(value.known is None for value in values):
            state.forget([name])
            self._repeat(node, [body], state)
            return
        self.iterations *= len(values)
        for value in values:
            state.set(name, value)
            self.run(body, state)
        self.iterations //= len(values)

    def _while_statement(self, node: Node, state: ShellState) -> None:
        self._repeat(node, node.children, state)

    def _c_style_for_statement(self, node: Node, state: ShellState) -> None:
        state.forget(assigned_in(self.written(node).text.partition("\n")[0].replace(" ", "")))
        self._repeat(node, node.children_by_field_name("body"), state)

    def _repeat(self, loop: Node, body: Sequence[Node], state: ShellState) -> None:
        """Run one iteration that stands for all: what the loop sets is unknown throughout."""
        text = self.written(loop).text
        changed = assigned_in(text)
        state.forget(changed)
        if re.search(r"\bshift\b", text):
            state.arguments = None
        iteration = state.copy()
        self.run_all(body, iteration)
        iteration.ended = False
        state.join([iteration, state.copy()])

    def _function_definition(self, node: Node, state: ShellState) -> None:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name and body:
            self.shell.define(self.written(name).text, self, body)


def _join(state: ShellState, branches: list[ShellState], doubted: dict[str, ShellValue]) -> None:
    """Join the branches, once each has the doubted values back that it has not changed."""
    for branch in branches:
        kept = (name for name in doubted if branch.variables.get(name) is _DOUBTED)
        branch.variables.update({name: doubted[name] for name in kept})
    state.join(branches)


def _background(state: ShellState) -> ShellState:
    return replace(state.copy(), in_background=True)


def assign(written: Word, state: ShellState) -> str:
    """Carry out `NAME=value`, and return the name."""
    found = ASSIGNMENT.match(written.text)
    if not found:
        return written.text
    name, index, appends = found.groups()
    right, before = written.cut(found.end()), state.get(name)
    if index:
        state.forget([name])
    elif right.text.startswith("("):
        kept = (before if isinstance(before, list) else [before]) if appends else []
        state.set(
            name, kept + [w for each in tokens(right.cut(1, -1)) for w in expand(each, state)]
        )
    else:
        value = expand_whole(right, state)
        if appends:
            value = Word.joined([before, value]) if isinstance(before, Word) else Word.of(UNKNOWN)
        state.set(name, value)
    return name


def declare(keyword: str, written: Sequence[Word], state: ShellState) -> None:
    """Carry out `export`, `declare`, `local` and the like."""
    flags = "".join(word.text for word in written if word.text.startswith("-"))
    for word in written:
        if word.text.startswith("-"):
            continue
        if not ASSIGNMENT.match(word.text):  # export "NAME=value"
            word = expand_whole(word, state)
            name, value = word.partition("=")
            if value is not None:
                state.set(name.text, value)
            word = name
        variable = assign(word, state)
        if set(flags) & set("inAlu"):
            state.forget([variable])
        if keyword == "export" or "x" in flags:
            state.exported.add(variable)


def run_builtin(name: str, arguments: Sequence[Word], state: ShellState) -> bool:
    """Carry out a builtin that changes the state. Returns False for any other command."""
    texts = [word.text for word in arguments]
    if name == "unset":
        for variable in texts if "-f" not in texts else ():
            state.variables[variable] = Word.of("")
            state.exported.discard(variable)
    elif name in ("read", "mapfile", "readarray", "getopts") or (
        name == "printf" and "-v" in texts
    ):
        state.forget(text for text in texts if text.isidentifier())
    elif name == "let":
        for word in arguments:
            run_arithmetic(word, state)
    elif name == "shift":
        known = state.arguments is not None and not texts
        state.arguments = state.arguments[1:] if known and state.arguments else None
    elif name == "set":
        if any(re.fullmatch(r"-\w*a\w*|allexport", text) for text in texts):
            state.exports_all = True
        if "--" in texts:
            state.arguments = list(arguments[texts.index("--") + 1 :])
    elif name in ("cd", "pushd") and arguments:
        state.pushed += ((state.folders, state.whereabouts),) * (name == "pushd")
        _change_folder(arguments[-1], state)
    elif name == "popd" and state.pushed and not arguments:
        (state.folders, state.whereabouts), state.pushed = state.pushed[-1], state.pushed[:-1]
    elif name in ("cd", "popd"):
        state.whereabouts = "lost"
    elif name in ("exit", "return", "break", "continue"):
        state.ended = True
    else:
        return False
    return True


def files_changed(name: str, arguments: Sequence[Word]) -> Sequence[Word]:
    """The arguments that may name a file which the command writes."""
    in_place = any(re.match(r"-[A-Za-z]{0,2}i|--in-?place", word.text) for word in arguments)
    if name == "tee" or (name in ("sed", "perl", "yq") and in_place):
        return arguments
    return arguments[-1:] if name in ("cp", "mv", "ln") else ()


def _change_folder(target: Word, state: ShellState) -> None:
    """Carry out `cd`. A folder that is missing here is taken for the cluster's copy of ours."""
    moved = (folder / target.text for folder in state.folders if target.known)
    found = tuple(dict.fromkeys(filter(os.path.isdir, moved)))
    is_start = target.span and re.search("SUBMIT_DIR|O_WORKDIR|SUBCWD", target.span.text)
    is_named = len(found) == 1 and target.text.strip("./") and state.whereabouts != "lost"
    if found and (target.text.startswith("/") or is_named):
        state.whereabouts = "known"
    elif not found and not (is_start and target.text == UNKNOWN):
        state.whereabouts = "lost"
    state.folders = found or state.folders


def run_arithmetic(written: Word, state: ShellState) -> None:
    """Carry out the assignments of `((written))`."""
    simple = re.fullmatch(r"\s*([A-Za-z_]\w*)\s*=([^=,]*)", written.text)
    if simple:
        state.set(simple[1], arithmetic(written.cut(simple.start(2)), state))
    else:
        state.forget(assigned_in(written.text.replace(" ", "")))


def assigned_in(text: str) -> set[str]:
    """Every name that a stretch of script may set, and possibly more."""
    pattern = r"\b([A-Za-z_]\w*)(?:(?:\[[^]\n]{0,80}\])?[-+*/:]?=(?!=)|\+\+|--)|(?:\+\+|\(--)(\w+)"
    return {before or after for before, after in re.findall(pattern, text)}


def evaluate_test(written: Sequence[Word], state: ShellState) -> bool | None:
    """The result of a test with these operands. None where only the running job can tell."""
    if written and written[0].text == "!":
        result = evaluate_test(written[1:], state)
        return None if result is None else not result
    words = [expand_whole(word, state) for word in written]
    state.tested.update(
        path.text.rpartition("/")[2]
        for flag, path in pairwise(words)
        if re.fullmatch("-[efrsx]", flag.text)
    )
    # A script that tests a variable is ready for it to be empty.
    tested = (
        each for each, word in zip(written, words, strict=True) if PROBABLY_EMPTY in word.text
    )
    state.forget(name for each in tested for name in re.findall(r"\$\{?(\w+)", each.text))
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
