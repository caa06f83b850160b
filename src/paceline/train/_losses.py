"""Finds out whether a script's loss already makes up for the ranks' unequal shares.

It does if it divides a sum by the tokens of all ranks, or scales a mean by the rank's share.
"""

from __future__ import annotations

import datetime
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from paceline.train import _callers

_SUM = 2
"""The `reduction` of torch's losses, as autograd stores it."""
_SCALING = ("MulBackward", "DivBackward")
_LINEAR = (
    *_SCALING,
    "AddBackward",
    "SubBackward",
    "NegBackward",
    "ToCopyBackward",
    "CloneBackward",
)
_SINK = "_DDPSinkBackward"
"""It hands the model's outputs on as they are."""
_MOST_NODES = 200
_PATIENCE = datetime.timedelta(seconds=60)


class _Term(NamedTuple):
    """A part of a loss, from where many values were reduced to one."""

    size: int
    factor: float
    """By which the result was scaled."""
    is_a_sum: bool
    total_weight: float | None = None
    """Of the values of a sum, if they were scaled just before it."""


class Losses:
    """The ranks compare each line's loss once, at its first uneven batch."""

    def __init__(self) -> None:
        self._verdicts: dict[object, tuple[bool, float, int]] = {}
        """With the first term's factor, and the size of that batch."""

    def is_balanced(self, loss: torch.Tensor, size: int, world: int) -> bool:
        """`size`: of the batch on all ranks together."""
        line = _callers.line()
        if line in self._verdicts and size > world:
            return self._verdicts[line][0]
        own = list(_terms(loss))
        if not (line and own):
            return False
        first = own[0]
        if size > world:
            is_in_doubt = first.is_a_sum or _name(loss.grad_fn).startswith((*_LINEAR, _SINK))
            by_rank = _exchange(f"{line[0].co_name}:{line[1]}", own, waits=is_in_doubt)
            self._verdicts[line] = _is_balanced(by_rank), first.factor, size
            return self._verdicts[line][0]
        if line not in self._verdicts:
            return own == [_Term(first.size, 1.0, True)]
        # A count that the ranks add up includes the samples that only fill in. A constant does not.
        verdict, factor, earlier = self._verdicts[line]
        is_constant = _are_equal([factor, first.factor])
        return verdict and (is_constant or _are_equal([factor * earlier, first.factor * size]))


def _is_balanced(by_rank: list[list[_Term]]) -> bool:
    """A term that is alike on all ranks, such as a weight decay, says nothing."""
    verdicts = []
    for term in zip(*by_rank):
        is_scaled_alike = _are_equal(x.factor for x in term)
        if is_scaled_alike and _are_equal(x.size for x in term):
            continue
        if all(x.is_a_sum for x in term):
            totals = [x.total_weight for x in term if x.total_weight is not None]
            verdicts.append(is_scaled_alike and not (totals and _are_equal(totals)))
        else:
            verdicts.append(not is_scaled_alike)
    return bool(verdicts) and all(verdicts)


def _are_equal(numbers: Iterable[float]) -> bool:
    first, *rest = numbers
    return all(math.isclose(first, x, rel_tol=1e-4) for x in rest)


def _terms(loss: torch.Tensor) -> Iterator[_Term]:
    """From left to right. To call a node runs no hook of a backward pass, and frees nothing."""
    pending: list[tuple[Any, int, Any]] = [(loss.grad_fn, loss.output_nr, torch.ones_like(loss))]
    for _ in range(_MOST_NODES):
        if not pending:
            return
        node, number, gradient = pending.pop()
        name = _name(node)
        if node is None:
            continue
        if name == _SINK:
            pending.append((*node.next_functions[number], gradient))
        elif name.startswith(_LINEAR) and _can_be_called(node) and set(_sizes(node)) == {1}:
            pending += reversed(_through(node, gradient))
        elif name.startswith("Sum") or getattr(node, "_saved_reduction", 0) == _SUM:
            yield _Term(_sizes(node)[0], float(gradient), True, _total_weight(node, loss.device))
        elif sizes := _sizes(node):
            yield _Term(max(sizes), float(gradient), False)


def _name(node: Any) -> str:
    return type(node).__name__


def _sizes(node: Any) -> list[int]:
    inputs = (x._input_metadata[number] for x, number in node.next_functions if x is not None)
    return [math.prod(x.shape) for x in inputs]


def _can_be_called(node: Any) -> bool:
    """Not inside an activation checkpoint, which would compute its region again."""
    saved = (getattr(node, f"_raw_saved_{name}", None) for name in ("self", "other"))
    return all(getattr(x, "unpack_hook", None) is None for x in saved)


def _through(node: Any, gradient: torch.Tensor) -> list[tuple[Any, int, Any]]:
    with torch.no_grad():
        found = node(gradient)
    parts = zip(node.next_functions, found if isinstance(found, tuple) else [found])
    return [(x, number, part) for (x, number), part in parts if x is not None and part is not None]


def _total_weight(summing: Any, device: torch.device) -> float | None:
    node = summing.next_functions[0][0]
    is_scaling = _name(node).startswith(_SCALING) and len(_sizes(node)) == 1
    if not (_name(summing).startswith("Sum") and is_scaling and _can_be_called(node)):
        return None
    kind = node._input_metadata[0]
    ones = torch.ones(kind.shape, dtype=kind.dtype, device=device)
    return sum(float(x.sum(dtype=torch.float64)) for _, _, x in _through(node, ones))


def _exchange(name: str, own: list[_Term], waits: bool) -> list[list[_Term]]:
    """Through the store, since a line that only some ranks reach would hang a collective."""
    store = dist.distributed_c10d._get_default_store()
    turn = store.add(f"paceline/loss/{name}/turns/{dist.get_rank()}", 1)
    keys = [f"paceline/loss/{name}/{turn}/{rank}" for rank in range(dist.get_world_size())]
    store.set(keys[dist.get_rank()], json.dumps(own))
    if not waits:
        return []
    try:
        store.wait(keys, _PATIENCE)
    except RuntimeError:
        return []
    return [[_Term(*x) for x in json.loads(store.get(key))] for key in keys]
