"""Splitting a line that a paste made of many, by the ways in which log lines begin."""

import re
from collections.abc import Iterator

_DATE = rb"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d{1,9})?"
_LEVEL = rb"(?:DEBUG|INFO|WARNING|WARN|ERROR|CRITICAL)"
# What stands before a message. Several may stack, and they stay with it.
_PREFIX = b"|".join((
    rb"\[(?:rank|default)\d+\]:",
    rb"\[\d+,\d+\]<std(?:out|err)>:",
    rb"std(?:out|err):",
    rb"\[pod/[^\s\]]{1,300}\]",
    rb"\([\w.]{1,80} pid=\d+[^()]{0,60}\)",
    rb"[IWEF]\d{4} \d\d:\d\d:\d\d\.\d+ +\d+ \S{1,300}:\d+\]",
    rb"\[[IWEF](?:\d{3,4} [\d:.]{8,20})? [\w.]{1,80}:\d+\]",
    rb"\[" + _DATE + rb"\](?: \[" + _LEVEL + rb"\])?",
    rb"\[" + _LEVEL + rb"\] " + _DATE,
    _LEVEL + rb" \d\d-\d\d \d\d:\d\d:\d\d \[?[\w./]{1,80}:\d+\]",
    _DATE + rb"(?:Z|(?= (?:- |\| |\[|" + _LEVEL + rb")))",
))  # fmt: skip
_FRAME = rb'File "[^"]{1,1000}", line \d+'
_MESSAGE = b"|".join((
    _FRAME,
    rb"(?:Original )?Traceback \(most recent call last\):",
    rb"During handling of the above exception, ",
    rb"The above exception was the direct cause ",
    rb"-- Process \d+ terminated with ",
    rb"Fatal Python error: ",
    rb"(?:Current thread|Thread) 0x[0-9a-f]+ \(most",
    rb"[\w.-]{1,255}:\d+:\d+ \[\d+\] ",
    rb"NCCL version \d[\d.]+\+",
    rb"Last error:",
    rb"frame #\d+: ",
    rb"Exception raised from ",
    rb"terminate called ",
    rb"what\(\): ",
    _LEVEL + rb":[\w.]{1,100}:",
    rb"(?:srun|slurmstepd[\w.-]{0,64}): ",
    rb"/\S{1,400}\.py:\d+: \w*Warning: ",
    rb'\{"name": "torchelastic',
    rb"Setting OMP_NUM_THREADS ",
    # torchrun's closing summary
    rb"(?:={20,}|-{20,}|\*{20,})(?!\S)",
    rb"\S{1,400} FAILED(?= +[-=#]|$)",
    rb"(?:Other )?Failures:",
    rb"<NO_OTHER_FAILURES>",
    rb"Root Cause(?: \(first observed failure\))?:",
    rb"\[\d+\]:(?= +time)",
    rb"time *: \d{4}-\d\d-\d\d_",
    rb"host +: ",
    rb"rank *: \d+ \(local_rank: ",
    rb"exitcode *: -?\d+ \(pid: ",
    rb"error_file: ",
    rb"traceback : (?:Traceback \(most recent call last\):)?",
    rb'msg: "',
))  # fmt: skip
_PREFIXES = rb"(?:(?:" + _PREFIX + rb") *){1,6}"
# An `srun -l` label is too common a shape to count without a known start after it.
_START = rb"(?<![^ ])(?:\d{1,5}: +)?(?:%b(?:%b)?|%b)" % (_PREFIXES, _MESSAGE, _MESSAGE)
_LINE_START = rb" *(?:\d{1,5}: +)?(?:%b|%b|[\w.]{1,200}(?:Error|Exception): )" % (_PREFIX, _MESSAGE)
_EXCEPTION = (
    rb"(?<=[^\s:\]-]) +(?<!Caught )(?<!except )(?<!raise )(?<!with )"
    rb"(?=[\w.]{0,200}"
    rb"(?:(?:Error|Exception|Exit)(?::(?: |$)|$)|KeyboardInterrupt\b|StopIteration\b))"
)
# Signs of a joined line. Each opens with a literal, which `re` finds quickly. Two processes that
# write at once can put two messages on a line, but with no space between them, and seldom three.
_SIGNS = (
    rb'", line \d+,? in(?: [\w.<>]+)? +[^\r\n]{0,400}?(?: File "[^" ]+", line \d+,? in |Error: )',
    rb" NCCL [IW][NA][FR][ON] [^\r\n]{0,1000}? \S{1,255}:\d+:\d+ \[\d+\] [^\r\n]{0,1000}? NCCL ",
    rb"frame #\d+: [^\r\n]{0,2000} frame #\d+: ",
    rb" \[rank\d+\]:[^\r\n]{10,2000}? \[rank\d+\]:[^\r\n]{10,2000}? \[rank\d+\]:",
    rb"Traceback \(most recent call last\): +(?:\S+ +)?File ",
    rb"' +what\(\): ",
    rb"\(pid: \d+\) +(?:\S+ +)?error_file: ",
    rb" srun: error: [^\r\n]{0,1000}? (?:srun|slurmstepd): ",
)
_FEW_LINES = 5
_LINE_END = re.compile(rb"[\r\n]")


