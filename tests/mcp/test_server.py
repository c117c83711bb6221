"""The tools, as an agent calls them."""

import gzip
import json
import os
import re
import shutil
import tarfile
from importlib.resources import files
from pathlib import Path

import pytest

import firstfault
from firstfault.mcp.answers import MOST_TOKENS, tokens
from tests.needs import need_module
from tests.read.run_folder.folders import stalled_job, write_folder
from tests.run.harness import FAULTY, RUN, Started, forked
from tests.simulated import steps, text, traceback

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/missing-shard.log"
TOKEN = "hf_" + "q7Zk2Lw9Xb4Tn8Vc1Rm5"
ERROR = "FileNotFoundError: [Errno 2] No such file"


def around_the_quote(agent, *paths):
    """The answer of `lines` for the first place that `explain` names."""
    report = agent.ask("explain", paths=[*map(str, paths)])
    file, line = re.search(r"^\|   (\S+):(\d+) ", report, re.MULTILINE).groups()
    return agent.ask("lines", file=file, line=int(line), around=3)


def marked(answer):
    return "\n".join(re.findall(r"^\| > .*", answer, re.MULTILINE))


def test_every_tool_only_reads_and_is_in_the_skill_and_the_manual(agent):
    tools = agent.portal.call(agent.client.list_tools).tools
    skill = (files("firstfault.mcp") / "SKILL.md").read_text()
    manual = (EXAMPLE.parents[1] / "docs/agents.md").read_text()
    assert {tool.name for tool in tools} == set(re.findall(r"\| `(\w+)` \|\n", skill))
    for tool in tools:
        assert tool.annotations.read_only_hint
        arguments = ", ".join(f"`{name}`" for name in tool.input_schema["properties"])
        assert f"| `{tool.name}` | {arguments} |" in manual


def test_a_relative_path_is_explained_and_its_quote_opened(agent):
    shutil.copy(EXAMPLE, agent.folder / "train.log")
    report = agent.ask("explain", paths=["train.log"])
    assert "on rank 2 (node01)  [file-not-found]" in report and "Left out" not in report
    shown = around_the_quote(agent, "train.log")
    assert re.findall(r"^\| . (\d+) ", shown, re.MULTILINE) == [*map(str, range(21, 28))]
    assert marked(shown).startswith("| > 24 ") and ERROR in marked(shown)


@pytest.mark.parametrize("form", ["gzip", "archive", "large", "bars", "export"])
def test_lines_are_numbered_as_quotes_are(agent, tmp_path, form):
    text, path = EXAMPLE.read_bytes(), tmp_path / "job.log"
    if form == "gzip":
        path.write_bytes(gzip.compress(text))
    elif form == "archive":
        with tarfile.open(path := tmp_path / "job.tar.gz", "w:gz") as archive:
            archive.add(EXAMPLE.with_name("train.py"), "job/a.py")
            archive.add(EXAMPLE, "job/train.log")
    elif form == "large":
        path.write_bytes(b"".join(b"step %d loss 2.1\n" % n for n in range(200_000)) + text)
    elif form == "bars":
        path.write_bytes(b"\x1b[32m 1%|#| 1/100\r 2%|#| 2/100\x1b[0m\r\n" * 7 + text)
    else:
        events = [{"timestamp": 1700000000000, "message": row} for row in text.decode().split("\n")]
        path.write_text(json.dumps({"events": events}, indent=2))
    quote = firstfault.explain(path).cause.evidence[0]
    shown = marked(agent.ask("lines", file=quote.file, line=quote.line))
    assert shown.startswith(f"| > {quote.line} ") and ERROR in shown


def test_the_folder_of_real_ranks(agent, tmp_path):
    need_module("torch")
    command = [*RUN, "--dir", tmp_path / "run", "--", *forked(2, FAULTY, "exception", 1)]
    job = Started(command, tmp_path, "job")
    try:
        assert job.status() == 1
    finally:
        job.sweep()
    before = {path: path.stat().st_mtime_ns for path in job.folder.rglob("*")}
    report = agent.ask("explain", paths=[str(job.folder)])
    assert "on rank 1" in report and "in compute_loss" in report
    assert "the batch has no labels" in marked(around_the_quote(agent, job.folder))
    assert re.search(r"ended: .* with status 1", agent.ask("status", folder=str(job.folder)))
    assert {path: path.stat().st_mtime_ns for path in job.folder.rglob("*")} == before


def test_a_job_of_thousands_of_ranks_gets_a_short_answer(agent, tmp_path):
    report = agent.ask("explain", paths=[str(write_folder(tmp_path, stalled_job(512, 3001)))])
    assert "waited for rank 3001" in report and tokens(report) < MOST_TOKENS


def test_a_run_is_compared_with_a_good_one(agent, tmp_path):
    (good := tmp_path / "good.log").write_text(text("NCCL version 2.21.5+cuda12.4", steps(9)))
    failure = traceback(1, "RuntimeError: NCCL error: unhandled system error")
    (bad := tmp_path / "bad.log").write_text(
        text("NCCL version 2.27.3+cuda12.4", steps(3), failure)
    )
    assert "2.21.5" in agent.ask("explain", paths=[str(bad)], against=[str(good)])


