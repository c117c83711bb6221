"""A rehearsal lifts the launch out of a job script, and runs none of its other commands."""

import json
import subprocess
import sys

import pytest

from tests.check.rehearsal.scripts import JOIN, SHOW, place


def shown(project, folder="."):
    return json.loads((project.folder / folder / "shown.json").read_text())


def test_a_batch_script_as_people_write_it(project):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", project.folder / "env"], check=True
    )
    project.write("code/src/helper.py", "")
    project.write(
        "code/train.py", "import helper, sys\nassert sys.prefix.endswith('/env')" + SHOW + JOIN
    )
    project.write("code/a.txt", "")
    project.write(
        "jobs/pretrain",
        """
        #!/bin/bash
        #SBATCH --job-name=big
        #SBATCH --nodes=4
        #SBATCH --gres=gpu:8
        set -euo pipefail
        touch ran
        START=$(pwd)
        ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
        source "$ROOT/env/bin/activate"
        cd "$ROOT/code"
        export PYTHONPATH=$PWD/src:$PYTHONPATH
        export MASTER_ADDR=$(touch ran; scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
        srun -K python -m torch.distributed.run --nnodes $SLURM_NNODES --nproc-per-node ${GPUS:-8} \\
            --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:29500 --rdzv-id 7 \\
            train.py --name $SLURM_JOB_NAME --rate ${RATE:-0.1} --from $START ~/data *.txt "$@"
        """,
    )
    verdict = project.rehearse("sbatch jobs/pretrain --seed 3", RATE="0.5", HOME="/home/me")
    assert verdict.passed and not verdict.errors, verdict
    given = shown(project, "code")
    expected = (
        f"train.py --name big --rate 0.5 --from {project.folder} /home/me/data a.txt --seed 3"
    )
    assert given["argv"] == expected.split()
    assert (given["variables"]["WORLD_SIZE"], given["variables"]["SLURM_NTASKS"]) == ("32", "4")
    assert "GPUS" not in given["variables"]


@pytest.mark.parametrize("command", ["job.sh", "./job.sh", "bash job.sh", "./job", "'sh job.sh'"])
def test_a_job_script_can_be_named_in_any_way(project, command):
    for name in ("job", "job.sh"):
        project.write(name, "#!/bin/bash\n\ntorchrun moved.py\n")
    verdict = project.rehearse(command)
    verdict.only_error("script-not-found")
    assert place(verdict.errors[0])[1] == 3


@pytest.mark.parametrize(
    ("before", "script", "severity", "gap"),
    [
        ("echo start; mkdir -p logs", "open('data.bin')", "error", ""),
        ("python prepare.py", "open('data.bin')", "warning", "python prepare.py"),
        ("say() { echo $1; }; say hello; srun hostname", "open('data.bin')", "error", ""),
        ("srun -n 1 python prepare.py", "open('data.bin')", "warning", "srun -n 1 python"),
        ("python prepare.py", "print(misspelt)", "error", "python prepare.py"),
        ("cp /data/data.bin .", "open('data.bin')", None, "it needs `cp /data/data.bin .`"),
        ("echo 1 > data.bin", "open('data.bin')", None, "it needs the writing of data.bin"),
        ("pip install -e .", "import mine", "warning", "pip install"),
        ("source /nowhere/bin/activate", "import mine", "warning", "it failed here"),
        ("[ -d a ] && export B=1 || export B=2", "import os\nos.environ['B']", "warning", ""),
        ("cd /nowhere", "open('data.bin')", "warning", "it failed here"),
        ("A=$(./pick)", "import sys\nopen(sys.argv[1])", None, "it needs the value of $(./pick)"),
    ],
)
def test_what_was_not_run_is_not_held_against_the_job(project, before, script, severity, gap):
    project.write("prepare.py", "open('ran', 'w')")
    project.write("job.sh", f"A=x\n{before}\ntorchrun train.py sets/$A\n")
    verdict = project.rehearse("bash job.sh", script)
    own = [each for each in verdict.findings if each["evidence"][0]["file"] == "output of train.py"]
    assert [each["severity"] for each in own] == [severity] * bool(severity), verdict
    assert gap in verdict.gaps and not verdict.passed


