"""Logs with one record a line: CRI, Docker's JSON, and other JSON lines.

Lines that are not records pass as they are, since a crash is not written through the logger.
"""

import re
from collections.abc import Iterator
from typing import Any

from firstfault.read.sources.lines import FILLER
from firstfault.read.sources.streams import BLOCK
from firstfault.read.sources.wrapped.records import Record, parse_json, record_of

_CRI = rb"(\d{4}-\d\d-\d\dT[\d:.+Z-]{9,30}) (stdout|stderr) ([FP])(?: |$)"
# What kubectl, docker compose or srun may have put before a logger's JSON.
_BEFORE_JSON = (
    rb"(?:\[[^\s\]]{1,300}\]:? ?|[\w.-]{1,80} +\| | *\d+: |\d{4}-[\d:.+TZ-]{15,35} ){0,4}"
)
_MESSAGE_KEY = rb'"(?:log|MESSAGE|@?[mM]essage|msg|textPayload|event)" ?:'
_SAMPLE = 512
_DOCKER_BUFFER = 16 * 1024


def unwrap_lines(pieces: Iterator[bytes], search_whole: bool) -> Iterator[bytes]:
    unwrapper = None
    for piece in pieces:
        if unwrapper or _holds_records(piece, search_whole):
            unwrapper = unwrapper or _Unwrapper()
            piece = unwrapper.unwrap(piece)
        yield piece
    if unwrapper and (rest := unwrapper.unfinished()):
        yield rest


def _holds_records(piece: bytes, search_whole: bool) -> bool:
    sample = piece if search_whole else piece[:_SAMPLE]
    if b" std" in sample and re.search(rb" std(?:out|err) [FP] ", sample):
        return True
    return b'{"' in sample and bool(
        re.search(_MESSAGE_KEY, sample if search_whole else piece[:8192])
    )


def _plain_docker_lines(piece: bytes) -> bytes | None:
    """A piece that holds only whole lines, as Docker writes them, is parsed in one call."""
    lines = piece.count(b"\n")
    if piece.count(b'\\n","stream":"std') != lines or b'"log":"{' in piece:
        return None
    records: Any = parse_json(
        "[" + piece.decode(errors="surrogateescape").removesuffix("\n").replace("\n", ",") + "]"
    )
    try:
        text = "".join([each["time"] + " " + each["log"] for each in records if len(each) == 3])
        return text.encode(errors="surrogateescape") if text.count("\n") == lines else None
    except (TypeError, KeyError, UnicodeEncodeError):
        return None


class _Unwrapper:
    """Runtimes cut a long line into several records, which are joined on the last of them."""

    def __init__(self) -> None:
        self._partial: dict[bytes, bytearray] = {}
        self._records_end_in_newline = False
        self._cri = re.compile(_CRI).match
        self._json_start = re.compile(_BEFORE_JSON + rb'(?=\{")').match

    def unwrap(self, piece: bytes) -> bytes:
        if b'{"' not in piece and b" P " not in piece and not self._partial:
            return piece.replace(b" stdout F ", b" ").replace(b" stderr F ", b" ")
        if not self._partial and (text := _plain_docker_lines(piece)):
            self._records_end_in_newline = True
            return text
        return b"\n".join(map(self._line, piece.split(b"\n")))

    def unfinished(self) -> bytes:
        return b"".join(b"\r" + text for text in self._partial.values())

    def _line(self, line: bytes) -> bytes:
        if cri := self._cri(line):
            line = self._join(cri[2], cri[1] + b" ", line[cri.end() :], is_last=cri[3] == b"F")
        if not line.rstrip().endswith(b"}") or not (start := self._json_start(line)):
            return line
        fields = parse_json(line[start.end() :].decode(errors="surrogateescape"))
        record = record_of(fields)
        if not record or not isinstance(fields, dict):
            return line
        if start[0]:
            outer = start[0].decode(errors="surrogateescape")
            record = Record(record.message, outer + "".join(re.findall(r"\[rank.*", record.prefix)))
        log, stream = fields.get("log"), fields.get("stream")
        if not isinstance(log, str) or stream not in ("stdout", "stderr") or log != record.message:
            return record.as_messages()
        return self._docker(record, stream.encode())

    def _docker(self, record: Record, stream: bytes) -> bytes:
        # Docker ends a whole line with LF. Log shippers use the same keys, and drop the LF.
        ended = record.message.endswith("\n")
        self._records_end_in_newline |= ended
        prefix = Record("", record.prefix).as_messages()
        text = record.as_messages()[len(prefix) :]
        is_last = ended or not (self._records_end_in_newline or len(text) >= _DOCKER_BUFFER)
        return self._join(stream, prefix, text, is_last)

    def _join(self, stream: bytes, prefix: bytes, text: bytes, is_last: bool) -> bytes:
        if is_last and stream not in self._partial:
            return prefix + text
        line = self._partial.setdefault(stream, bytearray(prefix))
        line += text
        return bytes(self._partial.pop(stream)) if is_last or len(line) > BLOCK else FILLER
