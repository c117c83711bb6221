"""What a script's names, attributes and items stand for: its imports and assignments."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import Any

from firstfault.launch.options import Options
from firstfault.launch.script.calls import Calls
from firstfault.launch.script.values import EVERYONE, Exit, Value, either, is_one_sided
from firstfault.launch.text import Source, Span


@dataclass
class Activation:
    """One call of a function."""

    returns: list[tuple[Value, Value]] = field(default_factory=list)  # with the test around each
    loops: list[list[Exit]] = field(default_factory=list)
    outer_names: set[str] = field(default_factory=set)
    own_test: Span | None = None  # the test on this rank's own data that we are under


class Bindings(Calls):
    def __init__(self, source: Source, given: Options, *, alone_on_node: bool) -> None:
        super().__init__(source, given, alone_on_node=alone_on_node)
        self.now = Activation()

    def _Import(self, node: ast.Import) -> None:
        for each in node.names:
            top = each.name.partition(".")[0]
            self.script.imports.add(top)
            self.frames[-1][each.asname or top] = Value(name=each.name if each.asname else top)

    def _ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "_" * node.level + (node.module or "")  # a relative import is no library's
        self.script.imports.add(module.partition(".")[0])
        for each in node.names:
            self.frames[-1][each.asname or each.name] = Value(name=f"{module}.{each.name}")

    def _Global(self, node: ast.Global | ast.Nonlocal) -> None:
        self.now.outer_names.update(node.names)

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
        if isinstance(target, ast.Name):
            for frame in self.frames[:-1] if target.id in self.now.outer_names else ():
                frame[target.id] = either(value, frame.get(target.id), Value())
            self.frames[-1][target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            parts = value.items or {}
            for index, each in enumerate(target.elts):
                parts = {} if isinstance(each, ast.Starred) else parts
                self.bind(each, parts.get(index) or Value(value.span, is_own=value.is_own))
        elif isinstance(target, ast.Starred):
            self.bind(target.value, value)
        elif isinstance(target, ast.Attribute):
            self._store(self.value(target.value).fields, target.attr, value)
        elif isinstance(target, ast.Subscript):
            owner, key = self.value(target.value), self.value(target.slice).constant
            if owner.name == "os.environ" and self.is_run and self.reach == EVERYONE:
                self.script.variables[str(key)] = value
            elif owner.items is not None and key is not ...:
                self._store(owner.items, key, value)
            else:
                owner.items = None

    def _store(self, parts: dict[Any, Value], key: Any, value: Value) -> None:
        """An object outlives the branch or turn that changes it, so only a sure change is known."""
        if self.reach == EVERYONE and self.is_run and not self.now.loops:
            parts[key] = value
            return
        test = Value(is_own=bool(self.now.own_test) or is_one_sided(self.reach))
        parts[key] = either(value, parts.get(key), test)
