"""Who reaches a call, and which values differ between ranks."""

import pytest

from tests.launch.samples import (
    accelerate_script,
    config,
    ddp_script,
    lint_files,
    serious,
    text,
    trainer_script,
)

LOOP = "for step, batch in enumerate(train_loader):\n    loss = model(batch)\n    loss.backward()\n"
EPOCHS = """
def validate(loader):
    total = 0
    for batch in loader:
        total += model(batch).item()
    return total / len(loader)

loader = DataLoader(data, sampler=DistributedSampler(data))
best, bad = 1e9, 0
for epoch in range(9):
    model(x).backward()
    score = validate(loader)
    {}
    if score < best:
        best, bad = score, 0
    else:
        bad += 1
    if bad > 3:
        break
"""


@pytest.mark.parametrize(
    "code",
    [
        """
        if rank == 0:
            dist.broadcast(a, 0)
        else:
            dist.broadcast(b, 0)
        """,
        """
        if rank not in [-1, 0]:
            dist.barrier()
        download()
        if rank == 0:
            dist.barrier()
        """,
        """
        if rank == 0:
            torch.save(model.state_dict(), 'a')
        dist.barrier()
        """,
        "if rank == 0:\n    dist.all_reduce(x, group=leaders)",
        "if rank == 0:\n    dist.all_to_all_single(a, b, None, None, leaders)",
        "if rank == 0 and not args.distributed:\n    dist.barrier()",
        "from helpers import Stepper\nstepper = Stepper()\n"
        + LOOP
        + "    if stepper.step(batch).done: break",
        """
        if rank == 0:
            dist.send(x, 1)
        else:
            dist.recv(x, 0)
        """,
        "if args.local_rank != -1:\n    dist.barrier()",
        "import helpers\nif rank == 0:\n    dist.barrier()\nelse:\n    helpers.serve()",
        "if rank == 0 or args.sharded:\n    dist.barrier()",
        """
        if rank == 0 and not os.path.exists('a'):
            raise ValueError
        dist.barrier()
        """,
        """
        if rank == 0:
            assert ok
            if bad:
                return_code = 1
        dist.barrier()
        """,
        """
        def save():
            if rank == 0:
                write()
                dist.barrier()
                return
            dist.barrier()
        save()
        """,
        """
        def log():
            if rank != 0:
                return
            print(1)
        log()
        dist.barrier()
        """,
        """
        rank = 0
        if rank == 0:
            dist.barrier()
        """,
        "if rank == 0 and dist.get_world_size() == 1:\n    dist.barrier()",
        LOOP + "    if step > 9: break",
        """
        from tqdm import tqdm
        bar = tqdm(enumerate(train_loader))
        for step, batch in bar:
            if step < resumed_at: continue
            model(batch).backward()
        """,
        """
        class Fitter:
            def is_done(self, step, loss):
                return step > 9
            def fit(self):
                for step, batch in enumerate(self.train_loader):
                    dist.barrier()
                    if self.is_done(step, self.model(batch)): break
        """,
        LOOP + "    if step > train_loader.batch_size: break",
        LOOP + "    if len(batch) == 0 or batch is None or batch.shape[0] < 2: continue",
        LOOP + "    dist.all_reduce(loss)\n    if loss < 1: break",
        LOOP + "    if torch.isnan(loss): raise ValueError",
        LOOP + "    if rank != 0: continue\n    print(loss)",
        LOOP + "    stop = torch.tensor(loss < 1)\n    dist.broadcast(stop, 0)\n    if stop: break",
        LOOP + "    stop = [loss < 1]\n    dist.broadcast_object_list(stop)\n    if stop[0]: break",
        "from helpers import average\n" + LOOP + "    if average(loss) < 1: break",
        """
        with model.join():
            for batch in train_loader:
                if batch.sum() < 1: break
                model(batch).backward()
        """,
        "for batch in train_loader:\n    if model(batch) < 1: break",
        EPOCHS.format("score = torch.tensor(score); dist.all_reduce(score)"),
        EPOCHS.format("").replace(", sampler=DistributedSampler(data)", ""),
    ],
)
def test_healthy_code(code):
    assert serious(lint_files({"train.py": ddp_script(code)})) == []


@pytest.mark.parametrize(
    ("code", "severity"),
    [
        (
            """
            is_first = dist.get_rank() == 0
            if is_first and step % 9 == 0:
                dist.all_reduce(x)
            """,
            "error",
        ),
        (
            """
            def first():
                return rank == 0
            def sync():
                dist.barrier()
            if first():
                sync()
            """,
            "error",
        ),
        (
            """
            def work(r, n):
                if not r:
                    dist.barrier()
            torch.multiprocessing.spawn(work, args=(2,))
            """,
            "error",
        ),
        (
            """
            class Run:
                def __init__(self, r):
                    self.r = r
                def go(self):
                    if self.r == 0:
                        dist.barrier()
            Run(rank).go()
            """,
            "error",
        ),
        (
            """
            @rank_zero_only
            def save():
                dist.barrier()
            save()
        """,
            "error",
        ),
        (
            """
            if rank in (-1, 0):
                print(1)
            else:
                dist.barrier()
        """,
            "error",
        ),
        ("rank == 0 and dist.barrier()", "error"),
        ("if rank == 0:\n    dist.scatter(a, parts, 0)", "error"),
        (
            """
            def hook(self):
                if self.global_rank == 0:
                    dist.barrier()
        """,
            "warning",
        ),
    ],
)
def test_collective_on_some_ranks(code, severity):
    assert serious(lint_files({"train.py": ddp_script(code)})) == [
        ("collective-mismatch", severity)
    ]


