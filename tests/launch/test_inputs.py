"""Folders, and files as people really save them."""

import codecs
from pathlib import Path

import pytest

from firstfault.launch.lint import lint
from firstfault.launch.recognise import is_launch_file
from tests.launch.samples import (
    CAUSES,
    DOOMED,
    SPARE,
    ZERO,
    lint_files,
    sbatch,
    serious,
    zero,
)


@pytest.mark.parametrize(
    "data",
    [
        DOOMED.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + DOOMED.encode(),
        DOOMED.encode("utf-16"),
        (DOOMED + "# café").encode("cp1252"),
        DOOMED.replace("\n", "  \n").rstrip().encode(),
    ],
)
def test_other_ways_to_save_a_file(data):
    Path("a.yaml").write_bytes(data)
    report = lint(["a.yaml"], [], CAUSES)
    assert (serious(report), report.findings[0].evidence[0].line) == (ZERO, 2)
    assert is_launch_file("a.yaml", data)


def test_sbatch_refuses_dos_line_ends():
    Path("job.sh").write_bytes(
        sbatch("-N1", "torchrun \\", "train.py").replace("\n", "\r\n").encode()
    )
    assert serious(lint(["job.sh"], [], CAUSES)) == [("not-executable", "warning")]


def test_a_folder_means_the_launch_files_in_it():
    others = {
        "k8s.yaml": "{{ template }}: [",
        "out/trainer_state.json": '{"train_batch_size": 0}',
        "tool.py": "print 'old'",
        ".git/a.yaml": DOOMED,
        "env/pyvenv.cfg": "",
        "env/a.yaml": DOOMED,
    }
    report = lint_files(
        {"configs/a.yaml": DOOMED, "configs/ds.json": zero(), **others}, paths=["."]
    )
    assert (serious(report), report.passed, report.skipped) == (SPARE, ("configs/ds.json",), ())


def test_other_files_are_skipped_and_never_passed():
    report = lint_files({"notes.txt": "hello", "ci.yaml": "jobs: []", "empty.json": ""})
    assert (report.findings, report.passed, len(report.skipped)) == ((), (), 3)
