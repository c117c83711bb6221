"""What a shell knows at one point of a script."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from firstfault.launch.description import Wrapper
from firstfault.launch.options import Options
from firstfault.launch.text import (
    BATCH_NODE_ID,
    FRESH,
    PER_NODE,
    PROBABLY_EMPTY,
    UNKNOWN,
    Word,
)

# A batch shell runs once, on the first node; a task shell runs on every node.
Role = Literal["batch", "task", "unknown"]
Value = Word | list[Word]
LONGEST_VALUE = 20_000
_NODE_IDS = ("SLURM_NODEID", "SLURM_PROCID")
OF_EACH_TASK = (*_NODE_IDS, "SLURM_LOCALID", "HOSTNAME", "SLURMD_NODENAME")


@dataclass
class Scope:
    """A variable that was never set here may be inherited, so it is unknown and not empty."""

    folders: tuple[Path, ...]
    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    arguments: list[Word] | None = None
    role: Role = "unknown"
    wrappers: tuple[Wrapper, ...] = ()  # what started this shell
    allocation: Options | None = None
    exports_all: bool = False
    in_background: bool = False
    on_some_tasks: bool = False  # past a test that only some of srun's tasks may pass
    ended: bool = False

    def copy(self) -> Scope:
        return replace(self, variables=dict(self.variables), exported=set(self.exported))

    def get(self, name: str) -> Value:
        if name in self.variables:
            return self.variables[name]
        if name.isdecimal() and name != "0" and len(name) < 4 and self.arguments is not None:
            # Arguments that may split into several hide the place of all that follow.
            before = self.arguments[: int(name)]
            if not any(word.is_hole for word in before[:-1]):
                return before[-1] if len(before) == int(name) else Word.of("")
        if name in ("@", "*") and self.arguments is not None:
            return self.arguments
        if name in ("RANDOM", "SRANDOM", "$"):
            return Word.of(self.fresh)
        if name in _NODE_IDS and self.role == "batch":
            return Word.of(BATCH_NODE_ID)
        if name in OF_EACH_TASK:
            return Word.of(self.own)
        return Word.of(UNKNOWN)

    @property
    def fresh(self) -> str:
        """The hole for a random value."""
        return {"batch": UNKNOWN, "task": PER_NODE, "unknown": FRESH}[self.role]

    @property
    def own(self) -> str:
        """The hole for this node's own name or number."""
        return PER_NODE if self.role == "task" else UNKNOWN

    def set(self, name: str, value: Value) -> None:
        size = len(value.text) if isinstance(value, Word) else sum(len(w.text) + 1 for w in value)
        self.variables[name] = value if size <= LONGEST_VALUE else Word.of(UNKNOWN)
        if self.exports_all:
            self.exported.add(name)

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.variables[name] = Word.of(UNKNOWN)

    def forget_all(self) -> None:
        """After code that could not be read. It leaves Slurm's variables alone."""
        self.forget([name for name in self.variables if not name.startswith("SLURM_")])

    def environment(self) -> dict[str, Word]:
        found = self.variables.items()
        return {name: v for name, v in found if name in self.exported and isinstance(v, Word)}

    def child(self, environment: Mapping[str, Word], wrappers: tuple[Wrapper, ...]) -> Scope:
        """The scope of a shell that this one starts, through `wrappers`."""
        hidden = {name: Word.of(PROBABLY_EMPTY) for name in self.variables.keys() - self.exported}
        return Scope(
            self.folders,
            {**hidden, **environment},
            set(environment),
            role=self.role,
            wrappers=self.wrappers + wrappers,
            allocation=self.allocation,
            in_background=self.in_background,
            on_some_tasks=self.on_some_tasks,
        )

    def join(self, branches: list[Scope]) -> None:
        """Become what is true after any one of `branches`."""
        live = [branch for branch in branches if not branch.ended]
        if not live:
            self.ended = True
            return
        if len(live) < len(branches):
            self.on_some_tasks = any(branch.on_some_tasks for branch in live)
        variables: dict[str, Value] = {}
        for name in dict.fromkeys(name for branch in live for name in branch.variables):
            first, *others = (branch.get(name) for branch in live)
            same = all(other is first or _text(other) == _text(first) for other in others)
            variables[name] = first if same else Word.of(UNKNOWN)
        self.variables = variables
        self.exported = {name for branch in live for name in branch.exported}
        self.exports_all = any(branch.exports_all for branch in live)
        self.folders = tuple(dict.fromkeys(path for each in live for path in each.folders))[:8]
        if any(branch.arguments is not self.arguments for branch in live):
            self.arguments = None


def _text(value: Value) -> str | list[str]:
    return value.text if isinstance(value, Word) else [word.text for word in value]
