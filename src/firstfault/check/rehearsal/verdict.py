"""Say what a rehearsal shows: an error of the job's own, a gap, or a start-up that passed."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from firstfault import api
from firstfault.catalogue.loader import load
from firstfault.check.rehearsal.doubts import Doubt
from firstfault.check.rehearsal.rank import FirstRank
from firstfault.check.rehearsal.stage import GOALS, MOST_OUTPUT, STOPS, GuardEvent, RankOutcome
from firstfault.check.results import Results, passed, skipped
from firstfault.decoding import decode
from firstfault.launch.commands.options import word_set
from firstfault.model.frames import innermost_user_frame
from firstfault.model.observations import Observations, Watch
from firstfault.model.report import QUOTE_LIMIT, Evidence, Finding, Frame

_NO_GPU_CAUSES = word_set(
    """no-gpu-visible cuda-driver-init-failed driver-too-old driver-library-mismatch
    cuda-toolkit-missing gpu-lacks-feature more-gpus-requested-than-exist invalid-device-ordinal
    checkpoint-names-missing-gpu bitsandbytes-setup-failed backend-not-built"""
)
_DRIVER = re.compile(
    r"lib(?:cu[a-z]*|nv|nccl|amdhip|rocm|ibverbs)[\w-]*\.so|nvidia-smi|rocm-smi|NVML|\bnvcc\b"
    r"|CUDA_HOME|active drivers|_C' has no attribute '_(?:cuda|nccl)|ProcessGroupNCCL"
)
_GPU_WORDS = re.compile(r"(?i)cuda|gpu|nccl|nvidia|accelerator device|device_count")
# Mistakes in names, whatever words they hold: `args.gpus`, `--num-gpus`, `import flash_attn`.
_OF_NAMES = re.compile(
    r"(?:Syntax|Indentation|Tab|Name|ModuleNotFound)Error|ImportError: cannot import name"
    r"|No module named|unrecognized arguments|not used by the HfArgumentParser"
)
_OF_FILES = re.compile(r"(?i)FileNotFound|NotADirectory|OSError|no such|not (?:found|exist)|exists")
_OF_NUMBERS = re.compile(
    r"(?:Assertion|Value|Runtime|ZeroDivision|Index)Error|Misconfig|SystemExit"
)
_SIZE_WORDS = re.compile(r"(?i)world|size|rank|divi|modulo| % | // |device|process|node|task")
_OF_THE_NODE = re.compile(
    r"KeyError: '(?:SLURM|OMPI_|PMIX?_|MV2_|PBS_|LSB_|CUDA_VISIBLE_DEVICES)|'scontrol'|scontrol: "
)
_THIS_MACHINES = ("host-memory", "resource-limit", "external", "gpu-memory", "hardware")


def judge(rank: FirstRank, outcome: RankOutcome, timeout: float) -> Results:
    """The results of one rehearsal."""
    doubts = list(rank.doubts)
    if outcome.first("counted") and not rank.is_gpu_count_known:
        why = f"the launch does not give it, so the script was told {rank.gpus}"
        doubts.append(Doubt("numbers", "the number of GPUs", why))
    results = Results(skipped=rank.skipped)
    if stop := outcome.first(*STOPS):
        results = _stopped(rank, stop, timeout) + results
    elif outcome.status is None:
        is_flood = outcome.log.stat().st_size > MOST_OUTPUT
        why = f"it printed over {MOST_OUTPUT >> 20} MB" if is_flood else _too_slow(timeout)
        results = skipped(f"the rest of {rank.name}", why) + results
    elif not outcome.events:
        results = (
            skipped(rank.name, f"its Python did not start: {_last_line(outcome).text}") + results
        )
    elif outcome.status == 0:
        why = "it ended with status 0 before it joined a group or asked for a device"
        last = _last_line(outcome).text
        results = skipped(rank.name, f"{why}; it last printed: {last}" if last else why) + results
    else:
        results = _failed(rank, outcome, doubts) + results
    for words in outcome.texts("left-over"):
        results += skipped(f"the arguments `{words}`", "the parser left them to the script")
    if outcome.first("pretended", "counted"):
        results += skipped("the GPUs", "the script was told that it has them, and none was tried")
    for doubt in doubts:
        if doubt.subject not in ("path", "variable"):
            results += skipped(doubt.what, doubt.why)
    return results


def _stopped(rank: FirstRank, stop: GuardEvent, timeout: float) -> Results:
    frame = _user_frame(stop.frames)
    place = f"{_shown(frame, rank).file}:{frame.line}" if frame else None
    at = f", at {place}" if place else ""
    rest = f"everything from {place} on" if place else f"the rest of {rank.name}"
    if stop.kind in GOALS:
        reached = passed("rehearsal", f"{rank.name} starts without an error, and {stop.what}{at}")
        return reached + skipped(rest, "a rehearsal ends there")
    if stop.kind == "timeout":
        return skipped(rest, _too_slow(timeout))
    return skipped(rest, f"it was about to {stop.what}, which a rehearsal does not allow")


def _too_slow(timeout: float) -> str:
    return f"it had not joined a group or asked for a device after {timeout:g} s; raise --timeout"


def _failed(rank: FirstRank, outcome: RankOutcome, doubts: Sequence[Doubt]) -> Results:
    own = [each for each in outcome.events if each.pid == outcome.events[0].pid]
    last = max((at for at, each in enumerate(own) if each.kind == "exception"), default=len(own))
    chain = [each for each in own[last:] if each.kind in ("exception", "cause")]
    leaving = next((each for each in reversed(own) if each.kind == "exit"), None)
    finding = _diagnosed(rank, outcome, chain, leaving)
    # argparse exits as it handles an exception of its own, which says less than its message.
    texts = [each.what for each in chain] + [finding.evidence[0].text]
    if leaving and not chain and finding.id != "bad-argument":
        texts.append("SystemExit")
    text = "\n".join(texts)
    said = finding.evidence[0].text
    at = finding.location
    rest = f"everything from {at.file}:{at.line} on" if at else rank.name
    if reason := next(_reasons_of_ours(finding, text, chain, outcome, doubts), None):
        return skipped(rest, f"{reason}: {said}")
    code = _code_before(finding.location)
    if finding.category == "network" or any(_may_explain(d, finding, text, code) for d in doubts):
        return Results(findings=(replace(finding, severity="warning", confidence="likely"),))
    return Results(findings=(finding,))


def _diagnosed(
    rank: FirstRank, outcome: RankOutcome, chain: Sequence[GuardEvent], leaving: GuardEvent | None
) -> Finding:
    """explain's cause for the script's output, as an error with a place in the user's code."""
    watch = Observations(watch=Watch(ended=True, exit_code=outcome.status))
    cause = api.explain([outcome.log], observations=watch).cause
    if cause is None or not cause.evidence or cause.category == "unknown":
        last = _last_line(outcome)
        said = last.text or (chain[0].what if chain else f"it exited with {outcome.status}")
        values = {"code": outcome.status, "script": rank.name}
        quote = last._replace(text=said[:QUOTE_LIMIT])
        cause = load()["exit-without-reason"].finding(
            values, variant="rehearsal", evidence=[quote], confidence="confirmed"
        )
    stacks = [each.frames for each in (*chain[:1], leaving) if each]
    stacks.insert(0, (cause.location,) if cause.location else ())
    location = next(filter(None, map(_user_frame, stacks)), None)
    quotes = [each._replace(file=f"output of {rank.name}") for each in cause.evidence]
    location = _shown(location, rank) if location else rank.launched_at
    if location:
        linecache.checkcache(location.file)
        source = linecache.getline(location.file, location.line).strip()
        quotes[1:1] = [Evidence(location.file, location.line, source[:QUOTE_LIMIT])] * bool(source)
    return replace(cause, severity="error", location=location, evidence=tuple(quotes), ranks=())


