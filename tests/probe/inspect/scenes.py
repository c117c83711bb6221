"""Small training jobs, with and without faults in their numbers.

`scenes.py SCENE` is one rank of a job. `scenes.py --into FOLDER SCENE...` imports torch once, plays
each scene on forked ranks that install the hooks themselves, and saves what each rank found.
"""

import contextlib
import copy
import hashlib
import io
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

RANKS, CULPRIT, BAD_STEP, STEPS = 3, 1, 12, 28


class Now:
    scene, rank, step = "", 0, 0


def strikes(*scenes):
    return Now.scene in scenes and Now.rank == CULPRIT and Now.step == BAD_STEP


class Gate(nn.Module):
    def forward(self, x):
        is_bad = strikes("forward", "fsdp2", "checkpointed", "compiled", "raises", "accumulated")
        return x * (torch.nan if is_bad else 1.5)


class Shift(nn.Module):
    def forward(self, x):
        return x + spread(x)


def spread(x):
    return (x * 0 + (0 if strikes("backward", "backward-no-budget") else 1)).sqrt()


class Mask(nn.Module):
    def forward(self, x):
        return x.masked_fill(torch.arange(x.shape[-1]) == 0, -torch.inf)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mask, self.last = nn.Linear(8, 16), Mask(), nn.Linear(16, 4)
        self.block = nn.Sequential(nn.Linear(16, 16), Gate(), Shift(), nn.Dropout(0.1))

    def forward(self, x, missing=None):
        x = self.first(x if missing is None else x + missing.nan_to_num())
        x = x + self.mask(x).softmax(-1)
        if Now.scene == "checkpointed":
            return self.last(checkpoint(self.block, x, use_reentrant=False))
        return self.last(self.block(x))


def batch():
    x = torch.randn(6, 8)
    if strikes("input", "no-optimizer", "skipped-batch", "scaled-input"):
        x[2, 3] = torch.nan
    return x


def criterion(output):
    return (output * output).mean() * inverse_scale(output)


def inverse_scale(output):
    return 1 / (output.sum() * 0 + (0 if strikes("loss") else 1))


def wrapped(net):
    if Now.scene in ("fsdp2", "healthy-fsdp2"):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (RANKS,))
        fully_shard(net.block, mesh=mesh)
        return fully_shard(net, mesh=mesh)
    if Now.scene == "scripted":
        net.last = torch.jit.script(net.last)
        net.first = torch.jit.trace(net.first, torch.randn(6, 8))
    if Now.scene == "compiled-in-place":
        net.compile(backend="aot_eager", fullgraph=True)
    model = DistributedDataParallel(net)
    if Now.scene == "loaded-on-one" and Now.rank == 0:
        net.last.load_state_dict(nn.Linear(16, 4).state_dict())
    return torch.compile(model, backend="eager") if Now.scene == "compiled" else model


def optimizer_for(model):
    if Now.scene == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)


def run_forward(model):
    if Now.scene == "bypassed":
        return model.module(batch())
    if Now.scene == "forward":  # missing values that the model deals with are not the origin
        return model(x=batch(), missing=torch.full((6, 8), torch.nan))
    return model(x=batch())


def run_backward(model, scaler):
    loss = criterion(run_forward(model))
    if Now.scene == "raises" and not loss.isfinite():
        raise ValueError("the loss is not finite")
    scaler.scale(loss).backward()
    return loss


def update(model, optimizer, scaler):
    scene, is_culprit = Now.scene, Now.rank == CULPRIT and Now.step >= BAD_STEP
    if scene == "learning-rate" and is_culprit:
        optimizer.param_groups[0]["lr"] = 0.02
    if strikes("update"):
        model.module.last.weight.grad[0, 0] = torch.nan
    if scene == "no-optimizer":
        for each in model.parameters():
            each.data -= 0.05 * each.grad
    elif not (scene == "skipped-batch" and Now.step == BAD_STEP):
        scaler.step(optimizer)
        scaler.update()
    optimizer.zero_grad()


