"""Stores the copies that the node before this one sends, in threads."""

from __future__ import annotations

import mmap
import socket
import threading
from collections.abc import Iterable

from ..formats.snapshot_header import SnapshotHeader
from ..state.store import copies, shared_memory
from ..state.store.shared_memory import Slot
from ..system import free_memory
from ..system.line import Line, cut
from .wire import Confirmed, Offer, ShardPart, ShardsWanted

_CHUNK = 4 << 20


class Receiver:
    def __init__(self, memory: int, procs: int) -> None:
        self._memory = memory
        self._procs = procs
        self._attempt = ""
        self._caller: socket.socket | None = None
        self._turn = threading.Lock()
        self._headers = threading.Lock()
        """Held to change one. The next attempt's ranks must find copies that stay as they are."""
        self._mappings: dict[int, mmap.mmap] = {}
        """By the number of the slot. To map one anew would cost more than to fill it."""

    def serve_only(self, attempt: str) -> None:
        with self._headers:
            self._attempt = attempt
            self._mappings = {}  # the ranks may free slots as they start
        cut(self._caller)

    def attend(self, line: Line) -> None:
        offer = line.receive(Offer)
        with self._turn:
            self._caller = line.socket
            with self._headers:
                self._check(offer)
                if problem := self._objection(offer):
                    line.send(ShardsWanted([], problem))
                    return
                copies.make_room_for(self._memory, len(offer.parts))
                places = [self._place(rank, part) for rank, part in enumerate(offer.parts)]
            self._receive(line, offer, places)

    def _receive(self, line: Line, offer: Offer, places: list[tuple[int, Slot]]) -> None:
        headers = [part.header for part in offer.parts]
        wanted = [rank for rank, (_, slot) in enumerate(places) if not slot.header()]
        try:
            rooms = [self._map(*places[rank], headers[rank].data_size) for rank in wanted]
        except OSError as error:
            line.send(ShardsWanted([], f"that node cannot get the memory: {error.strerror}"))
            return
        line.send(ShardsWanted(wanted))
        for rank, room in zip(wanted, rooms):
            _fill(line, memoryview(index := bytearray(headers[rank].index_size)))
            places[rank][1].write_index(bytes(index))
            _fill(line, room)
        line.send(Confirmed())
        line.receive(Confirmed)
        with self._headers:
            self._check(offer)
            for (_, slot), header in zip(places, headers):
                slot.set_header(header)
            copies.free(self._memory, headers[0].training, but=len(places))
        line.send(Confirmed())

    def _check(self, offer: Offer) -> None:
        if not offer.parts or offer.attempt != self._attempt:
            raise ConnectionError("that attempt is over")

    def _objection(self, offer: Offer) -> str:
        """Snapshots and copies together may take half of what would be free without them."""
        memory, first = self._memory, offer.parts[0].header
        if not shared_memory.is_usable(memory) or max(self._procs, len(offer.parts)) > copies.MOST:
            return "that node has no memory for snapshots"
        own = [x.header for x in shared_memory.filled_slots(memory, range(self._procs))]
        held = [*own, *(x.header for x in copies.filled(memory))]
        both = [*(x for x in own if x.id == first.id), *(x.header for x in offer.parts)]
        needed = 2 * _size(both) + _size(x for x in held if x.training != first.training)
        if needed > (free_memory.available() + shared_memory.bytes_in_use(memory)) // 2:
            return "they and that node's own do not fit into half of its free memory"
        return ""

    def _place(self, local_rank: int, part: ShardPart) -> tuple[int, Slot]:
        """The slot that has this part already, or else an empty one, with its number."""
        new, pairs = part.header, copies.pairs(self._memory, local_rank)
        needed = {(x.id, x.rank) for x in part.spares}

        def age(pair: list[Slot]) -> tuple[float, ...]:
            origin = next((x.origin for x in map(Slot.header, pair) if x), None)
            if origin is None or origin.training == new.training:
                return (-1 if origin else 0,)
            return 1, origin.time

        def worth(slot: Slot) -> tuple[int, ...]:
            old = slot.header()
            if old is None or (old.id, old.rank) == (new.id, new.rank):
                return (-1 if old else 0,)
            return 1, (old.id, old.rank) in needed, old.step

        pair = min(pairs, key=age)
        for slot in pair:
            if (old := slot.header()) and old.training != new.training:
                slot.free()
        slot = min(pair, key=worth)
        if worth(slot) > (0,):
            slot.clear()
        return (local_rank * len(pairs) + pairs.index(pair)) * 2 + pair.index(slot), slot

    def _map(self, number: int, slot: Slot, size: int) -> memoryview:
        mapping = self._mappings.get(number)
        if mapping is None or len(mapping) < size:
            mapping = self._mappings[number] = slot.allocate(size)
        return memoryview(mapping)[:size]


def _size(headers: Iterable[SnapshotHeader]) -> int:
    return sum(header.data_size for header in headers)


def _fill(line: Line, room: memoryview) -> None:
    for start in range(0, len(room), _CHUNK):
        piece = room[start : start + _CHUNK]
        if line.incoming.readinto(piece) < len(piece):
            raise ConnectionError("the connection was closed")
