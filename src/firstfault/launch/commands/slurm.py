"""The flags of srun and sbatch, and what they ask for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from firstfault.launch.commands.options import OptionGrammar, ParsedOptions, word_set
from firstfault.launch.text import Span, Word

_VALUED = """account acctg_freq array batch bb bbf begin chdir cluster_constraint clusters comment
    constraint container container_id core_spec cores_per_socket cpu_bind cpu_freq cpus_per_gpu
    cpus_per_task deadline delay_boot dependency distribution epilog error exclude export
    export_file extra extra_node_info gid gpu_bind gpu_freq gpus gpus_per_node gpus_per_socket
    gpus_per_task gres gres_flags het_group hint input job_name jobid kill_on_invalid_dep licenses
    mail_type mail_user mcs_label mem mem_bind mem_per_cpu mem_per_gpu mincpus mpi msg_timeout
    network nodefile nodelist nodes ntasks ntasks_per_core ntasks_per_gpu ntasks_per_node
    ntasks_per_socket open_mode output partition power prefer priority profile prolog qos relative
    reservation segment signal slurmd_debug sockets_per_node switches task_epilog task_prolog
    thread_spec threads threads_per_core time time_min tmp tres_bind tres_per_task uid wait
    wait_all_nodes wckey wrap container_image container_mounts container_name container_workdir
    container_env container_save environment bcast_exclude ntasks_per_tres"""
_SWITCHES = """bcast compress contiguous disable_status exact exclusive get_user_env help hold
    ignore_pbs immediate kill_on_bad_exit label multi_prog nice no_allocate no_kill no_requeue
    overcommit overlap oversubscribe parsable preserve_env propagate pty quiet quit_on_interrupt
    reboot requeue spread_job test_only unbuffered use_min_nodes verbose whole x11
    container_mount_home no_container_mount_home container_remap_root no_container_remap_root
    container_writable container_readonly container_entrypoint no_container_entrypoint
    resv_ports send_libs usage version"""
_SHORT = """A=account a=array B=extra_node_info b=begin C=constraint c=cpus_per_task D=chdir
    d=dependency E=preserve_env e=error F=nodefile G=gpus H=hold h=help I=immediate i=input
    J=job_name K=kill_on_bad_exit k=no_kill L=licenses l=label M=clusters m=distribution N=nodes
    n=ntasks O=overcommit o=output p=partition Q=quiet q=qos r=relative S=core_spec
    s=oversubscribe T=threads t=time u=unbuffered v=verbose W=wait w=nodelist X=disable_status
    x=exclude Z=no_allocate tasks_per_node=ntasks_per_node cluster=clusters"""
SRUN = OptionGrammar(
    word_set(_VALUED),
    word_set(_SWITCHES),
    {short: name for short, _, name in (pair.partition("=") for pair in _SHORT.split())},
    is_slurms=True,
)
SBATCH = SRUN._replace(valued=SRUN.valued - {"wait"}, switches=SRUN.switches | {"wait"})
# sbatch(1) sets each of these variables only for a job that asks with that flag.
SET_BY_FLAG = {
    name: name.partition("_")[2].lower()
    for name in word_set(
        """SLURM_CPUS_PER_TASK SLURM_CPUS_PER_GPU SLURM_GPUS SLURM_GPUS_PER_NODE
        SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_NODE"""
    )
}
# Those that launch commands use. No other variable of Slurm's is one slip away from any of them.
JOB_VARIABLES = word_set(
    """SLURM_NNODES SLURM_JOB_NUM_NODES SLURM_NODEID SLURM_PROCID SLURM_LOCALID SLURM_GPUS_ON_NODE
    SLURM_CPUS_ON_NODE SLURM_NTASKS_PER_NODE SLURM_TASKS_PER_NODE SLURM_GPUS_PER_NODE
    SLURM_CPUS_PER_TASK SLURM_GPUS_PER_TASK SLURM_NTASKS SLURM_NPROCS"""
)
_GPU_REQUESTS = frozenset(("gpus", "gpus_per_node", "gpus_per_task", "gres"))
_SIZE_VARIABLES = {
    "nodes": "SLURM_JOB_NUM_NODES",
    "ntasks": "SLURM_NTASKS",
    "ntasks_per_node": "SLURM_NTASKS_PER_NODE",
}
_GPU_COUNT = re.compile(r"(?:[\w.-]+:)?(\d{1,6})")
_GPU_GRES = re.compile(r"(?:gres[:/])?gpu(?::[\w.-]*[a-zA-Z][\w.-]*)?(?::(\d{1,6}))?")


class LocatedCount(NamedTuple):
    """A number of nodes, tasks or GPUs, and where it was written."""

    value: int
    span: Span | None


class SrunStep(NamedTuple):
    """What one srun starts. None is unknown."""

    nodes: LocatedCount | None
    tasks_per_node: LocatedCount | None
    gpus_per_node: LocatedCount | None
    gpus_per_task: LocatedCount | None

    @property
    def tasks(self) -> int | None:
        if self.nodes and self.tasks_per_node:
            return self.nodes.value * self.tasks_per_node.value
        return None


def count(options: ParsedOptions | None, name: str) -> LocatedCount | None:
    """The value of a flag, if it is known and is one positive number."""
    word = options.get(name) if options else None
    if word is None:
        return None
    least, most = word.partition("-")  # --nodes=2-2
    exact = least.number if most is None or most.number == least.number else None
    return LocatedCount(exact, word.span) if exact and exact > 0 else None


def step_of(
    srun: ParsedOptions, allocation: ParsedOptions | None, environment: Mapping[str, Word]
) -> SrunStep:
    """What an srun starts, with the job's size from SLURM_* variables where a script sets them."""
    sizes = {name: environment[key] for name, key in _SIZE_VARIABLES.items() if key in environment}
    if allocation is None:
        return read_step(ParsedOptions(sizes, complete=False), srun)
    own = {name: word for name, word in sizes.items() if word.span}
    return read_step(ParsedOptions(allocation.values | own, complete=allocation.complete), srun)


