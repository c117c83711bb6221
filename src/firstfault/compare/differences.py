"""Find what differs between a bad run and the good ones, and say each in a sentence."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from os.path import commonprefix
from textwrap import shorten
from typing import get_args

from firstfault.compare.printed import NOT_SHOWN
from firstfault.compare.profile import NETWORK, Facts, Key, Origin, RunProfile, short_host, steady
from firstfault.compare.recorded import UNSET
from firstfault.compare.step_times import measured_slowdown, printed_slowdown
from firstfault.model.report import Change
from firstfault.model.words import name_hosts

_ORIGINS: tuple[Origin, ...] = get_args(Origin)
_MOST_WARNINGS, _MOST_HOSTS, _LONGEST_VALUE, _LONGEST_WARNING = 10, 64, 80, 160
_MOST_VALUES = 8
_SUBJECTS = {"nccl": "NCCL", "python": "Python", "cuda": "CUDA", "commit": "the git commit"}
_Values = dict[str, set[str]]


def differences(
    bad: RunProfile, goods: Sequence[RunProfile], stack: Collection[str]
) -> list[Change]:
    """All that differs. A package counts if a run used it, or if it is in the failing `stack`."""
    runs = (bad, *goods)
    used = {*stack, *(package for run in runs for package in run.packages)}
    keys = dict.fromkeys(key for run in runs for each in run.facts.values() for key in each.values)
    wanted = (key for key in keys if key.kind != "package" or key.name in used)
    hosts = {name for run in runs for host in run.hosts for name in (host, short_host(host))}
    changes = [change for key in wanted if (change := _change(key, bad, goods, hosts))]
    return [*_without_repeats(changes), *_slower_step(bad, goods), *_new_warnings(bad, goods)]


def _change(
    key: Key, bad: RunProfile, goods: Sequence[RunProfile], hosts: set[str]
) -> Change | None:
    sides = _like_for_like(key, bad, goods)
    if len(sides) < 2:
        return None
    now, *before = (each.get(key) for each in sides)
    is_printed = any(each.origin == "printed" for each in sides)
    # A name with many values is a measurement, or belongs to a host or to one part of a model.
    most = 1 if key.kind == "setting" else _MOST_VALUES
    if any(len(each) > most for each in (now, *before)):
        return None

    def is_among(value: str, others: _Values) -> bool:
        return any(_is_same(key, value, other, hosts, is_printed=is_printed) for other in others)

    if not all(is_among(value, other) for one in before for value in one for other in before):
        return None  # the good runs differ in it too
    new = [value for value in now if not is_among(value, before[0])]
    if not new:
        return None
    where = sorted({host for value in new for host in now[value]}) if len(new) < len(now) else []
    was, became = " or ".join(sorted(before[0])[:4]), " or ".join(sorted(new)[:4])
    statement = _statement(key, was, became, f" on {name_hosts(where)}" if where else "")
    quote = sides[0].quotes.get((key, new[0]))
    return Change(*key, was, became, statement, hosts=tuple(where[:_MOST_HOSTS]), evidence=quote)


def _like_for_like(key: Key, bad: RunProfile, goods: Sequence[RunProfile]) -> list[Facts]:
    """The facts to compare for a key, the bad run's first.

    They are from the best origin that both sides have, or else from the best of each.
    """
    for origin in _ORIGINS:
        before = [run.of(origin) for run in goods if run.of(origin).get(key)]
        is_stated = any(key in run.of(origin).values for run in (bad, *goods))
        if before and bad.of(origin).get(key) and is_stated:
            return [bad.of(origin), *before]
    stating = (
        [run.of(each) for each in _ORIGINS if key in run.of(each).values] for run in (bad, *goods)
    )
    own, *others = stating
    return [own[0], *(each[0] for each in others if each)] if own else []


def _is_same(key: Key, one: str, other: str, hosts: set[str], *, is_printed: bool) -> bool:
    if one == other or {one, other} == {UNSET, NOT_SHOWN}:
        return True
    if key.kind in ("package", "system") and one[:1].isdigit():
        # A log may give 2.7.1 for 2.7.1+cpu, and a stack's paths give 3.11 for Python 3.11.7.
        short, long = sorted((one, other), key=len)
        rest = r"\.\d" if key.name == "python" else r"\+|a0|\.dev"
        return is_printed and re.match(rf"{re.escape(short)}(?:{rest})", long) is not None
    return key.kind != "code" and steady(one, hosts) == steady(other, hosts)


def _statement(key: Key, was: str, now: str, where: str) -> str:
    if key == ("code", "script"):
        return f"the script has been edited{where}"
    if key == ("code", "edits"):
        if now == "none":
            return "the git tree is clean (it had uncommitted edits)"
        if was == "none":
            return "the git tree has uncommitted edits (it was clean)"
        return "the git tree has other uncommitted edits than it had"
    if key == NETWORK:
        return f"NCCL uses {now} in place of {was}{where}"
    subject = f"the limit on {key.name}" if key.kind == "limit" else key.name
    was, now = _telling_parts(was, now)
    return f"{_SUBJECTS.get(subject, subject)} is {now}{where} (was {was})"


def _telling_parts(one: str, other: str) -> tuple[str, str]:
    """Both values, with long ones cut to the part where they begin to differ."""
    if max(len(one), len(other)) <= _LONGEST_VALUE:
        return one, other
    same = len(commonprefix([one, other]))  # noqa: RUF071
    # Cut at a separator, so that a user's name stays whole for the redaction to find.
    start = max(one.rfind(sign, 0, same) for sign in ":, ") + 1

    def cut(value: str) -> str:
        kept = re.match(rf".{{0,{same - start + _LONGEST_VALUE // 2}}}[^:, ]*", value[start:])
        assert kept
        return "..." * bool(start) + kept[0] + "..." * (start + kept.end() < len(value))

    return cut(one), cut(other)


def _without_repeats(changes: list[Change]) -> Iterator[Change]:
    """The changes, without those that only say another again."""
    has_git = any(each.kind == "code" and each.name != "script" for each in changes)
    seen = set()
    for change in changes:
        identity = re.sub(r"^the |\W|_", "", change.name).lower(), change.good, change.bad
        if identity not in seen and not (has_git and change[:2] == ("code", "script")):
            yield change
        seen.add(identity)


def _slower_step(bad: RunProfile, goods: Sequence[RunProfile]) -> Iterator[Change]:
    """A slower step, by what `run` measured of both sides, or else by what they printed."""
    subject, found = "a step", printed_slowdown(bad.step_seconds, [e.step_seconds for e in goods])
    for unit, pace in bad.pace.items():
        if before := [run.pace[unit] for run in goods if unit in run.pace]:
            if unit == "steps":
                subject, found = "a step", measured_slowdown(pace, before)
                break
            if not found:
                subject, found = "the work between two collectives", measured_slowdown(pace, before)
    if found:
        was, now = (
            f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s" for seconds in found
        )
        statement = f"{subject} takes {now} (was {was}), {found[1] / found[0]:.1f} times as long"
        yield Change("step-time", "step time", was, now, statement)


def _new_warnings(bad: RunProfile, goods: Sequence[RunProfile]) -> list[Change]:
    """The warnings that no good run printed. Of a long log, only the starts can be compared."""
    printing = [run for run in goods if run.wordings or run.warnings]
    known = {wording for run in printing for wording in run.warnings}
    if not all(run.is_read_whole for run in printing):
        known |= bad.late_warnings
    new = [quote for wording, quote in bad.warnings.items() if printing and wording not in known]
    return [
        Change("warning", "warning", None, each.text, _new_warning(each.text), evidence=each)
        for each in new[-_MOST_WARNINGS:]
    ]


def _new_warning(warning: str) -> str:
    """The sentence for a warning, without the place in the source that raised it."""
    text = re.sub(r"^\S+:\d+: ", "", warning)
    return "a new warning: " + shorten(
        text, _LONGEST_WARNING, placeholder=" ...", break_on_hyphens=False
    )
