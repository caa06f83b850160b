"""What accelerate and deepspeed ask torch and psutil, found without either."""

from __future__ import annotations

import os
from pathlib import Path

from paceline.agent.system import devices

_GAUDI = "HABANA_VISIBLE_MODULES"


def device_variable() -> str:
    """The one that these launchers narrow devices with. On AMD's GPUs too it is CUDA's."""
    return _GAUDI if devices.assumed(os.environ).variable == _GAUDI else "CUDA_VISIBLE_DEVICES"


def physical_cores() -> int:
    """Of those that we may use. The threads of one core count once."""
    try:
        cpus = (Path(f"/sys/devices/system/cpu/cpu{cpu}") for cpu in os.sched_getaffinity(0))
        return len({(cpu / "topology/thread_siblings_list").read_text() for cpu in cpus})
    except (OSError, AttributeError):
        return devices.cores()
