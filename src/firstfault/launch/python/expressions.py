"""Evaluates a script's expressions for two ranks. Calls are left to `calls`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.python import libraries
from firstfault.launch.python.values import (
    ALL_RANKS,
    MAYBE,
    Call,
    Reach,
    TrainingScript,
    Value,
    both,
    merge_branches,
    opposite,
)
from firstfault.launch.text import SourceText, Span

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_ON_NUMBERS = (ast.Mult, ast.Mod)  # on strings, these can make one of any size
_LARGEST = 10**15


def applied(function: Callable[..., Any] | None, span: Span | None, *operands: Value) -> Value:
    """The result of `function` on the operands, on each of the two ranks."""
    results = []
    for rank in range(2):
        inputs = [_constant_on(operand, rank) for operand in operands]
        try:
            result = ... if function is None or ... in inputs else function(*inputs)
        except (TypeError, ValueError, ArithmeticError):
            result = ...
        size = len(result) * 10**12 if isinstance(result, str | bytes | tuple) else result
        results.append(... if isinstance(size, int) and abs(size) > _LARGEST else result)
    return Value(
        span,
        (results[0], results[1]),
        is_per_rank=any(each.is_per_rank for each in operands),
        is_from_rank=any_from_rank(operands),
    )


def any_from_rank(values: Iterable[Value]) -> bool:
    return any(value.is_from_rank or value.is_global_rank for value in values)


def _is_world_size(value: Value) -> bool:
    name = value.call.method if value.call else value.label.lower()
    return value.constant is ... and name in ("world_size", "get_world_size", "num_processes")


def _constant_on(value: Value, rank: int) -> Any:
    """The value's constant on one rank, with a list as a tuple, or `...` if unknown."""
    if value.items is None or not value.is_list:
        return value.by_rank[rank]
    items = tuple(item.by_rank[rank] for item in value.items.values())
    return ... if ... in items else items


