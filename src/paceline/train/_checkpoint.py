from __future__ import annotations

import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paceline.agent import emit
from paceline.agent.libraries.torch import models, random_state, ranks
from paceline.agent.state.stopping import STOPPED, StopRequest
from paceline.train import _sagemaker
from paceline.train._agreement import NOTHING, SAVE, SAVE_AND_STOP, Agreement
from paceline.train._position import Batches, Position
from paceline.train._storage import Extras, Saved, Storage
from paceline.train._tenancy import Tenancy

_PREMATURE = "premature"
"""Marks a checkpoint that the next step's replaces. It lacks gradients that were being accumulated,
or what the script does after the epoch that has just had its last step."""
_DEFAULT_INTERVAL = 300.0
_LARGEST_OWN_BUFFER = 1 << 18
"""In numbers. A larger one is stored for each rank only if it has changed, or differs by rank."""


class Checkpoint:
    """Saves training and resumes it, at any world size.

    Make it on every rank, after the process group and the model; that resumes from the newest
    checkpoint or snapshot, if there is one. Call `step` on every rank after each optimiser step.

    Args:
        model: A module, plain or wrapped for DDP or FSDP, or DeepSpeed's engine.
        optimizer: The model's optimiser.
        folder: Default: `checkpoints` in `$PACELINE_OUTPUT_DIR`, or else in the current folder.
            Ranks that do not share rank 0's send their parts there.
        every: Save after this many steps. Default: every five minutes.
        keep: How many checkpoints to keep.
        background: Write those saves while training goes on.
        snapshots: Under Paceline, also keep the latest steps in memory that outlives the worker.
        others: Anything else with `state_dict` and `load_state_dict`, such as a scheduler. Rank
            0's state is taken for all, unless FSDP 2 has sharded it.
    """

    def __init__(
        self,
        *,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        folder: str | os.PathLike[str] | None = None,
        every: int | None = None,
        keep: int = 3,
        background: bool = False,
        snapshots: bool = True,
        **others: Any,
    ) -> None:
        if keep < 1 or (every is not None and every < 1):
            raise ValueError("keep and every must be 1 or more")
        if hasattr(snapshots, "state_dict"):
            raise TypeError("snapshots= takes True or False. Give that object another name")
        for name, other in others.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise TypeError(
                    f"{name}= is not an option, and has no state_dict and load_state_dict"
                )
        self._model, self._others = model, others
        self._every, self._background = every, background
        rank, world = (dist.get_rank(), dist.get_world_size()) if ranks.world_size() > 1 else (0, 1)
        self._position = Position(rank, world)
        self._ends_an_epoch = self._owes_a_save = self._stop_is_due = False
        self._loop = emit.library("torch.own_loop").OwnLoop(
            model, optimizer, others, self._place, self._go_to
        )
        self._position.before_a_pass = self._loop.before_the_first_batch
        self._tenancy = Tenancy(self._loop, None if folder is None else Path(folder).absolute())
        home = _sagemaker.folder_for(self._tenancy.folder, keep)
        self._storage = Storage(home, model, optimizer, self._loop.shards)
        self._agreement = Agreement(self._tenancy.ranks)
        self._training = self._tenancy.training
        timing = self._training.worker.timing_the_restore() if self._training else nullcontext()
        with timing, self._loop.loading_in_place():
            self.resumed = self._resume(snapshots)
            """Whether a checkpoint or a snapshot was loaded."""
        self._tenancy.begin(self.resumed)
        self._saved_at = time.monotonic()
        self._stop = StopRequest()

    @property
    def steps(self) -> int:
        """Calls of `step` so far, over all attempts."""
        return self._position.steps

    @property
    def epoch(self) -> int:
        """How many times the training's `batches` has been gone through."""
        return self._position.epoch()

    def batches(self, size: int, batch_size: int, *, seed: int | None = 0) -> Batches:
        """Lists of indices for this rank, from where the epoch stands to its end.

        Iterate it once for each epoch, or make it a DataLoader's `batch_sampler`. `batch_size`
        counts all ranks together, so the batches are the same at any world size. With
        `seed=None`, the samples are not shuffled. Only batches that a step follows move the place,
        so another call can serve a validation.
        """
        return Batches(self._position, size, batch_size, seed)

    def step(self, batches: int = 1) -> None:
        """Count one optimiser step over this many batches, and save if that is due.

        After a SIGTERM to any rank, all ranks save at one step and raise `SystemExit(143)`.
        """
        position = self._position
        samples = position.steps, *position.place
        indices = position.step(batches)
        # A run that resumed from an epoch's end would miss what the script does between epochs.
        is_at_the_end = position.has_batches and not position.samples
        self._ends_an_epoch = is_at_the_end and not self._ends_an_epoch
        if self._tenancy.step():
            self._loop.has_stepped_once()
        self._note(self._storage.poll())
        if self._training:
            self._training.divergence.note_batch(indices)
            self._offer_a_snapshot(samples)
        overdue = self._every is None and time.monotonic() - self._saved_at > _DEFAULT_INTERVAL
        wish = SAVE_AND_STOP if self._stop.received else SAVE if overdue else NOTHING
        decision = SAVE_AND_STOP if self._stop_is_due else self._agreement.vote(wish)
        if decision == SAVE_AND_STOP and self._ends_an_epoch:
            self._stop_is_due = True
        elif decision == SAVE_AND_STOP:
            self._save_and_stop()
        if (
            decision != NOTHING
            or self._owes_a_save
            or (self._every and self.steps % self._every == 0)
        ):
            # It may be the last step of all, so this save cannot wait. The next step's replaces it.
            self._save(self._background and decision != SAVE_AND_STOP, self._ends_an_epoch)

    def save(self) -> None:
        """Save now, on every rank. It returns when this and any earlier save are on disk."""
        is_accumulating = any(self._tenancy.ranks.gather(self._loop.has_pending_gradients()))
        self._save(background=False, is_premature=is_accumulating)

    def _save_and_stop(self) -> None:
        if self._training:
            self._training.await_a_save(True)
        self._storage.keep_one_more()  # the stop may be for going back to the oldest
        self.save()
        if self._training:
            self._training.await_a_save(False)
        sys.exit(STOPPED)

    def _save(self, background: bool, is_premature: bool) -> None:
        self._tenancy.check_before_a_save(asked_for_batches=bool(self._position.handed_out))
        if self._training:
            self._training.divergence.examine()
        buffers = {
            name: buffer
            for name, buffer in models.unwrap(self._model).named_buffers()
            if type(buffer) is torch.Tensor and buffer.numel() <= _LARGEST_OWN_BUFFER
        }
        extras = Extras(
            self._position.counters(),
            {name: other.state_dict() for name, other in self._others.items()},
            {**random_state.get(), "buffers": buffers},
            {**self._tenancy.owner(), _PREMATURE: is_premature},
            self._loop.beside_a_checkpoint(),
        )
        self._note(self._storage.wait())
        self._owes_a_save = is_premature
        self._note(self._storage.save(extras, background))
        self._saved_at = time.monotonic()

    def _note(self, saved: Saved | None) -> None:
        if saved and self._training:
            is_enough = saved.is_finite and not self._owes_a_save
            self._training.saved_by_the_script(saved.steps if is_enough else -1, saved.serial)

    def _resume(self, snapshots: bool) -> bool:
        training = self._training
        if training is None:
            path = self._storage.newest_sound(0)
        else:
            serial = max(self._storage.serials, default=0)
            home, set_aside = str(self._tenancy.folder), self._storage.set_aside_after
            start = self._loop.resume(home, serial, snapshots, self._newest, set_aside)
            path = Path(start.checkpoint) if start.checkpoint else None
        if path:
            self._load(path)
        if training:
            training.begin(self.steps)
            training.check()
            emit.check_at_the_end(training.divergence.examine_alone)
        return bool(path or (training and start.source))

    def _newest(self, least_steps: int, most_steps: float) -> tuple[int, str, bool] | None:
        path = self._storage.newest_sound(least_steps, most_steps)
        if path is None:
            return None
        facts = self._storage.facts(path)
        return facts["steps"], str(path), not (facts.get("origin") or {}).get(_PREMATURE)

    def _load(self, path: Path) -> None:
        extras = self._storage.load(path)
        for name, other in self._others.items():
            if name not in extras.others:
                raise RuntimeError(f"{path} holds no {name!r}. Use another folder, or drop it")
            other.load_state_dict(extras.others[name])
        for name, buffer in models.unwrap(self._model).named_buffers():
            stored = (extras.own or {}).get("buffers", {}).get(name)
            if stored is not None and stored.shape == buffer.shape:
                buffer.detach().copy_(stored)
        is_own = extras.own is not None
        if extras.parts:
            note = emit.note if self._storage.rank == 0 else lambda _: None
            self._loop.restore_beside_a_checkpoint(extras.parts, is_own, note)
        self._go_to({"position": extras.position, "random": extras.own}, is_own)

    def _place(self) -> dict[str, Any]:
        return {"position": self._position.counters(), "random": random_state.get()}

    def _go_to(self, place: dict[str, Any], is_own: bool) -> None:
        self._position.restore(place["position"])
        if is_own:
            random_state.restore(place["random"])
            if self._position.samples:
                self._position.random_state = place["random"]

    def _offer_a_snapshot(self, samples: tuple[int, ...]) -> None:
        """`samples`: where the step began."""
        training = self._training
        if training.is_watching and emit.library("torch.steps").has_loader_processes():
            training.worker.note("after a restart, loader processes draw other random numbers")
            self._loop.arrays.steps.note_batch(None, hash(samples))
        training.reached(self.steps)
        training.between_steps(self.steps, knows_its_place=not self._ends_an_epoch)
