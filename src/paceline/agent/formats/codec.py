"""Turns messages into JSON and back. A message is a NamedTuple, and its annotations are its shape.

A module that defines messages must not put off its annotations with `from __future__`, since
Python 3.9 could not evaluate them here. A message with no fields is an empty tuple, so compare
it with `None` rather than testing its truth.
"""

from __future__ import annotations

import functools
import json
import math
import re
from enum import Enum
from typing import Any, Callable, TypeVar, Union, get_args, get_origin

Message = tuple[object, ...]
_Reader = Callable[[Any], Any]
_Kind = TypeVar("_Kind", bound=type)

_SCALARS = frozenset({str, int, float, bool, type(None)})
_LARGEST = 2**53  # beyond it, a float cannot hold an integer


class MalformedError(ValueError):
    """The data is not of the expected type."""


def stored_as(tag: str) -> Callable[[_Kind], _Kind]:
    """For a record that files hold, so that its class can be renamed."""

    def declare(kind: _Kind) -> _Kind:
        kind._stored_as = tag  # type: ignore[attr-defined]
        return kind

    return declare


def encode(message: Message) -> bytes:
    """One line."""
    return json.dumps(to_json(message), separators=(",", ":")).encode() + b"\n"


def to_json(value: object) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {"type": _tag(type(value)), **dict(zip(value._fields, map(to_json, value)))}
    if isinstance(value, (list, tuple)):
        return list(map(to_json, value))
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return value.value if isinstance(value, Enum) else value


def parser(annotation: Any) -> _Reader:
    """The function that makes such a value from JSON, or raises MalformedError."""
    return lambda data: _reader(annotation)(data)


@functools.cache
def _tag(kind: type) -> str:
    """The one that it declares, or else `node-broken` for `NodeBroken`."""
    return getattr(kind, "_stored_as", re.sub("(?<=.)([A-Z])", r"-\1", kind.__name__).lower())


@functools.cache
def _reader(annotation: Any) -> _Reader:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return lambda data: data
    if origin is Union:
        return _union_reader(arguments)
    if origin is list:
        read_item = _reader(arguments[0])
        return lambda data: list(map(read_item, _exactly(list, data)))
    if origin is dict:
        read_value = _reader(arguments[1])
        return lambda data: {key: read_value(x) for key, x in _exactly(dict, data).items()}
    if issubclass(annotation, Enum):
        members = {member.value: member for member in annotation}
        return lambda data: _look_up(members, data)
    if issubclass(annotation, tuple):
        return _record_reader(annotation)
    return _read_float if annotation is float else functools.partial(_exactly, annotation)


def _union_reader(options: tuple[Any, ...]) -> _Reader:
    """Of one type and None, or of messages."""
    if type(None) in options:
        read = _reader(options[0])
        return lambda data: None if data is None else read(data)
    by_tag = {_tag(option): option for option in options}
    return lambda data: _reader(_look_up(by_tag, _exactly(dict, data).get("type")))(data)


def _record_reader(kind: Any) -> _Reader:
    """A field that has a default may be absent, as it is from a record of an earlier release."""
    readers = {name: _reader(annotation) for name, annotation in kind.__annotations__.items()}
    known = {"type", *readers}
    required = known - kind._field_defaults.keys()

    def read(data: Any) -> Any:
        if not required <= _exactly(dict, data).keys() <= known or data["type"] != _tag(kind):
            raise MalformedError
        return kind(**{name: readers[name](x) for name, x in data.items() if name != "type"})

    return read


def _look_up(table: dict[str, Any], key: object) -> Any:
    if _exactly(str, key) not in table:
        raise MalformedError
    return table[str(key)]


def _read_float(data: Any) -> Any:
    if type(data) is float and math.isfinite(data):
        return data
    return _exactly(int, data)


def _exactly(kind: type, data: Any) -> Any:
    if type(data) is not kind or (isinstance(data, int) and abs(data) >= _LARGEST):
        raise MalformedError
    return data
