"""Passes on what Hugging Face's `Trainer` and Lightning log.

Only private names are changed, since warm start takes a changed public one for the script's monkey
patch. Where one is missing, we do without. Nothing here waits for a device or runs a collective.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import sys
import time
from collections.abc import Mapping
from typing import Any, Callable, Optional

from ..libraries.wrapping import wrap

Values = dict[str, Optional[float]]

TRAINER_MODULE = "transformers.trainer"
LIGHTNING_PACKAGES = ("lightning.pytorch", "pytorch_lightning")

_CONNECTOR = "trainer.connectors.logger_connector.logger_connector"
_MOST_NAMES = 100
_SHORTEST_PAUSE = 0.2  # the agent stores a value a second at most


def hooks(report: Callable[[Values], None]) -> dict[str, Callable[[], None]]:
    """What to call once each of these modules is loaded."""
    found: dict[str, Callable[[], None]] = {
        TRAINER_MODULE: functools.partial(_follow_trainer, report)
    }
    for package in LIGHTNING_PACKAGES:
        module = f"{package}.{_CONNECTOR}"
        found[module] = functools.partial(_Lightning(report).follow, module)
    return found


def _numbers(logs: Mapping[Any, Any], already_fetched: bool = False) -> Values:
    """`already_fetched`: the library has just read these very tensors, so no device is busy."""
    values: Values = {}
    for name, value in itertools.islice(logs.items(), _MOST_NAMES):
        if not isinstance(value, (int, float)):
            if not (already_fetched or _is_on_the_host(value)):
                continue
            try:
                value = float(value.item())
            except (AttributeError, TypeError, ValueError, RuntimeError):  # not one number
                continue
        values[str(name)] = float(value) if math.isfinite(value) else None
    return values


def _is_on_the_host(value: object) -> bool:
    return type(value).__module__ == "numpy" or getattr(value, "is_cpu", False) is True


def _follow_trainer(report: Callable[[Values], None]) -> None:
    module = sys.modules[TRAINER_MODULE]
    base: Any = getattr(module, "TrainerCallback", None)
    if base is None:
        return

    class PacelineCallback(base):  # type: ignore[misc]
        def on_log(self, *_: object, logs: Any = None, **__: object) -> None:
            with contextlib.suppress(Exception):  # no figure is worth the training
                values = _numbers(logs)
                # The trainer leaves a loss that is not finite out of its mean, which is then 0.
                if values.get("loss") == 0 and values.get("grad_norm", 0) is None:
                    values["loss"] = None
                report(values)

        def __reduce__(self) -> tuple[Any, ...]:
            """A trainer may be sent to a process that has nothing of ours."""
            return base, ()

    def join(real: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            callbacks = trainer.callback_handler.callbacks
            if not any(isinstance(callback, PacelineCallback) for callback in callbacks):
                callbacks.append(PacelineCallback())
        return real(trainer, *args, **kwargs)

    # Evaluation calls the second too. Subclasses replace the one or the other.
    for name in ("_inner_training_loop", "_wrap_model"):
        wrap(getattr(module, "Trainer", None), join, name)


class _Lightning:
    """Reads its connector's tables. The trainer's properties would reduce them across the ranks."""

    def __init__(self, report: Callable[[Values], None]) -> None:
        self._report = report
        self._reported: Values = {}
        self._read_at = -math.inf

    def follow(self, module: str) -> None:
        connector = getattr(sys.modules[module], "_LoggerConnector", None)
        _after(connector, "on_batch_end", self._read_now_and_then)
        _after(connector, "on_epoch_end", self._read)
        _after(connector, "log_metrics", self._read_the_loggers_share)
        _after(connector, "teardown", self._read)  # it moves all values to the host

    def _read_now_and_then(self, connector: Any) -> None:
        if time.monotonic() - self._read_at >= _SHORTEST_PAUSE:
            self._read(connector)

    def _read(self, connector: Any) -> None:
        trainer = connector.trainer
        if trainer.sanity_checking:
            return
        self._read_at = time.monotonic()
        values = _numbers(connector._callback_metrics)
        values.update(_numbers(connector._progress_bar_metrics))
        if trainer.optimizers and "learning_rate" not in connector._callback_metrics:
            rate = trainer.optimizers[0].param_groups[0].get("lr")
            values.update(_numbers({"learning_rate": rate}))
        self._report_changes(values)

    def _read_the_loggers_share(self, connector: Any, metrics: Any, *_: Any, **__: Any) -> None:
        if connector.trainer.loggers and not connector.trainer.sanity_checking:
            self._report_changes(_numbers(metrics, already_fetched=True))

    def _report_changes(self, values: Values) -> None:
        """The tables keep an evaluation's figures until the next, which is no news of them."""
        before = self._reported
        news = {name: x for name, x in values.items() if name not in before or before[name] != x}
        before.update(news)
        self._report(news)


def _after(owner: object, method: str, follow_up: Callable[..., None]) -> None:
    def wrapper(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        with contextlib.suppress(Exception):  # no figure is worth the training
            follow_up(*args, **kwargs)
        return result

    wrap(owner, wrapper, method)
