"""Which failures of a rehearsal are the job's own, and how they are reported."""

import json

import pytest

from tests.check.rehearsal.scripts import JOIN, place

PARSES = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--rate', type=float)\nparser.parse_args()\n"


@pytest.mark.parametrize(
    ("launch", "script", "cause", "line"),
    [
        ("torchrun train.py --gpus 4", PARSES, "bad-argument", 4),
        ("torchrun --nproc-per-node gpu train.py --rate fast", PARSES, "bad-argument", 4),
        ("deepspeed --num_gpus 2 train.py", PARSES, "local-rank-argument", 4),
        ("torchrun train.py", "\nimport os\nimport flash_attention_9\n", "module-not-found", 2),
        ("torchrun train.py", "open('configs/8gpu.yaml')\n", "file-not-found", 1),
        ("torchrun train.py", "x = 1\nprint(gpu_count)\n", None, 2),
        ("torchrun train.py", "import sys\nsys.exit('--steps is too low')\n", None, 2),
        ("srun -N2 -n4 python train.py", "import os\nos.environ['RANK']\n", None, 2),
        ("torchrun train.py", "raise ValueError('batch is not divisible by the GPUs')\n", None, 1),
    ],
)
def test_a_mistake_is_an_error_with_its_line(project, launch, script, cause, line):
    verdict = project.rehearse(launch, script + JOIN)
    found = [each for each in verdict.errors if each["evidence"][0]["file"] == "output of train.py"]
    assert [place(each) for each in found] == [("train.py", line)] and not verdict.passed, verdict
    assert cause in (None, found[0]["id"])


@pytest.mark.parametrize(
    ("before", "failure", "cause"),
    [
        (
            "try: import apex9\nexcept ImportError: traceback.print_exc()",
            "open('a')",
            "file-not-found",
        ),
        (
            "\nthreading.Thread(target=time.sleep, args=[600]).start()",
            "open('a')",
            "file-not-found",
        ),
        ("\nsys.excepthook = lambda *_: None", "open('a')", "file-not-found"),
        ("\n", "try: open('a')\nexcept OSError: sys.exit(3)", "file-not-found"),
        ("\n", "ctypes.string_at(0)", "segmentation-fault"),
    ],
)
def test_the_error_that_ended_the_script_is_found(project, before, failure, cause):
    script = f"import ctypes, sys, threading, time, traceback\n{before}\n{failure}"
    verdict = project.rehearse("python train.py", script)
    verdict.only_error(cause)
    assert place(verdict.errors[0]) == ("train.py", 4)


def test_an_error_that_native_code_prints_and_outlives_is_no_failure(project):
    script = "import ctypes, time\nctypes.pythonapi.PyRun_SimpleString(b'1 / 0')\ntime.sleep(0.5)"
    verdict = project.rehearse("torchrun train.py", script + JOIN)
    assert verdict.passed and not verdict.findings


def test_lint_adds_other_mistakes_and_repeats_none(project):
    assert len(project.rehearse("torchrun train.py --depth 3", PARSES).errors) == 1
    verdict = project.rehearse("torchrun --nodes 2 train.py --depth 3")
    said = [json.dumps(each) for each in verdict.errors]
    assert len(said) == 2 and "unrecognized" in said[0] and "no flag --nodes" in said[1]


def test_the_finding_is_that_of_explain(project):
    project.write("data.py", "def load():\n    open('shard-7.bin')\n")
    [found] = project.rehearse("python train.py", "import data\ndata.load()").errors
    project.write("job.log", project.start(["python", "train.py"]).finish().stderr)
    explained = project.start(["firstfault", "explain", "--format", "json", "job.log"]).finish()
    cause = json.loads(explained.stdout)["cause"]
    assert place(found) == ("data.py", 2)
    assert all(found[key] == cause[key] for key in ("id", "title", "why", "fixes", "confidence"))


@pytest.mark.parametrize(
    "script",
    [
        "raise ImportError('libcuda.so.1: cannot open shared object file: No such file or directory')",
        "raise RuntimeError('0 active drivers ([]). There should only be one.')",
        "raise OSError('CUDA_HOME environment variable is not set.')",
        "import sys\nsys.exit('This script needs a GPU')",
        'raise ValueError("Your setup doesn\'t support bf16/gpu.")',
        "import subprocess\n64 // len(subprocess.getoutput('nvidia-smi --version 2>&1 | true'))",
        "import os\nos.environ['CUDA_VISIBLE_DEVICES']",
        "import os\nos.environ['SLURM_TMPDIR']",
        "raise MemoryError",
    ],
)
def test_what_only_this_machine_lacks_is_skipped(project, script):
    project.environment.pop("CUDA_VISIBLE_DEVICES", None)
    verdict = project.rehearse("torchrun train.py", script)
    assert not (verdict.findings or verdict.passed) and "everything from train.py:" in verdict.gaps


def test_a_failure_on_a_guessed_size_is_only_a_warning(project):
    script = "import os\nassert 6 % int(os.environ['WORLD_SIZE']) == 0" + JOIN
    guessed = project.rehearse("torchrun --nproc-per-node gpu train.py", script)
    assert [each["severity"] for each in guessed.findings] == ["warning"]
    assert "the number of ranks" in guessed.skipped
    assert project.rehearse("torchrun --nproc-per-node 4 train.py").errors
    assert project.rehearse(
        "srun --gpus-per-node 3 -N1 torchrun --nproc-per-node gpu train.py"
    ).passed


def test_secrets_are_masked(project):
    token, key = "hf_" + "aB3" * 11, "Zq8" * 7
    for script in ("raise ValueError(sys.argv)", "print(sys.argv)"):
        launch = f"python train.py --api-key {key} {token}"
        verdict = project.rehearse(launch, f"import sys\n{script}")
        said = json.dumps(verdict.document) + verdict.progress
        assert "--api-key" in said and token not in said and key not in said


def test_a_launcher_that_is_not_installed_is_an_error(project):
    project.rehearse("./nowhere/torchrun train.py", JOIN).only_error("program-not-found")


@pytest.mark.parametrize(("command", "named"), [("", "--rehearse"), ("sbatch jb.sh", "jb.sh")])
def test_wrong_usage_gets_one_line(project, command, named):
    done = project.start_rehearsal(command).finish()
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and named in done.stderr
