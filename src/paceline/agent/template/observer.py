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

from ..imports import importlib_bootstrap, process_state
from ..imports.module_origin import INSTALLED, OWN, ModuleOrigins, namespace, top_level
from ..imports.patches import Patch, Patches
from .call_tracing import CallTracer
from .cuda import CudaWatch
from .fork_safety import ForkSafetyCheck
from .identity import IdentityWatch
from .journal import CALL, REDO, ImportJournal
from .own_packages import OwnPackageWatch, Refused
from .plan import Import, Step, Write
from .variation import VariationWatch

_FILTERS = warnings.filters
# Sampling around every module of torch would add a fifth to the import. Past this many modules
# a package is sampled only where it is entered and left, until it has been found unsafe once.
_CLOSELY_WATCHED = 30
_NEVER = {"readline": "takes hold of the terminal at import"}


class Observer(importlib_bootstrap.Listener):
    def __init__(
        self,
        origins: ModuleOrigins,
        varying: Collection[str],
        left_out: Mapping[str, str],
        uses: Collection[str],
        own_packages: Mapping[str, str],
        on_folder: Callable[[str], None],
    ) -> None:
        self.journal = ImportJournal()
        self.patches = Patches(origins)
        self.own_module: str | None = None
        """The user's module at which the plan ended."""
        self.refusal: str | None = None
        self._origins = origins
        self._left_out = left_out
        self._uses = uses
        self._seen: Counter[str] = Counter()
        self._suspects = set(map(top_level, left_out))
        self._lists: dict[str, list[Any]] = {"filters": list(_FILTERS), "path": list(sys.path)}
        self._original = dict(self._lists)
        self._step = Import("")
        self._native = False
        self._recursion_limits = [sys.getrecursionlimit()]
        self._patches_made: list[tuple[Patch, str]] = []
        """Each with the step that made it."""
        self._fork_safety = ForkSafetyCheck(self.journal, origins)
        self.tracer = CallTracer(self.journal, origins, varying)
        self.identity = IdentityWatch(self.journal, origins, self.tracer, on_folder)
        self.variation = VariationWatch(self.journal, origins, self.tracer, own_packages, uses)
        self._cuda = CudaWatch(self.journal, self.tracer)
        self.own_packages = OwnPackageWatch(self.journal, self.tracer, own_packages)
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
        self.tracer.remove()
        self.identity.judge()
        self.variation.judge()
        self.refusal = self._fork_safety.judge()
        filters: Any = warnings.filters
        filters[:], sys.path[:] = self._original["filters"], self._original["path"]
        _filters_changed()
        sys.setrecursionlimit(self._recursion_limits[0])
        self.tracer.deferred.undo()
        for patch, _ in reversed(self._patches_made):
            if not patch.in_place and patch.table.get(patch.name) is patch.after:
                patch.undo()
        self.patches.refresh()
        self.tracer.deferred.judge()

    def verdict(self) -> tuple[dict[str, str], list[Step]]:
        """Who must be left out because of whom, and the plan for all the rest."""
        self.own_packages.bind_together()
        self._blame_users_of_lost_patches(self.journal.importers(self.journal.unsafe_modules))
        left_out = self.journal.importers(self.journal.unsafe_modules)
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
            journal.mark_unsafe(f"imports your own module {name}")
            raise Refused
        self.own_packages.pause()
        self._sample(name)
        self._seen[top_level(name)] += 1
        if journal.stack:
            journal.timeline.append((Import(name, disturbed=self._step.disturbed), journal.current))
        journal.enter(name)
        if name in self._left_out or name in _NEVER:
            journal.mark_unsafe(_NEVER.get(name, ""))
        if process_state.HOOK in journal.disturbed and "." not in name:
            journal.mark_out_of_order(process_state.HOOK)
        self.variation.follow(journal.current)
        self.own_packages.follow()

    def end(self, name: str, error: BaseException | None) -> None:
        journal = self.journal
        self.own_packages.pause()
        if name in sys.modules:
            place = self._origins.of_module(name)
            loader = getattr(namespace(sys.modules[name]).get("__spec__"), "loader", None)
            if place == OWN:
                journal.mark_unsafe("is your own module")
            elif place == INSTALLED and isinstance(loader, ExtensionFileLoader):
                self._native = True
                self.tracer.read_all("loads native code")
                self.tracer.notice(process_state.CPUS)  # thread pools size themselves by them
            if not error:
                self.identity.on_loaded(name)
                self.variation.on_loaded(name)
                self._cuda.on_loaded(name)
        for imported in journal.imports[name] if journal.disturbed else ():
            fact = process_state.PATCHED + top_level(imported)
            if fact in journal.disturbed:
                journal.mark_out_of_order(fact)
        self._sample(journal.stack[-2] if journal.stack[1:] else "")
        journal.leave()
        self.variation.follow(journal.current)
        self.own_packages.follow()

    def _write(self, step: Write) -> None:
        self.journal.timeline.append((step, ""))
        if step.varies:
            self.journal.unknown_variables.add(step.name)
        else:
            process_state.set_variable(step.name, step.value)

    def _import(self, step: Import, on_step: Callable[[str], None]) -> bool:
        """Return False if it failed half way."""
        self.journal.timeline.append((step, ""))
        if step.module in sys.modules:
            return True
        on_step(step.module)
        journal = self.journal
        self._step, self._native = step, False
        journal.disturbed = set(step.disturbed)
        before = len(journal.imports)
        whole = self._load(step.module)
        if len(journal.imports) > before + (":" in step.module):
            journal.stack.append(step.module)
            if self._fork_safety.sample_maps() and not self._native:
                self.tracer.read_all("loads native code")  # through ctypes
            self._note_patches(step.module)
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
            self.journal.mark_unsafe(f"fails to import here ({type(error).__name__})", name)
            return False
        finally:
            if member:
                self.end(name, None)
        return True

    def _note_patches(self, module: str) -> None:
        """A patch must take effect at the script's import, and not at all if that never comes."""
        package = top_level(module)
        if self.patches.changed_torch_defaults() and package != "torch":
            self.journal.mark_unsafe("changes torch's defaults at import")
        for patch in self.patches.accept():
            again = any(patch.label == other.label for other, _ in self._patches_made)
            if package == top_level(patch.table.label) and not again:
                continue  # within a package it is the package's own business
            self._patches_made.append((patch, module))
            if patch.in_place:  # it may go with private changes, so it cannot be taken back
                self.journal.mark_unsafe(f"changes {patch.label} at import")
            else:
                self.journal.add(REDO, patch.redo)

    def _blame_users_of_lost_patches(self, left_out: Collection[str]) -> None:
        """If a patch comes only in the worker, what is imported after it must come there too."""
        names = list(self.journal.imports)
        for patch, step in self._patches_made:
            author = namespace(patch.after).get("__module__") or getattr(
                patch.after, "__globals__", {}
            ).get("__name__")
            if step not in left_out or (author in self.journal.imports and author not in left_out):
                continue
            for name in names[names.index(step) :]:
                imported = set(map(top_level, self.journal.imports[name])) - {top_level(name)}
                if name not in left_out and imported & patch.table.packages:
                    reason = f"is imported after {top_level(step)} changes {patch.label}"
                    self.journal.mark_unsafe(reason, name, f"before {top_level(step)}")

    def _watch_used(self) -> None:
        for name in self._uses:
            self.patches.watch(name)

    def _is_own(self, name: str) -> bool:
        if name in sys.modules:
            return False
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(name)
            return spec is not None and self._origins.of_spec(spec) == OWN
        return False

    def _sample(self, neighbour: str) -> None:
        """Control is about to pass from the running module to `neighbour`."""
        stack = self.journal.stack
        package = top_level(self.journal.current)
        if self._seen[package] <= _CLOSELY_WATCHED or package in self._suspects:
            self._fork_safety.sample(self.journal.current)
        elif top_level(neighbour) != package:
            entered = itertools.takewhile(lambda name: top_level(name) == package, reversed(stack))
            self._fork_safety.sample(list(entered)[-1])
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
                    self.tracer.notice(fact)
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
            process_state.STDOUT: sys.getrefcount(sys.stdout),
            process_state.STDERR: sys.getrefcount(sys.stderr),
            process_state.ARGV: sys.getrefcount(sys.argv),
        }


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
