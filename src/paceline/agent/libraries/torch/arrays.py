"""All that the core asks of torch, for one training."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import torch

from ...formats.origin import Witness
from ...state.interface import Captured, Conduct, Ranks, Resharded, Shapes, State, UnkeepableError
from ...state.store.shared_memory import Slot
from . import copying, gpu_copy, models, packing, resharding, sampling, sharding, standstill
from .copying import TensorCopier, TorchPacked
from .inspection import Inspection
from .sampling import Sampler
from .skipping import SkippedUpdate
from .standstill import Bookmarker, TorchStandstill
from .steps import StepWatch, TorchPendingWitness

_CHECKED, _WITNESSED = 256, 16


class TorchArrays:
    def __init__(self, model: Callable[[], Any], optimizers: Callable[[], Sequence[Any]]) -> None:
        """Each is asked anew, since a trainer may make or wrap them late."""
        self._model = model
        self._optimizers = optimizers
        self._copier = TensorCopier()
        self._bookmarker = Bookmarker(self._copier)
        self._standstill: TorchStandstill | None = None
        self._skipped: SkippedUpdate | None = None
        self.trained: list[Any] | None = None
        """The weights that were trained when the parts last looked."""
        self._versions: list[int] = []
        self._inventory: models.Inventory | None = None
        self._checked, self._witness = Sampler(_CHECKED), Sampler(_WITNESSED)

    @functools.cached_property
    def steps(self) -> StepWatch:
        """Not before it is needed, since it hooks into torch."""
        return StepWatch(self._before_the_update)

    @functools.cached_property
    def sharding(self) -> sharding.Sharding:
        """Not before the model is wrapped and the optimisers exist."""
        return sharding.of(self._model(), self.optimizers)

    @property
    def model(self) -> Any:
        return models.unwrap(self._model())

    @property
    def optimizers(self) -> list[Any]:
        return [models.unwrap_optimizer(x) for x in self._optimizers() if x is not None]

    def inventory(self) -> models.Inventory:
        """While a state is being captured, it is made only once."""
        return self._inventory or models.Inventory(self.model)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        if kind := models.state_of_a_communication_hook(self._model()):
            raise UnkeepableError(f"DDP's communication hook has a {kind}, which cannot be saved")
        self._inventory = self.inventory()
        try:
            yield
        finally:
            self._inventory = None

    def first_weights(self) -> list[float]:
        return sampling.numbers(sampling.of(list(models.parameters(self.model).values()), _CHECKED))

    def pack(self, state: State, shapes: Shapes, share: int, shares: int) -> TorchPacked:
        return self._copier.pack(state, shapes, share, shares)

    def unpack(self, index: memoryview, data: Mapping[int, memoryview], looks: bool) -> Captured:
        model = None if looks else self.model
        saved = packing.unpack(index, data, model)
        if isinstance(saved.own, torch.Tensor):
            return saved._replace(own=standstill.unpack_own(saved.own, model))
        return saved

    def stand_still(self, capture: Callable[[], State]) -> TorchStandstill | None:
        self._standstill = self._bookmarker.stand_still(capture, self.steps)
        return self._standstill

    def inspect_the_step(self, is_the_first: bool) -> None:
        if is_the_first or self.steps.has_seen_a_step:  # a compiled one runs no hook
            weights = list(self.inventory().parameters.values())
            self.steps.inspection = Inspection(weights, self.optimizers)

    def move_on(self) -> Conduct | None:
        inspection, self.steps.inspection, self._standstill = self.steps.inspection, None, None
        if inspection is None:
            return None
        self.steps.passes_in_a_step = max(inspection.passes, self.steps.passes_in_a_step)
        return inspection.end()

    def reshard(
        self, ranks: Ranks, parts: Mapping[int, tuple[memoryview, memoryview]]
    ) -> Resharded | None:
        return resharding.prepare(ranks, parts, lambda: self.model)

    def shapes_in(self, index: memoryview) -> Shapes:
        return {models.plain_name(name): x for name, x in packing.shapes_in(index).items()}

    def is_preparing(self, slot: Slot) -> bool:
        return slot in self._copier.buffers and self._copier.buffers[slot].is_being_prepared

    def wait_for_the_device(self) -> None:
        for gpu in self._copier.gpus:
            gpu_copy.wait_for(gpu)

    def unmap(self) -> None:
        self._copier.unmap()

    def close(self) -> None:
        self.leave_out_the_update(False)
        self.steps.close()

    def sample(self) -> list[torch.Tensor]:
        weights = self._weights()  # a few flat ones may hold the whole model
        return self._checked.of(weights, count=max(2 * _CHECKED // max(len(weights), 1), 2))

    def matches(self, sample: Any) -> bool:
        return sampling.digest(sample) == sampling.digest(self.sample())

    def are_finite(self) -> bool:
        return all(copying.are_finite(self._float_weights()))

    def have_nans(self) -> bool:
        return any(x.isnan().any() for x in self._float_weights())

    def _float_weights(self) -> list[torch.Tensor]:
        plain = filter(sampling.is_plain, map(models.local, self._weights()))
        floats = (x for x in plain if x.is_floating_point() and x.itemsize > 1)
        return [x for x in floats if x.untyped_storage().size()]

    def between_steps(self) -> None:
        self.steps.follow(self.optimizers)
        self.steps.between_steps()

    def leave_out_the_update(self, is_left_out: bool) -> bool:
        has_worked = self._skipped.end() if self._skipped else True
        self._skipped = SkippedUpdate(self.model, self.optimizers) if is_left_out else None
        return has_worked

    def has_pending_gradients(self) -> bool:
        if self.sharding.keeps_its_own_gradients:
            return self.sharding.has_pending_gradients()
        return self.steps.has_pending_gradients(self._have_weights_moved)

    def computes_exactly(self) -> bool:
        return all(x.device.type == "cpu" and x.itemsize >= 4 for x in self._weights())

    def begin_witness(self) -> None:
        self.steps.begin_witness()

    def weights_of_witness(self) -> list[float]:
        return sampling.numbers(self._witnessed())

    def end_witness(self) -> TorchPendingWitness:
        return self.steps.end_witness(self._witnessed())

    def opening(self) -> Witness:
        return self.steps.opening.result() if self.steps.opening else Witness()

    def _before_the_update(self) -> list[Callable[[], None]]:
        copy = self._copier.under_way
        waiting = (self.steps.inspection, self._standstill, self._skipped)
        calls = [x.before_the_update for x in waiting if x]
        return [*calls, copy.hold_back_the_update] if copy else calls

    def _witnessed(self) -> list[torch.Tensor]:
        weights = self._weights()
        count = max(2 * _WITNESSED // max(len(weights), 1), 2)
        return self._witness.of(weights, count)

    def _weights(self) -> list[Any]:
        if self.trained is None:
            return [x for x in models.parameters(self.model).values() if x.requires_grad]
        return self.trained

    def _have_weights_moved(self) -> bool:
        before = self._versions
        self._versions = [x._version for x in sampling.spread(self._weights(), _WITNESSED)]
        return bool(before) and before != self._versions
