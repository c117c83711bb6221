"""The `deepspeed` command, after deepspeed/launcher/runner.py."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from firstfault.launch.description import Launch, Rendezvous
from firstfault.launch.formats.hostfile import read_hostfile
from firstfault.launch.inputs.files import Files
from firstfault.launch.launchers.torchrun import STATIC_PORT
from firstfault.launch.options import Grammar, Options, names, read_options
from firstfault.launch.text import Word

DEFAULT_HOSTFILE = "/job/hostfile"
GRAMMAR = Grammar(
    valued=names(
        """hostfile include exclude num_nodes min_elastic_nodes max_elastic_nodes num_gpus
        master_port master_addr node_rank launcher launcher_args enable_each_rank_log autotuning
        bind_core_list ssh_port venv_script log_level comment account"""
    ),
    switches=names(
        """help module no_python no_local_rank no_ssh no_ssh_check force_multi save_pid
        elastic_training bind_cores_to_rank quiet"""
    ),
    aliases={
        "h": "help",
        "H": "hostfile",
        "i": "include",
        "e": "exclude",
        "q": "quiet",
        "num_accelerators": "num_gpus",
    },
    dashes=False,
)


def read_deepspeed(launch: Launch, arguments: Sequence[Word], files: Files) -> Launch:
    options, script = read_options(arguments, GRAMMAR)
    if "hostfile" in options:
        source = files.named(options.values["hostfile"], launch.folders)
    else:
        source = files.find(DEFAULT_HOSTFILE, launch.folders, quiet=True)
    hostfile = read_hostfile(source) if source else None
    hosts: dict[str, int] = {}
    if hostfile:
        hosts = _processes_by_host(hostfile.slots, options)
        nodes = len(hosts) or None
        counts = set(hosts.values())
        each, total = (counts.pop() if len(counts) == 1 else None), sum(hosts.values()) or None
    else:
        local = options.lacks("hostfile")
        nodes = options.number("num_nodes", 1 if local else None)
        each = _local_processes(launch, options) if local else options.number("num_gpus")
        nodes, each = (count if count and count > 0 else None for count in (nodes, each))
        total = nodes * each if nodes and each else None
    first_host = next(iter(hosts), "127.0.0.1" if nodes == 1 else None)
    given = {
        "nodes": "num_nodes",
        "processes": "num_gpus",
        "node_rank": "node_rank",
        "host": "master_addr",
        "port": "master_port",
    }
    return replace(
        launch,
        nodes=nodes,
        min_nodes=nodes,
        processes_per_node=each,
        world_size=total,
        node_rank=options.number("node_rank", None if "no_ssh" in options else 0),
        rendezvous=Rendezvous(
            "static",
            options.text("master_addr", first_host),
            options.number("master_port", STATIC_PORT),
        ),
        hosts=hosts,
        starts_other_nodes=nodes != 1 and "no_ssh" not in options,
        is_module="module" in options,
        script_words=tuple(script),
        options=options,
        words={key: options.values[name] for key, name in given.items() if name in options},
        hostfile=hostfile,
    )


def read_filter(text: str) -> dict[str, set[int]] | None:
    """`host@host:0,2` as slots by host; no slots means all. None if it is malformed."""
    chosen: dict[str, set[int]] = {}
    for part in text.split("@"):
        host, colon, slots = part.partition(":")
        try:
            chosen.setdefault(host, set()).update(map(int, slots.split(",")) if colon else ())
        except ValueError:
            return None
    return chosen


def _processes_by_host(slots: dict[str, int], options: Options) -> dict[str, int]:
    include, exclude = options.text("include", ""), options.text("exclude", "")
    nodes, each = options.number("num_nodes", -1), options.number("num_gpus", -1)
    if include is None or exclude is None or nodes is None or each is None:
        return {}
    chosen = read_filter(include or exclude) if include or exclude else {}
    if chosen is None:
        return {}
    hosts = {}
    for host, count in slots.items():
        named = len(chosen[host]) or count if host in chosen else 0
        left = named if include else count - named
        if left > 0:
            hosts[host] = each if each > 0 else left
    return dict(list(hosts.items())[:nodes]) if nodes > 0 else hosts


def _local_processes(launch: Launch, options: Options) -> int | None:
    if "num_gpus" in options or "exclude" in options:
        return options.number("num_gpus")
    visible = launch.variable("CUDA_VISIBLE_DEVICES")
    include = options.text("include", f"localhost:{visible}" if visible else None)
    return len((read_filter(include or "") or {}).get("localhost", ())) or None
