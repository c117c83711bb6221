"""The three ways into the lint rules: paths and a command, texts, and a paste."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from firstfault.model.cause import Cause
from firstfault.model.errors import InputError
from firstfault.model.report import Findings

# The rules and their parsers are imported late: most logs that `explain` reads need none of them.


def lint(
    paths: Sequence[str | os.PathLike[str]],
    command: Sequence[str],
    causes: Mapping[str, Cause],
    *,
    ignore: Iterable[str] = (),
) -> Findings:
    """The mistakes in these files and folders, in what they name, and in a launch command."""
    from firstfault.launch.findings.ignoring import ignored_ids
    from firstfault.launch.inputs.given import read_inputs
    from firstfault.launch.jobs.review import Review

    if not paths and not command:
        raise InputError("give a config, a script or a folder, or a launch command after --")
    ignored = ignored_ids(ignore, causes)
    return Review(read_inputs(paths), command).findings(causes, ignored)


def lint_texts(texts: Mapping[str, str], causes: Mapping[str, Cause]) -> Findings:
    """The mistakes in files that came with a log. Nothing is read from disk."""
    from firstfault.launch.inputs.files import Files, source_from
    from firstfault.launch.inputs.given import Inputs
    from firstfault.launch.jobs.review import Review
    from firstfault.launch.recognise import kind_of

    inputs = Inputs(Files(disk=False))
    for name, text in texts.items():
        source = source_from(name, text)
        inputs.add(source, kind_of(name, source.text))
    return Review(inputs).findings(causes)


def lint_pasted(name: str, text: str, causes: Mapping[str, Cause]) -> Findings:
    """The mistakes in configs, commands and scripts that are pasted inside a log or a post."""
    from firstfault.launch.inputs.pasted import find_pieces

    pieces = find_pieces(text)
    if not pieces:
        return Findings()
    from firstfault.launch.inputs.files import Files, source_from
    from firstfault.launch.inputs.given import Inputs
    from firstfault.launch.jobs.review import Review

    inputs = Inputs(Files(disk=False))
    for piece in pieces:
        inputs.add(source_from(name, piece.text, piece.first_row + 1), piece.kind)
    return Review(inputs, is_paste=True).findings(causes)
