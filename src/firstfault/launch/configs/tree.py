"""Reads JSON and YAML into a tree of values that know where they were written."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import yaml

from firstfault.launch.text import SourceText, Span, Word
from firstfault.model.errors import InputError

MAX_DEPTH = 40  # real configs nest four deep
_Scan = Callable[[str, int], tuple[Any, int]]
MOST_VALUES = 20_000
_MERGE = "tag:yaml.org,2002:merge"


class MalformedError(Exception):
    """A syntax error for which the file's real reader would refuse it."""

    def __init__(self, span: Span, problem: str) -> None:
        super().__init__(problem)
        self.span, self.problem = span, problem


@dataclass
class ConfigNode:
    """A scalar, a list, or a table of nodes. `value` is `...` where it cannot be known."""

    value: Any
    span: Span
    key: Span | None = None
    repeats: list[tuple[str, ConfigNode]] = field(
        default_factory=list
    )  # keys that were given again

    @property
    def table(self) -> dict[str, ConfigNode]:
        return self.value if isinstance(self.value, dict) else {}

    def get(self, path: str) -> ConfigNode | None:
        """The node at a dotted path."""
        node: ConfigNode | None = self
        for key in path.split("."):
            node = node.table.get(key) if node else None
        return node

    def at(self, path: str, default: Any = None) -> Any:
        """The value at a dotted path, or `default`."""
        node = self.get(path)
        return default if node is None else node.value

    def put(self, key: str, node: ConfigNode) -> None:
        """Add an entry to a table, and remember it if its key is repeated."""
        if key in self.value:
            self.repeats.append((key, node))
        self.value[key] = node

    @property
    def word(self) -> Word:
        """A scalar as a command line would give it."""
        text = str(self.value)
        return Word.of(text.lower() if isinstance(self.value, bool) else text, self.span)


def read_json(source: SourceText) -> ConfigNode:
    """The tree of strict JSON. Raises MalformedError, or InputError if it is too deep."""
    decoder: Any = json.JSONDecoder(object_pairs_hook=tuple)
    parse_object, parse_array = decoder.parse_object, decoder.parse_array
    depth = 0

    def placed(scan: _Scan) -> _Scan:
        def scan_node(text: str, start: int) -> tuple[ConfigNode, int]:
            nonlocal depth
            depth += 1
            if depth > MAX_DEPTH:
                raise InputError(f"{source.name}: nested over {MAX_DEPTH} levels deep")
            value, end = scan(text, start)
            depth -= 1
            return node_from(value, Span(source, start, end)), end

        return scan_node

    # Only the scanner that is written in Python lets a caller see where each value lies.
    decoder.parse_object = lambda at, strict, scan, *more: parse_object(
        at, strict, placed(scan), *more
    )
    decoder.parse_array = lambda at, scan, *more: parse_array(at, placed(scan), *more)
    decoder.scan_once = placed(json.scanner.py_make_scanner(decoder))  # type: ignore[attr-defined]
    try:
        root: ConfigNode = decoder.decode(source.text)
    except json.JSONDecodeError as error:
        raise _malformed(source, error) from None
    except ValueError:
        raise InputError(f"{source.name}: holds a number with thousands of digits") from None
    return root


def node_from(value: Any, span: Span) -> ConfigNode:
    """A node from a parser's value, in which a tuple of pairs is a table."""
    if not isinstance(value, tuple):
        return ConfigNode(value, span)
    table, text, after = ConfigNode({}, span), span.source.text, span.start
    for key, child in value:
        at = text.rfind(key, after, child.span.start)
        child.key = Span(span.source, at, at + len(key)) if at >= 0 else None
        table.put(key, child)
        after = child.span.end
    return table


