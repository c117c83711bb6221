"""What the probe and the monitor record of what a job runs on."""

import json
import subprocess
import sys

import pytest

from firstfault.privacy.secrets import secret_spans
from firstfault.probe.provenance import VARIABLES, options_in
from tests.cluster.commands import wait_for
from tests.probe.test_in_the_job import find_python, probed  # noqa: F401


@pytest.fixture
def recorded(probed):  # noqa: F811
    (probed.folder / "provenance").mkdir(exist_ok=True)

    def closed_node():
        nodes = (json.loads(path.read_text()) for path in probed.folder.glob("nodes/*.json"))
        return next((node for node in nodes if node["closed"]), None)

    def record(code, **more):
        done = probed(code, **{"RANK": "0", **more})
        node = wait_for(closed_node, "the monitor's end")
        return done, json.loads(
            (probed.folder / f"provenance/{node['provenance']}.json").read_text()
        )

    return record


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--batch-size 32 --lr=3e-4 --amp", {"batch-size": "32", "lr": "3e-4"}),
        ("--per_device_train_batch_size 4 data.num_workers=8", {"per_device_train_batch_size": "4", "data.num_workers": "8"}),
        ("--password 123456 --pin=1234 --lr hunter2 --batch 123456789012", {}),
    ],
)  # fmt: skip
def test_only_the_numbers_that_size_a_job_are_kept_of_its_arguments(words, expected):
    assert options_in(words.split()) == expected


def test_no_listed_variable_has_the_name_of_a_secret():
    value = "Zq8wLmN3pRt7vXy2Bc5dKe"
    assert [name for name in ("HF_TOKEN", *VARIABLES) if any(secret_spans(f"{name}={value}"))] == [
        "HF_TOKEN"
    ]


@pytest.mark.thorough
def test_a_rank_of_python_3_8_that_fails_at_once_is_recorded(recorded, tmp_path):
    (tmp_path / "own.py").write_text("__version__ = '3.1'")
    _, record = recorded("import own, csv, gone", interpreter=find_python("3.8"), NCCL_ALGO="Tree")
    assert record["imported"]["own"] == "3.1"
    assert "csv" not in record["imported"]
    assert record["python"].startswith("3.8.")
    assert record["started"]["variables"]["NCCL_ALGO"] == "Tree"


@pytest.mark.thorough
def test_nodes_that_are_alike_share_their_records(recorded, probed):  # noqa: F811
    first = recorded("pass")[1]
    names = set(probed.folder.glob("provenance/*"))
    assert recorded("pass", RANK="8")[1] == first
    assert set(probed.folder.glob("provenance/*")) == names


@pytest.mark.thorough
def test_a_lazy_module_is_not_loaded(recorded, tmp_path):
    (tmp_path / "heavy.py").write_text("print('loaded')")
    code = """
import importlib.util as util, sys
spec = util.find_spec("heavy")
spec.loader = util.LazyLoader(spec.loader)
sys.modules["heavy"] = module = util.module_from_spec(spec)
spec.loader.exec_module(module)
"""
    done, record = recorded(code)
    assert (done.stdout, record["imported"]["heavy"]) == ("", "")


@pytest.mark.thorough
def test_the_version_of_nccl_is_that_of_the_file_that_is_mapped(recorded, tmp_path):
    library = tmp_path / "libnccl.so.2"
    library.write_bytes(b"\0" * 5_000_000 + b"NCCL version 2.27.3+cuda12.9\0")
    code = "import mmap; file = open('libnccl.so.2', 'r+b'); kept = mmap.mmap(file.fileno(), 0)"
    assert recorded(code)[1]["nccl"] == {str(library): "2.27.3"}


@pytest.mark.thorough
def test_a_script_without_a_probe_fails_as_it_would_without_us(probed, tmp_path):  # noqa: F811
    (probed.folder / "provenance").mkdir(exist_ok=True)
    (tmp_path / "selectors.py").write_text("print('the script has a module of this name')")
    assert probed("pass").returncode == 0
    assert not list(probed.folder.glob("provenance/*"))
    done = probed("import gone")
    alone = subprocess.run([sys.executable, "-c", "import gone"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (1, "", alone.stderr)
    (path,) = probed.folder.glob("provenance/early-*")
    assert "pytest" in json.loads(path.read_text())["installed"]
