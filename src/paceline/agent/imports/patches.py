"""Notices when a module that the script uses is changed from outside: a monkey patch."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from .module_origin import OURS, STANDARD, ModuleOrigins, namespace, top_level
from .traced_call import TracedCall

# Their state is followed in detail elsewhere.
_UNWATCHED = {"sys", "warnings", "__main__", "os.putenv", "os.unsetenv"}
# ml_dtypes, under JAX and TensorFlow, adds names such as bfloat16, which were errors before.
_UNWATCHED.add("numpy.sctypeDict")
# torch counts in it the hooks that are registered, also ours. Many modules export the class.
_HOOK_COUNTER = "RemovableHandle.next_id"
_GONE = object()
_LARGE = 1000
_DEPTH = 2  # how far to look into the values of a module


def _members(value: object) -> list[object] | None:
    """What a container or a plain object of settings holds, found without running its code."""
    kind = type(value)
    found: Any = value
    if issubclass(kind, dict):
        return [*dict.keys(found), *dict.values(found)] if dict.__len__(found) < _LARGE else None
    if kind in (list, set):
        return list(found) if len(found) < _LARGE else None
    if callable(value) or issubclass(kind, ModuleType) or kind.__module__ == "logging":
        return None
    public = [item for name, item in list(namespace(value).items()) if str(name)[:1] != "_"]
    return public or None


def _same(now: Sequence[object] | None, before: Sequence[object]) -> bool:
    return now is not None and len(now) == len(before) and all(map(operator.is_, now, before))


def _is_our_wrapper(value: object) -> bool:
    """The runner puts it there in every worker, warm or cold, and it changes no result."""
    if type(value) is TracedCall:
        value = value.call
    return type(value) is FunctionType and value.__code__.co_filename.startswith(
        (OURS + "runner/", OURS + "libraries/")
    )


_bases = vars(type)["__bases__"].__get__  # runs no code of a metaclass


class _Table:
    """The attributes of one module or class, as they were."""

    def __init__(self, label: str, owner: object, standard: bool) -> None:
        self.label = label
        self.packages = {top_level(label)}
        """All through which the script can reach it."""
        self._owner = owner
        self.is_class = issubclass(type(owner), type)
        self._standard = standard
        self.record()

    def record(self) -> None:
        if self.is_class:
            self._live: Any = vars(self._owner)
            names = [
                key
                for key in list(self._live)
                if (key.endswith("__") or not key.startswith("_"))
                and not f"{self.label}.{key}".endswith(_HOOK_COUNTER)
            ]
        else:
            self._live = namespace(self._owner)
            names = [
                key
                for key, value in list(self._live.items())
                if not key.startswith("_")
                and f"{self.label}.{key}" not in _UNWATCHED
                # The standard library caches in public names.
                and (callable(value) or not self._standard)
            ]
        self.values = {name: self._live[name] for name in names}
        self._contents: list[tuple[str, object, list[object]]] = []
        level = [] if self.is_class else list(self.values.items())
        for _ in range(_DEPTH):
            found = [(n, v, held) for n, v in level if (held := _members(v)) is not None]
            self._contents += found
            level = [(name, member) for name, _, held in found for member in held][:_LARGE]

    def get(self, name: str) -> object:
        return self._live.get(name, _GONE)

    def set(self, name: str, value: object) -> None:
        """Change an attribute in a way that counts as no patch."""
        if self.is_class:
            if value is _GONE:
                delattr(self._owner, name)
            else:
                setattr(self._owner, name, value)
        elif value is _GONE:
            del self._live[name]
        else:
            self._live[name] = value
        self.values[name] = value

    def replaced(self) -> list[Patch]:
        found = []
        now = list(map(self._live.get, self.values, itertools.repeat(_GONE)))
        if not all(map(operator.is_, now, self.values.values())):
            for (name, before), after in zip(self.values.items(), now):
                if after is not before and not _is_our_wrapper(after):
                    found.append(Patch(self, name, before, after))
        return found

    def patches(self) -> list[Patch]:
        found = self.replaced()
        for name, value, held in self._contents:
            if not _same(_members(value), held):
                found.append(Patch(self, name, value, value))
        return found


class Patch(NamedTuple):
    table: _Table
    name: str
    before: object
    after: object

    @property
    def label(self) -> str:
        return f"{self.table.label}.{self.name}"

    @property
    def in_place(self) -> bool:
        """The attribute is the same object, whose contents have changed."""
        return self.before is self.after

    def is_missed_by(self, module: dict[str, object]) -> bool:
        """Whether that module took the old value: under the same name, or else as a callable."""
        if self.in_place or self.table.is_class or self.before is None or self.after is _GONE:
            return False
        if not callable(self.before):
            return module.get(self.name) is self.before
        values = list(module.values())
        if isinstance(self.before, type):
            values += [base for x in values if issubclass(type(x), type) for base in _bases(x)]
        return id(self.before) in map(id, values)

    def undo(self) -> None:
        self.table.set(self.name, self.before)

    def redo(self) -> str | None:
        """Return why not, if someone else has patched it since."""
        if self.table.get(self.name) is not self.before:
            return f"changes {self.label}, which something else has changed first"
        self.table.set(self.name, self.after)
        return None


def _torch_settings() -> object:
    """They live in C++, and shape every tensor that a later import makes."""
    torch: Any = sys.modules.get("torch")
    getters = ("get_default_dtype", "get_default_device", "is_grad_enabled")
    return [getattr(torch, name)() for name in getters if name in namespace(torch)]


class Patches:
    def __init__(self, origins: ModuleOrigins) -> None:
        self._origins = origins
        self._tables: dict[int, _Table] = {}
        self._watched: set[str] = set()
        self._torch: object = None

    def watch(self, name: str) -> None:
        if name in self._watched or name in _UNWATCHED or name not in sys.modules:
            return
        self._watched.add(name)
        self._add_tables(name)
        if name == "torch":
            self._torch = _torch_settings()

    def refresh(self) -> None:
        """Record everything anew, with the names that have been added since."""
        for table in self._tables.values():
            table.record()
        for name in self._watched & sys.modules.keys():
            self._add_tables(name)

    def found(self) -> list[Patch]:
        return [
            patch
            for table in list(self._tables.values())
            if top_level(table.label) in sys.modules  # else it is preloaded, and still hidden
            for patch in table.patches()
        ]

    def replaced(self) -> list[Patch]:
        """Those that gave a module's name another value. They are quick to find."""
        tables = (table for table in list(self._tables.values()) if not table.is_class)
        return [patch for table in tables for patch in table.replaced()]

    def changed_torch_defaults(self) -> bool:
        return (
            "torch" in self._watched and "torch" in sys.modules and self._torch != _torch_settings()
        )

    def changed_packages(self) -> set[str]:
        packages = {package for patch in self.found() for package in patch.table.packages}
        if self.changed_torch_defaults():
            packages.add("torch")
        return packages

    def accept(self) -> list[Patch]:
        """Return the patches so far, and from now on take them for the normal state."""
        patches = self.found()
        for table in {patch.table for patch in patches}:
            table.record()
        if self.changed_torch_defaults():
            self._torch = _torch_settings()
        return patches

    def _add_tables(self, name: str) -> None:
        standard = self._origins.of_module(name) == STANDARD
        table = self._table(name, sys.modules[name], standard)
        for key, value in list(table.values.items()):
            if issubclass(type(value), type):
                self._table(f"{name}.{key}", value, standard)

    def _table(self, label: str, owner: object, standard: bool) -> _Table:
        """One for each object: a class is often exported by several modules."""
        if id(owner) not in self._tables:
            self._tables[id(owner)] = _Table(label, owner, standard)
        table = self._tables[id(owner)]
        table.packages.add(top_level(label))
        return table
