"""Lets a large package of the user's own be preloaded, such as a library run from its clone.

A library's import sets things up. The user's code may also look for a checkpoint or make a
folder, which each attempt must do for itself. So every call that it makes is looked at.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any, Callable, NoReturn

from ..imports.module_origin import is_machinery, top_level
from .call_tracing import CallTracer
from .journal import ImportJournal

_LARGE = 1_000_000  # bytes of source, which take about a tenth of a second to import
_MOST_FOLDERS = 2000

# Libraries do these for themselves, so they count only where the user's code does them directly.
_DIRECT = {
    **dict.fromkeys(("access", "readlink", "statvfs"), "looks at the file system"),
    **dict.fromkeys(("getppid", "getpgid"), "asks about its process"),
}
_ANYWHERE = {
    **dict.fromkeys(("mkdir", "rename", "unlink", "remove", "symlink", "link"), "changes files"),
    **dict.fromkeys(("fork_exec", "posix_spawn", "system"), "runs a program"),
    **dict.fromkeys(("connect", "bind", "getaddrinfo"), "uses the network or a database"),
}
_SYSTEM = ("posix", "_posixsubprocess", "socket", "_socket", "_sqlite3")
_LOG_CALLS = ("debug", "info", "warning", "error", "exception", "critical", "log")


class Refused(BaseException):
    """Ends an import in the template. Not an Exception, so `except Exception` lets it through."""


def is_large(folder: str) -> bool:
    size = 0
    for count, (parent, inner, names) in enumerate(os.walk(folder)):
        if "__init__.py" not in names or count > _MOST_FOLDERS:
            inner.clear()  # data, perhaps a great deal of it
        for name in names:
            if name.endswith(".py") and os.path.isfile(path := os.path.join(parent, name)):
                size += os.path.getsize(path)
        if size >= _LARGE:
            return True
    return False


class OwnPackageWatch:
    def __init__(
        self, journal: ImportJournal, tracer: CallTracer, folders: Mapping[str, str]
    ) -> None:
        """`folders`: of each package, by its name."""
        self._journal = journal
        self._tracer = tracer
        self._packages = set(folders)
        self._is_running = False
        self._files: dict[str, str] = {}
        self._folders = tuple(folder + os.sep for folder in folders.values())
        if not folders:
            return
        tracer.instead(builtins, "open", functools.partial(self._open, builtins.open))
        tracer.replace(io, "open", builtins.open)
        tracer.instead(os, "open", functools.partial(self._open_descriptor, os.open))
        for name in ("stat", "lstat"):
            tracer.before(os, name, self._on_look)
        for name in ("listdir", "scandir"):
            tracer.before(os, name, self._on_listing)

    def bind_together(self) -> None:
        """Have a package be left out as a whole, so that it counts as the user's code again."""
        for name in self._journal.imports:
            if top_level(name) in self._packages:
                self._journal.imports[top_level(name)].add(name)

    def unsafe_files(self) -> list[str]:
        return [self._files[name] for name in self._journal.unsafe_modules if name in self._files]

    def follow(self) -> None:
        """Call this whenever another module begins to run. Looking slows it down."""
        self._is_running = top_level(self._journal.current) in self._packages
        if self._is_running:
            sys.setprofile(self._on_call)

    def pause(self) -> None:
        if self._is_running:
            self._is_running = False
            sys.setprofile(None)

    def _open(
        self, real: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_running and set(mode) & set("wax+"):
            self._refuse("changes files")
        return real(file, mode, *args, **kwargs)

    def _open_descriptor(
        self, real: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> int:
        if self._is_running and flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT):
            self._refuse("changes files")
        self._on_look(path)
        return real(path, flags, *args, **kwargs)

    def _on_listing(self, folder: object = ".") -> None:
        if isinstance(folder, (str, bytes, os.PathLike)):
            self._on_look(os.path.join(os.fsdecode(folder), ""))

    def _on_look(self, path: object = None) -> None:
        """The template is good only for as long as the answer holds."""
        if self._is_running and isinstance(path, (str, bytes, os.PathLike)):
            self._tracer.files.setdefault(self._journal.current, set()).add(os.fsdecode(path))

    def _refuse(self, deed: str) -> NoReturn:
        """Before it is done, since a cold start would not do it one more time."""
        self._journal.mark_unsafe(f"{deed} at import")
        raise Refused

    def _on_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            name = function.__name__
            if name in _ANYWHERE or name in _DIRECT:
                self._on_system_call(frame, name, function)
        elif event == "call" and frame.f_code.co_name == "<module>":
            self._files.setdefault(self._journal.current, frame.f_code.co_filename)
        elif event == "call" and _is_log_call(frame) and self._is_users(frame.f_back):
            self._refuse("writes to a log")

    def _on_system_call(self, frame: FrameType, name: str, function: Any) -> None:
        owner = function.__self__
        if getattr(owner, "__name__", type(owner).__name__) not in _SYSTEM:
            return
        if name in _ANYWHERE and not is_machinery(frame.f_code.co_filename):
            self._refuse(_ANYWHERE[name])
        elif name in _DIRECT and self._is_users(frame):
            self._journal.mark_unsafe(f"{_DIRECT[name]} at import")

    def _is_users(self, frame: FrameType | None) -> bool:
        return frame is not None and frame.f_code.co_filename.startswith(self._folders)


def _is_log_call(frame: FrameType) -> bool:
    return frame.f_code.co_name in _LOG_CALLS and frame.f_globals.get("__name__") == "logging"
