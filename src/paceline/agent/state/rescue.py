"""Takes a snapshot after a failure, from the ranks that have survived it.

Between two updates, a survivor's replicated state is still that of the last step. What differs by
rank is small, and each rank leaves it in a bookmark after every step. From both, the survivors fill
the node's spare slots, also those of the dead. The last regular snapshot stays as it is.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
from typing import NamedTuple

from ..formats.origin import Witness
from ..formats.snapshot_header import SnapshotHeader
from ..system import processes
from .interface import Conduct, Loop, Shapes, Standstill, WorkerHandle
from .series import Capture, Series
from .store import bookmarks
from .store.bookmarks import Bookmark
from .store.shared_memory import Slot

_SLOWEST_COPY = 1e8
"""In bytes a second. A rescue that is slower than this is given up."""
_POLL = 0.001


class _Marked(NamedTuple):
    standstill: Standstill
    header: SnapshotHeader


class Rescue:
    def __init__(self, worker: WorkerHandle, loop: Loop, series: Series, shapes: Shapes) -> None:
        self._worker, self._arrays, self._series, self._shapes = worker, loop.arrays, series, shapes
        header = series.header(0)
        self._blank = Bookmark(header.writer.encode(), os.getpid())
        has_been_refused = any(x.training == header.training for x in worker.options.refusals)
        self._is_on = loop.ranks.size > 1 and not has_been_refused
        self._conduct: Conduct | None = None
        self._steps, self._next_inspection = 0, 1
        self._marked: _Marked | None = None
        self._lock = threading.Lock()
        """Held while slots are filled, so that training cannot take them back meanwhile."""
        self._beginning = threading.Lock()
        self._thread: threading.Thread | None = None
        self._deadline = 0.0
        self._is_over = False
        """No further step will come, nor a loss."""
        worker.rescue = self

    @property
    def wants_a_bookmark(self) -> bool:
        """Any code in the update may hide state, which only a whole step would show."""
        is_provable = self._conduct is Conduct.PLAIN or (
            self._conduct is Conduct.OWN_UPDATE and self._series.is_proven
        )
        has_a_spare = self._is_on and is_provable and self._series.spare is not None
        return has_a_spare and self._series.cadence.affords_a_bookmark()

    def step_has_ended(self) -> None:
        """Before any slot changes. A GPU may never finish the step, and then the bookmark holds."""
        if marked := self._marked:
            self._series.cadence.note_bookmark(marked.standstill.wait_for_the_step())
            self._forget()
        self.end_the_inspection()

    def end_the_inspection(self) -> Conduct | None:
        if found := self._arrays.move_on():
            self._conduct = max(found, self._conduct or found)
            self._next_inspection *= 8
        return found

    def mark(self, step: int, capture: Capture | None) -> None:
        """After the series has had its turn. With no `capture`, the moment is a bad one."""
        series, self._steps = self._series, self._steps + 1
        if capture and series.spare and self.wants_a_bookmark:
            try:
                self._write_a_bookmark(step, series.spare, capture)
            except Exception:  # the next snapshot will say what is wrong, if it matters there
                self._is_on = False
        is_open = self._is_on and series.is_on and self._conduct is not Conduct.RESTLESS
        if is_open and self._steps >= self._next_inspection and series.is_replicated:
            self._next_inspection = 2 * self._steps
            self._arrays.inspect_the_step(is_the_first=False)

    def begin(self) -> float:
        """From any thread. Return for how many seconds it is worth waiting for."""
        with self._beginning:
            if not (self._thread or self._is_over) and (self._marked or self.wants_a_bookmark):
                patience = 2 * self._series.cadence.step_time + 1
                copying = self._series.node_size / _SLOWEST_COPY
                self._deadline = time.monotonic() + patience + copying
                self._thread = threading.Thread(
                    target=self._run, args=(time.monotonic() + patience,), daemon=True
                )
                self._thread.start()
        return max(self._deadline - time.monotonic(), 0.0)

    def wait(self) -> None:
        if self._thread:
            self._thread.join(max(self._deadline - time.monotonic(), 0.0))
            self._deadline = 0.0

    def close(self) -> None:
        self._is_over = True
        self.wait()
        self._marked = None
        self._arrays.move_on()
        if self._worker.rescue is self:  # or the script could never free its model
            self._worker.rescue = None

    def _forget(self) -> None:
        with self._lock:
            self._marked = None
            bookmarks.write(self._worker.memory, self._worker.local_rank, self._blank)

    def _write_a_bookmark(self, step: int, spare: Slot, capture: Capture) -> None:
        standstill = self._arrays.stand_still(capture)
        if standstill is None:
            self._is_on = False
            return
        bookmark = self._blank._replace(step=step, spare=spare.start, digest=standstill.digest)
        bookmarks.write(self._worker.memory, self._worker.local_rank, bookmark, standstill.own)
        self._marked = _Marked(standstill, self._series.header(step))

    def _run(self, until: float) -> None:
        """A rank in the middle of its update is whole again a moment later."""
        with contextlib.suppress(Exception):  # the last snapshot is still there
            while True:
                is_the_last_try = self._is_over or time.monotonic() > until
                with self._lock:
                    if self._marked and self._try(self._marked, until):
                        return
                if is_the_last_try:
                    return
                time.sleep(_POLL)

    def _try(self, marked: _Marked, until: float) -> bool:
        """Return whether that settles it, for better or worse."""
        standstill, step = marked.standstill, marked.header.step
        of_the_dead = min((x.step for x in self._ended().values()), default=None)
        if of_the_dead is not None and of_the_dead != step:
            return of_the_dead < step  # it died in its update, and left no bookmark of that step
        if not standstill.is_whole():
            return of_the_dead is not None
        spare = self._series.lend_the_spare()
        header = self._fill(marked, self._worker.local_rank, spare)
        if header is None:
            return standstill.is_whole()
        self._fill_for_the_dead(marked, header)
        spare.set_header(header._replace(witness=self._await_the_loss(standstill, until)))
        return True

    def _ended(self) -> dict[int, Bookmark]:
        """The bookmarks of this node's dead, by local rank."""
        memory, procs = self._worker.memory, self._worker.options.procs
        found = {rank: bookmarks.read(memory, rank) for rank in range(procs)}
        ours = {rank: x for rank, x in found.items() if x.writer == self._blank.writer}
        return {rank: x for rank, x in ours.items() if processes.has_ended(x.pid)}

    def _fill_for_the_dead(self, marked: _Marked, header: SnapshotHeader) -> None:
        memory = self._worker.memory
        for rank, bookmark in self._ended().items():
            if (bookmark.step, bookmark.digest) == (header.step, marked.standstill.digest):
                slot = Slot(memory, bookmark.spare)
                with bookmarks.claimed(memory, rank) as is_ours:
                    if is_ours and not ((there := slot.header()) and there.id == header.id):
                        self._fill(marked, rank, slot)

    def _fill(self, marked: _Marked, local_rank: int, slot: Slot) -> SnapshotHeader | None:
        worker, header = self._worker, marked.header
        own = bookmarks.own_state(worker.memory, local_rank)
        part = marked.standstill.copy_to(slot, self._shapes, local_rank, worker.options.procs, own)
        if part is None:
            return None
        header = header._replace(
            # Another than that of a regular snapshot of this step, whose layout differs.
            writer=f"{int(header.writer, 16) ^ 1:08x}",
            rank=header.rank - header.share + local_rank,
            share=local_rank,
            shares=worker.options.procs,
            is_trusted=True,
            is_rescued=True,
            **part._asdict(),
        )
        slot.set_header(header)
        return header

    def _await_the_loss(self, standstill: Standstill, until: float) -> Witness | None:
        """Of the step that was cut off. After one proven resume, a rescue can do without."""
        while not (standstill.opening() or self._is_over or time.monotonic() > until):
            time.sleep(_POLL)
        return standstill.opening() or (Witness() if self._series.is_proven else None)
