"""Finds the snapshot to go on from, and brings it to the ranks that lack it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple, Union

import torch

from ..formats.snapshot_header import Header, NewerFormatError, is_whole
from ..formats.worker_messages import WarnUser
from ..state.choice import Choice, choose, is_own
from ..state.interface import Link
from ..state.store import files as snapshot_files
from ..state.store import shared_memory
from ..state.store.files import PartFile
from ..state.store.shared_memory import FilledSlot
from .torch import packing
from .torch.ranks import Ranks
from .torch.state import State

_Part = Union[FilledSlot, PartFile]


class Found(NamedTuple):
    header: Header
    source: str
    """In words."""
    is_own: bool
    """`State.own` is this very rank's. Otherwise it is another's, with that one's random state."""
    pickles: memoryview
    data: dict[int, memoryview]

    def load(self, model: torch.nn.Module) -> State:
        return packing.unpack(self.pickles, self.data, model)


class Search:
    """Make and use it on every rank. All come to the same result."""

    def __init__(self, link: Link, ranks: Ranks, series: int, folder: str) -> None:
        self._link = link
        self._ranks = ranks
        self._series = series
        self._folder = folder

    def run(self, is_wanted: Callable[[Header], bool]) -> Found | None:
        parts = [part for part in self._reachable() if is_wanted(part.header)]
        while True:
            reachable = self._ranks.gather([part.header for part in parts])
            choice = choose(reachable)
            if choice is None:
                self._explain_the_lack([header for headers in reachable for header in headers])
                return None
            needed = self._needed(parts, choice)
            damaged = [x.path for x in needed if isinstance(x, PartFile) and not x.is_intact()]
            damaged = sorted({path for paths in self._ranks.gather(damaged) for path in paths})
            if not damaged:
                break
            self._warn_of_damage(damaged)
            parts = [x for x in parts if not (isinstance(x, PartFile) and x.path in damaged)]
        return self._fetch(needed, choice)

    def _reachable(self) -> list[_Part]:
        """Those in memory come first."""
        link = self._link
        filled = shared_memory.filled_slots(link.memory, self._series, link.procs)
        try:
            listing = snapshot_files.listing(self._folder, self._series)
        except NewerFormatError:
            problem = f"{self._folder} was written by a later release. Upgrade Paceline"
            raise RuntimeError(problem) from None
        self._warn_of_damage(listing.unreadable)
        return [*(x for x in filled if x.header.series == self._series), *listing.parts]

    def _needed(self, parts: Sequence[_Part], choice: Choice) -> list[_Part]:
        """A part for each share. The first is this rank's own, if it has one."""
        parts = [part for part in parts if part.header.identity == choice.header.identity]
        own = [x for x in parts if is_own(x.header, self._ranks.rank, self._ranks.size)][:1]
        if not choice.header.shares:
            return own
        if self._ranks.rank not in choice.holders:
            return []
        for first in [*own, *parts]:
            alike = [x for x in [*own, *parts] if x.header.layout == first.header.layout]
            if is_whole(part.header for part in alike):
                break
        by_share: dict[int, _Part] = {}
        for part in alike:
            by_share.setdefault(part.header.share, part)
        return list(by_share.values())

    def _fetch(self, needed: Sequence[_Part], choice: Choice) -> Found:
        ranks = self._ranks
        is_holder = ranks.rank in choice.holders
        is_on_disk = any(isinstance(part, PartFile) for part in needed)
        source = f"a snapshot in {self._folder}" if is_on_disk else "a snapshot in memory"
        found = None
        if is_holder:
            data = {part.header.share: part.view_data() for part in needed}
            data[packing.OWN] = data[needed[0].header.share]
            own = is_own(needed[0].header, ranks.rank, ranks.size)
            found = Found(choice.header, source, own, needed[0].view_index(), data)
        if len(choice.holders) < ranks.size:
            passed_on = self._pass_on(found, choice)
            found = found or passed_on
        assert found
        return found

    def _pass_on(self, found: Found | None, choice: Choice) -> Found:
        """From the first rank that holds it. Every rank takes part in a broadcast."""
        sender = choice.holders[0]
        pieces = [found.pickles, *found.data.values()] if found else []
        description = (list(found.data) if found else [], [len(piece) for piece in pieces])
        shares, sizes = self._ranks.gather(description)[sender]
        if self._ranks.rank != sender:
            pieces = [memoryview(bytearray(size)) for size in sizes]
        for piece in pieces:
            self._ranks.broadcast(piece, sender)
        source = f"a snapshot that rank {sender} sent"
        return Found(choice.header, source, False, pieces[0], dict(zip(shares, pieces[1:])))

    def _explain_the_lack(self, headers: Sequence[Header]) -> None:
        settled = [header for header in headers if not header.shares and header.is_everywhere]
        if settled:
            step = max(header.step for header in settled)
            self._warn(
                f"the snapshot of step {step} cannot be used: its state is sharded, and the ranks "
                "are no longer those that took it"
            )

    def _warn_of_damage(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._warn(f"{path} is damaged, so that snapshot is skipped")

    def _warn(self, text: str) -> None:
        self._link.tell(WarnUser(text))
