"""What the template's imports read and did, kept so that a worker can check and redo each."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple

from ..imports import process_state
from ..imports.module_origin import lineage
from .plan import Step, UnsafeImport

# What an import relied on.
READ, READ_ALL, NOTICED = "read", "read-all", "noticed"
# What it did. The template takes these back; a worker redoes them when the script imports it.
CALL = "call"
REDO = "redo"  # a call that returns why the worker's import would have differed, if it would


class JournalEntry(NamedTuple):
    sequence: int
    module: str
    kind: str
    details: Any


class ImportJournal:
    def __init__(self) -> None:
        self.imports: dict[str, set[str]] = {}
        """Each module that was looked for, in order, with the names that it imported."""
        self.entries: dict[str, list[JournalEntry]] = {}
        self.timeline: list[tuple[Step, str]] = []
        """Every import and write, each with the module that made it; none for the plan's own."""
        self.unsafe_modules: dict[str, UnsafeImport] = {}
        self.seconds: dict[str, float] = {}
        """How long each module's own code took."""
        self.stack: list[str] = []
        self.unknown_variables: set[str] = set()
        """Set by the script by now, to values that differ between ranks or attempts."""
        self.disturbed: set[str] = set()
        self._count = 0
        self._since = 0.0

    @property
    def current(self) -> str:
        return self.stack[-1] if self.stack else ""

    def enter(self, name: str) -> None:
        self.imports.setdefault(name, set()).update(lineage(name.partition(":")[0]))
        self._charge_time()
        self.stack.append(name)

    def leave(self) -> None:
        self._charge_time()
        self.stack.pop()

    def add(self, kind: str, details: Any) -> None:
        if self.stack:
            self._count += 1
            entry = JournalEntry(self._count, self.current, kind, details)
            self.entries.setdefault(self.current, []).append(entry)

    def mark_unsafe(self, reason: str, module: str | None = None, move_to: str = "") -> None:
        if module := module or self.current:
            self.unsafe_modules.setdefault(module, UnsafeImport(reason, move_to))

    def mark_out_of_order(self, disturbance: str) -> None:
        """The running import depends on something that the script changes first."""
        self.mark_unsafe(
            process_state.explain(disturbance), move_to=process_state.before(disturbance)
        )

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

    def _charge_time(self) -> None:
        now = monotonic()
        self.seconds[self.current] = self.seconds.get(self.current, 0.0) + now - self._since
        self._since = now
