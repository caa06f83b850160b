"""Lets a step run as usual, and keeps it from changing the weights, the moments and the buffers.

A gradient scaler skips a step in the same way. So the schedule, the count of steps and the place in
the data go on as they would have, under any loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import optimizer as optimizers_module

from . import models, sampling


def _sample(model: Any) -> int:
    trained = [x for x in models.parameters(model).values() if x.requires_grad]
    return sampling.digest(sampling.of(trained, most=64))


class SkippedUpdate:
    def __init__(self, model: Any, optimizers: Sequence[Any]) -> None:
        self._optimizers = [*optimizers, *filter(None, map(models.local_optimizer, optimizers))]
        self._buffers = [
            (module, name, buffer.clone())
            for module in models.Inventory(model).modules.values()
            for name, buffer in module._buffers.items()
            if sampling.is_plain(buffer)
        ]
        self._model, self._before = model, _sample(model)
        self._hidden: list[tuple[Any, Any]] = []
        self._hook = optimizers_module.register_optimizer_step_post_hook(self._show_the_gradients)

    def before_the_update(self) -> None:
        """An optimiser passes over a parameter that has no gradient."""
        for parameter in (x for y in self._optimizers for x in models.optimized_by(y)):
            if parameter.grad is not None:
                self._hidden.append((parameter, parameter.grad))
                parameter.grad = None

    def end(self) -> bool:
        """Return whether the weights are as they were."""
        self._hook.remove()
        for module, name, before in self._buffers:
            now = module._buffers.get(name)
            if now is not None and now.shape == before.shape and 0 not in now.stride():
                with torch.inference_mode(now.is_inference()):
                    now.detach().copy_(before)
        return _sample(self._model) == self._before

    def _show_the_gradients(self, *_: object) -> None:
        """DeepSpeed, for one, fills the same tensors again."""
        while self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient
