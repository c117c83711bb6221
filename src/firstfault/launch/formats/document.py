"""A config as a tree of values that know their place."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from firstfault.launch.text import Span, Word

DEEPEST = 40  # real configs nest four deep


class MalformedError(Exception):
    """A file that its own reader would refuse."""

    def __init__(self, span: Span, problem: str) -> None:
        super().__init__(problem)
        self.span, self.problem = span, problem


@dataclass
class Node:
    """A scalar, a list, or a table of nodes. `value` is `...` where it cannot be known."""

    value: Any
    span: Span
    key: Span | None = None
    repeats: list[tuple[str, Node]] = field(default_factory=list)  # keys that were given again

    @property
    def table(self) -> dict[str, Node]:
        return self.value if isinstance(self.value, dict) else {}

    def get(self, path: str) -> Node | None:
        """The node at a dotted path."""
        node: Node | None = self
        for key in path.split("."):
            node = node.table.get(key) if node else None
        return node

    def at(self, path: str, default: Any = None) -> Any:
        node = self.get(path)
        return default if node is None else node.value

    def put(self, key: str, node: Node) -> None:
        if key in self.value:
            self.repeats.append((key, node))
        self.value[key] = node

    @property
    def word(self) -> Word:
        """A scalar as a command line would give it."""
        text = str(self.value)
        return Word.of(text.lower() if isinstance(self.value, bool) else text, self.span)
