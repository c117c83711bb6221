"""Evaluates a script's expressions for two ranks, and records the calls in them."""

from __future__ import annotations

import ast
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from firstfault.launch.commands.options import ParsedOptions
from firstfault.launch.python import libraries
from firstfault.launch.python.argument_classes import field_values
from firstfault.launch.python.libraries import parsed_fields, training_arguments
from firstfault.launch.python.values import (
    ALL_RANKS,
    MAYBE,
    Call,
    Definition,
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
_CONVERSIONS = {"int": int, "bool": bool, "str": str, "float": float}
_MUTATORS = ("update", "pop", "setdefault", "clear", "append", "extend", "insert", "remove")


def _apply(function: Callable[..., Any] | None, span: Span | None, *operands: Value) -> Value:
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
        is_from_rank=_any_from_rank(operands),
    )


def _any_from_rank(values: Iterable[Value]) -> bool:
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


class ExpressionInterpreter(ABC):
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

    @abstractmethod
    def enter(self, function: Definition, call: Call) -> Value:
        """Follow a function that the script defines, and return its result."""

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
            is_from_rank=_any_from_rank([key]),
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
        value.is_from_rank = len(items) > 1 and _any_from_rank(items)  # one alone meets nobody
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
        return _apply(_OPERATORS.get(type(node.op)), self.span(node), operand)

    def _BinOp(self, node: ast.BinOp) -> Value:
        return self.combine(node.op, self.value(node.left), self.value(node.right), self.span(node))

    def combine(self, sign: ast.operator, left: Value, right: Value, span: Span) -> Value:
        """The result of a binary operator."""
        parts = [_constant_on(side, rank) for side in (left, right) for rank in range(2)]
        numeric = all(isinstance(part, int | float) for part in parts)
        allowed = numeric or not isinstance(sign, _ON_NUMBERS)
        return _apply(_OPERATORS.get(type(sign)) if allowed else None, span, left, right)

    def _Compare(self, node: ast.Compare) -> Value:
        operands = [self.value(part) for part in (node.left, *node.comparators)]
        sign = type(node.ops[0])
        if _is_world_size(operands[0]) and operands[-1].constant == 1:
            operands[0] = Value.of(2)  # a script is followed as one of several ranks
        result = _apply(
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
        return Value(self.span(node), is_per_rank=is_per_rank, is_from_rank=_any_from_rank(inputs))

    _GeneratorExp = _SetComp = _DictComp = _ListComp

    def _Call(self, node: ast.Call) -> Value:
        receiver = None
        if isinstance(node.func, ast.Attribute):
            receiver = self.value(node.func.value)
            callee = self.attribute(receiver, node.func.attr, self.span(node.func))
            method = node.func.attr
        else:
            callee = self.value(node.func)
            method = callee.name.rpartition(".")[2] or getattr(node.func, "id", "")
        name = f"{receiver.name}.{method}" if receiver and receiver.name else callee.name
        call = Call(name, method, self.span(node), receiver)
        call.is_imported = "." in name and libraries.package(name) in self.script.imports
        self._read_arguments(node, call)
        call.reach, call.guard = self.reach, self.guard
        call.is_run, call.is_caught = self.is_run, self.is_caught
        if callee.definition and not callee.call:
            return self._call_defined(callee.definition, call)
        owner, wanted = (receiver, method) if receiver and not callee.call else (callee, "__call__")
        if owner.call and (found := _method_of(owner.definition, wanted)):
            return self.enter(found, replace(call, arguments=[owner, *call.arguments]))
        self._record(call)
        return self._result(call, callee)

    def _read_arguments(self, node: ast.Call, call: Call) -> None:
        for argument in node.args:
            value = self.value(argument)
            call.complete &= not isinstance(argument, ast.Starred)
            call.arguments += [value] * call.complete
        for keyword in node.keywords:
            value = self.value(keyword.value)
            if keyword.arg:
                call.keywords[keyword.arg] = value
            elif value.items is None:
                call.complete = False
            else:
                call.keywords |= {str(key): item for key, item in value.items.items()}

    def _record(self, call: Call) -> None:
        if call.reach != (False, False):
            call.order = len(self.script.calls)
            self.script.calls.append(call)

    def _call_defined(self, definition: Definition, call: Call) -> Value:
        """The result of calling a function or class that the script defines."""
        if not isinstance(definition.node, ast.ClassDef):
            return self.enter(definition, call)
        bases = [self.value(base).name for base in definition.node.bases]
        call.bases = tuple(bases) or ("object",)
        self._record(call)
        instance = Value(call.span, call=call, definition=definition)
        if initializer := _method_of(definition, "__init__"):
            self.enter(initializer, replace(call, arguments=[instance, *call.arguments]))
        return instance

    def _result(self, call: Call, callee: Value) -> Value:
        """What is known of the result of a call into a library or another file."""
        first = call.arguments[0] if call.arguments else None
        if call.name in _CONVERSIONS and first and len(call.arguments) == 1:
            converted = _apply(_CONVERSIONS[call.name], call.span, first)
            return replace(converted, is_global_rank=first.is_global_rank, label=first.label)
        if call.name in ("os.getenv", "os.environ.get") and first and call.span:
            return self.variable(first, call.span)
        if call.name == "dict" and not first:
            return Value(call.span, items=dict(call.keywords) if call.complete else None)
        if (
            not first
            and not call.keywords
            and (ranked := self.rank_by_name(call.method, call.span))
        ):
            return replace(ranked, is_global_rank=libraries.is_torch_dist(call))
        self._side_effects(call)
        inputs = [*call.arguments, *call.keywords.values(), call.receiver or callee]
        is_per_rank = libraries.gives_per_rank_value(call, inputs, seeded=self.seeded)
        if call.receiver and call.receiver.label == "self":
            # A method of its own that was not followed may reduce, or return something else.
            is_per_rank &= all(name != call.method for _, name in self.script.functions)
        result = Value(call.span, call=call, is_per_rank=is_per_rank)
        call.changed = result.fields
        is_list = call.name in ("range", "list", "tuple", "sorted") and _any_from_rank(inputs)
        result.is_from_rank = is_list or libraries.gives_own_group(call)
        self._describe_result(result, call)
        return result

    def _side_effects(self, call: Call) -> None:
        """Update what is known of the receiver and arguments that a call may change."""
        inputs = [*call.arguments, *call.keywords.values()]
        if call.method in libraries.ENTRY_POINTS:
            self._call_entry_point(call)
        if call.method == "backward" and (loss := inputs[0] if inputs else call.receiver):
            loss.is_per_rank = True
        if call.receiver and call.method in _MUTATORS:
            call.receiver.items = None
            call.receiver.is_per_rank |= call.method == "append" and any(
                v.is_per_rank for v in inputs
            )
        for value in inputs if libraries.is_in_other_file(call) else ():
            value.items = None
        for value in inputs[:1] if libraries.may_reduce_in_place(call) else ():
            for shared in (value, *value.wraps, *(value.items or {}).values()):
                shared.is_per_rank = False
            value.items = None

    def _call_entry_point(self, call: Call) -> None:
        """Follow the function that `mp.spawn(main, args=...)` or the like is given."""
        function = call.argument("fn", 0)
        if not function or not function.definition or function.call:
            return
        passed = call.argument("args", 1)
        arguments = [Value(call.span, (0, 1))] if call.method in libraries.SPAWNERS else []
        arguments += passed.items.values() if arguments and passed and passed.items else ()
        self._call_defined(
            function.definition, Call("", "", call.span, None, arguments, complete=False)
        )

    def _describe_result(self, result: Value, call: Call) -> None:
        """Fill in what the result of a known library call wraps or holds."""
        model = call.argument("model", 0) or call.argument("module")
        if libraries.is_prepare(call):
            parts = [_prepared(argument, call) for argument in call.arguments]
            result.is_per_rank = False
            if len(parts) == 1:
                result.wraps, result.is_per_rank = parts[0].wraps, parts[0].is_per_rank
            elif call.complete:
                result.items, result.is_list = dict(enumerate(parts)), True
        elif libraries.is_deepspeed_initialize(call):
            engine = Value(call.span, call=call)
            result.items = {0: engine, 1: Value(), 2: Value(is_per_rank=True), 3: Value()}
        elif model and (call.method in libraries.WRAPPERS or "PeftModel" in call.name):
            result.wraps = (model,)
        elif call.receiver and call.method in libraries.FLUENT:
            result.wraps = (call.receiver,)
        elif model and model.made_by("ArgumentParser") and not call.bases:
            result.wraps = (model,)  # such as `parser = deepspeed.add_config_arguments(parser)`
        elif call.method in ("parse_args", "parse_known_args") and not call.arguments:
            fields = parsed_fields(self.script, call.receiver, self.given)
            if call.method == "parse_args":
                result.fields |= fields
            else:
                result.items = {0: Value(call.span, fields=fields), 1: Value()}
        if call.method in ("parse_args_into_dataclasses", "parse_args_and_config"):
            self._add_dataclasses(result, call)

    def _add_dataclasses(self, result: Value, call: Call) -> None:
        """Fill in the TrainingArguments that HfArgumentParser makes from the command line."""
        parser = call.receiver.made_by("HfArgumentParser", "TrlParser") if call.receiver else None
        if not parser or not parser.arguments or call.arguments or "args" in call.keywords:
            return
        result.items = {}
        for index, kind in (parser.arguments[0].items or {0: parser.arguments[0]}).items():
            result.items[index] = part = Value(call.span)
            node = kind.definition.node if kind.definition else None
            if isinstance(node, ast.ClassDef) and call.method == "parse_args_into_dataclasses":
                part.parsed = field_values(node, self.given)
            if self._is_training_arguments(kind):
                has_defaults = kind.name.endswith("TrainingArguments") and not kind.definition
                has_defaults &= parser.method == "HfArgumentParser"
                part.call = training_arguments(self.given, has_defaults=has_defaults)
                part.call.reach, part.call.changed = ALL_RANKS, part.fields
                self._record(part.call)

    def _is_training_arguments(self, kind: Value) -> bool:
        node = kind.definition.node if kind.definition else None
        bases = [self.value(base) for base in node.bases] if isinstance(node, ast.ClassDef) else []
        calls = (Call(each.name, each.name.rpartition(".")[2], None) for each in (kind, *bases))
        return any(map(libraries.is_training_arguments, calls))


def _prepared(argument: Value, call: Call) -> Value:
    """What `Accelerator.prepare` returns for one argument. A loader becomes per-rank."""
    is_loader = argument.label.endswith("loader") or bool(argument.made_by("DataLoader"))
    return Value(call.span, call=call, wraps=(argument,), is_per_rank=is_loader)


def _method_of(definition: Definition | None, name: str) -> Definition | None:
    """A method of the script's own class, unless an unknown decorator wraps it."""
    for node in definition.node.body if definition else ():
        if definition and isinstance(node, ast.FunctionDef) and node.name == name:
            is_plain = not node.decorator_list or is_for_rank_zero(node)
            return Definition(node, definition.outer) if is_plain else None
    return None


def is_for_rank_zero(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """Whether a decorator such as `rank_zero_only` keeps the other ranks out."""
    names = (getattr(each, "attr", getattr(each, "id", "")) for each in node.decorator_list)
    return any(name in libraries.FIRST_RANK_DECORATORS for name in names)