def side_work(model):
    """What a job may do between two steps."""
    if Now.scene == "local-sgd" and Now.step % 5 == 4:
        for each in model.parameters():
            dist.all_reduce(each.data)
            each.data /= RANKS
    if Now.scene == "copied":
        torch.save(copy.deepcopy(model.module), io.BytesIO())
        torch.func.vmap(model.module.first)(torch.randn(2, 8))
    if Now.scene == "second-optimizer" and Now.rank == 0:
        probe = nn.Linear(8, 1)
        probe(torch.randn(2, 8)).sum().backward()
        torch.optim.SGD(probe.parameters(), lr=0.1).step()


def train():
    torch.manual_seed(Now.rank)
    model = wrapped(Net())
    optimizer = optimizer_for(model)
    # This scale overflows in the first steps, and again each time that it has grown.
    scaler = torch.amp.GradScaler(
        "cpu", 2.0**22, growth_interval=3, enabled=Now.scene in ("scaler", "scaled-input")
    )
    for Now.step in range(STEPS):
        with torch.autocast("cpu", torch.float16, enabled=scaler.is_enabled()):
            if Now.scene == "accumulated":
                with model.no_sync():
                    run_backward(model, scaler)
                Now.step += STEPS  # the second batch is sound
            with model.no_sync() if Now.scene == "local-sgd" else contextlib.nullcontext():
                loss = run_backward(model, scaler)
        update(model, optimizer, scaler)
        side_work(model)
        if Now.rank == 0:
            print(f"step {Now.step} loss {loss.item():.4f}", flush=True)
    weights = [getattr(each, "_local_tensor", each) for each in model.parameters()]
    state = [each.tolist() for each in (*weights, torch.get_rng_state())]
    return {"digest": hashlib.sha256(repr(state).encode()).hexdigest(), "scale": scaler.get_scale()}


def compiled_step():
    """A whole step under torch.compile, and a function that must not break its graph."""
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_of = torch.compile(lambda x: model[:1](x).sum(), backend="eager", fullgraph=True)

    @torch.compile(backend="eager")
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()

    for _ in range(4):
        loss_of(torch.randn(2, 8)).backward()
        step(torch.randn(2, 8))
    graphs = counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"]
    return {"digest": [repr([each.tolist() for each in model.parameters()]), *graphs]}


def broken_hook():
    from firstfault.probe.inspect.readings import Reader

    Reader.total = None
    return train()


def signalled():
    """The job's handler raises while one of the hooks runs."""
    from firstfault.probe.inspect.readings import Reader

    def handler(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGUSR1, handler)
    Reader.total = lambda self, tensor: signal.raise_signal(signal.SIGUSR1)
    return train()


def play_rank(folder, name, rank):
    """A name that ends in "!" is played without inspection."""
    from firstfault.probe.inspect.budget import TimeBudget
    from firstfault.probe.inspect.hooks import Inspector

    class Exhausted(TimeBudget):
        def settle(self, gpu_bytes, deepest):
            self.depth = -1

    Now.scene, Now.rank = name.rstrip("!"), rank
    is_starved = name == "backward-no-budget"
    inspector = Inspector(torch, Exhausted() if is_starved else None)
    if not name.endswith("!"):
        inspector.install()
    special = {"compiled-step": compiled_step, "broken-hook": broken_hook, "signalled": signalled}
    store = f"file://{folder}/{name}.store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()):
        try:
            result = special.get(Now.scene, train)()
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
    inspector.finish()
    result.update(inspection=inspector.describe(), warnings=[str(w.message) for w in caught])
    Path(folder, f"{name}.{rank}.json").write_text(json.dumps(result))


def play_all(folder, names):
    import torch._dynamo
    import torch.distributed.fsdp
    import torch.distributed.optim  # noqa: F401

    import firstfault.probe.inspect  # noqa: F401

    for name in names:
        children = []
        for rank in range(RANKS):
            if not (pid := os.fork()):
                try:
                    play_rank(folder, name, rank)
                except BaseException:
                    sys.excepthook(*sys.exc_info())
                os._exit(0)
            children.append(pid)
        for pid in children:
            os.waitpid(pid, 0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "--into":
        play_all(sys.argv[2], sys.argv[3:])
    else:
        dist.init_process_group("gloo")
        Now.scene, Now.rank = sys.argv[1], dist.get_rank()
        train()
        dist.destroy_process_group()
