"""Turns messages into JSON and back. A message is a NamedTuple, and its annotations are its shape.

A module that defines messages must not put off its annotations with `from __future__`, since
Python 3.9 could not evaluate them here. A message with no fields is an empty tuple, so compare
it with `None` rather than testing its truth. In `Annotated[T, check]`, the value must pass `check`.
"""

from __future__ import annotations

import functools
import json
import math
import re
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, Callable, TypeVar, Union, get_args, get_origin

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform(**_: object) -> Callable[[type], type]:
        return lambda kind: kind


Message = tuple[object, ...]
_Reader = Callable[[Any], Any]
_Kind = TypeVar("_Kind", bound=type)

_SCALARS = frozenset({str, int, float, bool, type(None)})
_LARGEST = 2**53  # beyond it, a float cannot hold an integer

Amount = Annotated[float, lambda number: abs(number) < _LARGEST]
"""A number that is safe to calculate with."""


class MalformedError(ValueError):
    """The data is not of the expected type."""


@dataclass_transform(kw_only_default=True)
class Record:
    """Like a dataclass, whose import would slow every start. Its readers ignore unknown keys."""

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and to_json(self) == to_json(other)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def fill_in(self) -> None:
        """Called on one that was read, for an absent field whose value follows from the others."""


def untagged(kind: _Kind) -> _Kind:
    """For a part of a record, which is stored with no `type`. Its readers ignore unknown keys."""
    return stored_as("")(kind)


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
    if isinstance(value, Record) or hasattr(value, "_fields"):
        kind: type = type(value)
        fields = {name: to_json(getattr(value, name)) for name in fields_of(kind)}
        return {"type": _tag(kind), **fields} if _tag(kind) else fields
    if isinstance(value, (list, tuple)):
        return list(map(to_json, value))
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    return value.value if isinstance(value, Enum) else value


def parser(annotation: Any) -> _Reader:
    """The function that makes such a value from JSON, or raises MalformedError."""
    return lambda data: _reader(annotation)(data)


@functools.cache
def fields_of(kind: type) -> dict[str, Any]:
    """Each with its annotation."""
    owners = (getattr(owner, "__annotations__", {}) for owner in kind.__mro__)
    return {name: annotation for own in owners for name, annotation in own.items()}


@functools.cache
def _tag(kind: type) -> str:
    """The one that it declares, or else `node-broken` for `NodeBroken`."""
    return getattr(kind, "_stored_as", re.sub("(?<=.)([A-Z])", r"-\1", kind.__name__).lower())


@functools.cache
def _reader(annotation: Any) -> _Reader:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return lambda data: data
    if origin is Annotated:
        read = _reader(arguments[0])
        return lambda data: _passing(arguments[1], read(data))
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
    if issubclass(annotation, (tuple, Record)):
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
    readers = {name: _reader(annotation) for name, annotation in fields_of(kind).items()}
    is_a_record, tag = issubclass(kind, Record), _tag(kind)
    defaults = dir(kind) if is_a_record else kind._field_defaults
    required, known = readers.keys() - defaults, {"type", *readers}
    is_strict = tag and not is_a_record

    def read(data: Any) -> Any:
        keys = _exactly(dict, data).keys()
        if not required <= keys or data.get("type", "") != tag or (is_strict and keys - known):
            raise MalformedError
        found = kind(**{name: readers[name](x) for name, x in data.items() if name in readers})
        if is_a_record:
            found.fill_in()
        return found

    return read


def _passing(check: Callable[[Any], object], value: Any) -> Any:
    if not check(value):
        raise MalformedError
    return value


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
