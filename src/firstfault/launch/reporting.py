"""Decides which problems are reported, and how seriously: some files are not meant to be run."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from firstfault.launch.commands.options import word_set
from firstfault.launch.inputs import LintInputs
from firstfault.launch.project import TEMPLATE_NAME
from firstfault.launch.rules.problem import LintProblem
from firstfault.launch.shell.syntax import IN_ANGLES
from firstfault.launch.text import SourceText, Span
from firstfault.model.problem import SEVERITIES
from firstfault.model.report import Skipped

# Pasting itself causes these, or people do when they hide their names and hosts.
_CAUSED_BY_PASTING = word_set(
    """bad-argument bad-config-file broken-line-continuation endpoint-malformed not-executable
    process-count-malformed shell-syntax-error syntax-error variable-probably-empty
    yaml-indentation-lost"""
)
_CAUSED_BY_PLACEHOLDERS = _CAUSED_BY_PASTING | word_set(
    """file-not-found hostfile-invalid sbatch-directive-ignored script-not-found
    slurm-request-refused"""
)
# These hold for most batch scripts, so they are advice for the one that is about to be submitted.
_ONLY_WHEN_NAMED = word_set("srun-cpus-not-inherited srun-leaves-tasks-running")
_PLACEHOLDER = re.compile(
    rf"\{{\{{ *\w|\{{%|(?<!\$)\{{\w+\}}|@\w+@|%\w\w+%|\b__[A-Z_]+__\b|{IN_ANGLES}|\?\?\?"
    r"|\[[A-Za-z_ ]{3,}\]|\b(?:TODO|TBD|FIXME)\b"
    r"|(?i:\byour[_ -]|\bxxx|path[/_]to[/_]|placeholder|(?:change|replace|fill)[_ -]?(?:me|in))"
)
_FIXTURE_NAME = re.compile(
    r"(?i)(?:^|/)(?:\w*_)?(?:tests?|testing|test_?data|fixtures?)/|(?:^|/)test_\w+\.py$"
)
_ARCHIVE_NAME = re.compile(
    r"(?i)(?:^|/)_?(?:archived?|deprecated|legacy|obsolete|old)(?:[_-]\w+)?/"
)
_COMMENT = re.compile(r"(?:#|//)\s*firstfault:\s*ignore\b(?:\s*[\[=]\s*([\w, -]*))?")


class Reporter:
    """Sifts the problems of one run of lint, and lists the files that it passes over.

    `launched` are the files that some launch uses, and `spare` the configs that none does.
    """

    def __init__(
        self,
        inputs: LintInputs,
        launched: Collection[SourceText],
        spare: Collection[SourceText],
        *,
        is_paste: bool,
    ) -> None:
        self.inputs, self.launched, self.spare, self.is_paste = inputs, launched, spare, is_paste
        self.skipped: list[Skipped] = []

    def reportable(
        self, problems: Collection[LintProblem], ignored: Collection[str]
    ) -> list[LintProblem]:
        """The problems to report, each once and the most serious first."""
        errors = (p for p in problems if p.cause == "shell-syntax-error" and p.severity == "error")
        broken = {p.spans[0].source for p in errors if p.spans}
        weighed = (self._weighed(each) for each in problems if not _follows_from(each, broken))
        # Several launches can lead to one line, or to one variable of our own environment.
        distinct: dict[object, LintProblem] = {}
        for problem in sorted(filter(None, weighed), key=_order):
            if problem.cause not in ignored and not _is_ignored_by_comment(problem):
                distinct.setdefault(_identity(problem), problem)
        return list(distinct.values())

    def _weighed(self, problem: LintProblem) -> LintProblem | None:
        """The problem as it is reported, or None if it is not."""
        if self.is_paste and problem.cause in _CAUSED_BY_PASTING:
            return None
        place = problem.spans[0] if problem.spans else None
        name = self._name_in_folder(place.source) if place else None
        if not place or name is None:
            return problem
        source, is_fixture = place.source, _FIXTURE_NAME.search(name)
        if problem.cause in _ONLY_WHEN_NAMED:
            return None
        if any(_ARCHIVE_NAME.search(self._name_in_folder(s.source) or "") for s in problem.spans):
            self.skipped.append(Skipped(source.name, "a finding lies in an archive of old code"))
            return None
        if self._is_left_by_template(problem, name):
            self.skipped.append(Skipped(source.name, "a template"))
            return None
        is_launch = self.inputs.kinds.get(source) in ("shell", "manifest")
        if is_fixture and not is_launch and source not in self.launched:
            self.skipped.append(Skipped(source.name, "a test's file, which no launch names"))
            return None
        is_idle = is_fixture or source in self.spare or TEMPLATE_NAME.search(name)
        return problem.at_most_warning() if is_idle else problem

    def _name_in_folder(self, source: SourceText) -> str | None:
        """The file's path within the folder that was given, or None if it did not come that way."""
        path = Path(source.name).absolute()
        roots = [each.absolute() for each in self.inputs.roots]
        inside = (str(path.relative_to(root)) for root in roots if path.is_relative_to(root))
        is_found = source not in self.inputs.files.explicit and source.first_line is not None
        return next(inside, None) if is_found else None

    def _is_left_by_template(self, problem: LintProblem, name: str) -> bool:
        """Whether the problem comes of a value that a person or a program is still to fill in."""
        if problem.cause not in _CAUSED_BY_PLACEHOLDERS:
            return False
        place = problem.spans[0]
        if Path(name).name in self.inputs.filled_in or TEMPLATE_NAME.search(name):
            return True
        if self.inputs.replaced & set(
            re.findall(r"(?<![\w$])(?<!\$\{)\w+\b(?!=)", place.whole_line.text)
        ):
            return True
        if problem.cause == "bad-argument" and _uses_blank_variable(place):
            return True
        # `--node_rank=node_rank` asks for a value too.
        names_itself = re.search(rf"(?i)--{re.escape(place.text)}[= ]", place.whole_line.text)
        # `--nnodes NODES` does too, unless the script sets NODES and has only lost its `$`.
        is_name = (
            re.fullmatch("[A-Z][A-Z_]+", place.text) and f"{place.text}=" not in place.source.text
        )
        is_value = problem.cause in ("endpoint-malformed", "process-count-malformed")
        text = place.text or place.whole_line.text
        is_python = name.endswith(".py") and "{{" not in text and "{%" not in text
        return bool(
            (is_value and (names_itself or is_name))
            or (not is_python and _PLACEHOLDER.search(text))
        )


