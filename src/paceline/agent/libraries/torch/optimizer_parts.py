"""The optimisers' share of a snapshot: their groups, their moments and any gradients."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch

from ...state.interface import Captured, Restoring
from . import cpu_adam, loading, models
from .arrays import TorchArrays
from .models import optimized_by
from .schedule import Schedule, without_parameters


class Moments:
    name = "moments"
    is_in_checkpoints = True

    def __init__(self, arrays: TorchArrays) -> None:
        self._arrays = arrays

    def capture(self) -> Captured:
        names = {id(x): name for name, x in self._arrays.inventory().parameters.items()}
        sharding, states, own = self._arrays.sharding, [], []
        carriers = [] if sharding.keeps_its_own_gradients else self._arrays.steps.carriers()
        with sharding.with_its_parameters():
            for optimizer in self._arrays.optimizers:
                groups = [[names.get(id(x)) for x in g["params"]] for g in optimizer.param_groups]
                carrying = optimized_by(optimizer) if optimizer in carriers else []
                own.append({"groups": groups, "gradients": [x.grad for x in carrying]})
                states.append(_state_of(models.local_optimizer(optimizer)))
        return Captured(replicated=states, own=own)

    def restore(self, saved: Captured, how: Restoring) -> None:
        found, optimizers = self._arrays.inventory().parameters, self._arrays.optimizers
        if len(optimizers) != len(saved.replicated):
            raise ValueError(f"there were {len(saved.replicated)} optimisers")
        self._arrays.steps.follow(optimizers)
        with self._arrays.sharding.with_its_parameters():
            for optimizer, stored, own in zip(optimizers, saved.replicated, saved.own):
                has_groups = own["groups"] is not None
                if has_groups:
                    _regroup(optimizer, own["groups"], found)
                _load(models.local_optimizer(optimizer), stored, has_strides=has_groups)
                for parameter, gradient in zip(optimized_by(optimizer), own["gradients"]):
                    parameter.grad = gradient
                    self._arrays.steps.carry(optimizer)


class Others:
    """Anything with `state_dict` and `load_state_dict`, such as a gradient scaler."""

    name = "others"
    is_in_checkpoints = False

    def __init__(self, objects: Callable[[], dict[str, Any]]) -> None:
        self._objects = objects

    def capture(self) -> Captured:
        return Captured(
            own={k: x.state_dict() for k, x in self._objects().items() if x is not None}
        )

    def restore(self, saved: Captured, how: Restoring) -> None:
        for name, other in self._objects().items():
            if other is not None and saved.own.get(name) is not None:
                other.load_state_dict(saved.own[name])


@contextlib.contextmanager
def in_place(optimizers: Sequence[Any]) -> Iterator[None]:
    """What is loaded meanwhile goes into the tensors that were there. A CUDA graph holds those."""

    def holders() -> Iterator[tuple[object, Any]]:
        for number, optimizer in enumerate(optimizers):
            for at, group in enumerate(optimizer.param_groups):
                yield (number, "group", at), group
            for key, state in optimizer.state.items():
                if isinstance(state, dict):
                    yield (number, "state", id(key)), state

    before = {place: dict(holder) for place, holder in holders()}
    yield
    for place, holder in holders():
        for name, old in before.get(place, {}).items():
            new = holder.get(name)
            are_plain = type(old) is type(new) is torch.Tensor and old.is_cuda
            if are_plain and (old.shape, old.dtype) == (new.shape, new.dtype):
                old.detach().copy_(new)
                holder[name] = old


def upgraded(optimizers: Sequence[Any], schedulers: Sequence[Any]) -> dict[str, Captured]:
    """The parts of these `state_dict`s, as format 1 held them."""
    own: Any = [{"groups": None, "gradients": []}] * len(optimizers)
    schedule = {
        "groups": [[without_parameters(group) for group in x["param_groups"]] for x in optimizers],
        "schedulers": [("", state) for state in schedulers],
    }
    return {Moments.name: Captured(None, optimizers, own), Schedule.name: Captured(own=schedule)}


def _regroup(optimizer: Any, groups: list[list[str | None]], found: dict[str, Any]) -> None:
    """The script may have added groups or parameters as it trained."""
    known = {id(parameter) for parameter in found.values()}
    outside = [x for x in optimized_by(optimizer) if id(x) not in known]
    if len(outside) != sum(name is None for group in groups for name in group):
        raise ValueError("the optimiser has other parameters outside the model")
    wanted = [[outside.pop(0) if name is None else found[name] for name in x] for x in groups]
    for at, parameters in enumerate(wanted):
        if at == len(optimizer.param_groups):
            optimizer.param_groups.append({**optimizer.defaults, "params": []})
        optimizer.param_groups[at]["params"][:] = parameters
    del optimizer.param_groups[len(wanted) :]


def _by_number(optimizer: Any, state_dict: dict[str, Any]) -> dict[Any, Any]:
    parameters = optimized_by(optimizer)
    numbers = [number for group in state_dict["param_groups"] for number in group["params"]]
    if len(numbers) != len(parameters):
        raise ValueError(f"the optimiser had {len(numbers)} parameters")
    return dict(zip(numbers, parameters))


def _is_torchs(optimizer: Any, method: str) -> bool:
    return getattr(type(optimizer), method) is getattr(torch.optim.Optimizer, method)


def _state_of(optimizer: Any) -> Any:
    """A moment that is like its parameter returns straight to that one's device."""
    found = optimizer.state_dict()
    if _is_torchs(optimizer, "state_dict") and _is_torchs(optimizer, "load_state_dict"):
        wrapped: dict[int, loading.Uncopied] = {}  # so that two names for one tensor stay that
        for number, parameter in _by_number(optimizer, found).items():
            if type(state := found["state"].get(number)) is dict:
                alike = {k: x for k, x in state.items() if loading.is_like(x, parameter)}
                found["state"][number] = state | {
                    k: wrapped.setdefault(id(x), loading.Uncopied(x)) for k, x in alike.items()
                }
    return found


def _load(optimizer: Any, stored: dict[str, Any], has_strides: bool) -> None:
    if not _is_torchs(optimizer, "load_state_dict"):
        optimizer.load_state_dict(stored)
        return
    # torch's own load would round float32 moments to the type of half-precision weights.
    by_number = _by_number(optimizer, stored)
    pairs: dict[int, tuple[Any, Any]] = {}
    optimizer.state.clear()
    for key, state in stored["state"].items():
        parameter = by_number.get(key, key)
        optimizer.state[parameter] = state
        for name, value in state.items() if key in by_number else ():
            is_plain = type(value) is torch.Tensor
            lacks_strides = is_plain and not has_strides and value.ndim
            if type(value) is loading.Uncopied or (
                lacks_strides and value.shape == parameter.shape
            ):
                # A script may move its model to the GPU later, and its moments would not follow.
                device = None if parameter.is_cuda else value.device
                room = torch.empty_like(parameter, dtype=value.dtype, device=device)
                state[name] = pairs.setdefault(id(value), (room, value))[0]
            elif is_plain and value.is_cuda and parameter.is_cuda:  # a model may span several GPUs
                state[name] = value.to(parameter.device)
    loading.copy_all(pairs.values())
    if hasattr(optimizer, "ds_opt_adam"):
        cpu_adam.catch_up(optimizer)
