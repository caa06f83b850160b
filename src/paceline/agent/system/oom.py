"""The kernel's count of out-of-memory kills: the only evidence that a SIGKILL was one."""

from __future__ import annotations

import contextlib
import os


def _count(path: str) -> int | None:
    with contextlib.suppress(OSError), open(path) as file:
        for line in file:
            name, _, value = line.partition(" ")
            if name == "oom_kill":
                return int(value)
    return None


class OomCounter:
    def __init__(self, root: str = "/") -> None:
        groups = os.path.join(root, "sys/fs/cgroup")
        paths = []
        with contextlib.suppress(OSError), open(os.path.join(root, "proc/self/cgroup")) as file:
            for line in file:
                _, controllers, group = line.strip().split(":", 2)
                if "memory" in controllers.split(","):
                    paths.append(f"{groups}/memory{group}/memory.oom_control")
                    paths.append(f"{groups}/memory/memory.oom_control")  # as a container sees it
                elif not controllers:
                    paths.append(f"{groups}{group}/memory.events")
        paths.append(os.path.join(root, "proc/vmstat"))
        self._path = next((path for path in paths if _count(path) is not None), "")
        self._known = 0
        self.reset()

    def reset(self) -> None:
        self._known = _count(self._path) or 0

    def rose(self) -> bool:
        """Whether the kernel has killed for memory since `reset`."""
        return (_count(self._path) or 0) > self._known
