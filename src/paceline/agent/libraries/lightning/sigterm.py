"""Lets Lightning's ranks learn of a SIGTERM at the same step.

Lightning broadcasts rank 0's flag before each step, and once more inside its signal handler. That
handler runs at another point on each rank, so its call pairs with the wrong one and the ranks
deadlock. Here the handler only takes note. The step's broadcast moves to just before
`on_train_batch_end`, so that those hooks see `received_sigterm` on all ranks or on none. Lightning
then ends the fit in its own way.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import time
from typing import Any, Callable

from ..interface import Runner
from ..wrapping import wrap

_WAIT_FOR_RANK_0 = 2.0
"""Seconds. After them, the signal was meant for this rank alone."""


class AgreedSigterm:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._noted_at: float | None = None

    def follow(self, package: str) -> None:
        def find(module: str, name: str) -> Any:
            return getattr(sys.modules.get(f"{package}.{module}"), name, None)

        connector = find("trainer.connectors.signal_connector", "_SignalConnector")
        loop = find("loops.training_epoch_loop", "_TrainingEpochLoop")
        evaluation = find("loops.evaluation_loop", "_EvaluationLoop")
        calls = sys.modules.get(f"{package}.trainer.call")
        wrappers: list[tuple[Any, Callable[..., Any]]] = [
            (connector, self._sigterm_notifier_fn),
            (loop, self._broadcast_sigterm_tensor),
            (calls, self._call_callback_hooks),
            (calls, self._interrupt),
            (evaluation, self._evaluation_step),
        ]
        if all(hasattr(owner, wrapper.__name__) for owner, wrapper in wrappers):
            for owner, wrapper in wrappers:
                wrap(owner, wrapper)

    def _covers(self, trainer: Any) -> bool:
        """Not ranks that Lightning starts itself, since they would go on without these changes."""
        has_a_group = sys.modules["torch.distributed"].is_initialized()
        return bool(has_a_group and trainer.world_size == self._runner.size > 1)

    def _sigterm_notifier_fn(self, real: Callable[..., None], connector: Any, *args: Any) -> None:
        if not self._covers(connector.trainer):
            real(connector, *args)
        elif self._noted_at is None:
            self._noted_at = time.monotonic()
            # A rank that hangs must not hold a restart up. Rank 0 is waited for, since it saves.
            has_its_own = callable(connector._original_handlers.get(signal.SIGTERM))
            if self._runner.rank and not (has_its_own or connector.trainer.interrupted):
                self._runner.handler_is_idle(True)

    def _interrupt(self, real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """It calls the `on_exception` hooks, and closes the loggers."""
        self._runner.handler_is_idle(False)
        real(*args, **kwargs)

    def _broadcast_sigterm_tensor(self, real: Callable[[Any], None], loop: Any) -> None:
        if not self._covers(loop.trainer):
            real(loop)

    def _call_callback_hooks(
        self, real: Callable[..., Any], trainer: Any, hook_name: str, *args: Any, **kwargs: Any
    ) -> Any:
        if hook_name == "on_train_batch_end" and self._covers(trainer) and self._vote(trainer):
            self._pass_on(trainer)
        return real(trainer, hook_name, *args, **kwargs)

    def _evaluation_step(self, real: Callable[..., Any], loop: Any, *args: Any, **kw: Any) -> Any:
        """An evaluation may be long, and its ranks may take different numbers of steps."""
        if self._noted_at is not None:
            self._pass_on(loop.trainer)
        return real(loop, *args, **kw)

    def _vote(self, trainer: Any) -> bool:
        torch, noted_at = sys.modules["torch"], self._noted_at
        is_alone = noted_at is not None and time.monotonic() - noted_at > _WAIT_FOR_RANK_0
        flag = torch.tensor([int(noted_at is not None)], device=trainer.strategy.root_device)
        with contextlib.suppress(RuntimeError):  # as in Lightning: the next step finds a dead peer
            torch.distributed.broadcast(flag, src=0)
        return bool(flag.item()) or is_alone

    def _pass_on(self, trainer: Any) -> None:
        self._noted_at = None
        trainer._signal_connector.received_sigterm = True