def read_step(allocation: ParsedOptions, srun: ParsedOptions) -> SrunStep:
    """What an srun with these flags starts, given the allocation that it inherits the rest from."""
    replaced = _GPU_REQUESTS if _GPU_REQUESTS & srun.values.keys() else frozenset()
    inherited = {name: word for name, word in allocation.values.items() if name not in replaced}
    both = ParsedOptions(inherited | srun.values)
    nodes, tasks = count(both, "nodes"), count(both, "ntasks")
    each = count(both, "ntasks_per_node")
    if not srun.complete or ("nodelist" in srun and "nodes" not in srun):
        return SrunStep(None, None, None, None)
    gpus_per_task = count(both, "gpus_per_task")
    gpus = _gpus_per_node(both, count(allocation, "nodes") or nodes)
    if "ntasks" in both and ("ntasks" in srun or "ntasks_per_node" not in both):
        if tasks and (tasks.value == 1 or (nodes and tasks.value < nodes.value)):
            nodes = tasks
        even = tasks and nodes and tasks.value % nodes.value == 0
        each = (
            LocatedCount(tasks.value // nodes.value, tasks.span)
            if even and tasks and nodes
            else None
        )
    elif "ntasks_per_node" in both:
        if "nodes" not in both and tasks and each:
            nodes = LocatedCount(-(-tasks.value // each.value), tasks.span)
    elif allocation.complete and not {"ntasks_per_gpu", "gpus_per_task"} & both.values.keys():
        each = LocatedCount(1, None)
    if not gpus and gpus_per_task and each:
        gpus = LocatedCount(gpus_per_task.value * each.value, gpus_per_task.span)
    return SrunStep(nodes, each, gpus, gpus_per_task)


def _gpus_per_node(options: ParsedOptions, nodes: LocatedCount | None) -> LocatedCount | None:
    """The GPUs on each node, from `--gpus-per-node`, `--gres` or `--gpus`."""
    if found := _GPU_COUNT.fullmatch(options.text("gpus_per_node") or ""):
        return LocatedCount(int(found[1]), options.span("gpus_per_node"))
    requests = [_GPU_GRES.fullmatch(part) for part in (options.text("gres") or "").split(",")]
    if any(requests):
        return LocatedCount(
            sum(int(found[1] or 1) for found in requests if found), options.span("gres")
        )
    found = _GPU_COUNT.fullmatch(options.text("gpus") or "")
    if found and nodes and int(found[1]) % nodes.value == 0:
        return LocatedCount(int(found[1]) // nodes.value, options.span("gpus"))
    return None
