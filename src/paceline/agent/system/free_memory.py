"""How much more memory this process could take, on its machine and in its container."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple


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
    machine = _table(os.path.join(root, "proc/meminfo")).get("MemAvailable:", 0) * 1024
    return min([machine, *_room_in_control_groups(root)])


def _room_in_control_groups(root: str) -> Iterator[int]:
    for line in _read(os.path.join(root, "proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        files = _VERSION_1 if controllers else _VERSION_2
        names = [name for name in group.split("/") if name]
        for depth in range(len(names) + 1):  # the limit of any group above ours holds too
            folder = os.path.join(root, "sys/fs/cgroup", files.folder, *names[:depth])
            limit, usage = _read(f"{folder}/{files.limit}"), _read(f"{folder}/{files.usage}")
            if limit.isdigit() and usage.isdigit():
                cache = _table(f"{folder}/memory.stat").get(files.cache_key, 0)
                yield int(limit) - int(usage) + cache


def _read(path: str) -> str:
    with contextlib.suppress(OSError), open(path) as file:
        return file.read().strip()
    return ""


def _table(path: str) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, _read(path).splitlines())}
