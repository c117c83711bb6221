"""`firstfault causes`: the catalogue."""

from __future__ import annotations

from pathlib import Path

import click

from firstfault.cli.options import causes_option, complete_cause, report_options
from firstfault.cli.output import Destination, look, write


@click.command()
@click.argument(
    "words", nargs=-1, metavar="[ID | CATEGORY | WORDS...]", shell_complete=complete_cause
)
@report_options(redacts=False)
@causes_option
def command(words: tuple[str, ...], to: Destination, causes: tuple[Path, ...]) -> None:
    """List the causes that firstfault knows, or show one.

    WORDS are searched for. They may be an error message, in quotes.

    \b
    Example: firstfault causes memlock-limit
    """
    from firstfault.catalogue.loader import load
    from firstfault.catalogue.search import search
    from firstfault.render import catalogue
    from firstfault.render.json import render_json

    known = load(causes)
    chosen = list(known.values()) if not words else search(" ".join(words), known)
    in_full = to.verbose or len(chosen) == 1
    if to.form == "json":
        text = render_json(catalogue.document(chosen))
    elif to.form == "markdown":
        text = (catalogue.entries_as_markdown if in_full else catalogue.list_as_markdown)(chosen)
    elif in_full:
        text = catalogue.entries_as_text(chosen, verbose=to.verbose, **look(to.path))
    else:
        text = catalogue.list_as_text(chosen, **look(to.path))
    write(text, to.path)
