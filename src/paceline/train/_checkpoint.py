from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from paceline.agent import emit
from paceline.agent.libraries.torch import random_state, state
from paceline.train import _sagemaker
from paceline.train._agreement import NOTHING, SAVE, SAVE_AND_STOP, Agreement, StopRequest
from paceline.train._position import Batches, Position
from paceline.train._storage import Extras, Saved, Storage

_STOPPED = 143
_DEFAULT_INTERVAL = 300.0
_LARGEST_OWN_BUFFER = 1 << 18
"""In numbers. A larger one is a constant, such as a mask, and not worth a copy for each rank."""


class Checkpoint:
    """Saves training and resumes it, at any world size.

    Make it on every rank, after the process group and the model; that resumes from the newest
    checkpoint or snapshot, if there is one. Call `step` on every rank after each optimiser step.

    Args:
        model: A module, plain or wrapped for DDP or FSDP.
        optimizer: The model's optimiser.
        folder: Default: `checkpoints` in `$PACELINE_OUTPUT_DIR`, or else in the current folder.
            Ranks that do not share rank 0's send their parts there.
        every: Save after this many steps. Default: every five minutes.
        keep: How many checkpoints to keep.
        background: Write those saves while training goes on.
        snapshots: Under Paceline, also keep the latest steps in memory that outlives the worker.
        others: Anything else with `state_dict` and `load_state_dict`, such as a scheduler. Rank
            0's state is taken for all.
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
        # Before `snapshots` was an option, any object could be given under that name.
        if hasattr(snapshots, "state_dict"):
            others, snapshots = {**others, "snapshots": snapshots}, True
        for name, other in others.items():
            if not (hasattr(other, "state_dict") and hasattr(other, "load_state_dict")):
                raise TypeError(
                    f"{name}= is not an option, and has no state_dict and load_state_dict"
                )
        if folder is None:
            folder = Path(os.environ.get("PACELINE_OUTPUT_DIR", ""), "checkpoints")
        self._model, self._optimizer, self._others = model, optimizer, others
        self._every, self._background = every, background
        self._parameters = state.parameter_names(state.unwrap(model))
        self._storage = Storage(
            _sagemaker.folder_for(Path(folder).absolute(), keep), model, optimizer
        )
        world = self._storage.world
        self._agreement = Agreement(dist.new_group(backend="gloo") if world > 1 else None)
        self._position = Position()
        self._batches: Batches | None = None
        self._ended_an_epoch = False
        self._has_stepped = False
        self._series = self._open_series(Path(folder).absolute(), snapshots)
        source = self._resume(snapshots)
        self.resumed = bool(source)
        """Whether a checkpoint or a snapshot was loaded."""
        if self._series:
            self._series.begin(self.steps, source)
        self._saved_at = time.monotonic()
        self._stop = StopRequest()

    @property
    def steps(self) -> int:
        """Calls of `step` so far, over all attempts."""
        return self._position.steps

    @property
    def epoch(self) -> int:
        """How many times `batches` has been gone through."""
        return self._position.epoch

    def batches(self, size: int, batch_size: int, *, seed: int | None = 0) -> Batches:
        """Lists of indices for this rank, from where the epoch stands to its end.

        Iterate it once for each epoch, or make it a DataLoader's `batch_sampler`. `batch_size`
        counts all ranks together, so the batches are the same at any world size. With
        `seed=None`, the samples are not shuffled.
        """
        place = (self._storage.rank, self._storage.world)
        self._batches = Batches(self._position, size, batch_size, seed, place)
        return self._batches

    def step(self, batches: int = 1) -> None:
        """Count one optimiser step over this many batches, and save if that is due.

        After a SIGTERM to any rank, all ranks save at one step and raise `SystemExit(143)`.
        """
        self._position.steps += 1
        self._position.random_state = None
        if self._batches is not None:
            self._batches.advance(batches)
        self._note(self._storage.poll())
        if self._series:
            self._offer_a_snapshot()
        overdue = self._every is None and time.monotonic() - self._saved_at > _DEFAULT_INTERVAL
        wish = SAVE_AND_STOP if self._stop.received else SAVE if overdue else NOTHING
        decision = self._agreement.vote(wish)
        if decision == SAVE_AND_STOP:
            self.save()
            sys.exit(_STOPPED)
        if decision == SAVE or (self._every and self.steps % self._every == 0):
            self._save(self._background)

    def save(self) -> None:
        """Save now, on every rank. It returns when this and any earlier save are on disk."""
        self._save(background=False)

    def _save(self, background: bool) -> None:
        buffers = {
            name: buffer
            for name, buffer in state.unwrap(self._model).named_buffers()
            if type(buffer) is torch.Tensor and buffer.numel() <= _LARGEST_OWN_BUFFER
        }
        own = {**random_state.get(), "buffers": buffers}
        others = self._states_of_others() if self._storage.rank == 0 else {}
        self._note(self._storage.save(Extras(self._position.counters(), others, own), background))
        self._saved_at = time.monotonic()

    def _note(self, saved: Saved | None) -> None:
        if saved and self._series:
            self._series.saved(saved.steps, saved.serial)

    def _states_of_others(self) -> dict[str, Any]:
        return {name: other.state_dict() for name, other in self._others.items()}

    def _open_series(self, folder: Path, snapshots: bool) -> Any:
        """The runner's `Series`, which also keeps the run's account of steps. None without one."""
        runner = emit.resuming()
        if runner is None or runner.world_size != self._storage.world:
            return None
        shapes = state.shapes(state.unwrap(self._model))
        shapes.update(state.optimizer_shapes([self._optimizer] if self._optimizer else []))
        shapes.update(dict.fromkeys(self._others, "given"))
        series = runner.open(str(folder / "snapshots"), shapes)
        series.checkpoint = max(self._storage.serials, default=0)
        if not snapshots:
            series.close()
        elif obstacle := state.obstacle(self._model, self._optimizer):
            series.turn_off(obstacle)
        return series

    def _resume(self, snapshots: bool) -> str:
        """Return what was loaded, in words."""
        found = None
        if self._series and snapshots:
            # Whoever removes checkpoints wants to go back, and not on from a later snapshot.
            found = self._series.find(lambda header: header.checkpoint <= self._series.checkpoint)
        if path := self._storage.newest_sound(found.header.step if found else 0):
            self._take_over(self._storage.load(path), str(path))
            return str(path)
        if found is None:
            return ""
        model = state.unwrap(self._model)
        loaded = found.load(model)
        model.load_state_dict({**loaded.weights, **loaded.own["buffers"]})
        if self._optimizer:
            self._optimizer.load_state_dict(loaded.optimizer)
        own = loaded.own["random"] if found.is_own else None
        self._take_over(Extras(loaded.own["position"], loaded.own["others"], own), found.source)
        return str(found.source)

    def _take_over(self, extras: Extras, source: str) -> None:
        for name, other in self._others.items():
            if name not in extras.others:
                raise RuntimeError(f"{source} holds no {name!r}. Use another folder, or drop it")
            other.load_state_dict(extras.others[name])
        vars(self._position).update(extras.position)
        if extras.own is None:
            return
        random_state.restore(extras.own)
        if self._position.samples:
            self._position.random_state = extras.own
        for name, buffer in state.unwrap(self._model).named_buffers():
            stored = extras.own.get("buffers", {}).get(name)
            if stored is not None and stored.shape == buffer.shape:
                buffer.detach().copy_(stored)

    def _offer_a_snapshot(self) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            if self._has_loader_processes():
                self._series.tell_limits(
                    "after a restart, loader processes draw other random numbers"
                )
        # A run that resumed from an epoch's end would miss what the script does between epochs.
        ends_an_epoch = self._batches is not None and not self._position.samples
        is_a_bad_moment = ends_an_epoch and not self._ended_an_epoch
        self._ended_an_epoch = ends_an_epoch
        self._series.reached(self.steps)
        self._series.between_steps(self.steps, None if is_a_bad_moment else self._capture)

    @staticmethod
    def _has_loader_processes() -> bool:
        loaders = sys.modules.get("multiprocessing")
        return bool(loaders and any(child.daemon for child in loaders.active_children()))

    def _capture(self) -> state.State:
        model = state.split(state.unwrap(self._model).state_dict(keep_vars=True), self._parameters)
        own = {
            "buffers": model.buffers,
            "others": self._states_of_others(),
            "position": self._position.counters(),
            "random": random_state.get(),
        }
        return state.State(model.weights, self._optimizer and self._optimizer.state_dict(), own)
