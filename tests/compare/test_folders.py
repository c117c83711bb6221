"""Comparing run folders, written as the monitors write them."""

import json
import os
import shutil
from pathlib import Path

import pytest

import firstfault
from firstfault import api
from tests.compare.written import Run
from tests.read.run_folder.folders import ended, raised, rank, write_folder

FORMAT_1 = Path(__file__).parents[1] / "read/run_folder/format-1"
RECORD = {
    "started": {"variables": {"NCCL_ALGO": None}, "limits": {"locked memory": "unlimited"}},
    "joined": {"variables": {"NCCL_ALGO": "Ring"}, "limits": {}},
    "imported": {"torch": "2.7.1+cu126", "yaml": ""},
    "installed": {"torch": "2.7.1", "PyYAML": "6.0", "black": "24.1"},
    "script": "train.py",
    "driver": "550.54.15",
    "backend": "nccl",
    "uses_rdma": True,
}


def folder(root, *, failed=False, odd=None, nodes=4, **changed):
    """Rank 2 fails. `odd` is how its node's record differs from the others'."""
    ranks = [[rank(n, "saves", 0, ending=ended(9, 0))] for n in range(nodes)]
    if failed:
        ranks[2] = [rank(2, "saves", 0, error=raised(5, "'x'", "KeyError"), ending=ended(6, 1))]
    extra = {
        n: {"provenance": "b" if n == 2 else "a", "versions": {"torch": "2.7.1+cu126"}}
        for n in range(nodes)
    }
    attempt = write_folder(root, ranks, status=int(failed), extra=extra) / "attempt-1"
    (attempt / "provenance").mkdir()
    for name, more in (("a", {}), ("b", odd or {})):
        (attempt / f"provenance/{name}.json").write_text(json.dumps(RECORD | changed | more))
    for place in (root, attempt):
        document = api.explain([root], finds_good_run=False).to_dict()
        (place / "diagnosis.json").write_text(json.dumps(document))
    return root


def dated(root, time):
    for path in root.rglob("*"):
        os.utime(path, (time, time))
    return root


def statements(bad, good=()):
    return [each.statement for each in firstfault.explain(bad, against=good).comparison.changes]


def test_what_differs_only_where_the_fault_began_comes_first(tmp_path):
    bad = folder(tmp_path / "bad", failed=True, odd={"driver": "535.104.05"}, uses_rdma=False)
    first, second = firstfault.explain(bad, against=folder(tmp_path / "good")).comparison.changes
    assert first.statement == "the GPU driver is 535.104.05 on gpu-0002 (was 550.54.15)"
    assert (first.hosts, first.bearing) == (("gpu-0002",), "the fault began there")
    assert second.statement == "NCCL uses sockets in place of RDMA"


def test_only_packages_that_a_run_imported_count(tmp_path):
    installed = {"torch": "2.7.1", "PyYAML": "6.0.2", "black": "25.1"}
    bad = folder(tmp_path / "bad", failed=True, installed=installed)
    assert statements(bad, folder(tmp_path / "good")) == ["pyyaml is 6.0.2 (was 6.0)"]


def test_what_a_run_did_not_live_to_do_is_no_change(tmp_path):
    early = {"joined": None, "imported": {}, "backend": None, "uses_rdma": None}
    assert statements(folder(tmp_path / "bad", failed=True, **early), folder(tmp_path / "g")) == []


@pytest.mark.parametrize(
    ("usual", "best", "expected"),
    [
        (3.0, 2.9, ["a step takes 3 s (was 2 s), 1.5 times as long"]),
        (3.0, 1.9, []),  # it began at the old speed, which is an anomaly and no change
        (2.2, 2.1, []),
    ],
)
def test_a_slower_step_is_found_from_what_run_measured(tmp_path, usual, best, expected):
    def timed(root, usual, best):
        steps = {"steps": 50, "stretches": 50, "seconds": 50 * usual}
        rhythm = {"counts_steps": True, "steps": 60, "time": 4, "step": usual, "best": best}
        for path in root.glob("*/nodes/*"):
            node = json.loads(path.read_text())
            node["ranks"][0]["rhythm"] = {**rhythm, "recent": {"usual": steps, "long": {}}}
            path.write_text(json.dumps(node))
        return root

    bad = timed(folder(tmp_path / "bad", failed=True), usual, best)
    assert statements(bad, timed(folder(tmp_path / "good"), 2.0, 1.9)) == expected


