"""Passes on what `Trainer` logs."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from ..logged_values import Values, numbers
from ..wrapping import wrap


def follow(module: Any, report: Callable[[Values], None]) -> None:
    base: Any = getattr(module, "TrainerCallback", None)
    if base is None:
        return

    class PacelineCallback(base):  # type: ignore[misc]
        def on_log(self, *_: object, logs: Any = None, **__: object) -> None:
            with contextlib.suppress(Exception):  # no figure is worth the training
                values = numbers(logs)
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
