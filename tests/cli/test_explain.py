import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import firstfault
from firstfault.cli.app import dispatch

EXAMPLE = Path(__file__).parents[2] / "examples" / "missing-shard.log"
COMMAND = [sys.executable, "-m", "firstfault"]


class Done(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    def run(*arguments, input=""):
        (tmp_path / "stdin").write_text(input)
        with (tmp_path / "stdin").open() as stdin:
            monkeypatch.setattr(sys, "stdin", stdin)
            return Done(dispatch(list(map(str, arguments))), *capsys.readouterr())

    return run


def test_the_json_is_that_of_the_python_call(run):
    done = run("explain", EXAMPLE, "--format", "json")
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == firstfault.explain(EXAMPLE).to_dict()


def test_standard_input_and_the_exit_code(run):
    assert "on rank 2" in run("explain", "-", input=EXAMPLE.read_text()).stdout
    assert run("explain", "--exit-code", EXAMPLE).returncode == 1
    assert run("explain", "--exit-code", input="step 1 loss 0.5\n").returncode == 0


@pytest.mark.parametrize(
    ("log", "status"),
    [
        ("step 1 loss 0.5", 0),
        ("Fatal Python error: Segmentation fault", 90),
        (
            "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2025-03-04T11:02:17 DUE TO PREEMPTION ***",
            91,
        ),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", 92),
        ("ModuleNotFoundError: No module named 'timm'", 93),
    ],
)
def test_each_action_has_its_own_status_on_request(run, log, status):
    assert run("explain", "--exit-by-action", input=f"{log}\n").returncode == status
    assert run("explain", input=f"{log}\n").returncode == 0


def test_a_saved_diagnosis_opens_again(run, tmp_path):
    run("explain", EXAMPLE, "--format", "json", "-o", tmp_path / "saved.json")
    assert run("explain", tmp_path / "saved.json").stdout == run("explain", EXAMPLE).stdout


@pytest.mark.parametrize(
    ("content", "reason"),
    [(None, "no such file"), (b"", "empty"), (bytes(range(256)) * 40, "binary")],
)
def test_a_bad_file_gets_one_line_alone_and_a_warning_among_good_ones(
    run, tmp_path, content, reason
):
    bad = tmp_path / "bad.log"
    if content is not None:
        bad.write_bytes(content)
    alone, among = run("explain", bad), run("explain", bad, EXAMPLE)
    assert (alone.returncode, alone.stdout, among.returncode) == (2, "", 0)
    for done in (alone, among):
        (line,) = done.stderr.splitlines()
        assert "bad.log" in line and reason in line
    assert "on rank 2" in among.stdout


@pytest.mark.parametrize(
    "arguments",
    [["--format", "pdf"], ["--attempt", "0"], ["--attempt", "2"], ["--live", "x"], ["--nothing"]],
)
def test_wrong_usage_gets_one_line(run, arguments):
    done = run("explain", EXAMPLE, *arguments)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_control_characters_and_secrets_do_not_reach_the_terminal(run):
    token = "hf_" + "aB3" * 12
    output = run(
        "explain", input=f"ValueError: \x1b]0;title\x07 \x08\x9b2J bad token {token}\n"
    ).stdout
    assert "bad token" in output and token not in output
    assert not set(output) & set("\x1b\x07\x08\x9b")


def test_a_config_beside_the_log_is_linted(tmp_path):
    (tmp_path / "accelerate.yaml").write_text(
        "distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 1\nmain_process_ip: 10.0.0.1\n"
    )
    assert "zero-processes-per-node" in [
        finding.id for finding in firstfault.explain(EXAMPLE, tmp_path).findings
    ]


@pytest.mark.slow
def test_ctrl_c_ends_quietly():
    process = subprocess.Popen(
        [*COMMAND, "explain", "-"], stdin=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdin.write(b"step 1 loss 0.5\n" * 100_000)  # more than a pipe holds: it is reading now
    process.stdin.flush()
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[1].strip() == b""
    assert process.returncode == 130


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly():
    read, write = os.pipe()
    os.close(read)
    done = subprocess.run(
        [*COMMAND, "explain", str(EXAMPLE)], stdout=write, stderr=subprocess.PIPE, timeout=60
    )
    os.close(write)
    assert done.stderr == b""
    assert done.returncode != 0


@pytest.mark.slow
def test_explain_imports_nothing_heavy():
    code = f"import firstfault, sys; firstfault.explain({str(EXAMPLE)!r}); print(*sys.modules)"
    modules = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "firstfault.reason.verdict" in modules
    assert not {"torch", "rich", "yaml", "tree_sitter", "socket"} & set(modules)
