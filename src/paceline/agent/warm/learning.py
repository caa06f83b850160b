"""Turns what one attempt's workers imported into a plan. Pure."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Union

from ..formats.worker_messages import (
    Imported,
    Importing,
    ImportNews,
    LeftOutImported,
    Line,
    ModuleUsed,
    OwnModuleRan,
    Settled,
    VariableSet,
)
from ..imports.module_origin import top_level
from ..imports.process_state import AT_THE_TOP, PATCHED
from ..template.plan import Import, Step, UnsafeImport, Write
from ..template.scan import UNREADABLE, Source

_Entry = Union[Imported, VariableSet, OwnModuleRan]


class Findings(NamedTuple):
    steps: list[Step]
    gain: float
    """How long a worker took over those steps that were not preloaded."""
    passed_over: dict[str, UnsafeImport]
    lost: float
    """How long it took over imports that no template will make."""


class ObservedImports:
    def __init__(self, procs: int) -> None:
        self.files: set[str] = set()
        self.uses: set[str] = set()
        self._records: list[list[_Entry]] = [[] for _ in range(procs)]
        self._settled: set[int] = set()
        self._loading = 0
        self._left_out_seconds = [0.0] * procs

    @property
    def complete(self) -> bool:
        """Whether every worker has got as far as training, or to its end."""
        return len(self._settled) == len(self._records)

    @property
    def busy(self) -> bool:
        return self._loading > 0

    def add(self, local_rank: int, news: ImportNews) -> None:
        if isinstance(news, Settled):
            self._settled.add(local_rank)
        elif isinstance(news, ModuleUsed):
            self.uses.add(news.module)
        elif isinstance(news, LeftOutImported):
            self._left_out_seconds[local_rank] += news.seconds
        elif isinstance(news, Importing):
            self._loading += 1 if news.under_way else -1
        else:
            self._records[local_rank].append(news)
        if isinstance(news, OwnModuleRan):
            self.files.add(news.file)

    def study(
        self, sources: Mapping[str, Source], earlier: Sequence[Step], certain: Collection[str]
    ) -> Findings:
        """`earlier` is the last plan for the same arguments; a value that changed since varies."""
        records = self._records
        shared = set.intersection(*map(_modules, records))
        if not self.complete:  # a worker that is merely behind does not differ
            records = [_up_to_last(record, shared) for record in records]
        differing = _differing_writes(records, shared)
        draft = _Draft(sources, earlier, certain)
        # The last rank's record, since rank 0 tends to import things for itself.
        for record in records[-1]:
            if isinstance(record, VariableSet):
                draft.write(record)
            elif isinstance(record, OwnModuleRan):
                draft.ran(record.file)
            else:
                module = record.module
                draft.varying.update(differing.pop(module, ()))
                draft.load(record, module in shared)
        lost = self._left_out_seconds[-1] + draft.seconds_passed_over
        return Findings(draft.steps, draft.seconds_planned, draft.passed_over, lost)


class _Draft:
    def __init__(
        self, sources: Mapping[str, Source], earlier: Sequence[Step], certain: Collection[str]
    ) -> None:
        self.steps: list[Step] = []
        self.passed_over: dict[str, UnsafeImport] = {}
        self.seconds_planned = self.seconds_passed_over = 0.0
        self._certain = certain
        self.varying: set[str] = set()
        self._sources = sources
        self._literals = {literal for source in sources.values() for literal in source.literals}
        self._before = _values(earlier)
        self._writes: dict[str, VariableSet] = {}
        self._inner_writes: dict[str, VariableSet] = {}
        """Those of the import that is recorded next."""
        self._written: dict[str, str | None] = {}
        self._packages: set[str] = set()
        self._called: set[str] = set()

    def write(self, record: VariableSet) -> None:
        if record.inner:
            self._inner_writes[record.name] = record
        else:
            self._writes[record.name] = record

    def ran(self, file: str) -> None:
        self._called.update(package for _, package, top in self._source(file).calls if top)

    def load(self, record: Imported, by_all_ranks: bool) -> None:
        package, lines = top_level(record.module), record.lines
        inner_writes, self._inner_writes = self._inner_writes, {}
        familiar = record.standard or package in self._packages or package in self._certain
        firm = familiar or all(line in self._source(file).always for file, line in lines)
        if not familiar and (doubt := self._doubt(package, lines, firm, by_all_ranks)):
            self.passed_over[package] = doubt  # it would run in the template even when not wanted
            self.seconds_passed_over += record.seconds
            self._writes.update(inner_writes)
            return
        self.passed_over.pop(package, None)
        self.seconds_planned += record.seconds
        disturbed = set(record.disturbed)
        if record.midway and not record.standard:
            called = {p for f, line in lines for at, p, _ in self._source(f).calls if at < line}
            disturbed.update(PATCHED + other for other in (called | self._called) - {package})
        self._flush_writes()
        self._written.update({name: write.value for name, write in inner_writes.items()})
        step = Import(record.module, record.by_user, firm, record.lazy, sorted(disturbed))
        self.steps.append(step)
        self._packages.add(package)

    def _doubt(
        self, package: str, lines: list[Line], firm: bool, by_all_ranks: bool
    ) -> UnsafeImport | None:
        """Why the next attempt might not import the package."""
        if package in self.passed_over and not (lines and firm):
            return self.passed_over[package]
        for file, line in lines:
            if line in self._source(file).sometimes:
                where = f"line {line} of {os.path.basename(file)}"
                return UnsafeImport(f"is imported under an `if`, at {where}", AT_THE_TOP)
        if not (firm or by_all_ranks):
            return UnsafeImport("is imported by only some ranks", AT_THE_TOP)
        return None

    def _flush_writes(self) -> None:
        """Only their sum counts: Accelerate, for one, clears the environment and restores it."""
        for name, record in self._writes.items():
            value = record.value
            if not _restores(record, self._written):
                self._written[name] = value
                firm = record.at_import or (name, value) in self._literals
                changed = name in self._before and value not in self._before[name]
                self.steps.append(Write(name, value, firm, varies=changed))
        self.steps += [Write(name, None, varies=True) for name in sorted(self.varying)]
        self._writes, self.varying = {}, set()

    def _source(self, file: str) -> Source:
        return self._sources.get(file, UNREADABLE)


def _values(steps: Sequence[Step]) -> dict[str, set[str | None]]:
    values: dict[str, set[str | None]] = {}
    for step in steps:
        if isinstance(step, Write):
            values.setdefault(step.name, set()).add(step.value)
    return values


def _modules(record: list[_Entry]) -> set[str]:
    return {entry.module for entry in record if isinstance(entry, Imported)}


def _is_among(entry: _Entry, modules: set[str]) -> bool:
    return isinstance(entry, Imported) and entry.module in modules


def _up_to_last(record: list[_Entry], shared: set[str]) -> list[_Entry]:
    ends = (at + 1 for at, entry in enumerate(record) if _is_among(entry, shared))
    return record[: max(ends, default=0)]


def _differing_writes(records: list[list[_Entry]], shared: set[str]) -> dict[str, list[str]]:
    """The variables that not all ranks set alike, under the first common import after them."""
    writes = [{(r.name, r.value) for r in rs if isinstance(r, VariableSet)} for rs in records]
    common = set.intersection(*writes)
    found: dict[str, list[str]] = {}
    for record in records:
        agreed: dict[str, str | None] = {}
        waiting: set[str] = set()
        for entry in record:
            if isinstance(entry, VariableSet):
                if _restores(entry, agreed):  # as `datasets` does on the rank that downloads
                    waiting.discard(entry.name)
                elif (entry.name, entry.value) in common:
                    agreed[entry.name] = entry.value
                else:
                    waiting.add(entry.name)
            elif waiting and isinstance(entry, Imported) and entry.module in shared:
                found[entry.module] = sorted(waiting.union(found.get(entry.module, ())))
                waiting = set()
    return found


def _restores(write: VariableSet, values: Mapping[str, str | None]) -> bool:
    """Whether it sets the value that `values` has, or else the one that the process began with."""
    return values[write.name] == write.value if write.name in values else write.inherited
