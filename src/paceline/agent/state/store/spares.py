"""Other disks, for a snapshot that cannot be written where it belongs."""

from __future__ import annotations

import contextlib
import os
import stat

from ...formats.agent_config import AgentConfig


def folders(config: AgentConfig) -> list[str]:
    """Only those that outlast the job, and that a later run can reach."""
    platform = config.platform_config
    if platform and platform.to_stdout:  # a container, whose disks go with it
        return []
    parents = [os.path.dirname(os.path.dirname(config.log))]  # it holds the folders of all runs
    if platform is None or platform.is_on_users_hosts:
        parents.append("/var/tmp")
    return [os.path.join(parent, f"paceline-spare-{os.getuid()}") for parent in parents]


def is_private(folder: str) -> bool:
    """Whoever else could write there could have a worker unpickle anything."""
    try:
        facts = os.lstat(folder)
    except OSError:
        return False
    return stat.S_ISDIR(facts.st_mode) and facts.st_uid == os.getuid() and not facts.st_mode & 0o77


def make(folder: str) -> bool:
    with contextlib.suppress(OSError):
        os.mkdir(folder, 0o700)
    return is_private(folder)
