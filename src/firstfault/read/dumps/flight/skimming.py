"""Unpickle only a dump's last entries, where those say all that the whole would.

The bytes of the others cannot be cut out, as they define strings that later ones refer to. But
half of the time goes into filling their dicts, and that one opcode can be switched off.
"""

from __future__ import annotations

import re
from typing import Any

from firstfault.read.dumps.flight import entries

_KEPT = 200
# An entry's last value (a bool), SETITEMS, and the start of the next entry up to its first key.
_BETWEEN_ENTRIES = re.compile(rb"[\x88\x89]u\}\x94?\(h.", re.DOTALL)
_POP_MARK = b"1"


def skimmed(data: bytes) -> bytes | None:
    """The same pickle with its older entries empty, but for the first."""
    found = _BETWEEN_ENTRIES.search(data)
    # Even an old send can show that a group's numbers are not to be compared.
    if not found or b":send " in data or b":recv " in data:
        return None
    joint, rest = found[0][1:], data[found.end() :]
    older = rest.count(joint) - _KEPT
    if older < _KEPT:
        return None
    return data[: found.end()] + rest.replace(joint, _POP_MARK + joint[1:], older)


def without_gap(document: Any) -> Any:
    """A skimmed dump with only its last entries; None if they may not tell the whole story."""
    recorded = document["entries"]
    gap_end = max(index for index, entry in enumerate(recorded) if not entry)
    tail = recorded[gap_end + 1 :]
    oldest = {str(entry["pg_id"]): entry for entry in reversed(tail)}
    # Each group must be there, from before the operation that it waits in.
    if oldest.keys() != document["pg_status"].keys():
        return None
    if not all(map(entries.is_finished, oldest.values())):
        return None
    # The first entry's time and id tell when the recording began.
    start = {key: recorded[0][key] for key in ("record_id", "time_created_ns")}
    return document | {"entries": [tail[0] | start, *tail[1:]]}
