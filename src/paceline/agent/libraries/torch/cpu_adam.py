"""DeepSpeed's Adam for CPUs, which keeps a part of its state in native code."""

from __future__ import annotations

from typing import Any

import torch


def catch_up(optimizer: Any) -> None:
    """After a load. It multiplies its betas step by step, but after a jump it takes their power.

    That rounds otherwise. So it takes all of the earlier steps again, on a single number.
    """
    steps = max((int(state.get("step", 0)) for state in optimizer.state.values()), default=0)
    group = optimizer.param_groups[-1]
    settings = (0.0, *group["betas"], group["eps"], 0.0, group["bias_correction"])
    weight_gradient_and_moments = torch.zeros(4, 1, dtype=torch.float32, device="cpu").unbind()
    for step in range(1, steps + 1):
        optimizer.ds_opt_adam.adam_update(
            optimizer.opt_id, step, *settings, *weight_gradient_and_moments
        )
