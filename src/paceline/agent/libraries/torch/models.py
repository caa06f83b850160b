"""What a model and its optimisers consist of, by names that do not depend on their wrappers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ...state.interface import Shapes
from .ranks import world_size

_WRAPPERS = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_INNER_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


def unwrap(model: Any) -> Any:
    """Whether a model is wrapped may vary with the number of ranks."""
    while type(model).__name__ in _WRAPPERS:
        model = getattr(model, _WRAPPERS[type(model).__name__])
    return model


def unwrap_optimizer(optimizer: Any) -> Any:
    while type(optimizer).__name__ in ("AcceleratedOptimizer", "DeepSpeedOptimizerWrapper"):
        optimizer = optimizer.optimizer
    return getattr(optimizer, "_optimizer", optimizer)  # Fabric's


def plain_name(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _INNER_WRAPPERS)


class Inventory:
    """One walk through a model, for all who need it at one moment. What is tied comes once."""

    def __init__(self, model: Any) -> None:
        self.modules: dict[str, Any] = {}
        """By the prefix of their names."""
        self.parameters: dict[str, Any] = {}
        """Those of FSDP 2 are its shards, also after an evaluation."""
        seen, stack = set(), [("", model)]
        while stack:
            prefix, module = stack.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            self.modules[prefix] = module
            if type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
                module.reshard()
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    self.parameters[prefix + name] = parameter
            for name, child in reversed(module._modules.items()):
                stack.append((prefix if name in _INNER_WRAPPERS else f"{prefix}{name}.", child))


def parameters(model: Any) -> dict[str, Any]:
    return Inventory(model).parameters


def local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def is_replicated(model: Any) -> bool:
    """False where DDP is known to leave some of the model to each rank."""
    if type(model).__name__ == "OptimizedModule":
        model = model._orig_mod
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return True
    return model.process_group.size() == world_size() and not model.parameters_to_ignore


def unsupported_reason(model: torch.nn.Module, *optimizers: object) -> str:
    """Why a raw copy cannot hold their state. Empty if it can."""
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        return "they cover FSDP only in its version 2"
    if any(type(unwrap_optimizer(x)).__name__ == "ZeroRedundancyOptimizer" for x in optimizers):
        return "ZeroRedundancyOptimizer gathers its state on one rank"
    if any(x.device.type not in ("cpu", "cuda") for x in model.parameters()):
        return "they cover only CPUs and CUDA"
    return ""


def shapes(model: torch.nn.Module) -> Shapes:
    return {
        name: str(list(getattr(parameter, "ds_shape", parameter.shape)))
        for name, parameter in parameters(model).items()
        if not isinstance(parameter, torch.nn.parameter.UninitializedParameter)
    }


def optimizer_shapes(optimizers: Iterable[Any]) -> Shapes:
    found = {}
    for number, optimizer in enumerate(optimizers, 1):
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        found[f"optimiser {number}"] = f"{type(optimizer).__name__} with groups of {sizes}"
    return found
