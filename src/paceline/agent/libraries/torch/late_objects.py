"""What a script makes after its `Checkpoint`, and so cannot give to it: an average, or a scaler."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from ...state import identity
from ...state.interface import Captured, Restoring
from . import models
from .arrays import TorchArrays


class LateObjects:
    """The new variables that have a `state_dict`. They get it back at the first forward pass."""

    name = "late"
    is_in_checkpoints = False

    def __init__(self, arrays: TorchArrays) -> None:
        self._arrays = arrays
        self._frame = next(iter(identity.script_frames()), None)
        self._early = self._variables()
        self._objects: dict[str, Any] = {}
        self._awaited: Any = None
        """What was saved, until it has been given back."""

    def find(self) -> None:
        """Once the script has made them."""
        early = {id(value) for value in self._early.values()}
        weights = {id(x) for x in self._arrays.inventory().parameters.values()}
        for name, value in self._variables().items():
            is_a_wrapper = hasattr(value, "_parameters") and not weights.isdisjoint(
                map(id, models.parameters(value).values())
            )
            is_the_same = any(models.unwrap_optimizer(value) is x for x in self._arrays.optimizers)
            if not (id(value) in early or is_a_wrapper or is_the_same):
                self._objects[name] = value
        self._frame, self._early = None, {}

    def capture(self) -> Captured:
        if self._awaited or not self._objects:
            return Captured(own=self._awaited)
        states = {name: x.state_dict() for name, x in self._objects.items()}
        return Captured(own={"states": states, "rates": [x["lr"] for x in self._groups()]})

    def restore(self, saved: Captured, how: Restoring) -> None:
        def give_back(*_: object) -> None:
            if not torch.is_grad_enabled():  # a look at the model, perhaps before they are made
                return
            hook.remove()
            awaited, self._awaited = self._awaited, None
            self.find()
            for name in self._objects.keys() & awaited["states"].keys():
                self._objects[name].load_state_dict(awaited["states"][name])
            if any(hasattr(x, "last_epoch") for x in self._objects.values()):
                for group, rate in zip(self._groups(), awaited["rates"]):  # a new one resets them
                    group["lr"] = rate

        if saved.own:
            self._awaited = saved.own
            hook = self._arrays.model.register_forward_pre_hook(give_back)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for x in self._arrays.optimizers for group in x.param_groups if "lr" in group]

    def _variables(self) -> dict[str, Any]:
        if self._frame is None:
            return {}
        variables = self._frame.f_locals
        found = {name: x for name, x in variables.items() if _keeps_state(x)}
        if self._frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
            variables.clear()  # this copy would keep the first batch alive for good
        return found


def _keeps_state(value: object) -> bool:
    kind = type(value)
    is_data = hasattr(kind, "__iter__") and not hasattr(kind, "forward")
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not is_data
