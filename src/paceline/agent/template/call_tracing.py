"""Stand-ins for the functions through which an import learns of the process around it.

They are in place only while the template imports. An audit hook would see more, but it can never
be removed, and would slow every worker down for good.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import gc
import io
import os
import sys
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any, Callable

from ..imports import process_state
from ..imports.module_origin import OURS, STANDARD, ModuleOrigins, namespace, top_level
from ..imports.process_state import Variables
from ..imports.traced_call import TracedCall
from .deferred import DeferredAssignments
from .journal import CALL, NOTICED, READ, READ_ALL, ImportJournal
from .plan import Write


class _Walked(str):
    """A name that came from iterating over the environment."""


class _Placeholder(str):
    """Stands for a per-rank value during such a walk, to show whether anyone keeps it."""

    on_use: Callable[[], None]

    def __int__(self) -> int:
        self.on_use()
        return 0

    def __eq__(self, other: object) -> bool:
        self.on_use()
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class CallTracer:
    def __init__(
        self, journal: ImportJournal, origins: ModuleOrigins, varying: Collection[str]
    ) -> None:
        self.files: dict[str, set[str]] = {}
        """The files that each import opened."""
        self.on_path: list[Callable[[str], None]] = []
        """These get each path that an import opens or looks up."""
        self.deferred = DeferredAssignments(journal)
        self._journal = journal
        self._origins = origins
        self._varying = varying
        self._undo: list[Callable[[], None]] = []
        self._placeholders: list[tuple[weakref.ref[_Placeholder], str]] = []
        self.variables = Variables(varying, self._on_write)
        self._undo.append(self.variables.undo)
        self._trace_environment()
        self._trace_process_state()
        self._hold_back_effects()

    def remove(self) -> None:
        """Put everything back, and judge what could only be judged at the end."""
        while self._undo:
            self._undo.pop()()
        for module in list(sys.modules.values()):
            attributes = namespace(module)
            if TracedCall in map(type, attributes.values()):  # `from os import getpid`
                attributes.update(
                    {k: v.real for k, v in attributes.items() if isinstance(v, TracedCall)}
                )
        mark_unsafe = self._journal.mark_unsafe
        if any(placeholder() is not None for placeholder, _ in self._placeholders):
            gc.collect()
        for placeholder, owner in self._placeholders:
            if placeholder() is not None:
                mark_unsafe("keeps a copy of the environment at import", owner)

    def read_all(self, what: str) -> None:
        """The running import may have read any variable."""
        self._journal.add(READ_ALL, dict(self.variables.changes))
        if unknown := self._journal.unknown_variables:
            name = min(unknown)
            reason = f"{what} after {name} is set to a value that varies"
            self._journal.mark_unsafe(reason, move_to=process_state.before_setting(name))

    def notice(self, fact: str) -> None:
        self._journal.add(NOTICED, fact)
        if fact in self._journal.disturbed:
            self._journal.mark_out_of_order(fact)

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        own = name in vars(owner)
        real = getattr(owner, name)
        setattr(owner, name, replacement)

        def undo() -> None:
            if isinstance(replacement, TracedCall):
                replacement.call = real
            if getattr(owner, name, None) is not replacement:
                return  # a library has wrapped it in turn
            if own:
                setattr(owner, name, real)
            else:
                delattr(owner, name)

        self._undo.append(undo)

    def instead(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        self.replace(owner, name, TracedCall(getattr(owner, name), call))

    def before(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        real = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            note(*args[:1])
            return real(*args, **kwargs)

        self.instead(owner, name, call)

    def _on_write(self, name: str, value: str | None) -> None:
        if self._journal.stack:
            self._journal.add(CALL, functools.partial(process_state.set_variable, name, value))
            self._journal.timeline.append((Write(name, value), self._journal.current))

    def _trace_environment(self) -> None:
        journal, kind = self._journal, type(os.environ)
        real_get, real_iter = kind.__getitem__, kind.__iter__
        data: Any = vars(os.environ)["_data"]

        def get(environ: Any, key: Any) -> Any:
            if type(key) is _Walked and key in self._varying:
                placeholder = _Placeholder("0")
                placeholder.on_use = functools.partial(
                    journal.mark_unsafe, f"reads {key} at import"
                )
                self._placeholders.append((weakref.ref(placeholder), journal.current))
                return placeholder
            if type(key) in (str, bytes):
                name = os.fsdecode(key)
                if name in journal.unknown_variables:
                    move_to = process_state.before_setting(name)
                    journal.mark_unsafe(f"reads {name} at import", move_to=move_to)
                elif name in self._varying:
                    if type(key) is str and self.deferred.defer(f"reads {name} at import"):
                        return "1"  # the result is thrown away
                    journal.mark_unsafe(f"reads {name} at import")
                value = data.get(os.fsencode(name))
                journal.add(READ, (name, None if value is None else os.fsdecode(value)))
            return real_get(environ, key)

        def iterate(environ: Any) -> Iterator[Any]:
            if environ is not os.environ:
                journal.mark_unsafe("walks os.environb at import")
                return real_iter(environ)
            self.read_all("walks the environment")
            return map(_Walked, dict.fromkeys([*real_iter(environ), *self._varying]))

        self.replace(kind, "__getitem__", get)
        self.replace(kind, "__iter__", iterate)

    def _trace_process_state(self) -> None:
        def looked_at(file: object = ".") -> None:
            if isinstance(file, (str, bytes, os.PathLike)) and not os.path.isabs(file):
                self.notice(process_state.CWD)
            elif isinstance(file, str):
                for note in self.on_path:
                    note(file)

        def opened(file: object = None) -> None:
            if not isinstance(file, (str, bytes, os.PathLike)):
                return
            looked_at(file)
            path = os.fsdecode(file)
            if path == "/proc/self/environ":
                self._journal.mark_unsafe("reads /proc/self/environ at import")
            if not path.startswith(("/proc/", "/sys/", "/dev/")):
                self.files.setdefault(self._journal.current, set()).add(path)

        self.before(builtins, "open", opened)
        self.replace(io, "open", builtins.open)
        for name in ("stat", "listdir", "scandir"):
            self.before(os, name, looked_at)
        for name in ("isatty", "read", "readline"):
            self.before(
                sys.stdin, name, lambda *_: self._journal.mark_unsafe("uses standard input")
            )
        self.before(
            sys.modules["_signal"],
            "signal",
            lambda *_: self._journal.mark_unsafe("sets a signal handler at import"),
        )
        self.before(os, "sched_getaffinity", lambda *_: self.notice(process_state.CPUS))
        self.before(os, "getcwd", lambda: self.notice(process_state.CWD))

        def noticing(name: str) -> Callable[..., Any]:
            def method(*args: Any) -> Any:
                self.notice(process_state.ARGV)
                return getattr(list, name)(*args)

            return method

        readers = ("__getitem__", "__iter__", "__len__", "__contains__", "copy", "index")
        self.replace(
            sys, "argv", type("argv", (list,), {n: noticing(n) for n in readers})(sys.argv)
        )

    def _hold_back_effects(self) -> None:
        """Text, warnings and exit handlers belong to the worker that makes the import."""
        journal = self._journal
        real_register = atexit.register

        def write(name: str, text: str) -> int:
            journal.add(CALL, lambda: getattr(sys, name).write(text))
            return len(text)

        def warn(shown: warnings.WarningMessage) -> None:
            where = (shown.message, shown.category, shown.filename, shown.lineno)
            journal.add(CALL, functools.partial(warnings.warn_explicit, *where, journal.current))

        def register(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            # The standard library registers once for all its users, whoever came first.
            if not journal.stack or self._origins.of_module(callers(1)[0]) == STANDARD:
                return real_register(function, *args, **kwargs)
            journal.add(CALL, functools.partial(real_register, function, *args, **kwargs))
            return function

        for name in ("stdout", "stderr"):
            self.instead(getattr(sys, name), "write", functools.partial(write, name))
        self.instead(warnings, "_showwarnmsg_impl", warn)
        self.instead(atexit, "register", register)


def callers(count: int) -> list[str]:
    """The packages of the nearest frames that are not ours."""
    found: list[str] = []
    frame: Any = sys._getframe()
    while frame and len(found) < count:
        if not frame.f_code.co_filename.startswith(OURS):
            found.append(top_level(str(frame.f_globals.get("__name__"))))
        frame = frame.f_back
    return [*found, ""]
