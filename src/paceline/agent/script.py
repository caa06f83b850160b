"""The script as this node has it now, which `paceline restart` may change."""

from __future__ import annotations

import os

from .formats import revision
from .formats.agent_config import AgentConfig, with_arguments
from .formats.divergence import Course
from .formats.revision import Revision
from .system import revisions
from .system.code_folder import CodeFolder


class Script:
    def __init__(self, config: AgentConfig) -> None:
        self.command = config.command
        """As in `AgentConfig`."""
        self.revision = 0
        self.course = Course(config.back_to, config.skip)
        self.revised_files: dict[str, os.stat_result] = {}
        """Those that `paceline restart` has written, and that the job had not changed since."""
        self._config = config
        self._folder = os.path.dirname(config.log)

    def newest(self) -> Revision:
        """Of those that have reached this node."""
        platform = self._config.platform_config
        paths = [os.path.join(self._folder, revision.FILE_NAME)]
        if platform and platform.stored_revision:
            paths.append(platform.stored_revision)
        return max(map(revisions.read, paths), key=lambda found: found.number)

    def find(self, least: int) -> Revision | None:
        """None while the newest is older than that."""
        newest, platform = self.newest(), self._config.platform_config
        if newest.number >= least:
            return newest
        # Of `paceline node`s only one is told, and each has its own code and arguments.
        return Revision(least) if self._config.independent and not platform else None

    def take(self, new: Revision) -> list[str]:
        """Only while the node has no workers. Return warnings. Raises OSError."""
        folder = CodeFolder(self._folder, new.submitted, new.submitted_at)
        left_alone = revisions.apply(new, folder)
        self.revised_files = folder.untouched()
        if new.arguments is not None:
            changed = self._config._replace(command=with_arguments(self.command, new.arguments))
            self.command = changed.with_secrets(os.environ).command
        self.revision = new.number
        if new.number:
            self.course = Course(new.back_to, new.skip)
        return left_alone.warnings(folder.path)
