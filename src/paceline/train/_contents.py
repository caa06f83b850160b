"""Makes room for what a checkpoint holds. torch loads only what it is given a place for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from paceline.train._by_rank import Key

_dcp: Any = dcp


def read(path: Path) -> dict[Key, Any]:
    """torch's description of each stored value."""
    metadata = _dcp.FileSystemReader(path).read_metadata()
    return {tuple(metadata.planner_data[x]): y for x, y in metadata.state_dict_metadata.items()}


def empty(description: Any, parameter: Tensor | None = None) -> Tensor | None:
    if not hasattr(description, "size"):
        return None
    if parameter is not None and parameter.shape == description.size:
        return torch.empty_like(parameter, dtype=description.properties.dtype)
    return torch.empty(description.size, dtype=description.properties.dtype)


def fit_optimizer(
    state: dict[str, Any], stored: Mapping[Key, Any], parameters: Mapping[str, Tensor]
) -> None:
    """A parameter that never had a gradient has no state, and one that is frozen now may have."""
    known = state.setdefault("state", {})
    stateful = {key[2] for key in stored if key[:2] == ("optimizer", "state")}
    names = {name for group in state["param_groups"] for name in group["params"]}
    for name in names - stateful if stateful or known else ():
        known[name] = {}
    for key, description in stored.items():
        if key[:2] == ("optimizer", "state") and len(key) == 4 and key[2] in names:
            values = known.setdefault(key[2], {})
            if key[3] not in values:
                values[key[3]] = empty(description, parameters.get(key[2]))


@contextmanager
def thawed(stored: Mapping[Key, Any], parameters: Mapping[str, Tensor]) -> Iterator[None]:
    """torch drops the optimiser's state of a frozen parameter, which may be thawed later."""
    names = {key[2] for key in stored if key[:2] == ("optimizer", "state")}
    frozen = [x for name, x in parameters.items() if name in names and not x.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
