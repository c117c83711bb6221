"""Rules for any launcher: its flags, and whether the launchers of all nodes can find each other."""

from __future__ import annotations

import re
from collections.abc import Sequence

from firstfault.launch.commands.launch import is_loopback
from firstfault.launch.commands.launchers import GRAMMARS
from firstfault.launch.commands.options import read_script_options
from firstfault.launch.commands.wrappers import MULTI_NODE_WRAPPERS
from firstfault.launch.job import JobSpec
from firstfault.launch.rules.environment import variable_problems
from firstfault.launch.rules.problem import Problems, closest_name, error, warning
from firstfault.launch.rules.slurm import unset_by_slurm
from firstfault.launch.text import BATCH_NODE_ID, PER_NODE, PROBABLY_EMPTY, RANDOM_VALUE
from firstfault.model.words import counted

_NUMBER = r"\s*[-+]?\d+\s*"
_VALUE_PATTERNS = {
    "nnodes": r"\s*\d+\s*(?::\s*\d+\s*)?",
    "nproc_per_node": rf"{_NUMBER}|[a-z]+",  # gpu, cpu, auto, or a device's name
    **dict.fromkeys(("node_rank", "machine_rank", "num_processes", "num_machines"), _NUMBER),
    **dict.fromkeys(("num_gpus", "num_nodes", "master_port", "main_process_port"), _NUMBER),
}
_SIZE_FLAGS = ("nproc_per_node", "nnodes", "num_processes", "num_machines")
_OWN_RANK = {
    "Kubernetes": "$PET_NODE_RANK under Kubeflow, and $JOB_COMPLETION_INDEX in an Indexed Job",
    "SkyPilot": "$SKYPILOT_NODE_RANK",
    "PBS": "$PMI_RANK or $OMPI_COMM_WORLD_RANK under mpiexec, and $PBS_NODENUM under pbsdsh",
    "LSF": "$OMPI_COMM_WORLD_RANK under mpirun or jsrun",
}
_MUST_AGREE = ("distributed_type", "mixed_precision", "zero_stage", "fsdp_sharding_strategy")


def unknown_flags(job: JobSpec) -> Problems:
    """Find flags that the launcher does not have."""
    launcher = job.launch.launcher
    for flag in job.launch.options.unknown if job.launch.has_launcher else ():
        name = flag.text.lstrip("-").replace("-", "_")
        meant = closest_name(name, GRAMMARS[launcher].names, 0.85)
        owner = next((other for other, its in GRAMMARS.items() if name in its.names), None)
        yield error(
            "bad-argument/foreign-flag" if owner and not meant else "bad-argument/unknown-flag",
            flag.span,
            suggest=meant and f"--{meant}",
            certain=meant or owner,  # a newer release may have a flag unlike any that we know
            launcher=launcher,
            flag=flag.text,
            owner=owner,
        )


def flags_after_the_script(job: JobSpec) -> Problems:
    """Find a launcher's size flags among the script's arguments."""
    launch = job.launch
    if not launch.has_launcher or launch.is_module:
        return
    late = read_script_options(launch.script_words[1:])
    for name in _SIZE_FLAGS:
        is_missed = name not in launch.options and name in GRAMMARS[launch.launcher].names
        if name in late and is_missed and name not in job.code.replace("-", "_"):
            flag = late.flags[name]
            values = {"flag": flag.text, "launcher": launch.launcher}
            yield warning("bad-argument/after-script", flag.span, **values)


