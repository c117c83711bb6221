"""One record of a structured log: its message, and who wrote it when."""

import re
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

_MESSAGE = ("log", "MESSAGE", "message", "@message", "Message", "msg", "textPayload", "event")
_TIME = (
    "time", "timestamp", "@timestamp", "__REALTIME_TIMESTAMP", "Timestamp", "ts", "asctime", "date",
    "Date",
)  # fmt: skip
_LEVEL = ("level", "levelname", "severity", "log.level", "stream")
_WRITER = (
    "pod_name", "pod", "logStreamName", "@logStream", "logStream", "_HOSTNAME", "hostname", "host",
    "Host",
)  # fmt: skip
_CONTAINER = ("container_name", "CONTAINER_NAME", "SYSLOG_IDENTIFIER")
_TRACEBACK = (
    "exc_info", "exc_text", "exception", "traceback", "stack_trace", "stacktrace",
    "error.stack_trace", "error", "err",
)  # fmt: skip
_NESTED = ("kubernetes", "resource", "labels", "jsonPayload", "record", "extra", "error")
_RFC_3339 = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(?:\.\d+)?(?:Z|[+-]\d\d:\d\d)"
_MAX_WRAPPINGS = 3
_SPELLINGS = {name.lower(): name for name in (*_MESSAGE, *_TIME, *_LEVEL, *_WRITER, *_CONTAINER)}


class Record(NamedTuple):
    message: str
    prefix: str = ""
    """As `kubectl logs --prefix --timestamps` writes it, then the rank."""
    time: str = ""
    """Sorts in order of time within one file."""

    def as_messages(self) -> bytes:
        """One physical line, without its end."""
        lines = self.message.replace("\r\n", "\n").removesuffix("\n")
        text = self.prefix + lines.replace("\n", "\r" + self.prefix)
        try:
            return text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            return text.encode(errors="replace")


def field_name(heading: str) -> str:
    """A column's name as records spell it, whatever case a spreadsheet gave it."""
    return _SPELLINGS.get(heading.strip().lower(), heading)


def names_a_record(keys: Iterable[str]) -> bool:
    """Data sets have messages too, but no time or level beside them."""
    names = set(keys)
    return not names.isdisjoint(_MESSAGE) and not names.isdisjoint(_TIME + _LEVEL)


def record_of(fields: object, depth: int = 0) -> Record | None:
    """The record in a JSON object or a row, or None if it is something else."""
    if not isinstance(fields, dict):
        return None
    fields = _flattened(fields)
    message = _first_text(fields, _MESSAGE) or _first(fields, _MESSAGE)
    if isinstance(message, list) and "MESSAGE" in fields:
        message = _journal_bytes(message)
    if not isinstance(message, str) or not names_a_record(fields):
        return None
    if message.startswith('{"') and depth < _MAX_WRAPPINGS:
        inner = parse_json(message)
        if isinstance(inner, dict) and record_of(inner, _MAX_WRAPPINGS):
            outer = {key: value for key, value in fields.items() if key not in _MESSAGE}
            return record_of(inner | outer, depth + 1)
    if "record" in fields and isinstance(fields.get("text"), str):
        message = fields["text"]  # loguru has the traceback only here
    elif error := _first_text(fields, _TRACEBACK):
        message = message.removesuffix("\n") + "\n" + error
    moment = _moment(_first(fields, _TIME))
    return Record(message, _prefix(fields, moment), moment)


def parse_json(text: str) -> object:
    import json

    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _flattened(fields: dict[str, Any]) -> dict[str, Any]:
    """Fluent Bit, Cloud Logging and loguru keep the fields that we want a level or two down."""
    for key in _NESTED:
        if isinstance(inner := fields.get(key), dict):
            fields = inner | fields
    return fields


def _first(fields: dict[str, Any], keys: tuple[str, ...]) -> object:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def _first_text(fields: dict[str, Any], keys: tuple[str, ...]) -> str:
    """Loggers also put flags and objects under these keys."""
    for key in keys:
        if isinstance(value := fields.get(key), str) and value:
            return value
    return ""


def _journal_bytes(values: list[Any]) -> str | None:
    """journald gives a message that holds control codes as a list of bytes."""
    try:
        return bytes(values).decode(errors="surrogateescape")
    except (TypeError, ValueError):
        return None


def _moment(value: object) -> str:
    if isinstance(value, str) and not re.fullmatch(r"[0-9]{10,19}", value):
        return value
    if not isinstance(value, str | int | float) or not 1e9 <= (count := _number(value)) < 1e19:
        return ""
    # Seconds, milliseconds, microseconds or nanoseconds since 1970.
    while count >= 1e11:
        count /= 1000
    seconds, microseconds = divmod(round(count * 1e6), 10**6)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{microseconds:06}Z"


def _number(value: str | float) -> float:
    return int(value) if isinstance(value, str) else value


def _prefix(fields: dict[str, Any], moment: str) -> str:
    prefix = ""
    if (writer := _first(fields, _WRITER)) and isinstance(writer, str):
        # SageMaker names a stream JOB/algo-N-TIME, where algo-N is the host.
        host = re.search(r"/(algo-\d+)-\d+$", writer)
        container = _first(fields, _CONTAINER) or "main"
        prefix = f"[pod/{_word(host[1] if host else writer)}/{_word(str(container))}] "
    if len(moment) < 40 and re.fullmatch(_RFC_3339, moment):
        prefix += moment + " "
    rank = fields.get("global_rank", fields.get("rank"))
    if type(rank) in (int, str) and re.fullmatch(r"[0-9]{1,7}", str(rank)):
        prefix += f"[rank {rank}] "  # not torch's own label, which marks an exception as uncaught
    return prefix


def _word(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", name[-200:]).strip("-")
