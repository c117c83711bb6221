"""`--against` on plain logs."""

import json
import random
from dataclasses import replace

import pytest

import firstfault
from firstfault.cli.app import dispatch
from tests.cli.conftest import _collector_back_on  # noqa: F401
from tests.compare.written import FAULTS, OLD_WARNING, Run, raised
from tests.schemas import validate
from tests.simulated import steps

HOSTS = ("gpu-001", "gpu-002", "gpu-003", "gpu-004")
STYLES = ("lines", "dots", "dict")
GOOD = Run(1)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(bad, *goods):
        names = ["bad.log", *(f"good{number}.log" for number in range(len(goods)))]
        for name, run in zip(names, (bad, *goods), strict=True):
            (tmp_path / name).write_text(run if isinstance(run, str) else run.text())
        return names

    return save


@pytest.fixture
def explain(saved):
    def explained(*runs):
        bad, *goods = saved(*runs)
        diagnosis = firstfault.explain(bad, against=goods)
        validate(diagnosis.to_dict(), "diagnosis")
        return diagnosis

    return explained


@pytest.fixture
def changes(explain):
    return lambda *runs: [each.statement for each in explain(*runs).comparison.changes]


@pytest.mark.parametrize("fault", [name for name in FAULTS if name != "ecc"])
def test_what_always_differs_is_never_a_change(explain, fault):
    rng = random.Random(fault)
    good = Run(rng.getrandbits(20), style=rng.choice(STYLES))
    comparison = explain(replace(good, seed=rng.getrandbits(20), fault=fault), good).comparison
    assert (comparison.against, comparison.changes, comparison.notes) == (("good0.log",), (), ())


@pytest.mark.parametrize("style", STYLES)
def test_each_kind_of_printed_change(changes, style):
    bad = Run(
        2,
        "own",
        settings={"max_seq_length": 4096},
        versions={"peft": "0.16.0"},
        variables={"NCCL_ALGO": "Tree"},
        hosts=HOSTS[:3],
        network="Socket",
        nccl="2.27.3",
        step_seconds=4,
        warnings=("/x/y.py:1: FutureWarning: `use_auth` is deprecated",),
        style=style,
    )
    found = changes(bad, Run(1, style=style))
    slower = next(each for each in found if each.startswith("a step takes"))
    assert slower.endswith("2.0 times as long")
    assert set(found) - {slower} == {
        "max_seq_length is 4096 (was 2048)",
        "peft is 0.16.0 (was 0.15.2)",
        "NCCL_ALGO is Tree (was not shown as set)",
        "NCCL_P2P_DISABLE is not shown as set (was 1)",
        "the world size is 6 (was 8)",
        "NCCL uses sockets in place of RDMA",
        "NCCL is 2.27.3 (was 2.26.2)",
        "a new warning: FutureWarning: `use_auth` is deprecated",
    }


@pytest.mark.parametrize(
    ("fault", "first", "bearing"),
    [
        ("oom", "max_seq_length", "it can matter in a failure of this kind"),
        ("nan", "learning_rate", "it can matter in a failure of this kind"),
        ("api", "transformers", "it is in the failing stack"),
        ("timeout", "NCCL's network", "it can matter in a failure of this kind"),
    ],
)
def test_the_same_changes_are_ordered_by_the_failure(explain, fault, first, bearing):
    settings = {"max_seq_length": 4096, "learning_rate": 0.003, "logging_steps": 1}
    versions = {"transformers": "4.56.0", "datasets": "4.0.0"}
    bad = Run(2, fault, settings=settings, versions=versions, network="Socket")
    top = explain(bad, GOOD).comparison.changes[0]
    assert (top.name, top.bearing) == (first, bearing)


def test_settings_count_where_they_land_after_the_error_and_results_do_not(changes):
    def log(size, best, *middle):
        return "\n".join([*middle, f"batch_size={size}", *steps(5), f"best: {best}", ""])

    assert changes(log(16, 0.5, *FAULTS["oom"]), log(8, 0.7)) == ["batch_size is 16 (was 8)"]


def test_a_change_quotes_its_line(explain, tmp_path):
    (change,) = explain(Run(2, "oom", settings={"bf16": False}), GOOD).comparison.changes
    lines = (tmp_path / "bad.log").read_text().splitlines()
    assert lines[change.evidence.line - 1] == change.evidence.text == "bf16=False,"


