"""Small jobs for Kubernetes, SkyPilot, PBS and LSF. Each has two nodes of four GPUs, or says so."""

from textwrap import indent

C10D = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint head train.py"
STATIC = "torchrun --nnodes 2 --master-addr head --node-rank"
SHM = "volumeMounts: [{name: shm, mountPath: /dev/shm}]"


def pod(command, *more, gpus=4, shm=SHM):
    fields = [f"resources: {{limits: {{nvidia.com/gpu: {gpus}}}}}", shm, *more]
    fields += [f"command: {command}"] if command else []
    container = indent("\n".join(["image: trainer", *fields]), "      ")
    return f"template:\n  spec:\n    containers:\n    - name: pytorch\n{container}\n"


def manifest(kind, spec):
    return f"apiVersion: v1\nkind: {kind}\nmetadata: {{name: demo}}\nspec:\n{indent(spec, '  ')}"


def pytorch_job(worker, more="", *, master=None, workers=2):
    """A master and two workers."""
    roles = (("Master", 1, worker if master is None else master), ("Worker", workers, worker))
    specs = (f"  {role}:\n    replicas: {n}\n{indent(p, '    ')}" for role, n, p in roles if p)
    return manifest("PyTorchJob", f"{more}\npytorchReplicaSpecs:\n{''.join(specs)}")


def train_job(command, more="", *, runtime="torch-distributed"):
    trainer = f"trainer:\n  numNodes: 2\n  command: {command}\n  {more}\n"
    return manifest("TrainJob", f"runtimeRef: {{name: {runtime}}}\n{trainer}")


def indexed_job(template, sizes="completions: 2\n  parallelism: 2"):
    return manifest("Job", f"completionMode: Indexed\n{template}") + f"  {sizes}\n"


def job_set(template, *, replicas=1):
    job = indent(f"parallelism: 2\ncompletions: 2\n{template}", "      ")
    entry = f"- name: node\n  replicas: {replicas}\n  template:\n    spec:\n{job}"
    return manifest("JobSet", f"replicatedJobs:\n{entry}")


def sky_task(run, more=""):
    return (
        f"num_nodes: 2\nresources:\n  accelerators: H100:4\n{more}\nrun: |\n{indent(run, '  ')}\n"
    )


def batch(prefix, directives, *lines):
    return "\n".join(["#!/bin/bash", *(f"#{prefix} {each}" for each in directives), *lines, ""])
