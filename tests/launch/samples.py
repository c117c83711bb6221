"""Small jobs for the tests. `«wrong¦right»` in a text gives a faulty job and its mended twin."""

import re
import shlex
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from firstfault.catalogue.loader import load
from firstfault.launch.lint import lint

CAUSES = load()
_CHOICE = re.compile(r"«(.*?)¦(.*?)»", re.DOTALL)


class Case(NamedTuple):
    """A faulty job, and the finding that it must give."""

    name: str
    wording: str  # "ID/VARIANT", as the rule names it
    files: dict
    command: str = ""  # what is linted; without one, all the files are
    severity: str = "error"
    says: str = ""  # what the real libraries print when the command is run on a CPU
    runs_mended: bool = True  # False where the mended job needs a GPU

    @property
    def id(self):
        return self.wording.partition("/")[0]

    def write(self, folder, *, mended):
        """Write the files, and give the command's words."""
        for name, text in self.files.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(choose(text, mended).encode())
        return shlex.split(choose(self.command, mended))

    def lint(self, *, mended):
        command = self.write(".", mended=mended)
        return lint([] if command else list(self.files), command, CAUSES)

    def faulty_lines(self):
        """The places at which the two versions differ."""
        places = {("command line", None)} if "«" in self.command else set()
        for name, text in self.files.items():
            for found in _CHOICE.finditer(text):
                first = choose(text[: found.start()], False).count("\n") + 1
                places |= {(name, first + row) for row in range(found[1].count("\n") + 1)}
        return places


def choose(text, mended):
    return _CHOICE.sub(lambda found: found[2 if mended else 1], text)


def text(*parts):
    return "".join(dedent(part).strip("\n") + "\n" for part in parts)


def job(name, wording, request, *lines, **more):
    """A case that is one batch script, with a directive for each word of `request`."""
    return Case(name, wording, {"job.sh": sbatch(request, *lines)}, **more)


def unfilled_placeholders(finding):
    words = " ".join([finding.title, finding.why, finding.confirm or "", *finding.fixes])
    entry = repr(CAUSES[finding.id])  # a parser's message may have `<scalar>` in it
    return [name for name in re.findall(r"<([a-z_]+)>", words) if f"{{{name}}}" in entry]


def lint_files(files, *command, paths=None):
    Case("", "", files).write(".", mended=False)
    return lint(list(files) if paths is None else paths, command, CAUSES)


def serious(report):
    return [(each.id, each.severity) for each in report.findings if each.severity != "note"]


def config(kind="MULTI_GPU", more="", *, processes=2):
    return text(f"distributed_type: {kind}\nnum_processes: {processes}", *filter(None, [more]))


def zero(stage=2, more="", *, batch='"train_micro_batch_size_per_gpu": 2', inside=""):
    section = f'"zero_optimization": {{"stage": {stage}, "reduce_bucket_size": 1000{inside}}}'
    return "{\n" + ",\n".join(f"  {part}" for part in (batch, section, more) if part) + "\n}\n"


def sbatch(request, *lines):
    directives = [f"#SBATCH {each}" for each in request.split()]
    return text("#!/bin/bash", *directives, *lines)


def engine_script(
    optimizer="torch.optim.AdamW(model.parameters())", then="", model="torch.nn.Linear(4, 4)"
):
    return text(
        f"""
        import deepspeed
        import torch
        import torch.distributed as dist
        deepspeed.init_distributed("gloo")
        model = {model}
        optimizer = {optimizer}
        engine, *_ = deepspeed.initialize(
            model=model, optimizer=optimizer, model_parameters=model.parameters(), config="ds.json"
        )
        """,
        then,
    )


def accelerate_script(*lines, accelerator="Accelerator()"):
    return text(
        f"""
        import torch
        from accelerate import Accelerator, DataLoaderConfiguration
        from accelerate.utils import DummyOptim
        from torch.utils.data import DataLoader
        accelerator = {accelerator}
        model = torch.nn.Linear(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = DataLoader(torch.zeros(24, 4), batch_size=2)
        """,
        *lines,
    )


def trainer_script(arguments="", trainer="", before="", then=""):
    return text(
        """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        tiny = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
        model = GPT2LMHeadModel(tiny)
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
        """,
        before,
        f'args = TrainingArguments("out", use_cpu=True, report_to="none", {arguments})',
        f"trainer = Trainer(model=model, args=args, {trainer or 'train_dataset=data'})",
        then,
    )


def ddp_script(*lines):
    return text(
        """
        import os
        import time
        from datetime import timedelta
        import torch
        import torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel as DDP
        dist.init_process_group("gloo", timeout=timedelta(seconds=60))
        rank = dist.get_rank()
        model = DDP(torch.nn.Linear(4, 1))
        """,
        *lines,
    )


def timeout_is(seconds, group="torch.distributed.group.WORLD"):
    """A line that fails unless the group has that timeout."""
    timeout = f'{group}._get_backend(torch.device("cpu")).options._timeout'
    return f'assert {timeout}.total_seconds() == {seconds}, "another" + " timeout"'


C10D = "torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node01"
TWO_MACHINES = "num_machines: 2\nmachine_rank: 0\nmain_process_ip: 10.0.0.1"
DOOMED = config(more=TWO_MACHINES, processes=1)
ZERO = [("zero-processes-per-node", "error")]
SPARE = [("zero-processes-per-node", "warning")]  # in a config that no launch names
SPREAD = trainer_script(
    "ddp_timeout=9",
    before="Accelerator()\nmodel = AutoModel.from_pretrained('m', device_map='auto')",
)
