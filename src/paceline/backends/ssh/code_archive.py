"""The agent and the code as they were at the submission, also for a host that comes later."""

from __future__ import annotations

import functools
import io
import threading
import zipfile
from collections.abc import Iterable
from typing import TYPE_CHECKING

from paceline.agent.system import digests
from paceline.agent.system.code_folder import LeftAlone
from paceline.backends import revising
from paceline.backends.run_folder import RunFolder
from paceline.backends.ssh.on_host import installing
from paceline.backends.ssh.session import Session

if TYPE_CHECKING:
    from paceline.job.bundle import Bundle

_AGENT = "paceline/"


def store(code: Bundle, folder: RunFolder) -> None:
    """Not compressed, since most of it is likely to be on the hosts already."""
    from paceline.job import bundle

    with zipfile.ZipFile(folder.code_archive, "w") as archive:
        if code.workdir:
            archive.writestr(bundle.member(f"{code.workdir}/", bundle.FOLDER_MODE), b"")
        for entry in (*bundle.our_files(), *bundle.with_text_names(code.entries, "--code")):
            archive.writestr(bundle.member(entry.name, entry.mode), entry.read())


class CodeArchive:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._archive = zipfile.ZipFile(folder.code_archive)
        self._digests = {
            member.filename: digests.of_file(member.external_attr >> 16, self._archive.read(member))
            for member in self._archive.infolist()
        }
        self._agent = {x: digest for x, digest in self._digests.items() if x.startswith(_AGENT)}
        self._code = {x: digest for x, digest in self._digests.items() if x not in self._agent}
        self._packing = threading.Lock()
        self._pack_once = functools.lru_cache(maxsize=2)(self._pack)

    def install(self, session: Session, run: str) -> str:
        """Send what the host lacks. Return the path of the agent's entry point."""
        version = digests.of_value(sorted(self._agent.items()))
        agent = f"{run.rpartition('/')[0]}/{installing.CACHE}/agent-{version}"
        has_the_agent, has_the_code = session.call(installing.begin, run, agent)
        if not has_the_agent:
            session.call(installing.unpack_into, agent, self._packed(self._agent))
        if self._code and not has_the_code:
            self._send_the_code(session, run)
        return f"{agent}/paceline/agent/boot.py"

    def _send_the_code(self, session: Session, run: str) -> None:
        missing = self._packed(session.call(installing.reuse, run, self._code))
        home = revising.home_of(self._folder)
        if home is None or home.id == self._folder.id:
            session.call(installing.unpack_into, run, missing)
            return
        workdir = next(name for name in self._code if name.endswith("/"))
        files = {name: digest for name, digest in self._code.items() if name != workdir}
        left = session.call(installing.unpack_into_its_home, run, [*home], files, workdir, missing)
        path = f"{run.rpartition('/')[0]}/{home.id}/code"
        revising.report(LeftAlone(*left), path, self._folder)

    def _packed(self, names: Iterable[str]) -> bytes:
        """Most hosts lack the same files."""
        with self._packing:
            return self._pack_once(tuple(name for name in names if name in self._digests))

    def _pack(self, names: tuple[str, ...]) -> bytes:
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as packed:
            for name in names:
                member = zipfile.ZipInfo(name)
                member.external_attr = self._archive.getinfo(name).external_attr
                packed.writestr(member, self._archive.read(name), zipfile.ZIP_DEFLATED, 1)
        return buffer.getvalue()
