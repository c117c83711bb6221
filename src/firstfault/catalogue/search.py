"""Find entries by an id, a category, some words or a pasted message."""

from __future__ import annotations

from firstfault.catalogue.entries import Catalogue
from firstfault.model.cause import Cause
from firstfault.model.errors import InputError


def search(name: str, known: Catalogue) -> list[Cause]:
    """The entries that an id, a category, some words or a pasted message select."""
    if name in known:
        return [known[name]]
    # A report shows the id in square brackets, and they get copied with it.
    wanted = name.strip("[]` ").lower().replace("_", "-")
    if wanted in known:
        return [known[wanted]]
    if members := [cause for cause in known.values() if cause.category == wanted]:
        return members
    if found := [cause for cause in known.values() if _mentions(cause, name.lower().split())]:
        return found
    if found := _meanings(name, known):
        return found
    from difflib import get_close_matches

    near = get_close_matches(wanted, known, 3, 0.7)
    if " " in name and not near:
        raise InputError("no cause has these words or this message: `firstfault causes` lists them")
    hint = f"did you mean {', '.join(near)}?" if near else "`firstfault causes` lists them"
    raise InputError(f"there is no cause {name!r}: {hint}")


def _mentions(cause: Cause, words: list[str]) -> bool:
    examples = (example for match in cause.matches for example in match.examples)
    text = " ".join((cause.id, cause.title, cause.why, *examples)).lower()
    return all(word in text for word in words)


def _meanings(message: str, known: Catalogue) -> list[Cause]:
    """The entry that matches a pasted message, whose numbers and names no entry mentions."""
    from firstfault.catalogue.matcher import Matcher, vocabulary
    from firstfault.model.events import Logged

    literals = vocabulary(known).messages
    matcher = Matcher(known, lambda text: [literal for literal in literals if literal in text])
    return [hit.cause for hit in matcher.hits(Logged(message, ""))[:1]]
