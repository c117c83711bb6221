"""Logs of a job on four GPU nodes, in the libraries' formats, with all that differs between runs."""

import random
from dataclasses import dataclass, field
from datetime import datetime, timedelta

SITE = "/opt/venv/lib/python3.11/site-packages"
SETTINGS = {
    "per_device_train_batch_size": 8,
    "learning_rate": 0.0003,
    "max_seq_length": 2048,
    "dataloader_num_workers": 4,
    "gradient_checkpointing": True,
    "logging_steps": 10,
    "save_total_limit": 3,
    "warmup_ratio": 0.03,
    "weight_decay": 0.1,
    "bf16": True,
}
VERSIONS = {"torch": "2.7.1", "transformers": "4.51.3", "datasets": "3.5.0", "peft": "0.15.2"}
OLD_WARNING = f"{SITE}/torch/utils/checkpoint.py:86: UserWarning: None of the inputs have requires_grad=True. Gradients will be None"


def raised(rank, message, *packages):
    frames = [("/home/mara/sft/train.py", "<module>"), ("/home/mara/sft/train.py", "main")]
    frames += [(f"{SITE}/{package}/core.py", "forward") for package in packages]
    lines = ["Traceback (most recent call last):"]
    for file, function in frames:
        lines += [f'  File "{file}", line 41, in {function}', "    out = step(batch_size=2)"]
    return [f"[rank{rank}]: {line}" for line in (*lines, message)]


def timed_out(rank):
    return [
        f"[rank{rank}]:[E304 11:10:00.123456789 ProcessGroupNCCL.cpp:632] [Rank {rank}] Watchdog caught collective operation timeout: "
        "WorkNCCL(SeqNum=812, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024, Timeout(ms)=600000) ran for 600012 milliseconds before timing out."
    ]


FAULTS = {
    "oom": raised(5, "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 79.15 GiB of which 1.12 GiB is free.", "transformers", "torch"),
    "ecc": raised(5, "RuntimeError: CUDA error: uncorrectable ECC error encountered", "torch"),
    "api": raised(5, "AttributeError: 'DynamicCache' object has no attribute 'seen'", "transformers"),
    "own": raised(5, "KeyError: 'label'"),
    "nan": raised(5, "FloatingPointError: Loss is NaN at step 40"),
    "shm": raised(5, "RuntimeError: DataLoader worker (pid 4121) is killed by signal: Bus error. It is possible that dataloader's workers are out of shared memory. Please try to raise your shared memory limit.", "torch"),
    "nccl": raised(5, "torch.distributed.DistBackendError: NCCL error in: /pytorch/torch/csrc/distributed/c10d/ProcessGroupNCCL.cpp:3356, internal error - please report this issue to the NCCL developers", "torch"),
    "driver": raised(5, "RuntimeError: CUDA error: CUDA driver version is insufficient for CUDA runtime version", "torch"),
    "timeout": [line for rank in range(8) for line in timed_out(rank)],
    "time-limit": ["slurmstepd: error: *** JOB 4821 ON HOST0 CANCELLED AT 2026-03-04T12:00:01 DUE TO TIME LIMIT ***"],
}  # fmt: skip


