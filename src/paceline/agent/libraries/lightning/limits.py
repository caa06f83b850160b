"""The trainer's own settings, where a hook has changed them, as a part of a snapshot."""

from __future__ import annotations

from typing import Any

from ...state.interface import Captured, Restoring

_NAMES = {
    "trainer": (
        *("should_stop", "accumulate_grad_batches", "gradient_clip_val"),
        *("check_val_every_n_epoch", "val_check_batch", "limit_val_batches"),
    ),
    "fit": ("min_epochs", "max_epochs"),
    "epoch": ("min_steps", "max_steps"),
}


class BatchLimits:
    name = "limits"
    is_in_checkpoints = False

    def __init__(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        self._owners = {"trainer": trainer, "fit": loop, "epoch": loop.epoch_loop}
        self._first = self._read()

    def capture(self) -> Captured:
        return Captured(own={key: x for key, x in self._read().items() if x != self._first[key]})

    def restore(self, saved: Captured, how: Restoring) -> None:
        for (owner, name), value in saved.own.items():
            setattr(self._owners[owner], name, value)

    def _read(self) -> dict[tuple[str, str], Any]:
        keys = ((owner, name) for owner, names in _NAMES.items() for name in names)
        return {(owner, name): getattr(self._owners[owner], name, None) for owner, name in keys}
