"""Follows the calls in a script: records each one, and works out what it returns and changes."""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from dataclasses import replace

from firstfault.launch.python import libraries
from firstfault.launch.python.argument_classes import field_values
from firstfault.launch.python.expressions import ExpressionInterpreter, any_from_rank, applied
from firstfault.launch.python.libraries import parsed_fields, training_arguments
from firstfault.launch.python.values import (
    ALL_RANKS,
    Call,
    Definition,
    Value,
)

_CONVERSIONS = {"int": int, "bool": bool, "str": str, "float": float}
_MUTATORS = ("update", "pop", "setdefault", "clear", "append", "extend", "insert", "remove")


class CallInterpreter(ExpressionInterpreter, ABC):
    """Evaluates calls too: of libraries, and of the script's own functions and classes."""

    @abstractmethod
    def enter(self, function: Definition, call: Call) -> Value:
        """Follow a function that the script defines, and return its result."""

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
            converted = applied(_CONVERSIONS[call.name], call.span, first)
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
        is_list = call.name in ("range", "list", "tuple", "sorted") and any_from_rank(inputs)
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
