"""What users' programs may name. Add to interface.json with each release, and never take away."""

import inspect
import json
from pathlib import Path

import click
import pytest

import firstfault
from firstfault.catalogue.loader import load
from firstfault.cli.app import root

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())


def test_the_python_interface_is_exactly_the_listed_one():
    assert sorted(firstfault.__all__) == RELEASED["python"]
    assert list(inspect.signature(firstfault.explain).parameters) == RELEASED["explain"]


@pytest.mark.parametrize("name", RELEASED["options"])
def test_no_option_is_gone(name):
    command = root.get_command(click.Context(root), name)
    assert set(RELEASED["options"][name]) <= {flag for each in command.params for flag in each.opts}


def test_no_cause_is_gone():
    assert set(RELEASED["causes"]) <= load().keys()
