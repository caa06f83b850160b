"""Lets a listener see every import, also of modules that are already loaded.

The file's name matters: `warnings` skips frames whose file has "importlib" and "_bootstrap" in its
name, so a warning raised at import still points at the importer. For the same reason no frame of
a listener is on the stack while a module runs.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Sequence
from typing import Any, Callable


class Listener:
    def wanted(self, name: str, names: Sequence[str], importer: Any) -> bool:
        """`from name import names`, `import name` or `import_module(name)` is about to run.

        `importer` is the namespace of a statement. Return True to have `got` called after it.
        """
        return False

    def got(self, name: str, names: Sequence[str]) -> None:
        """The statement has run."""

    def begin(self, name: str) -> None:
        """The module is not in `sys.modules`, and is about to be looked for."""

    def end(self, name: str, error: BaseException | None) -> None:
        """What `begin` announced is over."""


def _absolute(name: str, namespace: Any, level: int) -> str:
    try:
        package: str = namespace["__package__"].rsplit(".", level - 1)[0]
    except (TypeError, KeyError, AttributeError):
        return ""
    return f"{package}.{name}" if name else package


def listen(listener: Listener) -> Callable[[], None]:
    """Return the function that ends it."""
    machinery: Any = sys.modules["_frozen_importlib"]
    real_import, real_load = builtins.__import__, machinery._find_and_load
    modules = sys.modules
    current = listener

    def __import__(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        full = _absolute(name, globals, level) if level else name
        follow = isinstance(full, str) and current.wanted(full, fromlist or (), globals)
        module = real_import(name, globals, locals, fromlist, level)
        if follow:
            current.got(full, fromlist or ())
        return module

    def _find_and_load(name: str, importer: Any) -> Any:
        current.wanted(name, (), None)
        if name in modules:
            return real_load(name, importer)
        current.begin(name)
        try:
            module = real_load(name, importer)
        except BaseException as error:
            current.end(name, error)
            raise
        current.end(name, None)
        return module

    def stop() -> None:
        nonlocal current
        current = Listener()  # a library may have kept our function
        machinery._find_and_load = real_load
        if builtins.__import__ is __import__:
            builtins.__import__ = real_import

    builtins.__import__ = __import__
    machinery._find_and_load = _find_and_load
    return stop
