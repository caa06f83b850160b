"""What a model and its optimisers consist of, by names that do not depend on their wrappers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import torch

from ...state.interface import Shapes
from .ranks import world_size

_WRAPPERS = {"DistributedDataParallel": "module", "OptimizedModule": "_orig_mod"}
_INNER_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module")


@functools.cache
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def is_a(value: object, name: str) -> bool:
    """By name, since the script may not have imported the class."""
    return name in _class_names(type(value))  # type: ignore[arg-type]


def is_an_engine(model: object) -> bool:
    return is_a(model, "DeepSpeedEngine")


def is_fsdp_1(module: object) -> bool:
    return is_a(module, "FullyShardedDataParallel")


def with_its_shards(model: Any, wrapped: Any) -> Any:
    """Of the two that a trainer has, the one through which all of the state can be reached."""
    return wrapped if is_an_engine(wrapped) or is_fsdp_1(unwrap(wrapped)) else model


def unwrap(model: Any) -> Any:
    """Whether a model is wrapped may vary with the number of ranks."""
    while type(model).__name__ in _WRAPPERS or is_an_engine(model):
        model = getattr(model, _WRAPPERS.get(type(model).__name__, "module"))
    return model


def unwrap_optimizer(optimizer: Any) -> Any:
    while type(optimizer).__name__ in ("AcceleratedOptimizer", "DeepSpeedOptimizerWrapper"):
        optimizer = optimizer.optimizer
    optimizer = getattr(optimizer, "_optimizer", optimizer)  # Fabric's
    return optimizer.optimizer if is_a(optimizer, "DeepSpeedOptimizer") else optimizer


def local_optimizer(optimizer: Any) -> Any:
    """The one that holds this rank's moments."""
    is_divided = is_a(optimizer, "ZeroRedundancyOptimizer")
    return getattr(optimizer, "optim", None) if is_divided else optimizer


def optimized_by(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def plain_name(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _INNER_WRAPPERS)


class Inventory:
    """One walk through a model, for all who need it at one moment. What is tied comes once."""

    def __init__(self, model: Any) -> None:
        self.modules: dict[str, Any] = {}
        """By the prefix of their names."""
        self.parameters: dict[str, Any] = {}
        """Those of FSDP are its shards, also after an evaluation."""
        self.handles: list[Any] = []
        """FSDP 1 has one for each flat parameter."""
        seen, stack = set(), [("", model)]
        while stack:
            prefix, module = stack.pop()
            if module is None or id(module) in seen:
                continue
            seen.add(id(module))
            self.modules[prefix] = module
            if type(module).__name__.startswith("FSDP") and hasattr(module, "reshard"):
                module.reshard()
            elif is_fsdp_1(module) and module._handle:
                self.handles.append(module._handle)
                _show_the_shard(module._handle)
            for name, parameter in module._parameters.items():
                if parameter is not None and id(parameter) not in seen:
                    seen.add(id(parameter))
                    self.parameters[prefix + name] = parameter
            for name, child in reversed(module._modules.items()):
                stack.append((prefix if name in _INNER_WRAPPERS else f"{prefix}{name}.", child))


def _show_the_shard(handle: Any) -> None:
    flat = handle.flat_param
    shard = getattr(flat, "_local_shard", flat)  # it has none before its first use
    if handle._skipped_use_sharded_views or shard.data_ptr() != flat.data_ptr():
        handle._use_sharded_flat_param()


def parameters(model: Any) -> dict[str, Any]:
    return Inventory(model).parameters


def lasting(tensor: Any) -> Any:
    """Under ZeRO 3 a parameter is mostly empty, and this rank's values lie beside it."""
    shard = getattr(tensor, "ds_tensor", None)
    if shard is None:
        return tensor
    return shard.new_empty(0) if shard.final_location == "nvme" else shard


def local(tensor: Any) -> Any:
    """The values that this rank holds."""
    return getattr(tensor, "_local_tensor", lasting(tensor))


def is_replicated(model: Any) -> bool:
    """False where DDP is known to leave some of the model to each rank."""
    if type(model).__name__ == "OptimizedModule":
        model = model._orig_mod
    if not isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return True
    return model.process_group.size() == world_size() and not model.parameters_to_ignore


def state_of_a_communication_hook(model: Any) -> str:
    """Its class, if it has any. PowerSGD's is by DDP's buckets, which a new process orders anew."""
    hooks = vars(getattr(model, "_orig_mod", model)).get("_comm_hooks", ())
    stateless = ("NoneType", "ProcessGroup", "ReferenceType", "_AllreduceUpcastHookState")
    return next((type(x).__name__ for _, x in hooks if type(x).__name__ not in stateless), "")


def shapes(model: torch.nn.Module) -> Shapes:
    """Of whole parameters, so that they do not depend on the number of ranks."""
    inventory, whole = Inventory(model), {}
    for flat in (handle.flat_param for handle in inventory.handles):
        whole[id(flat)] = flat._unpadded_unsharded_size
        whole.update(zip(map(id, flat._params or ()), flat._shapes))
    return {
        name: str(list(whole.get(id(parameter), getattr(parameter, "ds_shape", parameter.shape))))
        for name, parameter in inventory.parameters.items()
        if not isinstance(parameter, torch.nn.parameter.UninitializedParameter)
    }


def optimizer_shapes(optimizers: Iterable[Any]) -> Shapes:
    found = {}
    for number, optimizer in enumerate(optimizers, 1):
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        found[f"optimiser {number}"] = f"{type(optimizer).__name__} with groups of {sizes}"
    return found
