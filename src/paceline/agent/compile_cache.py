"""A lasting folder for the code that Inductor compiles, and for the Triton kernels that it makes.

torch's own is in the temporary folder, which a scheduler or a reboot may empty between two jobs.
The jobs of one user share ours as they would share that one, through Inductor's own locks. Those
are not to be trusted on a network's disk, and code for one machine may not suit another.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from typing import Callable

from .formats.agent_config import AgentConfig
from .state.store import spares

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"

_LOCAL_DISKS = ("ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "overlay")
_MOST_BYTES = 10 * 10**9
_SHARE_OF_THE_ROOM = 0.1
_MEASURE_EVERY = 3600
"""Seconds, since a large cache takes a while to measure."""


def claim(config: AgentConfig, warn: Callable[[str], None]) -> str | None:
    """For as long as this process lives. None leaves the choice to torch."""
    for folder in _candidates(config):
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(folder), mode=0o700, exist_ok=True)
            if _suits(os.path.dirname(folder)) and spares.make(folder):
                return _claim(folder, warn)
    return None


def _candidates(config: AgentConfig) -> list[str]:
    if config.platform_config and config.platform_config.to_stdout:
        return []  # a container, whose disks go with it
    beside_the_imports = os.path.join(os.path.dirname(config.cache_dir), "compiled-code")
    outputs = os.path.join(os.path.realpath(config.output_dir), "")
    folders = (beside_the_imports, f"/var/tmp/paceline-compiled-code-{os.getuid()}")
    return [x for x in folders if not os.path.realpath(x).startswith(outputs)]


def _suits(folder: str) -> bool:
    """Whether it is on a disk of this machine, from which libraries may be loaded."""
    path, found = os.path.join(os.path.realpath(folder), ""), ("", "")
    with open("/proc/self/mounts", errors="surrogateescape") as file:
        for _, place, kind, *_ in map(str.split, file):
            place = os.path.join(place.replace("\\040", " "), "")
            if path.startswith(place) and len(place) >= len(found[0]):
                found = place, kind
    return found[1] in _LOCAL_DISKS and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _claim(folder: str, warn: Callable[[str], None]) -> str:
    cache, stamp = os.path.join(folder, "inductor"), os.path.join(folder, "measured")
    in_use = os.open(os.path.join(folder, "in-use"), os.O_RDWR | os.O_CREAT, 0o600)
    is_due = not os.path.exists(stamp) or time.time() - os.path.getmtime(stamp) > _MEASURE_EVERY
    if is_due:
        size = _size(cache)
        if size > min(_MOST_BYTES, (size + shutil.disk_usage(folder).free) * _SHARE_OF_THE_ROOM):
            outcome = "so it was emptied" if _empty(cache, in_use) else "and another job uses it"
            warn(f"the compiled code in {cache} has grown to {size / 1e9:.1f} GB, {outcome}")
        else:
            with open(stamp, "w"):
                pass
    fcntl.flock(in_use, fcntl.LOCK_SH)
    return cache


def _empty(cache: str, in_use: int) -> bool:
    """All of it, since its files refer to each other."""
    try:
        fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    shutil.rmtree(cache, ignore_errors=True)
    return True


def _size(cache: str) -> int:
    total = 0
    for folder, _, names in os.walk(cache):
        for name in names:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(folder, name)).st_size
    return total
