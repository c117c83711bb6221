"""Follows a script's statements, into its own functions, and notes which ranks reach each call."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any

from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.python.calls import CallInterpreter, is_for_rank_zero
from firstfault.launch.python.values import (
    ALL_RANKS,
    MAYBE,
    NO_RANKS,
    Call,
    Definition,
    Loop,
    LoopExit,
    Reach,
    TrainingScript,
    Value,
    both,
    is_some_ranks_only,
    merge_branches,
    opposite,
)
from firstfault.launch.text import SourceText, Span
from firstfault.model.errors import InputError

MOST_STATEMENTS, MAX_DEPTH = 30_000, 8
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class _FunctionState:
    """The state of one call of a function that is being followed."""

    returns: list[tuple[Value, Value]] = field(default_factory=list)  # with the test around each
    loops: list[list[LoopExit]] = field(default_factory=list)
    outer_names: set[str] = field(default_factory=set)
    per_rank_test: Span | None = None  # the test on this rank's own data that we are under


@lru_cache(maxsize=8)
def parse_python(source: SourceText) -> ast.Module:
    """The syntax tree of a file. Raises MalformedError or InputError if it has none."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source.text)
    except SyntaxError as error:
        raise MalformedError(source.line_span((error.lineno or 1) - 1), error.msg) from None
    except (ValueError, MemoryError, RecursionError):
        raise InputError(f"{source.name}: too deeply nested, or not Python") from None


def read_script(
    source: SourceText,
    given: ParsedOptions | None = None,
    *,
    alone_on_node: bool = False,
    then_call: str = "",
) -> TrainingScript:
    """Follow a script with the command line `given`, and return what it calls.

    Without a command line, even the defaults of its flags are unknown. `alone_on_node` says that
    every rank has local rank 0. With `then_call`, it is imported, and that function is called.
    """
    reader = _StatementInterpreter(
        source, given or ParsedOptions(complete=False), alone_on_node=alone_on_node
    )
    if then_call:
        reader.frames[0]["__name__"] = Value.of(source.name)
    try:
        reader.run(parse_python(source).body)
        if then_call and (function := reader.frames[0].get(then_call, Value()).definition):
            reader.script.result = reader.enter(function, Call("", "", None))
        reader.run_uncalled_functions()
    except RecursionError:
        raise InputError(f"{source.name}: too deeply nested to follow") from None
    return reader.script


