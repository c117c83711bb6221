"""The README and the docs say what the product does."""

import gc
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import firstfault
from firstfault import api
from firstfault.cli.app import COMMANDS, dispatch, root
from firstfault.reason.rules import RULES
from tests.needs import need

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(path for path in (ROOT / "docs").glob("*.md") if path.name != "causes.md"),
]
CALL = re.compile(r"(?:^|[ /])firstfault (\w+)([^|<>&;#]*)")
# These need a cluster or a running job. Other tests run their like; here they are parsed and linted.
NEEDS_A_JOB = re.compile(r"firstfault (?:run|check|status)\b|--job |--live|WEBHOOK_URL")
# What the reader of the docs is taken to have at hand, beside examples/.
LOGS = ("slurm-4821.out", "train.log", "logs/slurm-4821.out", "evidence/pods.log")
FILES = {
    "train.py": "import torch\n",
    "fsdp.yaml": "distributed_type: FSDP\nnum_machines: 1\nnum_processes: 8\n",
    "pytorchjob.yaml": """\
apiVersion: kubeflow.org/v1
kind: PyTorchJob
spec:
  pytorchReplicaSpecs:
    Master:
      template:
        spec:
          containers: [{name: pytorch, image: trainer, command: [torchrun, train.py]}]
""",
    ".cache/torch/notes.log": "step 1\n",
}


def blocks(page, *languages):
    found = re.findall(
        r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [text for language, text in found if language in languages]


def commands(page):
    for block in blocks(page, "sh", "bash"):
        yield from re.sub(r"\\\n|(?<=\|)\n", " ", block).splitlines()


def parsed(line):
    """Each call of firstfault in a line, as its command takes it."""
    for name, arguments in CALL.findall(re.sub(r"\$\([^)]*\)", "SUBSTITUTED", line)):
        context = click.Context(root)
        command = root.get_command(context, name)
        assert command, line
        yield command.make_context(name, shlex.split(arguments), context)


def flags_of(name):
    command = root.get_command(click.Context(root), name)
    return {flag for option in command.params for flag in option.opts if flag.startswith("--")}


def slurm_recipe():
    (script,) = [each for each in blocks(ROOT / "docs/recipes.md", "sh") if "#SBATCH" in each]
    return script


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    logs = dict.fromkeys(LOGS, (ROOT / "examples/missing-shard.log").read_text())
    for name, text in {**logs, **FILES, "job.sbatch": slurm_recipe()}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    yield
    gc.enable()  # `explain` turns it off for the rest of its process


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_launches_nothing_that_lint_would_stop(page, readers_folder):
    script = "\n".join(blocks(page, "sh", "bash"))
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0
    for line in commands(page):
        if {"run", "check"} & {call.info_name for call in parsed(line)}:
            Path("line.sh").write_text(f"#!/bin/bash\n{line}\n")
            assert not api.lint(["line.sh"]).has_error, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.thorough
def test_every_command_that_needs_no_job_runs(page, readers_folder, capsys):
    for line in commands(page):
        if not line.startswith("firstfault") or NEEDS_A_JOB.search(line):
            continue
        if re.search(r"[|<>$~*]", line):
            need("jq " not in line or shutil.which("jq"), "jq")
            done = subprocess.run(["bash", "-eo", "pipefail", "-c", line], capture_output=True)
            assert (done.returncode, done.stderr) == (0, b""), line
        else:
            status = dispatch(shlex.split(line, comments=True)[1:])
            assert (status, capsys.readouterr().err) == (0, ""), line
    for code in blocks(page, "python"):
        exec(code, {})


def test_the_slurm_recipe_is_a_job_script_with_no_mistake(readers_folder):
    report = api.lint(["job.sbatch"])
    assert report.findings == ()
    assert any("train.py" in each for each in report.passed)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_command_within_a_sentence_has_the_flags_that_it_is_given(page):
    spans = re.findall(r"`(?:firstfault )?(\w+) ([^`]+)`", page.read_text(encoding="utf-8"))
    for name, arguments in spans:
        if name in COMMANDS:
            given = re.findall(r"--\w[\w-]*", f" {arguments}".partition(" -- ")[0])
            assert set(given) <= {*flags_of(name), "--help"}, f"{name} {arguments}"


@pytest.mark.parametrize("name", [name for name in COMMANDS if name != "causes"])
def test_a_commands_page_names_each_of_its_own_flags(name):
    own = "agents" if name == "mcp" else name
    pages = "".join((ROOT / f"docs/{each}.md").read_text() for each in (own, "reports"))
    assert {
        flag for flag in flags_of(name) - {"--output", "--causes"} if flag not in pages
    } == set()


def test_the_readmes_report_is_real(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert blocks(ROOT / "README.md", "text")[0] == str(
        firstfault.explain("examples/missing-shard.log")
    )


def test_the_readmes_hang_is_from_the_report_in_the_manual():
    [report] = [each for each in blocks(ROOT / "docs/run.md", "text") if "stalled:" in each][:1]
    assert set(blocks(ROOT / "README.md", "text")[1].splitlines()) <= set(report.splitlines())


def test_the_reasoning_page_lists_every_rule():
    page = (ROOT / "docs/reasoning.md").read_text(encoding="utf-8")
    assert not [rule.name for rule in RULES if f"| `{rule.name}` |" not in page]


def test_ci_runs_the_readmes_test_command():
    for name in ("README.md", ".ci/run"):
        assert re.search(r"^make test\b", (ROOT / name).read_text(), re.MULTILINE), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text(encoding="utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
            ]
