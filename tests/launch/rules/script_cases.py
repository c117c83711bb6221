"""Faulty jobs for the rules on a script's files, imports, arguments and variables."""

from textwrap import indent

from tests.launch.samples import Case, sbatch, text

PARSER = text(
    """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--schedule", choices=["step", "cosine"])
    parser.add_argument("--amp", action="store_true")
    args = parser.parse_args()
    """
)
DATACLASSES = text(
    """
    from dataclasses import dataclass
    from transformers import HfArgumentParser, TrainingArguments
    @dataclass
    class Shape:
        width: int = 8
    HfArgumentParser((Shape, TrainingArguments)).parse_args_into_dataclasses()
    """
)


def launched(name, wording, arguments, files, **more):
    return Case(name, wording, files, f"torchrun --standalone {arguments}", **more)


def importing(name, wording, statement, files, **more):
    return launched(name, wording, "train.py", {"train.py": statement, **files}, **more)


def reading(name, wording, variable, **more):
    script = f"import os\nprint(os.environ['{variable}'])"
    return launched(name, wording, "train.py", {"train.py": script}, **more)


CASES = [
    launched("misspelt script", "script-not-found/absent", "«trian¦train».py", {"train.py": ""}),
    Case(
        "moved script",
        "script-not-found/absent",
        {
            "run.sh": 'HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)\n'
            "cd $HERE && torchrun «¦tools/»train.py",
            "tools/train.py": "",
        },
    ),
    Case(
        "renamed task script",
        "script-not-found/absent",
        {"job.sh": sbatch("-N1", "srun bash «task¦tasks».sh"), "tasks.sh": "torchrun t.py"},
    ),
    launched(
        "a module without -m",
        "script-not-found/module",
        "«¦-m »tools.train",
        {"tools/train.py": ""},
    ),
    launched(
        "a misspelt folder in any argument",
        "file-not-found/absent",
        "train.py --prompts «sets/Small-v1¦sets/small_v1»/all.txt",
        {"train.py": "", "sets/small_v1/all.txt": ""},
        severity="warning",
    ),
    launched(
        "a flag that a returned parser lacks",
        "bad-argument/not-in-script",
        "train.py --«depth¦layers» 2",
        {
            "train.py": "from flags import make\nparser = make()\nparser.parse_args()",
            "flags.py": text(
                """
                import argparse
                def other():
                    parser = argparse.ArgumentParser()
                    parser.add_argument("--depth")
                    return parser
                def make():
                    parser = argparse.ArgumentParser()
                    parser.add_argument("--layers")
                    return parser
                """
            ),
        },
    ),
    launched(
        "renamed config",
        "file-not-found/absent",
        "train.py --config configs/«base¦large».yaml",
        {"train.py": "", "configs/large.yaml": ""},
    ),
    launched(
        "renamed input",
        "file-not-found/absent",
        "train.py",
        {"train.py": "open('«word¦words».txt').read()", "words.txt": ""},
        says="FileNotFoundError",
    ),
    launched(
        "absent module after -m",
        "module-not-found/absent",
        "-m birds.«fit¦train»",
        {"birds/__init__.py": "", "birds/train.py": ""},
    ),
    launched(
        "a path after -m", "module-not-found/path-as-module", "-m train«.py¦»", {"train.py": ""}
    ),
    importing(
        "absent module of a package",
        "module-not-found/absent",
        "import birds.«wing¦wings»",
        {"birds/__init__.py": "", "birds/wings.py": ""},
        says="No module named 'birds.wing'",
    ),
    importing(
        "a file in a package's place",
        "module-not-found/not-a-package",
        "from birds«.wings¦» import beat",
        {"birds.py": "beat = 1"},
        says="'birds' is not a package",
    ),
    importing(
        "renamed module",
        "module-not-found/absent",
        "from «feather¦feathers» import grow",
        {"feathers.py": "def grow(): pass"},
    ),
    importing(
        "absent name, two files on",
        "import-failed/no-such-name",
        "import birds",
        {"birds/__init__.py": "from .wings import «flap¦beat»", "birds/wings.py": "beat = 1"},
        says="cannot import name 'flap'",
    ),
    importing(
        "relative import in a script",
        "import-failed/relative",
        "from «.¦»wings import beat",
        {"wings.py": "beat = 1"},
        says="no known parent package",
    ),
    importing(
        "a module that does not parse",
        "syntax-error/syntax",
        "import wings",
        {"wings.py": "def beat()«¦:» pass"},
    ),
    launched(
        "a flag that the script lacks",
        "bad-argument/not-in-script",
        "train.py --steps 1 --«schedul_¦schedule» step",
        {"train.py": PARSER},
        says="unrecognized arguments",
    ),
    launched(
        "a flag that an imported parser lacks",
        "bad-argument/not-in-script",
        "train.py --steps 1« --warmup 3¦»",
        {
            "train.py": "from options import read\nargs = read()",
            "options.py": "def read():\n" + indent(PARSER, "    "),
        },
    ),
    launched(
        "a value that is no choice",
        "bad-argument/refused",
        "train.py --steps 1 --schedule «cos¦cosine»",
        {"train.py": PARSER},
    ),
    launched(
        "a value that is no integer",
        "bad-argument/refused",
        "train.py --steps «1e3¦1000»",
        {"train.py": PARSER},
    ),
    launched(
        "a required flag left out",
        "bad-argument/refused",
        "train.py «¦--steps 1»",
        {"train.py": PARSER},
    ),
    launched(
        "a value after a switch",
        "bad-argument/refused",
        "train.py --steps 1 --amp« True¦»",
        {"train.py": PARSER},
    ),
    launched(
        "a field that no dataclass has",
        "bad-argument/not-in-script",
        "train.py --output_dir out --use_cpu --«widht¦width» 2",
        {"train.py": DATACLASSES},
        says="not used by the HfArgumentParser",
    ),
    launched(
        "a flag unlike any training argument",
        "bad-argument/not-in-script",
        "train.py --output_dir out« --feathers 2¦»",
        {"train.py": DATACLASSES},
        severity="warning",
    ),
    importing(
        "absent function",
        "import-failed/no-such-name",
        "import wings\nwings.«flap¦beat»()",
        {"wings.py": "def beat(): pass"},
    ),
    Case(
        "one default for every task",
        "launcher-variable-missing/default",
        {
            "job.sh": sbatch("-N2", "srun -K python train.py"),
            "train.py": "import os, torch\nrank = int(os.getenv('«RANK¦SLURM_PROCID»', 0))\n"
            "torch.distributed.init_process_group(init_method=url, rank=rank, world_size=2)",
        },
        severity="warning",
    ),
    Case(
        "a slip in the script's own variable",
        "variable-probably-empty/in-flag",
        {"run.sh": "GPU_COUNT=2\ntorchrun --nproc-per-node $GPU_«CUONT¦COUNT» t.py"},
        severity="warning",
    ),
    reading(
        "misspelt rank",
        "launcher-variable-missing/misspelt",
        "«LOCALRANK¦LOCAL_RANK»",
        says="KeyError: 'LOCALRANK'",
    ),
    reading(
        "a variable of another launcher",
        "launcher-variable-missing/other-launcher",
        "«NODE¦GROUP»_RANK",
        says="KeyError: 'NODE_RANK'",
    ),
    Case(
        "torchrun's variable under srun",
        "launcher-variable-missing/not-set",
        {
            "job.sh": sbatch("-N2", "srun -K python train.py"),
            "train.py": "import os\nos.environ['«LOCAL_RANK¦SLURM_LOCALID»']",
        },
    ),
]
