"""Follow a script's statements, into its own functions, and note who reaches each call."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, reduce
from typing import Any

from firstfault.launch.formats.document import MalformedError
from firstfault.launch.options import Options
from firstfault.launch.script.bindings import Activation, Bindings
from firstfault.launch.script.calls import is_for_rank_zero
from firstfault.launch.script.values import (
    EVERYONE,
    MAYBE,
    NOBODY,
    Call,
    Definition,
    Exit,
    Loop,
    Reach,
    Script,
    Value,
    both,
    either,
    is_one_sided,
    opposite,
)
from firstfault.launch.text import Source, Span
from firstfault.model.errors import InputError

MOST_STATEMENTS, DEEPEST = 30_000, 8
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@lru_cache(maxsize=8)
def parse(source: Source) -> ast.Module:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source.text)
    except SyntaxError as error:
        raise MalformedError(source.line_span((error.lineno or 1) - 1), error.msg) from None
    except (ValueError, MemoryError, RecursionError):
        raise InputError(f"{source.name}: too deeply nested, or not Python") from None


def read_script(
    source: Source, given: Options | None = None, *, alone_on_node: bool = False
) -> Script:
    """`given` is its command line. Without one, even the defaults of its flags are unknown."""
    reader = _Reader(source, given or Options(complete=False), alone_on_node=alone_on_node)
    try:
        reader.run(parse(source).body)
        reader.run_the_uncalled()
    except RecursionError:
        raise InputError(f"{source.name}: too deeply nested to follow") from None
    return reader.script


class _Reader(Bindings):
    def __init__(self, source: Source, given: Options, *, alone_on_node: bool) -> None:
        super().__init__(source, given, alone_on_node=alone_on_node)
        self.active: list[ast.AST] = []
        self.uncalled: dict[ast.AST, Definition] = {}
        self.seen: set[ast.AST] = set()
        self.statements_left = MOST_STATEMENTS
        self.is_joined = False  # in DDP's `join()`, ranks may leave a loop at different times

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            if self.reach == NOBODY:
                break
            self.statements_left -= 1
            follow: Callable[[Any], None] | None = getattr(self, f"_{type(node).__name__}", None)
            if follow:
                follow(node)

    def run_the_uncalled(self) -> None:
        """Another file, or a framework, may call them."""
        self.is_run = False
        while self.uncalled:
            function = self.uncalled[next(iter(self.uncalled))]
            self.reach, self.guard = EVERYONE, None
            self.statements_left = max(self.statements_left, 1)
            self.enter(function, Call("", "", None, complete=False))

    def enter(self, function: Definition, call: Call) -> Value:
        node = function.node
        if node in self.active or isinstance(node, ast.ClassDef):
            return Value(call.span)
        if len(self.active) >= DEEPEST or self.statements_left <= 0:
            self.script.is_partial = True
            return Value(call.span)
        self.uncalled.pop(node, None)
        saved = self.frames, self.now, self.reach, self.guard
        self.frames, self.now = function.outer, Activation()
        self.frames += (self._parameters(node, call),)
        if is_for_rank_zero(node):
            self.narrow((True, False), self.span(node.decorator_list[0]))
        self.active.append(node)
        self.run(node.body)
        self.active.pop()
        returns = self.now.returns + [(Value.of(None), Value())] * (self.reach != NOBODY)
        self.frames, self.now, self.reach, self.guard = saved
        if not returns or "yield" in self.span(node).text:
            return Value(call.span)
        return reduce(
            lambda rest, one: either(one[0], rest, one[1]), returns[-2::-1], returns[-1][0]
        )

    def _parameters(self, node: _Function, call: Call) -> dict[str, Value]:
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
        if (
            made
            and made.span == self.span(node.value)
            and made.name in ("sys.exit", "exit", "quit")
        ):
            self._leave("exit", node)

    def _If(self, node: ast.If) -> None:
        test = self.value(node.test)
        self._branch(test, self.span(node.test), node.body, node.orelse)

    def _branch(
        self, test: Value, span: Span, taken: Sequence[ast.stmt], other: Sequence[ast.stmt]
    ) -> None:
        frame, reach, guard, own_test = self.frames[-1], self.reach, self.guard, self.now.own_test
        before, outcomes, ends = dict(frame), [], []
        self.now.own_test = span if test.is_own else own_test
        for body, truth in ((taken, test.truth), (other, opposite(test.truth))):
            self.narrow(truth, span)
            self.run(body)
            ends.append(self.reach)
            outcomes += [dict(frame)] * (self.reach != NOBODY)
            frame.clear()
            frame.update(before)
            self.reach, self.guard = reach, guard
        self.now.own_test = own_test
        if len(outcomes) == 2:
            yes, no = outcomes
            frame.update({name: either(yes.get(name), no.get(name), test) for name in yes | no})
        elif outcomes:
            frame.update(outcomes[0])
        # An early way out that a rank only may take is read as not taken.
        stays: Reach = (any(e[0] is not False for e in ends), any(e[1] is not False for e in ends))
        self.narrow(stays, span)

    def _For(self, node: ast.For | ast.AsyncFor) -> None:
        items = self.value(node.iter)
        self._forget(node)
        turn = Value(items.span, is_own=items.is_own)
        if items.call and items.call.name == "enumerate":
            turn.items = {0: Value(), 1: Value(is_own=items.is_own)}
        self.bind(node.target, turn)
        self._loop(node, None)

    _AsyncFor = _For

    def _While(self, node: ast.While) -> None:
        self._forget(node)
        self._loop(node, node.test)

    def _forget(self, node: ast.stmt) -> None:
        """What a loop sets is unknown at the start of a turn."""
        frame = self.frames[-1]
        for name in _assigned(node):
            if name in frame:
                frame[name] = Value(wraps=(frame[name],), is_own=frame[name].is_own)

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While, test: ast.expr | None) -> None:
        reach, guard, own_test = self.reach, self.guard, self.now.own_test
        first, exits = len(self.script.calls), list[Exit]()
        self.now.loops.append(exits)
        self.now.own_test = None
        self.run(node.body)
        self.reach, self.guard = reach, guard
        if test and self.value(test).is_own:
            exits.append(Exit("while", self.span(test), self.span(test), reach, first))
        self.now.loops.pop()
        self.now.own_test = own_test
        if exits and False not in reach and not self.is_joined:
            self.script.loops.append(Loop(self.script.calls[first:], exits))
        self._forget(node)
        self._branch(Value(), self.span(node), node.orelse, [])

    def _leave(self, keyword: str, node: ast.stmt) -> None:
        test = self.guard if is_one_sided(self.reach) else self.now.own_test
        loops = self.now.loops[-1:] if keyword in ("break", "continue") else self.now.loops[:1]
        if test and loops:
            loops[0].append(
                Exit(keyword, self.span(node), test, self.reach, len(self.script.calls))
            )
        self.reach = NOBODY

    def _Break(self, node: ast.Break) -> None:
        self._leave("break", node)

    def _Continue(self, node: ast.Continue) -> None:
        self._leave("continue", node)

    def _Return(self, node: ast.Return) -> None:
        value = self.value(node.value) if node.value else Value.of(None)
        here = both(self.reach, EVERYONE if is_one_sided(self.reach) else MAYBE)
        first, other = (... if each is None else each for each in here)
        test = Value(each=(first, other), is_own=bool(self.now.own_test))
        self.now.returns.append((value, test))
        self._leave("return", node)

    def _Raise(self, node: ast.Raise) -> None:
        # A rank that raises ends the job, so nobody waits for it: the others are not left alone.
        if not is_one_sided(self.reach):
            self.reach = NOBODY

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
