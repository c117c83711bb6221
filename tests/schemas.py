"""Hold a JSON document to its shipped schema."""

import json
from functools import cache
from importlib.resources import files

from jsonschema import Draft202012Validator
from referencing import Registry, Resource

KINDS = ("diagnosis", "findings", "triage", "causes", "status")


def schema(kind):
    return json.loads((files("firstfault") / "schemas" / f"{kind}.schema.json").read_text())


def _closed(node):
    """Users must allow for new fields. Our own output may hold none that is not described."""
    if not isinstance(node, dict):
        return node
    closed = {key: _closed(value) for key, value in node.items()}
    return {**closed, "additionalProperties": False} if "required" in node else closed


@cache
def validator(kind):
    resources = [
        (f"{each}.schema.json", Resource.from_contents(_closed(schema(each)))) for each in KINDS
    ]
    return Draft202012Validator(
        _closed(schema(kind)), registry=Registry().with_resources(resources)
    )


def validate(document, kind):
    """A field that was added to the model belongs in src/firstfault/schemas/ too."""
    validator(kind).validate(document)
