"""The kernel's count of out-of-memory kills: the only evidence that a SIGKILL was one."""

import os

from .kernel_files import field, read


class OomCounter:
    def __init__(self, root: str = "/") -> None:
        groups = os.path.join(root, "sys/fs/cgroup")
        paths = []
        for line in read(os.path.join(root, "proc/self/cgroup")).splitlines():
            _, controllers, group = line.split(":", 2)
            if "memory" in controllers.split(","):
                paths.append(f"{groups}/memory{group}/memory.oom_control")
                paths.append(f"{groups}/memory/memory.oom_control")  # as a container sees it
            elif not controllers:
                paths.append(f"{groups}{group}/memory.events")
        paths.append(os.path.join(root, "proc/vmstat"))
        self._path = next((path for path in paths if field(path, "oom_kill")), "")
        self.reset()

    def reset(self) -> None:
        self._known = self._count()

    def rose(self) -> bool:
        """Whether the kernel has killed for memory since `reset`."""
        return self._count() > self._known

    def _count(self) -> int:
        return int(field(self._path, "oom_kill") or 0)
