"""What can be known of a script's values and calls without running it.

The script is followed for two ranks at once, rank 0 and one other, so most things come in pairs.
As in a config's nodes, `...` is a value that cannot be known.
"""

from __future__ import annotations

import ast
from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from firstfault.launch.configs.tree import MAX_DEPTH, ConfigNode
from firstfault.launch.text import SourceText, Span

Reach = tuple[bool | None, bool | None]  # whether each of the two ranks gets here; None is maybe
ALL_RANKS: Reach = (True, True)
NO_RANKS: Reach = (False, False)
MAYBE: Reach = (None, None)


class Definition(NamedTuple):
    """A function or class of the script, with the variables that it can see."""

    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    outer: tuple[dict[str, Value], ...]


@dataclass(eq=False)
class Value:
    """What is known of the value of an expression, and of where it came from."""

    span: Span | None = None
    by_rank: tuple[Any, Any] = (..., ...)  # its constant on rank 0, and on the other rank
    name: str = ""  # the dotted name that it was imported by, or that is defined nowhere
    label: str = ""  # the variable or attribute that it was first read from
    call: Call | None = None  # what made it
    wraps: tuple[Value, ...] = ()  # what it stands for: a model in DDP, either side of a branch
    items: dict[Any, Value] | None = None  # of a dict, or of a list by index
    is_list: bool = False
    fields: dict[str, Value] = field(default_factory=dict)
    parsed: dict[str, Value] = field(default_factory=dict)  # a dataclass's fields, as first set
    definition: Definition | None = None  # itself or, with `call`, its class
    is_per_rank: bool = False  # computed from this rank's data or clock, and not reduced
    is_global_rank: bool = False
    is_from_rank: bool = False  # computed from the global rank, or from this rank's own group
    is_setting: bool = False  # the same on every rank, even if it is called "rank"

    @staticmethod
    def of(constant: Any, span: Span | None = None) -> Value:
        return Value(span, (constant, constant))

    @property
    def constant(self) -> Any:
        """Its value if that is known and the same on both ranks, and otherwise `...`."""
        first, other = self.by_rank
        return first if type(first) is type(other) and first == other else ...

    @property
    def truth(self) -> Reach:
        """Whether it is true on each of the two ranks."""
        first, other = (None if each is ... else bool(each) for each in self.by_rank)
        return first, other

    def origins(self) -> Iterator[Call]:
        """The calls that may have made it, or what it wraps."""
        seen, waiting = set(), [self]
        while waiting:
            value = waiting.pop()
            if value not in seen:
                seen.add(value)
                waiting += value.wraps
                if value.call:
                    yield value.call

    def made_by(self, *methods: str) -> Call | None:
        """The call to one of `methods` that may have made it, or what it wraps."""
        return next((call for call in self.origins() if call.method in methods), None)

    def as_node(self, span: Span, depth: int = 0) -> ConfigNode:
        """A dict written in the script, in the shape of a config file."""
        span = self.span or span
        if self.items is None or depth > MAX_DEPTH // 8:
            return ConfigNode(self.constant, span)
        nodes = {key: item.as_node(span, depth + 1) for key, item in self.items.items()}
        table = {str(key): node for key, node in nodes.items()}
        return ConfigNode(list(nodes.values()) if self.is_list else table, span)


@dataclass(eq=False)
class Call:
    """A call in the script, with its arguments and the ranks that reach it."""

    name: str  # dotted, with imports resolved; empty for a method of some value
    method: str  # the last part of the name
    span: Span | None
    receiver: Value | None = None
    arguments: list[Value] = field(default_factory=list)
    keywords: dict[str, Value] = field(default_factory=dict)
    complete: bool = True  # False when `*` or `**` hides some arguments
    reach: Reach = ALL_RANKS
    guard: Span | None = None  # the test that keeps one of the two ranks away
    is_run: bool = True  # False in a function that the script itself never calls
    is_caught: bool = False  # an exception from it would be swallowed
    is_optional: bool = False  # it is under a test on a setting whose value is unknown
    is_imported: bool = False  # False for a name that a pasted fragment never imports
    bases: tuple[str, ...] = ()  # for a class of the script's own
    order: int = 0  # its index in `TrainingScript.calls`
    changed: Mapping[str, Value] = field(default_factory=dict)  # attributes set on the result

    @property
    def surely_runs(self) -> bool:
        """Whether some rank is sure to make it, with no handler for an exception from it."""
        return self.is_run and True in self.reach and not self.is_caught

    def argument(self, keyword: str, position: int | None = None) -> Value | None:
        if position is not None and position < len(self.arguments):
            return self.arguments[position]
        return self.keywords.get(keyword)

    def constant(self, keyword: str, default: Any = ..., position: int | None = None) -> Any:
        """An argument's constant, `default` if it is surely not given, or `...` if unknown."""
        if keyword in self.changed:
            return ...
        value = self.argument(keyword, position)
        return value.constant if value else default if self.complete else ...

    def span_of(self, keyword: str) -> Span | None:
        """Where a keyword argument was written, or else the call."""
        value = self.keywords.get(keyword)
        return value.span if value and value.span else self.span