def test_lint_triage_and_causes(agent, tmp_path):
    found = agent.ask("lint", command=["torchrun", "--nnodes=2", "--node-rank=2", "train.py"])
    assert "| error:" in found and "--node-rank=2" in found
    for number in (1, 2):
        shutil.copy(EXAMPLE, tmp_path / f"slurm-{number}.out")
    assert re.search(r"2 jobs: +2 failed", agent.ask("triage", paths=[str(tmp_path)]))
    assert "ulimit -l" in agent.ask("causes", query="memlock-limit")
    listed = agent.ask("causes", query="a")
    assert re.search(r"Left out for size: \d+ lines", listed) and tokens(listed) < MOST_TOKENS


def test_secrets_around_a_quote_are_masked(agent, tmp_path):
    key = ["-----BEGIN PRIVATE KEY-----", *["MIIEvQIBADANBgkqhkiG9w0BAQEFAASC"] * 20, "Zm9vYg=="]
    lines = [*key, "-----END PRIVATE KEY-----", f"token {TOKEN}", "x" * 9000 + f" {TOKEN}"]
    (log := tmp_path / "job.log").write_text("\n".join([*lines, "ValueError: no labels\n"]))
    shown = agent.ask("lines", file=str(log), line=26, around=6)
    assert marked(shown) == "| > 26 ValueError: no labels" and "|   24 token ***" in shown
    assert not re.search("MIIE|Zm9v|q7Zk", shown)
    assert "q7Zk" not in agent.refusal("explain", paths=[f"{TOKEN}.log"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (".pgpass", "db:5432:runs:ada:opensesame\n"),
        (".bash_history", "unlock opensesame\ntorchrun train.py --on-error stop\n"),
        ("secrets.sh", "export PIN=opensesame\ntorchrun --nnodes=2 --node-rank=2 train.py\n"),
    ],
)
def test_a_file_that_is_no_jobs_output_stays_shut(agent, tmp_path, name, text):
    (path := tmp_path / name).write_text(text)
    assert "opensesame" not in agent.refusal("lines", file=str(path), line=1)
    (log := tmp_path / "quiet.log").write_text("step 1 loss 2.5\nstep 2 loss 2.4\nsaving\n")
    assert "opensesame" not in agent.ask("explain", paths=[str(log), str(path)])
    assert marked(agent.ask("lines", file=str(log), line=3)) == "| > 3 saving"


def test_the_last_line_of_any_other_text_is_withheld(agent, tmp_path):
    (path := tmp_path / "token").write_text("opensesame\n")
    report = agent.ask("explain", paths=[str(path)])
    assert "That line is not shown" in report and "opensesame" not in report
    for bad, good in [(path, EXAMPLE), (EXAMPLE, path)]:
        assert "opensesame" not in agent.call("explain", paths=[str(bad)], against=[str(good)])[1]


def test_many_long_lines_keep_the_quote(agent, tmp_path):
    noise = [f"{number} " + "9f3a-77c1/" * 40 for number in range(100)]
    failure = traceback(None, "ValueError: no labels")
    (log := tmp_path / "job.log").write_text("\n".join([*noise[5:], *failure, *noise]))
    shown = agent.ask("lines", file=str(log), line=101, around=100)
    assert marked(shown) == "| > 101 ValueError: no labels" and tokens(shown) < MOST_TOKENS
    assert re.search(r"only the nearest \d+ of 201 fit", shown) and "Left out" not in shown


def test_bad_input_gets_one_line_and_the_server_lives_on(agent, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (binary := tmp_path / "model.pt").write_bytes(b"\x80\x02" + bytes(range(256)))
    for tool, arguments, why in [
        ("explain", {}, "give `paths`"),
        ("explain", {"paths": ["missing.log"]}, "missing.log: not a file or folder"),
        ("explain", {"paths": ["-"]}, "not a file or folder"),
        ("explain", {"paths": [str(pipe)]}, "not a file or folder"),
        ("explain", {"paths": ["a\0b\nc"]}, "not a file or folder"),
        ("explain", {"paths": [str(binary)]}, "a binary file"),
        ("explain", {"paths": 3, "attempt": 0}, "`attempt`: Input should be greater"),
        ("lines", {"file": str(EXAMPLE), "line": 9999}, "has no line 9999"),
        ("lines", {"file": str(tmp_path), "line": 1}, "no such file"),
        ("lines", {"line": 1}, "`file`: Field required"),
        ("status", {}, "no run in firstfault-runs"),
        ("lint", {}, "give `paths`"),
        ("triage", {"paths": []}, "no job could be read"),
        ("causes", {"query": "memlok-limit"}, "did you mean memlock-limit"),
        ("repair", {}, "Unknown tool"),
    ]:
        assert why in agent.refusal(tool, **arguments)
    assert "[file-not-found]" in agent.ask("explain", paths=[str(EXAMPLE)])
