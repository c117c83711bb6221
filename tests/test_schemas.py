import json
from typing import get_args

import pytest
from jsonschema import Draft202012Validator, ValidationError

from firstfault.catalogue.loader import load
from firstfault.model import report
from firstfault.render import catalogue
from firstfault.render.json import render_json
from tests.render import samples
from tests.schemas import KINDS, schema, validate

DOCUMENTS = {
    **{name: ("diagnosis", value) for name, value in samples.DIAGNOSES.items()},
    **{name: ("findings", value) for name, value in samples.FINDINGS.items()},
    "triage": ("triage", samples.TRIAGE),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_schema_is_a_json_schema(kind):
    Draft202012Validator.check_schema(schema(kind))


@pytest.mark.parametrize("name", DOCUMENTS)
def test_what_is_printed_keeps_to_its_schema(name):
    kind, value = DOCUMENTS[name]
    document = json.loads(render_json(value.to_dict()))
    assert document == value.to_dict()
    validate(document, kind)


def test_the_catalogue_keeps_to_its_schema():
    validate(catalogue.document(load().values()), "causes")


@pytest.mark.parametrize(
    "name", ["Outcome", "Category", "Confidence", "Action", "Strength", "ChangeKind"]
)
def test_closed_sets_are_those_of_the_model(name):
    listed = schema("diagnosis")["$defs"][name.lower()]["enum"]
    assert listed == list(get_args(getattr(report, name)))


@pytest.mark.parametrize(
    "damage",
    [
        lambda document: document.pop("ended"),
        lambda document: document.update(outcome="no-failure"),
        lambda document: document["cause"].update(ranks=["1"]),
        lambda document: document["cause"]["evidence"][0].update(text="x" * 501),
        lambda document: document["job"].update(undescribed=1),
    ],
)
def test_a_wrong_document_is_refused(damage):
    document = samples.FAILED.to_dict()
    damage(document)
    with pytest.raises(ValidationError):
        validate(document, "diagnosis")
