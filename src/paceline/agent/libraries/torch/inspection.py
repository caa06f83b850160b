"""Watches one step closely, to learn whether a survivor's state could be taken in such steps."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch

from ...state.interface import Conduct
from ..wrapping import wrap
from . import gpu_copy, sampling

MOST_PASSES = 8
"""Of backward passes, in a witness."""
_SAMPLED = 256


class Inspection:
    """It reads all weights twice, and waits for the device, so it is made ever more rarely."""

    def __init__(self, weights: Sequence[Any], optimizers: Sequence[Any]) -> None:
        self.passes = 0
        self._weights, self._optimizers = weights, optimizers
        self._sums = self._sum_up()
        self._is_still: bool | None = None
        self._is_plain = all(type(x).__module__.startswith("torch.optim.") for x in optimizers)
        self._is_plain &= not any(map(_has_a_hook_on_its_gradient, weights))
        self._settings: int | None = None
        self._gradients: int | None = None
        self._updated: int | None = None
        self._patches = contextlib.ExitStack()
        for owner, name in _torchs_ways_to_scale():
            if real := getattr(owner, name, None):
                self._patches.callback(setattr, owner, name, real)
                wrap(owner, self._by_torch, name)

    def after_backward(self) -> None:
        self.passes += 1
        self._is_plain &= self.passes <= MOST_PASSES
        if self._settings is None:
            self._settings = settings_of(self._optimizers)
        self._gradients = self._sample_gradients()

    def before_the_update(self) -> None:
        if self._is_still is None:
            self._is_still = self._sums == self._sum_up()
        self._check_the_gradients()
        self._is_plain &= self._settings == settings_of(self._optimizers)

    def after_the_update(self) -> None:
        self._updated = self._sample(self._weights)

    def end(self) -> Conduct | None:
        """None if no update was seen, as when a gradient scaler has skipped it."""
        self._patches.close()
        if self._is_still is None:
            return None
        if not self._is_still:
            return Conduct.RESTLESS
        is_plain = self._is_plain and self._updated == self._sample(self._weights)
        return Conduct.PLAIN if is_plain else Conduct.OWN_UPDATE

    def _by_torch(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._check_the_gradients()
        result = real(*args, **kwargs)
        self._gradients = self._sample_gradients()
        return result

    def _check_the_gradients(self) -> None:
        self._is_plain &= self._gradients == self._sample_gradients()

    def _sample_gradients(self) -> int:
        return self._sample([x.grad for x in self._weights if x.grad is not None])

    @staticmethod
    def _sample(tensors: Sequence[Any]) -> int:
        return sampling.digest(sampling.of(tensors, _SAMPLED))

    def _sum_up(self) -> int:
        plain = filter(sampling.is_plain, self._weights)
        return sampling.digest(sampling.gather(gpu_copy.checksum(x.detach())[None] for x in plain))


def _has_a_hook_on_its_gradient(weight: Any) -> bool:
    """It runs after the loss, and may keep state."""
    return any(getattr(weight, x, None) for x in ("_backward_hooks", "_post_accumulate_grad_hooks"))


def _torchs_ways_to_scale() -> Iterator[tuple[Any, str]]:
    """The clipping has a public name too, so it is reached inside its decorator."""
    yield getattr(torch.amp, "GradScaler", None), "_unscale_grads_"
    clip: Any = getattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", None)
    for cell in getattr(clip, "__closure__", None) or ():
        if cell.cell_contents is getattr(clip, "__wrapped__", None):
            yield cell, "cell_contents"


def settings_of(optimizers: Sequence[Any]) -> int:
    """A digest of their rates and the like, as far as the host holds them."""
    groups = (group for x in optimizers for group in getattr(x, "param_groups", ()))
    found = [(k, x) for group in groups for k, x in group.items() if type(x) in (float, tuple)]
    return zlib.crc32(repr(sorted(found, key=repr)).encode())
