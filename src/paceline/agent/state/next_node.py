"""The ranks' side of the copies that let shards outlive their node.

After any one node is lost, all parts of one step must be left: its own in the copy, and the
others' in their slots. So the newest snapshot that every node has copied stays in its slot until
every node has copied a later one. While the agents send, both slots are thus taken, and no snapshot
is. While they rest, the other slot takes each new one.
"""

from __future__ import annotations

import time

from ..formats.snapshot_header import SnapshotHeader
from ..formats.worker_messages import CopySnapshot
from .interface import Ranks, WorkerHandle
from .store import copies
from .store.shared_memory import SENDS, Saving, save_due_at, saving

_READY, _RESTING, _ALONE = range(3)
"""Of all agents, the highest counts."""


class NextNode:
    """Its answers are the same on all ranks."""

    def __init__(self, worker: WorkerHandle) -> None:
        self._worker = worker
        self._sent: SnapshotHeader | None = None
        self._has_a_copy = self._has_tidied_up = False
        self._agents = _READY

    @property
    def is_being_sent_to(self) -> bool:
        return self._sent is not None

    def begin(self, ranks: Ranks, resumed: SnapshotHeader | None, is_in_its_slot: bool) -> bool:
        """Have the resumed snapshot copied. Return whether a new one is urgent instead."""
        if resumed is None or resumed.shares:
            return False
        is_alone = save_due_at(self._worker.memory, SENDS) is None
        alone, in_their_slots = zip(*ranks.gather((is_alone, is_in_its_slot)))
        if not any(alone) and all(in_their_slots):
            self._send(resumed)
        return not (any(alone) or all(in_their_slots))

    def ballot(self, counted_in: float) -> list[int]:
        """`counted_in`: how many seconds from now."""
        memory = self._worker.memory
        sending = saving(memory, self._sent.id, SENDS) if self._sent else Saving.DONE
        if (due_at := save_due_at(memory, SENDS)) is None:
            return [sending, _ALONE]
        return [sending, _RESTING if time.monotonic() + counted_in < due_at else _READY]

    def count(self, sending: int, agents: int) -> None:
        self._agents = agents
        if self._sent and sending != Saving.UNDER_WAY:
            self._sent, self._has_a_copy = None, sending == Saving.DONE

    def needs_the_last(self) -> bool:
        """Whether the last copied snapshot is to stay, and the newest to be overwritten."""
        return self._has_a_copy and self._agents == _RESTING

    def offer(self, header: SnapshotHeader) -> None:
        """Every rank has this snapshot, and it is the one to stay."""
        if header.shares:
            self._has_a_copy = False
        elif self._agents == _READY or self._has_a_copy:
            self._send(header)
        if self._agents == _ALONE and not (self._has_tidied_up or self._worker.local_rank):
            self._has_tidied_up = True
            copies.free(self._worker.memory, header.training)

    def _send(self, header: SnapshotHeader) -> None:
        self._sent = header
        self._worker.tell(CopySnapshot(header.training, header.step, header.writer))
