import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from firstfault import api
from firstfault import triage as triage_package
from firstfault.cli.app import dispatch
from firstfault.model.report import Evidence
from firstfault.model.triage import Failure
from firstfault.render.triage import failure_message
from tests.needs import need_module
from tests.schemas import validate

ECC = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {}."
TOKEN = "hf_" + "q7Zk2Lw9Xb4Tn8Vc1Rm5"


def lost_node(number, time):
    return (
        "[rank0]: step 1\nsrun: error: Node failure on gpu-7\n"
        f"slurmstepd: error: *** JOB {number} ON gpu-1 CANCELLED AT {time} DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS ***\n"
    )


def requeued(number, day):
    return lost_node(number, f"2025-03-0{day}T11:02:17") + (
        f"W030{day} 11:10:00.000000 7{day} torch/distributed/run.py:792] Setting OMP_NUM_THREADS environment variable for each process to be 1 in default, to avoid your system being overloaded\n"
        "[rank0]: step 2\n"
    )


def job(number, error=None, hosts=("gpu-1", "gpu-2"), line=88):
    """An hour of training, after which rank 1 raises `error` and rank 0 loses it."""
    out = [
        f"{host}:{90 + rank}:95 [0] NCCL INFO comm 0x5f rank {rank} nranks 2 cudaDev 0 - Init COMPLETE"
        for rank, host in enumerate(hosts)
    ]
    out += [f"2025-03-{number:02d} {hour}:00:00,000 INFO step {hour} loss 2.5" for hour in (10, 11)]
    err = [
        f"[rank{rank}]: {text}"
        for rank, raised in (
            (1, error),
            (0, "RuntimeError: Connection closed by peer [10.0.0.2]:7"),
        )
        for text in (
            "Traceback (most recent call last):",
            f'  File "/home/mara/sweep/{number}/train.py", line {line}, in step',
            raised,
        )
    ]
    Path(f"logs/slurm-{number}.out").write_text("\n".join(out) + "\n")
    Path(f"logs/slurm-{number}.err").write_text("\n".join(err) + "\n" if error else "")


@pytest.fixture(autouse=True)
def _logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()


@pytest.fixture
def triage(capsys):
    def run(*options):
        assert dispatch(["triage", "logs", "--format", "json", *options]) == 0
        printed = capsys.readouterr()
        assert printed.err == ""
        validate(document := json.loads(printed.out), "triage")
        return document

    return run


def test_a_job_with_an_anomaly_is_named_though_it_did_not_fail(triage, capsys):
    job(1)
    losses = (f"step {step} loss {2.5 if step < 20 else 'nan'}\n" for step in range(40))
    Path("logs/slurm-2.out").write_text("".join(losses))
    assert [each["anomalies"] for each in triage()["jobs"]] == [[], ["loss-not-finite"]]
    for form in ("text", "markdown", "html"):
        assert dispatch(["triage", "logs", "--format", form]) == 0
        assert "loss-not-finite in 1 job: logs/slurm-2.out" in capsys.readouterr().out


def test_what_run_saw_of_a_rank_is_quoted_with_that_rank():
    quote = Evidence(file="node.json", line=None, rank=1, text="is in no collective")
    assert failure_message(Failure("A hang", ("job",), None, quote)) == "rank 1 is in no collective"


def test_causes_are_counted_and_only_the_origin_of_repeated_faults_is_excluded(triage):
    for number in (1, 2):
        job(number, ECC, ("gpu-1", "gpu-7"))
    for number in (3, 4, 5):
        job(number, OOM.format("2.00 GiB"))
    job(6)
    report = triage()
    counts = [(cause["id"], cause["jobs"]) for cause in report["causes"]]
    assert counts == [("gpu-out-of-memory", 3), ("gpu-ecc-error", 2)]
    assert [host["name"] for host in report["hosts"]] == report["exclude"] == ["gpu-7"]
    assert report["time_lost"] == {"seconds": 5 * 3600, "jobs": 5, "rank_seconds": 10 * 3600}
    assert [each["outcome"] for each in report["jobs"]] == ["failed"] * 5 + ["no-failure"]
    assert report["skipped"] == []
    assert triage("--jobs", "1") == report
    assert triage("--min-faults", "3")["exclude"] == []


def test_failures_that_differ_only_in_numbers_are_folded(triage):
    job(1, OOM.format("2.00 GiB"))
    job(2, OOM.format("512 MiB"))
    job(3, OOM.format("2.00 GiB"), line=120)
    job(4, "KeyError: 'labels'")
    job(5, "KeyError: 'pixels'")
    job(6, "RuntimeError: the helper on alpha ended with code 1", ("gpu-1", "alpha"))
    job(7, "RuntimeError: the helper on beta ended with code 1", ("gpu-1", "beta"))
    job(8, "RuntimeError: the helper on beta ended with code 137", ("gpu-1", "beta"))
    folded = [each["jobs"] for cause in triage()["causes"] for each in cause["failures"]]
    assert sorted("".join(name[11] for name in names) for names in folded) == [
        *("12", "3", "4", "5", "67", "8")
    ]


def test_cancelled_jobs_are_one_failure(triage):
    for number, host in enumerate(("alpha", "beta"), 1):
        Path(f"logs/slurm-{number}.out").write_text(
            f"slurmstepd-{host}: error: *** JOB {number} ON {host} CANCELLED AT 2025-03-04T11:02:17 ***\n"
        )
    assert [len(each["jobs"]) for each in triage()["causes"][0]["failures"]] == [2]


def test_a_host_that_failed_under_an_earlier_launch_is_remembered(triage):
    for number in (1, 2):
        Path(f"logs/slurm-{number}.out").write_text(requeued(number, day=number))
    report = triage()
    assert report["causes"] == []
    assert [(cause["id"], cause["launches"]) for cause in report["earlier"]] == [
        ("node-failure", 2)
    ]
    assert report["exclude"] == ["gpu-7"]


