"""Rules that compare a launch with what its job asks Slurm for."""

from __future__ import annotations

import re

from firstfault.launch.commands.launch import SINGLE_PROCESS_ENGINES
from firstfault.launch.commands.schedulers import REPLICAS
from firstfault.launch.commands.slurm import JOB_VARIABLES, SET_BY_FLAG, count
from firstfault.launch.commands.wrappers import MULTI_NODE_WRAPPERS
from firstfault.launch.job import JobSpec
from firstfault.launch.python.libraries import is_lightning_trainer
from firstfault.launch.rules.problem import LintProblem, Problems, error, note, warning
from firstfault.launch.text import BATCH_NODE_ID, PROBABLY_EMPTY, Word, slip_of
from firstfault.model.words import counted

_COUNTS = (
    "nodes",
    "ntasks",
    "ntasks_per_node",
    "cpus_per_task",
    "gpus",
    "gpus_per_node",
    "gpus_per_task",
)


def launcher_outside_srun(job: JobSpec) -> Problems:
    """Find a launcher that the batch script starts itself, and so on the first node only."""
    launch, nodes = job.launch, count(job.allocation, "nodes")
    is_on_other_nodes = launch.wrapper(*MULTI_NODE_WRAPPERS) or job.has_other_launches
    if not nodes or not launch.runs_on_each_node or is_on_other_nodes:
        return
    wanted, spans = launch.min_nodes or 0, (launch.span, nodes.span)
    is_idle = not job.is_auxiliary and (launch.nodes == 1 or job.span_of("nodes"))
    if job.scheduler != "Slurm" and nodes.value > 1 and (wanted > 1 or is_idle):
        values = {"scheduler": job.scheduler, "nodes": nodes.value}
        yield error("launcher-not-under-srun/other-scheduler", *spans, certain=wanted > 1, **values)
    elif wanted > 1 and nodes.value > 1:
        yield error("launcher-not-under-srun/waits", *spans, others=wanted - 1)
    elif wanted > 1:
        # With a node rank from outside, it may be one of several jobs that meet.
        rank = launch.words.get("node_rank")
        if rank is None or rank.text in ("0", BATCH_NODE_ID):
            spans = job.span_of("nodes"), nodes.span
            yield error("node-count-differs/one-node-job", *spans, suggest=1, wanted=wanted)
    elif nodes.value > 1 and is_idle:
        yield warning("launcher-not-under-srun/idle-nodes", *spans, nodes=nodes.value)


def launchers_per_node(job: JobSpec) -> Problems:
    """Find an srun that starts several launchers on each node."""
    launch, step = job.launch, job.step
    tasks = step.tasks_per_node if step else None
    if not step or not tasks or tasks.value < 2 or not launch.has_launcher:
        return
    # One launcher for each task is odd, but works if they are counted as nodes.
    if launch.engine in SINGLE_PROCESS_ENGINES or (launch.nodes and launch.nodes == step.tasks):
        return
    if launch.nodes is None and launch.processes_per_node == 1:
        return
    span = tasks.span
    is_per_node = span and "per-node" in span.whole_line.text and span.text.isdigit()
    ranks = tasks.value * (launch.processes_per_node or 1)
    lacks_gpus = step.gpus_per_node is not None and ranks > step.gpus_per_node.value
    yield error(
        "several-launchers-per-node/tasks"
        if job.starter_name == "srun"
        else "several-launchers-per-node/slots",
        span,
        launch.span,
        suggest=1 if is_per_node else None,
        certain=(launch.nodes or 0) > 1 or "port" in launch.words or lacks_gpus,
        tasks=tasks.value,
        starter=job.starter_name,
        launcher=launch.launcher,
    )


def node_count(job: JobSpec) -> Problems:
    """Find launchers that expect more or fewer nodes than srun starts."""
    launch, step = job.launch, job.step
    if not step or not step.nodes or not launch.runs_on_each_node:
        return
    started = None if job.has_other_launches or step.tasks != step.nodes.value else step.nodes
    if launch.wrapper(REPLICAS):  # the job's other replicas count too
        started = count(job.allocation, "nodes")
    if not started or launch.nodes is None or launch.min_nodes is None:
        return
    nodes, span = started.value, job.span_of("nodes")
    if launch.min_nodes > nodes:
        values = {"wanted": launch.min_nodes, "nodes": nodes, "starter": job.starter_name}
        yield error("node-count-differs/too-few", span, started.span, suggest=nodes, **values)
    elif launch.nodes < nodes:
        yield error(
            "node-count-differs/too-many",
            span or launch.span,
            started.span,
            suggest=span and nodes,
            starter=job.starter_name,
            certain=launch.rendezvous.backend == "static" and launch.nodes > 1,
            wanted=counted(launch.nodes, "node"),
            nodes=nodes,
        )


