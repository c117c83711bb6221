"""LSF can put its report on a job in front of that job's output. It belongs at the end."""

from __future__ import annotations

from firstfault.model.facts import Record

_BEGINS, _WAS_PREFACE = "Sender: LSF System", "The output (if any) follows"
LITERALS = frozenset({_BEGINS, _WAS_PREFACE})


class Prefaces:
    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self._start: int | None = None  # of the last report, among the records
        self._held: list[Record] = []

    def feed(self, literals: frozenset[str], order: int, work: int) -> None:
        if _BEGINS in literals:
            self.release(order, work)
            self._start = len(self._records)
        elif self._start is not None:
            self._held = self._records[self._start :]
            del self._records[self._start :]
            self._start = None

    def release(self, order: int, work: int) -> None:
        """The output that the held report describes ends here."""
        self._records += [record._replace(order=order, work=work) for record in self._held]
        self._held = []
