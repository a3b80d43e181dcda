"""Reads a config so that every key is either converted or reported."""

from collections.abc import Mapping
from contextlib import suppress
from enum import StrEnum
from typing import Any, NamedTuple

from kvgrid_cache.types.errors import SetupError
from kvgrid_cache.types.json import JsonObject

_TYPE_NAMES = {dict: "a mapping", list: "a list", str: "text", int: "a whole number", float: "a number"}


class Heading(StrEnum):
    """What a note means for the user. The report has them in this order."""

    DROPPED = "No equivalent, so left out"
    CHANGED = "Works differently"
    TO_DO = "Before you deploy"


class Note(NamedTuple):
    """One line of the report. It quotes no value that could be a secret."""

    heading: Heading
    path: str
    """The key in the user's file. Empty if the note is about no single key."""
    text: str


class Fields:
    """One mapping of the user's config. Take each key that is converted, and then `drop_rest`."""

    def __init__(self, data: object, path: str, notes: list[Note]) -> None:
        if data is not None and not isinstance(data, dict):
            raise SetupError(f"{path} must be a mapping.")
        self.left: JsonObject = {str(key): value for key, value in (data or {}).items() if value is not None}
        """The keys that have not been taken. To Ray, a key with no value is one that was not given."""
        self.path = path
        self.notes = notes

    def path_of(self, key: str) -> str:
        """The path of a whole file is its name and a colon."""
        separator = " " if self.path.endswith(":") else "."
        return separator.join(part for part in (self.path, key) if part)

    def take(self, key: str, *types: type) -> Any:
        """None if the key is absent. Raises `SetupError` if `types` are given, and the value has none of them."""
        value = self.left.pop(key, None)
        if isinstance(value, str) and int in types:
            with suppress(ValueError):  # Ray takes a number in quotes, as templates often write it
                value = int(value) if value.isdecimal() else float(value)
        if value is not None and types and type(value) not in types:
            raise SetupError(f"{self.path_of(key)} must be {' or '.join(_TYPE_NAMES[each] for each in types)}.")
        return value

    def section(self, key: str) -> "Fields":
        return Fields(self.take(key), self.path_of(key), self.notes)

    def note(self, heading: Heading, key: str, text: str) -> None:
        self.notes.append(Note(heading, self.path_of(key), text))

    def drop(self, key: str, reason: str) -> None:
        """Reports the key, if it is there."""
        if self.take(key) is not None:
            self.note(Heading.DROPPED, key, reason)

    def drop_rest(self, reasons: Mapping[str, str] = {}, otherwise: str = "kvgrid has no such setting.") -> None:
        for key in list(self.left):
            self.drop(key, reasons.get(key, otherwise))
