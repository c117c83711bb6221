"""Files that cannot be parsed, and files that are built to stall a parser."""

import random
from pathlib import Path

import pytest

from firstfault.launch.lint import lint_texts
from firstfault.model.errors import InputError
from tests.launch.rules.cases import CASES
from tests.launch.samples import (
    CAUSES,
    DOOMED,
    ZERO,
    choose,
    lint_files,
    serious,
    unfilled_placeholders,
    zero,
)


@pytest.mark.parametrize(
    ("name", "content", "line"),
    [
        ("a.yaml", "distributed_type: FSDP\nfsdp_config:\n  a: 1\n b: 2\n", 4),
        ("a.yaml", "distributed_type: FSDP\n\tnum_processes: 2\n", 2),
        ("a.yaml", "a: 1\nb: 'open\nc: 2\n", 2),
        ("ds.json", '{\n  "train_batch_size": "auto"\n  "zero_optimization": {}\n}', 2),
        ("ds.json", '{\n  "zero_optimization": {\n    "stage": 2\n}\n', 4),
        ("ds.json", '{\n  "zero_optimization": {"stage": 2},\n  "fp16": {"enabled": True}\n}', 3),
        ("train.py", "import torch\n\ndef main(:\n", 3),
        ("run.sh", "echo 1\ntorchrun t.py 'a\necho 2\n", 2),
    ],
)
def test_a_syntax_error_names_its_line(name, content, line):
    [finding] = lint_files({name: content}).findings
    assert (finding.severity, finding.evidence[0].line) == ("error", line)


def test_deepspeed_itself_reads_comments():
    files = {
        "ds.json": zero(more='// note\n  "amp": {"enabled": true},'),
        "train.py": "import deepspeed\ndeepspeed.initialize(config='ds.json')",
    }
    [finding] = lint_files(files).findings
    assert (finding.id, finding.evidence[0].line) == ("deepspeed-settings-conflict", 5)


BOMB = "distributed_type: FSDP\na0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", BOMB),
        ("a.yaml", "distributed_type: " + "[" * 10_000),
        ("a.yaml", "distributed_type: &a [*a]"),
        ("ds.json", '{"zero_optimization": ' + "[" * 10_000),
        ("train.py", "x = " + "1 + " * 20_000 + "1"),
        ("run.sh", "{ " * 3000 + "torchrun t.py; " + "}; " * 3000),
        (
            "run.sh",
            "".join(f"f{n}() {{ {f'f{n + 1}; ' * 30}}}\n" for n in range(6)) + "f0",
        ),
        ("a.yaml", "\x7fELF\2\1\1\0\0\0\0\0"),
    ],
    ids=range(8),
)
def test_bombs_are_refused_and_do_not_stop_a_folder(name, content, monkeypatch):
    monkeypatch.setattr("firstfault.launch.shell.tracer.MOST_COMMANDS", 200)
    monkeypatch.setattr("firstfault.launch.configs.tree.MOST_VALUES", 2000)
    with pytest.raises(InputError, match=name):
        lint_files({name: content})
    Path(name).write_text(content + "\n# deepspeed")
    report = lint_files({"b.yaml": DOOMED}, paths=[".", "b.yaml"])
    assert (serious(report), report.skipped[0].what) == (ZERO, name)


JUNK = ["", "\n", "null", "[]", "{}", "-1", "0", "1.5", *"\"'`$(){}[]\\:,#*é"]


def test_a_damaged_file_never_crashes_it_and_is_quoted_as_it_stands():
    chance = random.Random(0)
    for case in CASES.values():
        texts = {name: choose(content, False) for name, content in case.files.items()}
        texts["command.sh"] = choose(case.command, False)
        name = chance.choice([name for name in texts if texts[name]])
        start = chance.randint(0, len(texts[name]))
        end = start + chance.randint(0, 12)
        texts[name] = texts[name][:start] + chance.choice(JUNK) + texts[name][end:]
        for finding in lint_texts(texts, CAUSES).findings:
            assert all(quote.text in texts[quote.file] for quote in finding.evidence), texts
            assert unfilled_placeholders(finding) == [], texts
