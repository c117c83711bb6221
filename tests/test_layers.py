"""The direction of imports, as docs/architecture.md draws it."""

import ast
import functools
import sys
from collections import Counter
from pathlib import Path

import pytest

import firstfault

ROOT = Path(firstfault.__file__).parent
LAYERS = {
    "cli": 7,
    "mcp": 6,
    **dict.fromkeys(("run", "check", "triage"), 5),
    "api": 4,
    "diagnose": 3,
    "compare": 3,
    **dict.fromkeys(("read", "catalogue", "advice", "reason", "launch", "render", "privacy"), 2),
    "anomalies": 2,
    "model": 1,
    "probe": 0,
}
FILES = [path for part in LAYERS for path in sorted((ROOT / part).rglob("*.py"))]


@functools.cache
def nodes_of(path):
    return list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))


def imports(path):
    for node in nodes_of(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def part_of(path):
    return path.relative_to(ROOT).parts[0]


def test_every_package_has_a_layer():
    assert {path.parent.name for path in ROOT.glob("*/*.py")} == LAYERS.keys()


def test_a_layer_imports_only_lower_layers():
    wrong = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in FILES
        for name in imports(path)
        if name.startswith("firstfault.")
        and (target := name.split(".")[1]) in LAYERS
        and target != part_of(path)
        and LAYERS[target] >= LAYERS[part_of(path)]
    ]
    assert not wrong


def test_other_layers_use_only_the_probes_shared_modules():
    used = {
        name.split(".")[2]
        for path in FILES
        for name in imports(path)
        if name.startswith("firstfault.probe.")
    }
    assert used == {"system", "stacks", "environment"}


@pytest.mark.parametrize("part", ["model", "reason", "probe"])
def test_the_core_needs_only_the_standard_library(part):
    used = {
        name.partition(".")[0] for path in FILES if part_of(path) == part for name in imports(path)
    }
    assert used <= {*sys.stdlib_module_names, "firstfault"}


def test_the_reasoning_has_no_patterns_and_does_no_io():
    used = {
        name.partition(".")[0]
        for path in FILES
        if part_of(path) == "reason"
        for name in imports(path)
    }
    assert used.isdisjoint({"re", "os", "io", "pathlib", "subprocess", "socket", "time"})


def test_no_class_name_is_defined_twice():
    nodes = (node for path in FILES for node in nodes_of(path))
    counts = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    # The public Diagnosis adds printing to the model's, which may not import a renderer.
    assert {name for name, count in counts.items() if count > 1} == {"Diagnosis"}


def test_every_module_and_public_class_says_what_it_is():
    bare = [
        f"{path.relative_to(ROOT)} {getattr(node, 'name', '')}"
        for path in FILES
        for node in nodes_of(path)
        if isinstance(node, ast.Module) or (isinstance(node, ast.ClassDef) and node.name[0] != "_")
        if not ast.get_docstring(node)
    ]
    assert not bare
