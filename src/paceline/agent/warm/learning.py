"""Turns what one attempt's workers imported into a plan. Pure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..runner.places import top_level
from ..wire import Message
from .plan import Import, Step, Write
from .scan import UNREADABLE, Source


class Lessons:
    def __init__(self, procs: int) -> None:
        self.files: set[str] = set()
        self.uses: set[str] = set()
        self._records: list[list[Message]] = [[] for _ in range(procs)]
        self._settled: set[int] = set()
        self._loading = 0

    @property
    def complete(self) -> bool:
        """Whether every worker has got as far as training, or to its end."""
        return len(self._settled) == len(self._records)

    @property
    def busy(self) -> bool:
        return self._loading > 0

    def add(self, local_rank: int, message: Message) -> None:
        kind = message["type"]
        if kind in ("import", "write"):
            self._records[local_rank].append(message)
        elif kind == "settled":
            self._settled.add(local_rank)
        elif kind == "uses":
            self.uses.add(message["module"])
        elif kind == "own" and isinstance(message["file"], str):
            self.files.add(message["file"])
        elif kind in ("loading", "loaded"):
            self._loading += 1 if kind == "loading" else -1

    def seconds(self, steps: Sequence[Step]) -> float:
        """How long a worker took over those steps that were not preloaded."""
        planned = {step.module for step in steps if isinstance(step, Import)}
        return float(sum(r["seconds"] for r in self._records[-1] if r.get("module") in planned))

    def plan(self, sources: Mapping[str, Source], earlier: Sequence[Step]) -> list[Step]:
        """`earlier` is the last plan for the same arguments; a value that changed since varies."""
        records = self._records
        shared = set.intersection(*({r.get("module") for r in record} for record in records))
        shared.discard(None)
        if not self.complete:  # a worker that is merely behind does not differ
            records = [_up_to_last(record, shared) for record in records]
        differing = _differing_writes(records, shared)
        literals = {literal for source in sources.values() for literal in source.literals}
        before = _values(earlier)

        steps: list[Step] = []
        packages: set[str] = set()
        # The last rank's record, since rank 0 tends to import things for itself.
        for record in records[-1]:
            if record["type"] == "write":
                name, value = record["name"], record["value"]
                firm = record["at_import"] or (name, value) in literals
                changed = name in before and value not in before[name]
                if not record["inner"]:
                    steps.append(Write(name, value, firm, varies=changed))
                continue
            module = record["module"]
            firm = (
                record["standard"]
                or top_level(module) in packages
                or all(line in sources.get(f, UNREADABLE).always for f, line in record["lines"])
            )
            if module in shared or firm:
                steps += [Write(name, None, varies=True) for name in differing.pop(module, ())]
                steps.append(
                    Import(module, record["by_user"], firm, record["lazy"], record["disturbed"])
                )
                packages.add(top_level(module))
        return steps


def _values(steps: Sequence[Step]) -> dict[str, set[str | None]]:
    values: dict[str, set[str | None]] = {}
    for step in steps:
        if isinstance(step, Write):
            values.setdefault(step.name, set()).add(step.value)
    return values


def _up_to_last(record: list[Message], shared: set[str | None]) -> list[Message]:
    ends = (at + 1 for at, entry in enumerate(record) if entry.get("module") in shared)
    return record[: max(ends, default=0)]


def _differing_writes(
    records: list[list[Message]], shared: set[str | None]
) -> dict[str, list[str]]:
    """The variables that not all ranks set alike, under the first common import after them."""
    writes = [{(r["name"], r["value"]) for r in rs if r["type"] == "write"} for rs in records]
    common = set.intersection(*writes)
    found: dict[str, list[str]] = {}
    for record in records:
        waiting: set[str] = set()
        for entry in record:
            if entry["type"] == "write" and (entry["name"], entry["value"]) not in common:
                waiting.add(entry["name"])
            elif waiting and entry.get("module") in shared:
                found[entry["module"]] = sorted(waiting.union(found.get(entry["module"], ())))
                waiting = set()
    return found
