"""The agent's side of one worker: its descriptors, its process, and how it ended."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import time
from collections import deque
from typing import Callable

from .. import stacks
from ..context import AgentContext, null_input
from ..decisions import error_lines, printed_errors
from ..formats import records
from ..formats.reports import FailureKind, FailureReport, Position, RankSnapshot, RankState
from ..formats.traffic import Traffic
from ..formats.worker_messages import (
    Ask,
    FromWorker,
    Occupation,
    Occupied,
    Pulse,
    Question,
    Request,
    RunScript,
    parse_from_worker,
)
from ..frameworks import WorkerExtras
from ..logs.output import standard_streams
from ..system import cleaners, folder_claims, processes
from ..system.connection import Connection
from ..system.lock_files import HeldLocks
from .error_watch import ErrorWatch
from .worker_spec import WorkerSpec

_FAULT_LIMIT = 1 << 16
_TAIL_LINES = 15
_RESCUE_ANSWER_TIME = 1.0
_PULSES_OF_CPU_TIME, _IDLE_LOAD = 20, 0.05


class Worker:
    """`child_fds` become the process's descriptors 0 to 6.

    They are the three standard streams, the lifeline, and for a Python worker the runner's channel,
    faulthandler's pipe and the node's shared memory.
    """

    def __init__(
        self,
        context: AgentContext,
        spec: WorkerSpec,
        on_message: Callable[[Worker, FromWorker], None],
        on_timeout: Callable[[Worker], None],
    ) -> None:
        """`on_timeout`: NCCL's watchdog has printed that a call has timed out."""
        self.spec = spec
        self.rank = rank = spec.rank
        self.local_rank = spec.local_rank
        self.has_runner = context.config.python is not None
        self.pid = 0
        self.alive = False
        self.report: FailureReport | None = None
        self.signalled = False
        self.group_signalled = False
        """Its whole process group got SIGTERM with it."""
        self.killed_at: float | None = None
        self.aborted_with = 0
        self.handling = False
        """The script's own SIGTERM handler has begun."""
        self.handling_since = 0.0
        self.finished = False
        """The script and its exit handlers are through; the interpreter's teardown is left."""
        self.keeps_the_store = False
        self.cooperative = False
        """Its SIGTERM handler is `Checkpoint`'s."""
        self.advances = 0
        """How many of its pulses have shown progress."""
        self.pulse = Pulse()
        self.position: Position | None = None
        self.traffic: Traffic | None = None
        self.last_seen: RankSnapshot | None = None
        """Once its script is over."""
        self.blocked_in_clean_up_since: float | None = None
        self.occupied: Occupied | None = None
        """Once it has been asked."""
        self.rescues_until = 0.0
        self.owed_answers = 0
        """To the question of its occupation."""
        self.long_open_files: set[str] = set()
        """Those that it kept open while it made progress, as one does a log."""
        self.locks = HeldLocks()
        self._open_files: set[str] = set()
        self._listed_at = (0, 0)
        self._logs_progress = False
        self._unanswered = 0
        self._context = context
        self._out, self._err = standard_streams(
            context.loop, context.log, str(rank), context.config.columns
        )
        self._out.sink, self._err.sink = spec.sinks
        self._errors = ErrorWatch(lambda: on_timeout(self))
        self._err.watcher = self._errors.feed
        self._crash_position = Position()
        self._cpu_times: deque[tuple[float, float]] = deque(maxlen=_PULSES_OF_CPU_TIME)
        self._lifeline_end, self._lifeline = os.pipe()
        stdin = os.dup(0) if spec.local_rank == 0 else null_input()
        self.child_fds = [stdin, self._out.child_end, self._err.child_end, self._lifeline_end]
        self._channel: Connection[FromWorker] | None = None
        self._faults = -1
        if context.config.python:
            ours, theirs = socket.socketpair()
            self._channel = Connection(
                context.loop,
                ours,
                parse_from_worker,
                lambda message: on_message(self, message),
                lambda _: None,
            )
            self._faults, faults_end = os.pipe()
            os.set_blocking(self._faults, False)
            os.set_blocking(faults_end, False)  # a crash must never wait for us
            self.child_fds += [theirs.detach(), faults_end, os.dup(context.snapshots.fd)]

    def add(self, addition: WorkerExtras) -> None:
        variables = dict(addition.variables)
        for name, fd in addition.descriptors.items():
            variables[name] = str(len(self.child_fds))
            self.child_fds.append(fd)
        self.spec = self.spec._replace(variables={**variables, **self.spec.variables})

    def started(self, pid: int, greeting: RunScript) -> None:
        self.pid, self.alive = pid, True
        if processes.LINUX:
            # If agent and guard are both killed, the kernel itself kills the worker's group.
            fcntl.fcntl(self._lifeline_end, fcntl.F_SETSIG, signal.SIGKILL)
            with contextlib.suppress(ProcessLookupError):
                fcntl.fcntl(self._lifeline_end, fcntl.F_SETOWN, -pid)
            fcntl.fcntl(self._lifeline_end, fcntl.F_SETFL, os.O_ASYNC)
        self._close_child_fds()
        self.send(greeting)

    def send(self, message: RunScript | Request) -> None:
        if self._channel:
            self._channel.send(message)

    def ask(self, question: Question) -> None:
        if self.alive and (question is not Question.PULSE or not self._unanswered):
            self._unanswered += 1
            self.send(Ask(question))

    def ask_occupation(self) -> None:
        self.owed_answers += 1
        self.send(Ask(Question.OCCUPATION))

    def ask_for_a_rescue(self) -> None:
        if self.has_runner and self.report is None:  # one that has raised has made its own
            self.note_rescue(_RESCUE_ANSWER_TIME)
            self.send(Ask(Question.RESCUE))

    def note_rescue(self, seconds: float) -> None:
        self.rescues_until = time.monotonic() + seconds

    @property
    def is_rescuing(self) -> bool:
        return time.monotonic() < self.rescues_until and not self.finished

    def note_occupation(self, occupied: Occupied) -> None:
        self.owed_answers -= 1
        self.occupied = occupied

    @property
    def occupation(self) -> Occupation | None:
        return self.occupied.occupation if self.occupied else None

    def files_being_written(self) -> list[processes.OpenFile]:
        """With no runner, the worker may be a wrapper around the real one."""
        pids = [self.pid] if self.has_runner else [self.pid, *processes.descendants(self.pid)]
        files = (file for pid in pids for file in processes.files_being_written(pid))
        return [file for file in files if not file.path.endswith(folder_claims.SUFFIX)]

    def list_open_files(self) -> None:
        """If it has made progress since the last list."""
        progress = (self.advances, 0 if self.advances else self.written)
        if self.alive and progress != self._listed_at:
            paths = {file.path for file in self.files_being_written()}
            self.long_open_files = paths & self._open_files
            self._open_files, self._listed_at = paths, progress

    def note_pulse(self, pulse: Pulse) -> None:
        self._unanswered = 0
        if pulse.importing and not self._logs_progress:
            self._err.drain()
            self._err.more_than_warnings = False  # libraries warn in words of their own as well
        elif self._err.more_than_warnings:
            self._logs_progress = True
        is_blocked = pulse.is_blocked_in_clean_up
        pulse = pulse._replace(importing=False, is_blocked_in_clean_up=False)
        counts = (pulse.steps, pulse.metric_calls, pulse.spawned, pulse.other_work)
        has_advanced = any((*counts, *pulse.collectives.values())) and pulse != self.pulse
        if has_advanced:
            self.advances += 1
        if has_advanced or not is_blocked:
            self.blocked_in_clean_up_since = None
        elif self.blocked_in_clean_up_since is None:
            self.blocked_in_clean_up_since = time.monotonic()
        self._errors.note_pulse(has_advanced)
        self._cpu_times.append((time.monotonic(), processes.cpu_seconds(self.pid)))
        self.pulse = pulse

    @property
    def is_computing(self) -> bool:
        if not self._cpu_times:
            return False
        then, used = self._cpu_times[0]
        return processes.cpu_seconds(self.pid) - used > _IDLE_LOAD * (time.monotonic() - then)

    def last_output(self) -> list[bytes]:
        self._out.drain()
        return [self._err.tail, self._out.tail]

    @property
    def written(self) -> int:
        return self._out.written + self._err.written

    @property
    def shows_work(self) -> bool:
        """Whether its output has been more than the noise of a start."""
        if self._out.more_than_warnings or self._logs_progress:
            return True
        return self._err.more_than_warnings and not self.has_runner

    def terminate(self) -> None:
        """SIGTERM. A script that handles it gets it alone: it may need its data loaders to save."""
        self.signalled = True
        alone = self._channel is not None and processes.catches(self.pid, signal.SIGTERM)
        self.group_signalled = not alone
        if alone:
            processes.send(self.pid, signal.SIGTERM)
        else:
            cleaners.signal_group(self.pid, signal.SIGTERM)
        processes.send(-self.pid, signal.SIGCONT)

    def kill(self, alone: bool = False) -> None:
        self.signalled, self.killed_at = True, self.killed_at or time.monotonic()
        processes.send(self.pid, signal.SIGKILL)
        if not alone:
            cleaners.signal_group(self.pid, signal.SIGKILL)

    @property
    def was_told_to_end(self) -> bool:
        """By someone else, and lately: a script may also take note of SIGTERM and train on."""
        lately = time.monotonic() - self.handling_since < self._context.config.grace
        return self.handling and lately and not self.signalled

    @property
    def in_its_handler(self) -> bool:
        """Whether a SIGTERM handler of its own may still be at work."""
        if self._channel is None:
            return processes.catches(self.pid, signal.SIGTERM)
        return self.handling and not (self.report and self.report.consequence)

    def log_traceback(self, text: str) -> None:
        """Store a traceback, after all that the script printed before it."""
        self._err.drain()
        data = text.rstrip("\n").encode(errors="backslashreplace") + b"\n"
        data = self._context.log.mask.data(data)
        self._context.log.output(str(self.rank), records.FOLDED, data)
        if self._err.sink:
            self._err.sink(data)

    def explain(self, report: FailureReport, origin: str) -> FailureReport:
        """Add what the worker printed on its way out."""
        self._err.drain()
        age = time.monotonic() - self._err.traceback_at
        report = printed_errors.explain(report, self._err.tail.decode(errors="replace"), age)
        if report.kind is FailureKind.DONE:
            return report
        return error_lines.explain_exception(report, origin, self._errors.lines, self._device)

    def printed_error(self) -> FailureReport | None:
        return error_lines.of_a_live_worker(self._errors.lines, self._device)

    def snapshot_after_exit(self) -> RankSnapshot:
        """Where the runner could not give one."""
        return RankSnapshot(self.rank, position=self._crash_position, state=RankState.ENDED)

    @property
    def _device(self) -> str:
        """Scripts take the device of their local rank."""
        ids, host = self._context.devices, self._context.config.name
        if self.local_rank < len(ids):
            return f"GPU {ids[self.local_rank]} of {host}"
        return f"the GPU of local rank {self.local_rank} of {host}"

    def exited(self, code: int, out_of_memory: bool) -> FailureReport | None:
        """Return what the exit status adds to the worker's own last words, if anything."""
        if self._channel:
            self._channel.drain()
        self.alive = False
        self._err.drain()
        self._context.log.mask.file(self.spec.variables.get("TORCHELASTIC_ERROR_FILE", ""))
        if fault := self.read_fault():
            self.log_traceback(fault)
        # faulthandler can crash in turn, as it reads the stack of a thread that still runs.
        if code == -signal.SIGSEGV and fault.startswith("Fatal Python error: Aborted"):
            code = -signal.SIGABRT
        if self.signalled or (
            self.report and (code == 0 or self.report.kind is not FailureKind.DONE)
        ):
            return None
        if code == 0:
            return FailureReport(FailureKind.DONE, rank=self.rank, exit_code=0)
        lines = self._err.tail.decode(errors="replace").replace("\r", "\n").splitlines()
        # A library that loses a peer may abort, and a plain program can only say so in words.
        may_be_a_consequence = code > 0 or code == -signal.SIGABRT
        consequence = may_be_a_consequence and error_lines.only_lost_a_peer(lines[-_TAIL_LINES:])
        report = FailureReport(FailureKind.EXIT, rank=self.rank, consequence=consequence)
        if code > 0:
            report = report._replace(message=f"exited with {code}", exit_code=code)
        else:
            self._crash_position = stacks.describe(stacks.parse_dump(fault))
            report = report._replace(
                kind=FailureKind.OUT_OF_MEMORY if out_of_memory else FailureKind.SIGNAL,
                message=processes.signal_name(-code),
                traceback=self._crash_position.stack,
                exit_code=128 - code,
            )
        return error_lines.explain_death(report, self._errors.lines, self._device)

    def close(self) -> None:
        has_succeeded = self.report and self.report.kind is FailureKind.DONE and not self.handling
        if not (self.alive or has_succeeded):
            for path in self.locks.release():
                self._context.log.note(f"removed the lock file {path}, which rank {self.rank} held")
        self.locks.close()
        self._close_child_fds()
        self._out.close()
        self._err.close()
        os.close(self._lifeline)
        if self._channel:
            self._channel.close()
            os.close(self._faults)

    def _close_child_fds(self) -> None:
        while self.child_fds:
            os.close(self.child_fds.pop())

    def read_fault(self) -> str:
        try:
            return os.read(self._faults, _FAULT_LIMIT).decode(errors="replace")
        except OSError:
            return ""