def test_an_option_that_only_one_run_was_given_is_a_change(tmp_path):
    bad = folder(tmp_path / "bad", failed=True, options={"batch-size": "64"})
    good = folder(tmp_path / "good", options={"lr": "0.1"})
    expected = ["--batch-size is 64 (was unset)", "--lr is unset (was 0.1)"]
    assert statements(bad, good) == expected


def test_a_printed_setting_counts_beside_the_recorded_options(tmp_path):
    bad, good = folder(tmp_path / "bad", failed=True), folder(tmp_path / "good")
    for root, length in ((bad, 4096), (good, 2048)):
        log = min(root.glob("attempt-1/logs/*.log"))
        log.write_text(f"max_seq_length={length}\n")
    assert statements(bad, good) == ["max_seq_length is 4096 (was 2048)"]


def test_another_script_is_another_job(tmp_path):
    bad = folder(tmp_path / "bad", failed=True, script="serve.py", driver="1.0")
    diagnosis = firstfault.explain(bad, against=folder(tmp_path / "good"))
    assert (diagnosis.cause.ranks, diagnosis.comparison.changes) == ((2,), ())
    (note,) = diagnosis.comparison.notes
    assert note.endswith("was not compared: it ran train.py, and this one serve.py.")


def test_a_folder_is_compared_with_a_plain_log_by_what_both_show(tmp_path):
    (tmp_path / "good.log").write_text("step 1 loss 2\n" + Run(1, network="Socket").text())
    assert statements(folder(tmp_path / "bad", failed=True), tmp_path / "good.log") == [
        "the world size is 4 (was 8)",
        "NCCL uses RDMA in place of sockets",
    ]


def test_a_folder_of_the_first_release_is_compared_by_what_it_has(tmp_path):
    good = folder(tmp_path / "good", nodes=16, imported={"torch": "2.4.1"})
    for node in good.glob("*/nodes/*"):
        node.write_text(node.read_text().replace("2.7.1+cu126", "2.4.1"))
    diagnosis = firstfault.explain(FORMAT_1, attempt=1, against=good)
    assert diagnosis.cause == firstfault.explain(FORMAT_1, attempt=1).cause
    names = {each.name for each in diagnosis.comparison.changes}
    assert names == {"torch", "the world size", "the number of nodes"}


@pytest.mark.parametrize("damage", ["", "[]", '{"imported": 3}', '{"git": {}}'])
def test_a_damaged_record_costs_only_its_facts(tmp_path, damage):
    bad = folder(tmp_path / "bad", failed=True, driver="1.0")
    (bad / "attempt-1/provenance/b.json").write_text(damage)
    assert statements(bad, folder(tmp_path / "good")) == ["the GPU driver is 1.0 (was 550.54.15)"]


def test_the_last_good_run_of_the_script_is_found_in_the_default_place(tmp_path):
    runs = tmp_path / "firstfault-runs"
    dated(folder(runs / "oldest", driver="1.0"), 100)
    dated(folder(runs / "wanted", driver="2.0"), 200)
    dated(folder(runs / "other-script", driver="3.0", script="eval.py"), 300)
    dated(folder(runs / "failed", driver="4.0", failed=True), 400)
    bad = dated(folder(runs / "bad", driver="5.0", failed=True), 500)
    dated(folder(runs / "later", driver="6.0"), 600)
    assert statements(bad) == ["the GPU driver is 5.0 (was 2.0)"]
    assert firstfault.explain(runs / "later").comparison is None
    assert firstfault.explain(runs.rename(tmp_path / "archive") / "bad").comparison is None


def test_an_earlier_attempt_is_found_and_nothing_is_said_if_nothing_changed(tmp_path):
    root = folder(tmp_path / "run")
    for number, more in ((2, {}), (3, {"driver": "1.0"})):
        made = folder(tmp_path / str(number), failed=True, **more)
        shutil.move(made / "attempt-1", root / f"attempt-{number}")
    assert firstfault.explain(root, attempt=2).comparison is None
    assert firstfault.explain(root).comparison.against == ("attempt 1",)
    assert statements(root) == statements(root, root) == ["the GPU driver is 1.0 (was 550.54.15)"]
