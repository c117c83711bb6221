"""Recognises firstfault's own reports among the inputs, and opens a saved diagnosis again."""

from __future__ import annotations

import json
import re
from dataclasses import fields
from typing import get_args

from firstfault.decoding import decode
from firstfault.model.errors import InputError
from firstfault.model.report import SCHEMA, Diagnosis, Outcome
from firstfault.read.sources.exports import without_fence
from firstfault.read.typed import rebuild

_DIAGNOSIS_KEYS = {part.name for part in fields(Diagnosis)} - {"findings"}  # lint's has that too


def is_saved_diagnosis(head: bytes) -> bool:
    """Whether a file that starts with these bytes (a few hundred will do) is a saved diagnosis."""
    if b"{" not in head[:256]:
        return False
    start = "".join(without_fence(decode(head)).split())
    first_key = start[2:].partition('"')[0] if start.startswith('{"') else None
    # The keys may be in any order, as after `jq -S`.
    if first_key == "alternatives" or (first_key in _DIAGNOSIS_KEYS and '"evidence":' in start):
        return True
    top = start[1:].partition("{")[0]  # a triage has these keys too, but further in
    has_outcome = any(f'"outcome":"{outcome}"' in top for outcome in get_args(Outcome))
    return bool(first_key) and has_outcome and '"schema":' in top and '"ended":' in top


def load_diagnosis(data: bytes, name: str) -> Diagnosis:
    """The diagnosis in a saved JSON file.

    Unknown keys are left out, and missing ones take their defaults.
    """
    try:
        document = json.loads(without_fence(decode(data)), parse_int=_number, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: this saved diagnosis is damaged or cut short: {error}") from None
    schema = document.get("schema") if isinstance(document, dict) else None
    if type(schema) is not int or schema < 1:
        raise InputError(f"{name}: not a saved diagnosis: it has no schema number")
    if schema > SCHEMA:
        raise InputError(
            f"{name}: saved by a newer firstfault (schema {schema}; this one reads {SCHEMA}):"
            " upgrade to open it"
        )
    try:
        return rebuild(Diagnosis, document)
    except ValueError as error:
        raise InputError(f"{name}: this saved diagnosis is damaged: {error}") from None


def _number(text: str) -> float:
    """A JSON number. No count or duration that a report can show is as large as those refused."""
    number = int(text) if text.lstrip("-").isdigit() else float(text)
    if abs(number) >= 2**63:
        raise ValueError("a number is too large")
    return number


_REPORT_STARTS = (
    rb"(?s)(?:first fault|failed|stalled): .*\n(?:confirmed|likely cause|cause unknown):\s",
    rb"no (?:failure|verdict): the (?:job ended|input stops)",
    rb"## (?:First fault|Failed|Stalled|No failure|No verdict|Result): ",
    rb"(?:## )?[\d,]+ jobs?: +[\d,]+ (?:failed|stalled|recovered|(?:ended )?with no failure)",
    rb"(?:error|warning|note): (?:.*\n +)*?.*\[[a-z\d]+(?:-[a-z\d]+)+\]\n  [A-Z`]",
    rb"(?:## )?(?i:starting|running|stalled|ended): +\S.*, attempt \d",
    rb'\{\s+"schema": \d+,\s+"state": "',
    rb"(?:passed|skipped|result): +\S",
    rb'(?s)<!doctype html>.*<meta name="generator" content="firstfault">',
    rb'\{\s+"schema": \d+,\s+"(?:causes|findings)": \[',
)


def is_own_report(head: bytes) -> bool:
    """Whether a file that starts so is a report of ours, which quotes errors but is no evidence."""
    return any(re.match(start, head[:1024]) for start in _REPORT_STARTS)
