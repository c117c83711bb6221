"""Samples a log's ordinary lines, to learn which processes print there and what each said last.

Such lines are most of a log, so only those at its ends, before its first wait and before a stop
are read.
"""

from __future__ import annotations

import re
from itertools import pairwise

from firstfault.model.events import Process, Silence
from firstfault.model.logs import InfoLine, Log
from firstfault.model.report import QUOTE_LIMIT, Evidence
from firstfault.read.log import clock, info_lines
from firstfault.read.log.caps import Caps
from firstfault.read.log.cursor import Cursor
from firstfault.read.log.prefixes import Line, filled_from
from firstfault.read.log.progress import is_progress

_MOST_PROCESSES = 200_000
_HEAD_BYTES, _TAIL_BYTES = 16384, 8192
# Lines. Among many files, each holds one process, so its last few are enough.
_SAMPLE_BEFORE_WAIT, _SAMPLE, _SAMPLE_AMONG_MANY = 400, 64, 2
_LABELS_OF_A_HOST = 8
_NOBODY = Process()
_INSIDE_STACK = re.compile(
    rb'\s*[^\n]{0,60}?(?:frame #\d|Exception raised from |what\(\):|terminate called|  File ")'
)
# A rank that names itself, and not LoRA's rank, a local rank or a node's.
_SELF = re.compile(
    r"(?:^|[\[(]|(?<![a-z])global[ _])rank(?: ?[:=] ?| )?(?P<rank>\d{1,7})"
    r"(?:(?:/| of )(?P<world>\d{1,7}))?(?=[\])]|:| [a-z|]|$)"
    r"(?:\]? (?:on|host) (?!gpu |cuda|device|the |node |host )"
    r"(?P<host>[a-z][\w.-]{0,60}\d[\w.-]*))?",
    re.IGNORECASE,
)
_REPORT = re.compile(
    r'^\s|Error\b|Warning\b|Traceback|^File "|^frame #|NCCL (?:WARN|INFO (?!\w+: opCount))'
    r"|: line \d+: |Killing subprocess|Exception|[Tt]ime(?:d )?out|^[*=-]{10}"
)
# A scheduler's lines, and a platform's or a signal handler's words on the stop itself.
_OF_THE_STOP = re.compile(r"(?i)srun: |slurmstepd|PBS: |stopp|terminat|signal|cancel|preempt")
_TEARDOWN_LINES = 40


class ProcessSampler:
    """Adds an info line for each process that prints in a log, and for each one's last line."""

    def __init__(self, log: Log, owner: Process, among_many: bool, caps: Caps) -> None:
        """`owner` is what the file's name tells of its process."""
        self._log, self._among_many, self._caps = log, among_many, caps
        self._owner = None if owner == _NOBODY else owner
        self._seen: set[Process] = set()
        self.has_met_wait = False

    def with_owner(self, line: Line) -> Line:
        """The line, with what the file's name tells of its process. Its own labels win."""
        if self._owner is None:
            return line
        return Line(line.text, filled_from(line.process, self._owner), *line[2:])

    def note_process(
        self, line: Line, process: Process, offset: int, world: int | None = None
    ) -> None:
        """Add an info line for a process that has not been seen in this launch."""
        if process in self._seen:
            return
        if len(self._seen) >= _MOST_PROCESSES:
            why = f"over {_MOST_PROCESSES} processes print here; the rest are not counted"
            self._caps.reach(why, loses_messages=True)
            return
        self._seen.add(process)
        self._log.info_lines.append(
            InfoLine(offset, process, world, job_property=info_lines.property_of(line))
        )

    def at_launch(self) -> None:
        self.has_met_wait = False
        self._seen.clear()

    def at_first_wait(self, cursor: Cursor) -> None:
        self.has_met_wait = True
        if not (self._among_many and self._owner):  # else its one process waits, and is not silent
            # Up to the line's end, since a progress bar may be glued in front of the wait.
            self._sample(cursor, cursor.end, _SAMPLE_BEFORE_WAIT, keep_words=True)

    def at_head(self, cursor: Cursor) -> None:
        if self._among_many:
            return
        head = cursor.chunk[:_HEAD_BYTES]
        self._log.starts_midway = _INSIDE_STACK.match(head) is not None
        if stamps := cursor.stamps(0, len(head)):
            self._log.first_time = clock.seconds(stamps[0])
        if b"ank" in head or b"ANK" in head or cursor.labels:
            self._sample(cursor, head.rfind(b"\n") + 1, _SAMPLE, keep_words=False)

    def at_tail(self, cursor: Cursor) -> None:
        if not self._among_many:
            if stamps := cursor.stamps(max(0, len(cursor.chunk) - _TAIL_BYTES), len(cursor.chunk)):
                self._log.last_stamp, self._log.last_time = stamps[-1], clock.seconds(stamps[-1])
            self._log.last_progress_time = _last_progress_time(cursor)
        if not self.has_met_wait:
            self._sample(cursor, len(cursor.chunk), _SAMPLE, keep_words=True)

    def _sample(self, cursor: Cursor, end: int, most: int, keep_words: bool) -> None:
        """Note the processes of the lines before `end`, and with `keep_words`, each one's last
        line.
        """
        quoted: set[Process] = set()
        most = _SAMPLE_AMONG_MANY if self._among_many else most
        lines = list(cursor.lines_backward(end, most))
        hosts = [line.process.host for _, line in lines]
        for start, line in lines:
            if _is_stray_label(line, hosts):
                line = line._replace(process=_NOBODY)
            line = self.with_owner(line)
            process, world = process_of(line)
            offset = cursor.offset + start
            self.note_process(line, process, offset, world)
            if keep_words and process not in quoted and _is_ordinary(line):
                quoted.add(process)
                text = line.text.strip()[:QUOTE_LIMIT]
                words = Evidence(self._log.name, cursor.line_at(start), text, process.rank)
                self._log.info_lines.append(InfoLine(offset, process, last_words=words))


