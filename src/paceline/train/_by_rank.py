"""State that differs by rank. torch would store one rank's at random, and give it to all."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from paceline.train import _tensors

Key = tuple[Any, ...]
"""The way to a value in a nest of dicts and lists."""


def take_out(
    state: dict[str, Any], rank: int, gather: Callable[[Any], list[Any]]
) -> dict[Key, Any]:
    """This rank's values of what differs. Of each, `state` keeps only the lowest rank's."""
    values = dict(_leaves(state, ()))
    marks = {
        (key, _tensors.shard(x)): _tensors.digest(x) if _tensors.is_readable(x) else repr(x)
        for key, x in values.items()
    }
    first: dict[tuple[Key, Any], tuple[int, Any]] = {}
    differing = set()
    for holder, theirs in enumerate(gather(marks)):
        for name, mark in theirs.items():
            if first.setdefault(name, (holder, mark))[1] != mark:
                differing.add(name[0])
    own = {}
    for key, shard in marks:
        if key in differing:
            value = values[key]
            own[key] = _tensors.local(value) if isinstance(value, torch.Tensor) else value
            if first[key, shard][0] != rank:
                del _parent(state, key)[key[-1]]
    return own


def binding(own: Collection[Key], bound: Collection[str]) -> list[str]:
    """The names whose values no other number of ranks can take over, unlike running statistics."""
    names = [key[1] for key in own if key[0] == "model" and key[1] in bound]
    return names + [
        f"the optimiser's state of {x[2]}" for x in own if x[:2] == ("optimizer", "state")
    ]


def set_aside(state: dict[str, Any], own: Collection[Key]) -> dict[Key, Any]:
    """Remove what is not to be loaded from the common files."""
    return {key: _parent(state, key).pop(key[-1], None) for key in own if key[0] in state}


def put_back(state: dict[str, Any], aside: dict[Key, Any], own: dict[Key, Any]) -> None:
    for key, target in aside.items():
        value = own[key]
        if isinstance(target, torch.Tensor) and _tensors.local(target).shape == value.shape:
            _tensors.local(target).copy_(value)  # which keeps its strides and its sharding
            value = target
        _parent(state, key)[key[-1]] = value


def _parent(state: Any, key: Key) -> Any:
    for part in key[:-1]:
        state = state.setdefault(part, {}) if isinstance(state, dict) else state[part]
    return state


def _leaves(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _leaves(item, (*key, name))
    elif key == ("optimizer", "param_groups"):
        for at, group in enumerate(value):
            yield from _leaves(group, (*key, at))
    elif _tensors.is_readable(value) or isinstance(value, (int, float, str)) or key[-1] == "params":
        yield key, value
