"""Watches for imports whose result would differ from one cold start to the next.

A seed can come from anywhere: the clock, an address, a hash or native code. So it is not followed
from there, but counts as varying unless the source shows it to be a constant.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import random
import sys
import time
import weakref
from collections.abc import Collection
from typing import Any, Callable

from ..imports.module_origin import STANDARD, ModuleOrigins, namespace, top_level
from ..imports.traced_call import TracedCall
from . import literals
from .after_fork import MULTIPROCESSING
from .call_tracing import CallTracer, callers
from .identity import is_careful
from .journal import ImportJournal

# A worker reseeds numpy's generator. The others make private keys, docstring examples and a
# telemetry label, none of which reaches a result.
_HARMLESS_ENTROPY = ("numpy", "scipy", "sympy", "torch", "transformers")
# These and what they import read the clock for a copyright line, a log or the century. What they
# bring along may also make UUIDs, as trackers do for their keys and sessions.
_HARMLESS_CLOCKS = (
    *_HARMLESS_ENTROPY,
    *("jax", "tensorflow", "keras", "lightning", "pytorch_lightning", "lightning_fabric"),
    *("accelerate", "datasets", "deepspeed", "pandas", "sklearn", "dateutil"),
)
_CLOCKS = [
    name + unit
    for name in ("time", "monotonic", "perf_counter", "process_time", "thread_time")
    for unit in ("", "_ns")
] + ["clock_gettime", "clock_gettime_ns"]
# Each reads the clock only if it gets fewer arguments than this.
_CALENDARS = {"localtime": 1, "gmtime": 1, "ctime": 1, "asctime": 1, "strftime": 2}
_RANDOM_DEVICES = ("/dev/random", "/dev/urandom", "/proc/sys/kernel/random/uuid")
_STANDARD = getattr(sys, "stdlib_module_names", ())

_SHARED_ENTROPY = "makes a random value at import, which all ranks would share"
_VARYING_SEED = "seeds a generator at import with a value that may vary, which ranks would share"
_SEED_OF_THE_TEMPLATE = "may seed a generator from id() or hash(), which forked ranks would share"
_READS_THE_CLOCK = "reads the clock at import"


class _Switch:
    """A stand-in that is in place only at times, so that torch's tables hold the real function."""

    def __init__(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        self._owner, self._name = owner, name
        self._real = real = vars(owner)[name]
        self._note: Callable[..., None] | None = note

        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self._note:
                self._note(*args, **kwargs)
            return real(*args, **kwargs)

        self._stand_in: object = TracedCall(real, call)
        if isinstance(owner, type):
            is_of_the_class = isinstance(real, type(vars(dict)["fromkeys"]))
            self._stand_in = classmethod(call) if is_of_the_class else call

    def turn(self, on: bool) -> None:
        old, new = (self._real, self._stand_in) if on else (self._stand_in, self._real)
        if vars(self._owner).get(self._name) is not old:
            return  # a library has put its own there
        if isinstance(self._owner, type):  # a native class refuses `setattr`
            gc.get_referents(vars(self._owner))[0][self._name] = new
            ctypes.pythonapi.PyType_Modified(ctypes.py_object(self._owner))
        else:
            setattr(self._owner, self._name, new)

    def retire(self) -> None:
        """A library may have kept the stand-in."""
        self._note = None
        if isinstance(self._stand_in, TracedCall):
            self._stand_in.call = self._real


class VariationWatch:
    def __init__(
        self,
        journal: ImportJournal,
        origins: ModuleOrigins,
        tracer: CallTracer,
        own_packages: Collection[str],
        uses: Collection[str],
    ) -> None:
        """`uses`: the modules that the script itself imports."""
        self.generators: dict[int, weakref.ref[random.Random]] = {}
        """Those that imports last seeded from the system, so that each worker must again."""
        self.refusal: str | None = None
        """Why it would not help to leave a module out."""
        self._journal = journal
        self._origins = origins
        self._own_packages = own_packages
        self._unused: dict[int, tuple[random.Random, str, object]] = {}
        """Each with the module that seeded it from the system, and its state then."""
        self._clock_readers: set[str] = set()
        self._uuid_makers: set[str] = set()
        self._the_scripts = {*map(top_level, uses), *own_packages}
        self._switches: list[_Switch] = []
        self._is_on = False
        tracer.on_path.append(self._on_path)
        for owner, name in ((os, "urandom"), (os, "getrandom"), (random, "_urandom")):
            if hasattr(owner, name):
                tracer.before(owner, name, self._on_entropy)
        tracer.replace(random.Random, "seed", self._seeder(random.Random.seed))
        self._watch(random, "getstate", self._on_state)
        self._watch(random, "setstate", self._on_state)
        self._watch(random.Random, "setstate", self._on_state)
        self._watch(os, "times", self._on_clock)
        for name in _CLOCKS:
            self._watch(time, name, self._on_clock)
        for name, needed in _CALENDARS.items():
            self._watch(time, name, functools.partial(self._on_calendar, needed))
        for name in ("datetime", "uuid", "tempfile"):
            self.on_loaded(name)

    def on_loaded(self, name: str) -> None:
        module = sys.modules.get(name)
        if name == "datetime":
            for method in ("now", "utcnow"):
                self._watch(namespace(module).get("datetime"), method, self._on_clock)
        elif name == "uuid":
            self._watch(module, "uuid1", self._on_entropy)
        elif name == "tempfile":
            self._watch(module, "mktemp", self._on_entropy)
        elif name == "numpy.random.bit_generator":
            # Every seed passes it. The classes are native, and have no other way in.
            self._watch(module, "_coerce_to_uint32_array", self._on_seed)
        elif name == "numpy.random":
            self._watch(module, "get_state", self._on_state)
            self._watch(module, "set_state", self._on_state)
        elif name == "torch._C":
            generator = namespace(module).get("Generator")
            self._watch(generator, "manual_seed", lambda _, *seed: self._on_seed(seed))
            self._watch(generator, "seed", self._on_entropy)
            for method in ("set_state", "initial_seed"):
                self._watch(generator, method, self._on_state)

    def follow(self, module: str) -> None:
        """That module's code is about to run, or go on."""
        package = top_level(module)
        is_trusted = package in _HARMLESS_ENTROPY or package in _STANDARD
        on = package in self._own_packages or bool(package and not is_trusted)
        if on != self._is_on:
            self._is_on = on
            for switch in self._switches:
                switch.turn(on)

    def judge(self) -> None:
        for switch in self._switches:
            switch.retire()
        for generator, _, _ in list(self._unused.values()):
            self._blame_a_draw(generator)
        for reader in sorted(self._clock_readers):
            if top_level(reader) in self._own_packages or not self._is_brought_along(reader):
                self._journal.mark_unsafe(_READS_THE_CLOCK, reader)
        for maker in sorted(self._uuid_makers):
            if top_level(maker) in self._the_scripts or not self._is_brought_along(maker):
                self._journal.mark_unsafe(_SHARED_ENTROPY, maker)

    def _is_brought_along(self, module: str) -> bool:
        affected = set(map(top_level, self._journal.importers([module])))
        return not affected.isdisjoint(_HARMLESS_CLOCKS)

    def _watch(self, owner: object, name: str, note: Callable[..., None]) -> None:
        if name in getattr(owner, "__dict__", ()):
            self._switches.append(_Switch(owner, name, note))
            self._switches[-1].turn(self._is_on)

    def _may_be_random(self) -> bool:
        current = self._journal.current
        if top_level(current) in _HARMLESS_ENTROPY or current in MULTIPROCESSING:
            return True
        return is_careful(current, self._origins)

    def _on_entropy(self, *_: object, **__: object) -> None:
        if self._may_be_random():
            return
        if callers(1)[0] == "uuid":
            self._uuid_makers.add(self._journal.current)
        else:
            self._journal.mark_unsafe(_SHARED_ENTROPY)

    def _on_path(self, path: str) -> None:
        if path in _RANDOM_DEVICES:
            self._on_entropy()

    def _on_seed(self, seed: object) -> None:
        if not self._may_be_random() and not literals.is_written_out(seed):
            self._journal.mark_unsafe(_VARYING_SEED)
            if literals.calls_any(("id", "hash")):
                self.refusal = f"{self._journal.current} {_SEED_OF_THE_TEMPLATE}"

    def _on_state(self, *_: object, **__: object) -> None:
        """It copies a generator, or hides the draws from one."""
        if not self._may_be_random():
            self._journal.mark_unsafe(_VARYING_SEED)

    def _on_clock(self, *_: object, **__: object) -> None:
        caller = callers(1)[0]
        # The standard library times its own waits and logs.
        if caller in ("email", "uuid", "timeit") or self._origins.of_module(caller) != STANDARD:
            is_for_its_own_use = caller in _HARMLESS_CLOCKS and caller not in self._own_packages
            if self._journal.stack and not is_for_its_own_use:
                self._clock_readers.add(self._journal.current)

    def _on_calendar(self, needed: int, *args: object) -> None:
        if sum(x is not None for x in args) < needed and args != ("%Y",):
            self._on_clock()

    def _seeder(self, real: Callable[..., None]) -> Callable[..., None]:
        def seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            self._blame_a_draw(generator)
            real(generator, a, version)
            self.generators.pop(id(generator), None)
            if a is not None:
                self._on_seed(a)
                return
            self.generators[id(generator)] = weakref.ref(generator)
            if not self._may_be_random():
                self._unused[id(generator)] = (
                    generator,
                    self._journal.current,
                    generator.getstate(),
                )

        return seed

    def _blame_a_draw(self, generator: random.Random) -> None:
        if id(generator) in self._unused:
            _, owner, state = self._unused.pop(id(generator))
            if generator.getstate() != state:
                self._journal.mark_unsafe(_SHARED_ENTROPY, owner)
