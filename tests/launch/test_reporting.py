"""Templates, fixtures and spare configs do not fail a folder, and srun's notes are kept few."""

import pytest

from tests.launch.samples import C10D, DOOMED, SPARE, ZERO, lint_files, sbatch, serious, zero

FILLED = {"job.sbatch": sbatch("--nodes=$N", "torchrun t.py")}
TEMPLATES = {
    "words in angles": {"run.sh": "DATA=<your data>\ntorchrun t.py"},
    "angles that bash can parse": {"run.sh": "torchrun --nnodes <N> --nproc-per-node 2 t.py"},
    "quoted angles": {"run.sh": 'torchrun --nnodes "<nodes>" t.py'},
    "your": {"run.sh": "torchrun --master-port YOUR_PORT t.py"},
    "the flag's own name": {"run.sh": "torchrun --master_port=master_port t.py"},
    "its file name": {"job.template.sh": "torchrun --nnodes NODES t.py"},
    "envsubst": {**FILLED, "submit.sh": "T=job.sbatch\nenvsubst < $T | sbatch"},
    "sed": {**FILLED, "Makefile": "go:\n\tsed s/.N/2/ job.sbatch | sbatch"},
    "a word that sed replaces": {
        "ds.json": '{"train_micro_batch_size_per_gpu": BATCH}',
        "fill.sh": 'sed "s/BATCH/4/" "$1"',
    },
    "python": {**FILLED, "go.py": "run('sbatch', input=open('job.sbatch').read().replace(a, b))"},
    "a variable left empty": {
        "run.sh": "TOKEN=''\ntorchrun t.py --token $TOKEN",
        "t.py": "import argparse\np = argparse.ArgumentParser()\np.add_argument('--token')\n"
        "p.parse_args()",
    },
    "a variable left blank": {
        "run.sh": "MODEL= # its folder\ntorchrun t.py --model $MODEL",
        "t.py": "import argparse\np = argparse.ArgumentParser()\np.add_argument('--model')\n"
        "p.parse_args()",
    },
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_is_skipped_unless_it_is_named(name):
    files = TEMPLATES[name]
    template = next(iter(files))
    report = lint_files(files, paths=["."])
    assert serious(report) == []
    assert (template, "a template") in report.skipped
    assert template not in report.passed
    assert lint_files(files, paths=[template]).has_error


def test_angles_in_quotes_and_comments_make_no_template():
    script = '# usage: run.sh <data>\ntorchrun --nproc-per-node 0 t.py --prompt "<image>"'
    assert serious(lint_files({"run.sh": script}, paths=["."])) == ZERO


def test_a_fixture_counts_only_if_something_names_it():
    files = {"tests/bad.yaml": DOOMED}
    report = lint_files(files, paths=["."])
    assert (report.findings, report.passed, report.skipped[0].what) == ((), (), "tests/bad.yaml")
    assert serious(lint_files(files)) == serious(lint_files(files, paths=["tests"])) == ZERO
    files["run.sh"] = "accelerate launch --config_file tests/bad.yaml t.py"
    assert serious(lint_files(files, paths=["."])) == SPARE


def test_old_code_counts_only_if_it_is_named():
    report = lint_files({"scripts/archive/run.sh": "torchrun --nproc-per-node 0 t.py"}, paths=["."])
    assert (report.findings, report.passed) == ((), ())
    assert serious(lint_files({}, paths=["scripts/archive"])) == ZERO


def test_a_config_fails_a_folder_only_if_a_launch_names_it_or_it_is_all_there_is():
    files = {"a.yaml": DOOMED}
    assert serious(lint_files(files, paths=["."])) == ZERO
    assert serious(lint_files({"ds.json": zero()}, paths=["."])) == SPARE
    files = {"run.sh": "accelerate launch --config_file a.yaml t.py"}
    assert serious(lint_files(files, paths=["."])) == ZERO


def test_a_syntax_error_stands_alone():
    report = lint_files({"run.sh": "torchrun --nproc-per-node 2 ${ROOT/t.py \\\n --to ${OUT}/a\n"})
    assert serious(report) == [("shell-syntax-error", "error")]


def test_notes_on_srun_come_once_for_a_distributed_job_that_is_named():
    def notes(*lines, paths=None):
        report = lint_files({"job.sh": sbatch("-N2 -c8", *lines)}, paths=paths)
        return sorted(each.id for each in report.findings)

    twice = [f"srun {C10D} t.py", f"srun {C10D} u.py"]
    assert notes(*twice) == ["srun-cpus-not-inherited", "srun-leaves-tasks-running"]
    assert notes(*twice, paths=["."]) == notes("srun python shard.py") == []
