"""What a PBS or LSF job asks for, and what mpiexec, pbsdsh, blaunch and jsrun start inside it.

This follows qsub(1) and pbsdsh(1) of OpenPBS and Torque, and IBM's pages on bsub and blaunch.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from firstfault.launch.commands.launch import Wrapper
from firstfault.launch.commands.options import OptionGrammar, ParsedOptions, read_options, word_set
from firstfault.launch.commands.slurm import LocatedCount, SrunStep, count
from firstfault.launch.text import PROBABLY_EMPTY, SourceText, Span, Word

REPLICAS = "replicas"  # the wrapper of a command that Kubernetes or SkyPilot runs on each node
TASK_STARTERS = ("mpirun", "pbsdsh", "blaunch", "jsrun")
# What those set in each task, and so not in the batch shell.
TASK_RANKS = word_set(
    """OMPI_COMM_WORLD_RANK PMI_RANK PMIX_RANK PALS_RANKID PALS_NODEID JSM_NAMESPACE_RANK
    LSF_PM_TASKID"""
)
_LINE_COUNT = re.compile(  # with no white space
    r"wc-l<\$PBS_NODEFILE|echo\$SKYPILOT_NODE_IPS\|wc-[lw]"
    r"|(?:cat|sort|sort-u|uniq)<?\$PBS_NODEFILE(?:\|(?:sort|sort-u|uniq))*\|wc-l"
)
_JSRUN_SHORT = """n=nrs r=rs_per_host a=tasks_per_rs g=gpu_per_rs c=cpu_per_rs p=np b=bind
    d=launch_distribution l=latency_priority E=env"""
_JSRUN_ALIASES = dict(pair.split("=") for pair in _JSRUN_SHORT.split())
_GRAMMARS = {
    "jsrun": OptionGrammar(
        frozenset((*_JSRUN_ALIASES.values(), "smpiargs")), frozenset(), _JSRUN_ALIASES
    ),
    "pbsdsh": OptionGrammar(frozenset(), word_set("unique other"), {"u": "unique", "v": "other"}),
    "blaunch": OptionGrammar(frozenset(), word_set("other"), {"n": "other"}),
}


@dataclass
class Request(ParsedOptions):
    """What a job asks another scheduler for, under the names of sbatch's flags."""

    scheduler: str = ""
    ignored: list[Span] = field(default_factory=list)  # late directives, then the first command
    directives: list[Word] = field(default_factory=list)  # those that size the job
    default_shm: Span | None = None  # a container that has no volume at /dev/shm

    def put(self, name: str, value: LocatedCount | None) -> None:
        if value:
            self.values[name] = Word.of(str(value.value), value.span)


def read_request(source: SourceText) -> Request | None:
    """The request in a script's #PBS or #BSUB lines, if it has some."""
    for prefix, scheduler, read in (("#PBS ", "PBS", _read_pbs), ("#BSUB ", "LSF", _read_lsf)):
        request, first_command, lines = Request(scheduler=scheduler), None, []
        for line in _lines_before_heredoc(source) if prefix in source.text else ():
            if not line.text.startswith(prefix):
                is_command = line.text.strip()[:1] not in ("", "#")
                first_command = first_command or (line if is_command else None)
            elif not first_command:
                end = re.search(r"\s#|$", line.text)
                lines.append(Word.at(line).cut(len(prefix), end.start() if end else None))
            elif scheduler == "PBS":
                request.ignored.append(line)
            else:  # whether bsub still reads it is not documented
                request.complete = False
        if lines or request.ignored:
            request.ignored += filter(None, [first_command] if request.ignored else [])
            read(request, lines if request.complete else [])
            return request
    return None


def _lines_before_heredoc(source: SourceText) -> Iterator[Span]:
    """The lines up to where the script may start to write another script."""
    for line in source.lines():
        yield line
        if re.match(r"""[^#]*(?:<<|["']#!/)""", line.text):
            return


def _number(lines: Sequence[Word], pattern: str) -> LocatedCount | None:
    """The number that follows the last match of `pattern`."""
    for line in reversed(lines):
        if found := re.search(rf"""{pattern}([1-9]\d{{0,5}})(?![^\s:,/\]"'])""", line.text):
            return LocatedCount(int(found[1]), line.cut(*found.span(1)).span)
    return None


def _times(first: LocatedCount | None, second: LocatedCount | None) -> LocatedCount | None:
    return LocatedCount(first.value * second.value, first.span) if first and second else None


