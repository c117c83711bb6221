"""Recognises configs and scripts: as whole files, and pasted inside a log or a post.

`explain` asks this of every input, so the module imports no parser of ours.
"""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from firstfault.decoding import decode

FileKind = Literal["accelerate", "deepspeed", "hostfile", "shell", "python", "manifest"]

SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".slrm", ".sub", ".job", ".pbs", ".lsf")
YAML_SUFFIXES = (".yaml", ".yml")
JSON_SUFFIXES = (".json", ".hjson")
LAUNCH_SUFFIXES = (".py", *SHELL_SUFFIXES, *YAML_SUFFIXES, *JSON_SUFFIXES)
# Patterns are compiled on first use: most inputs are logs, and never get that far.
_ACCELERATE = (
    r"(?m)^ ?(?:compute_environment|distributed_type|num_machines|machine_rank|main_process_ip)"
    r" *:"
)
_ACCELERATE_JSON = r'(?m)(?:^ {0,4}|\A\s*\{[^{]*)"(?:compute_environment|distributed_type)"\s*:'
_DEEPSPEED = r"""["']?(?:zero_optimization|train_(?:micro_)?batch_size(?:_per_gpu)?)["']?\s*:"""
_KUBERNETES = (
    r"""(?m)^(?:  |- )?kind: *["']?(?:\w*Job|JobSet|Pod|StatefulSet|\w*TrainingRuntime)\b"""
)
_SKYPILOT = r"(?ms)\A(?=.*^run: *[^\s#])(?=.*^(?:resources|num_nodes|setup|envs|workdir):)"
_SHEBANG = r"\s*#!.*\b(?:ba|da|z|k)?sh\b"
# Cheap signs that a paste is worth searching for blocks.
_LAUNCH_TEXT = (
    "distributed_type",
    "distributed\\_type",
    "num_machines",
    '"zero_optimization"',
    '"train_batch_size"',
    '"train_micro_batch_size_per_gpu"',
    "#SBATCH",
    "torchrun -",
    "torchrun \\",
    "-m torch.distributed.",
    "accelerate launch",
    "deepspeed -",
)
_PYTHON_TEXT = (
    "Accelerator(",
    "TrainingArguments(",
    "init_process_group(",
    "deepspeed.initialize(",
)
MOST_BLOCKS, LONGEST_BLOCK, MOST_TRIES = 12, 1000, 60
_YAML_LINE = r" {0,8}(?:[a-z][a-z0-9_]*:(?: .*)?|#.*)"
_COMMAND = (
    r"\s*(?:[A-Z_]+=\S* +)*(?:srun .*)?(?:\S*/)?"
    r"(?:torchrun|accelerate launch|deepspeed|python[\d.]* -m torch\.distributed\.\w+) +[-\\]"
)
_PROMPT = r"^(?:\+{1,3}|[$%!]|(?:\(\S+\) )?\[?[\w.-]+@[^$#]{1,120}[$#]) ?"
_PYTHON_START = r"(?:import \w|from [\w.]+ import |def \w+\(|class \w+[(:]|[A-Za-z_][\w, ]* = \S)"


def kind_of(name: str, text: str) -> FileKind | None:
    """What a file is, by its name and the start of its text. It need not be well formed."""
    base = name.replace("\\", "/").rpartition("/")[2].lower()
    if base.endswith(".py"):
        return "python"
    if base.endswith(SHELL_SUFFIXES):
        return "shell"
    if base.endswith(YAML_SUFFIXES):
        return "accelerate" if re.search(_ACCELERATE, text) else _manifest_kind(text)
    if base.endswith(JSON_SUFFIXES):
        return _json_kind(text)
    if base.endswith((".log", ".out", ".err")):
        return None
    if re.match(_SHEBANG, text) or text.startswith(("#SBATCH", "#PBS ", "#BSUB ")):
        return "shell"
    if re.match(r"#!.*\bpython", text):
        return "python"
    if re.search(r"hostfile[\w-]*(?:\.txt)?$", base) or re.match(
        r"(?:#.*\n|\n)*[\w.-]+[ \t]+slots=\d+[ \t]*(?:\n|\Z)", text
    ):
        return "hostfile"
    return None


def kind_of_text(text: str) -> FileKind | None:
    """What a file is by its text alone, for a name that says nothing: `config.txt`."""
    if text.lstrip().startswith("{"):
        has_sections = re.search(r'"(?:fp16|bf16|amp)"\s*:\s*\{', text)
        return _json_kind(text) or ("deepspeed" if has_sections else None)
    is_yaml = re.match(r"(?:[ \t]*(?:#.*|---)?\n)*\w+:", text)
    if is_yaml and re.search(rf"{_ACCELERATE}|^num_processes:", text):
        return "accelerate"
    if is_yaml and _manifest_kind(text):
        return "manifest"
    if re.match(r"(?:[ \t]*(?:#.*)?\n)*(?:import \w|from [\w.]+ import )", text):
        return "python"
    starts = r"\s*(?:export )?(?:[A-Z_]+=|torchrun |accelerate launch |deepspeed |srun |python)"
    return "shell" if re.match(starts, text) else None


def _manifest_kind(text: str) -> FileKind | None:
    return "manifest" if re.search(_KUBERNETES, text) or re.match(_SKYPILOT, text) else None


