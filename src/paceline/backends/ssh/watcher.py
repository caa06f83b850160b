"""A process on the submitting machine, one for each live run, which alone talks to the hosts.

It copies their logs, passes on commands, and starts an agent on a host that has come back. The job
does not depend on it, and the next command that looks at the run starts another if it is gone.
Its one line of output says that the run's folder is up to date, or why the job could not start.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

from paceline.agent.formats.commands import BY_LINE, Command
from paceline.backends.platform_log import PlatformLog
from paceline.backends.run_folder import RunFolder
from paceline.backends.ssh import hosts_state, meeting, site
from paceline.backends.ssh.decisions import HostState, JobOnHosts
from paceline.backends.ssh.host_supervisor import HostSupervisor
from paceline.backends.ssh.hosts_state import HostsState
from paceline.backends.ssh.launcher import AgentLauncher, MeetingPlace
from paceline.backends.ssh.log_mirror import LogMirror
from paceline.backends.ssh.meeting import Visit
from paceline.backends.ssh.problems import HostError
from paceline.backends.ssh.session import Session
from paceline.job.files import read_json

_POLL = 0.02
_LONGEST_OUT_OF_TOUCH = 3600.0


class Watcher:
    def __init__(self, folder: RunFolder) -> None:
        handle = read_json(folder.handle)
        self._folder = folder
        self._site: site.SshSettings = site.parse(handle["site"])
        self._launcher = AgentLauncher(folder, self._site, handle["output_dir"])
        self._platform_log = PlatformLog(folder)
        self._hosts_state = hosts_state.read(folder)
        self._addresses = list(self._hosts_state.addresses) or [""] * len(self._site.hosts)
        self._supervisors: list[HostSupervisor] = []
        self._commands_taken = 0
        self._size = len(self._site.hosts)
        self._is_ending = False

    def run(self, is_new: bool) -> None:
        visits = [self.new_visit(node) for node in range(len(self._site.hosts))]
        try:
            if is_new:
                self._launch(visits)
            self._supervisors = [self._supervisor_for(visit, is_new) for visit in visits]
            self._take_commands(are_old=not is_new)
            for supervisor in self._supervisors:
                supervisor.begin()
            self._watch()
        finally:
            for supervisor in self._supervisors:
                supervisor.end()
            for supervisor in self._supervisors:
                supervisor.join()
            if not self._supervisors:
                meeting.close(visits)

    def new_visit(self, node: int) -> Visit:
        # The agent of the terminal that submitted the job may be gone.
        if socket := read_json(self._folder.handle).get("ssh_agent"):
            os.environ["SSH_AUTH_SOCK"] = socket
        return Visit(node, Session(self._site, self._site.hosts[node].name))

    def rendezvous_for(self, visit: Visit) -> MeetingPlace:
        """Of a host that joins a job which has begun."""
        port, node = self._hosts_state.port, visit.node
        if node == self._hosts_state.first:
            others = [
                address for at, address in enumerate(self._addresses) if address and at != node
            ]
            return MeetingPlace(True, self._addresses[node], port, others)
        running = self._job().running
        called = self._supervisors[running[0].node if running else self._hosts_state.first].visit
        assert visit.facts
        known, own = self._addresses[called.node], visit.facts.addresses
        # An address that both have, such as Docker's, leads back to the caller.
        candidates = [x for x in (called.facts.addresses if called.facts else []) if x not in own]
        called.port = port
        trials = meeting.reach(visit.session, called, candidates or [known])
        trial = next((x for x in trials if x.address == known), trials[0])
        self._addresses[called.node], self._addresses[node] = trial.address, trial.own_address
        return MeetingPlace(False, trial.address, port, [])

    def _launch(self, visits: list[Visit]) -> None:
        """Nothing is made on any host until enough are known to be fit."""
        config, launcher = self._launcher.config, self._launcher

        def require_enough() -> list[Visit]:
            good = [visit for visit in visits if visit.is_good]
            if len(good) < config.min_nodes:
                raise meeting.failure(visits)
            return good

        meeting.log_in(self._site, visits, launcher.folders, config.min_nodes)
        require_enough()
        if config.max_nodes > 1:
            meeting.find_addresses(visits, config.port)
        first = require_enough()[0]
        self._addresses = [(x.address or "127.0.0.1") * x.is_good for x in visits]
        self._write(HostsState(first=first.node, port=first.port))
        meeting.on_each(visits, launcher.install)
        require_enough()
        rendezvous = MeetingPlace(True, self._addresses[first.node], first.port, [])
        launcher.start(first, rendezvous)
        joining = rendezvous._replace(coordinates=False)
        meeting.on_each((x for x in visits if x is not first), lambda x: launcher.start(x, joining))
        self._tell_of_the_hosts(require_enough(), visits)

    def _tell_of_the_hosts(self, good: list[Visit], visits: list[Visit]) -> None:
        names = [f"{x.session.name} ({x.address})" if x.address else x.session.name for x in good]
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
        assert good[0].facts
        self._platform_log.note(f"on {listed}, with {good[0].facts.python}")
        for error in (visit.error for visit in visits if visit.error):
            text = f"{error} The job starts without this host, and adds it once it answers"
            self._platform_log.warn(text)

    def _supervisor_for(self, visit: Visit, is_new: bool) -> HostSupervisor:
        state = HostState(visit.node, visit.session.name, bool(self._addresses[visit.node]))
        state.is_known = state.is_alive = is_new and visit.is_good
        state.problem = visit.error.problem if visit.error else ""
        return HostSupervisor(
            state, visit, self._launcher, LogMirror(self._folder, visit.node), self
        )

    def _job(self) -> JobOnHosts:
        config = self._launcher.config
        return JobOnHosts(
            hosts=[supervisor.state for supervisor in self._supervisors],
            first=self._hosts_state.first,
            least=config.min_nodes,
            size=self._size,
            allows_takeover=config.allows_takeover,
            join_timeout=config.join_timeout,
            is_ending=self._is_ending,
        )

    def _watch(self) -> None:
        has_reported, in_touch_at, sizes = False, time.monotonic(), None
        while self._folder.path.exists() and not self._hosts_state.is_over:
            self._take_commands(are_old=False)
            # First the hosts, then the logs: one that is seen to have ended has none to come.
            hosts = [HostState(**vars(supervisor.state)) for supervisor in self._supervisors]
            if sizes != (sizes := [supervisor.events_size for supervisor in self._supervisors]):
                self._read_the_events()
            if all(host.is_known or host.problem for host in hosts):
                self._act(self._job()._replace(hosts=hosts))
                if not has_reported:
                    has_reported = report("")
            if not self._hosts_state.is_out_of_touch:
                in_touch_at = time.monotonic()
            elif time.monotonic() - in_touch_at > _LONGEST_OUT_OF_TOUCH:
                return
            time.sleep(0 if self._hosts_state.is_over else _POLL)

    def _read_the_events(self) -> None:
        dropped = {name for names in self._platform_log.dropped.values() for name in names}
        for supervisor in self._supervisors:
            supervisor.state.is_dropped = supervisor.state.name in dropped
        if self._platform_log.verdict and not self._is_ending:
            self._pass_on(Command.STOP)  # an agent that had not joined yet would not hear of it

    def _take_commands(self, are_old: bool) -> None:
        lines = hosts_state.commands(self._folder)[self._commands_taken :]
        self._commands_taken += len(lines)
        for line in lines:
            word, _, number = line.partition(" ")
            if word == hosts_state.SIZE:
                self._size = int(number)
            elif word == hosts_state.CANCEL:
                self._cancel()
            elif (command := BY_LINE.get(line)) and (command.is_a_stop or not are_old):
                self._pass_on(command)

    def _pass_on(self, command: Command) -> None:
        self._is_ending = self._is_ending or command.is_a_stop
        running = self._job().running
        for supervisor in self._supervisors:
            if command is not Command.STACKS or supervisor.state in running[:1]:
                supervisor.tell(command)

    def _cancel(self) -> None:
        self._is_ending = True
        for supervisor in self._supervisors:
            supervisor.is_to_kill = True
            supervisor.wake()

    def _act(self, job: JobOnHosts) -> None:
        is_starting = any(supervisor.is_to_start for supervisor in self._supervisors)
        for host, supervisor in zip(job.hosts, self._supervisors, strict=True):
            has_room = len(job.running) + sum(x.is_to_start for x in self._supervisors) < job.size
            is_current = host == supervisor.state and not (
                supervisor.is_to_start or supervisor.is_resting
            )
            if has_room and is_current and job.whom_to_join(host):
                supervisor.is_to_start = is_starting = True
                supervisor.wake()
        for host in job.surplus:
            self._supervisors[host.node].state.is_leaving = True
            self._supervisors[host.node].tell(Command.LEAVE)
        if job.is_hopeless and not self._is_ending:
            self._cancel()
        has_verdict = job.is_ending and self._platform_log.verdict is not None
        is_out_of_touch = job.is_out_of_touch and not has_verdict
        is_settled = list(job.hosts) == [supervisor.state for supervisor in self._supervisors]
        goes_on = job.running or is_starting or is_out_of_touch or job.may_begin_again
        state = "running" if goes_on or not is_settled else "failed"
        # An agent that keeps dying explains why others cannot reach it.
        troubled = (
            [host for host in job.hosts if host.quick_deaths] if job.is_hopeless else job.hosts
        )
        problems = [host.problem for host in troubled if host.problem and not host.is_dropped]
        detail = " ".join(problems[:3]).rstrip(".")
        self._write(
            self._hosts_state._replace(state=state, detail=detail, is_out_of_touch=is_out_of_touch)
        )

    def _write(self, new: HostsState) -> None:
        new = new._replace(addresses=list(self._addresses))
        if new.is_over:
            for path in (self._folder.private, self._folder.code_archive):
                path.unlink(missing_ok=True)
        if new != self._hosts_state:
            new.write(self._folder)
            self._hosts_state = new


def report(problem: str) -> bool:
    with contextlib.suppress(BrokenPipeError):  # the command may have been interrupted
        os.write(1, json.dumps(problem).encode() + b"\n")
    return True


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        Watcher(RunFolder(Path(sys.argv[1]))).run(is_new=sys.argv[2] == "new")
    except HostError as error:
        report(str(error))
