"""What the adapters of trainers have in common: the parts, and the order in which they return."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Callable

from ...state import identity
from ...state.interface import Captured, Part, Restoring, WorkerHandle
from ...state.search import kinds
from ...state.search.changes import Changes
from ...state.search.walk import Scope
from ...state.training import Training
from . import models, ranks
from .arrays import TorchArrays
from .leaves import TorchLeaves
from .model_parts import Buffers, Weights
from .optimizer_parts import Moments
from .schedule import Schedule
from .sharding import Sharding

_OURS_TO_KNOW = {"torch", "transformers", "lightning", "pytorch_lightning", "builtins", "peft"}
_HELD_BY_MOMENTS = ("state", "param_groups", "defaults")


def spans_the_workers(worker: WorkerHandle, trainers_world: int) -> bool:
    if trainers_world == worker.world_size == ranks.world_size():
        return True
    worker.note(
        f"--resume leaves this trainer alone, since its ranks ({trainers_world}) are not "
        f"Paceline's workers ({worker.world_size})"
    )
    return False


def unsupported_reason(arrays: TorchArrays) -> str:
    """Why a raw copy cannot hold the state. Empty if it can. Ask once the model is wrapped."""
    if any(x.device.type not in ("cpu", "cuda") for x in arrays.model.parameters()):
        return "they cover only CPUs and CUDA"
    return arrays.sharding.unsupported


class OwnPart:
    """A part that an adapter gives as two functions. It is this rank's own."""

    is_in_checkpoints = False

    def __init__(
        self, name: str, capture: Callable[[], Any], restore: Callable[[Any, Restoring], None]
    ) -> None:
        self.name = name
        self._capture, self._restore = capture, restore

    def capture(self) -> Captured:
        return Captured(own=self._capture())

    def restore(self, saved: Captured, how: Restoring) -> None:
        self._restore(saved.own, how)


class TorchParts:
    """Make it before anything is restored, once the model is wrapped and the optimisers exist."""

    def __init__(
        self, arrays: TorchArrays, schedule: Schedule, scope: Scope, keeps_frozen: bool = False
    ) -> None:
        """`scope`: where else the script may keep state, besides the model and its optimisers."""
        self.schedule = schedule
        self.weights = Weights(arrays, keeps_frozen)
        self.buffers = Buffers(arrays, self.weights)
        self.moments = Moments(arrays)
        self._arrays = arrays
        self._versions: list[int] | None = None
        self.changes = Changes(self._widened(scope), TorchLeaves())

    def all(self) -> list[Part]:
        parts: list[Part] = [self.changes, self.weights, self.buffers, self.moments, self.schedule]
        return [self._arrays.sharding, *parts] if self._arrays.sharding.layout else parts

    def restore_the_model_early(self, training: Training) -> None:
        """For the script's hooks at the start of training. They may change it again."""
        state = training.saved_state()
        self._restore_the_sharding(training)
        with training.loading(), contextlib.suppress(ValueError):  # the search may bring a module
            for part in (self.weights, self.buffers):
                if part.name in state:
                    part.restore(state[part.name], training.restoring())
            self._versions = self._read_versions()
        self._spread(training)

    def restore(self, training: Training, first: Sequence[Part], data: Part) -> None:
        """Just before the first batch. `first`: the library's own parts."""
        self._restore_the_sharding(training)
        training.restore([self.changes])
        if self._versions != self._read_versions() or not training.has_the_saved_weights():
            training.restore([self.weights])
        self._spread(training)
        # To load the epoch's earlier batches again may change what the search had put back.
        training.restore([self.buffers, *first, self.moments, self.schedule, data, self.changes])

    def _restore_the_sharding(self, training: Training) -> None:
        state, sharding = training.saved_state(), self._arrays.sharding
        if self.weights.name in state:  # a supplement has none
            with training.loading():
                saved = state.get(sharding.name) or Sharding().capture()
                sharding.restore(saved, training.restoring())

    def _spread(self, training: Training) -> None:
        """Whether or not this rank has had to restore its weights, since the others wait for it."""
        if self.weights.name in training.saved_state():
            with training.loading():
                self._arrays.sharding.spread()

    def _read_versions(self) -> list[int]:
        return [x._version for x in models.parameters(self._arrays.model).values()]

    def _widened(self, scope: Scope) -> Scope:
        model, optimizers = self._arrays.model, self._arrays.optimizers
        held = {**self.weights.held(), **self.buffers.held()}
        foreign = {**{f"the model's {name}": x for name, x in held.items()}, **scope.foreign}
        roots, skipped = {"model": model}, dict(scope.skipped)
        for number, optimizer in enumerate(optimizers):
            if (inner := models.local_optimizer(optimizer)) is not optimizer:
                foreign[f"divided optimizer {number}"], optimizer = optimizer, inner
            is_plain = not (
                kinds.is_a_service(type(optimizer)) or self._arrays.sharding.unsupported
            )
            (roots if is_plain else foreign)[f"optimizer {number}"] = optimizer
            skipped[id(optimizer)] = _HELD_BY_MOMENTS
            for name in _HELD_BY_MOMENTS if is_plain else ():
                foreign[f"optimizer {number}.{name}"] = getattr(optimizer, name, None)
        foreign.update({f"scheduler {n}": x for n, x in enumerate(self.schedule.schedulers())})
        roots.update(scope.roots)
        if not scope.is_a_loops:
            roots.update(identity.script_modules())
        packages = _packages(x for x in roots.values() if not kinds.is_own(type(x).__module__))
        foreign = {path: x for path, x in foreign.items() if type(x) not in kinds.SCALARS}
        return scope._replace(roots=roots, foreign=foreign, skipped=skipped, packages=packages)


def by_class(objects: Iterable[object]) -> dict[str, object]:
    """Names that stay the same when an edit adds another."""
    found: dict[str, object] = {}
    for value in objects:
        name = type(value).__name__
        while name in found:
            name += "'"
        found[name] = value
    return found


def _packages(roots: Iterable[object]) -> Collection[str]:
    return {type(root).__module__.partition(".")[0] for root in roots} - _OURS_TO_KNOW