def _malformed(source: SourceText, error: json.JSONDecodeError) -> MalformedError:
    """The error at the line to mend. Python notices a missing or extra comma a line later."""
    before = source.text[: error.pos].rstrip()
    at, problem = error.pos, error.msg[0].lower() + error.msg[1:].removesuffix(" at")
    if before.endswith(",") and source.text[at : at + 1] in ("}", "]"):
        at, problem = len(before) - 1, "a comma before the closing bracket"
    elif "trailing comma" in problem:
        problem = "a comma before the closing bracket"
    elif source.text[at : at + 1] in ("#", "/"):
        problem = "JSON has no comments"
    elif not source.text[at:].strip():
        at, problem = len(before), "the file ends before its brackets are closed"
    elif "',' delimiter" in problem:
        at, problem = len(before), "a comma is missing"
    return MalformedError(Span(source, at, at), problem)


class _ShallowYamlLoader(yaml.SafeLoader):
    """A loader that refuses deep nesting early, since PyYAML takes quadratic time over it."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level + len(self.indents) > MAX_DEPTH:
            raise RecursionError
        super().fetch_more_tokens()


class _YamlTreeBuilder:
    """Turns PyYAML's nodes into ours, with a limit on how far aliases may expand."""

    def __init__(self, source: SourceText) -> None:
        self.source, self.loader, self.count = source, _ShallowYamlLoader(source.text), 0

    def span(self, node: yaml.Node) -> Span:
        return Span(self.source, node.start_mark.index, node.end_mark.index)

    def build(self, node: yaml.Node, depth: int) -> ConfigNode:
        self.count += 1
        if self.count > MOST_VALUES:
            raise InputError(f"{self.source.name}: expands to over {MOST_VALUES:,} values")
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            return ConfigNode([self.build(item, depth + 1) for item in node.value], self.span(node))
        if isinstance(node, yaml.MappingNode):
            return self.build_table(node, depth)
        try:
            return ConfigNode(self.loader.construct_object(node), self.span(node))
        except (ValueError, KeyError, AttributeError, IndexError) as error:
            raise MalformedError(self.span(node), f"not a valid value ({error})") from None

    def build_table(self, node: yaml.MappingNode, depth: int) -> ConfigNode:
        table, merged = ConfigNode({}, self.span(node)), list[ConfigNode]()
        for key, value in node.value:
            child = self.build(value, depth + 1)
            if key.tag == _MERGE:
                merged += child.value if isinstance(child.value, list) else [child]
            elif isinstance(key, yaml.ScalarNode):
                child.key = self.span(key)
                table.put(key.value, child)
            else:
                raise MalformedError(self.span(key), "a key must be a plain value")
        for other in merged:
            for name, child in other.table.items():
                table.value.setdefault(name, child)
        return table


def read_yaml(source: SourceText) -> ConfigNode:
    """The tree of what `yaml.safe_load` would read. Raises as `read_json` does."""
    with _yaml_errors(source):
        builder = _YamlTreeBuilder(source)
        root = builder.loader.get_single_node()
        return builder.build(root, 0) if root else ConfigNode(None, source.line_span(0))


def read_yaml_documents(source: SourceText) -> list[ConfigNode]:
    """Like `read_yaml`, for a file of any number of documents."""
    with _yaml_errors(source):
        builder, documents = _YamlTreeBuilder(source), []
        while builder.loader.check_node() and (root := builder.loader.get_node()):
            documents.append(builder.build(root, 0))
        return documents


@contextmanager
def _yaml_errors(source: SourceText) -> Iterator[None]:
    """Turn PyYAML's errors into ours."""
    try:
        yield
    except RecursionError:
        raise InputError(f"{source.name}: nested over {MAX_DEPTH} levels deep") from None
    except yaml.MarkedYAMLError as error:
        # An unclosed quote or a key with no colon is noticed later than it was written.
        unclosed = error.context_mark and "while scanning" in (error.context or "")
        mark = error.context_mark if unclosed else error.problem_mark
        at = min(mark.index if mark else 0, len(source.text.rstrip()))
        raise MalformedError(Span(source, at, at), error.problem or "not valid YAML") from None
    except yaml.reader.ReaderError as error:
        span = Span(source, error.position, error.position)
        raise MalformedError(span, "a control character that YAML does not allow") from None
