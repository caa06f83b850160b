"""The template's modules as a worker meets them.

A package stays out of `sys.modules` until the script imports it. That import is a *claim*: what
the modules read in the template is compared with the worker's state, and what they did is redone.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder
from types import ModuleType

from ..formats.worker_messages import Mismatch
from ..imports import process_state
from ..imports.module_origin import (
    INSTALLED,
    STANDARD,
    ModuleOrigins,
    lineage,
    namespace,
    top_level,
)
from ..imports.patches import Patch, Patches
from ..imports.process_state import Changes
from . import lazy_packages
from .freshness import Freshness
from .journal import CALL, NOTICED, READ, READ_ALL, REDO, ImportJournal
from .plan import Import, Step


def _origin(name: str, path: list[str]) -> object:
    spec = PathFinder.find_spec(name, path)
    return spec and (spec.origin or list(spec.submodule_search_locations or ()))


class Preloaded:
    def __init__(
        self,
        journal: ImportJournal,
        steps: Sequence[Step],
        origins: ModuleOrigins,
        patches: Patches,
        freshness: Freshness,
    ) -> None:
        self.origins = origins
        self.patches = patches
        self.freshness = freshness
        self._entries = journal.entries
        self._imports = journal.imports
        self._unclaimed = {
            name: tuple(filter(journal.imports.__contains__, imported))
            for name, imported in journal.imports.items()
        }
        self._position = {name: at for at, name in enumerate(journal.imports)}
        self._path = list(sys.path)
        tops = [name for name in journal.imports if top_level(name) == name]
        self.missing = {name for name in tops if name not in sys.modules}
        self.packages = [
            name for name in tops if name in sys.modules and origins.of_module(name) == INSTALLED
        ]
        self._tops = set(tops)
        imports = [s for s in steps if isinstance(s, Import) and s.module in self._position]
        self._planned = {step.module for step in imports}
        self._conditional = [step.module for step in imports if not step.firm]
        self._detached = {step.module: lazy_packages.detach(step) for step in imports}
        self._hidden: dict[str, dict[str, ModuleType]] = {name: {} for name in self.packages}
        for name, module in sys.modules.items():
            if (package := top_level(name)) in self._hidden:
                self._hidden[package][name] = module
        self._order = {name: at for at, name in enumerate(sys.modules)}
        self._needs: dict[str, set[str]] = {name: set() for name in self.packages}
        for name, imported in self._unclaimed.items():
            if (package := top_level(name)) in self._needs:
                self._needs[package].update(map(top_level, imported))

    def hide(self) -> None:
        """Only just before imports are listened to: a hidden package would be loaded twice."""
        for modules in self._hidden.values():
            for name in modules:
                sys.modules.pop(name, None)

    def unclaimed(self, name: str, names: Sequence[str]) -> list[str]:
        """The preloaded modules that an import statement is the first to ask for."""
        asked = lineage(name) if "." in name else [name]
        for member in names:
            asked += (f"{name}.{member}", f"{name}:{member}")
        return [candidate for candidate in asked if candidate in self._unclaimed]

    def is_unclaimed(self, name: str) -> bool:
        return name in self._unclaimed

    def claim(
        self,
        root: str,
        changes: Changes,
        disturbed: Collection[str],
        midway: bool,
        patches: Sequence[Patch],
    ) -> Mismatch | None:
        """Make `root` and all that it imported the worker's. Return the first difference.

        `midway`: the user's code asks for it, after doing more than importing.
        `patches`: those so far, if a library asks for it. Libraries change their own packages all
        the time, so there a patch counts only for a module that is seen to have missed it.
        """
        mismatch = self._reveal(top_level(root))
        claimed = [root]
        for name in claimed:
            # Popped as we go, so that each is followed once.
            claimed += [
                other for other in self._unclaimed.pop(name, ()) if other in self._unclaimed
            ]
        claimed = list(dict.fromkeys(claimed))
        for name in self._tops.intersection(claimed):
            mismatch = self._reveal(name) or mismatch
        for name in claimed:
            for attribute in self._detached.pop(name, ()):
                attribute.restore()
        return (
            mismatch
            or self._check_order(root, midway)
            or (self._check_contents(claimed) if midway else None)
            or self._check_files(claimed)
            or self._check_patches(claimed, disturbed)
            or self._check_copies(claimed, patches)
            or self._replay(claimed, changes, disturbed)
        )

    def _reveal(self, package: str) -> Mismatch | None:
        mismatch = None
        queue = [package] if package in self._hidden else []
        found: dict[str, ModuleType] = {}
        for name in queue:
            modules = self._hidden.get(name, {})
            if any(sys.modules.get(key, module) is not module for key, module in modules.items()):
                mismatch = Mismatch(name, "has been replaced in sys.modules")
            else:
                found.update(modules)
            queue += (self._needs[name] & self._hidden.keys()).difference(queue)
        # In their first order: Python takes modules apart in its reverse as it exits.
        sys.modules.update({key: found[key] for key in sorted(found, key=self._order.__getitem__)})
        for name in queue:
            self._hidden.pop(name, None)  # only now: another thread must find one or the other
        return mismatch

    def _check_contents(self, claimed: list[str]) -> Mismatch | None:
        for name in claimed:
            if file := self.freshness.changed_file(name):
                return Mismatch(name, f"read {file}, which the script has changed since")
        return None

    def _check_order(self, root: str, midway: bool) -> Mismatch | None:
        """A module that the script passed over has still run, before the one that it wants now."""
        if root not in sys.modules or not (midway or root in self._planned):
            return None
        for name in self._conditional:
            passed = name in self._unclaimed and self._position[name] < self._position[root]
            if passed and self.origins.of_module(top_level(root)) != STANDARD:
                return Mismatch(name, "is not imported every time", process_state.AT_THE_TOP)
        return None

    def _check_files(self, claimed: list[str]) -> Mismatch | None:
        moved = sys.path != self._path
        for name in self._tops.intersection(claimed):
            if name in self.missing and name in sys.modules and name != claimed[0]:
                return Mismatch(claimed[0], f"did not find {name}, which the script has provided")
            if moved and name not in sys.builtin_module_names:
                found = _origin(name, sys.path)
                if found != _origin(name, self._path) and (found or name not in self.missing):
                    if name in self.missing and name == claimed[0]:
                        continue  # nothing of it was preloaded
                    culprit = claimed[0] if name in self.missing else name
                    reason = f"would now find {name} elsewhere on sys.path"
                    return Mismatch(culprit, reason, "before the script changes sys.path")
        return None

    def _check_patches(self, claimed: list[str], disturbed: Collection[str]) -> Mismatch | None:
        # A patched class also counts for a package that only exports it, so name that one last.
        own = process_state.PATCHED + top_level(claimed[0])
        for fact in sorted(disturbed, key=lambda fact: (fact == own, fact)):
            if fact == process_state.HOOK and claimed[0] in self.packages:
                return _out_of_order(claimed[0], fact)
            if fact.startswith(process_state.PATCHED):
                package = fact[len(process_state.PATCHED) :]
                for name in claimed:
                    if package in map(top_level, self._imports[name]):
                        return _out_of_order(name, fact)
        return None

    def _check_copies(self, claimed: list[str], patches: Sequence[Patch]) -> Mismatch | None:
        for patch in patches:
            for name in claimed:
                is_near = not patch.table.packages.isdisjoint(map(top_level, self._imports[name]))
                is_missed = is_near and patch.is_missed_by(namespace(sys.modules.get(name)))
                if is_missed and self.origins.of_module(name) != STANDARD:
                    return Mismatch(name, f"is imported after {patch.label} is replaced")
        return None

    def _replay(
        self, claimed: list[str], changes: Changes, disturbed: Collection[str]
    ) -> Mismatch | None:
        entries = [
            entry for name in self._entries.keys() & claimed for entry in self._entries[name]
        ]
        for _, module, kind, details in sorted(entries):
            variable = None
            if kind == CALL:
                details()
            elif kind == REDO and (reason := details()):
                return Mismatch(module, reason)
            elif kind == NOTICED and details in disturbed:
                return _out_of_order(module, details)
            elif kind == READ and os.environ.get(details[0]) != details[1]:
                variable = details[0]
            elif kind == READ_ALL and details != changes:
                variable = min(name for name, _ in details.items() ^ changes.items())
            if variable:
                reason = f"was preloaded with another value of {variable}"
                move_to = process_state.before_setting(variable)
                return Mismatch(module, reason, move_to, variable)
        return None


def _out_of_order(module: str, disturbance: str) -> Mismatch:
    return Mismatch(module, process_state.explain(disturbance), process_state.before(disturbance))
