"""Which accelerators the workers will see, found without importing a framework."""

from __future__ import annotations

import glob
import itertools
import os
import re
import shutil
from collections.abc import Mapping
from typing import NamedTuple

from .kernel_files import field, read

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
_HABANA = "HABANA_VISIBLE_MODULES"
_LISTED_DEVICE = re.compile(r"^\s*(GPU|MIG) (?:.*\(UUID: ([^)]+)\))?", re.MULTILINE)


class Devices(NamedTuple):
    ids: list[str]
    variable: str
    """The variable that narrows them."""
    source: str
    """Where the list came from, for the user."""
    maker: str = "NVIDIA GPU"
    has_a_driver: bool = True


class _Card(NamedTuple):
    uuid: str
    slices: list[str]
    """The UUIDs of its MIG devices."""


def visible(env: Mapping[str, str], root: str = "") -> Devices:
    """Those that a driver has and the variables leave. `root`: where /dev, /proc and /sys are."""
    return _from_a_driver(env, root) or _listed(env)._replace(ids=[])


def assumed(env: Mapping[str, str]) -> Devices:
    """As `visible`, but with no driver that we know, the variables are taken at their word.

    That is enough to share devices out and to name them, and not to count workers by.
    """
    return _from_a_driver(env, "") or _listed(env)


def _from_a_driver(env: Mapping[str, str], root: str) -> Devices | None:
    if cards := _nvidia_cards(env, root):
        return _of_nvidia(cards, env)
    if count := _amd_count(root):
        if _ROCR in env:  # the runtime below HIP hides the others, and numbers these anew
            count = len(_narrowed(count, env, [_ROCR], "AMD GPU").ids)
        if _ROCR in env and _HIP not in env:
            return Devices(_parse(env[_ROCR])[:count], _ROCR, f"{_ROCR}={env[_ROCR]}", "AMD GPU")
        return _narrowed(count, env, [_HIP, _CUDA], "AMD GPU")
    if count := _gaudi_count(root):
        ids = _parse(env[_HABANA]) if _HABANA in env else _indices(count)
        source = f"{_HABANA}={env[_HABANA]}" if _HABANA in env else "the Gaudi driver"
        return Devices(ids, _HABANA, source, "Gaudi")
    return None


def _listed(env: Mapping[str, str]) -> Devices:
    makers = {_CUDA: "NVIDIA GPU", _HIP: "AMD GPU", _ROCR: "AMD GPU", _HABANA: "Gaudi"}
    for variable, maker in makers.items():
        if variable in env:
            source = f"{variable}={env[variable]}"
            return Devices(_parse(env[variable]), variable, source, maker, has_a_driver=False)
    return Devices([], _CUDA, "")


def describe(found: Devices) -> str:
    """The kind of hardware: the accelerators, or else the cores."""
    if found.ids:
        cards = sorted(glob.glob("/proc/driver/nvidia/gpus/*/information"))
        model = _model(cards[0], "Model") if cards else ""
        return f"{len(found.ids)} x {model or found.maker}"
    model = _model("/proc/cpuinfo", "model name") or os.uname().machine
    return f"1 core of {model}" if cores() == 1 else f"{cores()} cores of {model}"


def cores() -> int:
    """Those that we may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _model(path: str, name: str) -> str:
    return " ".join(field(path, name).split())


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


def _narrowed(count: int, env: Mapping[str, str], variables: list[str], maker: str) -> Devices:
    """By the first of the variables that is set."""
    for variable in variables:
        if variable in env:
            ids = itertools.takewhile(
                lambda x: not x.isdigit() or int(x) < count, _parse(env[variable])
            )
            return Devices(list(ids), variable, f"{variable}={env[variable]}", maker)
    return Devices(_indices(count), variables[0], f"the {maker.split()[0]} driver", maker)


def _of_nvidia(cards: list[_Card], env: Mapping[str, str]) -> Devices:
    slices = [uuid for card in cards for uuid in card.slices]
    if slices and _CUDA not in env:
        return Devices(slices, _CUDA, "the NVIDIA driver")
    found = _narrowed(len(cards), env, [_CUDA], "NVIDIA GPU")
    uuids = [card.uuid for card in cards] + slices

    def exists(id: str) -> bool:
        """CUDA takes the start of a UUID, if only one device has it. Older MIG ids hold a path."""
        if id.isdigit() or not all(uuids) or (slices and "/" in id):
            return True
        return sum(uuid.startswith(id) for uuid in uuids) == 1

    return found._replace(ids=list(itertools.takewhile(exists, found.ids)))


def _nvidia_cards(env: Mapping[str, str], root: str) -> list[_Card]:
    if env.get(_CUDA) == "":
        return []
    # Device files are instant, where nvidia-smi can take seconds. WSL has only the latter.
    files = glob.glob(f"{root}/dev/nvidia[0-9]*")
    cards = [_Card("", []) for path in files if _can_open(path)]
    has_slices = glob.glob(f"{root}/proc/driver/nvidia/capabilities/gpu*/mig/gi*")
    if files and not has_slices and "-" not in env.get(_CUDA, ""):
        return cards
    return _ask_nvidia_smi(env) or cards


def _ask_nvidia_smi(env: Mapping[str, str]) -> list[_Card]:
    program = shutil.which("nvidia-smi", path=env.get("PATH"))
    if not program:
        return []
    import subprocess

    try:
        done = subprocess.run([program, "-L"], capture_output=True, timeout=30, errors="replace")
    except (OSError, subprocess.TimeoutExpired):
        return []
    cards: list[_Card] = []
    for kind, uuid in _LISTED_DEVICE.findall(done.stdout):
        if kind == "GPU":
            cards.append(_Card(uuid, []))
        elif cards:
            cards[-1].slices.append(uuid)
    return cards


def _can_open(path: str) -> bool:
    """A scheduler's cgroup leaves other jobs' device files in sight, but refuses to open them."""
    try:
        os.close(os.open(path, os.O_RDONLY))
    except OSError:
        return False
    return True


def _amd_count(root: str) -> int:
    """A container sees all the host's cards in /sys, and only its own in /dev."""
    count = 0
    for node in glob.glob(f"{root}/sys/class/kfd/kfd/topology/nodes/*"):
        if read(f"{node}/gpu_id") not in ("", "0"):  # the CPUs are nodes too, with id 0
            minor = re.search(r"drm_render_minor (\d+)", read(f"{node}/properties"))
            count += minor is not None and _can_open(f"{root}/dev/dri/renderD{minor[1]}")
    return count


def _gaudi_count(root: str) -> int:
    vendors = glob.glob(f"{root}/sys/class/accel/accel[0-9]*/device/vendor")
    return sum(read(path) == "0x1da3" for path in vendors)