def _json_kind(text: str) -> FileKind | None:
    if re.search(_ACCELERATE_JSON, text):
        return "accelerate"
    # JSON lines and container records are logs, whatever they quote.
    is_log = re.search(r'\}\s*\n\s*\{|"(?:log|message|msg)"\s*:', text)
    return "deepspeed" if not is_log and re.search(_DEEPSPEED, text) else None


def is_launch_file(name: str, head: bytes) -> bool:
    """Whether a file that starts with `head` is a config or a script, and so not a log."""
    text = decode(head).replace("\r\n", "\n")
    kind = kind_of(name, text)
    if kind == "manifest":  # what kubectl prints of a job says how it ended
        return False
    # A log that starts with the job's script, or with its hosts, is still a log.
    by_name = name.lower().endswith(LAUNCH_SUFFIXES)
    return kind is not None and (by_name or not re.search(r"Traceback|Error|error:|NCCL ", text))


def may_hold_launch_text(text: str) -> bool:
    """Whether a log or a post may have a config, a command or a script pasted in it."""
    if any(mark in text for mark in _LAUNCH_TEXT):
        return True
    # A traceback quotes such calls too, but only a script has code at the margin.
    is_mentioned = any(mark in text for mark in _PYTHON_TEXT)
    return is_mentioned and bool(re.search(r"\n(?:import \w|from \S+ import|def |\w+ = \w)", text))


class PastedBlock(NamedTuple):
    """A config, script or command inside a paste. `first_row` counts from 0."""

    kind: FileKind
    first_row: int
    text: str


def find_pasted_blocks(text: str) -> list[PastedBlock]:
    """The distinct blocks of a log or a post that can be linted, in their order."""
    lines = [_without_forum_markup(line) for line in text.split("\n")]
    finders = (_yaml_blocks, _json_blocks, _shell_blocks, _python_blocks)
    blocks = [block for find in finders for block in find(lines)]
    distinct = {(block.kind, block.text): block for block in reversed(blocks)}
    return sorted(distinct.values(), key=lambda block: block.first_row)[:MOST_BLOCKS]


def _without_forum_markup(line: str) -> str:
    """The line without the escaped underscores and trailing spaces that forums add."""
    return "" if len(line) > 4000 else line.replace("\\_", "_").rstrip()


def _yaml_blocks(lines: Sequence[str]) -> Iterator[PastedBlock]:
    """Each run of YAML lines around a key that only accelerate's config has."""
    end = 0
    for row, line in enumerate(lines):
        if row < end or not re.match(r" {0,8}(?:distributed_type|num_machines):", line):
            continue
        start, end = row, row + 1
        while start and re.fullmatch(_YAML_LINE, lines[start - 1]):
            start -= 1
        while end < len(lines) and re.fullmatch(_YAML_LINE, lines[end]):
            end += 1
        margin = len(line) - len(line.lstrip())
        block = [each.removeprefix(" " * margin) for each in lines[start:end]]
        if end - start >= 3:
            yield PastedBlock("accelerate", start, "\n".join(block))


def _json_blocks(lines: Sequence[str]) -> Iterator[PastedBlock]:
    """Each JSON object that starts on a line of its own and has a key of DeepSpeed's."""
    starts = [row for row, line in enumerate(lines) if line.strip() == "{"]
    for row in starts[:MOST_TRIES]:
        text = "\n".join(lines[row : row + LONGEST_BLOCK]).lstrip()
        try:
            value, end = json.JSONDecoder().raw_decode(text)
        except (ValueError, RecursionError):
            continue
        if "zero_optimization" in value or "train_micro_batch_size_per_gpu" in value:
            yield PastedBlock("deepspeed", row, text[:end])


def _shell_blocks(lines: Sequence[str]) -> Iterator[PastedBlock]:
    """Each launch command, from the start of its script if that is pasted above it."""
    start, end = None, 0
    for row, line in enumerate(lines):
        if row < end:
            continue
        if re.match(r"#!.*sh\b", line) or (start is None and line.startswith("#SBATCH")):
            start = row
        is_mentioned = "torch" in line or "accelerate" in line or "deepspeed" in line
        if not is_mentioned or not re.match(_COMMAND, command := re.sub(_PROMPT, "", line)):
            continue
        end = row + 1
        while end < len(lines) and lines[end - 1].endswith("\\"):
            end += 1
        first = start if start is not None and row - start < 200 else row
        yield PastedBlock(
            "shell", first, "\n".join([*lines[first:row], command, *lines[row + 1 : end]])
        )
        start = None


def _python_blocks(lines: Sequence[str]) -> Iterator[PastedBlock]:
    """Each stretch that starts like code, parses, and makes a distributed call."""
    signs = [row for row, line in enumerate(lines) if any(mark in line for mark in _PYTHON_TEXT)]
    row, tries = 0, MOST_TRIES
    while signs and row <= signs[-1] and tries > 0:
        sign = next(each for each in signs if each >= row)
        end = min(row + LONGEST_BLOCK, len(lines))
        if not re.match(_PYTHON_START, lines[row]):
            end = row
        while end > sign and tries > 0:
            tries -= 1
            wrong = _first_wrong_line("\n".join(lines[row:end]))
            if wrong is None:
                yield PastedBlock("python", row, "\n".join(lines[row:end]))
                row = end - 1
                break
            end = min(end - 1, row + wrong - 1)
        row += 1


def _first_wrong_line(code: str) -> int | None:
    """The number of the first line that Python cannot parse, if any."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ast.parse(code)
    except SyntaxError as error:
        return error.lineno or 1
    except (ValueError, MemoryError, RecursionError):
        return 1
    return None
