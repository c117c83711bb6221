"""The termination message fits Kubernetes' limit, and keeps what matters."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault.render.termination import render_termination_message
from firstfault.render.text import render_diagnosis
from tests.render.samples import DIAGNOSES, FAILED


@pytest.mark.parametrize("name", DIAGNOSES)
def test_a_report_that_fits_is_whole(name):
    message = render_termination_message(DIAGNOSES[name], "runs/a")
    assert message.startswith(render_diagnosis(DIAGNOSES[name]))
    assert message.endswith("; the evidence is in runs/a\n")


def test_long_notes_go_before_the_fix():
    message = render_termination_message(replace(FAILED, notes=("много слов " * 400,)), None)
    assert FAILED.cause.fixes[0][:30] in message
    assert message.endswith("\naction: fix\n")


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text("aé語😀 \x1b\udc80", min_size=1, max_size=7), st.integers(1, 3000))
def test_any_text_is_cut_between_characters(piece, count):
    long = replace(FAILED, cause=replace(FAILED.cause, why=piece * count))
    message = render_termination_message(long, piece * count)
    assert len(message.encode()) <= 4096
    assert message.startswith("first fault:")
    assert message.splitlines()[-1].startswith("action: fix")
    assert not {"\ufffd", "\x1b"} & set(message)
