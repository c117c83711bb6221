"""Run folders of any size, written as monitors and wrappers write them."""

import json

TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
TRAINING = [
    ["/job/train.py", 90, "<module>"],
    *([f"{TORCH}/nn/modules/module.py", n, "_call_impl"] for n in range(20)),
]
WAITING = [
    *TRAINING,
    ["/job/train.py", 61, "train"],
    [f"{TORCH}/distributed/distributed_c10d.py", 3252, "all_reduce"],
]
SAVING = [*TRAINING[:1], ["/job/train.py", 80, "save_checkpoint"]]
PEER_LOST = (
    "[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4410"
)
TIMED_OUT = "[../third_party/gloo/gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 10000ms for recv operation to complete"


def group(size, entered, is_open):
    call = {
        "profiling_name": "nccl:all_reduce",
        "is_p2p": False,
        "input_sizes": [[4]],
        "input_dtypes": ["Float"],
    }
    recent = [{**call, "collective_seq_id": seq} for seq in range(entered - 5, entered + 1)]
    return {
        "name": "0",
        "members": {"range": [0, size, 1]},
        "entered": entered,
        "open": is_open,
        "recent": recent,
    }


def rank(number, doing="waits", still=61.0, *, error=None, ending=None, **pace):
    waits = doing == "waits"
    scene = {
        "condition": "running",
        "still": still,
        "waiting": waits,
        "call": "all_reduce" if waits else None,
        "stack": int(not waits),
        "stale": False,
        "groups": [int(not waits)] if still > 2 else [],
        "handling": None,
    }
    counts = {"samples": 100, "waits": 10, "distinct_waits": 10, "unseen": 3, "collectives": 900}
    return {
        "pid": 1000 + number,
        "rank": number,
        "local_rank": number % 8,
        "proved": True,
        "scene": scene,
        "pace": {**counts, **pace},
        "error": error,
        "ending": ending,
    }


def raised(time, text=PEER_LOST, kind="RuntimeError"):
    waited = text in (PEER_LOST, TIMED_OUT)
    link = {"type": kind, "text": text, "stack": WAITING if waited else SAVING, "explicit": False}
    return {"chain": [link], "waited": waited, "time": time}


def ended(time, code, crash=""):
    return {
        "code": code,
        "orderly": code is not None and code >= 0,
        "time": time,
        "crash": crash,
        "stack": [],
    }


def host_name(index):
    return f"gpu-{index:04}"


def node_document(index, ranks, size, /, **more):
    return {
        "host": host_name(index),
        "beat": 1,
        "interval": 10.0,
        "closed": False,
        "skew": 0.0,
        "ranks": [{**each, "world_size": size} for each in ranks],
        "launchers": [],
        "others": [],
        "stacks": [WAITING, SAVING],
        "groups": [group(size, 901, True), group(size, 900, False)],
        "oom_kills": [],
        "uses_nccl": False,
        "versions": {"torch": "2.13.0"},
        "setting": None,
        **more,
    }


def write_folder(root, nodes, *, status=None, output="step 899 loss 2.31\n", extra=None):
    """`nodes` is the ranks of each node; `extra` has more fields for some nodes' files."""
    folder, size = root / "attempt-1", sum(map(len, nodes))
    for name in ("nodes", "logs", "exits", "alerts", "claims"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    (root / "firstfault-run.json").write_text('{"format": 1}')
    (folder / "launch.json").write_text('{"job": "", "stall": 60.0}')
    for index, ranks in enumerate(nodes):
        host = host_name(index)
        document = node_document(index, ranks, size, **(extra or {}).get(index, {}))
        (folder / "nodes" / f"{host}.1.json").write_text(json.dumps(document))
        (folder / "logs" / f"{host}.7.part0.log").write_text(output)
        if status is not None:
            (folder / "exits" / f"{host}.7.exit{status}").touch()
    return root


def stalled_job(node_count, culprit):
    ranks = [rank(n, "saves" if n == culprit else "waits") for n in range(8 * node_count)]
    return [ranks[low : low + 8] for low in range(0, len(ranks), 8)]


def measured(entry, step=0.5, best=0.5, held=2 * 10**9, **rhythm):
    """A rank's entry with its steps and its memory."""
    counted = {"counts_steps": True, "steps": 300, "time": 1000.0, "step": step, "best": best}
    memory = {"rank": held, "workers": 0, "gpu": 60 * 10**9, "gpu_capacity": 80 * 10**9}
    return {
        **entry,
        "rhythm": {**counted, "recent": {"usual": {}, "long": {}}, **rhythm},
        "memory": {**memory, "jump": 0, "jump_seconds": 0.0},
    }
