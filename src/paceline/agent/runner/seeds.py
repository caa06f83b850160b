"""Gives a worker its first random numbers, for a script that sets no seed of its own.

To the script they look like no seed at all. But they can be given again, so an attempt that goes on
from saved state draws the same split of its data, and the same first weights.
"""

from __future__ import annotations

import functools
import hashlib
import random
import sys
from collections.abc import Iterator
from typing import Any, Callable


def give(first_seed: int, rank: int) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield what to call once each module is loaded, for those that are not yet."""
    seed = int.from_bytes(hashlib.sha256(f"{first_seed} {rank}".encode()).digest()[:7], "little")
    random.seed(seed)
    for module, set_seed in (("numpy.random.mtrand", _seed_numpy), ("torch", _seed_torch)):
        if module in sys.modules:
            set_seed(seed)
        else:
            yield module, functools.partial(set_seed, seed)


def _seed_numpy(seed: int) -> None:
    module: Any = sys.modules["numpy.random.mtrand"]
    module._rand.seed([seed >> 32, seed & 0xFFFFFFFF, 1])


def _seed_torch(seed: int) -> None:
    torch: Any = sys.modules["torch"]
    if hasattr(torch, "default_generator"):
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)  # it waits until the script begins to use a GPU