class Loop(NamedTuple):
    """The calls in a loop, and the ways out of it that not every rank is sure to take."""

    calls: list[Call]
    exits: list[LoopExit]


class LoopExit(NamedTuple):
    """A `break`, `continue`, `return`, `exit` or `while` test, and the test that leads to it."""

    keyword: str
    span: Span
    test: Span
    reach: Reach
    order: int


@dataclass
class TrainingScript:
    """The calls and loops that following a script has found."""

    source: SourceText
    calls: list[Call] = field(default_factory=list)  # in the order in which they run
    loops: list[Loop] = field(default_factory=list)
    functions: list[tuple[Span, str]] = field(default_factory=list)
    imports: set[str] = field(default_factory=set)  # top-level names
    sure_import_lines: set[int] = field(default_factory=set)  # where a failure ends the script
    variables: dict[str, Value] = field(default_factory=dict)  # what it surely puts in os.environ
    result: Value | None = None  # of the function that is called after the import, if one is
    is_partial: bool = False  # too long to follow every call

    def calls_to(self, *methods: str) -> list[Call]:
        return [call for call in self.calls if call.method in methods]

    def function_at(self, place: Span) -> str:
        """The name of the innermost function around `place`."""
        at = bisect(self._function_changes, place.start, key=lambda change: change[0])
        return self._function_changes[at - 1][1]

    @cached_property
    def _function_changes(self) -> list[tuple[int, str]]:
        """Each offset from which another function is the innermost."""
        changes, around = [(0, "<module>")], [(1 << 62, "<module>")]
        spans = sorted({(span.start, span.end, name) for span, name in self.functions})
        for start, end, name in [*spans, (1 << 61, 0, "")]:
            while around[-1][0] <= start:
                changes.append((around.pop()[0], around[-1][1]))
            changes.append((start, name))
            around.append((end, name))
        return changes


def is_some_ranks_only(reach: Reach) -> bool:
    """Whether exactly one of the two ranks surely does not get here."""
    return (reach[0] is False) != (reach[1] is False)


def both(first: Reach, second: Reach) -> Reach:
    """`first and second` for each rank."""
    left, right = (
        False if False in pair else None if None in pair else True
        for pair in zip(first, second, strict=True)
    )
    return left, right


def opposite(reach: Reach) -> Reach:
    first, other = (None if each is None else not each for each in reach)
    return first, other


def merge_branches(taken: Value | None, other: Value | None, test: Value) -> Value:
    """What a variable holds after a branch on `test`."""
    if taken is other and taken:
        return taken
    sides = tuple(side for side in (taken, other) if side)
    if len(sides) == 1 and (sides[0].name or sides[0].definition):
        return sides[0]
    pair = []
    for rank, truth in enumerate(test.truth):
        yes, no = (side.by_rank[rank] if side else ... for side in (taken, other))
        pair.append((yes if truth else no) if truth is not None else yes if yes == no else ...)
    merged = Value(sides[0].span if sides else None, (pair[0], pair[1]), wraps=sides)
    if len(sides) == 2 and sides[0].name == sides[1].name:
        merged.name = sides[0].name
    depends = test.is_per_rank or test.truth[0] != test.truth[1]
    merged.is_per_rank = any(side.is_per_rank for side in sides) or (
        depends and ... in pair and all(side.call is None for side in sides) and len(sides) == 2
    )
    return merged
