"""This machine: an agent for each node, writing straight into the run's folder."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.agent.formats.agent_config import BOOT, TOKEN_VARIABLE, AgentConfig
from paceline.agent.formats.commands import BY_SIGNAL, ENDING_SIGNALS, Command
from paceline.agent.formats.revision import Revision
from paceline.agent.system import results
from paceline.backends import base, local_folder
from paceline.backends.base import Backend, Finding, JobLoader, Logs, Placement, Plan, PlanContext
from paceline.backends.local_logs import LocalLogs
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError, quote
from paceline.job.files import write_whole

if TYPE_CHECKING:
    from paceline.job.spec import Job


def _needs_utf8_mode() -> bool:
    """Under an ASCII locale, a job file's other characters could not be passed on."""
    return sys.getfilesystemencoding() in ("ascii", "utf-8")


def _slot(lock: Path) -> int:
    return int(lock.name.split(".")[0].removeprefix("node-"))


def _send(pid: int, number: int) -> None:
    """Another user's agent refuses it, which the caller must hear: it would wait for ever."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


class Local(Backend):
    """Each agent holds a lock on its `.lock` file for as long as anything below it lives."""

    is_local = keeps_outputs = True

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._workdir: str | None = None
        self._pipes: dict[str, int] = {}
        self._started: list[subprocess.Popen[bytes]] = []

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.local_plan import plan

        nodes = plan(job, context, self._folder)
        requests = [config.to_json() for config in nodes]
        return Plan(requests, nodes[0].output_dir, secrets=job.secret_values)

    def preflight(self, job: Job, context: PlanContext) -> Iterator[Finding]:
        try:
            self.plan(job, context)
        except UsageError as error:
            yield Finding.of("settings", error)

    def discard(self) -> None:
        pass

    def placement(self, job: Mapping[str, Any]) -> Placement | None:
        first = self._config_of(0)
        return Placement.of(first) if first.independent else None

    def find_a_result(self, submitted: Mapping[str, str]) -> str:
        return results.one_of(str(self._folder), submitted)

    def submit(self, plan: Plan, attached: bool) -> None:
        requests = plan.requests
        first = requests[0]
        env = {**os.environ, **plan.secrets}
        if not (first["independent"] and first["max_nodes"] > 1):
            env[TOKEN_VARIABLE] = os.urandom(16).hex()
        if (output_dir := Path(first["output_dir"])).parent == self._folder.shared_outputs:
            output_dir.parent.mkdir(mode=0o700, exist_ok=True)
            output_dir.mkdir(mode=0o700, exist_ok=True)  # the one above may have been there
        os.makedirs(output_dir, exist_ok=True)
        for request in requests:
            Path(request["log"] + ".json").write_text(json.dumps(request))
        with local_folder.reserved(AgentConfig.read(first["log"] + ".json"), self._started):
            for request in requests:
                self._start_agent(request["log"], env, attached, request is first, self._workdir)

    def scale(self, nodes: int) -> None:
        agents = {_slot(lock): pid for lock, pid in self._agents().items()}
        first = self._config_of(0)
        if first.independent:
            raise UsageError(
                "this run is one node of a job. Start or stop `paceline node`s instead."
            )
        base.check_the_range(nodes, first.min_nodes, first.max_nodes)
        wanted = sorted({0, *agents})[:nodes]
        wanted += [slot for slot in range(first.max_nodes) if slot not in wanted]
        for slot in wanted[:nodes]:
            if slot not in agents:
                self._add_agent(slot, next(iter(agents.values())))
        for slot in agents.keys() - wanted[:nodes]:
            _send(agents[slot], Command.LEAVE.signal)

    def revise(self, revision: Revision, load_job: JobLoader) -> None:
        """The workers read the user's own files, so none need be sent."""
        first = self._config_of(0)
        if first.independent and first.max_nodes > 1 and revision.arguments is not None:
            problem = "this run is one node of a job, and the others would keep their arguments."
            raise UsageError(problem, remedy="Restart with no arguments, or stop the job first.")
        write_whole(self._folder.revision, revision.encode())
        self.signal(Command.REVISE.signal)

    def ask_for_stacks(self) -> None:
        for pid in list(self._agents().values())[:1]:
            _send(pid, Command.STACKS.signal)

    def active(self) -> bool:
        self._started = [process for process in self._started if process.poll() is None]
        return bool(self._started or self._live_locks())

    def logs(self, events_only: bool = False) -> Logs:
        if events_only:
            return LocalLogs(self._folder, ".events", {})
        return LocalLogs(self._folder, ".log", self._pipes)

    def stop(self, at_once: bool = False) -> None:
        self.signal(Command.STOP_AT_ONCE.signal if at_once else Command.STOP.signal)

    def signal(self, number: int) -> None:
        # Those that we started are known even if the run's folder has been deleted.
        ours = {process.pid for process in self._started if process.poll() is None}
        for pid in ours.union(self._agents().values()):
            _send(pid, number)
            if number in ENDING_SIGNALS:
                _send(pid, signal.SIGCONT)  # someone may have stopped it

    def _config_of(self, slot: int) -> AgentConfig:
        return AgentConfig.read(str(self._folder.node(slot, ".json")))

    def _agents(self) -> dict[Path, int]:
        found = {}
        for lock in sorted(self._live_locks()):
            try:
                host, pid = lock.read_text().split()
            except FileNotFoundError:
                continue
            if host != socket.gethostname():
                raise UsageError(f"this run is on the machine {quote(host)}. Try again there.")
            found[lock] = int(pid)
        return found

    def _add_agent(self, slot: int, sibling: int) -> None:
        """Start it as a live agent was started, whose variables hold the token and the secrets."""
        try:
            pairs = Path(f"/proc/{sibling}/environ").read_bytes().split(b"\0")
            cwd = os.readlink(f"/proc/{sibling}/cwd")
        except OSError:
            raise UsageError("adding a node to a local run needs Linux, and a live run.") from None
        env = dict(os.fsdecode(pair).split("=", 1) for pair in pairs if b"=" in pair)
        config = self._config_of(slot)
        # A log of its own, since each agent numbers its events from 0.
        log = f"{config.log}.{len(list(self._folder.files('.lock')))}"
        Path(log + ".json").write_text(json.dumps(config._replace(log=log).to_json()))
        self._start_agent(log, env, attached=False, first=False, cwd=cwd)

    def _start_agent(
        self, log: str, env: dict[str, str], attached: bool, first: bool, cwd: str | None = None
    ) -> None:
        # -I -S: the user's PYTHONPATH and site-packages are for the workers, not for the agent.
        flags = ["-I", "-S", *(["-X", "utf8"] if _needs_utf8_mode() else [])]
        command = [sys.executable, *flags, BOOT, "agent", log + ".json"]
        with contextlib.ExitStack() as stack:
            # Locked and filled before it gets its name, so that no reader sees it half made.
            lock = stack.enter_context(open(log + ".new", "w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(" " * 300)  # takes the disk space now, while a failure starts nothing
            lock.flush()
            passed = [lock.fileno()]
            if attached:
                ours, theirs = socket.socketpair()
                stack.enter_context(theirs)
                ours.setblocking(False)
                self._pipes[os.path.basename(log)] = ours.detach()
                passed.append(theirs.fileno())
                command.append(str(theirs.fileno()))
            # Until the agent has its handlers, a stop must wait rather than kill it.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, BY_SIGNAL)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            process = subprocess.Popen(
                command,
                env=env,
                cwd=cwd,
                stdin=None if attached and first else subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if attached else stack.enter_context(open(log + ".stderr", "wb")),
                pass_fds=passed,
                start_new_session=True,
            )
            self._started.append(process)
            os.pwrite(lock.fileno(), f"{socket.gethostname()} {process.pid}".encode(), 0)
            os.rename(log + ".new", log + ".lock")

    def _live_locks(self) -> list[Path]:
        live = []
        for path in self._folder.files(".lock"):
            with contextlib.suppress(OSError), open(path) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    live.append(path)
        return live
