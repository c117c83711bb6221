"""Faulty jobs for firstfault.launch.rules.launchers and rules.environment."""

from tests.launch.samples import C10D, Case, ddp_script, job

MACHINES = "srun accelerate launch --num_machines 2 --main_process_ip node01"
STATIC = "torchrun --nnodes 2 --master-addr node01"


def exported(name, wording, setting, severity):
    script = f"export {setting}\n{C10D} train.py"
    return Case(name, wording, {"run.sh": script}, severity=severity)


CASES = [
    Case(
        "misspelt flag",
        "bad-argument/unknown-flag",
        {},
        "torchrun --«nproc_per_nodes¦nproc_per_node» 2 train.py",
    ),
    Case(
        "another launcher's flag",
        "bad-argument/foreign-flag",
        {},
        "accelerate launch --«num_gpus¦num_processes» 2 train.py",
    ),
    Case(
        "flag after the script",
        "bad-argument/after-script",
        {},
        "torchrun «train.py --nproc_per_node 2¦--nproc_per_node 2 train.py»",
        severity="warning",
    ),
    Case("no script", "bad-argument/no-script", {}, "torchrun --nproc_per_node «¦2» train.py"),
    Case(
        "no processes",
        "zero-processes-per-node/torchrun",
        {},
        "torchrun --nproc_per_node «0¦1» train.py",
    ),
    Case("no nodes", "process-count-malformed/node-range", {}, "torchrun --nnodes «0¦1» train.py"),
    Case(
        "no such port",
        "endpoint-malformed/no-such-port",
        {},
        "torchrun --master-port «99999¦9999» train.py",
    ),
    Case(
        "node rank out of range",
        "duplicate-node-rank/out-of-range",
        {},
        f"{STATIC} --node-rank «2¦1» train.py",
    ),
    Case(
        "no node rank",
        "duplicate-node-rank/missing",
        {},
        f"{STATIC} «¦--node-rank 0» train.py",
        severity="warning",
    ),
    Case(
        "default address",
        "master-address-wrong/default",
        {},
        "torchrun --nnodes 2 --node-rank 0 «¦--master-addr node01» train.py",
    ),
    Case(
        "worker looks at itself",
        "master-address-wrong/loopback",
        {},
        "torchrun --nnodes 2 --node-rank 1 --master-addr «localhost¦node01» train.py",
    ),
    Case(
        "standalone on two nodes",
        "master-address-wrong/standalone",
        {},
        f"{C10D} «--standalone¦» train.py",
    ),
    Case(
        "address set in the script",
        "master-address-wrong/variable",
        {
            "train.py": ddp_script().replace(
                "dist.init", '«os.environ["MASTER_ADDR"] = "localhost"¦»\ndist.init'
            )
        },
        f"{C10D} train.py",
    ),
    Case(
        "variable set in the script",
        "variable-misspelt/unknown",
        {"train.py": 'import os\nos.environ["«NCCL_DEBUGG¦NCCL_DEBUG»"] = "INFO"'},
        severity="warning",
    ),
    Case(
        "random id on each machine",
        "rendezvous-settings-differ/random-id",
        {"run.sh": f"{C10D} --rdzv-id «$RANDOM¦7» train.py"},
        severity="warning",
    ),
    Case(
        "two scripts with two sizes",
        "node-count-differs/peers",
        {
            "node0.sh": f"{STATIC} --node-rank 0 train.py",
            "node1.sh": f"{STATIC.replace('2', '«3¦2»')} --node-rank 1 train.py",
        },
    ),
    job(
        "random id in each task",
        "rendezvous-settings-differ/random-id",
        "-N2",
        f"srun «bash -c '¦»{C10D} --rdzv-id $RANDOM train.py«'¦»",
    ),
    job(
        "own name as the address",
        "master-address-wrong/own-hostname",
        "-N2",
        "srun bash -c 'torchrun --nnodes 2 --node-rank $SLURM_NODEID"
        " --master-addr «$(hostname)¦node01» train.py'",
    ),
    job(
        "node id in the batch shell",
        "duplicate-node-rank/expanded-once",
        "-N2",
        f'srun bash -c "{STATIC} --node-rank «¦\\»$SLURM_NODEID train.py"',
    ),
    job(
        "node id through a variable",
        "duplicate-node-rank/expanded-once",
        "-N2",
        "RANK=«$SLURM_PROCID¦'$SLURM_PROCID'»",
        f'srun bash -c "{STATIC} --node-rank $RANK train.py"',
    ),
    job(
        "one rank for all",
        "duplicate-node-rank/same-on-all",
        "-N2",
        f"srun «{STATIC}¦{C10D}» train.py",
    ),
    job(
        "machine rank in the batch shell",
        "duplicate-node-rank/expanded-once",
        "-N2",
        f"{MACHINES} «--machine_rank $SLURM_PROCID¦--rdzv_backend c10d» train.py",
    ),
    job(
        "no machine rank",
        "duplicate-node-rank/same-on-all",
        "-N2",
        f"{MACHINES} «¦--rdzv_backend c10d» train.py",
        severity="warning",
    ),
    job(
        "never expanded",
        "process-count-malformed/unexpanded",
        "-N2",
        f'CMD="{STATIC} --node-rank \\$SLURM_NODEID train.py"; srun «$CMD¦bash -c "$CMD"»',
    ),
    job(
        "not exported",
        "variable-probably-empty/in-flag",
        "-N2",
        f"«¦export »N=4; srun bash -c '{C10D} --nproc-per-node $N train.py'",
        severity="warning",
    ),
    job(
        "not set by gres",
        "variable-probably-empty/not-requested",
        "-N2 --gres=gpu:4",
        f"srun {C10D} --nproc-per-node $«SLURM_GPUS_PER_NODE¦SLURM_GPUS_ON_NODE» train.py",
    ),
    job(
        "no variable of Slurm's",
        "variable-probably-empty/misspelt",
        "-N2",
        "srun bash -c 'torchrun --nnodes 2 --master-addr a"
        " --node-rank $SLURM_«NODE_ID¦NODEID» train.py'",
    ),
    Case(
        "misspelt variable",
        "variable-misspelt/unknown",
        {"run.sh": "export «NCCL_SOCKET_IFNAM¦NCCL_SOCKET_IFNAME»=eth0\ntorchrun train.py"},
        severity="warning",
    ),
    job(
        "nccl on loopback",
        "variable-harmful/local",
        "-N2",
        "export NCCL_SOCKET_IFNAME=«lo¦eth0»",
        f"srun {C10D} train.py",
    ),
    Case(
        "word for a count",
        "process-count-malformed/not-a-number",
        {},
        "torchrun --nnodes «one¦1» train.py",
    ),
    Case(
        "word for a port",
        "endpoint-malformed/port-not-a-number",
        {},
        "torchrun --master-port «any¦9999» train.py",
    ),
    Case(
        "port never expanded",
        "endpoint-malformed/port-unexpanded",
        {},
        "torchrun --master-port «$PORT¦9999» train.py",
    ),
    Case(
        "address never expanded",
        "endpoint-malformed/unexpanded",
        {},
        "torchrun --nnodes 2 --node-rank 1 --master-addr «$HEAD¦node01» train.py",
    ),
    Case(
        "empty address",
        "endpoint-malformed/empty-address",
        {},
        "torchrun --nnodes 2 --node-rank 1 --master-addr «''¦node01» train.py",
    ),
    Case(
        "random port on each machine",
        "rendezvous-settings-differ/random-port",
        {"run.sh": f"{C10D}:«$RANDOM¦29400» train.py"},
        severity="warning",
    ),
    Case(
        "two scripts with two ids",
        "rendezvous-settings-differ/peer-id",
        {
            "node0.sh": f"{C10D} --rdzv-id a train.py",
            "node1.sh": f"{C10D} --rdzv-id «b¦a» train.py",
        },
    ),
    exported("old name", "variable-misspelt/renamed", "«¦TORCH_»NCCL_BLOCKING_WAIT=1", "note"),
    exported(
        "word for a switch",
        "variable-without-effect/not-a-number",
        "NCCL_NVLS_ENABLE=«false¦0»",
        "warning",
    ),
    exported(
        "no such level", "variable-without-effect/debug-level", "NCCL_DEBUG=«DEBUG¦INFO»", "warning"
    ),
    exported(
        "timeout variable", "variable-without-effect/nccl-timeout", "«NCCL_¦»TIMEOUT=3600", "note"
    ),
    exported(
        "pattern for gloo",
        "interface-not-found/gloo-pattern",
        "GLOO_SOCKET_IFNAME=«^lo¦eth0»",
        "warning",
    ),
    exported(
        "no error handling",
        "variable-harmful/no-error-handling",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING=«0¦1»",
        "note",
    ),
    exported("no p2p", "variable-harmful/no-p2p", "NCCL_P2P_DISABLE=«1¦0»", "note"),
    exported("no shared memory", "variable-harmful/no-shm", "NCCL_SHM_DISABLE=«1¦0»", "note"),
    exported("no rdma", "variable-harmful/no-rdma", "NCCL_IB_DISABLE=«1¦0»", "note"),
    exported("blocking kernels", "variable-harmful/blocking", "CUDA_LAUNCH_BLOCKING=«1¦0»", "note"),
]
