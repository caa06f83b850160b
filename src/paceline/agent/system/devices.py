"""Which accelerators the workers will see, found without importing a framework."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
from collections.abc import Mapping
from typing import NamedTuple

_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HABANA_VISIBLE_MODULES",
)
_MAKERS = ("NVIDIA GPU", "AMD GPU", "AMD GPU", "Gaudi")


class Devices(NamedTuple):
    ids: list[str]
    variable: str
    """The variable that narrows them."""
    source: str
    """Where the list came from, for the user."""


def visible(env: Mapping[str, str]) -> Devices:
    for variable in _VARIABLES:
        if variable in env:
            ids = _parse(env[variable])
            if variable == _VARIABLES[0] and ids and (count := _nvidia_count(env)):
                # CUDA drops an index that does not exist, and all that follows it.
                bad = [at for at, id in enumerate(ids) if id.isdigit() and int(id) >= count]
                ids = ids[: bad[0]] if bad else ids
            return Devices(ids, variable, f"{variable}={env[variable]}")
    if count := _nvidia_count(env):
        return Devices(_indices(count), _VARIABLES[0], "the NVIDIA driver")
    if count := _amd_count():
        return Devices(_indices(count), _VARIABLES[1], "the AMD driver")
    if count := _gaudi_count():
        return Devices(_indices(count), _VARIABLES[3], "the Gaudi driver")
    return Devices([], _VARIABLES[0], "")


def describe(found: Devices) -> str:
    """The kind of hardware: the accelerators, or else the cores."""
    if found.ids:
        cards = sorted(glob.glob("/proc/driver/nvidia/gpus/*/information"))
        model = _field(cards[0], "Model") if cards else ""
        return f"{len(found.ids)} x {model or _MAKERS[_VARIABLES.index(found.variable)]}"
    model = _field("/proc/cpuinfo", "model name") or os.uname().machine
    return f"1 core of {model}" if cores() == 1 else f"{cores()} cores of {model}"


def cores() -> int:
    """Those that we may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _field(path: str, name: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        for key, _, value in (line.partition(":") for line in file):
            if key.strip() == name:
                return " ".join(value.split())
    return ""


def _indices(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def _parse(value: str) -> list[str]:
    """Indices, `GPU-` and `MIG-` ids. As in CUDA, the list ends at the first invalid entry."""
    ids: list[str] = []
    for entry in map(str.strip, value.split(",")):
        if entry in ids:
            return []  # CUDA shows no device at all when one is repeated
        if not ((entry.isascii() and entry.isdigit()) or entry.startswith(("GPU-", "MIG-"))):
            break
        ids.append(entry)
    return ids


def _nvidia_count(env: Mapping[str, str]) -> int:
    # Device files are instant, where nvidia-smi can take seconds. WSL has only the latter.
    if files := glob.glob("/dev/nvidia[0-9]*"):
        return sum(map(_can_open, files))
    program = shutil.which("nvidia-smi", path=env.get("PATH"))
    if not program:
        return 0
    import subprocess

    try:
        listing = subprocess.run([program, "-L"], capture_output=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())


def _can_open(path: str) -> bool:
    """A scheduler's cgroup leaves other jobs' device files in sight, but refuses to open them."""
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True


def _amd_count() -> int:
    ids = glob.glob("/sys/class/kfd/kfd/topology/nodes/*/gpu_id")
    return sum(_read(path) not in ("", "0") for path in ids)  # the CPUs are nodes too, with id 0


def _gaudi_count() -> int:
    vendors = glob.glob("/sys/class/accel/accel[0-9]*/device/vendor")
    return sum(_read(path) == "0x1da3" for path in vendors)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read().strip()
    except OSError:
        return ""
