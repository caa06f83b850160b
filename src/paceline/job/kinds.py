"""The kinds of value that options take: how each is read, shown in help, and offered."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.job import limits, resources, values
from paceline.job.errors import quote

Schema = dict[str, Any]

_SCALAR = {"type": ["string", "number", "boolean", "null"]}
_LIST = {"type": ["string", "number", "array", "null"], "items": _SCALAR}
_MAPPING = {**_LIST, "type": ["object", "array", "string", "null"], "additionalProperties": _SCALAR}
_NESTED = {**_MAPPING, "additionalProperties": True}
_TIME = r"[\d.]+|([\d.]+ ?(ms|[dhms]) ?)+|(\d+-)?\d+:[0-5]\d:[0-5]\d"


class Kind(NamedTuple):
    read: Callable[[object], Any]
    """Raises ValueError with the remedy."""
    metavar: str
    schema: Schema = _SCALAR
    """It guides an editor, and `read` has the last word."""
    words: tuple[str, ...] = ()
    """What the shell offers."""
    is_path: bool = False
    parts: Callable[[object], Any] | None = None
    """For values that add up over flags, file and target: reads one as a tuple or a dict."""


def _number_or(pattern: str, kind: str = "integer", least: int = 0) -> Schema:
    return {"type": [kind, "string", "null"], "minimum": least, "pattern": f"^({pattern})$"}


def _word(value: object) -> str:
    return values.text(value).strip().lower()


def text(metavar: str) -> Kind:
    return Kind(values.filled, metavar)


def path(metavar: str) -> Kind:
    return Kind(values.filled, metavar, is_path=True)


def one_of(known: tuple[str, ...], noun: str) -> Kind:
    return Kind(values.one_of(known, noun), "NAME", {"enum": [*known, None]}, known)


def count_or_auto(letter: str, least: int, most: int) -> Kind:
    def read(value: object) -> int | str:
        return "auto" if _word(value) == "auto" else values.count(value, least, most, ", or auto")

    return Kind(read, f"{letter}|auto", _number_or(r"\d+|auto", least=least), ("auto",))


def duration(*words: str, may_be_zero: bool = False) -> Kind:
    """In seconds. The words may be `off`, which is read as None, and `auto`."""

    def read(value: object) -> float | str | None:
        if (word := _word(value)) in words:
            return None if word == "off" else word
        if (seconds := values.duration(value)) or may_be_zero:
            return seconds
        raise ValueError("the time must be above zero. Leave the option out for its default.")

    schema = _number_or("|".join((_TIME, *words)), "number")
    return Kind(read, "T|auto" if "auto" in words else "T", schema, tuple(sorted(words)))


def _name(value: object) -> str:
    name = values.filled(value)
    if len(name) > 200:
        raise ValueError(f"{quote(name)} is longer than 200 characters. Shorten it.")
    return name


def _image(value: object) -> str:
    name = values.filled(value)
    if name.startswith("-") or not name.isprintable() or (" " in name and not os.path.exists(name)):
        raise ValueError(f"{quote(name)} is not the name of an image. Write REGISTRY/NAME:TAG.")
    return name


def _command(value: object) -> tuple[str, ...]:
    words = values.words(value)
    if not words or not words[0]:
        raise ValueError("there is no script. Name one, as in: train.py --lr 0.1")
    return words


SWITCH = Kind(
    values.switch, "", {"enum": [True, False, "true", "false", "yes", "no", "on", "off", None]}
)
COMMAND = Kind(_command, "", {"type": ["string", "array"], "items": _SCALAR, "minItems": 1})
ARGUMENTS = Kind(values.words, "ARGS", _LIST)
NAME = Kind(_name, "NAME")
NODES = Kind(values.node_range, "N|MIN:MAX", _number_or(r"\d+(:\d+)?", least=1))
RANKS = Kind(values.ranks, "0,3", _LIST)
VARIABLES = Kind(values.variables, "K=V", _MAPPING, parts=values.variables)
SECRETS = Kind(values.secret_names, "K", _LIST, parts=values.secret_names)
SETTINGS = Kind(resources.options, "KEY=VALUE", _NESTED, parts=resources.options)
CHECK_LIMITS = Kind(limits.read, "", _NESTED, parts=resources.options)
IMAGE = Kind(_image, "IMAGE")
GPUS = Kind(resources.gpus, "[TYPE:]N", _number_or(r"([\w./-]+:)?\d+"))
CPUS = Kind(resources.cpus, "N", _number_or(r"[\d.]+", "number"))
MEBIBYTES = Kind(
    resources.memory, "SIZE", {"type": ["string", "null"], "pattern": r"^[\d.]+ ?[MGTmgt]i?[Bb]?$"}
)
CODE = Kind(resources.code, "DIR|none", is_path=True)
MOUNTS = Kind(resources.mounts, "SOURCE:PATH", _LIST, is_path=True, parts=resources.mounts)
