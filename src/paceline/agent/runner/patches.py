"""Notices when a module that the script uses is changed from outside: a monkey patch."""

from __future__ import annotations

import operator
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from .places import STANDARD, Places, namespace, top_level

# Their state is followed in detail elsewhere.
_UNWATCHED = {"sys", "warnings", "__main__", "os.putenv", "os.unsetenv"}
# ml_dtypes, under JAX and TensorFlow, adds names such as bfloat16, which were errors before.
_UNWATCHED.add("numpy.sctypeDict")
_GONE = object()
_LARGE = 1000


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


class _Table:
    """The attributes of one module or class, as they were."""

    def __init__(
        self, label: str, live: Mapping[str, object], names: list[str], depth: int
    ) -> None:
        """`depth`: how far to look into the values."""
        self.label = label
        self.live = live
        self.names = names
        self.values = [live[name] for name in names]
        self.contents: list[tuple[str, object, list[object]]] = []
        level = list(zip(names, self.values))
        for _ in range(depth):
            found = [(n, v, held) for n, v in level if (held := _members(v)) is not None]
            self.contents += found
            level = [(name, member) for name, _, held in found for member in held][:_LARGE]

    def change(self) -> str | None:
        now = [self.live.get(name, _GONE) for name in self.names]
        if not _same(now, self.values):
            changed = (name for name, a, b in zip(self.names, now, self.values) if a is not b)
        else:
            changed = (name for name, v, held in self.contents if not _same(_members(v), held))
        return next((f"{self.label}.{name}" for name in changed), None)


def _torch_settings() -> object:
    """They live in C++, and shape every tensor that a later import makes."""
    torch: Any = sys.modules.get("torch")
    getters = ("get_default_dtype", "get_default_device", "is_grad_enabled")
    return [getattr(torch, name)() for name in getters if name in namespace(torch)]


class Patches:
    def __init__(self, places: Places) -> None:
        self._places = places
        self._tables: dict[str, list[_Table]] = {}
        self._torch: object = None

    def watch(self, name: str) -> None:
        if name not in self._tables and name not in _UNWATCHED and name in sys.modules:
            self._record(name)

    def refresh(self) -> None:
        for name in [name for name in self._tables if name in sys.modules]:
            self._record(name)

    def found(self) -> dict[str, str]:
        """For each changed package, one of its changed attributes."""
        changes = {
            top_level(name): change
            for name, tables in list(self._tables.items())
            if name in sys.modules
            for change in map(_Table.change, tables)
            if change
        }
        if "torch" in self._tables and "torch" in sys.modules and self._torch != _torch_settings():
            changes["torch"] = "torch's defaults"
        return changes

    def _record(self, name: str) -> None:
        live = namespace(sys.modules[name])
        standard = self._places.of_module(name) == STANDARD
        names = [
            key
            for key, value in list(live.items())
            if not key.startswith("_")
            and f"{name}.{key}" not in _UNWATCHED
            and (callable(value) or not standard)  # the standard library caches in public names
        ]
        tables = [_Table(name, live, names, depth=2)]
        for key in names:
            if issubclass(type(live[key]), type):
                members = vars(live[key])
                public = [k for k in list(members) if k.endswith("__") or not k.startswith("_")]
                tables.append(_Table(f"{name}.{key}", members, public, depth=0))
        self._tables[name] = tables
        if name == "torch":
            self._torch = _torch_settings()
