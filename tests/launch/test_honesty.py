"""A launch is found behind what lint does not know, and one that is not read has not passed."""

import pytest

from firstfault.launch.commands.reader import read_launch
from tests.launch.samples import C10D, lint_files, sbatch, serious

STANDALONE = "--standalone --nnodes 2 t.py"
OPTIONAL = 'MORE=""; if [ -d /site ]; then MORE="--mpi=pmix --label"; fi'


def lint_job(*lines):
    return lint_files({"job.sh": sbatch("-N2", *lines)}, paths=["."])


@pytest.mark.parametrize(
    "start",
    [
        "srun $FLAGS torchrun",
        "srun $ENV/bin/torchrun",
        "srun ${IMAGE:+--container-image=$IMAGE} torchrun",
        "srun in_image --quiet base.sif torchrun",
        "srun $PREFIX python -u -m torch.distributed.run",
        "srun ./not_here.sh torchrun",
        "with_proxy srun torchrun",
        "srun ${TORCHRUN:-torchrun}",
        "srun $(which torchrun)",
        "srun $INTERPRETER -m torch.distributed.run",
        "srun in_image 'cd /app && torchrun --standalone --nnodes 2 t.py' #",
        "srun $PYTHON -u -m torch.distributed.run",
        "srun in_image bash -c 'torchrun --standalone --nnodes 2 t.py' #",
    ],
)
def test_the_launcher_is_found(start):
    assert serious(lint_job(f"{start} {STANDALONE}")) == [("master-address-wrong", "error")]


@pytest.mark.parametrize(
    "line",
    [
        f"echo torchrun {STANDALONE}",
        f"log_info torchrun {STANDALONE}",
        f"bench --launcher torchrun {STANDALONE}",
        "uv pip install deepspeed -e tools/setup.py",
    ],
)
def test_a_mention_is_no_launch(line):
    report = lint_job(line, f"srun {C10D} t.py")
    assert (report.findings, report.passed) == ((), ("job.sh",))


def test_optional_flags_hide_the_step_only_if_they_may_change_its_size():
    launch = f"srun $MORE {C10D.replace('2', '3')} t.py"
    assert serious(lint_job(OPTIONAL, launch)) == [("node-count-differs", "error")]
    assert serious(lint_job(OPTIONAL.replace("--label", "--nodes=3"), launch)) == []


def test_optional_flags_of_a_script_may_be_what_it_needs():
    lines = 'MORE=""; [ -d /site ] && MORE="--use-distributed-optimizer"'
    launch = f"srun {C10D} pretrain_gpt.py --micro-batch-size 1 $MORE --fp8-param-gather"
    assert serious(lint_job(lines, launch)) == []
    assert serious(lint_job('MORE=""', launch)) == [("megatron-options-conflict", "error")]


def test_an_unknown_wrapper_may_be_what_reaches_the_other_nodes():
    assert serious(lint_job(f"on_all_nodes {C10D} t.py")) == []


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("srun $COMMAND", "its command is known only when the job runs"),
        ('eval "$COMMAND"', "its command is known only when the job runs"),
        ('srun bash -c "$COMMAND"', "its command is known only when the job runs"),
        ("$LAUNCHER t.py", "its command is known only when the job runs"),
        ("srun ./trainer", "lint does not know what trainer starts"),
        ("tune run full_finetune", "lint does not know what tune starts"),
        ("srun $LAUNCHER --nnodes=2 t.py", "its command is known only when the job runs"),
        ("mpirun -np 2 $LAUNCHER t.py", "its command is known only when the job runs"),
        ("srun bash /site/task.sh", "the script that it starts was not read"),
        (
            "srun torchrun $FLAGS t.py",
            "some arguments of torchrun are known only when the job runs",
        ),
        (f"srun boxed {C10D} t.py", "lint does not know what boxed does to the launch"),
        (f"python send.py -- {C10D} t.py", "lint does not know what the script does to the launch"),
    ],
)
def test_what_was_not_read_is_skipped_with_the_reason(line, why):
    report = lint_job("python prepare.py", line)
    assert report.passed == ()
    assert ("job.sh:4", why) in report.skipped


def test_a_script_without_a_launch_has_not_passed():
    report = lint_job("python -m pip install .")
    assert (report.passed, report.skipped) == ((), (("job.sh", "no launch command found in it"),))


def test_setting_up_the_shell_hides_nothing():
    assert lint_job('eval "$(conda shell.bash hook)"', f"srun {C10D} t.py").passed == ("job.sh",)


def test_check_and_run_do_not_guess_what_an_unknown_program_starts():
    assert read_launch(["bash", "-c", "boxed torchrun t.py"], {}).launcher == "other"


def test_a_shell_script_with_an_unknown_launcher_is_listed():
    files = {"a.sh": "source env.sh\ntorchrun t.py", "b.sh": "herd fit t.py", "env.sh": "A=1"}
    report = lint_files(files, paths=["."])
    assert report.passed == ("a.sh", "env.sh")
    assert ("b.sh", "it names no launcher that lint knows") in report.skipped


def test_a_script_has_not_passed_if_one_that_it_starts_was_not_read():
    report = lint_files({"a.sh": "bash b.sh", "b.sh": "boxed torchrun t.py"}, paths=["a.sh"])
    assert report.passed == ()
    assert ("a.sh", "it leads to b.sh, which was not read in full") in report.skipped


def test_a_launch_that_fails_in_another_file_has_not_passed():
    files = {"a.sh": "torchrun t.py", "t.py": "import m", "m.py": "from n import x", "n.py": ""}
    report = lint_files(files, paths=["."])
    assert (serious(report), report.passed) == ([("import-failed", "error")], ())
    assert ("a.sh", "its launch fails in m.py") in report.skipped


def test_popd_returns_to_the_folder_of_the_script():
    files = {"a.sh": "pushd /\npopd\ntorchrun trian.py", "train.py": ""}
    assert serious(lint_files(files)) == [("script-not-found", "error")]
