"""Options as they were given, each with the place where it stands."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

from paceline.job.errors import UsageError, given_at, not_utf8, quote, suggest
from paceline.job.options import OPTIONS

T = TypeVar("T")

SIZE_LIMIT = 128 << 10

ALIASES = {"nnodes": "nodes", "nproc_per_node": "procs", "secrets": "secret"}
ALIASES |= {"options": "option", "mounts": "mount"}


class Setting(NamedTuple):
    value: object
    where: str

    def read(self, reader: Callable[[object], T]) -> T:
        with given_at(self.where):
            return reader(self.value)


Settings = dict[str, Setting]


def field_of(key: str) -> str | None:
    name = key.replace("-", "_")
    name = ALIASES.get(name, name)
    return name if name in OPTIONS else None


def origins(settings: Settings) -> dict[str, str]:
    return {name: setting.where for name, setting in settings.items()}


def add(settings: Settings, key: str, value: object, where: str) -> None:
    """Add a file's key in any of its spellings."""
    name = field_of(key)
    if name is None:
        hint = suggest(key.replace("-", "_"), OPTIONS, "keys")
        raise UsageError(f"unknown key {quote(key)}. {hint}", where)
    if name in settings:
        first = settings[name].where.rpartition(": ")[0]
        raise UsageError(f"{quote(key)} repeats the key at {first}. Remove one of them.", where)
    settings[name] = Setting(value, f"{where}: {key}")


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise UsageError(f"cannot read it: {error.strerror}. Check the path.", str(path)) from None
    if len(data) > SIZE_LIMIT:
        raise UsageError(
            f"the file is larger than {SIZE_LIMIT >> 10} KiB. Keep data in a file of its own.",
            str(path),
        )
    return data


def read_text(path: Path, errors: str = "strict") -> str:
    """UTF-8, with or without a byte-order mark, and with any line ends."""
    try:
        text = read_bytes(path).decode("utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise not_utf8(path, error.object[: error.start].count(b"\n") + 1) from None
    if "\0" in text:  # UTF-16 with no mark decodes, but as other text
        raise not_utf8(path, text.partition("\0")[0].count("\n") + 1)
    return text.replace("\r\n", "\n").replace("\r", "\n")
