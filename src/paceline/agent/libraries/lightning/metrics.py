"""The metrics of a Lightning epoch so far. No checkpoint holds them, yet schedulers act on them."""

from __future__ import annotations

from typing import Any


class RunningMetrics:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._torchmetrics = {
            name: module
            for name, module in trainer.lightning_module.named_modules()
            if hasattr(module, "_defaults") and hasattr(module, "_update_count")
        }
        self._restored: dict[str, Any] = {}
        """Sums of `self.log`, each until the script has logged that name again."""

    def capture(self) -> dict[str, Any]:
        logged = {
            key: (result.value, getattr(result, "cumulated_batch_size", None))
            for key, result in self._results().items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        modules = {
            name: {field: getattr(metric, field) for field in (*metric._defaults, "_update_count")}
            for name, metric in self._torchmetrics.items()
        }
        latest = dict(self._trainer._logger_connector._callback_metrics)
        return {"logged": {**self._restored, **logged}, "modules": modules, "latest": latest}

    def restore(self, stored: dict[str, Any], is_own: bool) -> None:
        """Another rank's sums would count its samples twice."""
        self._trainer._logger_connector._callback_metrics.update(stored["latest"])
        if not is_own:
            return
        self._restored = stored["logged"]
        for name in self._torchmetrics.keys() & stored["modules"].keys():
            for field, value in stored["modules"][name].items():
                setattr(self._torchmetrics[name], field, value)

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
