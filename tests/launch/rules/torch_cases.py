from tests.launch.samples import Case, ddp_script, engine_script, sbatch, text, timeout_is, zero

TWO = "torchrun --nproc-per-node 2 train.py"
STATIC = "torchrun --nnodes 2 --master-addr node01"
C10D = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node01"
PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument({})\nargs = parser.parse_args()\n"
HANGS = "Connection closed by peer|Connection reset by peer"
LOOP = """
for step in range(3):
    loss = model(torch.full((2, 4), float(rank))).abs().sum() * rank
    {}
    loss.backward()
    {}
"""


def job(name, id, request, *lines, **more):
    return Case(name, id, {"job.sh": sbatch(request, *lines)}, **more)


def ranks(name, id, *lines, **more):
    return Case(name, id, {"train.py": ddp_script(*lines)}, TWO, **more)


CASES = [
    Case("misspelt flag", "bad-argument", {}, "torchrun --«nproc_per_nodes¦nproc_per_node» 2 train.py"),
    Case("another launcher's flag", "bad-argument", {}, "accelerate launch --«num_gpus¦num_processes» 2 train.py"),
    Case("flag after the script", "bad-argument", {}, "torchrun «train.py --nproc_per_node 2¦--nproc_per_node 2 train.py»", severity="warning"),
    Case("no script", "bad-argument", {}, "torchrun --nproc_per_node «¦2» train.py"),
    Case("no processes", "zero-processes-per-node", {}, "torchrun --nproc_per_node «0¦1» train.py"),
    Case("no nodes", "process-count-malformed", {}, "torchrun --nnodes «0¦1» train.py"),
    Case("no such port", "endpoint-malformed", {}, "torchrun --master-port «99999¦9999» train.py"),
    Case("node rank out of range", "duplicate-node-rank", {}, f"{STATIC} --node-rank «2¦1» train.py"),
    Case("no node rank", "duplicate-node-rank", {}, f"{STATIC} «¦--node-rank 0» train.py", severity="warning"),
    Case("default address", "master-address-wrong", {}, "torchrun --nnodes 2 --node-rank 0 «¦--master-addr node01» train.py"),
    Case("worker looks at itself", "master-address-wrong", {}, "torchrun --nnodes 2 --node-rank 1 --master-addr «localhost¦node01» train.py"),
    Case("standalone on two nodes", "master-address-wrong", {}, f"{C10D} «--standalone¦» train.py"),
    Case("address set in the script", "master-address-wrong", {"train.py": ddp_script().replace("dist.init", '«os.environ["MASTER_ADDR"] = "localhost"¦»\ndist.init')}, f"{C10D} train.py"),
    Case("variable set in the script", "variable-misspelt", {"train.py": 'import os\nos.environ["«NCCL_DEBUGG¦NCCL_DEBUG»"] = "INFO"'}, severity="warning"),
    Case("random id on each machine", "rendezvous-settings-differ", {"run.sh": f"{C10D} --rdzv-id «$RANDOM¦7» train.py"}, severity="warning"),
    Case(
        "two scripts with two sizes", "node-count-differs",
        {"node0.sh": f"{STATIC} --node-rank 0 train.py", "node1.sh": f"{STATIC.replace('2', '«3¦2»')} --node-rank 1 train.py"},
    ),
    job("random id in each task", "rendezvous-settings-differ", "-N2", f"srun «bash -c '¦»{C10D} --rdzv-id $RANDOM train.py«'¦»"),
    job("own name as the address", "master-address-wrong", "-N2", "srun bash -c 'torchrun --nnodes 2 --node-rank $SLURM_NODEID --master-addr «$(hostname)¦node01» train.py'"),
    job("node id in the batch shell", "duplicate-node-rank", "-N2", f'srun bash -c "{STATIC} --node-rank «¦\\»$SLURM_NODEID train.py"'),
    job("node id through a variable", "duplicate-node-rank", "-N2", "RANK=«$SLURM_PROCID¦'$SLURM_PROCID'»", f'srun bash -c "{STATIC} --node-rank $RANK train.py"'),
    job("one rank for all", "duplicate-node-rank", "-N2", f"srun «{STATIC}¦{C10D}» train.py"),
    job("machine rank in the batch shell", "duplicate-node-rank", "-N2", "srun accelerate launch --num_machines 2 «--machine_rank $SLURM_PROCID¦--rdzv_backend c10d» --main_process_ip node01 train.py"),
    job("no machine rank", "duplicate-node-rank", "-N2", "srun accelerate launch --num_machines 2 «¦--rdzv_backend c10d» --main_process_ip node01 train.py", severity="warning"),
    job("never expanded", "process-count-malformed", "-N2", f'CMD="{STATIC} --node-rank \\$SLURM_NODEID train.py"; srun «$CMD¦bash -c "$CMD"»'),
    job("not exported", "variable-probably-empty", "-N2", f"«¦export »N=4; srun bash -c '{C10D} --nproc-per-node $N train.py'", severity="warning"),
    job("not set by gres", "variable-probably-empty", "-N2 --gres=gpu:4", f"srun {C10D} --nproc-per-node $«SLURM_GPUS_PER_NODE¦SLURM_GPUS_ON_NODE» train.py", severity="warning"),
    job("no srun", "launcher-not-under-srun", "-N2", f"«¦srun »{C10D} train.py"),
    job("idle nodes", "launcher-not-under-srun", "-N«2¦1»", "torchrun train.py", severity="warning"),
    job("a launcher for each gpu", "several-launchers-per-node", "-N2 --ntasks-per-node=«4¦1»", f"srun {C10D} --nproc-per-node 4 train.py"),
    job("tasks in total", "several-launchers-per-node", "-N2 --ntasks=«8¦2»", f"srun {C10D} --nproc-per-node 4 train.py"),
    job("too few nodes", "node-count-differs", "-N«1¦2»", f"srun {C10D} train.py"),
    job("too many nodes", "node-count-differs", "-N«3¦2»", f"srun {C10D} train.py", severity="warning"),
    job("step too large", "slurm-request-refused", "-N2", f"srun -N«3¦2» {C10D} train.py"),
    job("more ranks than gpus", "invalid-device-ordinal", "-N2 --gres=gpu:a100:4", f"srun {C10D} --nproc-per-node «8¦4» train.py"),
    job("fewer ranks than gpus", "gpus-left-idle", "-N2 --gpus-per-node=8", f"srun {C10D} --nproc-per-node «4¦8» train.py", severity="note"),
    Case("more ranks than visible", "invalid-device-ordinal", {"run.sh": "export CUDA_VISIBLE_DEVICES=0,1\ntorchrun --nproc-per-node «4¦2» train.py"}),
    job("late directive", "sbatch-directive-ignored", "-N1", "«set -e\n#SBATCH -t 5¦#SBATCH -t 5\nset -e»", severity="warning"),
    job("variable in a number", "slurm-request-refused", "--nodes=«$N¦1»"),
    job("variable in a name", "sbatch-directive-ignored", "--output=«$HOME/out¦%j.out»", severity="warning"),
    job("misspelt directive", "slurm-request-refused", "--«ntask-per-node¦ntasks-per-node»=1"),
    job("underscores in a directive", "slurm-request-refused", "--«gpus_per_node¦gpus-per-node»=1"),
    job("tasks outlive a failure", "srun-leaves-tasks-running", "-N2", f"srun «¦-K» {C10D} train.py", severity="note"),
    job("cpus on sbatch only", "srun-cpus-not-inherited", "-N1 -c8", "srun «¦-c8» torchrun train.py", severity="note"),
    job("low memlock", "memlock-limit", "-N1", "ulimit -l «64¦unlimited»", "torchrun train.py", severity="warning"),
    Case("rdma in docker", "memlock-limit", {"run.sh": "docker run --device /dev/infiniband «¦--ulimit memlock=-1» image torchrun train.py"}, severity="warning"),
    Case("no first line", "not-executable", {"job.sh": "«¦#!/bin/bash\n»#SBATCH -N1\ntorchrun train.py"}, severity="warning"),
    Case("space after a backslash", "broken-line-continuation", {"run.sh": "torchrun --nproc-per-node 2 \\« ¦»\n  train.py --lr 1\n"}),
    Case("comment in a command", "broken-line-continuation", {"run.sh": "torchrun train.py \\\n«  # --fast \\\n¦»  --lr 1\n"}, severity="warning"),
    Case("unclosed if", "shell-syntax-error", {"run.sh": "if true; then\n  torchrun train.py\n«done¦fi»\n"}),
    Case("misspelt variable", "variable-misspelt", {"run.sh": "export «NCCL_SOCKET_IFNAM¦NCCL_SOCKET_IFNAME»=eth0\ntorchrun train.py"}, severity="warning"),
    job("nccl on loopback", "variable-harmful", "-N2", "export NCCL_SOCKET_IFNAME=«lo¦eth0»", f"srun {C10D} train.py"),
    Case(
        "lightning against slurm", "lightning-slurm-mismatch",
        {"job.sh": sbatch("-N2 --ntasks-per-node=4", "srun python train.py"), "train.py": "import lightning as L\nL.Trainer(devices=4, num_nodes=«1¦2»)"},
    ),
    Case(
        "no launcher", "launcher-variable-missing", {"job.sh": sbatch("-N1", "«python¦torchrun» train.py"), "train.py": ddp_script()}, severity="warning",
    ),
    Case("old spelling of local rank", "local-rank-argument", {"train.py": PARSER.format('"--local_rank"«¦, "--local-rank"»')}, "python -m torch.distributed.launch train.py"),
    Case("local rank not accepted", "local-rank-argument", {"train.py": PARSER.format('"--lr"')}, "deepspeed «¦--no_local_rank» train.py"),
    Case("local rank never passed", "local-rank-argument", {"train.py": PARSER.format('"--local_rank"«, required=True¦»')}, TWO, says="arguments are required"),
    Case(
        "all on the first gpu", "duplicate-gpu",
        {"train.py": ddp_script().replace("gloo", "nccl").replace("Linear(4, 1)", 'Linear(4, 1).«cuda()¦to(int(os.environ["LOCAL_RANK"]))»')}, TWO,
    ),
    Case(
        "global rank as the gpu", "invalid-device-ordinal", {"train.py": ddp_script("torch.cuda.set_device(«rank¦rank % 8»)")}, f"{C10D} train.py",
    ),
    ranks("barrier on rank 0", "collective-mismatch", "«if rank == 0: ¦»dist.barrier()", says=HANGS),
    ranks("reduce after an early return", "collective-mismatch", "def log(x):\n    «if rank: return¦»\n    dist.all_reduce(x)", "log(torch.ones(1))", says=HANGS),
    ranks("group made by one rank", "collective-mismatch", '«if os.environ["RANK"] == "0": ¦»dist.new_group([0, 1], timedelta(seconds=«3¦60»))', says="wait timeout|timed out|Timeout"),
    ranks("group without the timeout", "timeout-not-applied", "group = dist.new_group([0, 1]«¦, timeout=timedelta(seconds=60)»)", timeout_is(60, "group"), severity="warning", says="another timeout"),
    ranks("leaving on a loss", "rank-left-early", LOOP.format("", "«¦dist.all_reduce(loss.detach()); loss = loss.detach()\n    »if loss.item() == 0: break"), severity="warning", says=HANGS),
    ranks("skipping a batch", "ranks-out-of-step", LOOP.replace("torch.full((2, 4), float(rank))", "torch.rand(2, 4)").format("«if loss == 0: continue¦»", ""), severity="warning", says=HANGS),
    ranks("leaving on the clock", "rank-left-early", LOOP.format("", "«if time.time() > 1e10: break¦»"), severity="warning"),
    Case(
        "checkpoint on rank 0", "collective-mismatch",
        {"ds.json": zero(), "train.py": engine_script(then=text('«if dist.get_rank() == 0: ¦»engine.save_checkpoint("saved")'))}, TWO, says=HANGS,
    ),
    Case(
        "gathered weights on rank 0", "collective-mismatch",
        {
            "ds.json": zero("«3¦2»", inside=', "stage3_gather_16bit_weights_on_model_save": true'),
            "train.py": engine_script(then='«¦»if engine.global_rank == 0: engine.save_16bit_model("saved")'),
        },
        TWO, says=HANGS,
    ),
]  # fmt: skip
