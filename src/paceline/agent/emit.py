"""How `paceline.train` reaches the runner around its script, if there is one."""

from __future__ import annotations

import sys

COOPERATIVE = "paceline_cooperative"
"""An attribute of a SIGTERM handler that only asks for a joint save, which a failure rules out."""


def metric(values: dict[str, float]) -> None:
    # The runner is another copy of this package, loaded under a private name.
    probe = getattr(sys.modules.get("_paceline"), "probe", None)
    if probe:
        probe.metric(values)
