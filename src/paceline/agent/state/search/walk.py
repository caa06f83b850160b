"""Walks all that a training can reach, and notes how it was as training began."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from . import kinds
from .kinds import SCALARS, Leaves
from .values import Absent, attribute_of, set_attribute

_MOST_OBJECTS = 500_000
_SMALL = 2048
"""A larger container is only sampled."""
_FEW, _MANY = 32, 1024
"""A longer list of rows, or of other things, is data. Its items are not looked into."""
_SAMPLE = 64


class Scope(NamedTuple):
    """Where to look."""

    roots: Mapping[str, object]
    """Each is looked into, whatever its class."""
    foreign: Mapping[str, object] = {}
    """Objects that other parts of the snapshot hold, or that nobody should."""
    skipped: Mapping[int, Collection[str]] = {}
    """Attributes, by the id of their object."""
    packages: Collection[str] = ()
    """Those whose objects count as the script's own, such as that of a trainer's subclass."""
    is_data: bool = False
    """Loaders and what they hold. They are looked at as often as a batch is fetched."""
    being_set_up: Collection[int] = ()
    """The ids of objects that a script with its own loop has yet to finish, as its module."""

    @property
    def is_a_loops(self) -> bool:
        """The script runs the loop itself, so new variables and iterators are its own business."""
        return bool(self.being_set_up)


class Table:
    """A dict, or the attributes of an object, a class, a module or a closure."""

    __slots__ = (
        "before",
        "is_closed",
        "live",
        "names",
        "owner",
        "path",
        "restored",
        "skipped",
        "values",
    )

    def __init__(
        self, path: str, owner: Any, skipped: Collection[str], is_attributes: bool
    ) -> None:
        self.path = path
        self.owner = owner if is_attributes else None
        self.skipped = skipped
        self.is_closed = False
        self.restored: Collection[Any] = ()
        """These keys count as changed for good, since the next attempt may begin otherwise."""
        self.names = ["cell_contents"] if type(owner) is CellType else []
        if is_attributes and hasattr(type(owner), "__slots__"):
            self.names = kinds.slots(type(owner))
        self.live = getattr(owner, "__dict__", {}) if is_attributes else owner
        self.before = dict(self.read())
        self.values = tuple(self.before.values())

    def read(self) -> Mapping[Any, Any]:
        if not self.names:
            return self.live
        found = dict(self.live)
        for name in self.names:
            try:
                found[name] = attribute_of(self.owner, name)
            except ValueError:  # an empty cell
                continue
        return {name: value for name, value in found.items() if value is not Absent}

    def is_unchanged(self) -> bool:
        now = self.read()
        return len(now) == len(self.values) and all(map(operator.is_, now.values(), self.values))

    def write(self, key: Any, value: Any) -> None:
        """`Absent` removes it."""
        if not isinstance(self.restored, set):
            self.restored, self.values = set(), (Absent,)
        self.restored.add(key)
        if isinstance(self.owner, type) or key in self.names:
            if value is Absent:
                delattr(self.owner, key)
            elif isinstance(self.owner, type):
                setattr(self.owner, key, value)
            else:
                set_attribute(self.owner, key, value)
        elif value is Absent:
            self.live.pop(key, None)
        else:
            self.live[key] = value


class Bulk:
    """A list, a set or a large dict. It is stored whole once it has changed."""

    __slots__ = ("before", "container", "holds_hooks", "path")

    def __init__(self, path: str, container: Any) -> None:
        self.path = path
        self.container = container
        self.holds_hooks = path.endswith(kinds.HOOKS)
        """Its keys are numbers that each process draws anew, so only their order counts."""
        self.before = self._sample()

    def is_unchanged(self) -> bool:
        if not self.container:
            return not self.before[0]
        size, items = self._sample()
        return size == self.before[0] and all(map(operator.is_, items, self.before[1]))

    def _sample(self) -> tuple[int, tuple[Any, ...]]:
        container = self.container
        if len(container) > _SMALL and isinstance(container, list):
            return len(container), (*container[:: len(container) // _SAMPLE], container[-1])
        items = container.values() if isinstance(container, dict) else container
        return len(container), tuple(itertools.islice(items, _SMALL))


class Baseline:
    def __init__(self, scope: Scope, leaves: Leaves, most_items: int) -> None:
        """`most_items`: how long a list of arrays can be, and still be one for each parameter."""
        self.objects: dict[str, Any] = dict(scope.foreign)
        self.paths = {id(value): path for path, value in scope.foreign.items()}
        self.tables: dict[str, Table] = {}
        self.bulks: dict[str, Bulk] = {}
        self.arrays: list[str] = []
        self.tokens: dict[str, object] = {}
        """Of numpy's arrays, generators and iterators: something that changes when they do."""
        self._scope = scope
        self._leaves = leaves
        self._most_items = max(most_items, _MANY)
        self._queue: deque[tuple[str, Any, bool]] = deque()
        for root in scope.roots.items():  # in turn, so that an earlier root gives the path
            self._queue.append((*root, True))
            while self._queue and len(self.objects) < _MOST_OBJECTS:
                with contextlib.suppress(Exception):  # a proxy may refuse to be looked at
                    self._visit(*self._queue.popleft())

    def _visit(self, path: str, value: Any, is_a_root: bool) -> None:
        if id(value) in self.paths or type(value) in SCALARS:
            return
        children = self._children(path, value, is_a_root)
        if children is None:
            return
        self.paths[id(value)], self.objects[path] = path, value
        self._queue.extend((name, x, False) for name, x in children if type(x) not in SCALARS)

    def _children(self, path: str, value: Any, is_a_root: bool) -> Iterable[tuple[str, Any]] | None:
        """None if it is nothing that a later attempt need know by its path."""
        kind = type(value)
        if self._leaves.is_array(value):
            self.arrays.append(path)
            return ()
        if issubclass(kind, kinds.CONTAINERS):
            found = self._items(path, value)
            has_attributes = kinds.is_own(kind.__module__) and hasattr(value, "__dict__")
            return (
                [*found, *self._attributes(f"{path}.__dict__", value)] if has_attributes else found
            )
        if kinds.is_numpys(value) or kinds.is_a_generator(value) or kinds.is_an_iterator(value):
            self.tokens[path] = token_of(value)
            return ()
        if kind is MethodType:
            return [(f"{path}.__self__", value.__self__)]
        if kind is functools.partial:
            return [(f"{path}.args", (value.func, *value.args, *value.keywords.values()))]
        if kind is FunctionType:
            return self._of_a_function(path, value) if kinds.is_own(value.__module__ or "") else ()
        if issubclass(kind, type):
            return self._attributes(path, value) if kinds.is_own(value.__module__) else None
        if issubclass(kind, ModuleType):
            return self._attributes(path, value) if is_a_root else None
        if kind is CellType:
            return self._attributes(path, value)
        is_a_transform = self._scope.is_data and callable(value) and hasattr(value, "__dict__")
        if is_a_transform and not kinds.is_a_service(kind):
            return self._attributes(path, value)
        if is_a_root or kinds.may_hold_state(value, self._leaves, self._scope.packages):
            own = [base for base in kind.__mro__ if kinds.is_own(base.__module__)]
            classes = [(f"{base.__module__}.{base.__qualname__}", base) for base in own]
            return [*self._attributes(path, value), *classes]
        return None

    def _attributes(self, path: str, owner: Any) -> Iterator[tuple[str, Any]]:
        skipped = self._leaves.skipped(owner)
        if more := self._scope.skipped.get(id(owner)):
            skipped = {*skipped, *more}
        table = self.tables[path] = Table(path, owner, skipped, is_attributes=True)
        table.is_closed = id(owner) in self._scope.being_set_up
        for name, value in table.before.items():
            is_special = name[:2] == "__" and type(value) is not FunctionType
            if name not in skipped and not is_special:
                yield f"{path}.{name}", value

    def _items(self, path: str, container: Any) -> list[tuple[str, Any]]:
        is_small = len(container) <= max(_SMALL, self._most_items)
        if isinstance(container, dict) and is_small and not path.endswith(kinds.HOOKS):
            self.tables[path] = Table(path, container, (), is_attributes=False)
        elif not isinstance(container, (tuple, frozenset)):
            self.bulks[path] = Bulk(path, container)
        if not container or isinstance(container, (set, frozenset)):
            return []
        values = container.values() if isinstance(container, dict) else container
        are_rows = type(container) is not dict and isinstance(next(iter(values)), (dict, tuple))
        is_data = self._scope.is_data or are_rows
        if len(container) > (_FEW if is_data else self._most_items):
            return []
        keys: Iterable[object] = container if isinstance(container, dict) else range(len(container))
        if path.endswith(kinds.HOOKS):
            keys = range(len(container))
        return [(f"{path}[{self._name(*x)}]", y) for x, y in zip(enumerate(keys), values)]

    def _name(self, at: int, key: object) -> str:
        """One that is the same in every process."""
        if type(key) is int and key in self.paths:
            return f"id({self.paths[key]})"
        return repr(key) if type(key) in SCALARS else self.paths.get(id(key), f"#{at}")

    def _of_a_function(self, path: str, function: FunctionType) -> Iterator[tuple[str, Any]]:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            yield f"{path}.{name}", cell
        if function.__defaults__:
            yield f"{path}.__defaults__", function.__defaults__
        yield f"{path}.__dict__", vars(function)


def token_of(value: Any) -> object:
    if kinds.is_numpys(value):
        return value.shape, value.flat[:: value.size // (_SMALL * 8) * (_SMALL // 8) + 1].tobytes()
    return kinds.generator_state(value) if kinds.is_a_generator(value) else kinds.place_of(value)
