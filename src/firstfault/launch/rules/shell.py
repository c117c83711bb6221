"""Rules for a job script as a whole: its syntax, its #SBATCH lines and its limits."""

from __future__ import annotations

import re

from firstfault.launch.commands.slurm import SBATCH
from firstfault.launch.commands.wrappers import program_name
from firstfault.launch.rules.files import absent_script
from firstfault.launch.rules.problem import Problems, closest_name, error, warning
from firstfault.launch.shell.batch import BatchScript
from firstfault.launch.shell.syntax import bare_placeholder, bash_syntax_error, find_in_code
from firstfault.launch.shell.tracer import ShellTrace
from firstfault.launch.text import SourceText, Span, Word

_NUMBERS = ("nodes", "ntasks", "ntasks_per_node", "cpus_per_task", "gpus_per_node", "time", "mem")
_ENOUGH_LOCKED_KB = 1 << 20
_OPERAND = r"(?:\$\w+|\$\{\w+\}|\d+)"
_TEST_START, _TEST_END = r"(?:^ *|\b(?:if|elif|while) +)", r" *(?:;|&&|\|\||\n\s*then\b)"
# What `bash -n` accepts, and bash refuses once it gets there.
_SLIPS = {
    "shell-syntax-error/substitution": r"(?<!\$)(\$\{[A-Za-z_]\w*\.\w[^\s}]*\})",
    "shell-syntax-error/arithmetic": rf"(\$\( *{_OPERAND}(?: +[-+*/] +{_OPERAND})+ *\))",
    "shell-syntax-error/bracket": rf"{_TEST_START}"
    rf"(\[ [^][\n;&|]*[^][\s]\]|\[\[?[$\w!-][^][\n;&|]* \]\]?){_TEST_END}",
}


def trace_problems(trace: ShellTrace) -> Problems:
    """Find the problems of the scripts that `trace` followed, whatever they launch."""
    for source in dict.fromkeys(trace.scripts):
        is_other_shell = re.match(r"#!.*\b(?:zsh|t?csh|fish|ksh)", source.text)
        if place := bare_placeholder(source):
            yield error("shell-syntax-error/placeholder", place, placeholder=place.text)
        elif not is_other_shell and (found := bash_syntax_error(source)):
            yield error("shell-syntax-error/bash", found[0], message=found[1])
        elif not is_other_shell:
            yield from _slips(source)
    for batch in trace.batches:
        # Warnings only: a copy on another machine often differs in just these ways.
        if batch.source.had_dos_line_ends:
            yield warning("not-executable/dos-line-ends", batch.source.line_span(0))
        elif not batch.source.text.startswith("#!"):
            yield warning("not-executable/no-shebang", batch.source.line_span(0))
        yield from _directives(batch)
    yield from _broken_continuations(trace)
    for word, surroundings in trace.unfound:
        yield from absent_script(word, surroundings)
    for words in trace.commands if trace.launches else ():
        yield from _locked_memory(words)


def _slips(source: SourceText) -> Problems:
    """Warnings only: the line may never be reached, and most scripts go on after it."""
    for wording, pattern in _SLIPS.items():
        if place := find_in_code(pattern, source):
            yield warning(wording, place, text=place.text)


def _directives(batch: BatchScript) -> Problems:
    if batch.ignored:
        yield warning("sbatch-directive-ignored/too-late", *batch.ignored[:3], batch.first_command)
    for name, word in batch.request.values.items():
        has_variable = re.search(r"\$[{(\w]", word.text)
        if has_variable and name in _NUMBERS:
            yield error("slurm-request-refused/variable", word.span, value=word.text)
        elif has_variable:
            yield warning("sbatch-directive-ignored/variable", word.span, value=word.text)
    unknown = "slurm-request-refused/unknown-flag"
    for flag in batch.request.unknown:
        # A site's plugins add options of their own, so only a near miss is reported.
        meant = closest_name(flag.text.lstrip("-").replace("-", "_"), SBATCH.valued, 0.88)
        if meant and flag.text.startswith("--"):
            # --cpus-per-node is refused, but was not meant as --gpus-per-node.
            right = f"--{meant.replace('_', '-')}" if meant[0] == flag.text[2] else None
            yield error(unknown, flag.span, suggest=right, flag=flag.text)
    for flag in batch.request.flags.values():
        if "_" in flag.text:
            yield error(unknown, flag.span, suggest=flag.text.replace("_", "-"), flag=flag.text)


def _broken_continuations(trace: ShellTrace) -> Problems:
    for command in trace.launch_texts:
        found = re.search(r"(?<!\\)\\[ \t]\Z", command.text)
        if span := command.origins[found.start()] if found else None:
            line = span.whole_line
            rest = Span(line.source, span.start, line.end)
            lost = " ".join(line.source.line_span(line.row + 1).text.split()[:1])
            # With no line to lose, it only passes a stray space, which some scripts allow.
            wording = "broken-line-continuation/trailing-space"
            yield error(wording, rest, suggest="\\", certain=lost, option=lost)
    for option, after in trace.stray_options:
        end = after.origins[-1]
        if end and not after.text.endswith(("\\ ", "\\\t")):
            yield warning("broken-line-continuation/cut", end, option.span, option=option.text)


def _locked_memory(words: list[Word]) -> Problems:
    texts = [word.text for word in words]
    if texts[0] == "ulimit" and len(words) == 3 and "l" in texts[1]:
        limit = words[2].number
        if limit is not None and limit < _ENOUGH_LOCKED_KB:
            yield warning("memlock-limit/ulimit", words[2].span, suggest="unlimited", limit=limit)
    elif program_name(words[0]) in ("docker", "podman"):
        device = next((word for word in words if "/dev/infiniband" in word.text), None)
        is_raised = re.search("memlock|IPC_LOCK|--privileged", " ".join(texts))
        if device and not is_raised and not any(word.starts_unknown for word in words):
            yield warning("memlock-limit/container", device.span)
