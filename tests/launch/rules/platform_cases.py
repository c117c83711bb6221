"""Faulty Kubernetes, SkyPilot, PBS and LSF jobs."""

from tests.launch.manifests.samples import (
    C10D,
    STATIC,
    batch,
    indexed_job,
    job_set,
    pod,
    pytorch_job,
    sky_task,
    train_job,
)
from tests.launch.samples import Case

RUN = "[torchrun, train.py]"
SELECT = "-l select=2:ngpus=4"
SPAN = ("-n 8", '-R "span[ptile=4]"', '-gpu "num=4"')
MOUNT = "volumeMounts: [{name: shm, mountPath: «/data¦/dev/shm»}]"


def yaml(name, wording, text, **more):
    return Case(name, wording, {"job.yaml": text}, **more)


def script(name, wording, text, **more):
    return Case(name, wording, {"job.sh": text}, **more)


CASES = [
    yaml(
        "standalone in each pod",
        "master-address-wrong/standalone",
        pytorch_job(pod("[torchrun, «--standalone, ¦»train.py]")),
    ),
    yaml(
        "the master is not counted",
        "node-count-differs/too-many",
        pytorch_job(pod("[torchrun, --nnodes=«2¦3», train.py]")),
    ),
    yaml(
        "more nodes than pods",
        "node-count-differs/too-few",
        train_job("[torchrun, --nnodes=«4¦2», train.py]"),
    ),
    yaml(
        "the pods run one after the other",
        "node-count-differs/too-few",
        indexed_job(pod(f"[sh, -c, '{C10D}']"), "completions: 2\n  parallelism: «1¦2»"),
    ),
    yaml(
        "workers with no master",
        "master-address-wrong/default",
        pytorch_job(pod("[torchrun, «¦--rdzv-backend=c10d, --rdzv-endpoint=a, »t.py]"), master=""),
    ),
    yaml(
        "one node rank in all pods",
        "duplicate-node-rank/same-on-tasks",
        job_set(pod(f"[sh, -c, '{STATIC} «0¦$JOB_COMPLETION_INDEX» train.py']")),
    ),
    yaml(
        "master and worker with one node rank",
        "duplicate-node-rank/peers",
        pytorch_job(pod("[torchrun, --node-rank=«0¦1», train.py]"), master=pod(RUN), workers=1),
    ),
    yaml(
        "each pod is its own master",
        "master-address-wrong/own-hostname",
        job_set(
            pod(
                "[torchrun, --nnodes=2, --master-addr=$(HEAD), "
                "--node-rank=$(JOB_COMPLETION_INDEX), train.py]",
                "env: [{name: HEAD, «valueFrom: {fieldRef: {fieldPath: status.podIP}}¦value: a»}]",
            )
        ),
    ),
    yaml(
        "more ranks than the limit",
        "invalid-device-ordinal/requested",
        pytorch_job(pod(RUN), 'nprocPerNode: "«8¦4»"'),
    ),
    yaml(
        "a shell's variable with no shell",
        "process-count-malformed/unexpanded",
        pytorch_job(pod("[torchrun, --node-rank=«$RANK¦$(RANK)», train.py]")),
    ),
    yaml(
        "a variable of another kind of job",
        "variable-probably-empty/not-provided",
        train_job("[sh, -c, 'torchrun --node-rank=$«RANK¦PET_NODE_RANK» train.py']"),
        severity="warning",
    ),
    yaml(
        "a number as a variable",
        "manifest-refused/not-text",
        pytorch_job(pod(RUN, 'env: [{name: SEED, value: «1¦"1"»}]')),
    ),
    yaml(
        "a command as one word",
        "manifest-refused/one-word",
        pytorch_job(pod("[torchrun«¦,» train.py]")),
    ),
    yaml(
        "words after the shell's code",
        "manifest-refused/after-code",
        pytorch_job(pod("[sh, -c, torchrun«,¦» train.py]")),
    ),
    yaml(
        "a request below the limit",
        "manifest-refused/gpu-request",
        pytorch_job(pod(RUN)).replace("{limits", "{requests: {nvidia.com/gpu: «2¦4»}, limits"),
    ),
    yaml(
        "an unknown role",
        "manifest-refused/role",
        pytorch_job(pod(RUN)).replace("Worker", "Worker«s¦»"),
    ),
    yaml(
        "two masters",
        "manifest-refused/masters",
        pytorch_job(pod(RUN)).replace("replicas: 1", "replicas: «2¦1»"),
    ),
    yaml(
        "another container name",
        "manifest-refused/name",
        pytorch_job(pod(RUN)).replace("name: pytorch", "name: «trainer¦pytorch»"),
    ),
    yaml(
        "a reserved variable",
        "manifest-refused/reserved",
        train_job(RUN, 'env: [{name: «PET_NNODES¦NODES», value: "2"}]'),
    ),
    yaml(
        "ranks with the default shm",
        "shm-too-small/ranks",
        pytorch_job(pod(RUN, shm=MOUNT)).replace("name: pytorch", "name: pytorch«¦»"),
        severity="warning",
    ),
    yaml(
        "workers with the default shm",
        "shm-too-small/workers",
        pytorch_job(pod("[torchrun, train.py, --num-workers=«4¦0»]", shm="", gpus=1)),
        severity="warning",
    ),
    yaml(
        "backslashes in a folded block",
        "broken-line-continuation/folded",
        sky_task(f"torchrun «\\¦»\n--rdzv-id 1 {C10D.removeprefix('torchrun ')}").replace("|", ">"),
    ),
    yaml(
        "a syntax error in a block",
        "shell-syntax-error/bash",
        sky_task(f"echo a\n«echo )¦:»\n{C10D}"),
    ),
    yaml(
        "no node rank in a task",
        "duplicate-node-rank/same-on-tasks",
        sky_task(f"{STATIC} «0¦$SKYPILOT_NODE_RANK» train.py"),
    ),
    yaml(
        "a misspelt variable of SkyPilot",
        "variable-probably-empty/not-provided",
        sky_task(C10D.replace("nnodes 2", "nnodes $SKYPILOT_«NNODES¦NUM_NODES»")),
        severity="warning",
    ),
    yaml(
        "more ranks than accelerators",
        "invalid-device-ordinal/requested",
        sky_task(C10D.replace("torchrun", "torchrun --nproc-per-node «8¦4»")),
    ),
    script(
        "no mpiexec",
        "launcher-not-under-srun/other-scheduler",
        batch("PBS", [SELECT], f"«¦mpiexec -n 2 -ppn 1 »{C10D}"),
    ),
    script(
        "no blaunch",
        "launcher-not-under-srun/other-scheduler",
        batch("BSUB", SPAN, f"«¦mpirun --map-by ppr:1:node »{C10D}"),
    ),
    script(
        "a launcher for each line of the node file",
        "several-launchers-per-node/slots",
        batch("PBS", [f"{SELECT}:mpiprocs=«4¦1»"], f"pbsdsh -- {C10D}"),
    ),
    script(
        "a launcher for each slot",
        "several-launchers-per-node/slots",
        batch("BSUB", ["-n «8¦2»", "-R span[ptile=«4¦1»]"], f"blaunch {C10D}"),
    ),
    script(
        "a launcher for each resource set",
        "several-launchers-per-node/slots",
        batch("BSUB", ["-nnodes 2"], f"jsrun «-n12 -r6 -g1¦-n2 -r1 -g6» -a1 {C10D}"),
    ),
    script(
        "more ranks than Torque's GPUs",
        "invalid-device-ordinal/requested",
        batch("PBS", ["-l nodes=1:ppn=8:gpus=«2¦4»"], "torchrun --nproc-per-node 4 train.py"),
    ),
    script(
        "the batch shell expands the node's number",
        "duplicate-node-rank/same-on-tasks",
        batch("PBS", [SELECT], f'pbsdsh -- bash -c "{STATIC} «¦\\»$PBS_NODENUM train.py"'),
    ),
    script(
        "the batch shell expands the task's rank",
        "variable-probably-empty/not-provided",
        batch("PBS", [SELECT], f'mpiexec -n 2 bash -c "{STATIC} «¦\\»$PMI_RANK train.py"'),
        severity="warning",
    ),
    script(
        "tasks for more nodes than the job has",
        "node-count-differs/starter",
        batch("PBS", [SELECT], "mpiexec -n «16¦8» -ppn 4 python train.py"),
    ),
    script(
        "the lines of the node file are not nodes",
        "node-count-differs/too-few",
        batch(
            "PBS",
            [f"{SELECT}:mpiprocs=4"],
            "N=$(«cat¦sort -u» $PBS_NODEFILE | wc -l); pbsdsh -u " + C10D.replace("2", "$N"),
        ),
    ),
    script(
        "a late directive",
        "directive-ignored/too-late",
        batch("PBS", ["-q gpu"], "«¦# »cd work", f"#PBS {SELECT}", f"pbsdsh {C10D}"),
        severity="warning",
    ),
    script(
        "a variable in a directive",
        "directive-ignored/variable",
        batch("PBS", ["-l select=«$NODES¦2»"], "NODES=2", f"pbsdsh {C10D}"),
    ),
]