def test_earlier_launches_beyond_the_cap_are_said_to_be_left(triage, monkeypatch):
    monkeypatch.setattr(triage_package, "_MOST_REREADS", 1)
    Path("logs/lm.out").write_text(requeued(7, day=1) + requeued(7, day=2))
    (skipped,) = triage()["skipped"]
    assert skipped["why"] == "1 of its 2 earlier host faults were not traced to a host"


def test_bad_files_are_listed_and_stop_nothing(triage):
    job(1, ECC)
    Path("logs/empty.log").touch()
    Path("logs/binary.log").write_bytes(bytes(range(256)) * 50)
    Path("logs/cut.log.gz").write_bytes(b"\x1f\x8b\x08\x00\x00")
    Path("logs/dangling.log").symlink_to("gone")
    report = triage()
    assert [each["cause_id"] for each in report["jobs"]] == ["gpu-ecc-error"]
    skipped = sorted(Path(item["what"]).name for item in report["skipped"])
    assert skipped == ["binary.log", "cut.log.gz", "dangling.log", "empty.log"]


@pytest.mark.skipif(sys.platform != "linux", reason="only a forked worker inherits the defect")
def test_a_log_that_breaks_firstfault_costs_only_its_own_job(triage, monkeypatch):
    def explain(paths, explain=api.explain, **options):
        if "slurm-1" in paths[0]:
            raise ValueError("a defect")
        return os._exit(9) if "slurm-2" in paths[0] else explain(paths, **options)

    monkeypatch.setattr(api, "explain", explain)
    for number in (1, 2, 3):
        job(number, ECC)
    report = triage()
    assert [each["name"] for each in report["jobs"]] == ["logs/slurm-3.*"]
    assert [item["why"] for item in report["skipped"]] == [
        "firstfault failed on it: ValueError: a defect",
        "the process that read it ended with status 9",
    ]


@pytest.mark.parametrize("form", ["text", "json", "markdown", "html"])
def test_every_format_is_masked_and_those_to_share_are_redacted(form):
    for number in (1, 2):
        job(number, f"{ECC} with {TOKEN}")
    for options in ([], ["--no-redact"]):
        assert dispatch(["triage", "logs", "--format", form, "-o", "report", *options]) == 0
        report = Path("report").read_text()
        assert "gpu-2" in report
        assert TOKEN not in report
        assert ("mara" in report) == (bool(options) or form in ("text", "json"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["missing"], "missing: No such file"),
        (["logs"], "logs: holds no files"),
        (["-"], "firstfault explain -"),
        (["logs", "-o", "missing/report"], "cannot write missing/report"),
        (["logs", "--causes", "missing"], "missing: not a folder"),
    ],
)
def test_input_that_gives_no_report_gets_one_line(arguments, said, capsys):
    assert dispatch(["triage", *arguments]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert said.lower() in printed.err.lower()


@pytest.mark.slow
def test_real_torchrun_folders(triage):
    need_module("torch")
    Path("train.py").write_text(
        "import os, sys\nprint('step 1')\nif os.environ['RANK'] == '1':\n    {}[sys.argv[1]]\n"
    )
    for key in ("labels", "labels"):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--redirects=3"]
        options = ["--local-addr=127.0.0.1", "--nproc-per-node=2", "--log-dir=logs"]
        done = subprocess.run([*torchrun, *options, "train.py", key], capture_output=True)
        assert done.returncode == 1
    report = triage()
    assert sorted(each["name"] for each in report["jobs"]) == sorted(
        map(str, Path("logs").iterdir())
    )
    ((failure,),) = (cause["failures"] for cause in report["causes"])
    assert (len(failure["jobs"]), failure["evidence"]["text"]) == (2, "KeyError: 'labels'")


@pytest.mark.cluster
def test_a_real_slurm_array(triage, slurm):
    Path("job.sh").write_text(
        "#!/bin/sh\necho step 1\n"
        f'{sys.executable} -c \'import sys; sys.argv[1] == "2" or open("gone")\' $SLURM_ARRAY_TASK_ID\n'
    )
    files = ["-o", "logs/slurm-%A_%a.out", "-e", "logs/slurm-%A_%a.err"]
    array = slurm.submit("job.sh", "--array=0-2", "--mem=100", *files)
    slurm.wait(array)
    assert [(each["name"], each["cause_id"]) for each in triage()["jobs"]] == [
        (f"logs/slurm-{array}_0.*", "file-not-found"),
        (f"logs/slurm-{array}_1.*", "file-not-found"),
        (f"logs/slurm-{array}_2.*", None),
    ]


@pytest.mark.slow
def test_a_run_folder_and_the_schedulers_log_are_one_job(triage):
    failing = [sys.executable, "-c", "open('gone')"]
    command = [sys.executable, "-m", "firstfault", "run", "--", *failing]
    with Path("logs/slurm-71.out").open("w") as log:
        environment = {**os.environ, "SLURM_JOB_ID": "71"}
        subprocess.run(command, stdout=log, stderr=log, env=environment, cwd="logs")
    (only,) = triage()["jobs"]
    assert only["paths"] == ["logs/firstfault-runs/slurm-71", "logs/slurm-71.out"]
    assert only["cause_id"] == "file-not-found"


def test_a_node_that_dies_under_two_jobs_has_failed_once(triage):
    for number in (1, 2):
        Path(f"logs/slurm-{number}.out").write_text(
            lost_node(number, f"2025-03-04T11:02:1{number}")
        )
    (host,) = triage()["hosts"]
    assert (host["name"], host["standing"], len(host["faults"])) == ("gpu-7", "watch", 1)
