"""Copies of one node's logs in the run's folder, byte for byte."""

from __future__ import annotations

import base64
import os
from collections.abc import Iterable

from paceline.agent.formats import events
from paceline.agent.formats.agent_config import AGENT_KILLED
from paceline.agent.logs.files import LATEST_SEGMENTS, segment_path, segments_among
from paceline.backends.platform_log import events_in
from paceline.backends.run_folder import RunFolder
from paceline.backends.ssh.on_host import agents


class LogMirror:
    def __init__(self, folder: RunFolder, node: int) -> None:
        self._folder = folder.path
        self._node = node
        self._names = agents.log_names(node)
        names = filter(self._names.fullmatch, os.listdir(folder.path))
        self.sizes = {name: (folder.path / name).stat().st_size for name in names}

    @property
    def lives(self) -> int:
        """How many agents the node has had."""
        return max((int(name.split("-")[1]) + 1 for name in self.sizes), default=0)

    @property
    def gave_up(self) -> bool:
        logged = events_in(self._folder / f"node-{self.lives - 1:04}-{self._node}.events")
        endings = [event for event in logged if isinstance(event, events.NodeLeft)]
        return any(x.state == "failed" and x.reason != AGENT_KILLED for x in endings)

    def add(self, pieces: Iterable[agents.LogPiece]) -> None:
        """A host may name no file but its own logs."""
        for name, offset, encoded in pieces:
            if self._names.fullmatch(name) and offset == self.sizes.get(name, 0):
                with (self._folder / name).open("ab") as file:
                    file.write(base64.b64decode(encoded))
                    self.sizes[name] = file.tell()
                if not offset:
                    self._drop_old_segments()

    def _drop_old_segments(self) -> None:
        """As the agent does."""
        for name, numbers in segments_among(self.sizes).items():
            for number in numbers:
                if 0 < number <= max(numbers) - LATEST_SEGMENTS:
                    (self._folder / segment_path(name, number)).unlink(missing_ok=True)
