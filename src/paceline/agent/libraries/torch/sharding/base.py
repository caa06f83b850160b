"""What the parts of a snapshot ask of an adapter, with the answers for a plain model."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

from ....state.interface import Captured, Restoring


class Sharding:
    """It is itself a part, which holds the layout and the library's own counters."""

    name = "sharding"
    is_in_checkpoints = True

    unsupported = ""
    """Why snapshots cannot hold this state. It can follow "since"."""
    layout = ""
    """In words. Saved state fits only where it is the same."""
    is_replicated = True
    is_in_torchs_format = True
    """Whether `torch.distributed.checkpoint` can save it all."""
    keeps_its_own_gradients = False
    """What the optimiser's parameters hold between two steps is then only a buffer."""

    def masters(self) -> dict[str, Any]:
        """This rank's weights outside the model, which the optimiser updates in its place."""
        return {}

    def derived(self) -> Collection[int]:
        """The ids of the parameters that this rank need not store, since `spread` sets them."""
        return ()

    def spread(self) -> None:
        """Give the restored weights to the model, as a step's end does. Call it on every rank."""

    def with_its_parameters(self) -> AbstractContextManager[None]:
        """Meanwhile, the optimiser's groups list what it updates."""
        return contextlib.nullcontext()

    def has_pending_gradients(self) -> bool:
        """Only if it `keeps_its_own_gradients`."""
        return False

    def capture(self) -> Captured:
        return Captured(own={"layout": self.layout})

    def restore(self, saved: Captured, how: Restoring) -> None:
        """Before any weights. Two layouts may have the same shapes with other contents."""
        if (then := saved.own["layout"]) != self.layout:
            was, now = then or "a plain model", self.layout or "a plain model"
            raise ValueError(f"it was laid out for {was}, and is now for {now}")


def laid_out(kind: str, details: object) -> str:
    return f"{kind} ({zlib.crc32(repr(details).encode()):08x})"
