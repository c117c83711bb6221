import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from firstfault.cli.app import dispatch

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _among_the_examples(tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("command", "name", "form"),
    [
        ("explain missing-shard.log", "report.html", "html"),
        ("explain missing-shard.log", "REPORT.JSON", "json"),
        ("explain missing-shard.log", "report.txt", "text"),
        ("triage missing-shard.log", "report.htm", "html"),
        ("lint train.py", "report.md", "markdown"),
        ("causes hardware", "report.json", "json"),
    ],
)
def test_the_files_suffix_chooses_the_format(command, name, form):
    assert dispatch([*command.split(), "-o", name]) == 0
    assert dispatch([*command.split(), "-o", "expected", "--format", form]) == 0
    assert Path(name).read_bytes() == Path("expected").read_bytes()


def test_a_given_format_wins_over_the_suffix():
    assert dispatch(["lint", "train.py", "-o", "report.html", "--format", "text"]) == 0
    assert Path("report.html").read_text().startswith("passed: train.py")


def test_a_suffix_that_the_command_cannot_honour_is_refused(capsys):
    assert dispatch(["lint", "train.py", "-o", "report.html"]) == 2
    assert "writes no html" in capsys.readouterr().err
    assert not Path("report.html").exists()


@pytest.mark.parametrize(
    ("command", "name"),
    [("explain", "missing-shard.log"), ("triage", "missing-shard.log"), ("lint", "train.py")],
)
def test_an_input_is_never_overwritten(command, name, capsys):
    Path("link").symlink_to(name)
    assert dispatch([command, "link", "-o", name]) == 2
    assert capsys.readouterr().err.endswith(f"cannot write {name}: it is one of the inputs\n")
    assert Path(name).read_bytes() == (EXAMPLES / name).read_bytes()


@pytest.mark.parametrize(
    ("line", "content"),
    [
        ("explain logs -o logs/train.txt", "starting"),
        ("explain logs -o logs/job.o4821", "starting"),
        ("triage logs -o logs/a/notes.md", "starting"),
        ("explain -o node0.log node1.log", "starting"),
        ("explain -o node0.txt node1.txt", "starting"),
        ("explain missing-shard.log -o other.txt", "step 1 loss 2.0"),
        ("lint -o fit.py -- torchrun fit.py", "print(1)"),
        ("lint -o args.txt -- torchrun fit.py --args=args.txt", "lr"),
        ("lint logs -o logs/ds.json", '{"train_batch_size": 8}'),
        ("lint train.py -o named-by-the-script.json", '{"fp16": {}}'),
        ("check -o fit.py -- torchrun fit.py", "print(1)"),
        ("causes --causes logs -o logs/own.toml", "title = 1"),
    ],
)
def test_what_the_command_would_read_is_kept(line, content, capsys):
    words = line.split()
    output = Path(words[words.index("-o") + 1])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(content)
    assert dispatch(words) == 2
    assert capsys.readouterr().err.startswith(f"firstfault: cannot write {output}: it is ")
    assert output.read_text() == content


@pytest.mark.slow
def test_the_file_on_standard_input_is_kept():
    Path("a.txt").write_text("starting")
    with Path("a.txt").open() as given:
        command = [sys.executable, "-m", "firstfault", "explain", "-o", "a.txt"]
        assert subprocess.run(command, stdin=given, capture_output=True).returncode == 2
    assert Path("a.txt").read_text() == "starting"


@pytest.mark.parametrize("name", ["report", "report.log", "a.txt", "a.md", "a.json"])
@pytest.mark.parametrize(
    "command", ["explain .", "triage .", "lint .", "lint train.py", "lint mistake.py", "causes"]
)
def test_an_old_report_is_replaced(command, name):
    Path("mistake.py").write_text(
        "import torch.distributed as d\nd.init_process_group()\nif d.get_rank() == 0: d.barrier()\n"
    )
    statuses = [dispatch([*command.split(), "-o", name]) for _ in range(2)]
    assert statuses[0] == statuses[1] != 2


def test_a_file_that_is_nothing_like_an_input_is_replaced():
    Path("report.txt").write_text("old")
    assert dispatch(["explain", "missing-shard.log", "-o", "report.txt"]) == 0
    assert Path("report.txt").read_text().startswith("first fault")


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("lint torchrun --nproc-per-node 2 train.py", "a launch command goes after --"),
        ("lint torchrun train.py", "a launch command goes after --"),
        ("explain 4821", "use --job 4821"),
        ("status 4821_3", "use --job 4821_3"),
        ("explain --against train.py missing-shard.log", "name the failed job first"),
        ("run --kill-after 10m -- true", "number of seconds"),
        ("check --timeout 2m", "number of seconds"),
        ("prune --older-than 14d", "number of days"),
    ],
)
def test_a_usual_slip_gets_one_line_that_says_what_to_type(line, hint, capsys, monkeypatch):
    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        assert dispatch(line.split()) == 2
    (said,) = capsys.readouterr().err.splitlines()
    assert hint in said


@pytest.mark.parametrize(
    ("program", "hint"),
    [("train.py", "put python or torchrun before it"), ("python train.py", "without quotes")],
)
def test_run_says_how_to_start_what_is_no_program(program, hint):
    words = [sys.executable, "-m", "firstfault", "run", program]
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 127 and hint in done.stderr
