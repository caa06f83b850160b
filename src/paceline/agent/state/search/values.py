"""Turns what a script has made during training into plain types and arrays, and back.

Pickle would not do. An object may hold a file, or be of a class with no importable name. And what
the new attempt has made itself, as in `on_train_begin`, must keep its identity for hooks.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import gc
import marshal
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from importlib.util import MAGIC_NUMBER
from types import BuiltinFunctionType, CellType, FunctionType, MethodType
from typing import Any, Callable

from ..interface import UnkeepableError
from . import kinds
from .kinds import SCALARS, Leaves


class Absent:
    """Stands for a value that is not there, or that belongs to the process and is left as it is."""


OPAQUE, RESOURCE = ("opaque",), ("resource",)
"""Neither is stored. The second is a file, a client or the like."""
_UNNUMBERED = -1
_CALLABLES = (FunctionType, BuiltinFunctionType, MethodType, CellType, functools.partial)
_VALUE_MODULES = ("numpy", "pathlib", "decimal", "fractions", "array")
_VALUE_NAMES = {"dtype", "device", "Size", "range", "slice", "bytearray"}


class Encoder:
    def __init__(
        self,
        leaves: Leaves,
        paths: Mapping[int, str],
        viewed: Callable[[Any], str | None],
        packages: Collection[str],
        frozen: bool,
    ) -> None:
        """`paths`: of the objects that were there at the start, by id.

        `viewed` gives the path of the weight or buffer whose memory an array shares.
        """
        self.refuses_iterators = True
        self._leaves = leaves
        self._paths = paths
        self._viewed = viewed
        self._packages = packages
        self._frozen = frozen
        self._numbers: dict[int, int] = {}
        self._classes: dict[type, tuple[Any, ...]] = {}
        self._kept: list[object] = []  # so that no id is used twice

    def encode(self, value: Any, where: str) -> Any:
        """A scalar stands for itself. All else becomes a tuple that begins with its kind."""
        if type(value) in SCALARS:
            return value
        if id(value) in self._paths:
            return "known", self._paths[id(value)]
        if id(value) in self._numbers:
            return "again", self._numbers[id(value)]
        if isinstance(value, type):
            return self._class(value, where)
        number = self._numbers[id(value)] = len(self._kept)
        self._kept.append(value)
        node = self._encode(value, where)
        if node is OPAQUE or node is RESOURCE:
            del self._numbers[id(value)]
            return node
        return (node[0], number, *node[1:])

    def key(self, key: Any, where: str) -> Any:
        """Tables are often by `id(parameter)`, which is another number in each process."""
        is_an_id = type(key) is int and key in self._paths
        return ("id", self._paths[key]) if is_an_id else self.encode(key, where)

    def contents(self, container: Any, where: str) -> list[Any]:
        if isinstance(container, dict):
            return [(self.key(k, where), self.encode(x, where)) for k, x in [*container.items()]]
        if SCALARS.issuperset(map(type, container)):
            return list(container)
        return [self.encode(item, where) for item in [*container]]

    def _class(self, kind: type, where: str) -> tuple[Any, ...]:
        """In full each time, since decoding skips the class of an object that is there already."""
        if kind not in self._classes:
            node = self._callable(kind, where)
            self._classes[kind] = node if node is OPAQUE else (node[0], _UNNUMBERED, *node[1:])
        return self._classes[kind]

    def _encode(self, value: Any, where: str) -> tuple[Any, ...]:
        kind, leaves = type(value), self._leaves
        if leaves.is_array(value):
            if path := self._viewed(value):
                return "view", path
            stored = leaves.store(value, self._frozen)
            return OPAQUE if stored is None else ("array", stored)
        if kinds.is_a_generator(value):
            return "generator", pickle.dumps(value), kinds.generator_state(value)
        if isinstance(value, _CALLABLES):
            return self._callable(value, where)
        if _is_a_plain_value(value):
            with contextlib.suppress(pickle.PicklingError, TypeError):
                return "value", pickle.dumps(value)
            return OPAQUE
        if kinds.is_a_service(kind):
            return RESOURCE
        if kinds.is_an_iterator(value):
            if kinds.is_over_a_sequence(value):
                _, (sequence,), *place = value.__reduce__()
                return "iterator", self.encode(sequence, where), place
            if kind.__name__ == "count":
                return "count", repr(value)[len("count(") : -1].split(",")
            if self.refuses_iterators:
                raise unkeepable_iterator(where)
            return OPAQUE
        if leaves.is_data(value):
            return OPAQUE
        is_a_container = isinstance(value, kinds.CONTAINERS)
        is_a_transform = callable(value) and hasattr(value, "__dict__")
        if not (
            is_a_container or is_a_transform or kinds.may_hold_state(value, leaves, self._packages)
        ):
            return OPAQUE
        held = {name: getattr(value, name) for name in kinds.slots(kind) if hasattr(value, name)}
        held.update(getattr(value, "__dict__", {}))
        if isinstance(value, (defaultdict, deque)):
            setting = "maxlen" if isinstance(value, deque) else "default_factory"
            held[setting] = getattr(value, setting)
        return (
            "object",
            self.encode(kind, where),
            kind.__qualname__,
            self.contents(value, where) if is_a_container else None,
            {name: self.encode(x, f"{where}.{name}") for name, x in held.items()},
            [name for name in held if name.endswith("hooks")],
        )

    def _callable(self, value: Any, where: str) -> tuple[Any, ...]:
        if isinstance(value, MethodType):
            return "method", self.encode(value.__self__, where), self.encode(value.__func__, where)
        if isinstance(value, functools.partial):
            return "partial", self.encode([value.func, value.args, value.keywords], where)
        if isinstance(value, CellType):
            return "cell", self.contents(gc.get_referents(value), where)
        owner = getattr(value, "__self__", None)
        is_native = type(value) is BuiltinFunctionType and isinstance(owner, (type, type(None)))
        with contextlib.suppress(pickle.PicklingError, TypeError):
            if is_native or _has_a_name(value):
                return "value", pickle.dumps(value)
        if not (isinstance(value, FunctionType) and kinds.is_own(value.__module__ or "")):
            return OPAQUE
        code = value.__module__, MAGIC_NUMBER, marshal.dumps(value.__code__), value.__name__
        return "function", code, self.encode([value.__closure__, value.__defaults__], where)


class ValueDecoder:
    def __init__(self, leaves: Leaves, objects: Mapping[str, Any], known: Collection[int]) -> None:
        self._leaves = leaves
        self._objects = objects
        self._known = known
        self._made: dict[int, Any] = {}
        self._used: set[int] = set()

    def decode(self, node: Any, present: Any = Absent) -> Any:
        """`present`: what stands in its place now. It is filled again where it can be."""
        if type(node) is not tuple:
            return node
        if len(node) == 1:
            return present
        kind, number, *fields = node
        if kind == "known":
            return self._objects.get(number, present)
        if kind == "id":
            return id(self._objects[number]) if number in self._objects else Absent
        if kind == "again":
            return self._made.get(number, present)
        if kind == "function":
            return self._function(number, present, *fields)
        if id(present) in self._known or id(present) in self._used:
            present = Absent
        if kind == "object":
            return self._object(number, present, *fields)
        if kind == "cell":
            self._made[number] = cell = present if type(present) is CellType else CellType()
            for value in self._items(fields[0], gc.get_referents(cell)):
                cell.cell_contents = value
            return cell
        self._made[number] = made = self._leaf(kind, present, *fields)
        self._used.add(id(made))
        return made

    def fill(self, container: Any, contents: list[Any]) -> None:
        if isinstance(container, dict):
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            earlier = dict(container)
            base.clear(container)
            for stored_key, node in contents:
                key = self.decode(stored_key)
                if (value := self.decode(node, earlier.get(key, Absent))) is not Absent:
                    base.__setitem__(container, key, value)
            return
        items = self._items(contents, list(container))
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)

    def fill_hooks(self, hooks: Any, contents: list[Any]) -> None:
        """The script may have added or removed some as it trained."""
        earlier = [*hooks.items(), *((-n, Absent) for n in range(1, len(contents) + 1))]
        hooks.clear()
        for node, (key, present) in zip(contents, earlier):
            if (hook := self.decode(node, present)) is not Absent:
                hooks[key] = hook

    def _function(self, number: int, present: Any, stored: Any, surroundings: Any) -> Any:
        """A lambda, or one that another function has defined."""
        module, magic, code, name = stored
        is_there = type(present) is FunctionType and present.__name__ == name
        if is_there and id(present) not in self._known:
            self._made[number] = present
            self.decode(surroundings, [present.__closure__, present.__defaults__])
            return present
        if magic != MAGIC_NUMBER:
            raise ValueError(f"the function {name} is another Python's")
        closure, defaults = self.decode(surroundings)
        made = FunctionType(marshal.loads(code), vars(sys.modules[module]), name, defaults, closure)
        self._made[number] = made
        return made

    def _items(self, contents: list[Any], present: list[Any]) -> list[Any]:
        if SCALARS.issuperset(map(type, contents)):
            return contents
        present = present + [Absent] * len(contents)
        decoded = (self.decode(node, x) for node, x in zip(contents, present))
        return [None if item is Absent else item for item in decoded]

    def _leaf(self, kind: str, present: Any, first: Any, second: Any = None) -> Any:
        if kind == "array":
            return self._leaves.load(first, present)
        if kind == "method":
            owner = self.decode(first, getattr(present, "__self__", Absent))
            function = self.decode(second)
            return present if Absent is owner or Absent is function else MethodType(function, owner)
        if kind == "partial":
            held = (
                [present.func, present.args, dict(present.keywords)]
                if isinstance(present, functools.partial)
                else Absent
            )
            function, args, keywords = self.decode(first, held)
            return present if function is None else functools.partial(function, *args, **keywords)
        if kind == "view":
            return self._objects[first].detach()
        if kind == "iterator":
            iterator: Any = iter(self.decode(first))
            for place in second:
                iterator.__setstate__(place)
            return iterator
        if kind == "count":
            numbers = (float(x) if "." in x else int(x) for x in first)
            return sys.modules["itertools"].count(*numbers)
        value = pickle.loads(first)
        if kind == "generator" and type(present) is type(value):
            kinds.set_generator_state(present, second)
            return present
        return value

    def _object(
        self,
        number: int,
        present: Any,
        stored_kind: Any,
        name: str,
        contents: list[Any] | None,
        attributes: dict[str, Any],
        hooks: list[str],
    ) -> Any:
        is_there = present is not Absent and type(present).__qualname__ == name
        kind: Any = type(present) if is_there else self.decode(stored_kind)
        if kind is Absent:
            raise TypeError(f"the script has not yet made the class {name}")
        if issubclass(kind, (tuple, frozenset)):
            items = self._items(contents or [], list(present) if is_there else [])
            is_named = hasattr(kind, "_make")
            self._made[number] = made = kind._make(items) if is_named else kind(items)
            return made
        attributes = dict(attributes)
        made = present if is_there else kind.__new__(kind)
        if issubclass(kind, deque):
            deque.__init__(made, (), attributes.pop("maxlen"))
        self._made[number] = made
        self._used.add(id(made))
        for attribute, node in attributes.items():
            earlier = attribute_of(made, attribute)
            if attribute not in hooks or earlier is Absent:
                set_attribute(made, attribute, self.decode(node, earlier))
        if contents is not None:
            self.fill(made, contents)
        return made


def attribute_of(owner: Any, name: str) -> Any:
    """Past any `__getattr__` of its own, which may not work before it is filled."""
    try:
        return object.__getattribute__(owner, name)
    except AttributeError:
        return Absent


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if value is Absent:
        return
    if name in kinds.slots(type(owner)) or not hasattr(owner, "__dict__"):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def unkeepable_iterator(where: str) -> UnkeepableError:
    return UnkeepableError(f"{where} is an iterator, whose place cannot be saved")


def _is_a_plain_value(value: object) -> bool:
    kind = type(value)
    if isinstance(value, enum.Enum):
        return _has_a_name(kind)
    is_a_value = kind.__name__ in _VALUE_NAMES or kind.__module__.startswith(_VALUE_MODULES)
    return is_a_value and not callable(value) and kind.__name__ != "memmap"


def _has_a_name(value: Any) -> bool:
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value
