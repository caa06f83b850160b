"""What the template's imports read and did, kept so that a worker can check and redo each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..runner.places import lineage
from .plan import Step

# What an import relied on.
READ, READ_ALL, NOTICED = "read", "read-all", "noticed"
# What it did. The template takes these back; a worker redoes them when the script imports it.
CALL = "call"


class Entry(NamedTuple):
    sequence: int
    module: str
    kind: str
    details: Any


class Journal:
    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}
        """Each module that was looked for, in order, with the names that it imported."""
        self.entries: dict[str, list[Entry]] = {}
        self.timeline: list[tuple[Step, str]] = []
        """Every import and write, each with the module that made it; none for the plan's own."""
        self.offences: dict[str, str] = {}
        self.stack: list[str] = []
        self.unknown_variables: set[str] = set()
        """Set by the script by now, to values that differ between ranks or attempts."""
        self.disturbed: set[str] = set()
        self._count = 0

    @property
    def current(self) -> str:
        return self.stack[-1] if self.stack else ""

    def enter(self, name: str) -> None:
        self.imports.setdefault(name, set()).update(lineage(name.partition(":")[0]))
        self.stack.append(name)

    def add(self, kind: str, details: Any) -> None:
        if self.stack:
            self._count += 1
            entry = Entry(self._count, self.current, kind, details)
            self.entries.setdefault(self.current, []).append(entry)

    def offend(self, reason: str, module: str | None = None) -> None:
        if module := module or self.current:
            self.offences.setdefault(module, reason)

    def importers(self, offenders: Iterable[str]) -> dict[str, str]:
        """The offenders, their submodules and all that import them, each with its offender."""
        importers: dict[str, list[str]] = {}
        for name, imported in self.imports.items():
            for other in imported:
                importers.setdefault(other, []).append(name)
        found = {offender: offender for offender in offenders}
        queue = list(found)
        for name in queue:
            for importer in importers.get(name, ()):
                if importer not in found:
                    found[importer] = found[name]
                    queue.append(importer)
        return found
