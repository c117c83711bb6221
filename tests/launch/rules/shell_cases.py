"""Faulty jobs for firstfault.launch.rules.shell."""

from tests.launch.samples import Case, job

CASES = [
    job(
        "a placeholder",
        "shell-syntax-error/placeholder",
        "-N1",
        "torchrun --tee «<N>¦3» --role a t.py",
    ),
    job(
        "late directive",
        "sbatch-directive-ignored/too-late",
        "-N1",
        "«set -e\n#SBATCH -t 5¦#SBATCH -t 5\nset -e»",
        severity="warning",
    ),
    job("variable in a number", "slurm-request-refused/variable", "--nodes=«$N¦1»"),
    job(
        "variable in a name",
        "sbatch-directive-ignored/variable",
        "--output=«$HOME/out¦%j.out»",
        severity="warning",
    ),
    job(
        "misspelt directive",
        "slurm-request-refused/unknown-flag",
        "--«ntask-per-node¦ntasks-per-node»=1",
    ),
    job(
        "underscores in a directive",
        "slurm-request-refused/unknown-flag",
        "--«gpus_per_node¦gpus-per-node»=1",
    ),
    job(
        "low memlock",
        "memlock-limit/ulimit",
        "-N1",
        "ulimit -l «64¦unlimited»",
        "torchrun train.py",
        severity="warning",
    ),
    Case(
        "rdma in docker",
        "memlock-limit/container",
        {
            "run.sh": "docker run --device /dev/infiniband «¦--ulimit memlock=-1»"
            " image torchrun train.py"
        },
        severity="warning",
    ),
    Case(
        "no first line",
        "not-executable/no-shebang",
        {"job.sh": "«¦#!/bin/bash\n»#SBATCH -N1\ntorchrun train.py"},
        severity="warning",
    ),
    Case(
        "space after a backslash",
        "broken-line-continuation/trailing-space",
        {"run.sh": "torchrun --nproc-per-node 2 \\« ¦»\n  train.py --lr 1\n"},
    ),
    Case(
        "comment in a command",
        "broken-line-continuation/cut",
        {"run.sh": "torchrun train.py \\\n«  # --fast \\\n¦»  --lr 1\n"},
        severity="warning",
    ),
    Case(
        "unclosed if",
        "shell-syntax-error/bash",
        {"run.sh": "if true; then\n  torchrun train.py\n«done¦fi»\n"},
    ),
    Case(
        "no space before double brackets",
        "shell-syntax-error/bash",
        {"run.sh": 'if [[ $GPU == *"H100"*«¦ »]]; then\n  torchrun train.py\nfi\n'},
    ),
    *(
        Case(name, wording, {"run.sh": script}, severity="warning")
        for name, wording, script in [
            (
                "no space before a bracket",
                "shell-syntax-error/bracket",
                'if [ "$MODE" = "fast"«¦ »]; then torchrun train.py; fi',
            ),
            (
                "no space after a bracket",
                "shell-syntax-error/bracket",
                "[«¦ »$NODES -gt 1 ] && torchrun train.py",
            ),
            (
                "an interpolation that the shell sees",
                "shell-syntax-error/substitution",
                """torchrun train.py «"out=${paths.root}/a"¦'out=${paths.root}/a'»""",
            ),
            (
                "arithmetic in single parentheses",
                "shell-syntax-error/arithmetic",
                "RANKS=«$($NODES * 8)¦$(($NODES * 8))»\ntorchrun train.py",
            ),
            (
                "a quoted option that is cut off",
                "broken-line-continuation/cut",
                "torchrun train.py --lr 1«¦ \\»\n  '--name=a b'",
            ),
            (
                "an option that is cut off from another launcher",
                "broken-line-continuation/cut",
                "axolotl train a.yaml«¦ \\»\n  --lr 1",
            ),
        ]
    ),
    Case(
        "dos line ends",
        "not-executable/dos-line-ends",
        {"job.sh": "#!/bin/bash«\r¦»\n#SBATCH -N1\ntorchrun train.py"},
        severity="warning",
    ),
]