@pytest.mark.parametrize(
    "code",
    [
        EPOCHS.format(""),
        "from tqdm import tqdm\n"
        + LOOP.replace("enumerate(train_loader)", "tqdm(enumerate(train_loader))")
        + "    if batch.sum() < 1: break",
        """
        class Fitter:
            def fit(self):
                for batch in self.train_loader:
                    dist.barrier()
                    if self.model(batch) < 1: break
        """,
        LOOP + "    if rank == 0 and step > limit: break",
        LOOP
        + "    done = False\n    if rank == 0:\n        done = is_good(model)\n    if done: break",
        """
        for epoch in range(9):
            train(model)
            if evaluate(model, val_loader) < 1: break
        """,
        """
        while loss > 1:
            loss = model(x)
            loss.backward()
        """,
    ],
)
def test_leaving_on_a_value_of_one_rank(code):
    assert serious(lint_files({"train.py": ddp_script(code)})) == [("rank-left-early", "warning")]


def test_a_gathered_metric_may_end_the_loop():
    loop = """
        loader = accelerator.prepare(loader)
        for batch in loader:
            loss = model(batch)
            accelerator.backward(loss)
            if {} < 1: break
    """
    gathered = accelerate_script(loop.format("accelerator.gather(loss).mean()"))
    assert serious(lint_files({"train.py": gathered})) == []
    own = accelerate_script(loop.format("loss"))
    assert serious(lint_files({"train.py": own})) == [("rank-left-early", "warning")]


def test_the_finding_names_the_function():
    code = "def évaluer():\n    if rank == 0: x = 'é'; dist.barrier()\névaluer()"
    [finding] = lint_files({"train.py": ddp_script(code)}).findings
    assert finding.location == ("train.py", 11, "évaluer")


@pytest.mark.parametrize(
    ("before", "flags", "expected"),
    [
        ("settings = dict(device_map='auto')", "", ["error"]),
        ("settings = {'device_map': parser.parse_args().map}", "", ["error"]),
        ("settings = {'device_map': parser.parse_args().map}", "--map cpu", []),
        ("settings = {'device_map': parser.parse_args().map}", "$FLAGS", []),
        (
            """
            settings = {'device_map': 'auto'}
            if ddp:
                settings['device_map'] = {'': local_rank}
            """,
            "",
            [],
        ),
        (
            """
            where = 'auto'
            if int(os.environ.get('WORLD_SIZE', 1)) > 1:
                where = None
            settings = dict(device_map=where)
            """,
            "",
            [],
        ),
        ("settings = {'device_map': 'auto'}\nsettings.update(more)", "", []),
    ],
)
def test_values_are_followed_only_while_they_are_known(before, flags, expected):
    parser = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument('--map', default='auto')
    """
    load = "model = get_peft_model(AutoModel.from_pretrained('m', **settings), lora)"
    files = {
        "train.py": trainer_script(before=text(parser, before, load)),
        "run.sh": f"torchrun --nproc-per-node 2 train.py {flags}",
    }
    assert [severity for _, severity in serious(lint_files(files))] == expected


def test_a_model_that_is_not_trained_may_be_spread():
    loads = """
        teacher = AutoModel.from_pretrained('m', device_map='auto')
        model = AutoModel.from_pretrained('s')
    """
    script = trainer_script(before=loads)
    assert serious(lint_files({"train.py": script, "a.yaml": config()})) == []


def test_training_arguments_from_the_command_line():
    script = """
        from transformers import HfArgumentParser, TrainingArguments
        parser = HfArgumentParser((Data, TrainingArguments))
        _, args = parser.parse_args_into_dataclasses()
    """
    script = text(script)
    command = ["torchrun", "train.py", "--load_best_model_at_end"]
    assert serious(lint_files({"train.py": script}, *command)) == [
        ("trainer-arguments-conflict", "error")
    ]
    assert serious(lint_files({"train.py": script}, *command, "--eval_strategy", "steps")) == []


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("default=8", []),
        ("default=0, help='LoRA rank; 0 trains every weight'", []),
        ("help='rank of the low-rank update'", []),
        ("default=0", [("collective-mismatch", "error")]),
        ("default=-1, help='rank of this process'", [("collective-mismatch", "error")]),
    ],
)
@pytest.mark.parametrize("then", ["", "setattr(args, name, value)"])
def test_the_rank_of_a_matrix_is_the_same_in_every_process(declaration, then, expected):
    script = ddp_script(
        "import argparse\nparser = argparse.ArgumentParser()",
        f"parser.add_argument('--rank', type=int, {declaration})",
        f"args = parser.parse_args()\n{then}",
        "if args.rank > 0:\n    dist.barrier()",
    )
    assert serious(lint_files({"train.py": script})) == expected
