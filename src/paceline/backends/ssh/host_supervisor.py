"""Looks after one host, in a thread of the watcher: its session, its logs and its agent."""

from __future__ import annotations

import contextlib
import os
import select
import threading
import time
from typing import Protocol

from paceline.agent.formats.commands import Command
from paceline.backends.ssh import meeting
from paceline.backends.ssh.decisions import HostState
from paceline.backends.ssh.launcher import AgentLauncher, MeetingPlace
from paceline.backends.ssh.log_mirror import LogMirror
from paceline.backends.ssh.meeting import Visit
from paceline.backends.ssh.on_host import agents
from paceline.backends.ssh.problems import HostError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0
_PAUSE_AFTER_A_REFUSAL = 120.0  # many failed log-ins would get this machine banned
_QUICK_DEATH = 30.0


class Employer(Protocol):
    def new_visit(self, node: int) -> Visit: ...

    def rendezvous_for(self, visit: Visit) -> MeetingPlace: ...


class HostSupervisor:
    """Only its own thread changes `state`, apart from `is_leaving` and `is_dropped`."""

    def __init__(
        self,
        state: HostState,
        visit: Visit,
        launcher: AgentLauncher,
        logs: LogMirror,
        employer: Employer,
    ) -> None:
        self.state = state
        self.visit = visit
        self.is_to_start = False
        """Set by the watcher, and cleared once that has been tried."""
        self.is_to_kill = False
        self._launcher = launcher
        self._logs = logs
        self._employer = employer
        self._commands: list[Command] = []
        self._stop: Command | None = None
        self._is_done = False
        self._started_at = time.monotonic() if state.is_alive else None
        self._not_before = 0.0
        self._woken, self._waker = os.pipe()
        os.set_blocking(self._woken, False)
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def is_resting(self) -> bool:
        return time.monotonic() < self._not_before

    @property
    def events_size(self) -> int:
        return sum(x for name, x in self._logs.sizes.copy().items() if name.endswith(".events"))

    def begin(self) -> None:
        self._thread.start()

    def tell(self, command: Command) -> None:
        """A host that does not answer misses it, unless it is a stop."""
        if command.is_a_stop:
            self._stop = command
        self._commands.append(command)
        self.wake()

    def wake(self) -> None:
        os.write(self._waker, b".")

    def end(self) -> None:
        self._is_done = True
        self.wake()
        if not self.state.is_known:
            self.visit.session.abort()

    def join(self) -> None:
        self._thread.join(5)
        self.visit.session.abort()

    def _run(self) -> None:
        pause = _FIRST_PAUSE
        while not self._is_done:
            try:
                if self.visit.error:
                    raise self.visit.error
                if not self.visit.facts:
                    self.visit.log_in(self._launcher.folders)
                    self._commands[:] = filter(None, [Command.REVISE, self._stop])
                pause = _FIRST_PAUSE
                self._serve()
            except HostError as error:
                self.state.is_known, self.state.problem = False, error.problem
                pause = _PAUSE_AFTER_A_REFUSAL if error.needs_the_user else pause
            except OSError as error:
                self.state.problem = f"cannot keep the log of {self.state.name}: {error.strerror}."
                self.state.is_known, pause = False, _LONGEST_PAUSE
            self.is_to_start = False
            self.visit.session.close()
            if not self._is_done:
                self._forget_wakings()
                self._sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
                self.visit = self._employer.new_visit(self.state.node)

    def _serve(self) -> None:
        state, session = self.state, self.visit.session
        where = (self._launcher.run_folder(self.visit), state.node)
        known: bool | None = None
        while True:
            self._forget_wakings()
            if self._is_done:
                return
            if state.runs:
                self._pass_on_commands(*where)
            elif self.is_to_start:
                self._start()
                known = None
            news = session.call(agents.watch, *where, self._logs.sizes, known, until=self._woken)
            self._logs.add(news.pieces)
            known = None if news.has_more else news.is_alive
            if not news.has_more:
                self._note(news)

    def _pass_on_commands(self, run: str, node: int) -> None:
        commands = [self._commands.pop(0) for _ in range(len(self._commands))]
        if Command.REVISE in commands and not self._launcher.send_the_revision(self.visit):
            commands = [command for command in commands if command is not Command.REVISE]
        if lines := [command.line for command in commands]:
            self.visit.session.call(agents.tell, run, node, lines)
        if self.is_to_kill:
            self.visit.session.call(agents.kill, run, node)

    def _note(self, news: agents.News) -> None:
        state = self.state
        if news.is_alive and not state.is_known:
            state.problem = ""
        if not news.is_alive and (state.is_alive or not state.is_known):
            state.problem, state.gave_up = "", self._logs.gave_up
            self._count_a_death(news.complaint)
        state.idle, state.has_ended = news.idle, not news.is_alive
        state.is_alive, state.is_known = news.is_alive, True

    def _count_a_death(self, complaint: str) -> None:
        state, started, self._started_at = self.state, self._started_at, None
        is_quick = started is not None and time.monotonic() - started < _QUICK_DEATH
        if is_quick and state.is_known and not state.is_leaving:
            state.quick_deaths += 1
            last_line = complaint.rpartition("\n")[2].removeprefix("paceline: ")
            state.problem = f"the agent on {state.name} ended: {last_line or 'see its log'}."
            self._not_before = time.monotonic() + _FIRST_PAUSE * state.quick_deaths
        elif not is_quick:
            state.quick_deaths = 0
        state.is_leaving = False

    def _start(self) -> None:
        state = self.state
        try:
            rendezvous = self._employer.rendezvous_for(self.visit)
            state.was_used, state.has_ended = True, False
            self._launcher.install(self.visit)
            self._commands[:] = filter(None, [self._stop])
            self._launcher.start(self.visit, rendezvous)
        except meeting.BlockedError as error:
            state.problem, self._not_before = error.problem, time.monotonic() + 2 * _FIRST_PAUSE
        else:
            state.is_alive, state.gave_up, state.problem = True, False, ""
            self._started_at = time.monotonic()
        self.is_to_start = False

    def _forget_wakings(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._woken, 1 << 16)

    def _sleep(self, seconds: float) -> None:
        poller = select.poll()
        poller.register(self._woken, select.POLLIN)
        poller.poll(0 if self._is_done else seconds * 1000)
