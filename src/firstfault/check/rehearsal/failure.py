"""A script's failure, and whether it is the job's own or comes from rehearsing it here."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from firstfault.check.rehearsal.doubts import Doubt
from firstfault.check.rehearsal.stage import GUARD, RankOutcome
from firstfault.launch.commands.options import word_set
from firstfault.model.report import Finding, Frame

_NO_GPU_CAUSES = word_set(
    """no-gpu-visible cuda-driver-init-failed driver-too-old driver-library-mismatch
    cuda-toolkit-missing gpu-lacks-feature more-gpus-requested-than-exist invalid-device-ordinal
    checkpoint-names-missing-gpu bitsandbytes-setup-failed backend-not-built"""
)
_OF_THIS_MACHINE = ("host-memory", "resource-limit", "external", "gpu-memory", "hardware")
_DRIVER = (
    r"lib(?:cu(?!rl)[a-z]*|nv|nccl|amdhip|rocm|ibverbs)[\w-]*\.so|nvidia-smi|rocm-smi|NVML|\bnvcc\b"
    r"|CUDA_HOME|active drivers|_C' has no attribute '_(?:cuda|nccl)|ProcessGroupNCCL"
)
_SCHEDULER = r"KeyError: '(?:SLURM|OMPI_|PMIX?_|MV2_|PBS_|LSB_|CUDA_VISIBLE_DEVICES)|\bscontrol\b"
_IMPORT = r"ModuleNotFoundError|ImportError|No module named"
_FILE = r"(?i)FileNotFound|NotADirectory|OSError|no such|not (?:found|exist)|existing|can't open"
# Mistakes in names, whatever words they hold: `args.gpus`, `--num-gpus`, `import flash_attn`.
_NAME = (
    r"(?:Syntax|Indentation|Tab|Name|ModuleNotFound)Error|ImportError: cannot import name"
    r"|No module named|unrecognized arguments|not used by the HfArgumentParser"
)
# What code raises when it has tested a value and does not like it.
_REFUSAL = (
    r"(?m)^(?:Assertion|Value|Runtime|ZeroDivision|Index|OS|Import)Error|^\w*Exception|^exit$"
)
_SIZE = r"(?i)world|rank|divi|modulo| % | // |device|process|node|task"


class ScriptFailure(NamedTuple):
    """How the script failed."""

    finding: Finding
    text: str  # its exceptions and its last words, with a line `exit` if it chose to leave
    frames: Sequence[Frame]  # of those exceptions
    code: str  # the user's line, after the `if` that leads to it

    def says(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.text))

    @property
    def is_of_arguments(self) -> bool:
        return self.finding.id in ("bad-argument", "local-rank-argument")

    @property
    def is_refusal(self) -> bool:
        return self.says(_REFUSAL) and not (self.says(_NAME) or self.is_of_arguments)


def excuses(failure: ScriptFailure, outcome: RankOutcome, doubts: Sequence[Doubt]) -> Iterator[str]:
    """The reasons why the failure comes from this machine or the rehearsal, and not the job."""
    if _lacks_gpu(failure, outcome):
        yield "it failed only for want of a GPU"
    if failure.finding.category in _OF_THIS_MACHINE or outcome.status == -signal.SIGKILL:
        yield "it met a limit of this machine"
    if failure.says(_SCHEDULER):
        yield "it needs something that only the scheduler provides"
    if failure.says("EOFError: EOF when reading a line|BdbQuit"):
        yield "it waits for input, and a rehearsal gives none"
    if failure.frames and GUARD in failure.frames[-1].file and not failure.says(" argument"):
        yield "the rehearsal does not suit this release of a library"
    for doubt in doubts:
        is_distinct = doubt.subject in ("path", "arguments") and doubt.name.strip("./0123456789")
        is_quoted = is_distinct and failure.says(rf"(?<![\w.-]){re.escape(doubt.name)}(?![\w.-])")
        if is_quoted and (doubt.subject == "arguments" or failure.says(_FILE)):
            yield f"it needs {doubt.what}, and {doubt.why}"


def _lacks_gpu(failure: ScriptFailure, outcome: RankOutcome) -> bool:
    if failure.finding.id in _NO_GPU_CAUSES or failure.says(_DRIVER):
        return True
    # A library that was told that there is no GPU may have left some of its names undefined.
    imported = [frame.file for frame in failure.frames if frame.function == "<module>"][-1:]
    was_denied = any(f"/{name}/" in file for name in outcome.texts("denied") for file in imported)
    if was_denied and failure.says("NameError|'NoneType'|AssertionError"):
        return True
    # A build of torch for CPUs shows through here, whatever we pretend.
    if re.search(r"\btorch\.version\.cuda\b|\bis_nccl_available\b|\bbackends\.cud", failure.code):
        return not failure.says(_NAME)
    if not failure.is_refusal or failure.finding.category == "data":
        return False
    if failure.finding.id == "bad-config-file":  # such as an override named `gpus`
        return False
    if outcome.first("looked-for-gpus") or re.match(r"\s*(?:if|assert) .*\bcuda\.", failure.code):
        return True
    is_of_values = failure.says(r"(?i)divisible|multiple of|not exist|invalid (?!device)")
    return failure.says(r"(?i)cuda|gpu|nccl|nvidia|accelerator device") and not is_of_values


def may_explain(doubt: Doubt, failure: ScriptFailure) -> bool:
    """Whether the job itself might get past this failure, if the doubt is borne out."""
    if doubt.subject == "python":
        return not failure.is_of_arguments
    if doubt.subject == "files":
        return failure.says(_FILE) or failure.says(f"{_IMPORT}|AssertionError")
    if doubt.subject == "arguments":
        return not failure.says(_NAME)
    if doubt.subject == "variable":
        return doubt.name in failure.text + failure.code
    is_of_sizes = failure.is_refusal and bool(re.search(_SIZE, failure.text + failure.code))
    return doubt.subject == "numbers" and is_of_sizes
