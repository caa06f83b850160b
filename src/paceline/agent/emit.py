"""How `paceline.train` reaches the runner around its script, if there is one."""

from __future__ import annotations

import sys
from typing import Any

STRATEGY, COMPILE = "PACELINE_STRATEGY", "PACELINE_COMPILE"
STRATEGIES = ("ddp", "fast_ddp", "fsdp")

COOPERATIVE = "paceline_cooperative"
"""An attribute of a SIGTERM handler that only asks for a joint save, which a failure rules out."""


def _probe() -> Any:
    # The runner is another copy of this package, loaded under a private name.
    return getattr(sys.modules.get("_paceline"), "probe", None)


def metric(values: dict[str, float | None]) -> None:
    if probe := _probe():
        probe.metric(values)


def distributed() -> None:
    if probe := _probe():
        probe.awaits_distribute = False
