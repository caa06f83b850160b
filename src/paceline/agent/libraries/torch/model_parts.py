"""A model's share of a snapshot: its weights, and its buffers."""

from __future__ import annotations

from typing import Any

import torch

from ...state.interface import Captured, Restoring
from . import loading, models, sampling
from .arrays import TorchArrays

_SMALL = 32 << 20
"""In bytes. Frozen weights that take more are stored only once the search has seen them change."""


class Weights:
    name = "weights"
    is_in_checkpoints = True

    def __init__(self, arrays: TorchArrays, keeps_frozen: bool = False) -> None:
        self._arrays = arrays
        found = models.parameters(arrays.model)
        frozen = {k: x for k, x in found.items() if not x.requires_grad and _can_be_copied(x)}
        size = sum(x.numel() * x.itemsize for x in map(models.lasting, frozen.values()))
        self._frozen = set(frozen) if keeps_frozen or size <= _SMALL else set()
        self._trained: set[str] = set()
        """Now or earlier."""
        self.note_trained(found)

    def held(self) -> dict[str, Any]:
        found = self._arrays.inventory().parameters
        return {k: x for k, x in found.items() if k in self._trained or k in self._frozen}

    def note_trained(self, found: dict[str, Any], earlier: Any = ()) -> list[str]:
        self._trained.update(earlier, (name for name, x in found.items() if x.requires_grad))
        trained = [name for name in found if name in self._trained]
        masters = self._arrays.sharding.masters().values()
        self._arrays.trained = [*(found[name] for name in trained), *masters]
        return trained

    def capture(self) -> Captured:
        found = self._arrays.inventory().parameters
        trained = {*self.note_trained(found), *self._arrays.sharding.masters()}
        own = self._own(found)
        weights = {k: x for k, x in own.items() if k in trained}
        # A frozen one need not be finite: it may be a mask.
        frozen = {k: x for k, x in own.items() if k in self._frozen and k not in weights}
        return Captured(weights, {name: loading.Uncopied(x) for name, x in frozen.items()})

    def restore(self, saved: Captured, how: Restoring) -> None:
        found = self._arrays.inventory().parameters
        own = self._own(found)
        if unused := (saved.weights.keys() | saved.replicated.keys()) - own.keys():
            raise ValueError(f"the model has no parameter {min(unused)}")
        stored = {**saved.replicated, **saved.weights}
        trained = (name for name in own if name not in found or found[name].requires_grad)
        if unset := set(trained) - stored.keys():
            raise ValueError(f"the snapshot lacks the parameter {min(unset)}")
        for name, value in stored.items():
            parameter = own[name]
            if isinstance(parameter, torch.nn.parameter.UninitializedParameter):
                parameter.materialize(value.shape)
            keeps_its_type = parameter.dtype == value.dtype or how.is_asked_for
            if parameter.shape != value.shape or not keeps_its_type:  # changed as it trained
                parameter.data = torch.empty_like(loading.values_of(value), device=parameter.device)
        loading.copy_all((own[name], value) for name, value in stored.items())
        self.note_trained(found, saved.weights)

    def _own(self, found: dict[str, Any]) -> dict[str, Any]:
        """The tensors that this rank can store and restore."""
        derived = self._arrays.sharding.derived()
        own = {k: models.lasting(x) for k, x in found.items() if id(x) not in derived}
        return {**own, **self._arrays.sharding.masters()}


class Buffers:
    """With the modules' extra state, and which parameters train."""

    name = "buffers"
    is_in_checkpoints = False  # DDP's are rank 0's, and PEFT's are few

    def __init__(self, arrays: TorchArrays, weights: Weights) -> None:
        self._arrays = arrays
        self._weights = weights
        self._first = {k: x.requires_grad for k, x in models.parameters(arrays.model).items()}

    def held(self) -> dict[str, Any]:
        """The search finds those that are not persistent, if they change."""
        return {
            prefix + name: buffer
            for prefix, module in self._arrays.inventory().modules.items()
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
            if _can_be_copied(buffer)
        }

    def capture(self) -> Captured:
        inventory = self._arrays.inventory()
        found = inventory.parameters
        own = {
            "buffers": self.held(),
            "extra": {
                prefix: module.get_extra_state()
                for prefix, module in inventory.modules.items()
                if type(module).get_extra_state is not torch.nn.Module.get_extra_state
            },
            "flipped": [k for k, x in found.items() if x.requires_grad != self._first.get(k)],
            "trained": self._weights.note_trained(found),
        }
        return Captured(own=own)

    def restore(self, saved: Captured, how: Restoring) -> None:
        inventory = self._arrays.inventory()
        by_prefix, found = inventory.modules, inventory.parameters
        for name, value in saved.own["buffers"].items():
            prefix, dot, last = name.rpartition(".")
            if prefix + dot in by_prefix:
                _put_back(by_prefix[prefix + dot], last, value)
            elif not how.is_asked_for:
                raise ValueError(f"the model has no module {prefix}")
        for prefix, state in saved.own["extra"].items():
            by_prefix[prefix].set_extra_state(state)
        for name in found.keys() & self._first.keys():
            trains = self._first[name] != (name in saved.own["flipped"])
            if found[name].requires_grad != trains:
                found[name].requires_grad_(trains)
        self._weights.note_trained(found, saved.own["trained"])


def split(model: Any, state_dict: dict[str, Any]) -> dict[str, Captured]:
    """The parts of a model as format 1 held it, by the names of its `state_dict`."""
    found = models.parameters(model)
    aliases = {models.plain_name(k) for k, _ in model.named_parameters(remove_duplicate=False)}
    stored = {models.plain_name(name): value for name, value in state_dict.items()}
    extra = {k.removesuffix("_extra_state"): x for k, x in stored.items() if "_extra_state" in k}
    buffers = {k: x for k, x in stored.items() if k not in aliases and "_extra_state" not in k}
    prefixes = models.Inventory(model).modules
    buffers = {k: x for k, x in buffers.items() if "".join(k.rpartition(".")[:2]) in prefixes}
    weights = {name: x for name, x in stored.items() if name in found}
    own = {"buffers": buffers, "extra": extra, "flipped": [], "trained": []}
    return {Weights.name: Captured(weights, {}), Buffers.name: Captured(own=own)}


def _can_be_copied(tensor: Any) -> bool:
    """Quantised weights are frozen, and come from the script again."""
    return sampling.is_plain(models.local(tensor))


def _put_back(module: Any, name: str, value: torch.Tensor) -> None:
    present = module._buffers.get(name)
    if (
        present is None
        or (present.shape, present.dtype) != (value.shape, value.dtype)
        or 0 in models.local(present).stride()
        or present.is_inference()
    ):
        module._buffers[name] = value.clone()
    else:
        models.local(present).detach().copy_(models.local(value))
