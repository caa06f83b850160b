"""The kinds of value that options take: how each is read, shown in help, and offered."""

from __future__ import annotations

import contextlib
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


class ValueKind(NamedTuple):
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


def text(metavar: str) -> ValueKind:
    return ValueKind(values.filled, metavar)


def path(metavar: str) -> ValueKind:
    return ValueKind(values.filled, metavar, is_path=True)


def one_of(known: tuple[str, ...], noun: str) -> ValueKind:
    return ValueKind(values.one_of(known, noun), "NAME", {"enum": [*known, None]}, known)


def count_or_auto(letter: str, least: int, most: int) -> ValueKind:
    def read(value: object) -> int | str:
        return "auto" if _word(value) == "auto" else values.count(value, least, most, ", or auto")

    return ValueKind(read, f"{letter}|auto", _number_or(r"\d+|auto", least=least), ("auto",))


def duration(*words: str, may_be_zero: bool = False) -> ValueKind:
    """In seconds. The words may be `off`, which is read as None, and `auto`."""

    def read(value: object) -> float | str | None:
        if (word := _word(value)) in words:
            return None if word == "off" else word
        if (seconds := values.duration(value)) or may_be_zero:
            return seconds
        raise ValueError("the time must be above zero. Leave the option out for its default.")

    schema = _number_or("|".join((_TIME, *words)), "number")
    return ValueKind(read, "T|auto" if "auto" in words else "T", schema, tuple(sorted(words)))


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


def _url(value: object) -> str:
    """The error must not quote it, since it is a secret."""
    from urllib.parse import urlsplit

    url = value.strip() if isinstance(value, str) else ""
    with contextlib.suppress(ValueError):
        parts, is_plain = urlsplit(url), url.isascii() and url.isprintable() and " " not in url
        if is_plain and parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("this is no address to post to. Write https://HOST/PATH, in ASCII.")


def _command(value: object) -> tuple[str, ...]:
    words = values.words(value)
    if not words or not words[0]:
        raise ValueError("there is no script. Name one, as in: train.py --lr 0.1")
    return words


SWITCH = ValueKind(
    values.switch, "", {"enum": [True, False, "true", "false", "yes", "no", "on", "off", None]}
)
COMMAND = ValueKind(_command, "", {"type": ["string", "array"], "items": _SCALAR, "minItems": 1})
ARGUMENTS = ValueKind(values.words, "ARGS", _LIST)
NAME = ValueKind(_name, "NAME")
URL = ValueKind(_url, "URL")
NODES = ValueKind(values.node_range, "N|MIN:MAX", _number_or(r"\d+(:\d+)?", least=1))
RANKS = ValueKind(values.ranks, "0,3", _LIST)
VARIABLES = ValueKind(values.variables, "K=V", _MAPPING, parts=values.variables)
SECRETS = ValueKind(values.secret_names, "K", _LIST, parts=values.secret_names)
SETTINGS = ValueKind(resources.options, "KEY=VALUE", _NESTED, parts=resources.options)
CHECK_LIMITS = ValueKind(limits.read, "", _NESTED, parts=resources.options)
IMAGE = ValueKind(_image, "IMAGE")
GPUS = ValueKind(resources.gpus, "[TYPE:]N", _number_or(r"([\w./-]+:)?\d+"))
CPUS = ValueKind(resources.cpus, "N", _number_or(r"[\d.]+", "number"))
MEBIBYTES = ValueKind(
    resources.memory, "SIZE", {"type": ["string", "null"], "pattern": r"^[\d.]+ ?[MGTmgt]i?[Bb]?$"}
)
CODE = ValueKind(resources.code, "DIR|none", is_path=True)
MOUNTS = ValueKind(resources.mounts, "SOURCE:PATH", _LIST, is_path=True, parts=resources.mounts)