def unreadable_values(job: JobSpec) -> Problems:
    """Find counts, addresses and ports that are empty, not expanded or out of range."""
    options = job.launch.options
    for name, word in options.values.items() if job.launch.has_launcher else ():
        flag = options.flags[name].text if name in options.flags else name
        values, is_unexpanded = {"flag": flag, "value": repr(word.text)}, "$" in word.text
        if unset := unset_by_slurm(word, flag, job):
            yield unset
        elif PROBABLY_EMPTY in word.text:
            span = word.origin_of(PROBABLY_EMPTY)
            variable = span and span.text
            wording = "variable-probably-empty/in-flag"
            if job.scheduler != "Slurm":
                wording = "variable-probably-empty/not-provided"
            yield warning(wording, span, variable=variable, flag=flag, scheduler=job.scheduler)
        elif word.known is None or re.fullmatch(_VALUE_PATTERNS.get(name, "(?!)"), word.text):
            continue
        elif name in _VALUE_PATTERNS and (name in options.flags or "port" not in name):
            wording = {
                (False, False): "process-count-malformed/not-a-number",
                (False, True): "process-count-malformed/unexpanded",
                (True, False): "endpoint-malformed/port-not-a-number",
                (True, True): "endpoint-malformed/port-unexpanded",
            }["port" in name, is_unexpanded]
            yield error(wording, options.span(name), **values)
        elif name in ("master_addr", "main_process_ip", "rdzv_endpoint") and is_unexpanded:
            is_used = job.launch.nodes != 1
            yield error("endpoint-malformed/unexpanded", word.span, certain=is_used, **values)
    port = job.launch.rendezvous.port
    if port is not None and not 0 <= port < 2**16:
        yield error("endpoint-malformed/no-such-port", job.span_of("port"), port=port)


def no_script(job: JobSpec) -> Problems:
    """Find a launcher that has flags and nothing to start."""
    launch, options = job.launch, job.launch.options
    only_prints = "help" in options or "print_completion" in options
    if not launch.has_launcher or launch.script_words or not options.flags or only_prints:
        return
    if options.complete and all(word.known is not None for word in options.values.values()):
        yield error("bad-argument/no-script", launch.span, launcher=launch.launcher)


def variables(job: JobSpec) -> Problems:
    """Apply the rules on environment variables to what a rank will see."""
    may_be_one_host = job.has_other_launches and not job.allocation and not job.launch.wrappers
    return variable_problems(job.environment, None if may_be_one_host else job.launch.min_nodes)


def _needs_rendezvous(job: JobSpec) -> bool:
    """Whether it starts one launcher on each of several nodes, to meet through torchelastic."""
    launch = job.launch
    if launch.nodes is None and "nodes" in launch.words:
        return launch.runs_on_each_node and _srun_nodes(job) > 1
    return launch.runs_on_each_node and (launch.min_nodes or 0) > 1


def _srun_nodes(job: JobSpec) -> int:
    """How many nodes are known to run this very command."""
    return job.step.nodes.value if job.step and job.step.nodes else 1


def _is_one_command_for_all(job: JobSpec) -> bool:
    srun = job.launch.wrapper("srun")
    spans_job = srun is not None and not job.has_other_launches and "nodes" not in srun.options
    return _srun_nodes(job) > 1 or spans_job


def node_rank(job: JobSpec) -> Problems:
    """Find a static rendezvous in which the nodes do not take the ranks 0 to N-1, one each."""
    launch, word = job.launch, job.launch.words.get("node_rank")
    if not _needs_rendezvous(job) or launch.rendezvous.backend != "static":
        return
    is_accelerate = launch.launcher == "accelerate"
    flag = "machine_rank" if is_accelerate else "--node-rank"
    command = "accelerate launch --machine_rank" if is_accelerate else "torchrun --node-rank"
    rank, nodes, where = launch.node_rank, launch.nodes, job.span_of("node_rank") or launch.span
    values = {"flag": flag, "command": command, "rank": rank, "nodes": nodes}
    srun = job.starter
    is_left_to_config = is_accelerate and not word and not launch.config_source
    is_fixed = rank is not None or (word and BATCH_NODE_ID in word.text)
    if srun and srun.name != "srun" and is_fixed and _srun_nodes(job) > 1:
        values |= {"starter": job.starter_name, "own": _OWN_RANK[job.scheduler]}
        yield error("duplicate-node-rank/same-on-tasks", where, srun.span, **values)
    elif word and BATCH_NODE_ID in word.text and launch.wrapper("srun") and srun:
        span = word.origin_of(BATCH_NODE_ID)
        values["variable"] = span and span.text
        yield error("duplicate-node-rank/expanded-once", span, srun.span, **values)
    elif rank is not None and nodes and not 0 <= rank < nodes:
        values["last"] = nodes - 1
        spans, last = (where, job.span_of("nodes")), nodes - 1 if rank == nodes else None
        yield error("duplicate-node-rank/out-of-range", *spans, suggest=last, **values)
    elif job.scheduler != "Slurm":
        return
    elif (rank is not None or is_left_to_config) and srun and _is_one_command_for_all(job):
        wording = "duplicate-node-rank/same-on-all"
        if launch.accelerate and launch.accelerate.root.at("rdzv_backend") == "c10d":
            wording = "duplicate-node-rank/c10d-in-config"
        yield error(wording, where, srun.span, certain=rank is not None, **values)
    elif rank is not None and not word and not job.allocation and not is_accelerate:
        yield warning("duplicate-node-rank/missing", job.span_of("nodes"), **values)


