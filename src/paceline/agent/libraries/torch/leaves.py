"""What the search for state must know of torch."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Callable

import torch
from torch.utils import data

from ...state.search.kinds import HOOKS
from . import models, sampling
from .models import local

_WHOLE, _BUDGET, _SAMPLE = 4096, 1 << 18, 32
"""Small tensors are compared whole, up to a budget of values. Of the rest, a sample is."""
_LARGEST_FROZEN = 1 << 22
_STATEFUL = (torch.nn.Module, torch.optim.Optimizer, data.Dataset, data.Sampler, data.DataLoader)
_WRAPPERS = {"DistributedDataParallel", "OptimizedModule"}
_MODULES_OWN = frozenset(
    name
    for name in vars(torch.nn.Module())
    if name == "_compiled_call_impl" or ("hook" in name and f".{name}" not in HOOKS)
) | {  # ZeRO 3 follows each pass with these
    *("applied_pre_backward_ref_cnt", "ds_grads_remaining", "ds_recompute_parameters"),
    *("ds_inflight_param_registry", "_external_params", "_original_parameters"),
    *("pre_bwd_fn", "post_bwd_fn"),
}
_OPTIMIZERS_OWN = frozenset(
    f"_optimizer_{call}_{moment}_hooks"
    for call in ("step", "state_dict", "load_state_dict")
    for moment in ("pre", "post")
) | {"step", "_opt_called", "_warned_capturable_if_run_uncaptured"}


class TorchLeaves:
    def __init__(self) -> None:
        self._views: dict[int, set[str]] = {}
        """By the id of a module: the attributes that FSDP 1 points at its flat parameter."""

    def is_array(self, value: object) -> bool:
        return issubclass(type(value), torch.Tensor)

    def watch(self, arrays: Sequence[Any]) -> TensorWatch:
        return TensorWatch(arrays)

    def address(self, array: Any) -> object:
        """The same for two tensors that are one view of the same memory. None if it has none."""
        if not (sampling.is_plain(array) and array.numel()):
            return None
        return array.data_ptr(), array.shape, array.stride(), array.dtype

    def views_of(self, arrays: Mapping[str, Any]) -> Callable[[Any], str | None]:
        @functools.cache
        def by_start() -> dict[int, str]:
            return {
                x.data_ptr(): name
                for name, x in arrays.items()
                if type(x) in sampling.PLAIN and not x.is_sparse
            }

        def viewed(array: Any) -> str | None:
            address = self.address(array)
            name = by_start().get(array.data_ptr()) if address else None
            return name if name and self.address(arrays[name]) == address else None

        return viewed

    def share(self, array: Any, other: Any) -> None:
        if self.address(array) != self.address(other):
            array.data = other.data

    def store(self, array: Any, frozen: bool) -> Any:
        tensor = local(array)
        is_there = sampling.is_plain(tensor) and (
            tensor.untyped_storage().size() or not tensor.numel()
        )
        if not (is_there or (type(tensor) is torch.Tensor and tensor.is_sparse)):
            return None
        values = models.lasting(array)
        if frozen:
            if tensor.numel() > _LARGEST_FROZEN:
                return None
            array = values = values.detach().clone()
        return values, isinstance(array, torch.nn.Parameter), array.requires_grad and array.is_leaf

    def load(self, stored: Any, present: Any) -> Any:
        tensor, is_a_parameter, requires_grad = stored
        if not is_a_parameter:
            return tensor.detach().clone().requires_grad_(requires_grad)
        if isinstance(present, torch.nn.Parameter):
            self.put_back(present, stored)
            return present.requires_grad_(requires_grad)
        return torch.nn.Parameter(tensor.detach().clone(), requires_grad)

    def put_back(self, array: Any, stored: Any) -> None:
        array, tensor = models.lasting(array), stored[0]
        with torch.inference_mode() if array.is_inference() else torch.no_grad():
            if (array.shape, array.dtype) != (tensor.shape, tensor.dtype):
                array.data = tensor.to(array.device, copy=True)
            elif 0 not in local(array).stride() or array.numel() < 2:  # else it is another's view
                local(array).copy_(local(tensor))

    def is_stateful(self, value: object) -> bool:
        return issubclass(type(value), _STATEFUL)

    def is_data(self, value: object) -> bool:
        return issubclass(type(value), (data.Dataset, data.DataLoader))

    def skipped(self, value: object) -> Collection[str]:
        """A wrapper is asked about before the modules inside it."""
        if models.is_fsdp_1(value) and (handle := vars(value).get("_handle")):
            for view in (*handle.flat_param._param_infos, *handle.flat_param._shared_param_infos):
                self._views.setdefault(id(view.module), set()).add(view.param_name)
        if (
            type(value).__name__ in _WRAPPERS
            or models.is_fsdp_1(value)
            or models.is_an_engine(value)
        ):
            return _AllButTheModule(value)
        skipped = _skipped(type(value))  # type: ignore[arg-type]
        return {*skipped, *self._views[id(value)]} if id(value) in self._views else skipped


class _AllButTheModule(Collection[str]):
    """The attributes of a wrapper, which gets more of them as it runs."""

    def __init__(self, wrapper: object) -> None:
        self._attributes = vars(wrapper)

    def __contains__(self, name: object) -> bool:
        return name != "_modules"

    def __iter__(self) -> Iterator[str]:
        return iter(self._attributes.keys() - {"_modules"})

    def __len__(self) -> int:
        return len(self._attributes) - 1


@functools.cache
def _skipped(kind: type) -> Collection[str]:
    if issubclass(kind, torch.nn.Module):
        return _MODULES_OWN
    if issubclass(kind, data.DataLoader):
        return ("_iterator", "next_iter_state", "_initial_iter_for_state_dict")
    return _OPTIMIZERS_OWN if issubclass(kind, torch.optim.Optimizer) else ()


class TensorWatch:
    """A write through `.data` does not raise a tensor's version, so its values are sampled too."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        self._changed: set[int] = set()
        self._tensors = dict(enumerate(tensors))
        self._counts, budget = {}, _BUDGET
        for number, tensor in self._tensors.items():
            size = local(tensor).numel() if sampling.is_plain(local(tensor)) else 0
            is_whole = size <= min(_WHOLE, budget)
            self._counts[number] = size if is_whole else _SAMPLE
            budget -= size if is_whole else 0
        self._versions = {number: _version(x) for number, x in self._tensors.items()}
        self._look()
        self._values = {number: view.clone() for number, view in self._views.items()}
        self._group()

    def changed(self) -> Collection[int]:
        versions = self._versions
        moved = [number for number, x in self._tensors.items() if _version(x) != versions[number]]
        is_stale = self._addresses != self._read_addresses()
        if is_stale:  # `.data` has been replaced
            self._look()
        if is_stale or not all(map(_are_equal, sampling.gather(self._views.values()), self._all)):
            views = self._views.items()
            moved += [
                n for n, x in views if n in self._values and not _are_equal(x, self._values[n])
            ]
        if moved or is_stale:
            self._forget(moved)
        return sorted(self._changed)

    def mark(self, number: int) -> None:
        self._versions[number] = -1

    def _forget(self, numbers: Sequence[int]) -> None:
        self._changed.update(numbers)
        for number in numbers:
            self._tensors.pop(number, None)
        self._look()
        self._values = {n: self._values.get(n, x.clone()) for n, x in self._views.items()}
        self._group()

    def _look(self) -> None:
        views = ((n, sampling.view_of(x, self._counts[n] or 1)) for n, x in self._tensors.items())
        self._views = {number: view for number, view in views if view is not None}
        self._addresses = self._read_addresses()

    def _read_addresses(self) -> list[int]:
        tensors = map(local, map(self._tensors.__getitem__, self._views))
        return list(map(torch.Tensor.data_ptr, tensors))

    def _group(self) -> None:
        self._all = sampling.gather(self._values.values())


def _version(tensor: Any) -> int:
    """A shard's rises as FSDP uses it, and a tensor from inference mode has none."""
    return tensor._version if type(tensor) in sampling.PLAIN and not tensor.is_inference() else 0


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    """By their bytes, so that a NaN equals itself."""
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    as_bytes = (
        x.clone(memory_format=torch.contiguous_format).view(torch.uint8) for x in (first, second)
    )
    return torch.equal(*as_bytes)
