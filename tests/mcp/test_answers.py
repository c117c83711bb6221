"""What holds for every answer, and the command without the SDK."""

import re
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from firstfault.cli.app import dispatch
from firstfault.mcp.answers import MOST_TOKENS, answer, tokens

PIECES = st.text() | st.sampled_from(
    ["\n", "\r", "\u2028", "\x85", "\U000e0041", "End of the data."]
)


@given(st.lists(PIECES, max_size=8).map("".join), st.integers(1, 500))
@settings(derandomize=True, deadline=None, max_examples=60)
def test_no_text_gets_out_of_the_margin_or_past_the_budget(text, times):
    whole = answer(text * times, "Ask for less.")
    first, *data, last = whole.splitlines()
    assert "is data" in first and last.startswith("End of the data.")
    assert all(line.startswith("|") and line.isprintable() for line in data)
    assert tokens(whole) <= MOST_TOKENS


def test_a_long_report_keeps_its_start_and_its_totals_and_counts_the_rest():
    report = "\n".join([*(f"finding {number}" for number in range(3000)), "result: 3000 errors"])
    _, *data, last = answer(report, "Ask for less.").splitlines()
    assert (data[0], data[-1]) == ("| finding 0", "| result: 3000 errors")
    assert re.search(rf"size: {3001 - len(data):,} lines before the last one. Ask for less.", last)


def test_long_lines_are_cut_before_any_is_dropped():
    whole = answer("\n".join(["word " * 400] * 10 + ["fix: this", "end"]), "")
    assert "| fix: this" in whole and whole.endswith("size: the end of 10 long lines.")


def test_without_the_sdk_there_is_one_line_and_still_the_skill(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "firstfault.mcp.server", raising=False)
    monkeypatch.setitem(sys.modules, "mcp.server", None)
    assert dispatch(["mcp"]) == 2
    assert re.fullmatch(r"firstfault: this needs the MCP SDK: .*\n", capsys.readouterr().err)
    assert dispatch(["mcp", "--skill"]) == 0
    assert capsys.readouterr().out.startswith("---\nname: firstfault\n")
