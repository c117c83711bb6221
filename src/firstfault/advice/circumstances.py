"""Decide which of the catalogue's conditions hold in a situation."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from firstfault.advice.remedies import remedies
from firstfault.advice.values import installed_package, measured, raised, raising_line
from firstfault.model.cause import Conditions, Signs
from firstfault.model.report import Job
from firstfault.model.situation import Situation

_LEADING_LITERAL = re.compile(r"(?:[^\\.^$*+?{}\[\]|()](?![?*{]))*")
_TELLING_FRAMES = 12
_NUMBER = r"(\d+(?:\.\d+){1,3}(?:\.post\d+)?)"


class Circumstances:
    """What a situation shows, worked out as the conditions ask for it."""

    def __init__(self, situation: Situation, ranks: Sequence[int], signs: Signs) -> None:
        """`ranks` are those that met the fault."""
        self._situation, self._ranks, self._signs = situation, ranks, signs
        self._shown: dict[tuple[str, str], bool] = {}
        self._texts = {
            "frame": [f"{frame.file}:{frame.function}" for frame in situation.frames],
            "native": [f"{frame.library}:{frame.function}" for frame in situation.native],
            "message": [situation.message],
            "code": [f"{raising_line(situation)}\n{situation.message}"],
            "log": [situation.log],
            "before": [situation.before],
        }
        self._packages = [
            installed_package(frame) or self._named("checkout", [frame.file])
            for frame in situation.frames
        ]
        self.values: dict[str, object] = {
            **raised(situation, self._packages, self._layer),
            **remedies(situation),
            **measured(situation.message),
            **self._crash_values(),
            "shared_file": self._named(
                "shared_file", [situation.message, *self._texts["frame"][-4:]]
            ),
            "has_progress": situation.has_progress or None,
            "is_watched": situation.is_watched or None,
            **situation.values,
        }
        self.values |= self._package_values()

    def allow(self, when: Conditions, unless: Conditions) -> bool:
        """Whether all of `when` holds and none of `unless`. If so, its captures become values."""
        captured: dict[str, str] = {}
        for name, options in when.items():
            if not any(self._holds(name, option, captured) for option in options):
                return False
        if any(self._holds(name, each, {}) for name, options in unless.items() for each in options):
            return False
        self.values = {**captured, **self.values}
        return True

    def _holds(self, name: str, wanted: str, captured: dict[str, str]) -> bool:
        situation, job, entry = self._situation, self._situation.job, self._situation.entry
        if name in self._texts:
            searches = (re.search(wanted, text, re.MULTILINE) for text in self._texts[name][::-1])
            if found := next(filter(None, searches), None):
                captured.update({key: text for key, text in found.groupdict().items() if text})
            return found is not None
        match name:
            case "entry":
                return wanted in (entry.id, entry.category, "generic" if entry.generic else None)
            case "stack":
                return wanted in self._packages
            case "uses":
                return (
                    wanted in (*self._packages, *job.versions)
                    or f"-packages/{wanted}/" in situation.log
                    or self._shows(name, wanted)
                )
            case "shows":
                return self._shows(name, wanted)
            case "version":
                package = re.split("[<> ]", wanted)[0]
                limits = dict(re.findall(r"(<|>=) *([\d.]+)", wanted))
                return bool(is_between(job.versions.get(package), *map(limits.get, (">=", "<"))))
            case "value" if ">" in wanted:
                more, less = (str((captured | self.values).get(key)) for key in wanted.split(">"))
                return more.isdecimal() and less.isdecimal() and int(more) > int(less)
            case "value":
                key, _, text = wanted.partition("=")
                value = self.values.get(key)
                return str(value) == text if text else value not in (None, "")
        return wanted == (job.setting if name == "setting" else getattr(self, f"_{name}_shown"))

    def _shows(self, table: str, name: str) -> bool:
        if (table, name) not in self._shown:
            patterns = self._signs[table].get(name, ())
            self._shown[table, name] = _search(patterns, self._situation.log) is not None
        return self._shown[table, name]

    def _named(self, table: str, texts: Iterable[str]) -> str | None:
        """The name in `table` of the first text that shows any."""
        return next(filter(None, (_first_shown(self._signs, table, text) for text in texts)), None)

    @cached_property
    def _launcher_shown(self) -> str | None:
        """The failing stack counts for more than the log, which other programs may share."""
        situation = self._situation
        own = self._named("started_by", ["\n".join(self._texts["frame"]), situation.message])
        return own or situation.job.launcher or self._named("launcher", [situation.log])

    @cached_property
    def _accelerator_shown(self) -> str | None:
        return self._named("accelerator", [f"{self._situation.message}\n{self._situation.log}"])

    @cached_property
    def _phase_shown(self) -> str | None:
        situation = self._situation
        if phase := self._named("phase", ["\n".join(self._texts["frame"]) + "\n"]):
            return phase
        last_lines = situation.before.splitlines()[-2:] if not situation.frames else []
        said = self._named("phase_announced", map(str.lower, reversed(last_lines)))
        return said or ("training" if situation.has_progress else None)

    @cached_property
    def _ranks_shown(self) -> str | None:
        """Ranks whose output is not in the input may have failed too, so they prove nothing."""
        job, failed = self._situation.job, len(self._ranks)
        if failed and set(job.ranks_seen) - set(self._ranks):
            return "one" if failed == 1 else "some"
        return "all" if failed > 1 else None

    def _layer(self, package: str | None) -> int:
        return int(self._named("layer", [f" {package} "]) or 0)

    def _package_values(self) -> dict[str, object]:
        """For each package that has a part in the fault: its name for pip, and its release."""
        provider = str(self.values.get("module") or "").partition(".")[0]
        values: dict[str, object] = {"provider": provider}
        parts = {name: self.values.get(name) for name in ("raiser", "caller", "framework")} | values
        for part, package in parts.items():
            if package and package not in sys.stdlib_module_names:
                name = self._named("pip", [str(package)]) or str(package).replace("_", "-")
                versions = self._situation.job.versions
                version = versions.get(str(package)) or versions.get(name, "")
                values |= {f"{part}_pip": name, f"{part}_release": f"{name} {version}".strip()}
        values["is_own_module"] = provider == self.values.get("raiser") or None
        return values

    def _crash_values(self) -> dict[str, str | None]:
        """The top of the native stack, below the handlers and the C library that every one has."""
        pairs = zip(self._situation.native, self._texts["native"], strict=True)
        own = [(frame, text) for frame, text in pairs if not self._named("handler", [text])]
        top = next((frame for frame, _ in own if any(frame)), None)
        frames = [text for _, text in own[:_TELLING_FRAMES]] + self._texts["frame"][-1:]
        return {
            "native_place": top and " in ".join(filter(None, (top.function[:80], top.library))),
            "component": self._named("component", frames),
        }


def described_job(job: Job, log: str, signs: Signs) -> Job:
    """`job`, with the versions and the setting that `log` shows besides."""
    text, versions = log.lower(), {}
    for package, own in signs["version"].items():
        forms = (form.replace("PACKAGE", package) for form in signs["version"]["any"])
        patterns = (form.replace("NUMBER", _NUMBER) for form in (*own, *forms))
        if package != "any" and (found := _search(patterns, text)):
            versions[package] = found[1]
    setting = job.setting or _first_shown(signs, "setting", log)
    return replace(job, versions={**versions, **job.versions}, setting=setting)


def is_between(version: str | None, since: str | None, before: str | None) -> bool | None:
    """Whether `since` <= `version` < `before`, or None if the version is not known."""
    if version is None or not (own := _numbers(version)):
        return None
    return (not since or _numbers(since) <= own) and (not before or own < _numbers(before))


def _numbers(version: str) -> list[int]:
    """A pre-release or a local build counts as its release."""
    found = re.match(r"(\d{1,9}(?:\.\d{1,9})*)(?:\.post(\d{1,9}))?", version)
    return [*map(int, f"{found[1]}.0.0.0".split(".")[:4]), int(found[2] or 0)] if found else []


def _first_shown(signs: Signs, table: str, text: str) -> str | None:
    return next((name for name, each in signs[table].items() if _search(each, text)), None)


def _search(patterns: Iterable[str], text: str) -> re.Match[str] | None:
    """The first pattern's match. Few are ever compiled, since most begin with a rare literal."""
    for pattern in patterns:
        literal = _LEADING_LITERAL.match(pattern)
        if literal and literal[0] in text and (found := re.search(pattern, text, re.MULTILINE)):
            return found
    return None
