"""Takes the snapshots of one training.

A snapshot goes through three stages, each at the end of a step, and on all ranks alike. A rank
starts its copy. Once that has ended, it writes the header and votes. At the next step it counts
the votes, which say whether all ranks have the snapshot, and when the next one is due. Only then
may the one before it be overwritten. While the agents write a snapshot to disk, that one stands in
for the one before, and the other slot takes each new one. So does a sharded one that they have
copied to the next node.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from enum import IntEnum
from typing import Callable, NamedTuple

from ..formats.origin import Origin, Witness
from ..formats.snapshot_header import SnapshotHeader
from ..system import free_memory
from .cadence import Budget, Cadence
from .interface import (
    Copied,
    Copy,
    Loop,
    Packed,
    Room,
    Shapes,
    State,
    UnkeepableError,
    WorkerHandle,
)
from .next_node import NextNode
from .periodic import HeldSnapshot
from .reach import is_own
from .store import files, shared_memory
from .store.files import PartFile
from .store.shared_memory import Slot

Capture = Callable[[], State]


class _Trouble(IntEnum):
    """The worst that any rank has met decides."""

    NONE = 0
    BAD_MOMENT = 1
    NOT_FINITE = 2
    NO_ROOM = 3
    BROKEN = 4


class _Copying(NamedTuple):
    copy: Copy
    header: SnapshotHeader
    seconds: float


class Series:
    """Make it on every rank, and call its methods on every rank at the same steps."""

    def __init__(
        self,
        worker: WorkerHandle,
        loop: Loop,
        origin: Origin,
        shapes: Shapes,
        folder: str,
        budget: Budget,
    ) -> None:
        self.is_on = True
        self.checkpoint = 0
        """See `SnapshotHeader`."""
        self.is_proven = False
        """See `SnapshotHeader`."""
        self.node_size = 0
        """Of the last snapshot in this node's memory, in bytes, if its state is replicated."""
        self.on_not_finite: Callable[[], None] = lambda: None
        """Called on every rank, when a snapshot has shown that."""
        self.cadence = Cadence(budget, worker.options.save_every / 2)
        self._worker = worker
        self._loop = loop
        self._origin = origin
        self._shapes = shapes
        self._folder = folder
        self._writer = loop.ranks.gather(os.urandom(4).hex())[0]
        self._ranks_differ = False
        self._vote_seconds = 0.0
        self._is_on_disk = False
        self._slots: list[Slot] = []
        self._file: PartFile | None = None
        """The newest that this rank has written."""
        self._copying: _Copying | None = None
        self._voted_on: SnapshotHeader | None = None
        self._newest: tuple[Slot, SnapshotHeader] | None = None
        self._witnessed: tuple[int, Witness] | None = None
        self._held = HeldSnapshot(worker)
        self._next_node = NextNode(worker)
        self._interval = 1
        self._due = self._last_whole = self.step = 0
        self._returned_at: float | None = None
        self._has_been_poisoned = self._keeps_a_file = self._has_lent_the_spare = False
        self._lending = threading.Lock()

    @property
    def is_replicated(self) -> bool:
        return self._loop.is_replicated() and not self._ranks_differ

    @property
    def spare(self) -> Slot | None:
        """The slot that survivors may fill, since the other holds a snapshot of such state."""
        is_backed = self.is_on and self.node_size and not (self._is_on_disk or self._ranks_differ)
        return self._slots[0] if is_backed and self._slots else None

    def lend_the_spare(self) -> Slot:
        """For good, since the attempt is ending. From any thread."""
        with self._lending:
            self._has_lent_the_spare = True
        return self._slots[0]

    def begin(self, step: int, resumed: SnapshotHeader | None) -> None:
        """The next snapshot will spare the one that training goes on from."""
        if resumed:
            self._interval, self._last_whole = resumed.interval, resumed.step
            self._keeps_a_file = resumed.is_last_finite
        self.step, self._due = step, step + self._interval
        if self.is_on:
            self._slots = self._take_a_pair_of_slots(resumed)
            if self._next_node.begin(self._loop.ranks, resumed, self._newest is not None):
                self._due = step + 1

    def may_be_due_after(self, step: int) -> bool:
        return self.is_on and step >= self._due

    def between_steps(self, step: int, capture: Capture | None) -> bool:
        """`step` steps are done. With no `capture`, this rank's moment is a bad one.

        Return whether a snapshot of this step was begun.
        """
        if step == self.step or not self.is_on:
            return False
        now, self.step = time.perf_counter(), step
        if self._returned_at is not None:
            self.cadence.note_step(now - self._returned_at)
        if self._copying:
            self._end_the_copy(self._copying)
        elif self._voted_on:
            self._count_votes(self._voted_on)
        is_due = self.is_on and not (self._copying or self._voted_on) and step >= self._due
        if is_due and self._slots and self._loop.arrays.is_preparing(self._slots[0]):
            capture = None
        if self._has_lent_the_spare:
            capture = None
        if self._next_node.is_being_sent_to:  # a vote will tell when that has ended
            capture = None
        if is_due:
            self._take(step, capture)
        self._returned_at = time.perf_counter()
        return is_due and capture is not None

    def attach(self, step: int, witness: Witness) -> None:
        """To this rank's part of the snapshot of that step."""
        self._witnessed = step, witness
        if self._newest and self._newest[1].step == step:
            self._set_header(*self._newest)
        if self._file and self._file.header.step == step:
            self._file.amend(self._file.header._replace(witness=witness))

    def header(self, step: int, packed: Packed | None = None) -> SnapshotHeader:
        return SnapshotHeader(
            origin=self._origin,
            step=step,
            writer=self._writer,
            previous_step=self._last_whole,
            interval=self._interval,
            rank=self._loop.ranks.rank,
            world_size=self._loop.ranks.size,
            share=self._worker.local_rank,
            shares=packed.shares if packed else 0,
            layout=packed.layout if packed else 0,
            index_size=len(packed.index) if packed else 0,
            data_size=packed.size if packed else 0,
            checkpoint=self.checkpoint,
            is_proven=self.is_proven,
        )

    def finish(self, origin: Origin) -> None:
        """The newest snapshot stays, since the script may yet fail and run this training again."""
        self.close()
        for slot in self._slots:
            if header := slot.header():
                slot.set_header(header._replace(origin=origin))

    def close(self) -> None:
        self.is_on = False
        if self._copying:
            self._copying.copy.wait()
        self._copying = None
        self._loop.arrays.unmap()

    def free(self) -> None:
        self._loop.arrays.unmap()
        self._newest = None
        while self._slots:
            self._slots.pop().free()

    def _take_a_pair_of_slots(self, resumed: SnapshotHeader | None) -> list[Slot]:
        """Its own, or else an empty one, or else that of the training which is least needed."""

        def need(pair: list[Slot]) -> tuple[float, ...]:
            origin = next((x.origin for x in map(Slot.header, pair) if x), None)
            if origin is None or origin.training == self._origin.training:
                return (-1 if origin else 0,)
            return (
                1,
                not origin.is_finished,
                origin.training not in self._worker.opened,
                origin.time,
            )

        pairs = shared_memory.pairs(self._worker.memory, self._worker.local_rank)
        slots = min(pairs, key=need, default=[])
        for slot in list(slots):
            header = slot.header()
            if header and resumed and header.id == resumed.id:
                slots.sort(key=lambda x: x is slot)
                self.node_size = header.data_size * header.shares
                if is_own(header, self._loop.ranks.rank, self._loop.ranks.size):
                    self._newest = slot, header
            elif header and header.training != self._origin.training:
                slot.free()
        return slots

    def _take(self, step: int, capture: Capture | None) -> None:
        if capture is None:
            self._vote(self.header(step), _Trouble.BAD_MOMENT)
            return
        self._loop.arrays.wait_for_the_device()  # the step's own work is no cost of a snapshot
        began, worker = self._clock(), self._worker
        try:
            shares = worker.options.procs if self.is_replicated else 0
            state = capture()
            self.cadence.note_search(self._clock() - began)
            packed = self._loop.arrays.pack(state, self._shapes, worker.local_rank, shares)
            self._ranks_differ = self._ranks_differ or not packed.shares
            # A CPU's step ends only if all ranks took part. A GPU applies garbage if NCCL aborts.
            header = self.header(step, packed)._replace(is_trusted=packed.is_on_the_host)
            if self._is_on_disk:
                self._write_a_file(packed, header, began)
                return
            before = self._clock()
            room = Room.NONE
            if self._slots:
                room = packed.reserve(self._slots[0], lambda: self._has_room(packed))
            if room is not Room.READY:
                self._vote(header, _Trouble.BAD_MOMENT if room is Room.SOON else _Trouble.NO_ROOM)
                return
            began += self._clock() - before  # memory is mapped once, not for each snapshot
            self._newest = None
            self._slots[0].clear()
            self._slots[0].write_index(packed.index)
            copy = packed.copy_to(self._slots[0])
        except Exception as error:  # no snapshot is worth the training
            worker.warn(f"no more snapshots are taken, since {self._explain(error)}", True)
            self._vote(self.header(step), _Trouble.BROKEN)
            return
        self._copying = _Copying(copy, header, self._clock() - began)
        if packed.is_on_the_host:
            self._end_the_copy(self._copying)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, UnkeepableError):
            return str(error)
        return f"one failed with {headline(error)}, on rank {self._loop.ranks.rank}"

    def _clock(self) -> float:
        """For a snapshot's cost. A moment in which another process had the core is none of it."""
        return time.perf_counter() if self._is_on_disk else time.thread_time()

    def _has_room(self, packed: Packed) -> bool:
        """Snapshots may take half of the memory that the node would have free without them."""
        memory, procs = self._worker.memory, self._worker.options.procs
        room = (free_memory.available() + shared_memory.bytes_in_use(memory)) // 2
        filled = (part.header for part in shared_memory.filled_slots(memory, range(procs)))
        room -= sum(x.data_size for x in filled if x.training != self._origin.training)
        return 2 * packed.size * procs <= room

    def _write_a_file(self, packed: Packed, header: SnapshotHeader, began: float) -> None:
        examined = packed.examine()
        header = header._replace(layout=header.layout ^ examined.digest)
        if examined.is_finite:
            os.makedirs(self._folder, exist_ok=True)
            self._file = files.write(self._folder, header, packed.index, packed.as_bytes())
        self._vote(header, _trouble(examined), self._clock() - began)

    def _end_the_copy(self, under_way: _Copying) -> None:
        self._copying = None
        copied, began = under_way.copy.wait(), self._clock()
        header = under_way.header._replace(layout=under_way.header.layout ^ copied.digest)
        if _trouble(copied) is _Trouble.NONE:
            self._set_header(self._slots[0], header)
        cost = under_way.seconds + copied.delay + self._clock() - began
        self._vote(header, _trouble(copied), cost)

    def _set_header(self, slot: Slot, header: SnapshotHeader) -> None:
        if self._witnessed and self._witnessed[0] == header.step:
            header = header._replace(witness=self._witnessed[1])
        with self._lending:
            if not self._has_lent_the_spare:
                slot.set_header(header)
        self._newest = slot, header

    def _vote(self, header: SnapshotHeader, trouble: _Trouble, cost: float | None = None) -> None:
        began, interval = self._clock(), self._interval
        if cost is not None:
            self.cadence.note_cost(cost + self._vote_seconds)
            interval = self.cadence.interval()
        self._voted_on = header
        values = header.layout if header.shares else 0
        saves = self._held.ballot((interval + 2) * self.cadence.step_time)
        copies = self._next_node.ballot(self.cadence.step_time)
        self._loop.ranks.vote([trouble, interval, values, -values, *saves, *copies])
        self._vote_seconds = self._clock() - began

    def _count_votes(self, header: SnapshotHeader) -> None:
        self._voted_on = None
        votes = self._loop.ranks.count_votes()
        trouble, self._interval, highest, lowest, saving, is_wanted, *copies = votes
        self._next_node.count(*copies)
        self._due = header.step + self._interval
        if trouble == _Trouble.BROKEN:
            self.close()
        elif trouble == _Trouble.NO_ROOM:
            self._move_to_disk()
        elif trouble == _Trouble.NOT_FINITE:
            self._drop(header)
            self.on_not_finite()
            self._keep_the_last_finite(header.step)
        elif trouble == _Trouble.BAD_MOMENT or highest != -lowest:
            self._ranks_differ = self._ranks_differ or trouble == _Trouble.NONE
            self._drop(header)
            self._due = header.step + 1
        elif self._is_on_disk:
            self.free()
            if self._worker.local_rank == 0:  # the one before stays until this has its witness
                files.remove(self._folder, header.training, before_step=self._last_whole)
            self._last_whole = header.step
        elif not self._has_lent_the_spare:
            self.node_size = header.data_size * header.shares
            header = header._replace(is_trusted=True, is_everywhere=True, interval=self._interval)
            self._set_header(self._slots[0], header)
            if not self._held.stays(saving) and (is_wanted or not self._next_node.needs_the_last()):
                self._last_whole = header.step
                self._slots.reverse()
                if is_wanted:
                    self._held.hold(header)
                self._next_node.offer(header)
                self._due -= self._next_node.is_being_sent_to  # one step goes to that vote
            if self._keeps_a_file and self._worker.local_rank == 0:  # it is no longer the last
                self._keeps_a_file = False
                for file in files.listing(self._folder, header.training).parts:
                    file.amend(file.header._replace(is_last_finite=False))

    def _drop(self, header: SnapshotHeader) -> None:
        self._newest = None
        if self._file and self._file.header.id == header.id:
            files.discard(self._file.path)
        if self._slots and (stored := self._slots[0].header()) and stored.id == header.id:
            self._slots[0].clear()

    def _keep_the_last_finite(self, step: int) -> None:
        """On disk, since the trainer is about to prune its last finite checkpoint."""
        if self._has_been_poisoned:
            return
        self._has_been_poisoned = True
        self._worker.warn(
            f"the weights are no longer finite at step {step}, so no snapshot is taken of them. A "
            f"restart would go on from step {self._last_whole}"
        )
        for file in files.listing(self._folder, self._origin.training).parts:
            if (file.header.step, file.header.rank) == (self._last_whole, self._loop.ranks.rank):
                file.amend(file.header._replace(is_last_finite=True))
        for slot in self._slots:
            if (header := slot.header()) and header.step == self._last_whole:
                part = shared_memory.FilledSlot(header._replace(is_last_finite=True), slot)
                slot.set_header(part.header)
                with contextlib.suppress(OSError):
                    files.write(self._folder, part.header, part.view_index(), [part.view_data()])

    def _move_to_disk(self) -> None:
        self._is_on_disk = True
        self.cadence = Cadence(self.cadence.budget, self._worker.options.save_every / 2)
        self._worker.warn(
            "two snapshots do not fit into half of the free memory, so they go to "
            f"{self._folder}, and are taken less often"
        )


def headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:300]


def _trouble(copied: Copied) -> _Trouble:
    if not copied.is_finite:
        return _Trouble.NOT_FINITE
    return _Trouble.BAD_MOMENT if copied.is_torn else _Trouble.NONE
