"""Finds out whether a script's loss already counts each sample alike on all ranks.

It does if it divides a sum by the tokens of all ranks, or scales a mean by the rank's share.
"""

from __future__ import annotations

import datetime
import json
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from paceline.train import _callers

_SUM = 2
"""The `reduction` of torch's losses, as autograd stores it."""
_MOST_NODES = 200
_PATIENCE = datetime.timedelta(seconds=60)

Term = tuple[int, float]
"""How many values were reduced to one, and how much each of them counts in the loss."""


class Losses:
    """The ranks compare each line's loss once, at its first uneven batch."""

    def __init__(self) -> None:
        self._is_balanced: dict[object, bool] = {}

    def is_balanced(self, loss: torch.Tensor, can_tell: bool) -> bool:
        """`can_tell`: the ranks' shares differ, and none of them only fills in."""
        node = loss.grad_fn
        if node is None or not _is_between_scalars(node):
            return _is_a_sum(node)
        if not (can_tell and (line := _callers.line())):
            return False
        if line not in self._is_balanced:
            own = list(_terms(node, torch.ones_like(loss)))
            self._is_balanced[line] = _are_alike(_of_all_ranks(f"{line[0].co_name}:{line[1]}", own))
        return self._is_balanced[line]


def _is_a_sum(node: Any) -> bool:
    return type(node).__name__ == "SumBackward0" or getattr(node, "_saved_reduction", 0) == _SUM


def _sizes(node: Any) -> list[int]:
    inputs = (x._input_metadata[number] for x, number in node.next_functions if x is not None)
    return [math.prod(x.shape) for x in inputs]


def _is_between_scalars(node: Any) -> bool:
    """torch's own arithmetic on single numbers. A reduction of one value does not count."""
    is_torchs = not isinstance(node, torch.autograd.function.BackwardCFunction)
    reduces = hasattr(node, "_saved_reduction") or type(node).__name__.startswith(("Sum", "Mean"))
    return is_torchs and not reduces and set(_sizes(node)) == {1}


def _terms(root: Any, gradient: torch.Tensor) -> Iterator[Term]:
    """Calling a node runs none of the hooks of a backward pass, and frees nothing."""
    pending = [(root, gradient)]
    for _ in range(_MOST_NODES):
        if not pending:
            return
        node, gradient = pending.pop()
        if _is_between_scalars(node):
            with torch.no_grad():
                found = node(gradient)
            parts = zip(node.next_functions, found if isinstance(found, tuple) else [found])
            pending += [(x, part) for (x, _), part in parts if x is not None and part is not None]
        elif size := max(_sizes(node), default=0):
            yield size, float(gradient) / (1 if _is_a_sum(node) else size)


def _of_all_ranks(name: str, own: list[Term]) -> list[list[Term]]:
    """Through the store, since a line that only some ranks reach would hang a collective."""
    store = dist.distributed_c10d._get_default_store()
    turn = store.add(f"paceline/loss/{name}/turns/{dist.get_rank()}", 1)
    keys = [f"paceline/loss/{name}/{turn}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], json.dumps(own))
    try:
        store.wait(keys, _PATIENCE)
    except RuntimeError:
        return []
    return [json.loads(store.get(key)) for key in keys]


def _are_alike(by_rank: list[list[Term]]) -> bool:
    """A term with as many values on each rank, such as a weight decay, says nothing."""
    telling = [term for term in zip(*by_rank) if len({size for size, _ in term}) > 1]
    return bool(telling) and all(
        math.isclose(factor, term[0][1], rel_tol=1e-4) for term in telling for _, factor in term
    )