def test_what_differs_among_good_runs_is_noise(changes):
    bad = Run(2, "oom", settings={"warmup_ratio": 0.3, "max_seq_length": 4096}, step_seconds=3)
    other = Run(3, settings={"warmup_ratio": 0.1}, step_seconds=2.9)
    assert len(changes(bad, GOOD)) == 3
    assert changes(bad, GOOD, other) == ["max_seq_length is 4096 (was 2048)"]


@pytest.mark.parametrize(
    ("fault", "hosts", "expected"),
    [
        ("own", ("gpu-001", "gpu-002", "gpu-117", "gpu-004"), ["gpu-117 is a new host"]),
        ("own", ("gpu-117", "gpu-002", "gpu-003", "gpu-004"), []),  # the fault began elsewhere
        ("own", ("gpu-115", "gpu-116", "gpu-117", "gpu-118"), []),
        ("ecc", ("gpu-115", "gpu-116", "gpu-117", "gpu-118"), ["gpu-117 is a new host"]),
        ("ecc", HOSTS, []),
    ],
)
def test_a_host_is_named_only_where_it_bears_on_the_failure(changes, fault, hosts, expected):
    assert changes(Run(2, fault, hosts=hosts), Run(1, hosts=HOSTS)) == expected


def test_a_host_is_not_new_for_want_of_a_line_in_the_good_log(changes):
    good = (
        "gpu-001:7:7 [0] NCCL INFO NCCL version 2.26.2+cuda12.2\nstep=1 loss=2.0 learning_rate=1e-3"
    )
    assert not [each for each in changes(Run(2, "ecc", hosts=HOSTS), good) if "host" in each]


def test_a_configuration_that_every_rank_prints_is_no_progress(changes):
    def log(size):
        return "".join(f"Namespace(rank={n}, epoch=3, batch_size={size})\n" for n in range(4))

    assert changes(log(16) + "\n".join(FAULTS["oom"]), log(8)) == ["batch_size is 16 (was 8)"]


def test_a_long_value_is_cut_to_where_it_differs(changes):
    one, other = (
        ":".join(["/opt/site/libraries/lib"] * 4 + [each, "/usr/lib" * 6, "/z"])
        for each in ("/a", "/b")
    )
    (line,) = changes(Run(2, "own", settings={"libs": one}), Run(1, settings={"libs": other}))
    assert line == f"libs is .../a:{'/usr/lib' * 6}... (was .../b:{'/usr/lib' * 6}...)"


def test_a_warning_of_both_runs_is_set_aside(explain):
    comparison = explain(Run(2, "own"), GOOD).comparison
    assert [each.text for each in comparison.set_aside] == [OLD_WARNING]


def test_a_warning_that_follows_the_failure_is_no_change(changes):
    after = "[rank0]:[W304 11:10:00.1 ProcessGroupNCCL.cpp:1479] Warning: destroy_process_group() was not called\n"
    assert changes(Run(2, "own").text() + after, GOOD) == []


def test_a_librarys_last_words_before_the_failure_are_no_change(changes):
    timed_out = "[W304 11:10:00.1 socket.cpp:469] [c10d] waitForInput: poll for socket returned 0"
    start, failure = "Starting\n", "\n".join(raised(0, "TimeoutError: no peer"))
    assert changes(f"{start}{timed_out}\n{failure}", start) == []
    assert len(changes(f"{timed_out}\n{start}{failure}", start)) == 1


def test_a_warning_in_the_unread_middle_of_a_long_good_log_is_not_called_new(changes):
    warning = "UserWarning: the shard is nearly empty\n"
    work = "\n".join(steps(30_000)) + "\n"
    bad = work + warning + "\n".join([*steps(30), *raised(0, "KeyError: 'x'")])
    assert changes(bad, work + warning + work) == []


def test_an_error_that_the_good_run_outlived_is_not_blamed(explain, saved):
    error = "ERROR: could not upload the metrics\n"
    work = "\n".join(steps(20)) + "\n"
    end = "srun: error: gpu-001: task 0: Exited with exit code 1\n"
    bad, good = work + error + end, work + error + work
    assert "upload" in firstfault.explain(saved(bad)[0]).cause.evidence[0].text
    diagnosis = explain(bad, good)
    assert diagnosis.outcome == "failed"
    assert "upload" not in diagnosis.cause.evidence[0].text
    assert "bad.log:21 would be blamed" in diagnosis.comparison.notes[0]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("goes_on", [True, False])
def test_a_fatal_error_is_never_hidden_by_the_same_one_in_the_other_run(explain, fault, goes_on):
    good = Run(1, fault).text() + "\n".join(steps(300) if goes_on else []) + "\n"
    diagnosis = explain(Run(2, fault), good)
    assert replace(diagnosis, comparison=None) == firstfault.explain("bad.log")


