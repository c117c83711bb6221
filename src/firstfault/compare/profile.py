"""What is known of one run, in the form in which runs are compared."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from firstfault.model.report import ChangeKind, Evidence

# Where facts come from, the most telling first. Two runs are compared by the first that both have:
# a run that crashed early has what it started with, and not what its script went on to set.
Origin = Literal["joined", "started", "imported", "installed", "printed"]
_VOLATILE = re.compile(
    r"(?:/var|/dev/shm)?/te?mp\b[^\s:,;]*|\btmp\w{6,}"  # temporary paths
    r"|\b(?:19|20)\d\d[-_/.]\d\d[-_/.]\d\d(?:[-_T/ ]\d\d(?:[-_:.]\d\d){0,2}(?:[.,]\d+)?)?"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[-_]?\d\d|\d\d?([-:_])\d\d\1\d\d"
    r"|\b\d{1,3}(?:\.\d{1,3}){3}\b(?::\d+)?|(?<=\w):\d{4,5}\b"  # addresses and ports
    r"|0x[\da-f]+|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}|(?=[a-f]*\d)[\da-f]{7,}|\d{5,}"
    r"|(?<=version_)\d+|(?<=cuda:)\d+"
)


class Key(NamedTuple):
    """What a fact is about."""

    kind: ChangeKind
    name: str


NETWORK = Key("transport", "NCCL's network")


class Pace(NamedTuple):
    """The seconds of a usual step, and of one in the run's best stretch."""

    usual: float
    best: float


@dataclass
class Facts:
    """The facts from one origin: for each key, its values and the hosts that have each."""

    origin: Origin
    values: dict[Key, dict[str, set[str]]] = field(default_factory=dict)
    # For each kind of which all are known: the value of one that is not among them.
    otherwise: dict[ChangeKind, str] = field(default_factory=dict)
    quotes: dict[tuple[Key, str], Evidence] = field(default_factory=dict)

    def add(self, kind: ChangeKind, name: str, value: object, hosts: Iterable[str] = ()) -> None:
        """Add a fact, unless its value is unknown."""
        if value is not None and value != "":
            self.values.setdefault(Key(kind, name), {}).setdefault(str(value), set()).update(hosts)

    def get(self, key: Key) -> dict[str, set[str]]:
        absent = self.otherwise.get(key.kind)
        return self.values.get(key) or ({absent: set()} if absent else {})


@dataclass
class RunProfile:
    """One run."""

    name: str
    went_well: bool = True
    facts: dict[Origin, Facts] = field(default_factory=dict)
    hosts: frozenset[str] = frozenset()
    has_all_hosts: bool = False
    packages: set[str] = field(default_factory=set)  # those that it is known to use, by pip's names
    step_seconds: dict[str, list[float]] = field(default_factory=dict)  # by the line's wording
    pace: dict[str, Pace] = field(default_factory=dict)  # by what `run` counted as a step
    warnings: dict[str, Evidence] = field(default_factory=dict)  # before any failure, by wording
    late_warnings: set[str] = field(default_factory=set)  # those first met past a log's start
    is_read_whole: bool = True
    wordings: set[str] = field(default_factory=set)  # of the program's own lines
    has_worked: bool = False

    def of(self, origin: Origin) -> Facts:
        return self.facts.setdefault(origin, Facts(origin))

    def recorded(self, kind: ChangeKind, name: str) -> set[str]:
        """The values that `run` recorded for a key."""
        return set(self.of("started").get(Key(kind, name)))


def short_host(host: str) -> str:
    """A host's name without its domain. An address stays whole."""
    return host if host[:1].isdigit() else host.partition(".")[0]


def steady(value: str, hosts: Iterable[str] = ()) -> str:
    """The value without the times, ids, addresses, hosts and temporary paths in it."""
    if re.fullmatch(r"-?[\d,_]+(?:\.\d+)?(?:[eE][-+]?\d+)?", value):
        return value
    for host in sorted((each for each in hosts if each in value), key=len, reverse=True):
        value = re.sub(rf"(?<![^\W_]){re.escape(host)}(?![^\W_])", "*", value)
    return _VOLATILE.sub("*", value)


def wording_of(text: str, most: int = 12) -> str:
    """The first words of a message, without those that hold a number or a path."""
    words = (
        word for word in re.findall(r"[\w/.-]+", text[:400]) if word.strip("._-").isidentifier()
    )
    return " ".join([word.strip(".") for word in words if not re.search(r"\d", word)][:most])
