"""Makes a lazy package forget what it has loaded in the template.

Such a package imports a submodule in its `__getattr__`, and keeps the result as an attribute. A
worker would find that attribute, make no import, and so miss the import's checks and effects.
"""

from __future__ import annotations

import sys
from types import FunctionType
from typing import NamedTuple

from ..imports.module_origin import lineage, namespace
from .plan import Import


class Detached(NamedTuple):
    attributes: dict[str, object]
    name: str
    value: object

    def restore(self) -> None:
        self.attributes.setdefault(self.name, self.value)


def detach(step: Import) -> list[Detached]:
    """Take the step's module, and what it defines, out of the lazy packages above it."""
    module = sys.modules.get(step.module)
    if module is None:
        return []
    parent, _, last_name = step.module.rpartition(".")
    found = []
    if step.lazy and _is_lazy(parent):
        found += _take(parent, last_name, module)
    if not step.by_user:  # else the package's own import may have set these names
        for package in filter(_is_lazy, lineage(parent)):
            for name, value in namespace(module).items():
                if _is_defined_in(value, step.module):
                    found += _take(package, name, value)
    return found


def _is_lazy(name: str) -> bool:
    package = sys.modules.get(name)
    return "__getattr__" in namespace(package) or hasattr(type(package), "__getattr__")


def _is_defined_in(value: object, module: str) -> bool:
    is_definition = issubclass(type(value), (type, FunctionType))
    return is_definition and getattr(value, "__module__", None) == module


def _take(package: str, name: str, value: object) -> list[Detached]:
    attributes = namespace(sys.modules[package])
    if attributes.get(name) is not value:
        return []
    return [Detached(attributes, name, attributes.pop(name))]
