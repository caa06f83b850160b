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
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from paceline.agent.orders import BOOT, SIGNALS, STOP, STOP_AT_ONCE, TOKEN_VARIABLE, Orders
from paceline.backends import local_checks
from paceline.backends.base import Context, Logs, Request
from paceline.backends.local_logs import LocalLogs
from paceline.job.errors import UsageError, quote

if TYPE_CHECKING:
    from paceline.job.spec import Job


def _cache_dir() -> Path:
    home = os.environ.get("PACELINE_HOME")
    cache = Path(home).expanduser() / "cache" if home else platformdirs.user_cache_path("paceline")
    return cache.absolute() / "warm"


def _needs_utf8_mode() -> bool:
    """Under an ASCII locale, a job file's other characters could not be passed on."""
    return sys.getfilesystemencoding() in ("ascii", "utf-8")


class Local:
    """Each agent holds a lock on its `.lock` file for as long as anything below it lives."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pipes: dict[str, int] = {}
        self._started: list[subprocess.Popen[bytes]] = []

    def plan(self, job: Job, context: Context) -> list[Request]:
        origins = context.origins
        python = None
        if not job.no_python:
            python = local_checks.choose_python(job, origins.get("python", ""))
        local_checks.check_command(job, python, origins)
        for name in job.secret:
            if name not in os.environ:
                problem = f"{name} is not set. Export it in the shell that runs paceline."
                raise UsageError(problem, origins["secret"])
        orders = Orders(
            run_id=context.run_id,
            command=list(job.command),
            python=python,
            procs=None if job.procs == "auto" else job.procs,
            env=job.env,
            secrets=list(job.secret),
            setup=job.setup,
            cold=job.cold,
            max_restarts=job.max_restarts,
            grace=job.grace,
            time_limit=job.time,
            output_dir=self._output_dir(job, origins.get("output_dir", "")),
            cache_dir=str(_cache_dir()),
            log=str(self._folder / "node-0"),
            columns=context.columns,
        )
        return [orders.to_json()]

    def submit(self, requests: list[Request], attached: bool) -> None:
        token = os.urandom(16).hex()
        for request in requests:
            os.makedirs(request["output_dir"], exist_ok=True)
            Path(request["log"] + ".json").write_text(json.dumps(request))
        for request in requests:
            self._start_agent(request["log"], token, attached)

    def active(self) -> bool:
        self._started = [process for process in self._started if process.poll() is None]
        return bool(self._started or self._live_locks())

    def logs(self, events_only: bool = False) -> Logs:
        if events_only:
            return LocalLogs(self._folder, ".events", {})
        return LocalLogs(self._folder, ".log", self._pipes)

    def stop(self, at_once: bool = False) -> None:
        self.signal(STOP_AT_ONCE if at_once else STOP)

    def signal(self, number: int) -> None:
        for lock in self._live_locks():
            host, _, pid = lock.read_text().partition(" ")
            if host != socket.gethostname():
                raise UsageError(f"this run is on the machine {quote(host)}. Try again there.")
            with contextlib.suppress(ProcessLookupError, ValueError):
                os.kill(int(pid), number)

    def _output_dir(self, job: Job, where: str) -> str:
        if job.output_dir is None:
            return str(self._folder / "outputs")
        if "://" in job.output_dir:
            raise UsageError("a local run writes to a folder. Give its path.", where)
        path = Path(os.path.abspath(os.path.expanduser(job.output_dir)))
        nearest = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise UsageError(f"{nearest} is no folder that you can write to. Name another.", where)
        return str(path)

    def _start_agent(self, log: str, token: str, attached: bool) -> None:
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
            before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
            process = subprocess.Popen(
                command,
                env={**os.environ, TOKEN_VARIABLE: token},
                stdin=None if attached else subprocess.DEVNULL,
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
        for path in self._folder.glob("*.lock"):
            with contextlib.suppress(OSError), open(path) as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    live.append(path)
        return live
