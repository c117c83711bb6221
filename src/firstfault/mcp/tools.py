"""The tools. Their docstrings and annotations are what the agent reads."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from firstfault import api
from firstfault.catalogue.loader import load
from firstfault.catalogue.search import search
from firstfault.diagnose.job import LAST_LINE
from firstfault.mcp.answers import answer
from firstfault.mcp.lines import excerpt, on_disk
from firstfault.model.errors import InputError
from firstfault.model.report import Diagnosis, Evidence
from firstfault.privacy import texts
from firstfault.read.log.progress import is_progress, progress_in
from firstfault.read.slurm_job import locate
from firstfault.render import catalogue, text
from firstfault.render import status as status_report
from firstfault.render import triage as triage_report
from firstfault.run.status import StatusReader
from firstfault.triage import survey
from firstfault.triage.grouping import head_and_tail

_WIDTH = 500  # a model needs no wrapping, and each line break costs it tokens
Paths = Annotated[tuple[str, ...], Field(description="Files or folders on this machine.")]
AttemptNumber = Annotated[
    int | None, Field(ge=1, description="Which of several launches; default: the last.")
]
JobId = Annotated[str | None, Field(description="The scheduler's id of the job.")]


def explain(
    paths: Paths = (),
    against: Annotated[
        tuple[str, ...], Field(description="Logs or run folders of runs that went well.")
    ] = (),
    job: JobId = None,
    attempt: AttemptNumber = None,
) -> str:
    """Say why a distributed PyTorch job failed or hung: the first fault, its rank, and the fix.

    Call this before you read or grep the logs. Give everything of one job: logs, dumps, archives
    or a run folder. `job` finds a Slurm job's logs. `against` adds what changed since a good run.
    """
    found, observations = locate(job) if job else ([], None)
    if not (paths or job):
        raise InputError("give `paths`, or a Slurm `job`")
    names, goods = [*found, *_existing(paths)], _existing(against)
    diagnosis = api.explain(names, attempt=attempt, observations=observations, against=goods)
    return answer(text.render_diagnosis(_of_a_job(diagnosis), width=_WIDTH), _whole("explain"))


def lines(
    file: Annotated[str, Field(description="As the report names it, also within an archive.")],
    line: Annotated[int, Field(ge=1)],
    around: Annotated[int, Field(ge=0, le=100, description="Lines on each side.")] = 15,
    attempt: AttemptNumber = None,
) -> str:
    """Show the lines around one that a report quotes. It opens a job's output, and no other file.

    It unpacks, cleans and numbers the lines as the report did, and masks secrets.
    """
    diagnosis = _of_a_job(api.explain(_existing([on_disk(file)]), attempt=attempt))
    quotes: list[Evidence] = []
    texts(replace(diagnosis, findings=()), quotes)
    own = {quote.line: quote.text for quote in quotes[::-1] if Path(quote.file) == Path(file)}
    if not own:
        raise InputError(f"{file}: `explain` quotes nothing of it as a job's output")
    return answer(excerpt(file, line, around, own.get(line, "")), "Ask for fewer lines.")


def status(
    folder: Annotated[str | None, Field(description="A run folder; default: the newest.")] = None,
    job: JobId = None,
) -> str:
    """Say how a job under `firstfault run` is doing now: starting, running, stalled or ended.

    It gives the step, the speed, the memory, each group of ranks' line, and any anomaly.
    """
    reader = StatusReader(Path(_existing([folder])[0]) if folder else None, job)
    return answer(status_report.as_text(reader.read(), width=_WIDTH), _whole("status"))


def lint(
    paths: Paths = (),
    command: Annotated[tuple[str, ...], Field(description="A launch command, as words.")] = (),
    ignore: Annotated[tuple[str, ...], Field(description="Ids of findings to leave out.")] = (),
) -> str:
    """Find mistakes in job scripts, configs, training scripts or a launch command. Nothing is run.

    Call this after you change any of them, and before the job is submitted.
    """
    if not (paths or command):
        raise InputError("give `paths`, or a launch `command`")
    findings = api.lint(_existing(paths), command, ignore=ignore)
    rest = f"The worst come first; `ignore` those that you have seen. {_whole('lint')}"
    return answer(text.render_findings(findings, width=_WIDTH), rest)


def triage(
    paths: Paths,
    per_folder: Annotated[bool, Field(description="Take each subfolder for one job.")] = False,
) -> str:
    """Sum up the logs of many jobs: what fails most, and which hosts to exclude."""
    report = survey([*map(Path, _existing(paths))], per_folder=per_folder)
    return answer(triage_report.as_text(report, width=_WIDTH), _whole("triage"))


def causes(
    query: Annotated[str, Field(min_length=1, description="An id, words, or an error message.")],
) -> str:
    """Look up a cause in the catalogue: what it means, how to confirm it, and its fixes."""
    chosen = search(query, load())
    if len(chosen) == 1:
        report = catalogue.entries_as_text(chosen, verbose=False, width=_WIDTH, colour=False)
        return answer(report, _whole("causes"))
    return answer(catalogue.list_as_text(chosen, width=_WIDTH, colour=False), "Give more words.")


TOOLS = (explain, lines, status, lint, triage, causes)


def call_in(folder: Path, tool: Callable[[], str]) -> str:
    """A tool's answer, with relative paths taken from `folder`."""
    os.chdir(folder)
    return tool()


def _whole(command: str) -> str:
    return f"`firstfault {command} --verbose` in a shell prints everything."


def _existing(paths: Iterable[str]) -> list[str]:
    """The paths, each a file or a folder. Reading a pipe or a device might never end."""
    names = [os.path.expanduser(path) for path in paths]  # noqa: PTH111
    for name in names:
        if name == "-" or not (os.path.isfile(name) or os.path.isdir(name)):  # noqa: PTH112, PTH113
            raise InputError(f"{name}: not a file or folder, as seen from {Path.cwd()}")
    return names


def _of_a_job(diagnosis: Diagnosis) -> Diagnosis:
    """The diagnosis without the last line of a file that may be no job's output.

    A report on any text with no failure quotes that line, which could be all of a password file.
    """
    withheld = {
        note: f"{note.partition(LAST_LINE)[0]} That line is not shown, since nothing marks the "
        "file as a job's output."
        for note, quote in diagnosis.citations
        if LAST_LINE in note and quote.rank is None and not _shows_steps(quote)
    }
    return replace(
        diagnosis,
        notes=tuple(withheld.get(note, note) for note in diagnosis.notes),
        citations=tuple(each for each in diagnosis.citations if each.note not in withheld),
    )


def _shows_steps(quote: Evidence) -> bool:
    return is_progress(quote.text) or progress_in(head_and_tail(quote.file)) > 0
