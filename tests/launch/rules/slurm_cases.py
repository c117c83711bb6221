"""Faulty jobs for firstfault.launch.rules.slurm."""

from tests.launch.samples import C10D, Case, job, sbatch

CASES = [
    job("no srun", "launcher-not-under-srun/waits", "-N2", f"«¦srun »{C10D} train.py"),
    job(
        "idle nodes",
        "launcher-not-under-srun/idle-nodes",
        "-N«2¦1»",
        "torchrun train.py",
        severity="warning",
    ),
    job(
        "a launcher for each gpu",
        "several-launchers-per-node/tasks",
        "-N2 --ntasks-per-node=«4¦1»",
        f"srun {C10D} --nproc-per-node 4 train.py",
    ),
    job(
        "tasks in total",
        "several-launchers-per-node/tasks",
        "-N2 --ntasks=«8¦2»",
        f"srun {C10D} --nproc-per-node 4 train.py",
    ),
    job("too few nodes", "node-count-differs/too-few", "-N«1¦2»", f"srun {C10D} train.py"),
    job(
        "too many nodes",
        "node-count-differs/too-many",
        "-N«3¦2»",
        f"srun {C10D} train.py",
        severity="warning",
    ),
    job(
        "step too large",
        "slurm-request-refused/step-too-large",
        "-N2",
        f"srun -N«3¦2» {C10D} train.py",
    ),
    job(
        "cpus that were never asked for",
        "variable-probably-empty/not-requested",
        "-N1 «--mem=8G¦-c8»",
        "srun -c $«SLURM_CPUS_PER_TASK¦SLURM_CPUS_PER_TASK» torchrun train.py",
    ),
    job(
        "a count that vanishes",
        "slurm-request-refused/not-a-number",
        "-N1",
        "N=«¦1»; srun --nodes $N torchrun train.py",
    ),
    job(
        "tasks outlive a failure",
        "srun-leaves-tasks-running/no-flag",
        "-N2",
        f"srun «¦-K» {C10D} train.py",
        severity="note",
    ),
    job(
        "cpus on sbatch only",
        "srun-cpus-not-inherited/no-flag",
        "-N1 -c8",
        "srun «¦-c8» torchrun train.py",
        severity="note",
    ),
    Case(
        "lightning against slurm",
        "lightning-slurm-mismatch/num-nodes",
        {
            "job.sh": sbatch("-N2 --ntasks-per-node=4", "srun python train.py"),
            "train.py": "import lightning as L\nL.Trainer(devices=4, num_nodes=«1¦2»)",
        },
    ),
    job(
        "two nodes wanted in a job of one",
        "node-count-differs/one-node-job",
        "-N1",
        "torchrun --nnodes «2¦1» --master-addr node01 train.py",
    ),
    Case(
        "lightning's devices",
        "lightning-slurm-mismatch/devices",
        {
            "job.sh": sbatch("-N1 --ntasks-per-node=4", "srun python train.py"),
            "train.py": "import lightning as L\nL.Trainer(devices=«8¦4»)",
        },
    ),
]