def master_address(job: JobSpec) -> Problems:
    """Find a master address that does not lead the other nodes to node rank 0."""
    launch, word = job.launch, job.launch.words.get("host")
    if not _needs_rendezvous(job):
        return
    host, nodes, is_first = launch.rendezvous.host, job.span_of("nodes"), launch.node_rank == 0
    if "standalone" in launch.options:
        yield error("master-address-wrong/standalone", launch.options.span("standalone"), nodes)
    elif launch.launcher == "accelerate" and launch.options.lacks("main_process_ip"):
        # A config that gives no rank either leaves both to the command's flags.
        if not job.is_config_alone or "machine_rank" in launch.options:
            yield error("endpoint-malformed/no-main-process-ip", nodes)
    elif word and word.text == "":
        yield error("endpoint-malformed/empty-address", launch.span)
    elif word and PER_NODE in word.text and not (job.has_other_launches and is_first):
        yield error("master-address-wrong/own-hostname", word.origin_of(PER_NODE))
    elif host and is_loopback(host) and not (job.has_peers and is_first):
        wording = "master-address-wrong/loopback" if word else "master-address-wrong/default"
        is_wrong = not _may_be_the_master(job) and not _may_get_pet_variables(job)
        spans = (job.span_of("host"), nodes) if word else (nodes, launch.span)
        yield error(wording, *spans, certain=is_wrong, host=host)


def _may_be_the_master(job: JobSpec) -> bool:
    """Whether loopback may be right: on node 0, or where one host stands in for all nodes."""
    launch = job.launch
    is_first = launch.node_rank == 0 or launch.rendezvous.backend != "static"
    if launch.wrapper("srun") or _srun_nodes(job) > 1 or job.is_config_alone:
        return is_first and job.has_other_launches and not _is_one_command_for_all(job)
    return job.has_other_launches or (is_first and "host" in launch.words)


def _may_get_pet_variables(job: JobSpec) -> bool:
    """Whether a platform such as Kubeflow may set the address and the node rank through PET_*."""
    launch = job.launch
    is_in_script = bool(launch.span and launch.span.line)
    gives_neither = not {"host", "node_rank"} & launch.words.keys()
    return is_in_script and gives_neither and not job.allocation and not launch.wrapper("srun")


def master_addr_variable(job: JobSpec) -> Problems:
    """Find a loopback MASTER_ADDR that no launcher replaces, or that the script sets after it."""
    word = job.environment.get("MASTER_ADDR")
    in_script = bool(job.script and "MASTER_ADDR" in job.script.variables)
    if not word or (job.launch.min_nodes or 0) < 2 or not is_loopback(word.text):
        return
    if in_script or not job.launch.has_launcher:
        calls = job.calls_to("init_process_group")
        is_read = in_script and any(not {"init_method", "store"} & {*c.keywords} for c in calls)
        spans = word.span, job.span_of("nodes")
        yield error("master-address-wrong/variable", *spans, certain=is_read, host=word.text)


