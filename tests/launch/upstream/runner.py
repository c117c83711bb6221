"""Runs launch commands with the real launchers and libraries, which it imports only once.

Each line of standard input is a folder and a command. The command runs in a fork of this process,
and torchrun is told to fork its workers too. The answer is its exit status.
"""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

import psutil

os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
os.environ.update(PET_RUN_PATH="1", PET_START_METHOD="fork", GLOO_SOCKET_IFNAME="lo")
answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

import deepspeed  # noqa: E402
import deepspeed.launcher.runner  # noqa: E402
import deepspeed.runtime.zero.muon.muon_optimizer  # noqa: E402
import torch.distributed.run  # noqa: E402
from accelerate.commands import accelerate_cli  # noqa: E402
from transformers import AutoModelForCausalLM, GPT2LMHeadModel, Trainer  # noqa: E402, F401

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would take minutes to compile
PROGRAMS = {
    "accelerate": accelerate_cli.main,
    "deepspeed": deepspeed.launcher.runner.main,
    "torchrun": torch.distributed.run.main,
}


def run_worker(script, *arguments):
    """A forked worker lingers after its script, so it hangs up as a process that ends would."""
    inherited = set(psutil.Process().net_connections("tcp"))
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).absolute().parent))  # as `python SCRIPT` does
    runpy.run_path(script, run_name="__main__")
    for connection in set(psutil.Process().net_connections("tcp")) - inherited:
        if connection.raddr and connection.fd not in {each.fd for each in inherited}:
            with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as link:
                link.shutdown(socket.SHUT_WR)


torch.distributed.run.run_script_path = run_worker


def run(folder, command, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment, HF_HOME=folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    signal.signal(signal.SIGALRM, lambda *_: os.killpg(os.getpid(), signal.SIGKILL))
    signal.alarm(90)
    sys.argv = command[1:] if command[0] == "python" else command
    try:
        PROGRAMS.get(command[0], lambda: runpy.run_path(command[1], run_name="__main__"))()
    except SystemExit as leaving:
        return int(bool(leaving.code))
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


gc.freeze()  # or every fork would walk, and so copy, all that was imported
for line in sys.stdin:
    if (child := os.fork()) == 0:
        status = run(*json.loads(line))
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers)
