"""A training framework's settings: its flags, its Hydra overrides, and torchtitan's TOML file."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import tomli

from firstfault.launch.commands.launch import Launch
from firstfault.launch.configs.tree import MalformedError
from firstfault.launch.text import UNKNOWN, SourceText, Span, Word

_OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.]*)=")
# After any other flag, an unknown word may be more flags, since that flag may be a switch.
_TAKES_VALUE = re.compile(
    r"(?:path|dir|folder|file|model|name|type|load|save|lr|size|degree|length|layers|heads|experts"
    r"|groups|iters|samples|steps|interval|embeddings|split|seed|project|config|module)$"
)


@dataclass
class Settings:
    """The settings by name, with underscores for dashes. A switch has the value "true"."""

    values: dict[str, Word] = field(default_factory=dict)
    spellings: dict[str, str] = field(default_factory=dict)
    may_be_overridden: set[str] = field(default_factory=set)  # by words that cannot be seen
    has_unseen: bool = False  # a variable may hold any number of settings
    takes_arguments: bool = False  # its script passes on "$@"
    has_file: bool = False  # its TOML file was read

    def number(self, name: str) -> int | None:
        return self.values[name].number if name in self.values else None

    def has_any(self, pattern: str) -> bool:
        """Whether a setting whose name matches is given, and may be other than off."""
        words = (word for name, word in self.values.items() if re.search(pattern, name))
        return any(word.text.lower() not in ("false", "null", "0") for word in words)

    def add_toml(self, source: SourceText) -> None:
        """Add what the file sets and the command does not. Raises MalformedError."""
        self.has_file = True
        for name, word in _toml_values(source):
            if name not in self.values:
                self.values[name], self.spellings[name] = word, name
                if self.has_unseen or self.takes_arguments:
                    self.may_be_overridden.add(name)


def read_settings(launch: Launch) -> Settings:
    """The settings among the script's arguments. The last one of a name counts."""
    settings, awaited = Settings(), ""
    for word in launch.script_words[1:]:
        name, awaited = awaited, ""
        if word.text.startswith("--"):
            flag, value = word.partition("=")
            name = flag.text[2:].replace("-", "_")
            awaited = name if value is None else ""
            settings.spellings[name] = flag.text
            word = Word.of("true", flag.span) if value is None else value
        elif override := _OVERRIDE.match(word.text):
            name, word = override[1], word.cut(override.end())
            settings.spellings[name] = name
        elif word.text == UNKNOWN and not _TAKES_VALUE.search(name):
            is_passed_on = bool(word.span and re.match(r"\$\{?[@*]", word.span.text))
            settings.takes_arguments |= is_passed_on
            settings.has_unseen |= not is_passed_on
            settings.may_be_overridden.update(settings.values)
            continue
        if name:
            settings.values[name] = word
            settings.may_be_overridden.discard(name)
    return settings


def _toml_values(source: SourceText) -> Iterator[tuple[str, Word]]:
    """Each `section.key` with its value. One that is not on a plain line of its own is unknown."""
    try:
        document = tomli.loads(source.text)
    except tomli.TOMLDecodeError as fault:
        raise MalformedError(Span(source, fault.pos, fault.pos), fault.msg) from None
    written, section = {}, ""
    for line in source.lines():
        if header := re.match(r"\s*\[\s*([\w.]+)\s*\]", line.text):
            section = header[1]
        elif entry := re.match(r"\s*(\w+)\s*=\s*([^\s#]+)", line.text):
            written[f"{section}.{entry[1]}"] = Word.at(line).cut(*entry.span(2))
    for section, table in document.items():
        for key in table if isinstance(table, dict) else ():
            yield f"{section}.{key}", written.get(f"{section}.{key}", Word.of(UNKNOWN))
