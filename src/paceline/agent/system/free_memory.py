"""How much more memory this process could take, on its machine and in its container."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import NamedTuple

from .kernel_files import field, read


class _Files(NamedTuple):
    """A control group's, which versions 1 and 2 name differently."""

    folder: str
    limit: str
    usage: str
    cache_key: str


_VERSION_1 = _Files(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
)
_VERSION_2 = _Files("", "memory.max", "memory.current", "inactive_file")


def available(root: str = "/") -> int:
    """In bytes."""
    machine = field(os.path.join(root, "proc/meminfo"), "MemAvailable").removesuffix("kB")
    return min([int(machine or 0) * 1024, *_room_in_control_groups(root)])


def _room_in_control_groups(root: str) -> Iterator[int]:
    for line in read(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        names = [name for name in group.split("/") if name]
        for depth in range(len(names) + 1):  # the limit of any group above ours holds too
            folder = os.path.join(root, "sys/fs/cgroup", files.folder, *names[:depth])
            limit, usage = read(f"{folder}/{files.limit}"), read(f"{folder}/{files.usage}")
            if limit.isdigit() and usage.isdigit():
                cache = int(field(f"{folder}/memory.stat", files.cache_key) or 0)
                yield int(limit) - int(usage) + cache
