"""The adapter for a loop that the script runs itself, with a `paceline.train.Checkpoint`."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any, Callable

import torch
from torch.utils.data import DataLoader

from ...formats import codec
from ...formats.origin import Identity, Origin
from ...state import identity
from ...state.interface import Captured, Description, Part, Restoring, State, WorkerHandle
from ...state.resume import Candidate, Known
from ...state.search.walk import Scope
from ...state.starting import OwnFolders, TrainingStart
from ...state.training import Training
from . import data_identity, model_parts, models, optimizer_parts, own_shards
from .arrays import TorchArrays
from .late_objects import LateObjects
from .optimizer_parts import Others
from .ranks import TorchRanks
from .schedule import Schedule, is_a_scheduler
from .trainer_loop import OwnPart, TorchParts, unsupported_reason

SNAPSHOTS = "snapshots"
"""Below a folder of checkpoints."""


class OwnLoop:
    """Without a runner, it only gives the parts that a checkpoint holds beside torch's own."""

    training: Training
    ranks: TorchRanks

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Any,
        others: dict[str, Any],
        place: Callable[[], Any],
        go_to: Callable[[Any, bool], None],
    ) -> None:
        own_shards.require_the_engine(model, optimizer)
        schedulers = [x for x in others.values() if is_a_scheduler(x)]
        if models.is_an_engine(model):
            optimizer = models.unwrap_optimizer(model.optimizer)
            schedulers += {model.lr_scheduler}.difference(schedulers)
        optimizers = [optimizer, *(x for x in others.values() if hasattr(x, "param_groups"))]
        self.arrays = TorchArrays(lambda: model, lambda: optimizers)
        self._model, self._optimizer, self._given = model, optimizer, others
        self._schedule = Schedule(lambda: self.arrays.optimizers, lambda: schedulers)
        self._parts = TorchParts(self.arrays, self._schedule, _scope(others), keeps_frozen=True)
        self.shards = None
        """What its checkpoints hold beside torch's format, if anything."""
        if not self.arrays.sharding.is_in_torchs_format:
            self.shards = own_shards.OwnShards(self.arrays, self._parts)
        self._others = Others(lambda: others)
        self._place = OwnPart("place", place, lambda saved, how: go_to(saved, how.is_own))
        self._late = LateObjects(self.arrays)
        self._folder = ""
        self._first_weights = self.arrays.first_weights()
        self._data = _data_at_hand()

    def describe(self) -> Description:
        shapes = models.shapes(self.arrays.model)
        shapes.update(models.optimizer_shapes([self._optimizer] if self._optimizer else []))
        shapes.update(dict.fromkeys(self._given, "given"))
        settings = self._schedule.settings(), self._parts.changes.variables()
        return Description(shapes, self._first_weights, self._data, None, settings, self._folder)

    def identify(self) -> Identity:
        return identity.of(self.describe(), identity.script_frames())

    def parts(self) -> list[Part]:
        return [*self._parts.all(), self._others, self._late, self._place]

    def is_replicated(self) -> bool:
        return models.is_replicated(self._model) and self.arrays.sharding.is_replicated

    def upgrade(self, saved: Captured) -> State:
        own = saved.own
        more = [own["others"][k] for k, x in self._given.items() if hasattr(x, "param_groups")]
        return {
            **model_parts.split(self.arrays.model, {**saved.weights, **own["buffers"]}),
            **optimizer_parts.upgraded([*filter(None, [saved.replicated]), *more], []),
            Others.name: Captured(own=own["others"]),
            self._place.name: Captured(own=own),
        }

    def recognise(self, worker: WorkerHandle, homes: dict[str, Any], is_given: bool) -> None:
        """`homes`: for each folder that may be its own, the steps and origin of its newest."""
        self._folder = next(iter(homes)) if is_given else ""
        self.ranks = TorchRanks()
        self.training = Training(worker, self)
        known, weights = [], self._model.parameters()
        is_sharded = not self.is_replicated() or any(models.local(x) is not x for x in weights)
        for number, (steps, stored) in enumerate(homes.values()):
            if steps is not None and (stored or not number):
                origin = codec.parser(Origin)(stored) if stored else Origin("0", 0)
                known.append(Known(origin, max(steps, 1), is_sharded=is_sharded))
        folders = [os.path.join(home, SNAPSHOTS) for home in homes]
        self.training.starting.recognise(None, OwnFolders(folders, known, is_given))

    def resume(
        self,
        home: str,
        serial: int,
        with_snapshots: bool,
        newest: Callable[[int, float], Any],
        set_aside: Callable[[int], int],
    ) -> TrainingStart:
        """`newest` gives the best checkpoint between two steps: as step, path, completeness.

        `set_aside` takes away those after a step, and gives the serial of the newest that is left.
        """

        def checkpoint(least: int, most: float) -> Candidate | None:
            found = newest(least, most)
            return Candidate(found[0], found[1], is_complete=found[2]) if found else None

        training, starting = self.training, self.training.starting
        # Whoever removes checkpoints wants to go back, and not on from a later snapshot.
        start = starting.choose(checkpoint, lambda x: with_snapshots and x.checkpoint <= serial)
        if starting.has_gone_back:
            serial = set_aside(start.step)
        starting.origin = starting.origin._replace(home=os.path.basename(home))
        training.open(start, os.path.join(home, SNAPSHOTS), is_a_loops=True)
        training.variables = self._parts.changes.variables()
        training.series.checkpoint = serial
        training.series.is_on = with_snapshots
        if reason := unsupported_reason(self.arrays):
            training.turn_off(reason)
        elif starting.is_disproved:
            training.turn_off("the last one did not hold all of the script's state")
        if start.snapshot:
            self._parts.restore(training, [self._others], self._place)
            training.restore([self._late])
        return start

    def loading_in_place(self) -> AbstractContextManager[None]:
        return optimizer_parts.in_place(self.arrays.optimizers)

    def origin(self) -> Any:
        return codec.to_json(self.training.starting.origin)

    def before_the_first_batch(self, is_in_an_epoch: bool) -> None:
        self._parts.changes.before_the_first_batch(is_in_an_epoch)

    def has_stepped_once(self) -> None:
        self._parts.changes.end_the_set_up()
        self._late.find()

    def has_pending_gradients(self) -> bool:
        """With no runner, nothing follows torch's backward passes."""
        can_tell = hasattr(self, "training") or self.arrays.sharding.keeps_its_own_gradients
        return can_tell and self.arrays.has_pending_gradients()

    def beside_a_checkpoint(self) -> dict[str, Any]:
        return {x.name: x.capture().own for x in (self._parts.changes, self._schedule, self._late)}

    def restore_beside_a_checkpoint(
        self, stored: dict[str, Any], is_own: bool, note: Callable[[str], None]
    ) -> None:
        how = Restoring(is_own, is_asked_for=True, note=note)
        for part in (self._parts.changes, self._schedule, self._late):
            part.restore(Captured(own=stored[part.name]), how)


def _data_at_hand() -> list[object]:
    """A `Checkpoint` is given no data. But the script has often made it by then."""
    variables = (x for frame in identity.script_frames()[:1] for x in frame.f_locals.values())
    sets = (x.dataset if issubclass(type(x), DataLoader) else x for x in variables)
    return [data_identity.of(x) for x in sets if data_identity.looks_like_data(x)]


def _scope(others: dict[str, Any]) -> Scope:
    """The variables of the code that makes the `Checkpoint`, as far as they exist by then."""
    roots: dict[str, object] = {}
    closed = []
    for frame in identity.script_frames()[:1]:
        file = os.path.basename(frame.f_code.co_filename)
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        if frame.f_locals is not frame.f_globals:
            roots[f"{file}:{frame.f_code.co_name}"] = SimpleNamespace(**frame.f_locals)
            closed.append(id(frame.f_locals.get("self")))
        roots[file] = module
        closed.append(id(module))
    return Scope(roots, {f"{name}=": x for name, x in others.items()}, being_set_up=closed)