def _is_stray_label(line: Line, hosts: list[str | None]) -> bool:
    """Whether a line's host is only a word such as `top5:`. pdsh puts a host on all its lines."""
    host = line.process.host
    if host is None or line.label or line.process != Process(host=host):
        return False
    return hosts.count(host) < min(_LABELS_OF_A_HOST, hosts.count(None))


def silence_before(cursor: Cursor, file: str, now: float | None) -> Silence | None:
    """The program's last line before `cursor`, and how long before `now` it was printed."""
    lines = [
        (start, line)
        for start, line in cursor.lines_backward(cursor.end, _TEARDOWN_LINES)
        if not _OF_THE_STOP.search(line.text)
        if start < cursor.start or is_progress(line.text)  # a bar, with the message glued to it
    ]
    own = (each for each in lines if _is_ordinary(each[1]) or "NCCL INFO" in each[1].text)
    start, line = next(own, (0, None))
    if line is None:
        return None
    text = line.text.strip()[:QUOTE_LIMIT]
    words = Evidence(file, cursor.line_at(start), text, line.process.rank)
    lines = [each for each in lines if each[0] <= start]
    times = [_time_of(cursor, start) for start, _ in lines]
    known = list(filter(None, times))
    # A few lines with no stamp followed the last stamp at once, unless they show work.
    unstamped = lines[: times.index(known[0])] if known else lines
    is_timed = known and not any(is_progress(each.text) for _, each in unstamped)
    usual = max((later - earlier for later, earlier in pairwise(known)), default=0.0)
    return Silence(words, now - known[0] if now and is_timed else None, now, usual, "CCL " in text)


def _time_of(cursor: Cursor, start: int) -> float | None:
    length = len(
        cursor.chunk[start : min(start + 200, max(start + 1, cursor.start))].partition(b"\n")[0]
    )
    stamps = cursor.stamps(start, start + length)
    return clock.seconds(stamps[0]) if stamps else None


def _last_progress_time(cursor: Cursor) -> float | None:
    """The time of the last line of progress, if that is near the chunk's end."""
    for _, line in cursor.lines_backward(len(cursor.chunk), _TEARDOWN_LINES):
        if line.stamp and is_progress(line.text) and _is_ordinary(line):
            return clock.seconds(line.stamp)
    return None


def process_of(line: Line) -> tuple[Process, int | None]:
    """Who printed the line, by its labels or its own words, and the world size if it says."""
    found = _SELF.search(line.text, 0, 120) if "ank" in line.text or "ANK" in line.text else None
    if found is None or line.process.rank is not None:
        return line.process, None
    process = line.process._replace(
        rank=int(found["rank"]), host=line.process.host or found["host"]
    )
    return process, int(found["world"]) if found["world"] else None


def _is_ordinary(line: Line) -> bool:
    """Whether it is the program's own output, and no traceback, warning or library's report."""
    return line.level in (None, "I", "D") and not line.from_hook and not _REPORT.search(line.text)
