"""The state of a process's random number generators."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

RandomState = dict[str, Any]


def get() -> RandomState:
    numpy: Any = sys.modules.get("numpy")
    cuda: Any = torch.cuda
    return {
        "python": random.getstate(),
        "numpy": numpy and numpy.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": cuda.get_rng_state() if cuda.is_initialized() else None,
        # A script need not have made its model's GPU the current one, and may use several.
        "each_gpu": cuda.get_rng_state_all() if cuda.is_initialized() else [],
    }


def restore(state: RandomState) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(state["torch"])
    if state["numpy"] and "numpy" in sys.modules:
        sys.modules["numpy"].random.set_state(state["numpy"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(state.get("each_gpu", [])[: torch.cuda.device_count()])
        torch.cuda.set_rng_state(state["cuda"])
