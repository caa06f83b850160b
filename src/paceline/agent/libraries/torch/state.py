"""What goes into a snapshot, and whether a stored one still suits the script."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from .ranks import world_size

Shapes = dict[str, str]
"""For each parameter and optimiser, what must be the same for a snapshot to be loaded."""

_WRAPPERS = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}


class State(NamedTuple):
    """Each field is any nest of tensors and of what can be pickled."""

    weights: Any
    """They must be finite. When loaded they are views of the snapshot, to be copied from."""
    optimizer: Any
    """Like the weights, it is the same on all ranks, unless the state is sharded."""
    own: Any
    """What differs by rank: buffers, random states, counters."""


class ModelState(NamedTuple):
    weights: dict[str, Any]
    buffers: dict[str, Any]


def unwrap(model: Any) -> Any:
    """A model's names must not depend on whether it is wrapped, which may vary by world size."""
    while type(model).__name__ in _WRAPPERS:
        model = getattr(model, _WRAPPERS[type(model).__name__])
    return model


def parameter_names(model: torch.nn.Module) -> set[str]:
    return {name for name, _ in model.named_parameters(remove_duplicate=False)}


def split(state_dict: Mapping[str, Any], parameters: Collection[str]) -> ModelState:
    state = ModelState({}, {})
    for name, value in state_dict.items():
        if name in parameters:
            state.weights[name] = value
        else:
            state.buffers[name] = value
    return state


def is_replicated(model: Any) -> bool:
    """Whether DDP keeps all of this model the same on every rank, or there is only one."""
    if world_size() == 1:
        return True
    if type(model).__name__ == "OptimizedModule":
        model = model._orig_mod
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return False
    spans_all_ranks = model.process_group.size() == world_size()
    return spans_all_ranks and not model.parameters_to_ignore


def obstacle(model: torch.nn.Module, *optimizers: object) -> str:
    """Why a raw copy cannot hold their state. Empty if it can."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return "they cover FSDP only in its version 2"
    if any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers):
        return "ZeroRedundancyOptimizer gathers its state on one rank"
    if any(x.device.type not in ("cpu", "cuda") for x in model.parameters()):
        return "they cover only CPUs and CUDA"
    return ""


def shapes(model: torch.nn.Module) -> Shapes:
    found = {}
    for name, parameter in model.named_parameters():
        if not isinstance(parameter, torch.nn.parameter.UninitializedParameter):
            found[name] = str(list(parameter.shape))
    return found


def optimizer_shapes(optimizers: Iterable[Any]) -> Shapes:
    found = {}
    for number, optimizer in enumerate(optimizers, 1):
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        found[f"optimiser {number}"] = f"{type(optimizer).__name__} with groups of {sizes}"
    return found


def difference(stored: Shapes, present: Shapes) -> str:
    """The first, in words. Empty if there is none."""
    for name in {**present, **stored}:
        was, now = stored.get(name, "absent"), present.get(name, "absent")
        if was != now:
            return f"{name} was {was}, and is now {now}"
    return ""
