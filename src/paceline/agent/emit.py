"""How `paceline.train` reaches the runner around its script, if there is one."""

from __future__ import annotations

import os
import sys
import warnings
from importlib import import_module
from typing import Any, Callable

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


def resuming() -> Any:
    """The runner's `Resuming`, if this very process is one of its workers."""
    found = getattr(_probe(), "resuming", None)
    return found if found and found.is_ours else None


def warn(text: str) -> None:
    if found := resuming():
        found.warn(text)
    else:
        warnings.warn(text, stacklevel=2)


def note(text: str) -> None:
    if found := resuming():
        found.note(text)
    else:
        print(f"paceline: {text}", file=sys.stderr)


def library(name: str) -> Any:
    """A module of `libraries`. The runner's copy, if there is one, so that its classes are too."""
    return import_module(f"{'_paceline' if resuming() else __package__}.libraries.{name}")


def check_at_the_end(check: Callable[[], object]) -> bool:
    """Have the script fail after all if `check` raises. False if no runner is there to do that."""
    if resuming():
        _probe().last_checks.append(check)
    return bool(resuming())


def sees_the_nodes_devices() -> bool:
    """Whether the worker is known to see the same GPUs as the others of its node."""
    probe = _probe()
    return bool(probe) and probe.given_devices == os.environ.get("CUDA_VISIBLE_DEVICES")


def distributed() -> None:
    if probe := _probe():
        probe.awaits_distribute = False