def test_values_that_rest_on_the_scripts_own_variables(project):
    project.write(
        "job.sh",
        """
        #!/bin/bash
        #SBATCH --array=2-3
        SEEDS=(7 8 9)
        export MODEL="meta/llama 8b"  # a comment
        NAME=${MODEL##*/}
        RISKY=$(touch ran)
        TWICE=a/b
        TWICE=c/d
        torchrun train.py ${SEEDS[$SLURM_ARRAY_TASK_ID]} "$(basename "$MODEL")" "${NAME^^}" \\
            $((SLURM_ARRAY_TASK_ID * 3)) x${RISKY%.*} ${TWICE%/*}
        """,
    )
    verdict = project.rehearse("sbatch job.sh", SHOW + JOIN)
    assert shown(project)["argv"][1:5] == ["9", "llama 8b", "LLAMA 8B", "6"]
    assert {"the value of ${RISKY%.*}", "the value of ${TWICE%/*}"} <= set(verdict.skipped)


def test_the_scripts_folders_are_made_and_the_empty_ones_removed(project):
    project.write("job.sh", "mkdir -p out/a spare/b\ntorchrun train.py\n")
    assert project.rehearse("job.sh", "open('out/a/log', 'w')" + JOIN).passed
    assert not (project.folder / "spare").exists()


@pytest.mark.parametrize(
    "lines",
    [
        "#SBATCH --chdir=work\ntorchrun train.py",
        "#SBATCH -N1\nsrun -D work torchrun train.py",
        "#SBATCH -N1\ncd $SLURM_SUBMIT_DIR/work\ntorchrun train.py",
        "#PBS -l select=1\ncd $PBS_O_WORKDIR/work\ntorchrun train.py",
    ],
)
def test_the_script_starts_in_the_jobs_folder(project, lines):
    project.write("job.sh", f"#!/bin/bash\n{lines}\n")
    project.write("work/train.py", SHOW + JOIN)
    assert "at work/train.py:" in project.rehearse("job.sh").passed
    assert ("SLURM_JOB_ID" in shown(project, "work")["variables"]) == ("SBATCH" in lines)


def test_further_launches_are_listed(project):
    project.write("job.sh", "torchrun train.py\ntorchrun evaluate.py\n")
    assert "the launch at job.sh:2" in project.rehearse("job.sh", JOIN).skipped


def test_a_shell_under_no_python_is_read_and_not_run(project):
    project.write(
        "rank.sh",
        '#!/bin/bash\ntouch ran\nexport PYTHONPATH=.\nexec python train.py --rank $RANK "$@"\n',
    )
    assert project.rehearse("torchrun --no-python ./rank.sh -v", SHOW + JOIN).passed
    assert shown(project)["argv"] == ["train.py", "--rank", "0", "-v"]


def test_a_script_that_only_launches_itself_is_skipped(project):
    project.write("again.sh", "#!/bin/bash\ntorchrun --no-python ./again.sh\n")
    assert "cannot be followed" in project.rehearse("again.sh").gaps


def test_an_environment_manager_cannot_drop_the_guard(project):
    project.write(
        "bin/conda", f'#!/bin/sh\nshift 4\nPYTHONPATH=/other exec {sys.executable} "$@"\n'
    )
    assert project.rehearse("bin/conda run -n work torchrun train.py", JOIN).passed


def test_a_program_that_is_written_in_python_is_rehearsed(project):
    project.write("trainer", f"#!{sys.executable}\nimport sys\nopen(sys.argv[2])\n")
    project.rehearse("./trainer fit no.yaml").only_error("file-not-found")


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("apptainer exec image.sif torchrun train.py", "in a container"),
        ("srun --container-image=a.sqsh python train.py", "in a container"),
        ("bash -c 'echo hello'", "no launch"),
        ("bash -c 'torchrun $(./pick)/train.py'", "known only when the job runs"),
        ("site_exec torchrun train.py", "what site_exec does"),
        ("touch ran", "neither a launcher"),
    ],
)
def test_what_cannot_be_rehearsed_is_skipped(project, command, why):
    verdict = project.rehearse(command, "open('ran', 'w')")
    assert "the rehearsal" in verdict.skipped and why in verdict.gaps and not verdict.passed