def test_a_good_run_that_failed_is_called_so(explain):
    comparison = explain(Run(2, "oom"), Run(1, "own")).comparison
    assert comparison.notes[0].startswith("good0.log did not go well either")
    assert not comparison.set_aside


def test_an_unrelated_job_gets_one_line_and_the_diagnosis_stays(saved, capsys):
    other = "torch version: 2.1.0\n" + "".join(f"Epoch {n}: top1 {n}.5 lr 0.1\n" for n in range(9))
    other += "Building ImageNet loaders\nCreating model resnet\nAugmentation is on\nSaved weights\n"
    bad, good = saved(Run(2, "oom"), other)
    assert dispatch(["explain", bad]) == 0
    alone = capsys.readouterr().out.splitlines()
    assert dispatch(["explain", bad, "--against", good]) == 0
    added = [line for line in capsys.readouterr().out.splitlines() if line not in alone]
    assert added == [
        "good0.log seems to be another job, and was not compared: the two print next to nothing in common."
    ]


def test_a_job_that_fails_at_its_start_is_not_taken_for_another(changes):
    bad = "\n".join(["torch version: 2.8.0", *raised(0, "ImportError: undefined symbol", "torch")])
    assert changes(bad, GOOD) == ["torch is 2.8.0 (was 2.7.1)"]


def test_the_option_takes_several_paths_and_both_streams_are_one_run(saved, tmp_path, capsys):
    bad, *goods = saved(Run(2, "oom"), GOOD, Run(3))
    (tmp_path / "good1.err").write_text(OLD_WARNING)
    assert dispatch(["explain", bad, "--against", *goods, "good1.err", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["comparison"]["against"] == goods


def test_the_bad_run_among_the_good_ones_hides_no_change(saved):
    bad, good = saved(Run(2, "oom", settings={"max_seq_length": 4096}), GOOD)
    comparison = firstfault.explain(bad, against=[f"./{bad}", good]).comparison
    assert comparison.against == (good,)
    assert [each.statement for each in comparison.changes] == ["max_seq_length is 4096 (was 2048)"]
    assert comparison.notes == ("./bad.log is this run itself, and was not compared.",)
    assert not firstfault.explain(bad, against=bad).comparison.against


def test_a_missing_good_run_is_one_line_and_a_good_run_is_never_overwritten(saved, capsys):
    bad, good = saved(Run(2, "oom"), GOOD)
    assert dispatch(["explain", bad, "--against", "nowhere.log"]) == 2
    assert capsys.readouterr().err.startswith("firstfault: nowhere.log: ")
    assert dispatch(["explain", bad, "--against", good, "-o", good]) == 2
    assert "it is one of the inputs" in capsys.readouterr().err


@pytest.mark.parametrize("form", ["text", "json", "markdown", "html"])
def test_every_format_shows_it_without_secrets_and_shared_ones_without_names(saved, capsys, form):
    def run(seed, fault, model, secret, cudnn):
        settings = {"model": model, "hub_token": secret, "db_password": secret[-9:]}
        warnings = [f"UserWarning: retrying with hf_{secret}"] * bool(fault)
        versions = {"nvidia-cudnn": cudnn}
        return Run(seed, fault, settings=settings, versions=versions, warnings=tuple(warnings))

    secret = "Zq8wLmN3pRt7vXy2Bc5dKe"
    bad = run(2, "oom", "/home/mara/<b>large", secret, "9.10.2.21")
    bad, good = saved(bad, run(1, None, "/home/mara/small", secret[::-1], "9.5.1.17"))
    assert dispatch(["explain", bad, "--against", good, "--format", form]) == 0
    report = capsys.readouterr().out
    assert "nvidia-cudnn is 9.10.2.21 (was 9.5.1.17)" in report
    assert "retrying with" in report
    assert secret[-9:] not in report
    assert secret[::-1][-9:] not in report
    is_shared = form in ("markdown", "html")
    assert ("mara" in report, "/<b>large" in report) == (not is_shared, not is_shared)


def test_a_saved_diagnosis_keeps_its_comparison(explain, tmp_path):
    diagnosis = explain(Run(2, "oom", settings={"bf16": False}), GOOD)
    (tmp_path / "saved.json").write_text(json.dumps(diagnosis.to_dict()))
    assert firstfault.explain("saved.json").comparison == diagnosis.comparison
