"""A rehearsal ends in time, contacts nobody, and leaves nothing running."""

import signal
import socket
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.check.rehearsal.scripts import JOIN
from tests.cluster.commands import wait_for
from tests.probe.test_in_the_job import find_python

LEAVES_A_DAEMON = """
import os, signal, subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
read, write = os.pipe()
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.write(write, str(os.getpid()).encode())
        time.sleep(600)
    os._exit(0)
with open("pids.part", "w") as file:
    file.write(f"{os.getpid()} {child.pid} {os.read(read, 20).decode()}")
os.rename("pids.part", "pids")
"""


def living(project):
    found = []
    for pid in map(int, (project.folder / "pids").read_text().split()):
        with suppress(psutil.Error):
            found += [pid] * (Path(psutil.Process(pid).cwd()) == project.folder)
    return found


def test_no_handler_outlives_the_join(project):
    script = """
        import atexit, os, socket
        atexit.register(open, "ran", "w")
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        except:
            open("ran", "w")
        finally:
            open("ran", "w")
    """
    verdict = project.rehearse("torchrun train.py", script)
    assert "train.py:4" in verdict.passed and not verdict.findings
    assert "everything from train.py:4 on" in verdict.skipped


def test_a_join_in_a_child_ends_its_parent_too(project):
    project.write("worker.py", JOIN)
    script = (
        "import subprocess, sys\nsubprocess.run([sys.executable, 'worker.py'])\nopen('ran', 'w')"
    )
    assert "worker.py:2" in project.rehearse("torchrun train.py", script).passed


@pytest.mark.parametrize(
    "launch",
    [
        "torchrun --nnodes 2 --master-addr 127.0.0.2 --master-port {port}",
        "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.2:{port}",
        "env MASTER_ADDR=127.0.0.2 MASTER_PORT={port} python",
    ],
)
def test_the_master_is_not_contacted(project, launch):
    with socket.create_server(("127.0.0.2", 0)) as master:
        port = master.getsockname()[1]
        script = f"import socket\nsocket.create_connection(('127.0.0.2', {port}))\nopen('ran', 'w')"
        assert project.rehearse(f"{launch.format(port=port)} train.py", script).passed
        master.setblocking(False)
        with pytest.raises(BlockingIOError):
            master.accept()


@pytest.mark.cluster
def test_other_hosts_are_not_contacted(project, nodes):
    """In a namespace, so that a guard that fails reaches nothing."""
    here, _ = nodes(2)
    project.write("hosts", "node01 slots=1\nnode02 slots=1\n")
    for target in ("('node02', 80)", "('10.77.0.2', 6379)"):
        project.write("train.py", f"import socket\nsocket.create_connection({target})")
        done = here.run(
            ["firstfault", "check", "--rehearse", "deepspeed", "-H", "hosts", "train.py"]
        )
        assert "it was about to connect to" in done.stdout and "passed" not in done.stdout


@pytest.mark.parametrize(
    "line",
    [
        "os.system('cd . && ssh node02 true')",
        "subprocess.run(['sbatch', 'job'])",
        "subprocess.run('./more.sh')",
        "subprocess.run([sys.executable, '-c', 'open(\"ran\", \"w\")'], env={})",
        "shutil.rmtree('results')",
        "open('results/model', 'w')",
        "os.remove('results/model')",
        "os.replace('more.sh', 'results/model')",
    ],
)
def test_it_ends_before_what_it_does_not_allow(project, line):
    for name in ("bin/ssh", "bin/sbatch", "more.sh", "results/model"):
        project.write(name, "#!/bin/sh\ntouch ran\n")
    path = f"{project.folder}/bin:{project.environment['PATH']}"
    script = f"import os, shutil, subprocess, sys\n{line}"
    verdict = project.rehearse("python train.py", script, PATH=path)
    assert "from train.py:2 on: it was about to" in verdict.gaps and not verdict.passed
    assert (project.folder / "results/model").stat().st_size


def test_a_script_may_rewrite_and_delete_the_files_that_it_has_made(project):
    script = "import os\nfor n in 'aab': open(n, 'w').write('x')\nos.replace('a', 'b')\nos.remove('b')\nopen('done', 'w')"
    assert "about to" not in project.rehearse("python train.py", script).gaps
    assert (project.folder / "done").exists()


def test_harmless_commands_and_temporary_folders_are_allowed(project):
    script = """
import subprocess, sys, tempfile
subprocess.run("which deepspeed; true", shell=True)
subprocess.run([sys.executable, "-c", "print(1); 'deepspeed'"], check=True)
subprocess.run(["cp", "train.py", "copy.sh"])
with tempfile.TemporaryDirectory():
    open("notes.txt", "w")
"""
    verdict = project.rehearse("torchrun train.py", script + JOIN)
    assert verdict.passed and "wrote notes.txt\n" in verdict.progress


@pytest.mark.parametrize("ending", [JOIN, "", "raise ValueError"])
def test_no_process_is_left_behind(project, ending):
    project.rehearse("torchrun train.py", LEAVES_A_DAEMON + ending)
    assert not living(project)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_rehearsal(project, number):
    project.write("train.py", LEAVES_A_DAEMON + "time.sleep(600)")
    rehearsal = project.start_rehearsal("torchrun train.py")
    wait_for((project.folder / "pids").exists, "the script")
    assert len(living(project)) == 3
    rehearsal.send_signal(number)
    assert "Traceback" not in rehearsal.finish().stderr
    wait_for(lambda: not living(project), "the end of the script's processes")


@pytest.mark.slow
def test_a_timeout_says_where_the_script_was_and_passes_nothing(project):
    verdict = project.rehearse("python train.py", LEAVES_A_DAEMON + "time.sleep(600)", timeout=4)
    assert "from train.py:14 on: it had not joined" in verdict.gaps and "after 4 s" in verdict.gaps
    assert not (verdict.passed or verdict.findings or living(project))


@pytest.mark.parametrize(
    ("script", "gap"),
    [
        ("print('nothing to do')", "ended with status 0 before it joined"),
        ("import os\nos._exit(0)", "ended with status 0 before it joined"),
        ("input('overwrite? ')", "it waits for input"),
        ("while True: print('x' * 99999)", "it printed over 64 MB"),
    ],
)
def test_an_early_end_is_not_passed(project, script, gap):
    verdict = project.rehearse("torchrun train.py", script)
    assert gap in verdict.gaps and not (verdict.passed or verdict.findings)


def test_the_users_own_modules_and_sitecustomize_still_win(project):
    for name in ("json", "types", "signal", "extra/sitecustomize"):
        project.write(f"code/{name}.py", "MINE = True")
    imports = "import json, signal, sitecustomize\njson.MINE, signal.MINE, sitecustomize.MINE\n"
    project.write("code/train.py", imports + "print('all mine')")
    verdict = project.rehearse("python code/train.py", PYTHONPATH="code/extra")
    assert "it last printed: all mine" in verdict.gaps


@pytest.mark.slow
def test_the_guard_runs_in_python_3_8_without_firstfault(project):
    python = find_python("3.8")
    launch = f"env MASTER_ADDR=localhost MASTER_PORT=29511 {python} train.py"
    assert project.rehearse(launch, JOIN).passed
    project.rehearse(launch, "import firstfault").only_error("module-not-found")