def _reasons_of_ours(
    finding: Finding,
    text: str,
    chain: Sequence[GuardEvent],
    outcome: RankOutcome,
    doubts: Sequence[Doubt],
) -> Iterator[str]:
    """Why the failure comes from this machine or from the rehearsal, and not from the job."""
    if _lacks_gpu(finding, text, chain, outcome):
        yield "it failed only for want of a GPU"
    if finding.category in _THIS_MACHINES or outcome.status == -9:
        yield "it met a limit of this machine"
    if _OF_THE_NODE.search(text):
        yield "it needs something that only the scheduler provides"
    if re.search(r"EOFError: EOF when reading a line|BdbQuit", text):
        yield "it waits for input, and a rehearsal gives none"
    if any("_firstfault_guard" in frame.file for each in chain for frame in each.frames[-1:]):
        yield "the rehearsal does not suit this release of a library"
    for doubt in doubts:
        name = re.escape(doubt.stand_in)
        is_quoted = doubt.stand_in.strip("./") and re.search(rf"(?<![\w.-]){name}(?![\w.-])", text)
        if (is_quoted and doubt.subject == "path" and _OF_FILES.search(text)) or (
            is_quoted and doubt.subject == "arguments" and not name.isdecimal()
        ):
            yield f"it needs {doubt.what}, and {doubt.why}"


