"""Sentences, and the numbers, ranks and hosts in them."""

import re
from collections.abc import Iterable, Sequence

# A full stop before a capital, or the end of a line that the next one does not carry on.
_SENTENCE_END = re.compile(r"(?<=[.?!])(?<!e\.g\.)(?<!i\.e\.)(?<!vs\.)\s+(?=[A-Z`])|\n(?![a-z(])")


def sentences(text: str) -> list[str]:
    """The sentences of `text`, each on one line."""
    return [" ".join(each.split()) for each in _SENTENCE_END.split(text) if each.strip()]


def counted(number: int, noun: str) -> str:
    """`1 rank`, `2,048 ranks`, `3 processes`."""
    ending = "" if number == 1 else "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number:,} {noun}{ending}"


def size(count: float, *, binary: bool = False) -> str:
    """A number of bytes, as `25 kB` or `1.2 GB`; in binary units, as `64 MiB`."""
    step, units = (1024, "KiB MiB GiB TiB") if binary else (1000, "kB MB GB TB")
    for power, unit in reversed(list(enumerate(units.split(), 1))):
        if (amount := count / step**power) >= 1:
            is_round = binary and amount.is_integer()
            return f"{amount:.{int(amount < 10 and not is_round)}f} {unit}"
    return counted(round(count), "byte")


def binary_size(count: float) -> str:
    """A number of bytes in the units of `ulimit`, `df -h` and `nvidia-smi`, as `64 MiB`."""
    return size(count, binary=True)


def duration(seconds: float) -> str:
    """`45 s`, `12 min`, `3 h 05 min`."""
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{seconds:.0f} s"
    if minutes < 60:
        return f"{minutes} min"
    return f"{minutes // 60:,} h {minutes % 60:02d} min"


def short_time(seconds: float) -> str:
    """The length of a step or of a part of one, as `4.2 ms`, `115 ms` or `2.31 s`."""
    if seconds >= 1:
        return f"{seconds:.{2 * (seconds < 100)}f} s"
    return f"{1000 * seconds:.{int(0 < seconds < 0.01)}f} ms"


def ranges(numbers: Iterable[int], most: int = 8) -> str:
    """`0-3, 7, 8`; past `most` ranges, the rest is counted."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and number == runs[-1][1] + 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = ", ".join(
        str(low) if low == high else f"{low}, {high}" if high == low + 1 else f"{low}-{high}"
        for low, high in runs[:most]
    )
    rest = sum(high - low + 1 for low, high in runs[most:])
    return f"{text} and {rest} more" if rest else text


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3` or `ranks 0-2, 5`."""
    distinct = set(ranks)
    return f"rank{'' if len(distinct) == 1 else 's'} {ranges(distinct)}"


def name_hosts(hosts: Sequence[str], most: int = 4) -> str:
    text = ", ".join(hosts[:most])
    return f"{text} and {len(hosts) - most} more" if len(hosts) > most else text
