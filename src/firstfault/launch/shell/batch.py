"""A batch script's #SBATCH lines, and the variables that Slurm sets for them."""

from __future__ import annotations

import re
from typing import NamedTuple

from firstfault.launch.commands.options import ParsedOptions, read_options
from firstfault.launch.commands.slurm import SBATCH, SET_BY_FLAG, count, read_step
from firstfault.launch.shell.syntax import parse
from firstfault.launch.text import PROBABLY_EMPTY, SourceText, Span, Word

_ARGUMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s#])+|#.*""")


class BatchScript(NamedTuple):
    """A script's #SBATCH lines, as sbatch(1) reads them."""

    source: SourceText
    request: ParsedOptions
    ignored: list[Span]  # directives that come too late
    first_command: Span | None


def read_batch(source: SourceText) -> BatchScript | None:
    """The script's #SBATCH lines, or None if it has none."""
    if not re.search(r"(?m)^#SBATCH\b", source.text):
        return None
    request, ignored = ParsedOptions(), []
    first_command = None
    tree = parse(source.text)
    for line in source.lines():
        if not line.text.startswith("#SBATCH"):
            is_command = line.text.strip()[:1] not in ("", "#")
            first_command = first_command or (line if is_command else None)
        elif not first_command:
            _add_directive(request, Word.at(line).cut(len("#SBATCH")))
        # In a here-document or a string, it belongs to a job script that this one writes.
        elif (node := tree.descendant_for_byte_range(line.start, line.start + 1)) and (
            node.type == "comment"
        ):
            ignored.append(line)
    has_directives = request.values or request.unknown or ignored
    return BatchScript(source, request, ignored, first_command) if has_directives else None


def _add_directive(request: ParsedOptions, line: Word) -> None:
    words = [
        _unquoted(line.cut(*found.span()))
        for found in _ARGUMENT.finditer(line.text)
        if not found[0].startswith("#")
    ]
    options, rest = read_options(words, SBATCH)
    if any(word.text in ("hetjob", "packjob") for word in rest):
        request.complete = False
    request.values |= options.values
    request.flags |= options.flags
    request.unknown += options.unknown


def _unquoted(word: Word) -> Word:
    parts = re.finditer(r"""[^"']+""", word.text)
    return Word.joined(word.cut(*part.span()) for part in parts)


def job_variables(request: ParsedOptions) -> dict[str, Word]:
    """What Slurm sets in the batch shell, as far as the request tells."""
    step = read_step(request, ParsedOptions())
    asked_tasks = count(request, "ntasks")
    values: dict[str, object] = {
        "SLURM_NNODES": step.nodes and step.nodes.value,
        "SLURM_JOB_NUM_NODES": step.nodes and step.nodes.value,
        "SLURM_NTASKS_PER_NODE": request.text("ntasks_per_node"),
        "SLURM_CPUS_PER_TASK": request.text("cpus_per_task"),
        "SLURM_GPUS_PER_NODE": request.text("gpus_per_node"),
    }
    if asked_tasks or "ntasks_per_node" in request:
        values["SLURM_NTASKS"] = asked_tasks.value if asked_tasks else step.tasks
    if step.gpus_per_node and "exclusive" not in request:
        values["SLURM_GPUS_ON_NODE"] = step.gpus_per_node.value
    asked = {*request.values, *("cpus_per_task" for flag in request.values if "tres" in flag)}
    values |= {name: PROBABLY_EMPTY for name, flag in SET_BY_FLAG.items() if flag not in asked}
    known = values.items() if request.complete else ()
    return {name: Word.of(str(value)) for name, value in known if value and "$" not in str(value)}
