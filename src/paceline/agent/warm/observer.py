"""Carries out a plan in the template, and watches what each import does."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import itertools
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from importlib.machinery import ExtensionFileLoader
from typing import Any, Callable

from ..runner import importlib_bootstrap, surroundings
from ..runner.patches import Patches
from ..runner.places import INSTALLED, OWN, Places, namespace, top_level
from .journal import CALL, Journal
from .plan import Import, Step, Write
from .spies import Spies
from .vitals import Vitals

_FILTERS = warnings.filters
# Sampling around every module of torch would add a fifth to the import. Past this many modules
# a package is sampled only where it is entered and left, until it has offended once.
_CLOSELY_WATCHED = 30
_NEVER = {"readline": "takes hold of the terminal at import"}


class _OwnModuleError(BaseException):
    """Not an Exception, so that a library's `except Exception` lets it through."""


class Observer(importlib_bootstrap.Listener):
    def __init__(
        self,
        places: Places,
        varying: Collection[str],
        left_out: Mapping[str, str],
        uses: Collection[str],
    ) -> None:
        self.journal = Journal()
        self.patches = Patches(places)
        self.own_module: str | None = None
        """The user's module at which the plan ended."""
        self.refusal: str | None = None
        self._places = places
        self._left_out = left_out
        self._uses = uses
        self._seen: Counter[str] = Counter()
        self._suspects = set(map(top_level, left_out))
        self._lists: dict[str, list[Any]] = {"filters": list(_FILTERS), "path": list(sys.path)}
        self._original = dict(self._lists)
        self._step = Import("")
        self._native = False
        self._recursion_limits = [sys.getrecursionlimit()]
        self._patched: set[str] = set()
        self._vitals = Vitals(self.journal, places)
        self.spies = Spies(self.journal, places, varying)
        self._stream_references = self._count_stream_references()

    def run(self, steps: Sequence[Step], on_step: Callable[[str], None]) -> None:
        stop_listening = importlib_bootstrap.listen(self)
        self._watch_used()
        for at, step in enumerate(steps):
            if isinstance(step, Write):
                self._write(step)
            elif self._is_own(top_level(step.module)):
                self.own_module = top_level(step.module)
                break
            elif not self._import(step, on_step):
                # After a failure half way, later imports could fail through no fault of theirs.
                self.journal.timeline += [(later, "") for later in steps[at + 1 :]]
                break
        stop_listening()
        self.spies.remove()
        self.refusal = self._vitals.judge()
        filters: Any = warnings.filters
        filters[:], sys.path[:] = self._original["filters"], self._original["path"]
        _filters_changed()
        sys.setrecursionlimit(self._recursion_limits[0])
        self.patches.refresh()

    def verdict(self) -> tuple[dict[str, str], list[Step]]:
        """Who must be left out because of whom, and the plan for all the rest."""
        left_out = self.journal.importers(self.journal.offences)
        left_out = {name: self._left_out.get(root, root) for name, root in left_out.items()}
        steps = [
            step
            for step, inside in self.journal.timeline
            if (not inside or inside in left_out)
            and (
                isinstance(step, Write)
                # An optional import that failed is its importer's to try again.
                or (step.module not in left_out and (not inside or step.module in sys.modules))
            )
        ]
        return left_out, steps

    def wanted(self, name: str, names: Sequence[str], importer: Any) -> bool:
        if self.journal.stack:
            imported = self.journal.imports[self.journal.current]
            imported.add(name)
            # Only a package has submodules, and only a lazy one loads for a plain name.
            if (
                names and "__path__" in namespace(sys.modules.get(name))
            ) or name not in sys.modules:
                imported.update(f"{name}{joint}{member}" for member in names for joint in ".:")
        return False

    def begin(self, name: str) -> None:
        journal = self.journal
        if journal.stack and "." not in name and self._is_own(name):
            journal.offend(f"imports your own module {name}")
            raise _OwnModuleError
        self._sample(name)
        self._seen[top_level(name)] += 1
        if journal.stack:
            journal.timeline.append((Import(name, disturbed=self._step.disturbed), journal.current))
        journal.enter(name)
        if name in self._left_out or name in _NEVER:
            journal.offend(_NEVER.get(name, ""))
        if surroundings.HOOK in journal.disturbed and "." not in name:
            journal.offend(surroundings.explain(surroundings.HOOK))

    def end(self, name: str, error: BaseException | None) -> None:
        journal = self.journal
        if name in sys.modules:
            place = self._places.of_module(name)
            loader = getattr(namespace(sys.modules[name]).get("__spec__"), "loader", None)
            if place == OWN:
                journal.offend("is your own module")
            elif place == INSTALLED and isinstance(loader, ExtensionFileLoader):
                self._native = True
                self.spies.read_all("loads native code")
                self.spies.notice(surroundings.CPUS)  # thread pools size themselves by them
        for imported in journal.imports[name] if journal.disturbed else ():
            fact = surroundings.PATCHED + top_level(imported)
            if fact in journal.disturbed:
                journal.offend(surroundings.explain(fact))
        self._sample(journal.stack[-2] if journal.stack[1:] else "")
        journal.stack.pop()

    def _write(self, step: Write) -> None:
        self.journal.timeline.append((step, ""))
        if step.varies:
            self.journal.unknown_variables.add(step.name)
        else:
            surroundings.set_variable(step.name, step.value)

    def _import(self, step: Import, on_step: Callable[[str], None]) -> bool:
        """Return False if it failed half way."""
        self.journal.timeline.append((step, ""))
        if step.module in sys.modules:
            return True
        on_step(step.module)
        journal = self.journal
        self._step, self._native = step, False
        journal.disturbed = {*step.disturbed, *(self._patched if step.by_user else ())}
        before, packages = len(journal.imports), set(filter(_is_top, sys.modules))
        whole = self._load(step.module)
        if len(journal.imports) > before + (":" in step.module):
            journal.stack.append(step.module)
            if self._vitals.sample_maps() and not self._native:
                self.spies.read_all("loads native code")  # through ctypes
            if arrived := set(filter(_is_top, sys.modules)) - packages:
                self._blame_patches(step.module, arrived)
            journal.stack.pop()
            self._watch_used()
        return whole

    def _load(self, name: str) -> bool:
        package, _, member = name.partition(":")
        if member:
            self.begin(name)
        try:
            if member:
                getattr(__import__(package, fromlist=[member]), member, None)
            else:
                importlib.import_module(name)
        except BaseException as error:
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                return True  # not there at all, so nothing of it ran
            self.journal.offend(f"fails to import here ({type(error).__name__})", name)
            return False
        finally:
            if member:
                self.end(name, None)
        return True

    def _blame_patches(self, module: str, arrived: set[str]) -> None:
        """A patch would take effect before the script's import, even if that never comes."""
        changes = self.patches.found()
        for package, attribute in changes.items():
            # Within a package it is the package's own business.
            if package != top_level(module) and top_level(module) in arrived:
                self.journal.offend(f"changes {attribute} at import")
                self._patched.add(surroundings.PATCHED + package)
        if changes:
            self.patches.refresh()

    def _watch_used(self) -> None:
        for name in self._uses:
            self.patches.watch(name)

    def _is_own(self, name: str) -> bool:
        if name in sys.modules:
            return False
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            return spec is not None and self._places.of_spec(spec) == OWN
        return False

    def _sample(self, neighbour: str) -> None:
        """Control is about to pass from the running module to `neighbour`."""
        stack = self.journal.stack
        package = top_level(self.journal.current)
        if self._seen[package] <= _CLOSELY_WATCHED or package in self._suspects:
            self._vitals.sample(self.journal.current)
        elif top_level(neighbour) != package:
            entered = itertools.takewhile(lambda name: top_level(name) == package, reversed(stack))
            self._vitals.sample(list(entered)[-1])
        if warnings.filters != self._lists["filters"]:
            self._note_additions("filters", warnings.filters, _add_filter)
        if sys.path != self._lists["path"]:
            self._note_additions("path", sys.path, _add_to_path)
        if (limit := sys.getrecursionlimit()) != self._recursion_limits[-1]:
            self._recursion_limits.append(limit)
            self.journal.add(CALL, functools.partial(sys.setrecursionlimit, limit))
        if tempfile.tempdir:  # cached from TMPDIR, which the script may yet set
            tempfile.tempdir = None
            self.journal.add(CALL, tempfile.gettempdir)
        references = self._count_stream_references()
        if references != self._stream_references:
            for fact, count in references.items():
                if count > self._stream_references[fact]:
                    self.spies.notice(fact)
            self._stream_references = references

    def _note_additions(self, key: str, now: Sequence[Any], add: Callable[..., None]) -> None:
        if key == "filters" and now is not _FILTERS:
            return  # inside `catch_warnings`, which will put the old list back
        old = self._lists[key]
        first_old = next((at for at, item in enumerate(now) if item in old), len(now))
        for item in reversed(now[:first_old]):
            self.journal.add(CALL, functools.partial(add, item, True))
        for item in now[first_old:]:
            if item not in old:
                self.journal.add(CALL, functools.partial(add, item, False))
        for item in old:
            if key == "path" and item not in now:
                self.journal.add(CALL, functools.partial(_remove_from_path, item))
        self._lists[key] = list(now)

    @staticmethod
    def _count_stream_references() -> dict[str, int]:
        """A module that keeps one of these would miss the script's replacing it."""
        return {
            surroundings.STDOUT: sys.getrefcount(sys.stdout),
            surroundings.STDERR: sys.getrefcount(sys.stderr),
            surroundings.ARGV: sys.getrefcount(sys.argv),
        }


def _is_top(name: str) -> bool:
    return "." not in name


def _filters_changed() -> None:
    getattr(warnings, "_filters_mutated", lambda: None)()


def _add_filter(item: Any, in_front: bool) -> None:
    filters: Any = warnings.filters
    if item in filters:
        filters.remove(item)
    filters.insert(0 if in_front else len(filters), item)
    _filters_changed()


def _add_to_path(folder: str, in_front: bool) -> None:
    sys.path.insert(0 if in_front else len(sys.path), folder)


def _remove_from_path(folder: str) -> None:
    with contextlib.suppress(ValueError):
        sys.path.remove(folder)
