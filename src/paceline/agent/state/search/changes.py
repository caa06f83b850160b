"""The part of a snapshot that holds whatever has changed since training began."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from typing import Any, Callable

from ..interface import Captured, Restoring
from . import kinds, set_up, values
from .kinds import SCALARS, Leaves
from .values import RESOURCE, Absent, Encoder, ValueDecoder
from .walk import Baseline, Scope, Table, token_of

_GONE = ("gone",)
_OF_THE_PROCESS = re.compile("(?i)^__|attempt|restart|host|job|(^|_)(pid|port|fd|id)$")
_CACHE = 1000
"""A data set that has gathered more items than this is caching its samples."""

Change = tuple[str, str, Any]
"""Its kind, the path of what has changed, and its value. Plain types, since it is stored."""


class Changes:
    """Make it before anything is restored, so that every attempt compares with the same start."""

    name = "changes"
    is_in_checkpoints = False

    def __init__(self, scope: Scope, leaves: Leaves) -> None:
        self._scope = scope
        self._leaves = leaves
        self._baseline = baseline = Baseline(scope, leaves, 4 * len(scope.foreign))
        self._watch = leaves.watch([baseline.objects[path] for path in baseline.arrays])
        self._held = {path: x for path, x in scope.foreign.items() if leaves.is_array(x)}
        self._first_values: set_up.FirstValues | None = None
        self._awaited: tuple[list[Change], Restoring] | None = None
        """What was restored in a script's own loop, until its first batch."""

    def before_the_first_batch(self, is_in_an_epoch: bool) -> None:
        """Of a script's own loop. An attribute that an edit has given another value keeps it."""
        if self._first_values is not None:
            return
        baseline, awaited, self._awaited = self._baseline, self._awaited, None
        viewed = self._leaves.views_of(self._held)
        self._first_values = now = set_up.first_values(
            baseline, lambda: self._encoder(viewed, frozen=False), self._leaves.is_array
        )
        if not (awaited and awaited[1].is_own):
            return
        saved, how = awaited
        then: Any = next((x for kind, _, x in saved if kind == "first values"), {})
        decoder = ValueDecoder(self._leaves, baseline.objects, baseline.paths)
        for kind, path, stored in saved:
            if kind == "entries" and path in baseline.tables and is_in_an_epoch:
                names = {key[1] for key, x in now.items() if key[0] == path and then.get(key) == x}
                again = [x for x in stored if type(x[0]) is str and x[0] in names]
                self._restore_entries(baseline.tables[path], again, decoder, how)
            elif kind == "iterator" and path in baseline.tokens:
                set_up.catch_up(baseline, path, stored, how)

    def end_the_set_up(self) -> None:
        """What the script has assigned since, and then leaves alone, it will assign again."""
        self._awaited, self._first_values = None, self._first_values or {}
        for table in self._baseline.tables.values():
            if table.is_closed:
                now = table.read()
                table.before = {key: now.get(key) for key in table.before}

    def capture(self) -> Captured:
        return Captured(own=self.gather(frozen=False))

    def gather(self, frozen: bool) -> list[Change]:
        """`frozen`: as copies, which later steps leave as they are."""
        baseline, scope = self._baseline, self._scope
        viewed = self._leaves.views_of(self._held)
        encoder = self._encoder(viewed, frozen)
        found: list[Change] = []
        if self._first_values:
            found.append(("first values", "", self._first_values))
        for table in baseline.tables.values():
            if not table.is_unchanged() and (entries := [*self._entries(table, encoder)]):
                found.append(("entries", table.path, entries))
        for bulk in baseline.bulks.values():
            if not (bulk.is_unchanged() or self._is_a_cache(bulk.container)):
                items = [*bulk.container.values()] if bulk.holds_hooks else bulk.container
                found.append(("contents", bulk.path, encoder.contents(items, bulk.path)))
        for number in self._watch.changed():
            path = baseline.arrays[number]
            if other := viewed(baseline.objects[path]):
                found.append(("view", path, other))
            elif (stored := self._leaves.store(baseline.objects[path], frozen)) is not None:
                found.append(("array", path, stored))
        for path, token in baseline.tokens.items():
            value = baseline.objects[path]
            if (now := token_of(value)) == token:
                continue
            baseline.tokens[path] = None  # a sample may look the same again by chance
            if kinds.is_numpys(value):
                found.append(("numbers", path, value.copy() if frozen else value))
            elif kinds.is_a_generator(value):
                found.append(("generator", path, now))
            elif kinds.is_over_a_sequence(value) and not (scope.is_data or scope.is_a_loops):
                found.append(("place", path, value.__reduce__()[2:]))
            elif encoder.refuses_iterators:
                raise values.unkeepable_iterator(path)
            elif scope.is_a_loops:
                found.append(("iterator", path, set_up.place_of(value)))
        return found

    def _encoder(self, viewed: Callable[[Any], str | None], frozen: bool) -> Encoder:
        scope = self._scope
        encoder = Encoder(self._leaves, self._baseline.paths, viewed, scope.packages, frozen)
        encoder.refuses_iterators = not (scope.is_data or scope.is_a_loops)
        return encoder

    def restore(self, saved: Captured, how: Restoring) -> None:
        baseline = self._baseline
        decoder = ValueDecoder(self._leaves, baseline.objects, baseline.paths)
        numbers = {path: number for number, path in enumerate(baseline.arrays)}
        if how.is_own and not how.is_edited:
            self._undo_all_but(saved.own)
        if self._scope.is_a_loops:
            self._awaited = saved.own, how
        for kind, path, stored in saved.own:
            target = baseline.objects.get(path)
            if kind in ("first values", "iterator"):
                continue
            if kind == "entries" and path in baseline.tables:
                self._restore_entries(baseline.tables[path], stored, decoder, how)
            elif kind == "contents" and path in baseline.bulks:
                if baseline.bulks[path].holds_hooks:
                    decoder.fill_hooks(target, stored)
                else:
                    decoder.fill(target, stored)
                baseline.bulks[path].before = (-1, ())
            elif kind == "array" and path in numbers:
                if how.is_own or not self._is_a_ranks_own(path):
                    self._leaves.put_back(target, stored)
                    self._watch.mark(numbers[path])
            elif kind == "view" and path in numbers and stored in self._held:
                self._leaves.share(target, self._held[stored])
                self._watch.mark(numbers[path])
            elif path in baseline.tokens:
                baseline.tokens[path] = None
                _restore_a_leaf(kind, target, stored, how)
            elif how.is_own:
                how.note(
                    f"the saved value of {path} is not restored, since the script now lacks it"
                )

    def variables(self) -> str:
        """A digest of the script's first numbers and words, which shows an edited config."""
        found = [
            value
            for table in self._baseline.tables.values()
            for name, value in table.before.items()
            if type(value) in (int, float, str) and _may_be_a_setting(name, value)
            if name not in table.skipped
        ]
        return str(zlib.crc32(ascii(found).encode()))

    def _undo_all_but(self, saved: list[Change]) -> None:
        """A hook that has run again may have changed what had gone back to its first value."""
        paths = {path for _, path, _ in saved}
        keys = {
            (path, x[0])
            for kind, path, y in saved
            if kind == "entries"
            for x in y
            if type(x[0]) in SCALARS
        }
        for path, table in self._baseline.tables.items():
            now = {} if table.is_unchanged() else table.read()
            for key in (now.keys() & table.before.keys()).difference(table.skipped):
                first, value = table.before[key], now[key]
                is_a_number = type(value) in SCALARS and type(first) in SCALARS
                is_unlisted = is_a_number and value is not first and (path, key) not in keys
                if is_unlisted and not _belongs_to_the_process(key, value):
                    table.write(key, first)
        for path, bulk in self._baseline.bulks.items():
            size, items = bulk.before
            if path not in paths and type(bulk.container) is list and size == len(items):
                bulk.container[:] = items

    def _entries(self, table: Table, encoder: Encoder) -> Iterator[tuple[Any, Any, Any]]:
        """Each with its key, its value, and the scalar that it began as."""
        now, before = table.read(), table.before
        if table.owner is None and self._is_a_cache(now):
            return
        changed = [
            (k, x)
            for k, x in [*now.items()]
            if before.get(k, Absent) is not x or k in table.restored
        ]
        if len(now) < len(before) + len(changed):
            changed += [(key, Absent) for key in before if key not in now]
        for key, value in changed:
            is_special = table.owner is not None and key[:2] == "__"
            if is_special or key in table.skipped or (table.is_closed and key not in before):
                continue
            was = None if table.is_closed else before.get(key)
            if key != "training" and _belongs_to_the_process(key, value):
                continue
            if self._scope.is_data and isinstance(value, (list, dict)) and self._is_a_cache(value):
                continue
            node = _GONE if value is Absent else encoder.encode(value, f"{table.path}.{key}")
            yield encoder.key(key, table.path), node, was if type(was) in SCALARS else None

    def _restore_entries(
        self, table: Table, entries: Any, decoder: ValueDecoder, how: Restoring
    ) -> None:
        if not how.is_own and self._is_a_ranks_own(f"{table.path}."):
            return
        now = table.read()
        # A flag that says a file is open must not come back without the file.
        lacks_a_resource = any(
            _is(node, RESOURCE) and now.get(decoder.decode(key)) is None for key, node, _ in entries
        )
        for stored_key, node, was in entries:
            key = decoder.decode(stored_key)
            present, first = now.get(key, Absent), table.before.get(key)
            if _is(node, _GONE):
                if present is not Absent:
                    table.write(key, Absent)
            elif how.is_asked_for and type(was) is float and type(first) is float and was != first:
                how.note(f"{table.path}.{key} was {was}, and is now {first}")
            elif (lacks_a_resource and type(node) is bool and key != "training") or (
                not how.is_own and type(node) is tuple and node[0] == "generator"
            ):
                continue
            elif (value := decoder.decode(node, present)) is not Absent and key is not Absent:
                table.write(key, value)

    def _is_a_cache(self, container: Any) -> bool:
        if not (self._scope.is_data and len(container) > _CACHE):
            return False
        items = container.values() if hasattr(container, "values") else container
        return not {int, float, str}.issuperset(map(type, items))

    def _is_a_ranks_own(self, path: str) -> bool:
        """The sums of torchmetrics are added up over the ranks, so a copy would count twice."""
        return hasattr(self._baseline.objects.get(path.rpartition(".")[0]), "_update_count")


def _is(node: object, marker: tuple[str]) -> bool:
    return type(node) is tuple and node[0] == marker[0]


def _may_be_a_setting(name: object, value: Any) -> bool:
    """Ids, times and the names of temporary folders differ in every run."""
    if isinstance(name, str) and _OF_THE_PROCESS.search(name):
        return False
    if isinstance(value, str):
        return value.replace("_", "").replace("-", "").isalpha()
    return abs(value) < 1e9 and not kinds.is_a_clock_reading(name, value)


def _belongs_to_the_process(key: object, value: object) -> bool:
    if type(value) is bool:
        return value and key in kinds.set_by_signals()
    return kinds.is_a_clock_reading(key, value)


def _restore_a_leaf(kind: str, target: Any, stored: Any, how: Restoring) -> None:
    if kind == "numbers":
        target[...] = stored
    elif kind == "generator" and how.is_own:  # two ranks must not draw the same numbers
        kinds.set_generator_state(target, stored)
    elif kind == "place":
        target.__setstate__(stored[0] if stored else target.__length_hint__() + 2**31)