@dataclass
class Run:
    """One run. Its `seed` decides its ids, ports, times, pids, losses and temporary paths."""

    seed: int
    fault: str | None = None
    settings: dict = field(default_factory=dict)
    versions: dict = field(default_factory=dict)
    variables: dict = field(default_factory=lambda: {"NCCL_P2P_DISABLE": 1})
    hosts: tuple = ()  # by default, whichever the scheduler gives
    network: str = "IB"
    nccl: str = "2.26.2"
    driver: int = 12080
    step_seconds: float = 2.0
    warnings: tuple = ()
    style: str = "lines"  # of the settings and the progress; or "dots", or "dict"

    def text(self):
        rng = random.Random(self.seed)
        hosts = self.hosts or [f"gpu-{number:03}" for number in rng.sample(range(200), 4)]
        start = datetime(2026, 3, rng.randint(1, 28), rng.randint(0, 20), rng.randint(0, 59))
        job, port = rng.randint(10**5, 10**6), rng.randint(20000, 60000)
        lines = [f"SLURM_JOB_ID={job}", f"MASTER_ADDR={hosts[0]} MASTER_PORT={port}"]
        lines += [f"Job started: {start:%a %b %d %H:%M:%S %Y}", f"Node list: {','.join(hosts)}"]
        lines += [f"{name} version: {v}" for name, v in {**VERSIONS, **self.versions}.items()]
        own = {
            "output_dir": f"/scratch/mara/runs/{start:%Y-%m-%d_%H-%M}",
            "cache_file": f"/tmp/tmp{rng.getrandbits(32):x}/train.arrow",
            "run_name": rng.choice(["brisk", "calm", "odd"]) + f"-river-{rng.randint(1, 99)}",
            "seed": rng.getrandbits(31),
        }
        lines += self._settings({**SETTINGS, **self.settings, **own})
        lines += [f"wandb: Run data is saved locally in wandb/run-{start:%Y%m%d_%H%M%S}-{job:x}"]
        for rank in rng.sample(range(2 * len(hosts)), 2 * len(hosts)):
            lines += self._nccl(rng, rank, hosts)
        lines += [f"Loaded the tokenizer and the model, load_time={rng.uniform(20, 40):.1f}s"]
        lines += [f"free memory: {rng.uniform(70, 79):.2f} GiB", OLD_WARNING, *self.warnings]
        now = start
        for step in range(1, 41 if self.fault else 101):
            took = self.step_seconds * rng.uniform(0.93, 1.07) * (4 if step == 1 else 1)
            now += timedelta(seconds=took)
            lines.append(self._progress(step, now, took, rng.uniform(1, 3)))
        lines += FAULTS[self.fault] if self.fault else ["Training completed."]
        return "\n".join(lines).replace("HOST0", hosts[0]) + "\n"

    def _settings(self, values):
        if self.style == "dict":
            return [f"config: {values}"]
        if self.style == "dots":
            return [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in values.items()]
        return [f"{name}={value}," for name, value in values.items()]

    def _nccl(self, rng, rank, hosts):
        pid, local = rng.randint(1000, 99999), rank % 2
        messages = [f"{name} set by environment to {v}." for name, v in self.variables.items()]
        messages += [
            f"Bootstrap: Using eth0:10.0.{rng.randint(0, 255)}.{rng.randint(1, 254)}<0>",
            f"cudaDriverVersion {self.driver}",
            f"NCCL version {self.nccl}+cuda12.2",
            f"Using network {self.network}",
            f"ncclCommInitRankConfig comm {rng.getrandbits(44):#x} rank {rank} nranks {2 * len(hosts)} cudaDev {local} nvmlDev {local} "
            f"busId {rng.getrandbits(20):x} commId {rng.getrandbits(64):#x} - Init COMPLETE",
        ]
        return [f"{hosts[rank // 2]}:{pid}:{pid} [{local}] NCCL INFO {text}" for text in messages]

    def _progress(self, step, now, took, loss):
        if self.style == "dots":
            return f" [{now:%Y-%m-%d %H:%M:%S}] iteration {step:8}/     100 | elapsed time per iteration (ms): {took * 1000:.1f} | learning rate: {step * 3e-6:.6E} | lm loss: {loss:.6E} |"
        if self.style == "dict":
            return f"{step:3}%|###   | {step}/100 [00:{step % 60:02}<03:10, {took:5.2f}s/it, loss={loss:.3f}]"
        return f"{now:%Y-%m-%d %H:%M:%S},{now.microsecond // 1000:03} - INFO - step={step} loss={loss:.4f} learning_rate={step * 3e-6:.2e}"