def split_joined_lines(text: bytes) -> bytes:
    if text.count(b"\n") < _FEW_LINES:
        return re.sub(rb"[^\r\n]{100,}", _split_if_several, text)
    signs = sorted(match.start() for sign in _SIGNS for match in re.finditer(sign, text))
    parts = []
    done = 0
    for position in signs:
        if position >= done:
            start = max(done, *(text.rfind(end, done, position) + 1 for end in (b"\n", b"\r")))
            line_end = _LINE_END.search(text, position)
            end = line_end.start() if line_end else len(text)
            parts += [text[done:start], _split(text[start:end])]
            done = end
    return b"".join([*parts, text[done:]])


def begins_a_message(line: bytes) -> bool:
    """Whether it begins as a line of a log does, and hardly as the rest of one."""
    return bool(re.match(_LINE_START, line))


def _split_if_several(line: re.Match[bytes]) -> bytes:
    """In an input of a few lines, any three starts of messages on one show that it was joined."""
    several = len(re.findall(_START, line[0])) > 2 or any(re.search(s, line[0]) for s in _SIGNS)
    return _split(line[0]) if several else line[0]


def _split(line: bytes) -> bytes:
    if b"\\n  File " in line:  # a traceback inside a string literal is data
        return line
    return b"\r".join(_messages(line))


def _messages(line: bytes) -> Iterator[bytes]:
    starts = [match.start() for match in re.finditer(_START, line)]
    previous = b""
    for start, end in zip([0, *starts], [*starts, len(line)], strict=True):
        if part := line[start:end].strip():
            for message in _split_tail(part, previous):
                yield message
                previous = message


def _split_tail(part: bytes, previous: bytes) -> Iterator[bytes]:
    """Takes the source line and the exception off a frame, and gives back the indentation."""
    lead = re.match(rb"(?:\d+: +)?(?:%b)?" % _PREFIXES, part)
    prefix, text = (lead[0], part[lead.end() :]) if lead else (b"", part)
    margin = prefix.rstrip() + b" " if prefix else b""
    frame = re.match(rb"(%b)(,? in\b)?(?: +([\w.]+|<[\w ]+>)(?= |$)(?! [-+]?= ))?" % _FRAME, text)
    if frame:
        place, word_in, function = frame.groups()
        if word_in:
            # A browser takes <module> and <listcomp> for tags, and drops them.
            outermost = b"Traceback" in previous or b"run_globals" in previous
            place += word_in + b" " + (function or (b"<module>" if outermost else b"<unknown>"))
        yield margin + b"  " + place
        text = text[frame.end() if word_in else frame.end(1) :].lstrip()
    if frame or (previous.startswith(margin + b'  File "') and not re.match(_MESSAGE, text)):
        code, *others = re.split(_EXCEPTION, b". " + text)
        if code[2:]:
            yield margin + b"    " + code[2:]
        yield from (margin + other for other in others)
    else:
        first, *others = re.split(_EXCEPTION, text)
        yield prefix + first
        yield from others
