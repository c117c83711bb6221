"""Follow a script's statements: both sides of a branch that cannot be decided, loops, functions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple, Protocol

from tree_sitter import Node

from firstfault.launch.shell.builtins import assigned_in, calculate, decide
from firstfault.launch.shell.expansion import arithmetic, expand, expand_whole
from firstfault.launch.shell.scope import Scope
from firstfault.launch.shell.syntax import parse, split_lines, tokens
from firstfault.launch.text import PER_NODE, Word

MOST_TURNS = 16  # of nested loops together; beyond that, one turn stands for all
_SIMPLE = ("command", "declaration_command", "unset_command")
_ASSIGNMENTS = ("variable_assignment", "variable_assignments")


class Statement(NamedTuple):
    """A simple command as written."""

    text: Word
    heredoc: Word | None  # expanded


class Shell(Protocol):
    def execute(self, statement: Statement, scope: Scope) -> bool | None: ...
    def define(self, name: str, flow: Flow, body: Node) -> None: ...
    def give_up_on(self, text: Word) -> None: ...


class Flow:
    """One text of shell code. A result is True, False, or None where it cannot be known."""

    def __init__(self, code: Word, shell: Shell) -> None:
        self.code, self.shell = code, shell
        self.root = parse(code.text)
        self.redirects: dict[int, list[Node]] = {}  # by where their command ends
        self.turns = 1

    def written(self, node: Node) -> Word:
        return self.code.cut(node.start_byte, node.end_byte)

    def run_all(self, nodes: Iterable[Node], scope: Scope) -> bool | None:
        result: bool | None = True
        for node in nodes:
            if scope.ended:
                break
            if not node.is_named or node.type == "comment":
                continue
            if node.next_sibling and node.next_sibling.type == "&":
                self.run(node, _background(scope))
            else:
                result = self.run(node, scope)
        return result

    def run(self, node: Node, scope: Scope) -> bool | None:
        kind = node.type
        if kind == "ERROR" or (node.has_error and kind in (*_SIMPLE, *_ASSIGNMENTS)):
            scope.forget(assigned_in(self.written(node).text))
            self.shell.give_up_on(self.written(node))
        elif kind in _SIMPLE or kind in _ASSIGNMENTS:
            statement = self._statement(node, scope)
            lines = split_lines(statement.text)
            return [self.shell.execute(statement._replace(text=line), scope) for line in lines][-1]
        elif self.code.text.startswith("((", node.start_byte):
            calculate(self.written(node).cut(2, -2), scope)
        elif kind in ("program", "compound_statement", "do_group"):
            return self.run_all(node.children, scope)
        elif kind in ("subshell", "pipeline"):
            inner = scope.copy()
            self.run_all(node.children, inner)
        elif kind == "test_command":
            return decide(list(tokens(self.written(node)))[1:-1], scope)
        elif kind == "negated_command":
            result = self.run_all(node.children, scope)
            return None if result is None else not result
        elif follow := getattr(self, f"_{kind}", None):
            result = follow(node, scope)
            return result if isinstance(result, bool) else None
        return None

    def _redirected_statement(self, node: Node, scope: Scope) -> bool | None:
        body = node.child_by_field_name("body")
        if body is None:
            return None
        self.redirects[body.end_byte] = node.children_by_field_name("redirect")
        # The grammar puts the `&` of `bash <<END &` inside the here-document.
        opening = self.written(node).text[body.end_byte - node.start_byte :].partition("\n")[0]
        return self.run(body, _background(scope) if re.search(r"<<.*& *$", opening) else scope)

    def _statement(self, node: Node, scope: Scope) -> Statement:
        parts, heredoc = [self.written(node)], None
        for redirect in self.redirects.get(node.end_byte, ()):
            if redirect.type != "heredoc_redirect":
                parts += [Word.of(" "), self.written(redirect)]
                continue
            heredoc = self._heredoc(redirect, scope)
            for child in redirect.children:
                parts += [Word.of(" "), self.written(child)] * (child.type == "file_redirect")
        return Statement(Word.joined(parts), heredoc)

    def _heredoc(self, redirect: Node, scope: Scope) -> Word | None:
        parts = {child.type: child for child in redirect.children}
        if "heredoc_start" not in parts or "heredoc_end" not in parts:
            return None
        start = self.code.text.find("\n", parts["heredoc_start"].end_byte) + 1
        body = self.code.cut(start, parts["heredoc_end"].start_byte)
        is_literal = re.search(r"""['"\\]""", self.written(parts["heredoc_start"]).text)
        return body if is_literal else expand_whole(body, scope, quoted=True)

    def _list(self, node: Node, scope: Scope) -> bool | None:
        left, *_, right = (child for child in node.named_children if child.type != "comment")
        goes_on_after = any(child.type == "&&" for child in node.children)
        first = self.run(left, scope)
        if scope.ended or (first is not None and first != goes_on_after):
            return first
        # `cd x && launch` is read as going well; `[ test ] && A=1` may go either way.
        if first is not None or (goes_on_after and left.type in _SIMPLE and self._is_set_up(left)):
            return self.run(right, scope)
        passed_over = scope.copy()
        self._note_test([left], passed_over)
        taken = passed_over.copy()
        second = self.run(right, taken)
        scope.join([taken, passed_over])
        return second if second is not None and second != goes_on_after else None

    def _note_test(self, test: Iterable[Node], scope: Scope) -> None:
        """A test on the task's own number or name sends the tasks different ways."""
        for node in test if scope.role == "task" else ():
            text = self.written(node)
            read = expand_whole(text, scope.copy(), quoted=True).text
            if text.text.startswith("(("):  # where a name needs no `$`
                read = arithmetic(text, scope.copy()).text
            scope.on_some_tasks |= PER_NODE in read

    def _is_set_up(self, node: Node) -> bool:
        return self.written(node).text.startswith(("cd ", "source ", ". ", "module ", "conda "))

    def _if_statement(self, node: Node, scope: Scope) -> None:
        clauses = [child for child in node.children if child.type in ("elif_clause", "else_clause")]
        own = [child for child in node.children if child not in clauses]
        outcomes, rest = [], scope.copy()
        for children in (own, *(clause.children for clause in clauses)):
            then = next((at for at, child in enumerate(children) if child.type == "then"), 0)
            result = self.run_all(children[:then], rest)
            self._note_test(children[:then], rest)
            if result is not False:
                outcomes.append(rest.copy())
                self.run_all(children[then:], outcomes[-1])
            if result:
                break
        else:
            outcomes.append(rest)
        scope.join(outcomes)

    def _case_statement(self, node: Node, scope: Scope) -> None:
        subject = node.child_by_field_name("value")
        value = expand_whole(self.written(subject), scope).known if subject else None
        outcomes, entry = [], scope.copy()
        self._note_test(filter(None, [subject]), entry)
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
        scope.join(outcomes or [entry])

    def _for_statement(self, node: Node, scope: Scope) -> None:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        if variable is None or body is None:
            return
        name, listed = self.written(variable).text, node.children_by_field_name("value")
        values = [word for each in listed for word in expand(self.written(each), scope)]
        leaves = re.search(r"\b(?:break|continue)\b", self.written(body).text)
        if (
            leaves
            or not 0 < self.turns * len(values) <= MOST_TURNS
            or any(v.known is None for v in values)
        ):
            scope.forget([name])
            self._repeat(node, [body], scope)
            return
        self.turns *= len(values)
        for value in values:
            scope.set(name, value)
            self.run(body, scope)
        self.turns //= len(values)

    def _while_statement(self, node: Node, scope: Scope) -> None:
        self._repeat(node, node.children, scope)

    def _c_style_for_statement(self, node: Node, scope: Scope) -> None:
        scope.forget(assigned_in(self.written(node).text.partition("\n")[0].replace(" ", "")))
        self._repeat(node, node.children_by_field_name("body"), scope)

    def _repeat(self, loop: Node, body: Sequence[Node], scope: Scope) -> None:
        """Any one turn of a loop: what the loop sets is unknown on the way in, and out."""
        text = self.written(loop).text
        changed = assigned_in(text)
        scope.forget(changed)
        if re.search(r"\bshift\b", text):
            scope.arguments = None
        turn = scope.copy()
        self.run_all(body, turn)
        turn.ended = False
        scope.join([turn, scope.copy()])

    def _function_definition(self, node: Node, scope: Scope) -> None:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name and body:
            self.shell.define(self.written(name).text, self, body)


def _background(scope: Scope) -> Scope:
    return replace(scope.copy(), in_background=True)
