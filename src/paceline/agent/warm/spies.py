"""Stand-ins for the functions through which an import can learn which process it is in.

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
import random
import sys
import tempfile
import warnings
import weakref
from collections.abc import Collection, Iterator
from typing import Any, Callable

from ..runner import surroundings
from ..runner.places import STANDARD, Places, namespace, top_level
from ..runner.surroundings import Variables
from .journal import CALL, NOTICED, READ, READ_ALL, Journal
from .plan import Write

# These keep no pid or random number beyond the call, or check the pid before they reuse one.
_CAREFUL_CALLERS = ("logging", "tempfile")
# It only asks which files /proc has for a process. Leaving it out would lose scikit-learn.
_HARMLESS_PID = ("psutil._pslinux",)
# A worker reseeds numpy's generator. The others make private keys, docstring examples and a
# telemetry label, none of which reaches a result.
_HARMLESS_ENTROPY = ("numpy", "scipy", "sympy", "torch", "transformers")
_SHARED_ENTROPY = "makes a random value at import, which all ranks would share"


class _Spy:
    """An object, not a function, so that it does not bind where a class keeps it."""

    def __init__(self, real: Any, replacement: Callable[..., Any]) -> None:
        self.real = real
        self.call = replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.real  # for `os.stat in os.supports_fd`

    def __hash__(self) -> int:
        return hash(self.real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("real"), name)


class _Walked(str):
    """A name that came from iterating over the environment."""


class _Decoy(str):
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


class Spies:
    def __init__(self, journal: Journal, places: Places, varying: Collection[str]) -> None:
        self.files: dict[str, set[str]] = {}
        """The files that each import opened."""
        self.generators: dict[int, weakref.ref[random.Random]] = {}
        """Those that imports last seeded from the system, so that each worker must again."""
        self._journal = journal
        self._places = places
        self._varying = varying
        self._undo: list[Callable[[], None]] = []
        self._decoys: list[tuple[weakref.ref[_Decoy], str]] = []
        self._pid_takers: list[tuple[str, str]] = []
        self._seeded: list[tuple[str, random.Random, object]] = []
        self._fork_aware: set[str] = set()
        self._temporary: list[tuple[str, str]] = []
        self._variables = Variables(varying, self._on_write)
        self._undo.append(self._variables.undo)
        self._spy_on_environment()
        self._spy_on_identity()
        self._spy_on_surroundings()
        self._hold_back_effects()

    def remove(self) -> None:
        """Put everything back, and judge what could only be judged at the end."""
        while self._undo:
            self._undo.pop()()
        for module in list(sys.modules.values()):
            attributes = namespace(module)
            if _Spy in map(type, attributes.values()):  # `from os import getpid`
                attributes.update({k: v.real for k, v in attributes.items() if isinstance(v, _Spy)})
        offend = self._journal.offend
        if any(decoy() is not None for decoy, _ in self._decoys):
            gc.collect()
        for decoy, owner in self._decoys:
            if decoy() is not None:
                offend("keeps a copy of the environment at import", owner)
        for owner, package in self._pid_takers:
            if package not in self._fork_aware:
                offend("calls getpid at import", owner)
        for owner, generator, state in self._seeded:
            if id(generator) in self.generators and generator.getstate() != state:
                offend(_SHARED_ENTROPY, owner)
        for owner, path in self._temporary:
            if os.path.lexists(path):
                offend("makes a temporary file or folder at import", owner)

    def temporary_paths(self) -> list[str]:
        return [path for _, path in self._temporary]

    def read_all(self, what: str) -> None:
        """The running import may have read any variable."""
        self._journal.add(READ_ALL, dict(self._variables.changes))
        if unknown := self._journal.unknown_variables:
            self._journal.offend(f"{what} after {min(unknown)} is set to a value that varies")

    def notice(self, fact: str) -> None:
        self._journal.add(NOTICED, fact)
        if fact in self._journal.disturbed:
            self._journal.offend(surroundings.explain(fact))

    def _replace(self, owner: Any, name: str, replacement: Any) -> None:
        own = name in vars(owner)
        real = getattr(owner, name)
        setattr(owner, name, replacement)

        def undo() -> None:
            if isinstance(replacement, _Spy):
                replacement.call = real
            if getattr(owner, name, None) is not replacement:
                return  # a library has wrapped it in turn
            if own:
                setattr(owner, name, real)
            else:
                delattr(owner, name)

        self._undo.append(undo)

    def _instead(self, owner: Any, name: str, call: Callable[..., Any]) -> None:
        self._replace(owner, name, _Spy(getattr(owner, name), call))

    def _before(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        real = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            note(*args[:1])
            return real(*args, **kwargs)

        self._instead(owner, name, call)

    def _on_write(self, name: str, value: str | None) -> None:
        if self._journal.stack:
            self._journal.add(CALL, functools.partial(surroundings.set_variable, name, value))
            self._journal.timeline.append((Write(name, value), self._journal.current))

    def _spy_on_environment(self) -> None:
        journal, kind = self._journal, type(os.environ)
        real_get, real_iter = kind.__getitem__, kind.__iter__
        data: Any = vars(os.environ)["_data"]

        def get(environ: Any, key: Any) -> Any:
            if type(key) is _Walked and key in self._varying:
                decoy = _Decoy("0")
                decoy.on_use = functools.partial(journal.offend, f"reads {key} at import")
                self._decoys.append((weakref.ref(decoy), journal.current))
                return decoy
            if type(key) in (str, bytes):
                name = os.fsdecode(key)
                if name in self._varying or name in journal.unknown_variables:
                    journal.offend(f"reads {name} at import")
                value = data.get(os.fsencode(name))
                journal.add(READ, (name, None if value is None else os.fsdecode(value)))
            return real_get(environ, key)

        def iterate(environ: Any) -> Iterator[Any]:
            if environ is not os.environ:
                journal.offend("walks os.environb at import")
                return real_iter(environ)
            self.read_all("walks the environment")
            return map(_Walked, dict.fromkeys([*real_iter(environ), *self._varying]))

        self._replace(kind, "__getitem__", get)
        self._replace(kind, "__iter__", iterate)

    def _spy_on_identity(self) -> None:
        journal = self._journal

        def excused() -> bool:
            return self._places.of_module(journal.current) == STANDARD or any(
                caller in _CAREFUL_CALLERS for caller in _callers(3)
            )

        def getpid() -> None:
            if not excused() and journal.current not in _HARMLESS_PID:
                self._pid_takers.append((journal.current, _callers(1)[0]))

        def may_be_random() -> bool:
            return top_level(journal.current) in _HARMLESS_ENTROPY or excused()

        def entropy(*_: object) -> None:
            if not may_be_random():
                journal.offend(_SHARED_ENTROPY)

        real_seed = random.Random.seed

        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            real_seed(generator, a, version)
            self.generators.pop(id(generator), None)
            if a is None:
                self.generators[id(generator)] = weakref.ref(generator)
                if not may_be_random():
                    self._seeded.append((journal.current, generator, generator.getstate()))

        self._before(os, "getpid", getpid)
        self._before(os, "register_at_fork", lambda: self._fork_aware.add(_callers(1)[0]))
        self._before(os, "urandom", entropy)
        self._before(random, "_urandom", entropy)
        self._replace(random.Random, "seed", seed)
        self._before(
            sys.modules["_signal"],
            "signal",
            lambda *_: journal.offend("sets a signal handler at import"),
        )
        for name in ("mkdtemp", "_mkstemp_inner"):
            self._instead(tempfile, name, functools.partial(self._temp, getattr(tempfile, name)))

    def _temp(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        made = make(*args, **kwargs)
        self._temporary.append((self._journal.current, made[1] if type(made) is tuple else made))
        return made

    def _spy_on_surroundings(self) -> None:
        def looked_at(file: object = ".") -> None:
            if isinstance(file, (str, bytes, os.PathLike)) and not os.path.isabs(file):
                self.notice(surroundings.CWD)

        def opened(file: object = None) -> None:
            if not isinstance(file, (str, bytes, os.PathLike)):
                return
            looked_at(file)
            path = os.fsdecode(file)
            if path == "/proc/self/environ":
                self._journal.offend("reads /proc/self/environ at import")
            if not path.startswith(("/proc/", "/sys/", "/dev/")):
                self.files.setdefault(self._journal.current, set()).add(path)

        self._before(builtins, "open", opened)
        self._replace(io, "open", builtins.open)
        for name in ("stat", "listdir", "scandir"):
            self._before(os, name, looked_at)
        for name in ("isatty", "read", "readline"):
            self._before(sys.stdin, name, lambda *_: self._journal.offend("uses standard input"))
        self._before(os, "sched_getaffinity", lambda *_: self.notice(surroundings.CPUS))
        self._before(os, "getcwd", lambda: self.notice(surroundings.CWD))

        def noticing(name: str) -> Callable[..., Any]:
            def method(*args: Any) -> Any:
                self.notice(surroundings.ARGV)
                return getattr(list, name)(*args)

            return method

        readers = ("__getitem__", "__iter__", "__len__", "__contains__", "copy", "index")
        self._replace(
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
            if not journal.stack or self._places.of_module(_callers(1)[0]) == STANDARD:
                return real_register(function, *args, **kwargs)
            journal.add(CALL, functools.partial(real_register, function, *args, **kwargs))
            return function

        for name in ("stdout", "stderr"):
            self._instead(getattr(sys, name), "write", functools.partial(write, name))
        self._instead(warnings, "_showwarnmsg_impl", warn)
        self._instead(atexit, "register", register)


def _callers(count: int) -> list[str]:
    """The packages of the nearest frames that are not ours."""
    found: list[str] = []
    frame: Any = sys._getframe()
    while frame and len(found) < count:
        if frame.f_globals is not globals():
            found.append(top_level(str(frame.f_globals.get("__name__"))))
        frame = frame.f_back
    return [*found, ""]
