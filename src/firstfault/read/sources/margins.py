"""What a pager, grep, tail or a CI server adds to a log that it shows.

A margin stands before nearly every line, which tells it from a message that only begins alike.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from itertools import pairwise

from firstfault.read import names
from firstfault.read.sources.lines import FILLER

_TIME = rb"\d\d:\d\d:\d\d"
_UTC = rb"\d{4}-\d\d-\d\dT" + _TIME + rb"(?:\.\d{1,9})?Z"
_LOG_FILE = rb"[^\s:\[(]{1,300}?\.(?:log|out|err|txt|[oe]\d{1,12})"
# `number` must rise from line to line, `file` gives the speaker, and `stamp` stays.
_MARGINS = (
    rb"(?=[ \d]{6}\t) *(?P<number>\d+)\t",  # cat -n, nl
    rb"(?=[ \d]{6}\d(?: |$)) +(?P<number>\d+)(?: |$)",  # less -N
    rb"(?P<number>\d{1,9}) (?=\d{4}-\d\d-\d\d " + _TIME + rb")",  # wandb's page of logs
    _TIME + rb"(?:  | *$)",  # Jenkins
    rb"(?P<number>\d{1,9})[:-](?!\d\d[:-]\d\d)",  # grep -n, and its lines of context
    rb"(?P<file>" + _LOG_FILE + rb")[:-](?P<line>\d{1,9})[:-]",  # grep -n on several files
    rb"(?P<file>" + _LOG_FILE + rb")[:-]",
    rb"[^\t\n]{1,200}\t[^\t\n]{1,200}\t(?:\xef\xbb\xbf)?(?P<stamp>" + _UTC + rb" )",  # gh run view
    rb"(?P<stamp>" + _UTC + rb" )\d\d[OE](?:[ +]|$)",  # GitLab
    rb"\[(?P<stamp>" + _UTC + rb")\](?= )",  # Jenkins' pipelines
    rb"[A-Z][a-z]{2} [ \d]\d " + _TIME + rb"(?: |$)",  # ts
)
_ANY_MARGIN = re.compile(b"(?m)" + re.sub(rb"\?P<\w+>", b"?:", b"|".join(_MARGINS)))
# It begins like a margin of `ts`, but names the host, which the log's reader wants.
_JOURNAL = rb"[A-Z][a-z]{2} [ \d]\d \S+ [\w.-]+ [\w.@/-]+(?:\[\d+\])?: "
_SAMPLE, _FEWEST_LINES = 4096, 3
_HEADER = rb"(?m)^==> (.{1,1000}) <==$"


def margin_remover(first_piece: bytes) -> Callable[[bytes], bytes] | None:
    """What takes the margin off each piece of a log that begins so, if it has one."""
    # Not the first line, as a paste may open with a question.
    probe = first_piece.rfind(b"\n", 0, min(len(first_piece), _SAMPLE) // 2) + 1
    if not _ANY_MARGIN.match(first_piece, probe):
        return None
    lines = [line for line in first_piece[:_SAMPLE].split(b"\n") if line not in (b"", b"--")]
    if 2 * sum(bool(re.match(_JOURNAL, line)) for line in lines) > len(lines):
        return None
    for margin in _MARGINS:
        pattern = re.compile(rb"(?m)^" + margin)
        if _is_margin(list(filter(None, map(pattern.match, lines))), len(lines)):
            return lambda piece: pattern.sub(_replacement, piece)
    return None


def _is_margin(found: list[re.Match[bytes]], lines: int) -> bool:
    if len(found) < max(_FEWEST_LINES, 0.7 * lines):
        return False
    parts = found[0].re.groupindex
    # A task of `srun -l` looks like grep's line number, but a space always follows its colon.
    is_srun = all(each.string[each.end() - 1 : each.end() + 1] in (b": ", b":") for each in found)
    if is_srun and ("number" in parts or "line" in parts):
        return False
    return "number" not in parts or all(
        int(above["number"]) < int(below["number"]) for above, below in pairwise(found)
    )


def _replacement(margin: re.Match[bytes]) -> bytes:
    parts = margin.groupdict()
    return _label(parts["file"]) if "file" in parts else parts.get("stamp", b"")


def label_tailed_files(text: bytes) -> bytes:
    """`head` and `tail` print each file under its name, which may tell whose output it is."""
    if b" <==\n" not in text:
        return text
    above, *parts = re.split(_HEADER, text)
    labelled = [above]
    for file, content in zip(parts[::2], parts[1::2], strict=True):
        labelled += [FILLER, re.sub(rb"(?<=[\r\n])(?=[^\r\n])", _label(file), content)]
    return b"".join(labelled)


@lru_cache(maxsize=64)
def _label(file: bytes) -> bytes:
    """The file's owner, as a prefix that the log's reader knows."""
    owner, _ = names.describe(file.decode(errors="replace"))
    if owner.rank is not None:
        return b"[rank %d] " % owner.rank
    if owner.local_rank is not None:
        return b"[default%d]:" % owner.local_rank
    return b"" if owner.task is None else b"%d: " % owner.task
