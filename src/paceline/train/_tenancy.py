"""Keeps the `Checkpoint`s of one script out of each other's folders and snapshots."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from paceline.agent import emit
from paceline.train import _homes, _sagemaker


class Tenancy:
    """One `Checkpoint`'s hold on its folder. Make it on every rank."""

    _holders: ClassVar[dict[Path, Tenancy]] = {}
    """The last of this process to take each folder."""
    _latest: ClassVar[Tenancy | None] = None
    _are_side_by_side: ClassVar[bool] = False

    def __init__(self, loop: Any, given: Path | None) -> None:
        self.training: Any = None
        """The runner's `Training`. None without a runner."""
        self._loop, self.ranks = loop, emit.library("torch.ranks").TorchRanks()
        self._identity = loop.identify()
        self._steps = 0
        self._is_anothers = False
        folders = [given] if given else _homes.default_folders()
        self._runner = emit.resuming()
        self._take(folders[0])  # the first default folder stands for them all
        homes = {path: _homes.read(path) for path in folders} if self.ranks.rank == 0 else {}
        homes = self.ranks.gather(homes)[0]
        # Rank 0's contents count, but each node has its own paths.
        homes = {given or folders[0].with_name(path.name): x for path, x in homes.items()}
        if self._runner and self._runner.world_size == self.ranks.size:
            self.folder = self._recognise(homes, given)
        else:
            self.folder = given or self._choose_alone(homes)
        if self.folder != next(iter(homes)):
            self._take(self.folder)

    def begin(self, has_resumed: bool) -> None:
        earlier = Tenancy._holders.get(self.folder)
        if earlier and has_resumed and earlier._steps:
            before, now = earlier._identity, self._identity
            is_another = (before.weights, before.loops) != (now.weights, now.loops)
            self._is_anothers = self.ranks.gather(is_another)[0]
        if self.training:
            self._runner.after_an_error = self.training.failed
            self.training.series.is_on &= not Tenancy._are_side_by_side
        Tenancy._holders[self.folder] = Tenancy._latest = self

    def owner(self) -> dict[str, Any]:
        found = _homes.owner(self._identity)
        return {**found, "training": self._loop.origin()} if self.training else found

    def step(self) -> bool:
        """Return whether it is the first of this attempt."""
        self._steps += 1
        latest = Tenancy._latest
        if self.training and latest and latest is not self and not Tenancy._are_side_by_side:
            # Two series at their own cadences would go on from different steps.
            Tenancy._are_side_by_side = True
            self._runner.note(
                "no snapshots are taken, since the script steps two Checkpoints side by side"
            )
            for each in Tenancy._holders.values():
                if each.training:
                    each.training.give_up_its_snapshots()
        return self._steps == 1

    def check_before_a_save(self, asked_for_batches: bool) -> None:
        holder = Tenancy._holders[self.folder]
        if holder is not self and holder._steps:
            raise RuntimeError(
                f"two Checkpoints are saving into {self.folder}. Give each a folder of its own"
            )
        if self._is_anothers and asked_for_batches and not self._steps:
            raise RuntimeError(
                "this model has taken no step, since it went on from the checkpoint that an "
                f"earlier model of this script left in {self.folder}. Give each a folder of its own"
            )

    def _take(self, folder: Path) -> None:
        """On SageMaker, each instance has a copy of its own."""
        is_needed = not _sagemaker.folder_for(folder, keep=1).is_uploaded
        emit.library("torch.own_folder").take(str(folder), self._runner, self.ranks, is_needed)

    def _choose_alone(self, homes: dict[Path, _homes.Contents]) -> Path:
        found = _homes.find(homes, _homes.owner(self._identity), Tenancy._holders)
        return found or self._new_folder(homes, set())

    def _new_folder(self, homes: dict[Path, _homes.Contents], taken: set[Path]) -> Path:
        folder, first = _homes.unused(homes, {*taken, *Tenancy._holders}), next(iter(homes))
        if folder != first and self.ranks.rank == 0:
            emit.note(
                f"{first} belongs to another training, so this one saves into {folder.name}. To go "
                "on from the other, give its folder to Checkpoint"
            )
        return folder

    def _recognise(self, homes: dict[Path, _homes.Contents], given: Path | None) -> Path:
        if Tenancy._latest and Tenancy._latest.training:
            Tenancy._latest.training.close(is_finished=True)
        origins = {str(path): (x.steps, x.owner.get("training")) for path, x in homes.items()}
        self._loop.recognise(self._runner, origins, given is not None)
        self.training = self._loop.training
        starting, first = self.training.starting, next(iter(homes))
        if given:
            if starting.is_all_unwanted and homes[given].steps is not None:
                if self.ranks.rank == 0:
                    aside = _homes.set_aside(given, f"before-{self._runner.options.run}")
                    emit.note(f"--fresh: the earlier checkpoints are set aside in {aside}")
                self.ranks.gather(None)
            return given
        if starting.continued():
            return first.with_name(starting.origin.home or first.name)
        return self._new_folder(homes, {first.with_name(x or first.name) for x in starting.homes})
