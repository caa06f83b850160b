"""Spares DDP the sending of rank 0's first weights, where a snapshot is about to replace them."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from typing import Any, Callable

from ..wrapping import replaced
from . import sampling
from .ranks import TorchRanks

_IGNORED = "params_and_buffers_to_ignore"


def skipped(model: Callable[[], Any], ranks: TorchRanks) -> AbstractContextManager[None]:
    """On every rank, until the restore. Shapes are still checked, and all else is still sent."""

    def send(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        ours = kwargs.get("module") is model() and _IGNORED in kwargs
        if ours and kwargs["process_group"].size() == ranks.size:
            trained = {k: x for k, x in model().named_parameters() if x.requires_grad}
            sample = sampling.gather(sampling.view_of(x, 8) for x in trained.values())
            # Where they differ, a copy that the script takes before the restore must be rank 0's.
            if len(set(ranks.gather(sampling.digest(sample)))) == 1:
                kwargs[_IGNORED] = {*kwargs[_IGNORED], *trained}
        real(*args, **kwargs)

    return replaced(sys.modules["torch.nn.parallel.distributed"], "_sync_module_states", send)