class ExpressionInterpreter:
    """Evaluates expressions. A method `_Name` handles the `ast` node `Name`.

    `reach` says which of the two ranks get to the current point, and `guard` is the test that keeps
    one away. `given` is the script's command line.
    """

    def __init__(self, source: SourceText, given: ParsedOptions, *, alone_on_node: bool) -> None:
        self.source, self.given, self.alone_on_node = source, given, alone_on_node
        self.script = TrainingScript(source)
        self.frames: tuple[dict[str, Value], ...] = ({"__name__": Value.of("__main__")},)
        self.reach = ALL_RANKS
        self.guard: Span | None = None
        self.is_run, self.is_caught = True, False
        self.seeded = "seed" in source.text

    def span(self, node: ast.expr | ast.stmt) -> Span:
        start = self._offset(node.lineno, node.col_offset)
        return Span(self.source, start, self._offset(node.end_lineno, node.end_col_offset))

    def _offset(self, number: int | None, column: int | None) -> int:
        start = self.source.line_starts[(number or 1) - 1]
        if self.source.text[start : start + (column or 0)].isascii():
            return start + (column or 0)
        line = self.source.line_span((number or 1) - 1)  # Python counts columns in bytes
        return line.start + len(line.text.encode(errors="replace")[:column].decode(errors="ignore"))

    def value(self, node: ast.expr) -> Value:
        evaluate: Callable[[Any], Value] | None = getattr(self, f"_{type(node).__name__}", None)
        if evaluate:
            return evaluate(node)
        parts = [self.value(n) for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
        return Value(self.span(node), is_per_rank=any(part.is_per_rank for part in parts))

    def rank_by_name(self, label: str, span: Span | None) -> Value | None:
        """The value of a variable or function whose name says that it is a rank, or rank 0."""
        name = label.lower().lstrip("_")
        is_local = name in libraries.LOCAL_RANKS or name in libraries.LOCAL_FIRST_FLAGS
        if name in libraries.RANKS or name in libraries.LOCAL_RANKS:
            each: tuple[Any, Any] = (0, 1)
        elif name in libraries.FIRST_RANK_FLAGS or is_local:
            each = (True, False)
        else:
            return None
        return Value(span, (each[0], each[0]) if is_local and self.alone_on_node else each)

    def _with_label(self, value: Value, label: str, span: Span) -> Value:
        """`value`, as read from the variable or attribute `label`, whose name may say more."""
        if value.by_rank == (..., ...) and not value.definition and "." not in value.name:
            if not value.is_setting and (ranked := self.rank_by_name(label, span)):
                return ranked
            if label.endswith("loader") and not value.call and not value.wraps:
                value.is_per_rank = True
        value.label = value.label or label
        return value

    def _Constant(self, node: ast.Constant) -> Value:
        return Value.of(node.value, self.span(node))

    def _Name(self, node: ast.Name) -> Value:
        found = next((frame[node.id] for frame in reversed(self.frames) if node.id in frame), None)
        span = self.span(node)
        return self._with_label(found or Value(span, name=node.id), node.id, span)

    def _Attribute(self, node: ast.Attribute) -> Value:
        return self.attribute(self.value(node.value), node.attr, self.span(node))

    def attribute(self, owner: Value, name: str, span: Span) -> Value:
        """The value of `owner.name`."""
        if held := owner.fields.get(name) or owner.parsed.get(name):
            return self._with_label(held, name, span)
        # A loader's batches differ from rank to rank, and its settings do not.
        is_shared = name in ("shape", "dtype", "device") or owner.label.endswith("loader")
        value = Value(span, is_per_rank=owner.is_per_rank and not is_shared)
        value = self._with_label(value, name, span)
        if owner.name and value.by_rank == (..., ...):
            value.name = f"{owner.name}.{name}"
        if name == "data":
            value.wraps = (owner,)
        return value

    def _Subscript(self, node: ast.Subscript) -> Value:
        owner, key, span = self.value(node.value), self.value(node.slice), self.span(node)
        if owner.name == "os.environ":
            self._note_required(key, span)
            return self.variable(key, span)
        if owner.items is not None and key.constant in owner.items:
            return owner.items[key.constant]
        return Value(
            span,
            wraps=(owner,) if owner.items is None else (),
            is_per_rank=owner.is_per_rank,
            is_from_rank=any_from_rank([key]),
        )

    def _note_required(self, name: Value, span: Span | None) -> None:
        """Record that the script raises here unless the environment has that variable."""
        call = Call(libraries.READ_VARIABLE, "", span, arguments=[name], reach=self.reach)
        call.is_run, call.is_caught = self.is_run, self.is_caught
        self._record(call)

    def variable(self, name: Value, span: Span) -> Value:
        """The value of an environment variable."""
        ranked = self.rank_by_name(str(name.constant), span)
        if ranked is None:
            return Value(span, label="world_size" if name.constant == "WORLD_SIZE" else "")
        texts = (str(ranked.by_rank[0]), str(ranked.by_rank[1]))
        return Value(span, texts, is_global_rank=name.constant in ("RANK", "SLURM_PROCID"))

    def _List(self, node: ast.List | ast.Tuple | ast.Set) -> Value:
        items = [self.value(item) for item in node.elts]
        value = Value(
            self.span(node), is_list=True, is_per_rank=any(item.is_per_rank for item in items)
        )
        value.is_from_rank = len(items) > 1 and any_from_rank(items)  # one alone meets nobody
        if not any(isinstance(item, ast.Starred) for item in node.elts):
            value.items = dict(enumerate(items))
        return value

    _Tuple = _Set = _List

    def _Dict(self, node: ast.Dict) -> Value:
        items: dict[Any, Value] = {}
        for key, written in zip(node.keys, node.values, strict=True):
            value = self.value(written)
            if key:
                items[self.value(key).constant] = value
            else:
                items |= {...: value} if value.items is None else value.items
        return Value(self.span(node), items=None if ... in items else items)

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        operand = self.value(node.operand)
        is_flag = operand.constant is ... and operand.label.lower() in libraries.DISTRIBUTED_FLAGS
        if is_flag and isinstance(node.op, ast.Not):
            operand = Value.of(True)  # a script is followed as one of several ranks
        return applied(_OPERATORS.get(type(node.op)), self.span(node), operand)

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.combine(node.op, self.value(node.left), self.value(node.right), self.span(node))

    def combine(self, sign: ast.operator, left: Value, right: Value, span: Span) -> Value:
        """The result of a binary operator."""
        parts = [_constant_on(side, rank) for side in (left, right) for rank in range(2)]
        numeric = all(isinstance(part, int | float) for part in parts)
        allowed = numeric or not isinstance(sign, _ON_NUMBERS)
        return applied(_OPERATORS.get(type(sign)) if allowed else None, span, left, right)

    def _Compare(self, node: ast.Compare) -> Value:
        operands = [self.value(part) for part in (node.left, *node.comparators)]
        sign = type(node.ops[0])
        if _is_world_size(operands[0]) and operands[-1].constant == 1:
            operands[0] = Value.of(2)  # a script is followed as one of several ranks
        result = applied(
            _OPERATORS[sign] if len(operands) == 2 else None, self.span(node), *operands
        )
        return replace(
            result, is_per_rank=result.is_per_rank and sign not in (ast.Is, ast.IsNot, ast.In)
        )

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        reach, guard = self.reach, self.guard
        is_and = isinstance(node.op, ast.And)
        goes_on: Reach = (True, True)
        operands = []
        for written in node.values:
            operands.append(self.value(written))
            truth = operands[-1].truth if is_and else opposite(operands[-1].truth)
            goes_on = both(goes_on, truth)
            self.narrow(truth, self.span(written))
        self.reach, self.guard = reach, guard
        each = []
        for rank, result in enumerate(goes_on if is_and else opposite(goes_on)):
            parts = [operand.by_rank[rank] for operand in operands]
            decider = next(
                (part for part in parts if part is ... or bool(part) != is_and), parts[-1]
            )
            # `unknown or 4` is surely true, but is not 4.
            is_flag = all(part is ... or isinstance(part, bool) for part in parts)
            each.append(result if result is not None and is_flag else decider)
        return Value(
            self.span(node), (each[0], each[1]), is_per_rank=any(v.is_per_rank for v in operands)
        )

    def narrow(self, truth: Reach, test: Span) -> None:
        """Reduce `reach` to the ranks on which a test holds."""
        if truth[0] != truth[1] and False not in self.reach:
            self.guard = test
        self.reach = both(self.reach, truth)

    def _IfExp(self, node: ast.IfExp) -> Value:
        test, reach, guard = self.value(node.test), self.reach, self.guard
        sides = []
        for written, truth in ((node.body, test.truth), (node.orelse, opposite(test.truth))):
            self.narrow(truth, self.span(node.test))
            sides.append(self.value(written))
            self.reach, self.guard = reach, guard
        if test.truth[0] == test.truth[1] and test.truth != MAYBE:
            return sides[0 if test.truth[0] else 1]
        return merge_branches(sides[0], sides[1], test)

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        self.frames[-1][node.target.id] = value = self.value(node.value)
        return value

    def _Lambda(self, node: ast.expr) -> Value:
        return Value(self.span(node))

    def _ListComp(
        self, node: ast.ListComp | ast.GeneratorExp | ast.SetComp | ast.DictComp
    ) -> Value:
        inputs = [self.value(generator.iter) for generator in node.generators[:1]]
        called = {n.attr for n in ast.walk(node) if isinstance(n, ast.Attribute)}
        is_per_rank = inputs[0].is_per_rank and not called & libraries.ACCELERATE_COLLECTIVES
        item = ast.walk(node.value if isinstance(node, ast.DictComp) else node.elt)
        own = {
            n.id
            for each in node.generators
            for n in ast.walk(each.target)
            if isinstance(n, ast.Name)
        }
        inputs += [self._Name(n) for n in item if isinstance(n, ast.Name) and n.id not in own]
        return Value(self.span(node), is_per_rank=is_per_rank, is_from_rank=any_from_rank(inputs))

    _GeneratorExp = _SetComp = _DictComp = _ListComp

    def _record(self, call: Call) -> None:
        if call.reach != (False, False):
            call.order = len(self.script.calls)
            self.script.calls.append(call)
