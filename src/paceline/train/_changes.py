"""What training has changed in a model and its optimiser that their `state_dict` cannot put back.

Only changes since the `Checkpoint` was made are stored, so an edit to the script still has effect.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from paceline.agent.libraries.torch import models
from paceline.train import _tensors


class MisfitError(Exception):
    """A checkpoint does not suit the script. Its text says how, and what to do."""


class Changes:
    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._model, self._optimizer = models.unwrap(model), optimizer
        self._trained = {name: x.requires_grad for name, x in self.parameters().items()}
        self._groups = self._names_by_group()
        self._owners = self._modules()
        self._buffers = {name: self._mark(name, x) for name, x in self._all_buffers().items()}
        self.infinite = {
            name
            for name, x in self.parameters().items()
            if _tensors.is_readable(x) and not _tensors.is_finite(x)
        }
        """The parameters that the script itself fills with infinities, to rule choices out."""

    def parameters(self) -> dict[str, Tensor]:
        """By the names that torch gives them in a checkpoint."""
        named = self._model.named_parameters(remove_duplicate=False)
        return {models.plain_name(name): parameter for name, parameter in named}

    def are_finite(self) -> bool:
        return all(
            _tensors.is_finite(x, name in self.infinite)
            for name, x in self.parameters().items()
            if _tensors.is_readable(x)
        )

    def capture(self) -> dict[str, Any]:
        """The tensors in it are not copies."""
        trained = {name: x.requires_grad for name, x in self.parameters().items()}
        buffers = self._all_buffers()
        changed = {
            name: x for name, x in buffers.items() if self._mark(name, x) != self._buffers.get(name)
        }
        groups = None
        if self._optimizer and (names := self._names_by_group()) != self._groups:
            groups = [{**x, "params": y} for x, y in zip(self._optimizer.param_groups, names)]
        return {
            "trained": {name: x for name, x in trained.items() if x != self._trained.get(name, x)},
            "groups": groups,
            "volatile": {name: x for name, x in changed.items() if self._is_volatile(name)},
            "shapes": {
                name: None if x is None else (tuple(x.shape), x.dtype)
                for name, x in changed.items()
                if not self._is_volatile(name)
            },
            "removed": [name for name in self._buffers if name not in buffers],
        }

    def restore(self, changes: dict[str, Any]) -> None:
        """Call it before the states are loaded, which then fit."""
        parameters = self.parameters()
        for name, is_trained in changes["trained"].items():
            if name in parameters:
                parameters[name].requires_grad_(is_trained)
        if self._optimizer and changes["groups"] is not None:
            self._regroup(self._optimizer, changes["groups"], parameters)
        for name in changes["removed"]:
            module, leaf = self._owner(name)
            module._buffers.pop(leaf, None)
        for name, value in changes["volatile"].items():
            self._put(name, value, persistent=False)
        for name, kind in changes["shapes"].items():
            self._put(name, kind and torch.zeros(kind[0], dtype=kind[1]), persistent=True)

    def _regroup(
        self, optimizer: Any, groups: list[dict[str, Any]], parameters: dict[str, Tensor]
    ) -> None:
        if unknown := [x for group in groups for x in group["params"] if x not in parameters]:
            raise MisfitError(
                f"its optimiser has {unknown[0]}, which the model lacks. Make every parameter "
                "before the Checkpoint, or use another folder"
            )
        had = len(optimizer.param_groups)
        del optimizer.param_groups[len(groups) :]
        for group, stored in zip(optimizer.param_groups, groups):
            group["params"] = [parameters[name] for name in stored["params"]]
        for stored in groups[had:]:
            optimizer.add_param_group(
                {**stored, "params": [parameters[x] for x in stored["params"]]}
            )
        restored = [set(map(id, group["params"])) for group in optimizer.param_groups[had:]]
        add = optimizer.add_param_group

        def add_unless_restored(group: dict[str, Any]) -> None:
            """A script that adds a group as an epoch begins does so again when it resumes there."""
            given = group["params"]
            given = [given] if isinstance(given, Tensor) else list(given)
            members = {id(x[1] if isinstance(x, tuple) else x) for x in given}
            if members in restored:
                restored.remove(members)
            else:
                add({**group, "params": given})

        optimizer.add_param_group = add_unless_restored

    def _put(self, name: str, value: Tensor | None, persistent: bool) -> None:
        module, leaf = self._owner(name)
        present = module._buffers.get(leaf)
        if value is not None and present is not None:
            if (present.shape, present.dtype) == (value.shape, value.dtype):
                present.detach().copy_(value)
            else:  # in the same object, which the script may hold
                present.data = value.to(present.device, copy=True)
            return
        if value is not None:
            neighbour = next(module.parameters(), next(self._model.parameters(), value))
            value = value.to(neighbour.device, copy=True)
        vars(module).pop(leaf, None)
        module.register_buffer(leaf, value, persistent)

    def _modules(self) -> dict[str, torch.nn.Module]:
        """A wrapper has the plain name of what it wraps, which comes later and replaces it."""
        named = self._model.named_modules()
        return {models.plain_name(f"{name}.").lstrip("."): x for name, x in named}

    def _owner(self, name: str) -> tuple[torch.nn.Module, str]:
        path, dot, leaf = name.rpartition(".")
        if path + dot not in self._owners:
            raise MisfitError(f"it has {name}, which the model lacks. Use another folder")
        return self._owners[path + dot], leaf

    def _all_buffers(self) -> dict[str, Tensor | None]:
        self._owners = self._modules()
        return {
            path + leaf: buffer
            for path, module in self._owners.items()
            for leaf, buffer in module._buffers.items()
            if buffer is None or (type(buffer) is Tensor and _tensors.is_readable(buffer))
        }

    def _is_volatile(self, name: str) -> bool:
        module, leaf = self._owner(name)
        return leaf in module._non_persistent_buffers_set

    def _mark(self, name: str, buffer: Tensor | None) -> object:
        if buffer is None:
            return "none"
        return _tensors.digest(buffer) if self._is_volatile(name) else (buffer.shape, buffer.dtype)

    def _names_by_group(self) -> list[list[str]]:
        names = {id(x): name for name, x in self.parameters().items()}
        groups = self._optimizer.param_groups if self._optimizer else []
        return [
            [names.get(id(x), "a tensor outside the model") for x in y["params"]] for y in groups
        ]
