"""`Trainer`'s own counters, as a part of a snapshot."""

from __future__ import annotations

import copy
import math
import sys
from types import FrameType
from typing import Any

from ...state.interface import Captured, Restoring

PERIODS = ("logging_steps", "eval_steps", "save_steps")
ATTRIBUTES = ("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "current_flos")
# These follow from the arguments and the rank, which may have changed.
_NOT_RESTORED = {*PERIODS, "max_steps", "num_train_epochs", "stateful_callbacks"}
_NOT_RESTORED |= {"is_local_process_zero", "is_world_process_zero", "train_batch_size"}


class Counters:
    name = "counters"
    is_in_checkpoints = False

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._first_step: int | None = None
        """From which the loss is summed."""

    def capture(self) -> Captured:
        trainer = self._trainer
        if self._first_step is None:
            self._first_step = getattr(trainer, "_initial_global_step", 0)
        own = {
            "state": {k: x for k, x in vars(trainer.state).items() if k not in _NOT_RESTORED},
            "flos": trainer.current_flos,
            "unlogged_loss": self._unlogged_loss(),
            "logged_at": trainer._globalstep_last_logged,
            "logged_loss": trainer._total_loss_scalar,
            "first_step": self._first_step,
        }
        return Captured(own=own)

    def restore(self, saved: Captured, how: Restoring) -> None:
        trainer, own = self._trainer, saved.own
        vars(trainer.state).update(copy.deepcopy(own["state"]))
        for name in PERIODS:  # one below 1 is a share of all steps
            if 0 < (period := getattr(trainer.args, name) or 0) < 1:
                setattr(trainer.state, name, math.ceil(trainer.state.max_steps * period))
        trainer.current_flos = own["flos"]
        trainer._globalstep_last_logged = trainer.state.global_step
        if hasattr(trainer, "_initial_global_step"):  # for its speed, which is this attempt's
            trainer._initial_global_step = trainer.state.global_step
            trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
        unlogged = self._unlogged_loss()
        if unlogged is not None and own["unlogged_loss"] is not None:
            unlogged.copy_(own["unlogged_loss"])
            trainer._globalstep_last_logged = own["logged_at"]
        trainer._total_loss_scalar = own.get("logged_loss", 0.0)
        self._first_step = own.get("first_step", trainer._globalstep_last_logged)
        exportable = (x for x in trainer.callback_handler.callbacks if hasattr(x, "from_state"))
        for callback, stored in zip(exportable, own.get("callbacks", ())):  # format 1
            vars(callback).update(stored.get("attributes", {}))

    def average_over_all_attempts(self) -> None:
        """The trainer is about to divide the sum of its losses by this attempt's steps."""
        trainer, step = self._trainer, self._trainer.state.global_step
        begun_at: Any = getattr(trainer, "_initial_global_step", self._first_step)
        if self._first_step is not None and self._first_step < begun_at < step:
            unlogged = trainer._tr_loss.item()
            mean = (trainer._total_loss_scalar + unlogged) / (step - self._first_step)
            trainer._total_loss_scalar = mean * (step - begun_at) - unlogged

    def _unlogged_loss(self) -> Any:
        """In transformers 4, it is a variable of the loop."""
        if hasattr(self._trainer, "_tr_loss"):
            return self._trainer._tr_loss
        frame: FrameType | None = sys._getframe()
        while frame and not (
            frame.f_code.co_name == "_inner_training_loop" and "tr_loss" in frame.f_locals
        ):
            frame = frame.f_back
        return frame.f_locals["tr_loss"] if frame else None