def settings_chosen_on_each_node(job: JobSpec) -> Problems:
    """Find a port or a rendezvous id that each node picks for itself."""
    launch = job.launch
    if not _needs_rendezvous(job):
        return
    if launch.rendezvous.port == 0 and "standalone" not in launch.options:
        yield error("endpoint-malformed/port-zero", job.span_of("port"), suggest=29500)
    is_run_on_each = not (job.has_other_launches or launch.wrapper(*MULTI_NODE_WRAPPERS))
    for key, wording in (
        ("id", "rendezvous-settings-differ/random-id"),
        ("port", "rendezvous-settings-differ/random-port"),
    ):
        word = launch.words.get(key)
        if word and PER_NODE in word.text:
            yield error(wording, word.origin_of(PER_NODE))
        elif word and RANDOM_VALUE in word.text and is_run_on_each:
            yield warning(wording, word.origin_of(RANDOM_VALUE))


def torchrun_counts(job: JobSpec) -> Problems:
    """Find counts of processes and nodes that torchrun refuses."""
    launch = job.launch
    if launch.launcher not in ("torchrun", "torch.distributed.launch"):
        return
    each, least, most = launch.processes_per_node, launch.min_nodes, launch.nodes
    if each is not None and each < 1:
        yield error("zero-processes-per-node/torchrun", job.span_of("processes"), count=each)
    if least is not None and most is not None and not 0 < least <= most:
        values = {"least": counted(least, "node"), "most": most}
        yield error("process-count-malformed/node-range", job.span_of("nodes"), **values)


def peer_problems(group: Sequence[JobSpec]) -> Problems:
    """Compare the launches of several nodes of one job with that of the lowest node rank."""
    first, *others = sorted(group, key=lambda job: job.launch.node_rank or 0)
    taken = {first.launch.node_rank: first}
    for job in others:
        rank, span = job.launch.node_rank, job.span_of("node_rank")
        if rank is not None and rank in taken and job.launch.rendezvous.backend == "static":
            free = next(each for each in range(len(group) + 1) if each not in taken)
            spans = span or job.span_of("nodes"), taken[rank].span_of("node_rank")
            values = {"rank": rank, "free": free}
            yield error("duplicate-node-rank/peers", *spans, suggest=span and free, **values)
        taken.setdefault(rank, job)
        yield from _differences(job, first)


def _differences(job: JobSpec, first: JobSpec) -> Problems:
    """Find the settings that all nodes must share, and in which these two differ."""
    here, there = job.launch, first.launch
    my_total, their_total = (each.options.number("num_processes") for each in (here, there))
    ours, theirs = here.rendezvous, there.rendezvous
    for key, wording, mine, other in (
        ("nodes", "node-count-differs/peers", here.nodes, there.nodes),
        ("processes", "rank-outside-world/peers", my_total, their_total),
        ("host", "master-address-wrong/peers", ours.host, theirs.host),
        ("port", "rendezvous-settings-differ/peer-port", ours.port, theirs.port),
        ("id", "rendezvous-settings-differ/peer-id", ours.id, theirs.id),
    ):
        if mine is None or other is None or mine == other:
            continue
        if key == "host" and there.node_rank == 0 and is_loopback(str(other)):
            continue  # the master may call itself localhost
        # A host has many names, and nodes may have unequal numbers of GPUs.
        are_addresses = all(re.fullmatch(r"(?!127|0)[\d.]+", str(each)) for each in (mine, other))
        is_wrong = are_addresses if key == "host" else key != "processes"
        span, values = job.span_of(key), {"mine": mine, "other": other}
        spans = span or here.span, first.span_of(key)
        yield error(wording, *spans, suggest=span and other, certain=is_wrong, **values)
    for name in _MUST_AGREE if here.launcher == there.launcher == "accelerate" else ():
        mine, other = here.options.text(name), there.options.text(name)
        if mine and other and mine != other:
            spans = here.options.span(name), there.options.span(name)
            values = {"key": name, "mine": mine, "other": other}
            yield warning("accelerate-settings-conflict/peers", *spans, **values)


RULES = (
    unknown_flags,
    flags_after_the_script,
    unreadable_values,
    no_script,
    variables,
    node_rank,
    master_address,
    master_addr_variable,
    settings_chosen_on_each_node,
    torchrun_counts,
)
