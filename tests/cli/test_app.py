"""What all commands share: help, completion, closed streams and the masking of secrets."""

import re
import sys
from pathlib import Path

import pytest

import firstfault
from firstfault.cli.app import COMMANDS, dispatch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "missing-shard.log")
TOKEN = "hf_" + "q7Zk2Lw9Xb4Tn8Vc1Rm5"


def test_the_version(capsys):
    assert dispatch(["--version"]) == 0
    assert capsys.readouterr().out == f"firstfault {firstfault.__version__}\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_narrow_terminal_but_for_examples_that_can_be_copied(name, capsys, monkeypatch):
    def help_at(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        assert dispatch([name, "--help"]) == 0
        return capsys.readouterr().out

    narrow = help_at(40)
    examples = re.findall(rf"Example: firstfault {name} .*", narrow)
    assert examples and examples == re.findall("Example: .*", help_at(80))
    assert [line for line in narrow.splitlines() if len(line) > 40 and "Example" not in line] == []


@pytest.mark.parametrize(
    ("word", "meant"), [("explian", "explain"), ("help", "--help"), ("job.log", "explain job.log")]
)
def test_an_unknown_command_gets_a_hint(word, meant, capsys):
    assert dispatch([word]) == 2
    assert f"`firstfault {meant}`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("explain --att", "plain,--attempt"),
        ("causes memlock-l", "plain,memlock-limit"),
        ("lint --ignore master-address-w", "plain,master-address-wrong"),
        ("run -- torchr", "plain,torchrun"),
        ("check --timeout 5 -- torchr", "plain,torchrun"),
        ("run -- ./tra", "file,./tra"),
        ("run -- torchrun --nnodes 2 tra", "file,tra"),
    ],
)
def test_completion(typed, offered, tmp_path, monkeypatch, capsys):
    (tmp_path / "torchrun").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("_FIRSTFAULT_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"firstfault {typed}")
    monkeypatch.setenv("COMP_CWORD", str(len(typed.split())))
    with pytest.raises(SystemExit):
        dispatch([])
    assert capsys.readouterr().out.split() == [offered]


@pytest.mark.parametrize("name", ["explain", "triage"])
def test_closed_standard_streams(name, capsys, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", None)
        assert dispatch([name, EXAMPLE, "missing.log", "--format", "json"]) == 0
    assert capsys.readouterr().out.startswith("{")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", None)
        assert dispatch([name, EXAMPLE]) == 2
    assert capsys.readouterr().err == "firstfault: cannot write standard output: it is closed\n"


@pytest.mark.parametrize("form", ["text", "json", "markdown", "html"])
def test_secrets_are_masked_in_every_format(form, tmp_path, capsys):
    log = tmp_path / f"{TOKEN}.log"
    log.write_text(f"ValueError: bad token {TOKEN}\n")
    launch = ["torchrun", "--nnodes=2", "--standalone", "train.py", f"--token={TOKEN}"]
    commands = [("explain", str(log)), ("triage", str(log)), ("lint", "--", *launch)]
    for name, *rest in commands[: 2 if form == "html" else 3]:
        dispatch([name, "--format", form, "--no-redact", *rest])
        report = capsys.readouterr().out.replace("\\", "")
        assert "***" in report and TOKEN not in report
