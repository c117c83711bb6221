"""What a rule yields, and the functions `error`, `warning` and `note` that make it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import partial

from firstfault.launch.text import Span
from firstfault.model.cause import Cause
from firstfault.model.problem import Problem
from firstfault.model.report import QUOTE_LIMIT, Evidence, Finding, Frame, Severity

VARIANT_PREFIX = "lint-"  # sets lint's variants apart from an entry's others


@dataclass(frozen=True)
class LintProblem(Problem):
    """A problem at known places in a launch's files."""

    spans: tuple[Span, ...] = ()  # the text to mend, then the text that it conflicts with
    correction: str | None = None  # the line of the first span as it should read

    def at_most_warning(self) -> LintProblem:
        """This problem, for when it rests on a guess."""
        is_error = self.severity == "error"
        return replace(self, severity="warning", confidence="likely") if is_error else self

    def finding(self, causes: Mapping[str, Cause], function: str = "") -> Finding:
        """The problem in the catalogue's words. `function` is the one around its first span."""
        first = self.evidence[0] if self.evidence else None
        return causes[self.cause].finding(
            self.values,
            variant=self.variant,
            evidence=self.evidence,
            location=Frame(first.file, first.line, function) if first and first.line else None,
            confidence=self.confidence,
            severity=self.severity,
            correction=self.correction,
        )


Problems = Iterator[LintProblem]


def _problem(
    severity: Severity,
    wording: str,
    /,
    *spans: Span | None,
    suggest: object = None,
    certain: object = True,
    **values: object,
) -> LintProblem:
    """A problem at `spans`, of which the first is the text to mend.

    `wording` is "ID/NAME", for the table `[variant.lint-NAME]` of the catalogue entry ID, and
    `values` fill its placeholders. `suggest` is what should replace the first span. An error that
    is not `certain` is only a warning.
    """
    cause, _, variant = wording.partition("/")
    found = tuple(filter(None, spans))
    lines = dict.fromkeys(span.whole_line for span in found)
    first = spans[0] if spans else None
    correction = first.replaced(str(suggest)) if first and suggest is not None else None
    problem = LintProblem(
        cause,
        severity,
        evidence=tuple(
            Evidence(s.source.name, s.line, s.text.strip()[:QUOTE_LIMIT]) for s in lines
        ),
        values={name: str(value) for name, value in values.items() if value is not None},
        confidence="confirmed" if severity == "error" else "likely",
        variant=VARIANT_PREFIX + variant,
        spans=found,
        correction=None if len(correction or "") > 4 * QUOTE_LIMIT else correction,
    )
    return problem if certain else problem.at_most_warning()


error = partial(_problem, "error")
warning = partial(_problem, "warning")
note = partial(_problem, "note")


def closest_name(name: str, names: Iterable[str], similarity: float = 0.8) -> str | None:
    """The one of `names` that `name` is a misspelling of, if any."""
    return next(iter(get_close_matches(name[:100], sorted(names), 1, similarity)), None)
