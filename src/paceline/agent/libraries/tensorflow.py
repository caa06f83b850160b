"""TensorFlow."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable

from .interface import Runner, started_for_another
from .wrapping import wrap


def attach(runner: Runner, module: Any) -> None:
    def __init__(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if "TF_CONFIG" not in os.environ and runner.size > 1:
            runner.warn(started_for_another(runner, "TensorFlow", "tensorflow"))
        runner.meeting(False)
        result = real(*args, **kwargs)
        runner.meeting(True)
        return result

    def _push_tape(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        runner.computes()
        return real(*args, **kwargs)

    wrap(getattr(module, "CollectiveAllReduceExtended", None), __init__)
    if runner.resumes:
        backprop = sys.modules.get("tensorflow.python.eager.backprop")
        wrap(getattr(backprop, "GradientTape", None), _push_tape)
