"""Follows backward passes and optimiser steps: for witnesses, and for pending gradients."""

from __future__ import annotations

import functools
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any, Callable

import torch
from torch.optim import optimizer as optimizers_module

from ...formats.origin import Witness
from ..wrapping import wrap
from . import sampling
from .inspection import MOST_PASSES, Inspection, settings_of

_cuda: Any = torch.cuda

_MOST_LOSSES, _MOST_TENSORS, _BATCH_SAMPLE = 8, 64, 2048

_listeners: list[StepWatch] = []


def _run_backward(real: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Every loop's loss passes through here, whatever library calls `backward`."""
    if not (_listeners and kwargs.get("accumulate_grad")):
        return real(outputs, *args, **kwargs)
    for listener in _listeners:
        listener.before_backward(outputs)
    result = real(outputs, *args, **kwargs)
    for listener in _listeners:
        listener.after_backward()
    return result


wrap(torch.autograd, _run_backward, "_engine_run_backward")


class _Gradients:
    """Whether what one optimiser's parameters hold between two steps goes into its next update."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self.carries: bool | None = None
        self.has_stepped_last = True
        self._probes: list[Any] = []
        self._left: list[tuple[Any, int]] = []
        self._has_been_cleared = True

    def exist(self) -> bool:
        return any(probe.grad is not None for probe in self._find_probes())

    def between_steps(self) -> None:
        self._probes = [x for x in self._find_probes() if x.grad is not None]
        self._has_been_cleared = not self._probes
        self.note()

    def note(self) -> None:
        if not self._has_been_cleared:
            self._left = [(id(x.grad), getattr(x.grad, "_version", 0)) for x in self._probes]

    def before_backward(self) -> None:
        self.has_stepped_last = False
        if not self._has_been_cleared:
            left = self._left
            self.note()
            if left != self._left:
                self._has_been_cleared, self.carries = True, bool(self.carries)

    def after_step(self) -> None:
        if not (self._has_been_cleared or self.has_stepped_last):
            self.carries = True
        self._has_been_cleared = self.has_stepped_last = True

    def _find_probes(self) -> list[Any]:
        groups = (group["params"] for group in getattr(self.optimizer, "param_groups", ()))
        return [x for group in groups for x in sampling.spread(group, 8)]


class StepWatch:
    def __init__(self, before_the_update: Callable[[], list[Callable[[], None]]]) -> None:
        """`before_the_update` gives what must then be called."""
        self.has_seen_a_step = False
        self.inspection: Inspection | None = None
        self.opening: TorchPendingWitness | None = None
        """Of a step up to its latest backward pass, which is as far as a survivor gets."""
        self.passes = 0
        """How many backward passes that covers."""
        self.passes_in_a_step = 1
        """The most that an inspection found. An opening with fewer does not prove the step."""
        self.opened_at = 0.0
        """When that step had its first batch, or else its loss."""
        self._awaits_an_opening = False
        self._before_the_update = before_the_update
        self._gradients: dict[int, _Gradients] = {}
        self._backward_came_last = False
        self._is_watching = False
        self._losses: list[torch.Tensor] = []
        self._batch: list[torch.Tensor] = []
        self._samples: int | None = None
        self._hooks = [
            optimizers_module.register_optimizer_step_pre_hook(self._before_step),
            optimizers_module.register_optimizer_step_post_hook(self._after_step),
        ]
        _listeners.append(self)

    def follow(self, optimizers: Sequence[Any]) -> None:
        if self._gradients.keys() != set(map(id, optimizers)):
            self._gradients = {id(optimizer): _Gradients(optimizer) for optimizer in optimizers}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        _listeners[:] = [listener for listener in _listeners if listener is not self]

    def between_steps(self) -> None:
        for gradients in self._gradients.values():
            gradients.between_steps()

    def has_pending_gradients(self, have_weights_moved: Callable[[], bool]) -> bool:
        """A compiled optimiser runs no hook, so its step shows only in the weights."""
        if not (self._backward_came_last and any(x.exist() for x in self._gradients.values())):
            return False
        return self.has_seen_a_step or not have_weights_moved()

    def carriers(self) -> list[Any]:
        """The optimisers whose gradients are state, as when one of two steps less often."""
        return [
            gradients.optimizer
            for gradients in self._gradients.values()
            if gradients.carries or (gradients.carries is None and not gradients.has_stepped_last)
        ]

    def carry(self, optimizer: Any) -> None:
        self._gradients[id(optimizer)].carries = True

    def before_backward(self, outputs: Any) -> None:
        self._backward_came_last = True
        for gradients in self._gradients.values():
            gradients.before_backward()
        if (self._is_watching or self._awaits_an_opening) and len(self._losses) < _MOST_LOSSES:
            losses = [x for x in outputs if isinstance(x, torch.Tensor) and x.numel() == 1]
            self._losses += sampling.of(losses, _MOST_LOSSES)
        if self._awaits_an_opening:
            self._end_the_opening()
            self._awaits_an_opening = self.passes < MOST_PASSES

    def after_backward(self) -> None:
        for gradients in self._gradients.values():
            gradients.note()
        if self.inspection:
            self.inspection.after_backward()

    def begin_witness(self) -> None:
        self._is_watching = False
        self.begin_an_opening()
        self._is_watching = True

    def begin_an_opening(self) -> None:
        if not self._is_watching:
            self._awaits_an_opening, self.opening, self.opened_at = True, None, 0.0
            self._losses, self._batch, self._samples, self.passes = [], [], None, 0

    def note_batch(self, batch: object, samples: int | None) -> None:
        if (self._is_watching or self._awaits_an_opening) and len(self._batch) < _MOST_TENSORS:
            self.opened_at = self.opened_at or time.perf_counter()
            tensors = [x for _, x in zip(range(_MOST_TENSORS), _tensors(batch, depth=4))]
            self._batch += sampling.of(tensors, _MOST_TENSORS, _BATCH_SAMPLE)
            if samples is not None:
                self._samples = hash((self._samples or 0, samples)) & 0xFFFFFFFF

    def end_witness(self, weights: list[torch.Tensor]) -> TorchPendingWitness:
        self._is_watching = False
        return TorchPendingWitness(self._batch, self._samples, self._losses[:_MOST_LOSSES], weights)

    def _end_the_opening(self) -> None:
        if _cuda.is_initialized() and _cuda.is_current_stream_capturing():
            return
        self.opened_at, samples = self.opened_at or time.perf_counter(), self._samples
        if not self._batch and has_loader_processes():  # no trainer has shown the batch
            samples = 0
        settings = settings_of([x.optimizer for x in self._gradients.values()])
        self.opening = TorchPendingWitness(self._batch, samples, self._losses, [], settings)
        self.passes += 1

    def _before_step(self, _: object, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """Lightning runs forward and backward in a closure, and the update comes after those."""
        if torch.compiler.is_compiling() or not (calls := self._before_the_update()):
            return None

        def hold_back() -> None:
            for call in calls:
                call()

        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": _followed_by(kwargs["closure"], hold_back)}
        if len(args) == 2 and isinstance(args[1], (FunctionType, MethodType, functools.partial)):
            return (args[0], _followed_by(args[1], hold_back)), kwargs
        hold_back()
        return None

    def _after_step(self, optimizer: Any, *_: object) -> None:
        """Not before it, since Lightning runs backward inside the step."""
        if not torch.compiler.is_compiling() and id(optimizer) in self._gradients:
            self.has_seen_a_step, self._backward_came_last = True, False
            self._gradients[id(optimizer)].after_step()
            if self.inspection:
                self.inspection.after_the_update()


class TorchPendingWitness:
    """Its numbers are on their way from the device, and the CPU does not wait for them."""

    def __init__(
        self,
        batch: list[torch.Tensor],
        samples: int | None,
        losses: list[torch.Tensor],
        weights: list[torch.Tensor],
        settings: int | None = None,
    ) -> None:
        self._samples, self._settings = samples, settings
        self._batch, self._losses, self._weights = map(sampling.to_host, (batch, losses, weights))
        gpus = {tensor.device for tensor in (*batch, *losses, *weights) if tensor.is_cuda}
        self._events: list[Any] = [_cuda.current_stream(gpu).record_event() for gpu in gpus]

    def is_ready(self) -> bool:
        return all(event.query() for event in self._events)

    def result(self) -> Witness:
        for event in self._events:
            event.synchronize()
        losses, weights = sampling.numbers(self._losses), sampling.numbers(self._weights)
        if not all(map(math.isfinite, (*losses, *weights))):
            return Witness()
        return Witness(sampling.digest(self._batch), self._samples, losses, weights, self._settings)


def has_loader_processes() -> bool:
    loaders = sys.modules.get("multiprocessing")
    return bool(loaders and any(child.daemon for child in loaders.active_children()))


def _followed_by(closure: Callable[..., Any], then: Callable[[], None]) -> Callable[..., Any]:
    def both(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        then()
        return loss

    return both


def _tensors(batch: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif depth and isinstance(batch, (Mapping, list, tuple)):
        items = list(batch.values()) if isinstance(batch, Mapping) else batch
        for item in items[:_MOST_TENSORS]:
            yield from _tensors(item, depth - 1)