def _per(total: LocatedCount | None, parts: LocatedCount | None) -> LocatedCount | None:
    if total and parts and total.value % parts.value == 0:
        return LocatedCount(total.value // parts.value, total.span)
    return None


def _read_pbs(request: Request, lines: Sequence[Word]) -> None:
    """Read `-l select=2:ngpus=4:mpiprocs=4`, or Torque's `-l nodes=2:ppn=4:gpus=4`."""
    request.directives = [line for line in lines if re.search(r"\b(?:select|nodes)=", line.text)]
    chunk, text = request.directives[-1:], " ".join(line.text for line in lines)
    if not chunk or "+" in chunk[0].text:
        return
    nodes, gpus = _number(chunk, r"\b(?:select|nodes)="), _number(chunk, ":n?gpus=")
    slots = _number(chunk, ":(?:mpiprocs|ppn)=")
    if re.search(r"place=\S*pack", text):
        gpus, slots = _times(gpus, nodes), _times(slots or LocatedCount(1, None), nodes)
        nodes = nodes and nodes._replace(value=1)
    elif nodes and nodes.value > 1 and gpus and gpus.value == 1 and "scatter" not in text:
        return  # a chunk for each GPU, and any number of them may share a host
    request.put("nodes", nodes)
    request.put("gpus_per_node", gpus)
    request.put("ntasks_per_node", slots)


def _read_lsf(request: Request, lines: Sequence[Word]) -> None:
    """Read `-n 8 -R span[ptile=4] -gpu num=4`, or `-nnodes 2`."""
    request.directives = [line for line in lines if re.match(r" *-n(?:nodes)? ", line.text)]
    tasks = _number(lines, r"(?<!\S)-n +(?!\d+,)")
    slots = tasks if _number(lines, r"span\[hosts=") else _number(lines, r"ptile=(?!\d+,)")
    gpus = _number(lines, r"-gpu .*\bnum=")
    if any("/task" in line.text for line in lines):
        gpus = _times(gpus, slots)
    request.put("nodes", _number(lines, "-nnodes +") or _per(tasks, slots))
    request.put("gpus_per_node", gpus)
    request.put("ntasks_per_node", slots)


def batch_variables(request: Request, script: str) -> dict[str, Word]:
    """The variables of the batch shell whose values are known, or that nothing sets there."""
    nodes, slots = count(request, "nodes"), count(request, "ntasks_per_node")
    total = _times(nodes, slots)
    if request.scheduler == "LSF":
        values = {"LSB_DJOB_NUMPROC": total}
    elif any("nodes=" in line.text for line in request.directives):
        values = {"PBS_NUM_NODES": nodes, "PBS_NUM_PPN": slots, "PBS_NP": total}  # Torque's
    else:
        values = {}
    # sbatch reads these directives too, so a script that calls Slurm may run under it.
    is_slurm = re.search(r"\b(?:srun|sbatch)\b", script)
    unset = TASK_RANKS.union(() if is_slurm else re.findall(r"\bSLURM_\w+", script))
    known = {name: Word.of(str(each.value)) for name, each in values.items() if each}
    return dict.fromkeys(unset, Word.of(PROBABLY_EMPTY)) | known


def counted_lines(command: str, request: ParsedOptions | None) -> int | None:
    """The output of a command that counts the lines of the job's list of nodes, if it is one."""
    found = _LINE_COUNT.fullmatch(re.sub(r"""[\s"{}]""", "", command))
    if not found or not isinstance(request, Request) or not (nodes := count(request, "nodes")):
        return None
    slots = count(request, "ntasks_per_node")
    is_each_once = "uniq" in found[0] or "sort-u" in found[0] or not slots
    return nodes.value * (slots.value if slots and not is_each_once else 1)


def starter_options(name: str, words: Sequence[Word]) -> ParsedOptions:
    """The flags of pbsdsh, blaunch or jsrun. One that may choose hosts makes them incomplete."""
    if name not in _GRAMMARS:
        return ParsedOptions()
    options, rest = read_options(words, _GRAMMARS[name])
    options.complete &= not rest
    return options


def step_in(request: Request, starter: Wrapper) -> SrunStep:
    """What `starter` starts in a job with this request."""
    options, gpus = starter.options, count(request, "gpus_per_node")
    held, slots = count(request, "nodes"), count(request, "ntasks_per_node")
    one = LocatedCount(1, None)
    if not options.complete:
        return SrunStep(None, None, gpus, None)
    if starter.name == REPLICAS:
        return SrunStep(count(options, "nodes"), one, gpus, None)
    if starter.name == "jsrun":
        sets, per_set = count(options, "rs_per_host"), count(options, "gpu_per_rs")
        sets = sets or (_per(count(options, "nrs"), held) if options.lacks("rs_per_host") else None)
        nodes = _per(count(options, "nrs"), sets) if "nrs" in options else held
        tasks = (
            count(options, "tasks_per_rs") if {"tasks_per_rs", "np"} & {*options.values} else one
        )
        return SrunStep(nodes, _times(sets, tasks), _times(per_set, sets), None)
    if starter.name != "mpirun":  # a task for each slot
        default = one if request.scheduler == "PBS" else None
        return SrunStep(held, one if "unique" in options else slots or default, gpus, None)
    total, each = count(options, "ntasks"), count(options, "ntasks_per_node")
    if "ntasks_per_node" in options:
        nodes = _per(total, each) if "ntasks" in options else None if "hosts" in options else held
        return SrunStep(nodes, each, gpus, None)
    # How fewer tasks than slots are placed differs from one MPI to the next.
    every_slot = _times(slots or (one if request.scheduler == "PBS" else None), held)
    fills = total and every_slot and total.value == every_slot.value
    if (fills or (slots and "ntasks" not in options)) and not options.values.keys() - {"ntasks"}:
        return SrunStep(held, slots or one, gpus, None)
    return SrunStep(None, None, gpus, None)