def first_fault(problems: Iterable[LintProblem], ignored: Collection[str]) -> Span | None:
    """The place of the first error that the user has not chosen to ignore."""
    errors = (each for each in problems if each.severity == "error" and each.spans)
    heeded = (e for e in errors if e.cause not in ignored and not _is_ignored_by_comment(e))
    return next((each.spans[0] for each in heeded), None)


def _uses_blank_variable(place: Span) -> bool:
    """Whether a variable follows that is left for the reader: `MODEL= # your model`."""
    found = re.match(r"""[ =]+"?\$\{?(\w+)""", place.source.text[place.end : place.whole_line.end])
    blanks = re.findall(r"""(?m)^(?:export )?(\w+)=(?:""|'')?(?: *$| +#)""", place.source.text)
    return bool(found and found[1] in blanks)


def _follows_from(problem: LintProblem, broken: Iterable[SourceText]) -> bool:
    """Whether it rests on a script that bash cannot parse, and that we may have misread."""
    sources = {span.source for span in problem.spans if not span.whole_line.text.startswith("#")}
    return problem.cause != "shell-syntax-error" and not sources.isdisjoint(broken)


def _identity(problem: LintProblem) -> tuple[object, ...]:
    """What two problems share if they are one.

    Advice on srun is given once for a file, and so is each absent module.
    """
    if problem.cause in _ONLY_WHEN_NAMED:
        return problem.cause, *(quote.file for quote in problem.evidence[:1])
    if problem.cause == "module-not-found" and "folder" in problem.values:
        missing = problem.values["folder"], problem.values["name"]
        return *missing, *(quote.file for quote in problem.evidence[:1])
    return problem.cause, *problem.evidence[:1], *(span.start for span in problem.spans[:1])


def _is_ignored_by_comment(problem: LintProblem) -> bool:
    """Whether a `firstfault: ignore` comment covers any of the lines that it quotes."""
    comments = (_COMMENT.search(line) for span in problem.spans for line in _lines_around(span))
    return any(
        found and (not found[1] or problem.cause in found[1].replace(",", " ").split())
        for found in comments
    )


def _lines_around(span: Span) -> Iterator[str]:
    """The lines on which a comment covers `span`: its own, and a comment line above.

    No comment can follow a backslash, so a continued command counts as one line.
    """
    source, first, last = span.source, span.row, span.row
    while first and source.line_span(first - 1).text.endswith("\\"):
        first -= 1
    while last + 1 < len(source.line_starts) and source.line_span(last).text.endswith("\\"):
        last += 1
    yield span.whole_line.text
    yield source.line_span(last).text
    above = source.line_span(first - 1).text if first else ""
    if above.lstrip().startswith(("#", "//")) and not above.startswith("#SBATCH"):
        yield above


def _order(problem: LintProblem) -> tuple[int, str, int]:
    first = problem.spans[0] if problem.spans else None
    place = (first.source.name, first.line or 0) if first else ("", 0)
    return SEVERITIES.index(problem.severity), *place
