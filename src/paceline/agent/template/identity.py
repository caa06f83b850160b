"""Watches for imports that take what each process needs for itself: its id, or a random value."""

from __future__ import annotations

import functools
import os
import random
import sys
import tempfile
import weakref
from typing import Any, Callable

from ..imports.module_origin import STANDARD, ModuleOrigins, top_level
from .after_fork import MULTIPROCESSING
from .call_tracing import CallTracer, callers
from .journal import Journal

# These keep no pid or random number beyond the call, or check the pid before they reuse one.
_CAREFUL_CALLERS = ("logging", "tempfile")
# A worker reseeds numpy's generator. The others make private keys, docstring examples and a
# telemetry label, none of which reaches a result.
_HARMLESS_ENTROPY = ("numpy", "scipy", "sympy", "torch", "transformers")
_SHARED_ENTROPY = "makes a random value at import, which all ranks would share"
# Before 2.10, torch writes a module of its own to a temporary folder, and imports it from there.
_GENERATES_MODULES = "torch.distributed.nn.jit.instantiator"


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
        journal: Journal,
        origins: ModuleOrigins,
        tracer: CallTracer,
        on_folder: Callable[[str], None],
    ) -> None:
        """`on_folder` gets a temporary folder that all workers share, and none removes."""
        self.generators: dict[int, weakref.ref[random.Random]] = {}
        """Those that imports last seeded from the system, so that each worker must again."""
        self.temporary: dict[str, str] = {}
        """Each temporary path, with the module that made it."""
        self._journal = journal
        self._origins = origins
        self._on_folder = on_folder
        self._pid = os.getpid()
        self._takings: list[_Taking] = []
        self._fork_aware: set[str] = set()
        self._seeded: list[tuple[str, random.Random, object]] = []
        tracer.instead(os, "getpid", functools.partial(self._getpid, os.getpid))
        tracer.before(os, "register_at_fork", lambda: self._fork_aware.add(callers(1)[0]))
        tracer.on_path = self._on_path
        tracer.before(os, "urandom", self._on_entropy)
        tracer.before(random, "_urandom", self._on_entropy)
        tracer.replace(random.Random, "seed", self._seeder(random.Random.seed))
        for name in ("mkdtemp", "_mkstemp_inner"):
            make = functools.partial(self._make_temporary, getattr(tempfile, name))
            tracer.instead(tempfile, name, make)

    def judge(self) -> None:
        mark_unsafe = self._journal.mark_unsafe
        for taking in self._takings:
            if taking.package not in self._fork_aware and not _only_measured_itself(taking):
                mark_unsafe("calls getpid at import", taking.owner)
        for owner, generator, state in self._seeded:
            if id(generator) in self.generators and generator.getstate() != state:
                mark_unsafe(_SHARED_ENTROPY, owner)
        for path, owner in self.temporary.items():
            if os.path.lexists(path):
                mark_unsafe("makes a temporary file or folder at import", owner)

    def on_loaded(self, name: str) -> None:
        if name == _GENERATES_MODULES and (folder := getattr(sys.modules[name], "_TEMP_DIR", None)):
            folder._finalizer.detach()
            folder._rmtree = lambda *_, **__: None

    def _is_excused(self) -> bool:
        if self._origins.of_module(self._journal.current) == STANDARD:
            return True
        return any(caller in _CAREFUL_CALLERS for caller in callers(3))

    def _getpid(self, real: Callable[[], int]) -> int:
        if self._is_excused():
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

    def _may_be_random(self) -> bool:
        current = self._journal.current
        if top_level(current) in _HARMLESS_ENTROPY or current in MULTIPROCESSING:
            return True
        return self._is_excused()

    def _on_entropy(self, *_: object) -> None:
        if not self._may_be_random():
            self._journal.mark_unsafe(_SHARED_ENTROPY)

    def _seeder(self, real: Callable[..., None]) -> Callable[..., None]:
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            real(generator, a, version)
            self.generators.pop(id(generator), None)
            if a is None:
                self.generators[id(generator)] = weakref.ref(generator)
                if not self._may_be_random():
                    self._seeded.append((self._journal.current, generator, generator.getstate()))

        return seed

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
