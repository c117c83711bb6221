"""Take secrets, and the names and addresses of people, out of a report.

`secrets.mask` and `redact.redact` do that. This module has what both need: a way to change every
piece of free text in a report.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

from firstfault.model.report import Evidence

AnyReport = TypeVar("AnyReport")

# Our own fixed words, and lists of ranks, which can be long.
_KEPT = frozenset(
    {"id", "cause_id", "category", "confidence", "action", "outcome", "part", "severity", "setting"}
    | {"standing", "strength", "ranks", "ranks_seen", "kind", "compared"}
)


def rewrite(
    report: AnyReport, change: Callable[[str], str], quoted: list[Evidence] | None = None
) -> AnyReport:
    """A copy of the report with `change` applied to each text, in whatever fields it has.

    Each quote that it meets is added to `quoted`.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, tuple):
            if quoted is not None and isinstance(value, Evidence):
                quoted.append(value)
            if hasattr(value, "_fields"):
                return type(value)(**parts(value, value._fields))
            return value if value and isinstance(value[0], int) else tuple(map(visit, value))
        if isinstance(value, Mapping):
            return {change(key): visit(item) for key, item in value.items()}
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **parts(value, [part.name for part in fields(value)]))
        return value

    def parts(value: Any, names: Any) -> dict[str, Any]:
        return {
            name: getattr(value, name) if name in _KEPT else visit(getattr(value, name))
            for name in names
        }

    changed: AnyReport = visit(report)
    return changed


def texts(report: object, quoted: list[Evidence] | None = None) -> list[str]:
    """Each distinct text that `rewrite` would change, in the order of the report."""
    found: dict[str, str] = {}
    rewrite(report, lambda text: found.setdefault(text, text), quoted)
    return list(found)


class WordFinder:
    """Finds any number of words in a text, in time that does not grow with their number."""

    def __init__(self, words: Collection[str]) -> None:
        self._words = words
        self._shortest = min(map(len, words), default=0)
        lengths: dict[str, set[int]] = defaultdict(set)
        for word in words:
            lengths[word[: self._shortest]].add(len(word))
        self._lengths = {start: sorted(own, reverse=True) for start, own in lengths.items()}

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Every occurrence, from the left; of those that start together, the longest first."""
        for start in range(len(text) if self._words else 0):
            for length in self._lengths.get(text[start : start + self._shortest], ()):
                if start + length <= len(text) and text[start : start + length] in self._words:
                    yield start, start + length
