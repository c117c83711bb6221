"""What may exist on the cluster, or be done in code that was not read, is no finding."""

import pytest

from tests.launch.samples import (
    config,
    ddp_script,
    lint_files,
    sbatch,
    serious,
    text,
    trainer_script,
)

LAUNCH = "torchrun --nproc-per-node 2 train.py"
CONFIGS = {"train.py": "", "configs/large.yaml": ""}
WITH_CONFIG = f"{LAUNCH} --config configs/base.yaml"
PARSER = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr')\n"
MAKER = text(
    """
    import argparse
    def make():
        p = argparse.ArgumentParser()
        p.add_argument('--lr')
        {}
        return p
    """
)
ON_FIRST_GPU = ddp_script("import boot\nboot.up()\nDDP(torch.nn.Linear(1, 1).cuda())").replace(
    "gloo", "nccl"
)
READS_RANK = "import os\n{}\nos.environ['RANK']"
PLAIN_SRUN = sbatch("-N2", "{}", "srun python train.py")


def script(code, arguments="", **modules):
    files = {f"{name.replace('__', '/', 1)}.py": body for name, body in modules.items()}
    return {"run.sh": f"{LAUNCH} {arguments}", "train.py": code, **files}


def found(files):
    return serious(lint_files(files, paths=["."]))


