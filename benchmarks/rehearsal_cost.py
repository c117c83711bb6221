"""What `firstfault check --rehearse` adds to a script's own start-up.

Run from the project's folder: python -m benchmarks.rehearsal_cost [--runs N]
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import measure

TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", "8", "train.py"]
REHEARSE = [sys.executable, "-m", "firstfault", "check", "--rehearse", "--"]
TORCH = "import torch.distributed as dist"
JOIN = "dist.init_process_group('nccl')"
# The start-up, the line that ends the rehearsal, the launch, and what the report must say.
CASES = {
    "torch, passes": (TORCH, JOIN, TORCHRUN, b"passed:"),
    "torch, fails": (TORCH, "open('missing.yaml')", TORCHRUN, b"[file-not-found]"),
    "torch, from a job script": (TORCH, JOIN, ["sbatch", "job.sh"], b"passed:"),
    "Trainer": (
        "from transformers import HfArgumentParser, TrainingArguments\n"
        "HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()",
        "",
        TORCHRUN,
        b"passed:",
    ),
}
JOB = f"""#!/bin/bash
#SBATCH --nodes=2
cd "$SLURM_SUBMIT_DIR"
source {Path(sys.executable).with_name("activate")}
srun torchrun --nnodes 2 --nproc-per-node 8 --rdzv-backend c10d --rdzv-endpoint $(hostname) train.py
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    runs = parser.parse_args().runs
    os.environ["OMP_NUM_THREADS"] = "1"  # as torchrun sets it
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed firstfault is compiled
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("job.sh").write_text(JOB)
        for name, (start_up, last, launch, expected) in CASES.items():
            Path("train.py").write_text(f"{start_up}\n{last}\n")
            Path("alone.py").write_text(f"{start_up}\nimport os\nos._exit(0)\n")
            commands = [sys.executable, "alone.py"], [*REHEARSE, *launch]
            pairs = [[measure(command) for command in commands] for _ in range(runs)]
            if expected not in pairs[0][1].output:
                sys.exit(pairs[0][1].output.decode())
            # Other work on the machine only ever adds time.
            figures = []
            for clock in ("wall", "cpu"):
                alone, whole = (min(getattr(pair[at], clock) for pair in pairs) for at in (0, 1))
                figures.append(f"{clock} {alone:.2f} s alone, {whole - alone:+.2f} s rehearsed")
            print(f"{name}: {'; '.join(figures)}")


if __name__ == "__main__":
    main()
