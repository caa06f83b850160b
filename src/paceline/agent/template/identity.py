"""Watches for imports that take what each process needs for itself: its id, or a temporary file."""

from __future__ import annotations

import functools
import os
import sys
import tempfile
from typing import Any, Callable

from ..imports.module_origin import STANDARD, ModuleOrigins
from .call_tracing import CallTracer, callers
from .journal import ImportJournal

# These keep no pid or random number beyond the call, or check the pid before they reuse one.
_CAREFUL_CALLERS = ("logging", "tempfile")
# Before 2.10, torch writes a module of its own to a temporary folder, and imports it from there.
_GENERATES_MODULES = "torch.distributed.nn.jit.instantiator"


def is_careful(module: str, origins: ModuleOrigins) -> bool:
    """Whether the call that is under way in this module's import is the standard library's own."""
    if origins.of_module(module) == STANDARD:
        return True
    return any(caller in _CAREFUL_CALLERS for caller in callers(3))


class _Taking:
    """One call of `getpid`."""

    def __init__(self, owner: str, package: str) -> None:
        self.owner = owner
        self.package = package
        self.is_held = False
        self.paths: list[str] = []
        """The process's files in /proc that the same import went on to look at."""


class _Pid(int):
    """Tells when nothing holds it any more."""

    taking: _Taking

    def __del__(self) -> None:
        self.taking.is_held = False

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class IdentityWatch:
    def __init__(
        self,
        journal: ImportJournal,
        origins: ModuleOrigins,
        tracer: CallTracer,
        on_folder: Callable[[str], None],
    ) -> None:
        """`on_folder` gets a temporary folder that all workers share, and none removes."""
        self.temporary: dict[str, str] = {}
        """Each temporary path, with the module that made it."""
        self._journal = journal
        self._origins = origins
        self._on_folder = on_folder
        self._pid = os.getpid()
        self._takings: list[_Taking] = []
        self._fork_aware: set[str] = set()
        tracer.instead(os, "getpid", functools.partial(self._getpid, os.getpid))
        tracer.before(os, "register_at_fork", lambda: self._fork_aware.add(callers(1)[0]))
        tracer.on_path.append(self._on_path)
        for name in ("mkdtemp", "_mkstemp_inner"):
            make = functools.partial(self._make_temporary, getattr(tempfile, name))
            tracer.instead(tempfile, name, make)

    def judge(self) -> None:
        mark_unsafe = self._journal.mark_unsafe
        for taking in self._takings:
            if taking.package not in self._fork_aware and not _only_measured_itself(taking):
                mark_unsafe("calls getpid at import", taking.owner)
        for path, owner in self.temporary.items():
            if os.path.lexists(path):
                mark_unsafe("makes a temporary file or folder at import", owner)

    def on_loaded(self, name: str) -> None:
        if name == _GENERATES_MODULES and (folder := getattr(sys.modules[name], "_TEMP_DIR", None)):
            folder._finalizer.detach()
            folder._rmtree = lambda *_, **__: None

    def _getpid(self, real: Callable[[], int]) -> int:
        if is_careful(self._journal.current, self._origins):
            return real()
        pid = _Pid(real())
        pid.taking = _Taking(self._journal.current, callers(1)[0])
        pid.taking.is_held = True
        self._takings.append(pid.taking)
        return pid

    def _on_path(self, path: str) -> None:
        if path.startswith(f"/proc/{self._pid}/") and self._takings:
            last = self._takings[-1]
            known = any(path is other for other in last.paths)
            if last.owner == self._journal.current and not known:
                last.paths.append(path)

    def _make_temporary(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        path = made[1] if type(made) is tuple else made
        if self._journal.current == _GENERATES_MODULES:
            self._origins.count_as_installed(path)
            self._on_folder(path)
        else:
            self.temporary[path] = self._journal.current
        return made


def _only_measured_itself(taking: _Taking) -> bool:
    """As psutil does: it looked at its own files in /proc, and kept neither number nor path."""
    ours = [object()]
    unheld = sys.getrefcount(ours[0])
    paths = taking.paths
    kept = any(sys.getrefcount(paths[at]) > unheld for at in range(len(paths)))
    return bool(paths) and not kept and not taking.is_held