HEALTHY = {
    "a path of the cluster's": {"run.sh": "torchrun /site/trian.py", "train.py": ""},
    "after a cd to somewhere": {"run.sh": "cd $WORK\ntorchrun trian.py", "train.py": ""},
    "in a container": {"run.sh": "docker run image torchrun trian.py", "train.py": ""},
    "after a clone": {"run.sh": "git clone $URL .\ntorchrun trian.py", "train.py": ""},
    "a script that is looked for first": {
        "run.sh": "[ -f trian.py ] && torchrun trian.py",
        "train.py": "",
    },
    "started from another folder": {"scripts/run.sh": LAUNCH, "app/train.py": ""},
    "a config that an earlier step writes": {
        "run.sh": f"python plan.py\n{WITH_CONFIG}",
        "plan.py": "",
        **CONFIGS,
    },
    "a config that git ignores": {"run.sh": WITH_CONFIG, ".gitignore": "base.*", **CONFIGS},
    "a config to be copied": {"run.sh": WITH_CONFIG, "configs/base.yaml.example": "", **CONFIGS},
    "a config made from a template": {
        "run.sh": WITH_CONFIG,
        "configs/template.yaml": "",
        **CONFIGS,
    },
    "a config that is written": {"run.sh": f"{LAUNCH} --save_config configs/a.yaml", **CONFIGS},
    "a config after a key": {"run.sh": f"{LAUNCH} config=configs/large.yaml", **CONFIGS},
    "a config at an address": {"run.sh": f"{LAUNCH} --config s3://b/large.yaml", **CONFIGS},
    "an earlier run's config": {**script("", "--config runs/config.yaml"), "a/config.yaml": ""},
    "a script of a clone": {
        "run.sh": "cd $(dirname $0); torchrun lib/x/train.py",
        "a/train.py": "",
    },
    "data on the cluster": script("open('data/train.txt')"),
    "a file that it writes first": {**script("open('a.yaml', 'w')\nopen('a.yaml')"), "b.yaml": ""},
    "an optional import": script("try:\n from a import b\nexcept ImportError:\n pass", a=""),
    "a star import": script("from a import b", a="from torch import *"),
    "a lazy module": script("from a import b", a="def __getattr__(name): return 1"),
    "a name that a function sets": script("from a import b", a="def f():\n global b\n b = 1\nf()"),
    "a compiled module": script("from a import _C, b", a____init__="", a__b=""),
    "a broken module that is never imported": script("if debug:\n import a", a="def"),
    "a folder named like a package": script("from datasets import load", datasets__mine=""),
    "a file named nearly like a package": script("from einops import pack", einop="x = 1"),
    "a package's namesake off the path": {
        "run.sh": "torchrun app/train.py",
        "app/train.py": "import herons.wings",
        "herons.py": "",
    },
    "a config that leaves address and rank to flags": {"a.yaml": config(more="num_machines: 2")},
    "flags from another file": script(
        f"import more\n{PARSER}more.add(parser)\nparser.parse_args()", "--depth 1"
    ),
    "flags from a comprehension": script(
        f"{PARSER}[parser.add_argument(f) for f in FLAGS]\nparser.parse_args()", "--depth 1"
    ),
    "flags that may be left over": script(f"{PARSER}parser.parse_known_args()", "--depth 1"),
    "a shortened flag, and unseen ones": script(
        f"{PARSER}parser.add_argument('--n', type=int, required=True)\nparser.parse_args()",
        "--l -1 $MORE",
    ),
    "an unknown number": script(
        f"{PARSER}parser.add_argument('--n', type=int)\nparser.parse_args()", "--n $N"
    ),
    "the rank from a sourced file": {
        "job.sh": PLAIN_SRUN.format("source /site/ranks.sh"),
        "train.py": READS_RANK.format(""),
    },
    "the rank from a module": {
        "job.sh": PLAIN_SRUN.format(""),
        "train.py": READS_RANK.format("import ranks"),
        "ranks.py": "import os\nos.environ['RANK'] = os.environ['SLURM_PROCID']",
    },
    "the rank from a container's flag": {
        "job.sh": sbatch("-N2", "srun apptainer exec --env RANK=$R image python train.py"),
        "train.py": READS_RANK.format(""),
    },
    "two values in one variable": script(
        f"{PARSER}parser.add_argument('--n', nargs=2)\nparser.parse_args()", "--n $N"
    ),
    "the rank from a platform": {
        "run.sh": "python train.py # torchrun",
        "train.py": READS_RANK.format(""),
    },
    "a script that looks first": {
        "job.sh": PLAIN_SRUN.format(""),
        "train.py": READS_RANK.format("if 'RANK' not in os.environ: exit()"),
    },
    "a variable of Slurm's that is tested": {
        "job.sh": sbatch(
            "-N1", f'[ -n "$SLURM_CPUS_PER_TASK" ] && srun -c $SLURM_CPUS_PER_TASK {LAUNCH}'
        )
    },
    "a device map behind a switch of another file's": script(
        trainer_script(
            before="if options.spread:\n model = X.from_pretrained('m', device_map='auto')"
        )
    ),
    "interpolations that the shell does not see": script(
        "", """'a=${b.c}' d=\\${b.c} "e=\\${b.c}" ${f%.*} # ${b.c}\ncat <<'E'\n${b.c}\nE"""
    ),
    "brackets that are no test": script(
        "", """ids=[0, 1]\n[ "${a[0]}" = "b]" ] && echo [a ]; [ $a = b[12] ] || true"""
    ),
    "an output named like a file": {**script("", "--out_file Runs/a.json"), "runs/a.json": ""},
    "data of another run": {**script("", "--data run2/a.json"), "run1/a.json": ""},
    "a flag of an imported parser": script(
        "from a import make\np = make()\np.add_argument('--n')\np.parse_args()",
        "--lr 1 --n 2",
        a=MAKER.format(""),
    ),
    **{
        f"an imported parser that goes on with {more}": script(
            "from a import make\nmake().parse_args()", "--n 2", a=MAKER.format(more)
        )
        for more in ("extend(p)", "[p.add_argument(f) for f in MORE]", "p = OTHER")
    },
    "the default hostfile": {"run.sh": "deepspeed --num_nodes 2 train.py"},
    "a gpu chosen by a module": script(ON_FIRST_GPU, boot="def up(): torch.cuda.set_device(local)"),
    "a gpu chosen by a package": script(ON_FIRST_GPU),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_nothing_is_found(name):
    assert found(HEALTHY[name]) == []


def test_an_absent_name_is_reported_once_however_often_it_is_called():
    assert found(script("from a import b\nb()", a="")) == [("import-failed", "error")]


def test_a_file_that_hides_a_package_is_reported_once():
    files = {
        "run.sh": "torchrun birds/tools/train.py",
        "birds/tools/train.py": "import birds.wings\nfrom birds import wings\nimport birds.tails",
        **dict.fromkeys(["birds/tools/birds.py", "birds/wings.py", "birds/tails.py"], ""),
    }
    [finding] = lint_files(files, paths=["."]).findings
    assert "birds/tools/birds.py" in finding.why
    assert [quote.line for quote in finding.evidence] == [1]


@pytest.mark.parametrize(
    ("command", "is_refused"),
    [
        ("torchrun train.py -- --lr 1", False),
        ("torchrun -m train -- --lr 1", False),
        ("accelerate launch train.py -- --lr 1", False),
        ("deepspeed --no_local_rank train.py -- --lr 1", False),
        ("torchrun train.py -- --depth 1", True),
        ("torchrun train.py --lr 1 -- --lr 2", True),
        ("srun python train.py -- --lr 1", True),
    ],
)
def test_a_launcher_drops_two_dashes_after_the_script(command, is_refused):
    files = {"run.sh": command, "train.py": f"{PARSER}parser.parse_args()"}
    assert found(files) == [("bad-argument", "error")] * is_refused


def test_a_module_that_was_read_excuses_nothing():
    files = script(ON_FIRST_GPU, boot="def up(): pass")
    assert found(files) == [("duplicate-gpu", "error")]


def test_a_collective_behind_an_unknown_switch_is_a_warning():
    code = ddp_script("if args.keep:\n    if rank == 0:\n        dist.barrier()")
    assert found(script(code)) == [("collective-mismatch", "warning")]


def test_a_script_that_is_nowhere_may_be_another_projects():
    assert found({"run.sh": LAUNCH, "other.py": ""}) == [("script-not-found", "warning")]


@pytest.mark.parametrize(
    ("flags", "is_on"), [("", False), ("--spread false", False), ("--spread --tags a b", True)]
)
def test_a_switch_of_a_dataclass_decides_a_branch(flags, is_on):
    before = """
        from transformers import HfArgumentParser
        class Options:
            tags: list = None
            spread: bool = field(default=False)
        [options] = HfArgumentParser(Options).parse_args_into_dataclasses()
        if options.spread:
            model = AutoModel.from_pretrained("m", device_map="auto")
    """
    expected = [("device-map-with-distributed", "error")] * is_on
    assert found(script(trainer_script(before=text(before)), flags)) == expected


@pytest.mark.parametrize(
    ("call", "waits"),
    [
        ("weight.full_tensor()", True),
        ("DDP(other)", True),
        ("DDP(other, process_group=first)", False),
        ("torch.distributed.device_mesh.init_device_mesh('cuda', (2,))", True),
        ("module.log('a', 1, sync_dist=True)", True),
        ("module.log('a', 1, sync_dist=True, rank_zero_only=True)", False),
        ("module.log('a', 1)", False),
        ("import torchmetrics; torchmetrics.Accuracy().compute()", True),
        ("import torchmetrics; torchmetrics.Accuracy(sync_on_compute=False).compute()", False),
    ],
)
def test_a_collective_inside_a_library_call(call, waits):
    assert found(script(ddp_script(call))) == []
    expected = [("collective-mismatch", "error")] * waits
    assert found(script(ddp_script(f"if rank == 0:\n    {call}"))) == expected


def test_a_synced_log_in_one_hook_is_not_matched_by_another_hook():
    code = """
        import lightning as L
        class Model(L.LightningModule):
            def training_step(self, batch):
                self.log("loss", 1, sync_dist=True)
            def on_validation_epoch_end(self):
                if self.trainer.is_global_zero:
                    self.log("score", 1, sync_dist=True)
    """
    assert found({"model.py": text(code, "L.Trainer()")}) == [("collective-mismatch", "warning")]


@pytest.mark.parametrize(
    ("code", "differs"),
    [
        ("dist.new_group(dist.get_process_group_ranks(mesh.get_group('tp')))", True),
        ("dist.new_group([rank // 8 * 8 + each for each in range(8)])", True),
        ("dist.new_group(groups[rank % 2])", True),
        ("dist.new_group([rank, rank + 1], use_local_synchronization=True)", False),
        ("dist.new_group([rank])", False),
        ("dist.new_group([rank for rank in range(8)])", False),
        ("dist.new_group(dist.get_process_group_ranks(dist.group.WORLD))", False),
    ],
)
def test_a_group_whose_members_depend_on_the_caller(code, differs):
    files = script(ddp_script(code).replace(", timeout=timedelta(seconds=60)", ""))
    assert found(files) == [("collective-mismatch", "warning")] * differs


def test_an_absent_module_is_reported_once_for_a_file():
    files = script("from a.c import x\nfrom a.c import y", a____init__="", a__b="")
    assert found(files) == [("module-not-found", "error")]


def test_one_test_of_the_rank_is_one_finding():
    code = ddp_script("if rank == 0:\n    dist.barrier()\n    dist.all_reduce(total)")
    assert found(script(code)) == [("collective-mismatch", "error")]


@pytest.mark.parametrize(
    ("python", "needs", "severity"),
    [
        ("python", "torch==1.12.1+cu116", "note"),
        ("python", "torch>=1.9,<2.0", "note"),
        ("python", "Tested with PyTorch 1.10.", "note"),
        ("python3.7", "", "note"),
        ("python", "torch>=1.9", "error"),
        ("python", "torch<2.4", "error"),
        ("python", "PyTorch 1.12 or later, or PyTorch 1.13.1+", "error"),
    ],
)
def test_the_old_flag_for_the_local_rank_is_right_for_an_old_torch(python, needs, severity):
    files = {
        "run.sh": f"{python} -m torch.distributed.launch app/train.py",
        "app/train.py": f"{PARSER}parser.add_argument('--local_rank')\nparser.parse_args()",
        "requirements.txt": needs,
    }
    assert [each.severity for each in lint_files(files, paths=["."]).findings] == [severity]


@pytest.mark.parametrize(
    "branch",
    [
        "if [[ $CUDA_VISIBLE_DEVICES == *,* ]]; then {}; fi",
        "if [ ${{#CUDA_VISIBLE_DEVICES}} -lt 2 ]; then python train.py; else {}; fi",
        "[[ $CUDA_VISIBLE_DEVICES =~ , ]] && {}",
    ],
)
def test_no_finding_rests_on_a_value_that_may_rule_its_branch_out(branch):
    script = f"export CUDA_VISIBLE_DEVICES=3\n{branch.format(LAUNCH)}\n"
    assert found({"run.sh": script, "train.py": ""}) == []
    assert found({"run.sh": script + LAUNCH}) == [("invalid-device-ordinal", "error")]