class _StatementInterpreter(CallInterpreter):
    """Runs statements. A method `_If` handles the `ast` node `If`."""

    def __init__(self, source: SourceText, given: ParsedOptions, *, alone_on_node: bool) -> None:
        super().__init__(source, given, alone_on_node=alone_on_node)
        self.function = _FunctionState()
        self.active: list[ast.AST] = []
        self.uncalled: dict[ast.AST, Definition] = {}
        self.seen: set[ast.AST] = set()
        self.statements_left = MOST_STATEMENTS
        self.is_joined = False  # in DDP's `join()`, ranks may leave a loop at different times

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if self.reach == NO_RANKS:
                break
            self.statements_left -= 1
            follow: Callable[[Any], None] | None = getattr(self, f"_{type(node).__name__}", None)
            if follow:
                follow(node)

    def run_uncalled_functions(self) -> None:
        """Follow the functions that the script never calls, since a framework may."""
        self.is_run = False
        while self.uncalled:
            function = self.uncalled[next(iter(self.uncalled))]
            self.reach, self.guard = ALL_RANKS, None
            self.statements_left = max(self.statements_left, 1)
            self.enter(function, Call("", "", None, complete=False))

    def enter(self, function: Definition, call: Call) -> Value:
        node = function.node
        if node in self.active or isinstance(node, ast.ClassDef):
            return Value(call.span)
        if len(self.active) >= MAX_DEPTH or self.statements_left <= 0:
            self.script.is_partial = True
            return Value(call.span)
        self.uncalled.pop(node, None)
        saved = self.frames, self.function, self.reach, self.guard
        self.frames, self.function = function.outer, _FunctionState()
        self.frames += (self._parameters(node, call),)
        if is_for_rank_zero(node):
            self.narrow((True, False), self.span(node.decorator_list[0]))
        self.active.append(node)
        self.run(node.body)
        self.active.pop()
        returns = self.function.returns + [(Value.of(None), Value())] * (self.reach != NO_RANKS)
        self.frames, self.function, self.reach, self.guard = saved
        if not returns or "yield" in self.span(node).text:
            return Value(call.span)
        return reduce(
            lambda rest, one: merge_branches(one[0], rest, one[1]), returns[-2::-1], returns[-1][0]
        )

    def _parameters(self, node: _Function, call: Call) -> dict[str, Value]:
        """The local variables with which a function starts."""
        positional = [each.arg for each in (*node.args.posonlyargs, *node.args.args)]
        defaults = dict(zip(reversed(positional), reversed(node.args.defaults), strict=False))
        for each, default in zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True):
            defaults |= {each.arg: default} if default else {}
        names = [each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)]
        frame = {name: Value() for name in names}
        if call.complete and not node.decorator_list:  # a decorator may pass anything
            frame |= {name: self.value(default) for name, default in defaults.items()}
        frame |= dict(zip(positional, call.arguments, strict=False))
        return frame | {name: value for name, value in call.keywords.items() if name in frame}

    def _note_import(self, node: ast.stmt) -> None:
        if self.is_run and True in self.reach and not self.is_caught:
            self.script.sure_import_lines.add(node.lineno)

    def _Import(self, node: ast.Import) -> None:
        self._note_import(node)
        for each in node.names:
            top = each.name.partition(".")[0]
            self.script.imports.add(top)
            self.frames[-1][each.asname or top] = Value(name=each.name if each.asname else top)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        self._note_import(node)
        module = "_" * node.level + (node.module or "")  # a relative import is no library's
        self.script.imports.add(module.partition(".")[0])
        for each in node.names:
            self.frames[-1][each.asname or each.name] = Value(name=f"{module}.{each.name}")

    def _Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.function.outer_names.update(node.names)

    _Nonlocal = _Global

    def _Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.bind(target, value)

    def _AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.bind(node.target, self.value(node.value))

    def _AugAssign(self, node: ast.AugAssign) -> None:
        before, change = self.value(node.target), self.value(node.value)
        self.bind(node.target, self.combine(node.op, before, change, self.span(node)))

    def _Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Subscript):
                self.value(target.value).items = None

    def bind(self, target: ast.expr, value: Value) -> None:
        """Assign `value` to a name, attribute, item or tuple of them."""
        if isinstance(target, ast.Name):
            for frame in self.frames[:-1] if target.id in self.function.outer_names else ():
                frame[target.id] = merge_branches(value, frame.get(target.id), Value())
            self.frames[-1][target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            parts = value.items or {}
            for index, each in enumerate(target.elts):
                parts = {} if isinstance(each, ast.Starred) else parts
                self.bind(
                    each, parts.get(index) or Value(value.span, is_per_rank=value.is_per_rank)
                )
        elif isinstance(target, ast.Starred):
            self.bind(target.value, value)
        elif isinstance(target, ast.Attribute):
            self._store(self.value(target.value).fields, target.attr, value)
        elif isinstance(target, ast.Subscript):
            owner, key = self.value(target.value), self.value(target.slice).constant
            if owner.name == "os.environ" and self.is_run and self.reach == ALL_RANKS:
                self.script.variables[str(key)] = value
            elif owner.items is not None and key is not ...:
                self._store(owner.items, key, value)
            else:
                owner.items = None

    def _store(self, parts: dict[Any, Value], key: Any, value: Value) -> None:
        """Set an attribute or item. It stays known only if every rank surely sets it once."""
        if self.reach == ALL_RANKS and self.is_run and not self.function.loops:
            parts[key] = value
            return
        test = Value(
            is_per_rank=bool(self.function.per_rank_test) or is_some_ranks_only(self.reach)
        )
        parts[key] = merge_branches(value, parts.get(key), test)

    def _FunctionDef(self, node: _Function | ast.ClassDef) -> None:
        self.frames[-1][node.name] = Value(definition=Definition(node, self.frames))
        for each in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(each, _Function) and each not in self.seen:
                self.seen.add(each)
                self.uncalled[each] = Definition(each, self.frames)
                self.script.functions.append((self.span(each), each.name))

    _AsyncFunctionDef = _ClassDef = _FunctionDef

    def _Expr(self, node: ast.Expr) -> None:
        made = self.value(node.value).call
        is_exit = made and made.name in ("sys.exit", "exit", "quit")
        if made and is_exit and made.span == self.span(node.value):
            self._leave("exit", node)

    def _If(self, node: ast.If) -> None:
        test, first = self.value(node.test), len(self.script.calls)
        is_optional = None in test.truth and self._tests_setting(node.test)
        self._branch(test, self.span(node.test), node.body, node.orelse)
        for call in self.script.calls[first:] if is_optional else ():
            call.is_optional = True

    def _tests_setting(self, test: ast.expr) -> bool:
        """Whether a part of the test is an unknown switch, which a launch may leave off."""
        if isinstance(test, ast.BoolOp):
            return any(map(self._tests_setting, test.values))
        if isinstance(test, ast.UnaryOp):
            return self._tests_setting(test.operand)
        if isinstance(test, ast.Compare):
            is_order = isinstance(test.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            return not is_order and self._tests_setting(test.left)
        if isinstance(test, ast.Call):
            return bool(re.match(r"os\.(?:getenv|environ)(?!.*RANK)", self.span(test).text))
        is_plain = re.fullmatch(r"[\w.]+", self.span(test).text)
        return bool(is_plain) and self.value(test).by_rank == (..., ...)

    def _branch(
        self, test: Value, span: Span, taken: Sequence[ast.stmt], other: Sequence[ast.stmt]
    ) -> None:
        """Follow both sides of a test, and merge the variables that they leave."""
        frame, reach, guard, per_rank_test = (
            self.frames[-1],
            self.reach,
            self.guard,
            self.function.per_rank_test,
        )
        before, outcomes, ends = dict(frame), [], []
        self.function.per_rank_test = span if test.is_per_rank else per_rank_test
        for body, truth in ((taken, test.truth), (other, opposite(test.truth))):
            self.narrow(truth, span)
            self.run(body)
            ends.append(self.reach)
            outcomes += [dict(frame)] * (self.reach != NO_RANKS)
            frame.clear()
            frame.update(before)
            self.reach, self.guard = reach, guard
        self.function.per_rank_test = per_rank_test
        if len(outcomes) == 2:
            yes, no = outcomes
            frame.update(
                {name: merge_branches(yes.get(name), no.get(name), test) for name in yes | no}
            )
        elif outcomes:
            frame.update(outcomes[0])
        # An early way out that a rank only may take is read as not taken.
        stays: Reach = (any(e[0] is not False for e in ends), any(e[1] is not False for e in ends))
        self.narrow(stays, span)

    def _For(self, node: ast.For | ast.AsyncFor) -> None:
        items = self.value(node.iter)
        self._forget(node)
        iteration = Value(items.span, is_per_rank=items.is_per_rank)
        if items.made_by("enumerate"):
            iteration.items = {0: Value(), 1: Value(is_per_rank=items.is_per_rank)}
        self.bind(node.target, iteration)
        self._loop(node, None)

    _AsyncFor = _For

    def _While(self, node: ast.While) -> None:
        self._forget(node)
        self._loop(node, node.test)

    def _forget(self, node: ast.stmt) -> None:
        """Make the variables that a loop sets unknown."""
        frame = self.frames[-1]
        for name in _assigned(node):
            if name in frame:
                frame[name] = Value(wraps=(frame[name],), is_per_rank=frame[name].is_per_rank)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, test: ast.expr | None) -> None:
        """Follow a loop's body once, and record the exits that only some ranks may take."""
        reach, guard, per_rank_test = self.reach, self.guard, self.function.per_rank_test
        first, exits = len(self.script.calls), list[LoopExit]()
        self.function.loops.append(exits)
        self.function.per_rank_test = None
        self.run(node.body)
        self.reach, self.guard = reach, guard
        if test and self.value(test).is_per_rank:
            exits.append(LoopExit("while", self.span(test), self.span(test), reach, first))
        self.function.loops.pop()
        self.function.per_rank_test = per_rank_test
        if exits and False not in reach and not self.is_joined:
            self.script.loops.append(Loop(self.script.calls[first:], exits))
        self._forget(node)
        self._branch(Value(), self.span(node), node.orelse, [])

    def _leave(self, keyword: str, node: ast.stmt) -> None:
        """End the current path, and record it as a loop exit if it depends on the rank."""
        test = self.guard if is_some_ranks_only(self.reach) else self.function.per_rank_test
        loops = (
            self.function.loops[-1:]
            if keyword in ("break", "continue")
            else self.function.loops[:1]
        )
        if test and loops:
            loops[0].append(
                LoopExit(keyword, self.span(node), test, self.reach, len(self.script.calls))
            )
        self.reach = NO_RANKS

    def _Break(self, node: ast.Break) -> None:
        self._leave("break", node)

    def _Continue(self, node: ast.Continue) -> None:
        self._leave("continue", node)

    def _Return(self, node: ast.Return) -> None:
        value = self.value(node.value) if node.value else Value.of(None)
        here = both(self.reach, ALL_RANKS if is_some_ranks_only(self.reach) else MAYBE)
        first, other = (... if each is None else each for each in here)
        test = Value(by_rank=(first, other), is_per_rank=bool(self.function.per_rank_test))
        self.function.returns.append((value, test))
        self._leave("return", node)

    def _Raise(self, node: ast.Raise) -> None:
        # A rank that raises ends the job, so nobody waits for it: the others are not left alone.
        if not is_some_ranks_only(self.reach):
            self.reach = NO_RANKS

    def _With(self, node: ast.With | ast.AsyncWith) -> None:
        saved = self.is_caught, self.is_joined
        for item in node.items:
            manager = self.value(item.context_expr)
            method = manager.call.method.lower() if manager.call else ""
            self.is_caught |= "raises" in method or method == "suppress"
            self.is_joined |= method.startswith("join")
            if item.optional_vars:
                self.bind(item.optional_vars, Value(manager.span))
        self.run(node.body)
        self.is_caught, self.is_joined = saved

    _AsyncWith = _With

    def _Try(self, node: ast.Try) -> None:
        reach, caught = self.reach, self.is_caught
        swallows = [h for h in node.handlers if not isinstance(h.body[-1], ast.Raise)]
        self.is_caught |= bool(swallows)
        self.run(node.body)
        self.is_caught = caught
        self.run(node.orelse)
        after, self.reach = self.reach, reach
        for handler in node.handlers:
            self._branch(Value(), self.span(node), handler.body, [])
        self.run(node.finalbody)
        self.reach = self.reach if swallows else both(self.reach, after)

    def _Match(self, node: ast.Match) -> None:
        self.value(node.subject)
        for case in node.cases:
            self._branch(Value(), self.span(node), case.body, [])


@lru_cache(maxsize=64)
def _assigned(node: ast.AST) -> set[str]:
    return {
        n.id for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    }
