"""Runs a job on hosts that answer SSH. The run's `watcher` talks to them on our behalf."""

from __future__ import annotations

import fcntl
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.agent.formats.agent_config import AgentConfig
from paceline.agent.formats.commands import Command
from paceline.backends.base import Finding, Placement, Plan, PlanContext
from paceline.backends.platform_log import locked
from paceline.backends.remote import Observation, Remote, UnreachableError
from paceline.backends.ssh import hosts_state
from paceline.job.errors import UsageError
from paceline.job.files import write_json

if TYPE_CHECKING:
    from paceline.job.spec import Job

# It starts sooner if Python does not set up its site-packages.
_WATCHER = (
    "import sys; sys.path += sys.argv[3:]; "
    "from paceline.backends.ssh import watcher; watcher.main()"
)
_PACKAGES = [str(Path(__file__).parents[3]), *filter(os.path.isabs, sys.path)]
_TIME_TO_DIE = 45.0


class Ssh(Remote):
    keeps_outputs = True
    shortest_pause, longest_pause, longest_back_off = 0.05, 0.25, 1.0

    def resolve_defaults(self, job: Job, context: PlanContext) -> Job:
        from paceline.backends.ssh.plan import resolve_defaults

        return resolve_defaults(job, context)

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.ssh.plan import plan

        return plan(job, context, self.folder)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        from paceline.backends.ssh import errands

        yield from errands.examine(self.handle, plan.payload.config)

    def create(self, plan: Plan) -> None:
        from paceline.backends.ssh import code_archive

        config, code, private = plan.payload
        write_json(self.folder.orders, config.to_json())
        self.folder.private.touch(0o600)
        self.folder.private.write_text(json.dumps(private))
        code_archive.store(code, self.folder)
        self._start_a_watcher("new")

    def observe(self) -> Observation:
        seen = hosts_state.read(self.folder)
        if not seen.addresses:
            return Observation("failed", "the submission was cut off before it reached a host")
        if not seen.is_over:
            self._start_a_watcher("again")
            seen = hosts_state.read(self.folder)
        if seen.is_out_of_touch:
            raise UnreachableError(f"{seen.detail}.")
        if not seen.is_over:
            return Observation(seen.state, seen.detail)
        with locked(self.folder.watcher_lock):  # once the watcher has closed its sessions
            detail = seen.detail or "its agents are gone, as after a reboot"
            return Observation(seen.state, f"no host runs the job any more: {detail}", "node-lost")

    def send_command(self, command: Command) -> None:
        self._tell_the_watcher(command.line)

    def cancel(self) -> None:
        if self.folder.over.exists() or not hosts_state.read(self.folder).addresses:
            return
        deadline = time.monotonic() + _TIME_TO_DIE
        try:
            self._tell_the_watcher(hosts_state.CANCEL)
            while self.observe().state in ("pending", "running"):
                if time.monotonic() > deadline:
                    detail = hosts_state.read(self.folder).detail or "A host does not answer"
                    raise UnreachableError(f"{detail}.")
                time.sleep(self.shortest_pause)
        except UnreachableError as error:
            self.folder.append_to_control(Command.STOP.line)
            remedy = "It is told to stop when it answers: this machine tries for an hour."
            raise UnreachableError(f"The job may still run: {error}", remedy=remedy) from None

    def discard(self) -> None:
        from paceline.backends.ssh import errands

        errands.remove(self.handle, self.folder.id, hosts_state.read(self.folder).addresses)

    def placement(self, job: Mapping[str, Any]) -> Placement | None:
        from paceline.backends.ssh import site

        config = AgentConfig.read(str(self.folder.orders))
        names_its_hosts = {"hosts", "hostfile"} & set(job.get("option", ()))
        hosts = () if names_its_hosts else site.parse(self.handle["site"]).hosts
        return Placement.of(config, hosts) if config.torchrun else None

    def find_a_result(self, submitted: Mapping[str, str]) -> str:
        from paceline.backends.ssh import errands

        addresses = hosts_state.read(self.folder).addresses
        return errands.find_a_result(self.handle, self.folder.id, addresses, submitted)

    def resize(self, nodes: int) -> None:
        self._tell_the_watcher(f"{hosts_state.SIZE} {nodes}")

    def _tell_the_watcher(self, line: str) -> None:
        self.observe()  # a watcher that starts later takes most commands for outdated
        self.folder.append_to_control(line)

    def _start_a_watcher(self, occasion: str) -> None:
        """Unless there is one. Return once it has heard from the hosts."""
        socket = os.environ.get("SSH_AUTH_SOCK")
        if socket and socket != self.handle.get("ssh_agent") and os.path.exists(socket):
            self.update_handle(ssh_agent=socket)
        lock, log = self.folder.watcher_lock, self.folder.watcher_output
        with lock.open("a") as held, log.open("a") as complaints:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            if hosts_state.read(self.folder).is_over:
                return
            watcher = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    "-c",
                    _WATCHER,
                    str(self.folder),
                    occasion,
                    *_PACKAGES,
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=complaints,
                cwd="/",
                pass_fds=[held.fileno()],
                start_new_session=True,
            )
        assert watcher.stdout
        try:
            with watcher.stdout:
                line = watcher.stdout.readline()
        except BaseException:
            watcher.terminate()
            watcher.wait()
            raise
        if line == b'""\n':
            threading.Thread(target=watcher.wait, daemon=True).start()  # or it would stay a zombie
            return
        watcher.wait()
        if line:
            raise UsageError(json.loads(line))
        said = log.read_text(errors="replace").strip().rpartition("\n")[2]
        raise UnreachableError(f"the process that talks to the hosts has ended: {said}.")
