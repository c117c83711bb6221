"""Real jobs over two network namespaces, and under a real Slurm."""

import json
import shlex
import sys

import pytest

import firstfault
from tests.cluster.commands import wait_for
from tests.needs import need_module
from tests.run.harness import FAULTY, RUN, await_blame, blame, is_running, saved_diagnosis

pytestmark = [pytest.mark.slow, pytest.mark.cluster]
STUCK = ("rank-never-arrived", [1], "save_checkpoint")


@pytest.fixture(autouse=True)
def _torch():
    need_module("torch")


def torchrun(node, *words):
    place = ["--master-addr", "10.77.0.1", "--node-rank", node.index]
    return ["torchrun", "--nnodes", 2, "--nproc-per-node", 1, *place, FAULTY, *words]


def test_wrappers_meet_in_one_folder_and_restart_together(nodes, tmp_path):
    flags = ["--stall", 2, "--kill-after", 5, "--restarts", 1]
    done = nodes(2).run(lambda node: [*RUN, *flags, "--", *torchrun(node, "stuck-once", 1)])
    assert [each.returncode for each in done] == [0, 0], done
    [folder] = tmp_path.glob("firstfault-runs/*/")
    errors = "".join(each.stderr for each in done)
    assert errors.count("first fault:") == errors.count("restarting (1 of 1)") == 1
    first = firstfault.explain(folder, attempt=1).to_dict()
    assert (blame(first), first["cause"]["hosts"]) == (STUCK, ["node02"])
    last = saved_diagnosis(folder)
    assert [each["outcome"] for each in last["attempts"]] == ["failed", "no-failure"]


def test_a_cut_link_blames_no_rank(nodes, tmp_path):
    cluster = nodes(2)
    flags = ["--dir", tmp_path / "run", "--stall", 2]
    jobs = [node.start([*RUN, *flags, "--", *torchrun(node, "endless", 0)]) for node in cluster]
    wait_for(lambda: "step 7" in jobs[0].out, "training")
    cluster[1].unplug()
    document = await_blame(tmp_path / "run", ("collective-never-finished", [], None))
    assert document["job"]["hosts"] == {"node01": [0], "node02": [1]}
    assert document["next_steps"]


def test_a_launcher_alone_in_the_rendezvous_is_reported(nodes, tmp_path):
    node = nodes(2)[0]
    flags = ["--dir", tmp_path / "run", "--kill-after", 2]
    done = node.run([*RUN, *flags, "--", *torchrun(node, "none", 0)])
    assert done.returncode == 124
    assert blame(saved_diagnosis(tmp_path / "run"))[0] == "launchers-still-waiting"


def submit(slurm, tmp_path, line):
    script = "#!/bin/bash\n#SBATCH -N 2 --ntasks-per-node 1\n"
    script += "export MASTER_ADDR=node01 MASTER_PORT=29500\n" + shlex.join(map(str, line))
    (tmp_path / "job.sbatch").write_text(script + "\n")
    job = slurm.submit("job.sbatch")
    assert slurm.wait(job) == "FAILED"
    [folder] = tmp_path.glob(f"firstfault-runs/slurm-{job}*/")
    return job, folder, (tmp_path / f"slurm-{job}.out").read_text()


def test_one_wrapper_around_srun(slurm, tmp_path):
    command = ["srun", sys.executable, FAULTY, "stuck-saving", 1]
    job, folder, output = submit(
        slurm, tmp_path, [*RUN, "--stall", 2, "--kill-after", 4, "--", *command]
    )
    document = saved_diagnosis(folder)
    assert (blame(document), document["cause"]["hosts"]) == (STUCK, ["node02"]), output
    assert document["job"]["setting"] == "slurm"
    assert "ExitCode=124:0" in slurm.sh(f"scontrol show job {job}")
    nodes = [json.loads(path.read_text()) for path in folder.glob("*/nodes/*.json")]
    assert [is_running(rank["pid"]) for node in nodes for rank in node["ranks"]] == [False, False]


def test_a_wrapper_on_each_node_under_srun(slurm, tmp_path):
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "node01:29400", "--rdzv-id", "j"]
    command = ["torchrun", "--nnodes", 2, "--nproc-per-node", 1, *meeting, FAULTY, "exception", 1]
    _, folder, output = submit(
        slurm, tmp_path, ["srun", "--kill-on-bad-exit", *RUN, "--", *command]
    )
    document = json.loads((folder / "diagnosis.json").read_text())
    assert blame(document) == ("uncaught-exception", [1], "compute_loss"), output
    assert blame(firstfault.explain(folder).to_dict()) == blame(document)
    assert output.count("first fault:") == 1
