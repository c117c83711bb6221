"""The plots of a run folder's history, from its files to the page."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import firstfault
from firstfault.api.plots import plots_of
from firstfault.cli.app import dispatch
from firstfault.model.plots import Curve, Onset, Plot
from firstfault.model.report import Anomaly
from firstfault.read.run_folder.attempt import load_attempt
from firstfault.render.html import render_page
from tests.read.run_folder.folders import host_name, measured, rank, write_folder
from tests.render import samples

START = 1_700_000_000.0


def job(root, nodes, size, largest=None):
    """Each rank's step takes 30 s at first, then 0.5 s, and 0.6 s from second 600."""
    change = {"time": START + 600, "steps": 1200, "measure": "usual"}
    change["before"] = {"usual": {}, "long": {}}
    numbers = [range(size * node, size * node + size) for node in range(nodes)]
    ranks = [
        [measured(rank(n, still=0), held=10 ** (9 + (n == largest)), change=change) for n in own]
        for own in numbers
    ]
    (history := write_folder(root, ranks) / "attempt-1/history").mkdir()
    steps = [[START + 20 * at, at, 30 if at == 0 else 0.5 if at < 30 else 0.6] for at in range(51)]
    memory = [[START + 20 * at, 10**9, 0, 6 * 10**10] for at in range(51)]
    for node, own in enumerate(numbers):
        entries = [{"rank": n, "steps": steps, "memory": memory} for n in own]
        (history / f"{host_name(node)}.1.json").write_text(
            json.dumps({"skew": 0, "ranks": entries})
        )
    return root


def plots_with_a_slow_rank(root, slow):
    anomaly = Anomaly("slow-rank", "desync", "Slow", "likely", (slow,), since_step=1200)
    diagnosis = replace(samples.CUT_SHORT, anomalies=(anomaly,))
    return plots_of(load_attempt([root / "attempt-1"]), diagnosis)


def test_each_rank_of_a_small_job_is_drawn_and_the_change_is_marked(tmp_path):
    step, ram, gpu = plots = plots_with_a_slow_rank(job(tmp_path, 1, 2), 1)
    assert [each.quantity for each in plots] == ["step", "rank", "gpu"]
    assert (step.onset, ram.onset, gpu.named) == (Onset(600, 1200), None, (0, 1))
    page = render_page(samples.CUT_SHORT, plots)
    assert re.search(r'<text x="60.00%"[^>]*>slower from step 1,200<', page)
    assert "H580V500H600V400H620" in page  # on a scale of 1 s, which the first step would flatten
    assert page.count("higher values are cut off") == 1 and "ranks are drawn" not in page


def test_of_a_large_job_the_odd_ranks_are_drawn_with_a_sample(tmp_path):
    plots = plots_with_a_slow_rank(job(tmp_path, 128, 8, largest=333), 901)
    drawn = [curve.rank for curve in plots[0].curves]
    assert plots[0].named == (901, 333) and {901, 333} <= {*drawn} and len(drawn) <= 66
    assert {rank % 8 for rank in drawn} == {*range(8)} and max(drawn) > 1000
    page = render_page(samples.CUT_SHORT, plots)
    assert f"{len(drawn)} of the 1,024 ranks are drawn" in page and len(page) < 200_000


def test_only_html_has_them_and_redaction_leaves_them_whole(tmp_path, capsys):
    def figures(page):
        return re.findall("<figure.*?</figure>", page)

    diagnosis = firstfault.explain(job(tmp_path, 1, 2))
    assert "plots" not in diagnosis.to_dict()
    assert dispatch(["explain", str(tmp_path), "--format", "html"]) == 0
    redacted = figures(capsys.readouterr().out)
    assert len(redacted) == 3 and redacted == figures(diagnosis._repr_html_())
    assert not re.search("gpu-0000|17000", "".join(redacted))


@pytest.mark.parametrize(
    "history",
    ["", "{", '{"skew": 0, "ranks": [{"rank": 0, "steps": [[5, 1, 0]], "memory": []}]}'],
)
def test_a_history_with_nothing_to_draw_leaves_the_section_out(tmp_path, history):
    (job(tmp_path, 1, 2) / "attempt-1/history/gpu-0000.1.json").write_text(history)
    assert "Step time and memory" not in firstfault.explain(tmp_path)._repr_html_()


@given(st.floats(1e-6, 1e13), st.floats(0.01, 1e8), st.sampled_from(["step", "gpu"]))
@settings(derandomize=True, deadline=None, max_examples=50)
def test_any_scale_has_a_few_distinct_labels_and_holds_its_curve(value, seconds, quantity):
    plot = Plot(quantity, (Curve(0, ((0, value), (seconds, value))),), (0,), 1, seconds)
    page = render_page(samples.CUT_SHORT, [plot])
    for anchor in ("end", "middle"):
        labels = re.findall(rf'text-anchor="{anchor}">([^<]+)', page)
        assert 2 <= len({*labels}) == len(labels) <= 7
    assert 0 <= int(re.search(r'd="M0 (-?\d+)H1000', page)[1]) < 700