def step_larger_than_job(job: JobSpec) -> Problems:
    """Find an srun that asks for more nodes than the job has."""
    srun, held = job.launch.wrapper("srun"), count(job.allocation, "nodes")
    asked = count(srun.options, "nodes") if srun else None
    if held and asked and asked.value > held.value and job.allocation and job.allocation.complete:
        spans, values = (asked.span, held.span), {"asked": asked.value, "held": held.value}
        yield error("slurm-request-refused/step-too-large", *spans, suggest=held.value, **values)


def unset_by_slurm(value: Word, flag: str, job: JobSpec) -> LintProblem | None:
    """The problem of a flag whose value is a variable that Slurm does not set for this job."""
    span = value.origin_of(PROBABLY_EMPTY)
    name = span.text.strip("${}") if span and job.scheduler == "Slurm" else ""
    if not span or not name.startswith("SLURM_") or f"{name}=" in span.source.text:
        return None
    if name not in SET_BY_FLAG:
        meant = slip_of(name, JOB_VARIABLES) or ""
        right, values = span.text.replace(name, meant), {"variable": name, "meant": meant}
        return error("variable-probably-empty/misspelt", span, suggest=right, flag=flag, **values)
    request = f"--{SET_BY_FLAG[name].replace('_', '-')}"
    # The script's own instructions may give the flag on sbatch's command line.
    is_given = re.search(rf"sbatch .*{request}\b", span.source.text)
    values = {"variable": name, "flag": flag, "request": request}
    return None if is_given else error("variable-probably-empty/not-requested", span, **values)


def srun_values(job: JobSpec) -> Problems:
    """Find a count among srun's flags that is empty or is no number."""
    srun = job.launch.wrapper("srun")
    for name in _COUNTS if srun else ():
        if not srun or not (word := srun.options.get(name)):
            continue
        flag = srun.options.flags[name]
        if unset := unset_by_slurm(word, flag.text, job):
            yield unset
        elif word.known is not None and not re.match(r"\d|[\w.-]+:\d", word.text):
            values = {"flag": flag.text, "value": repr(word.text)}
            yield error("slurm-request-refused/not-a-number", flag.span, word.span, **values)


def lightning(job: JobSpec) -> Problems:
    """Find a Lightning Trainer whose `devices` or `num_nodes` differ from Slurm's."""
    step, request = job.step, job.allocation
    if not step or not request or job.launch.launcher != "python" or job.scheduler != "Slurm":
        return
    tasks = step.tasks_per_node if "ntasks_per_node" in request else None
    for call in filter(is_lightning_trainer, job.calls):
        if "plugins" in call.keywords or not call.complete:
            continue
        is_checked = call.surely_runs and (step.tasks or 0) > 1
        for wording, keyword, default, held in (
            ("lightning-slurm-mismatch/devices", "devices", ..., tasks),
            ("lightning-slurm-mismatch/num-nodes", "num_nodes", 1, step.nodes),
        ):
            value = call.constant(keyword, default)
            if held and type(value) is int and value > 0 and value != held.value:
                spans = call.span_of(keyword), held.span
                yield error(wording, *spans, certain=is_checked, value=value, held=held.value)


def _has_ranks(job: JobSpec) -> bool:
    """Whether it is a distributed job, and no helper step or set of independent tasks."""
    joins = job.calls_to("init_process_group", "init_distributed", "Accelerator", "Trainer")
    return job.launch.has_launcher or bool(joins) or "MASTER_ADDR" in job.launch.environment


def tasks_outlive_a_failure(job: JobSpec) -> Problems:
    """Find an srun of several tasks without `--kill-on-bad-exit`."""
    srun, tasks = job.launch.wrapper("srun"), job.step.tasks if job.step else None
    if not srun or (tasks or 0) < 2 or "SLURM_KILL_BAD_EXIT" in job.launch.environment:
        return
    if _has_ranks(job) and srun.options.lacks("kill_on_bad_exit") and "wait" not in srun.options:
        better = "srun --kill-on-bad-exit=1"
        yield note("srun-leaves-tasks-running/no-flag", srun.span, suggest=better)


def cpus_not_inherited(job: JobSpec) -> Problems:
    """Find `--cpus-per-task` that is given to sbatch and not to srun."""
    srun, cpus = job.launch.wrapper("srun"), count(job.allocation, "cpus_per_task")
    if "SRUN_CPUS_PER_TASK" in job.launch.environment:
        return
    if srun and cpus and cpus.value > 1 and _has_ranks(job) and srun.options.lacks("cpus_per_task"):
        better = "srun --cpus-per-task=$SLURM_CPUS_PER_TASK"
        yield note("srun-cpus-not-inherited/no-flag", srun.span, cpus.span, suggest=better)


RULES = (
    launcher_outside_srun,
    launchers_per_node,
    node_count,
    step_larger_than_job,
    srun_values,
    lightning,
    tasks_outlive_a_failure,
    cpus_not_inherited,
)
