"""A SkyPilot task: its `run` script on every node, with the variables of sky/backends."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from firstfault.launch.commands.schedulers import Request
from firstfault.launch.commands.slurm import LocatedCount
from firstfault.launch.configs.tree import ConfigNode
from firstfault.launch.manifests.replicas import Replicas, Workload, count_at, count_word, scalar
from firstfault.launch.rules.problem import closest_name
from firstfault.launch.text import PER_NODE, UNKNOWN, Word

# torchrun sets these for its workers, and SkyPilot sets none of them for torchrun.
_NOT_SET = ("RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def read_tasks(documents: Sequence[ConfigNode]) -> Iterator[Workload]:
    """The tasks in one file."""
    for task in documents:
        run = task.get("run")
        if not run or not run.key or not isinstance(run.value, str):
            continue
        nodes, gpus, code = count_at(task, "num_nodes", 1), _gpus(task), scalar(run)
        provided = {
            "SKYPILOT_NUM_NODES": Word.of(count_word(nodes).text),
            "SKYPILOT_NUM_GPUS_PER_NODE": Word.of(count_word(gpus).text),
            "SKYPILOT_NODE_RANK": Word.of("0" if nodes and nodes.value == 1 else PER_NODE),
            "SKYPILOT_NODE_IPS": Word.of(UNKNOWN),
        }
        request = Request(scheduler="SkyPilot")
        # A task that gives no number is often started with `--num-nodes`.
        if task.get("num_nodes"):
            request.put("nodes", nodes)
        else:
            provided["SKYPILOT_NUM_NODES"] = provided["SKYPILOT_NODE_RANK"] = Word.of(UNKNOWN)
        request.put("gpus_per_node", gpus)
        environment = _variables(task) | provided
        read = set(re.findall(r"\$\{?(SK\w+)", code.text))
        misspelt = {name for name in read if "SKYP" in name or "PILOT" in name}
        unset = {name for name in misspelt if closest_name(name, provided)}.union(_NOT_SET)
        command = [Word.of("bash"), Word.of("-c"), code]
        replicas = Replicas(run.key, command, environment, nodes, request, unset - {*environment})
        yield Workload(run.key, [replicas])


def _variables(task: ConfigNode) -> dict[str, Word]:
    """The task's own variables. An empty one has to be given on the command line."""
    tables = (node.table for key in ("envs", "secrets") if (node := task.get(key)))
    return {
        name: Word.of(UNKNOWN) if value.value in (None, "") else scalar(value)
        for table in tables
        for name, value in table.items()
    }


def _gpus(task: ConfigNode) -> LocatedCount | None:
    """The GPUs of each node, from `H100:8` or `{H100: 8}`. A choice of several gives none."""
    node = task.get("resources.accelerators")
    if not node or task.get("resources.any_of") or task.get("resources.ordered"):
        return None
    if len(node.table) == 1:
        [(name, value)] = node.table.items()
        word = scalar(value)
    else:
        model, count = scalar(node).partition(":")
        name, word = model.text, count or Word.of(UNKNOWN)
    is_gpu = not re.search(r"(?i)tpu|trainium|inferentia", name)
    return LocatedCount(word.number, word.span) if is_gpu and word.number else None
