"""The snapshots of one training: one `train()`, one `fit()` or one `Checkpoint`.

A snapshot goes through three stages, each at the end of a step, and on all ranks alike. A rank
starts its copy. Once that has ended, it writes the header and votes. At the next step it counts
the votes, which say whether all ranks have the snapshot, and when the next one is due. Only then
may the one before it be overwritten.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import time
import zlib
from enum import IntEnum
from typing import Any, Callable, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..formats.snapshot_header import Header
from ..formats.worker_messages import NoteForUser, SeriesOpened, SeriesSaved, WarnUser
from ..state.cadence import Cadence
from ..state.interface import Link
from ..state.store import files as snapshot_files
from ..state.store import shared_memory
from ..state.store.shared_memory import Slot
from ..system import free_memory
from .finding import Found, Search
from .torch import copying, packing
from .torch.copying import Buffer, Copy
from .torch.packing import Layout, Packed
from .torch.ranks import Ranks
from .torch.state import Shapes, State, difference


class _Trouble(IntEnum):
    """The worst that any rank has met decides."""

    NONE = 0
    NOT_FINITE = 1
    NO_ROOM = 2
    BROKEN = 3


class _Copying(NamedTuple):
    copy: Copy
    header: Header
    seconds: float


class _Introduction(NamedTuple):
    writer: str
    shapes: int
    is_taken: bool


class Series:
    """Make it on every rank, and call its methods on every rank at the same steps."""

    def __init__(self, link: Link, folder: str, shapes: Shapes) -> None:
        self.number = link.new_series()
        self.ranks = Ranks()
        self.is_replicated = True
        """Whether the weights and the optimiser's state are the same on all ranks."""
        self.folder = folder
        self.checkpoint = 0
        """See `Header`."""
        self._link = link
        self._shapes = shapes
        self._stored_shapes = pickle.dumps(shapes)
        self._cadence = Cadence()
        self._vote_seconds = 0.0
        self._is_on_disk = False
        self._slots: list[Slot] = []
        if shared_memory.is_usable(link.memory):
            self._slots = shared_memory.slots(link.memory, self.number, link.local_rank)
        self._buffers: dict[Slot, Buffer] = {}
        self._layout: Layout | None = None
        self._copying: _Copying | None = None
        self._voted_on: Header | None = None
        self._update_hook: Any = None
        self._interval = 1
        self._due = self._last_whole = self._step = 0
        self._returned_at: float | None = None
        self._has_been_poisoned = False
        # A later training of an earlier attempt may hold these slots, and it is further on.
        taken = any(header.series > self.number for header in self._own_headers())
        own = _Introduction(os.urandom(4).hex(), zlib.crc32(repr(shapes).encode()), taken)
        everyone = self.ranks.gather(own)
        self._writer = everyone[0].writer
        self._has_one_model = len({rank.shapes for rank in everyone}) == 1
        self._is_on = not any(rank.is_taken for rank in everyone)
        link.tell(SeriesOpened(self.number, folder))

    def find(self, is_wanted: Callable[[Header], bool]) -> Found | None:
        """The newest snapshot that all ranks can go on from. The next one will spare it."""
        found = Search(self._link, self.ranks, self.number, self.folder).run(is_wanted)
        if found and not self.suits(found, packing.shapes_in(found.pickles), self._shapes):
            return None
        kept = found.header.identity if found else None
        for slot in list(self._slots) if self._is_on else ():
            header = slot.header()
            if header and header.series == self.number and header.identity == kept:
                self._slots.sort(key=lambda x: x is slot)
            elif header:
                slot.clear()  # training takes another way from here
        if found:
            self._interval, self._last_whole = found.header.interval, found.header.step
        return found

    def suits(self, found: Found, stored: Shapes, present: Shapes) -> bool:
        """If not, say what has changed, and give the snapshot up."""
        changes = list(filter(None, self.ranks.gather(difference(stored, present))))
        if changes:
            self.warn(
                f"the snapshot of step {found.header.step} is not used, since the script has "
                f"changed: {changes[0]}"
            )
            self._interval, self._last_whole = 1, 0
            for slot in self._slots if self._is_on else ():
                slot.free()
        return not changes

    def begin(self, step: int, source: str) -> None:
        """`source`: what the state came from, in words. Empty if training starts afresh."""
        self._step, self._due = step, step + self._interval
        self._link.began(self.number, step, source)
        # Training takes another way from here, so no later attempt may load what lies ahead.
        if self._link.local_rank == 0:
            snapshot_files.set_aside(self.folder, self.number, after_step=step)

    def reached(self, step: int) -> None:
        """As soon as the step is done, which may be long before `between_steps`."""
        self._link.reached(self.number, step)

    def may_be_due_after(self, step: int) -> bool:
        return self._is_on and step >= self._due

    def between_steps(self, step: int, capture: Callable[[], State] | None) -> None:
        """`step` steps are done. With no `capture`, this is a bad moment for a snapshot."""
        if step == self._step or not self._is_on:
            return
        now, self._step = time.perf_counter(), step
        if self._returned_at is not None:
            self._cadence.note_step(now - self._returned_at)
        if not self._link.is_latest(self.number):
            self._give_way()
        elif self._copying:
            self._end_the_copy(self._copying)
        elif self._voted_on:
            self._count_votes(self._voted_on)
        is_idle = self._copying is None and self._voted_on is None
        if capture and self._is_on and is_idle and step >= self._due:
            with torch.no_grad():
                self._take(step, capture)
        self._returned_at = time.perf_counter()

    def saved(self, step: int, checkpoint: int) -> None:
        """A checkpoint of that step is on disk, so no snapshot up to it needs to be."""
        self.checkpoint = checkpoint
        self._link.tell(SeriesSaved(self.number, step))
        if self.ranks.rank == 0:
            snapshot_files.remove(self.folder, self.number, before_step=step + 1)
            with contextlib.suppress(OSError):
                os.rmdir(self.folder)

    def turn_off(self, reason: str) -> None:
        if self._is_on:
            self.note(f"no snapshots are taken, since {reason}")
        self._is_on = False

    def tell_limits(self, *limits: str) -> None:
        """What cannot be resumed exactly is said at the start, and not found out after a crash."""
        for limit in limits if self._is_on else ():
            self.note(limit)

    def note(self, text: str) -> None:
        self._link.tell(NoteForUser(text))

    def warn(self, text: str) -> None:
        self._link.tell(WarnUser(text))

    def close(self) -> None:
        """The newest snapshot stays, since the script may yet fail and run this training again."""
        self._is_on = False
        if self._update_hook:
            self._update_hook.remove()
        if self._copying:
            self._copying.copy.wait()
        self._close_buffers()

    def _take(self, step: int, capture: Callable[[], State]) -> None:
        began, header = self._clock(), self._header(step)
        try:
            packed = Packed(capture())
            layout = self._lay_out(packed)
            index = packing.index(packed, layout, self._stored_shapes)
            header = header._replace(
                shares=layout.shares,
                layout=layout.checksum,
                index_size=len(index),
                data_size=layout.size,
            )
            if self._is_on_disk:
                trouble = self._write_a_file(packed, layout, header, index)
                self._vote(header, trouble, self._clock() - began)
                return
            before = self._clock()
            buffer = self._buffer(packed, layout)
            began += self._clock() - before  # memory is mapped once, not for each snapshot
            if buffer is None:
                self._vote(header, _Trouble.NO_ROOM, 0.0)
                return
            self._slots[0].clear()
            self._slots[0].write_index(index)
            copy = buffer.start_copy(packed)
        except Exception as error:  # no snapshot is worth the training
            problem = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            self.warn(f"no more snapshots are taken, since one failed with {problem}")
            self._vote(header, _Trouble.BROKEN, 0.0)
            return
        self._copying = _Copying(copy, header, self._clock() - began)
        if copy.is_instant:
            self._end_the_copy(self._copying)
        elif self._update_hook is None:
            self._update_hook = register_optimizer_step_pre_hook(self._before_the_update)

    def _clock(self) -> float:
        """For a snapshot's cost. A moment in which another process had the core is none of it."""
        return time.perf_counter() if self._is_on_disk else time.thread_time()

    def _header(self, step: int) -> Header:
        return Header(
            series=self.number,
            step=step,
            writer=self._writer,
            previous_step=self._last_whole,
            interval=self._interval,
            rank=self.ranks.rank,
            world_size=self.ranks.size,
            share=self._link.local_rank,
            shares=0,
            layout=0,
            index_size=0,
            data_size=0,
            checkpoint=self.checkpoint,
        )

    def _lay_out(self, packed: Packed) -> Layout:
        is_replicated = self.is_replicated and self._has_one_model and not packed.has_shards
        shares = self._link.procs if is_replicated else 0
        layout = self._layout
        if layout is None or layout.shares != shares or layout.kinds != packed.kinds:
            layout = self._layout = Layout(packed, self._link.local_rank, shares)
        return layout

    def _buffer(self, packed: Packed, layout: Layout) -> Buffer | None:
        """None if two snapshots do not fit."""
        if not self._slots:
            return None
        slot = self._slots[0]
        if slot in self._buffers and self._buffers[slot].layout is layout:
            return self._buffers[slot]
        if slot in self._buffers:
            self._buffers.pop(slot).close()
        if 2 * layout.size * self._link.procs > self._room():
            return None
        try:
            self._buffers[slot] = Buffer(slot, layout, packed)
        except OSError:
            return None
        return self._buffers[slot]

    def _room(self) -> int:
        """Snapshots may take half of the memory that the node would have free without them."""
        link = self._link
        room = (free_memory.available() + shared_memory.bytes_in_use(link.memory)) // 2
        for series in range(max(self.number + 1 - shared_memory.KEPT_SERIES, 0), self.number):
            earlier = shared_memory.filled_slots(link.memory, series, link.procs)
            room -= sum(part.header.data_size for part in earlier)
        return room

    def _write_a_file(
        self, packed: Packed, layout: Layout, header: Header, index: bytes
    ) -> _Trouble:
        if not copying.has_finite_weights(packed, layout):
            return _Trouble.NOT_FINITE
        header = header._replace(is_trusted=not any(x.is_cuda for x in packed.tensors))
        os.makedirs(self.folder, exist_ok=True)
        snapshot_files.write(self.folder, header, index, copying.as_bytes(packed, layout))
        return _Trouble.NONE

    def _before_the_update(self, *_: object) -> None:
        if self._copying:
            self._copying.copy.hold_back_the_update()

    def _end_the_copy(self, under_way: _Copying) -> None:
        self._copying = None
        copied, began = under_way.copy.wait(), self._clock()
        # On a CPU a step ends only if all ranks took part. A GPU applies garbage if NCCL aborts.
        header = under_way.header._replace(is_trusted=under_way.copy.is_instant)
        if copied.is_finite:
            self._slots[0].set_header(header)
        held_back = max(copied.background_seconds - self._cadence.step_time, 0.0)
        trouble = _Trouble.NONE if copied.is_finite else _Trouble.NOT_FINITE
        self._vote(header, trouble, under_way.seconds + held_back + self._clock() - began)

    def _vote(self, header: Header, trouble: _Trouble, cost: float) -> None:
        began, interval = self._clock(), 1
        if trouble <= _Trouble.NOT_FINITE:
            self._cadence.note_cost(cost + self._vote_seconds)
            interval = self._cadence.interval()
        self._voted_on = header
        self.ranks.vote([trouble, interval])
        self._vote_seconds = self._clock() - began

    def _count_votes(self, header: Header) -> None:
        self._voted_on = None
        trouble, self._interval = self.ranks.count_votes()
        self._due = header.step + self._interval
        if trouble == _Trouble.BROKEN:
            self.close()
        elif trouble == _Trouble.NO_ROOM:
            self._move_to_disk()
        elif trouble == _Trouble.NOT_FINITE:
            self._reject(header)
        elif self._is_on_disk:
            self._last_whole = header.step
            self._free_slots()
            if self._link.local_rank == 0:
                snapshot_files.remove(self.folder, self.number, before_step=header.step)
        else:
            self._last_whole = header.step
            header = header._replace(is_trusted=True, is_everywhere=True, interval=self._interval)
            self._slots[0].set_header(header)
            self._slots.reverse()

    def _reject(self, header: Header) -> None:
        if self._slots and not self._is_on_disk:
            self._slots[0].clear()
        if not self._has_been_poisoned:
            self._has_been_poisoned = True
            self.warn(
                f"the weights are no longer finite at step {header.step}, so no snapshot is taken "
                f"of them. A restart would go on from step {self._last_whole}"
            )

    def _move_to_disk(self) -> None:
        self._is_on_disk, self._cadence = True, Cadence()
        self.warn(
            "two snapshots do not fit into half of the free memory, so they go to "
            f"{self.folder}, as often as 2% of the time allows"
        )

    def _give_way(self) -> None:
        """Two series at their own cadences would go on from different steps."""
        self.close()
        self._free_slots()
        self._link.forbid_snapshots()

    def _own_headers(self) -> list[Header]:
        return list(filter(None, (slot.header() for slot in self._slots)))

    def _close_buffers(self) -> None:
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _free_slots(self) -> None:
        self._close_buffers()
        while self._slots:
            self._slots.pop().free()
