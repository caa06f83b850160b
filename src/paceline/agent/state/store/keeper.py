"""The agent's share in snapshots: it owns their memory, and knows what is still to be written."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from typing import Callable

from ...formats.protocol import FirstSeed
from ...formats.snapshot_header import NewerFormatError, is_whole
from ...formats.worker_messages import (
    CopySnapshot,
    StateRefused,
    TrainerWillSave,
    TrainingOpened,
    TrainingSaved,
)
from . import copies, files, older, records, shared_memory, spares
from .shared_memory import FilledSlot


class SnapshotKeeper:
    def __init__(self, procs: int, output_dir: str, spare_folders: Sequence[str]) -> None:
        self.fd = shared_memory.create()
        self.spare_folders = spare_folders
        self.folders: dict[str, str] = {}
        """Where each training's snapshots belong on disk."""
        self.refusals: list[StateRefused] = []
        self.last_seed = FirstSeed()
        """Of the last attempt."""
        self.awaits_a_trainer = False
        """It takes no snapshots, and has not yet saved for a stop."""
        self.failed_save = ""
        """What a worker could not write, as it was being stopped."""
        self.has_lost_a_node = False
        """Since a snapshot was last copied, so some shards may exist only as copies."""
        self.on_copy: Callable[[CopySnapshot], None] = lambda _: None
        self._procs = procs
        self._saved_steps: dict[str, int] = {}
        """Of each training, the step up to which `Checkpoint` has saved it already."""
        self._abandoned: set[str] = set()
        self._shared_folder = os.path.join(output_dir, files.FOLDER)

    def hear(self, news: TrainingOpened | TrainingSaved | TrainerWillSave | StateRefused) -> None:
        if isinstance(news, TrainingOpened):
            self.folders[news.training] = news.folder
            self._saved_steps.pop(news.training, None)
            self._abandoned.discard(news.training)
        elif isinstance(news, TrainingSaved):
            self._saved_steps[news.training] = news.step
        elif isinstance(news, TrainerWillSave):
            self.awaits_a_trainer = news.is_awaited
        elif news not in self.refusals:
            self.refusals.append(news)
            self._abandoned.add(news.training)

    def spares_in_use(self) -> list[str]:
        return list(filter(spares.is_private, self.spare_folders))

    def first_seed(self, command: str, runs: Sequence[str], is_fresh: bool) -> FirstSeed:
        """That of the state which the next attempt may continue, or else a new one.

        `runs`: this one, after those that it continues.
        """
        if self.folders:
            return self.last_seed._replace(has_state=True)
        origins, elsewhere = [], []
        with contextlib.suppress(NewerFormatError):  # the worker will say so
            origins = [x.origin for x in records.read_all(self._shared_folder).values()]
            listings = map(files.listing, self.spares_in_use())
            elsewhere = [part.header.origin for x in listings for part in x.parts]
        ours = [x for x in (*origins, *elsewhere) if not set(x.runs).isdisjoint(runs)]
        alike = [x for x in origins if x.command == command and not (x.is_finished or is_fresh)]
        id = self.last_seed.training_id or runs[0]
        if ours or alike:
            newest = max(ours or alike, key=lambda x: x.time)
            return FirstSeed(newest.first_seed, True, newest.training_id or id)
        return FirstSeed(int.from_bytes(os.urandom(6), "little"), False, id)

    def parts(self, training: str) -> list[FilledSlot]:
        filled = shared_memory.filled_slots(self.fd, range(self._procs))
        return [part for part in filled if part.header.training == training]

    def worth_writing(self, training: str) -> list[FilledSlot]:
        """The newest snapshot, and the one before it if the newest may not serve."""
        saved = self._saved_steps.get(training, -1)
        filled = [part for part in self.parts(training) if part.header.step > saved]
        chosen: list[FilledSlot] = []
        for snapshot in sorted({part.header.id for part in filled}, reverse=True):
            parts = [part for part in filled if part.header.id == snapshot]
            headers = [part.header for part in parts]
            if len(parts) < self._procs and not is_whole(headers):
                continue
            chosen += parts
            on_all = len(parts) == headers[0].world_size or any(x.is_everywhere for x in headers)
            if on_all and all(x.witness is not None and not x.is_rescued for x in headers):
                break
        return chosen

    def for_a_lost_node(self, training: str) -> list[FilledSlot]:
        """The copies, with its own parts of those steps. No node knows which step all have."""
        saved = self._saved_steps.get(training, -1)
        own = [part for part in self.parts(training) if part.header.step > saved]
        held = copies.filled(self.fd) if self.has_lost_a_node else []
        held = [part for part in held if part.header.training == training]
        both = {x.header.id for x in own} & {x.header.id for x in held}
        return [part for part in (*own, *held) if part.header.id in both]

    def prune(self, training: str, before_step: int) -> None:
        older.thin_out(self.folders[training], training, before_step)
        for folder in self.spares_in_use():
            files.remove(folder, training, before_step)

    def finish(self) -> None:
        """After a success, a later run has nothing to go on from, unless the user asks for it."""
        supplements = os.path.join(self._shared_folder, files.SUPPLEMENTS)
        for training, its_folder in self.folders.items():
            if training in self._abandoned:
                continue
            for folder in (supplements, its_folder, self._shared_folder, *self.spares_in_use()):
                parts = files.listing(folder, training).parts
                kept = {part.path for part in parts if part.header.is_last_finite}
                for path in files.steps_by_path(folder, training).keys() - kept:
                    files.discard(path)
            if record := records.read(self._shared_folder, training):
                origin = record.origin._replace(is_finished=True)
                records.write(self._shared_folder, record._replace(origin=origin))
        for folder in {supplements, *self.folders.values(), *self.spares_in_use()}:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