def _lacks_gpu(
    finding: Finding, text: str, chain: Sequence[GuardEvent], outcome: RankOutcome
) -> bool:
    if finding.id in _NO_GPU_CAUSES or _DRIVER.search(text):
        return True
    frames = [frame for each in chain for frame in each.frames]
    # A library that was told that there is no GPU may leave any of its names undefined.
    importing = [frame.file for frame in frames if frame.function == "<module>"]
    is_denied = any(
        f"/{name}/" in file for name in outcome.texts("denied") for file in importing[-1:]
    )
    if is_denied and not re.search(r"ModuleNotFoundError|ImportError|SyntaxError", text):
        return True
    if _OF_NAMES.search(text) or finding.id == "bad-argument" or finding.category == "data":
        return False
    code = _code_before(finding.location)
    if re.search(r"\btorch\.version\.cuda\b|\bis_nccl_available\b|\bbackends\.cud", code):
        return True
    is_refusal = bool(
        _OF_NUMBERS.search(text) or re.match(r"(?:OSError|Exception|ImportError)", text)
    )
    if is_refusal and outcome.first("looked-for-gpus"):
        return True
    if re.search(r"(?i)divisible|multiple of|invalid (?!device)", text):
        return False
    return is_refusal and bool(_GPU_WORDS.search(text) or ".cuda." in code)


def _may_explain(doubt: Doubt, finding: Finding, text: str, code: str) -> bool:
    """Whether the job itself might get past this failure, if the doubt is borne out."""
    is_of_files = bool(_OF_FILES.search(text)) or finding.id == "script-not-found"
    is_of_imports = bool(re.search("ModuleNotFoundError|ImportError|No module named", text))
    if doubt.subject == "python":
        return finding.id != "bad-argument"
    if doubt.subject == "files":
        return is_of_files or is_of_imports or "AssertionError" in text
    if doubt.subject == "arguments":
        return not _OF_NAMES.search(text)
    if doubt.subject == "variable":
        return doubt.stand_in in text + code
    is_refusal = bool(_OF_NUMBERS.search(text)) and not _OF_NAMES.search(text)
    return doubt.subject == "numbers" and is_refusal and bool(_SIZE_WORDS.search(text + code))


def _code_before(frame: Frame | None) -> str:
    """The frame's line and the one before it, which may be the `if` of a `raise`."""
    if frame is None:
        return ""
    before, line = (linecache.getline(frame.file, frame.line - back) for back in (1, 0))
    return before + line if before.rstrip().endswith(":") else line


def _last_line(outcome: RankOutcome) -> Evidence:
    lines = decode(outcome.log.read_bytes()).rstrip().split("\n")
    text, before = lines[-1].strip()[:QUOTE_LIMIT], (line[:QUOTE_LIMIT] for line in lines[-4:-1])
    return Evidence(str(outcome.log), len(lines) if text else None, text, before=tuple(before))


def _user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame in a file of the user's. A dataclass's `__init__` is in `<string>`."""
    return innermost_user_frame([each for each in frames if not each.file.startswith("<")])


def _shown(frame: Frame, rank: FirstRank) -> Frame:
    """The frame, with its file as seen from our own folder."""
    path = (rank.folder / frame.file).resolve()
    shown = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return frame._replace(file=str(shown))
