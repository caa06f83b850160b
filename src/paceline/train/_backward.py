"""Weighs each backward pass by this rank's share of its batch.

The ranks' gradients are averaged with equal weights, so a rank with fewer samples would count too
much. Scaling where backward starts mends that under any strategy, and before any clipping.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_torch: Any = torch

Weigh = Callable[[Sequence[torch.Tensor]], list[float]]

_weigh: weakref.WeakMethod[Weigh] | None = None


def ask(weigh: Weigh) -> None:
    """From now on, call this method once for each backward pass, with its losses."""
    global _weigh
    if _weigh is None:
        _wrap()
    _weigh = weakref.WeakMethod(weigh)


def _wrap() -> None:
    run = _torch.autograd._engine_run_backward
    weighed = _torch._disable_dynamo(_weighed)

    @functools.wraps(run)
    def run_weighed(roots: Any, gradients: Any, *args: Any, **options: Any) -> Any:
        # Neither `autograd.grad` nor the inner pass of an activation checkpoint starts a step.
        if options.get("accumulate_grad") and _torch._C._current_graph_task_id() == -1:
            gradients = weighed(roots, gradients)
        return run(roots, gradients, *args, **options)

    _torch.autograd._engine_run_backward = run_weighed


def _weighed(roots: Any, gradients: Any) -> Any:
    weigh = _weigh() if _weigh else None
    # A pass from anything larger than a loss goes on with gradients that are weighed already.
    if weigh is None or not all(isinstance(x, torch.Tensor) and x.numel() == 1 for x in roots):
        return gradients
    return tuple(x if x is None or w == 1 else x * w for x, w in zip(gradients, weigh(roots)))
