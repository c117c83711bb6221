import shutil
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


def test_a_log_in_an_input_folder_is_kept_and_an_old_report_is_not(capsys):
    assert dispatch(["explain", ".", "-o", "missing-shard.log"]) == 2
    assert "it is one of the inputs" in capsys.readouterr().err
    Path("report.txt").write_text("old")
    assert dispatch(["explain", ".", "-o", "report.txt"]) == 0


def test_lint_says_where_a_launch_command_goes(capsys):
    assert dispatch(["lint", "torchrun", "--nproc-per-node", "2", "train.py"]) == 2
    assert "a launch command goes after --" in capsys.readouterr().err
