"""Now and then samples the weights that DDP should keep alike, for the coordinator to compare.

A sample is taken before an optimiser's step, since some optimisers share their results after it.
It goes through the agent, so the script's groups see nothing, and nobody waits for a device.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import weakref
from collections import Counter
from typing import Any, Callable

from ...formats.reports import WeightSample
from ..interface import Runner
from ..wrapping import wrap

_PERIOD = 128
_MOST_PARAMETERS, _VALUES = 512, 16
_MOST_OPTIMIZERS = 8
"""Of one model. With an update inside the backward pass, there is one for each parameter."""
_LOCAL_SGD = ("PostLocalSGDState", "PostLocalSGDOptimizer")


class _Followed:
    """An optimiser of a model under DDP."""

    def __init__(self, ddp: Any, key: str, ranks: list[int]) -> None:
        self.ddp, self.key, self.ranks = weakref.ref(ddp), key, ranks
        self.steps = 0


class ReplicaSampler:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._models: list[weakref.ref[Any]] = []
        self._optimizers: weakref.WeakKeyDictionary[Any, _Followed | None]
        self._optimizers = weakref.WeakKeyDictionary()
        self._keys: Counter[object] = Counter()
        self._local: weakref.WeakSet[Any] = weakref.WeakSet()
        """Models whose ranks are meant to differ for a while."""
        self._arrivals: list[Callable[[], bool]] = []

    def follow(self) -> None:
        def _ddp_init_helper(real: Callable[..., Any], ddp: Any, *args: Any, **kw: Any) -> Any:
            self._models = [*(x for x in self._models if x() is not None), weakref.ref(ddp)]
            return real(ddp, *args, **kw)

        module = sys.modules.get("torch.nn.parallel.distributed")
        wrap(getattr(module, "DistributedDataParallel", None), _ddp_init_helper)

    def before_step(self, optimizer: Any) -> None:
        if self._models:
            with contextlib.suppress(Exception):  # no check is worth the training
                self._before_step(optimizer)

    def _before_step(self, optimizer: Any) -> None:
        if self._arrivals and not _is_capturing():
            self._arrivals = [has_arrived for has_arrived in self._arrivals if not has_arrived()]
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = self._recognise(optimizer)
        followed = self._optimizers[optimizer]
        if not followed or (ddp := followed.ddp()) is None:
            return
        done, followed.steps = followed.steps, followed.steps + 1
        # Inside `no_sync` or `join`, the ranks' steps are not the same ones.
        if not ddp.require_backward_grad_sync or ddp._join_config.enable:
            self._local.add(ddp)
        is_due = not (done % _PERIOD if done > _PERIOD else done & (done - 1))
        if is_due and done and not _is_capturing() and not self._is_local(ddp):
            self._sample(ddp, optimizer, followed, done)

    def _is_local(self, ddp: Any) -> bool:
        """An optimiser that averages the weights may wrap ours, and then no hook sees it."""
        states = [type(state).__name__ for _, state in getattr(ddp, "_comm_hooks", ())]
        return ddp in self._local or any(name in _LOCAL_SGD for name in states)

    def _recognise(self, optimizer: Any) -> _Followed | None:
        """Its key must be the same on all ranks, whatever else some of them train."""
        dist = sys.modules["torch.distributed"]
        if (dist.get_rank(), dist.get_world_size()) != (self._runner.rank, self._runner.size):
            return None
        for ddp in (x() for x in reversed(self._models)):
            if ddp is None or not (shared := _shared_parameters(ddp, optimizer)):
                continue
            ranks, first = dist.get_process_group_ranks(ddp.process_group), next(iter(shared))
            self._keys.update([id(ddp), first])
            if self._keys[id(ddp)] > _MOST_OPTIMIZERS or type(optimizer).__name__ in _LOCAL_SGD:
                self._local.add(ddp)
            key = f"{min(ranks)}-{max(ranks)}-{len(ranks)} {first} {self._keys[first]}"
            return _Followed(ddp, key, ranks) if len(ranks) > 1 else None
        return None

    def _sample(self, ddp: Any, optimizer: Any, followed: _Followed, step: int) -> None:
        from . import sampling

        torch, rank = sys.modules["torch"], self._runner.rank
        shared = sampling.spread(list(_shared_parameters(ddp, optimizer).items()), _MOST_PARAMETERS)
        views = {name: sampling.view_of(x, _VALUES) for name, x in shared}
        taken = {name: view for name, view in views.items() if view is not None}
        on_the_device = torch.cat(list(taken.values()))
        (on_the_host,), sizes = sampling.to_host([on_the_device]), [*map(len, taken.values())]
        stream = on_the_device.is_cuda and torch.cuda.current_stream(on_the_device.device)
        arrived = stream and stream.record_event()
        names = list(taken) if rank == min(followed.ranks) else []

        def has_arrived() -> bool:
            if arrived and not arrived.query():
                return False
            numbers = map(abs, on_the_host.tolist())
            values = [sum(itertools.islice(numbers, size)) for size in sizes]
            if all(map(math.isfinite, values)):
                size = len(followed.ranks)
                self._runner.tell(WeightSample(followed.key, step, rank, size, values, names))
            return True

        if not has_arrived():
            self._arrivals.append(has_arrived)


def _shared_parameters(ddp: Any, optimizer: Any) -> dict[str, Any]:
    """The optimiser's, without those that are sharded or that DDP is told to leave alone."""
    from . import models, sampling

    optimized, ignored = set(map(id, models.optimized_by(optimizer))), ddp.parameters_to_ignore
    return {
        name: x
        for name, x in ddp.module.named_parameters()
        if id(x) in optimized and sampling.is_plain(x) and x.is_floating_point()
        if name not in ignored and f".{name}" not in ignored and (x.is_cpu or x.is_cuda)
    }


def _is_capturing() -> bool:
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())
