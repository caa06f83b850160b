"""Gives a host its code, its config and its agent."""

from __future__ import annotations

import posixpath
import threading
from typing import NamedTuple

from paceline.agent.formats.agent_config import AgentConfig
from paceline.backends.run_folder import RunFolder
from paceline.backends.ssh import site
from paceline.backends.ssh.code_archive import CodeArchive
from paceline.backends.ssh.log_mirror import LogMirror
from paceline.backends.ssh.meeting import Visit
from paceline.backends.ssh.on_host import agents, machine
from paceline.backends.ssh.site import SshSettings
from paceline.job.files import read_json


class MeetingPlace(NamedTuple):
    coordinates: bool
    address: str
    port: int
    others: list[str]
    """Where the job may be going on, for a first node that has come back."""


def run_folder(place: SshSettings, visit: Visit, run_id: str) -> str:
    assert visit.facts
    return posixpath.join(site.below(visit.facts.home, place.folder), run_id)


class AgentLauncher:
    def __init__(self, folder: RunFolder, place: SshSettings, output_dir: str) -> None:
        self.config = AgentConfig.read(str(folder.orders))
        self.folders = [place.folder, output_dir]
        """Those that a host must be able to write to."""
        self._folder = folder
        self._place = place
        self._output_dir = output_dir
        self._archive: CodeArchive | None = None
        self._opening = threading.Lock()
        self._boots: dict[int, str] = {}

    def run_folder(self, visit: Visit) -> str:
        return run_folder(self._place, visit, self._folder.id)

    def archive(self) -> CodeArchive:
        with self._opening:
            self._archive = self._archive or CodeArchive(self._folder)
            return self._archive

    def install(self, visit: Visit) -> None:
        self._boots[visit.node] = self.archive().install(visit.session, self.run_folder(visit))
        self.send_the_revision(visit)

    def send_the_revision(self, visit: Visit) -> bool:
        """Return whether there is one."""
        ours = self._folder.revision
        if not ours.exists():
            return False
        visit.session.call(agents.store, f"{self.run_folder(visit)}/{ours.name}", ours.read_bytes())
        return True

    def start(self, visit: Visit, rendezvous: MeetingPlace) -> None:
        """After `install`."""
        config, private = self._config_of(visit, rendezvous), self._folder.private
        where = (self.run_folder(visit), visit.node, self._boots[visit.node])
        visit.session.call(agents.start, *where, config.to_json(), read_json(private))

    def _config_of(self, visit: Visit, rendezvous: MeetingPlace) -> AgentConfig:
        config, node, host = self.config, visit.node, self._place.hosts[visit.node]
        assert config.platform_config and visit.facts
        workdir = config.platform_config.workdir
        if not workdir:
            is_there = visit.session.call(machine.holds, self._place.cwd, "")
            workdir = self._place.cwd if is_there else visit.facts.home
        return config._replace(
            name=host.name,
            node_rank=node,
            coordinates=rendezvous.coordinates,
            host=rendezvous.address,
            port=rendezvous.port,
            procs=host.procs,
            env={**host.env, **config.env},
            python=config.python and visit.facts.python,
            output_dir=site.below(visit.facts.home, self._output_dir),
            log=f"node-{LogMirror(self._folder, node).lives:04}-{node}",
            platform_config=config.platform_config._replace(
                workdir=workdir,
                control=f"control-{node}",
                counters=f"counters-{node}.json",
                others=rendezvous.others,
            ),
        )
