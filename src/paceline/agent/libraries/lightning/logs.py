"""Passes on what Lightning logs."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, Callable

from ..logged_values import Values, numbers
from ..wrapping import wrap

_SHORTEST_PAUSE = 0.2  # the agent stores a value a second at most


class LogReader:
    """Reads its connector's tables. The trainer's properties would reduce them across the ranks."""

    def __init__(self, report: Callable[[Values], None]) -> None:
        self._report = report
        self._reported: Values = {}
        self._read_at = -math.inf

    def follow(self, connector: Any) -> None:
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
        values = numbers(connector._callback_metrics)
        values.update(numbers(connector._progress_bar_metrics))
        if trainer.optimizers and "learning_rate" not in connector._callback_metrics:
            rate = trainer.optimizers[0].param_groups[0].get("lr")
            values.update(numbers({"learning_rate": rate}))
        self._report_changes(values)

    def _read_the_loggers_share(self, connector: Any, metrics: Any, *_: Any, **__: Any) -> None:
        if connector.trainer.loggers and not connector.trainer.sanity_checking:
            self._report_changes(numbers(metrics, already_fetched=True))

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
