"""Where training is in its data, in terms that hold at any world size."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from paceline.agent.libraries.torch import random_state


class Position:
    def __init__(self) -> None:
        self.steps = 0
        self.epoch = 0
        self.samples = 0
        """Of this epoch's order, those that all ranks together have trained on."""
        self.random_state: random_state.RandomState | None = None
        """That of the middle of an epoch, from a resume until the next step."""

    def counters(self) -> dict[str, int]:
        return {"steps": self.steps, "epoch": self.epoch, "samples": self.samples}


class Batches:
    """This rank's share of each remaining batch of the epoch, as lists of indices."""

    def __init__(
        self,
        position: Position,
        size: int,
        batch_size: int,
        seed: int | None,
        place: tuple[int, int],
    ) -> None:
        self._rank, self._world = place
        if size < 1 or batch_size < self._world:
            raise ValueError(
                f"{size} samples in batches of {batch_size} leave some of {self._world} ranks with "
                "nothing. The batch size counts all ranks together"
            )
        self._position = position
        self._size = size
        self._batch_size = batch_size
        self._seed = seed

    def __len__(self) -> int:
        return len(range(self._position.samples, self._size, self._batch_size))

    def __iter__(self) -> Iterator[list[int]]:
        if self._position.random_state:
            # A DataLoader has just drawn a seed, which an unbroken epoch does only at its start.
            random_state.restore(self._position.random_state)
        order = torch.arange(self._size)
        if self._seed is not None:
            shuffle = torch.Generator().manual_seed(self._seed * 1_000_003 + self._position.epoch)
            order = torch.randperm(self._size, generator=shuffle)
        for start in range(self._position.samples, self._size, self._batch_size):
            batch = order[start : start + self._batch_size].tolist()
            # Every rank must take part in the step, so a very short last batch repeats samples.
            yield batch[self._rank :: self._world] or [batch[self._rank % len(batch)]]

    def advance(self, batches: int) -> None:
        """Called by the step, not by iteration, which a data loader runs ahead."""
        position = self._position
        position.samples += batches * self._batch_size
        if position.samples >= self._size:
            position.epoch, position.samples = position.epoch + 1, 0
