"""The metrics of a Lightning epoch so far. No checkpoint holds them, yet schedulers act on them."""

from __future__ import annotations

from typing import Any

from ...state.interface import Captured, Restoring


class RunningMetrics:
    name = "metrics"
    is_in_checkpoints = False

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._restored: dict[str, Any] = {}
        """Sums of `self.log`, each until the script has logged that name again."""

    def capture(self) -> Captured:
        logged = {
            key: (result.value, getattr(result, "cumulated_batch_size", None))
            for key, result in self._results().items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        latest = dict(self._trainer._logger_connector._callback_metrics)
        return Captured(own={"logged": {**self._restored, **logged}, "latest": latest})

    def restore(self, saved: Captured, how: Restoring) -> None:
        """Another rank's sums would count its samples twice."""
        self._trainer._logger_connector._callback_metrics.update(saved.own["latest"])
        if not how.is_own:
            return
        self._restored = saved.own["logged"]
        for name, fields in saved.own.get("modules", {}).items():  # format 1, for torchmetrics
            vars(self._trainer.lightning_module.get_submodule(name)).update(fields)

    def add_what_was_restored(self) -> None:
        """Lightning makes a sum only at the first `self.log` of its name."""
        results = self._results()
        for key in self._restored.keys() & results.keys():
            result, (value, samples) = results[key], self._restored.pop(key)
            if result.meta.is_max_reduction or result.meta.is_min_reduction:
                result.value = result.meta.reduce_fx(value, result.value)
            else:
                result.value = value + result.value
            if samples is not None:
                result.cumulated_batch_size = samples + result.cumulated_batch_size

    def _results(self) -> Any:
        return self._trainer.fit_loop.epoch_loop._results
