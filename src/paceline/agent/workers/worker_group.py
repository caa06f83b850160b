"""One node's workers in one attempt, from their start until none of their descendants is left."""

from __future__ import annotations

import functools
import signal
import time
from typing import Callable

from ..context import AgentContext
from ..decisions import blame
from ..decisions.blame import Report
from ..decisions.coordinator import FULL_GRACE, KILL
from ..frameworks import Membership, Service, WorkerExtras, catalogue
from ..system import processes
from ..system.connection import Message
from ..system.loop import Timer
from ..system.oom import OomCounter
from ..warm.manager import Start, WarmStartManager
from . import worker_spec
from .leftovers import Leftovers
from .metrics import MetricsRecorder
from .polling import ProgressPoller, StackCollector
from .shutdown import PROMPT, Shutdown
from .worker import Worker

_UNKILLABLE = 30.0
_POLL = 0.05
_SNAPSHOTS_PER_MESSAGE = 16
_IN_A_LOADER = "in DataLoader worker process"


class WorkerGroup:
    def __init__(
        self,
        context: AgentContext,
        warm_start: WarmStartManager,
        service: Service,
        oom: OomCounter,
        tell: Callable[[Message], None],
        on_gone: Callable[[], None],
    ) -> None:
        self._context = context
        self._warm_start = warm_start
        self._service = service
        self._oom = oom
        self._tell = tell
        self._on_gone = on_gone
        self._workers: list[Worker] = []
        self._attempt = 0
        self._starting = True
        self._nodes = 1
        self._shutdown: Shutdown | None = None
        self._swept_at: float | None = None
        self._timer = Timer()
        self._helpers: list[ProgressPoller | StackCollector | MetricsRecorder] = []

    def start(self, membership: Membership, interface: str | None) -> None:
        specs = worker_spec.specs(self._context, membership, interface)
        self._attempt, self._nodes = membership.attempt, membership.nodes
        self._oom.reset()
        self._workers = [Worker(self._context, spec, self._on_message) for spec in specs]
        self._leftovers = Leftovers(self._context.children, self._workers)
        period = min(1.0, (self._context.config.hang_timeout or 8) / 8)
        progress = functools.partial(self._tell, {"type": "progress"})
        self._metrics_recorder = MetricsRecorder(
            self._context, membership, self._workers, self._tell
        )
        self._helpers += [
            ProgressPoller(self._context.loop, self._workers, period, progress),
            self._metrics_recorder,
        ]

        def fork(additions: list[WorkerExtras]) -> None:
            for worker, addition in zip(self._workers, additions):
                worker.add(addition)
            fds = [worker.child_fds for worker in self._workers]
            self._warm_start.fork(fds, lambda start: self._launch(membership, start))

        self._service.begin(worker_spec.rank_info(self._context, membership, interface), fork)

    @property
    def undisturbed(self) -> bool:
        return self._shutdown is None

    def halt(self, stop_mode: str) -> None:
        if self._shutdown is None:
            self._shutdown = Shutdown(self._context, stop_mode, self._nodes, self._tell)
            self._metrics_recorder.note_trouble()
            self._service.halt()
            for worker in self._workers:
                # One that ended by itself is in its exit handlers, which flush and upload.
                if worker.alive and (worker.report is None or worker.report.consequence):
                    worker.terminate()
        self._shutdown.escalate(stop_mode)
        if self._starting and self._warm_start.cancel():
            self._starting = False
        self._check()

    def collect_stacks(self, stack_request: int) -> None:
        def answer(snapshots: list[Message]) -> None:
            for start in range(0, len(snapshots) or 1, _SNAPSHOTS_PER_MESSAGE):
                end = start + _SNAPSHOTS_PER_MESSAGE
                part = {"ranks": snapshots[start:end], "last": end >= len(snapshots)}
                self._tell({"type": "sightings", "inquiry": stack_request, **part})

        self._helpers.append(StackCollector(self._context.loop, self._workers, answer))

    def abort(self, local_rank: int, code: int) -> None:
        worker = self._workers[local_rank]
        if worker.alive:
            worker.aborted_with = code
            processes.send(worker.pid, signal.SIGKILL)

    def pass_on(self, number: int) -> None:
        """Deliver a signal where it is handled. Elsewhere it would kill."""
        for worker in self._workers:
            if worker.alive and processes.catches(worker.pid, number):
                processes.send(worker.pid, number)

    def _launch(self, membership: Membership, start: Start) -> None:
        self._starting = False
        children = self._context.children
        for worker in self._workers:
            on_exit = self._on_exit(worker)
            if start.pids:
                pid = start.pids[worker.local_rank]
                children.adopt(pid, on_exit)
            elif self._shutdown:
                break
            else:
                env = {**self._context.env, **worker.spec.variables}
                try:
                    pid = children.start(
                        self._context.command_line(worker.spec.command), env, worker.child_fds
                    )
                except OSError as error:
                    self._cannot_start(error)
                    break
                children.watch(pid, on_exit)
            own = {
                name: getattr(worker.spec, name) for name in ("variables", "command", "local_rank")
            }
            own["framework"] = self._context.config.framework
            worker.started(pid, {"type": "go", **own, **start.advice})
            if self._shutdown:
                worker.kill()
        if not self._shutdown:
            ranks = [worker.rank for worker in self._workers]
            pids = [worker.pid for worker in self._workers]
            self._context.log.event(
                "workers",
                attempt=membership.attempt,
                node=membership.node_rank,
                name=self._context.config.name,
                ranks=ranks,
                pids=pids,
                framework=self._context.config.framework,
                **start.account,
            )
        self._check()

    def _cannot_start(self, error: OSError) -> None:
        program = self._context.config.python or self._context.config.command[0]
        message = f"cannot start {program}: {error.strerror}"
        code = 127 if isinstance(error, FileNotFoundError) else 126
        self._tell({"type": "broken", "message": message, "traceback": "", "exit_code": code})
        self._shutdown = Shutdown(self._context, KILL, self._nodes, self._tell)

    def _on_message(self, worker: Worker, message: Message) -> None:
        kind = message["type"]
        if kind == "ended":
            self._metrics_recorder.sample_memory(worker)
            self._on_ended(worker, message)
        elif kind == "printed":
            worker.log_traceback(message["text"])
        elif kind == "handling":
            worker.handling, worker.handling_since = True, time.monotonic()
        elif kind == "handler":
            worker.cooperative = message["cooperative"]
        elif kind == "pulse":
            worker.note_pulse(message)
        elif kind == "occupation":
            worker.note_occupation(message["occupation"])
        elif kind == "position":
            worker.position = message["position"]
        elif kind == "metrics":
            if worker.rank == 0:
                self._metrics_recorder.note_metrics(message["values"], message["step"])
        elif kind == "pace":
            self._metrics_recorder.note_pace(worker, message)
        elif kind == "value":
            self._context.log.write_event(
                {**message, "rank": worker.rank, "attempt": self._attempt}
            )
        elif kind == "finished":
            worker.finished = True
            self._check()
        elif kind == "rendezvous":
            self._tell({**message, "rank": worker.rank})
        elif kind == "warning":
            if worker.rank == 0:
                self._context.log.warn_once(message["text"])
        elif kind == "missing":
            self._on_missing(message["module"])
        elif kind == "mismatch":
            self._redo(worker, message)
        else:
            self._warm_start.learn(worker.local_rank, message)

    def _on_missing(self, module: str | None) -> None:
        if module in catalogue.REMEDIES and not self._shutdown:
            problem = catalogue.missing(module, self._context.config.python or "")
            self._tell({"type": "broken", "message": problem, "traceback": "", "exit_code": 1})

    def _on_ended(self, worker: Worker, message: Message) -> None:
        in_a_loader = _IN_A_LOADER in message["traceback"]  # which the script itself has forked
        if not in_a_loader and self._warm_start.blames_the_fork(message["message"]):
            self._redo(worker, {"reason": f"a warm worker failed with {message['message']}"})
            return
        fields = {name: message[name] for name in ("kind", "message", "traceback", "exit_code")}
        report = Report(
            worker.rank, None, **fields, consequence=blame.lost_a_peer(message["origin"])
        )
        report = worker.explain(report)
        if report.kind == blame.DONE and worker.was_told_to_end:
            # Someone else's SIGTERM, as under Slurm. To save and exit with 0 is no success then.
            words = "exited with 0 on a SIGTERM from outside"
            report = report._replace(kind="exit", message=words, exit_code=blame.TERMINATED)
        if report.kind == blame.DONE:
            self._warm_start.learn(worker.local_rank, {"type": "settled"})
        if worker.signalled and not report.consequence and report.kind != "exception":
            worker.report = report  # it did as we asked, which is no news
        else:
            self._report(worker, report)

    def _redo(self, worker: Worker, mismatch: Message) -> None:
        worker.kill()
        if not self._shutdown:
            self._warm_start.mismatch(mismatch)
            self._tell({"type": "redo"})

    def _on_exit(self, worker: Worker) -> Callable[[int], None]:
        def exited(code: int) -> None:
            code = worker.aborted_with or code
            if report := worker.exited(code, code == -signal.SIGKILL and self._oom.rose()):
                self._report(worker, report)
            if code == 0 and not self._shutdown:
                self._service.finished(worker.local_rank)
                if worker.rank == 0:
                    self._metrics_recorder.note_success()
            self._check()

        return exited

    def _report(self, worker: Worker, report: Report) -> None:
        worker.report = report
        self._tell({"type": "report", "report": report._asdict()})

    def _check(self) -> None:
        if self._starting or not self._workers:
            return
        self._timer.cancel()
        alive = [worker for worker in self._workers if worker.alive]
        shutdown = self._shutdown
        if not alive:
            self._sweep()
        elif shutdown and shutdown.waited > self._context.config.grace + _UNKILLABLE:
            stuck = blame.name_ranks([worker.rank for worker in alive])
            self._context.log.warn(f"{stuck} outlived SIGKILL, stuck in the kernel; going on")
            self._finish()
        elif shutdown:
            self._leftovers.end_orphans()
            shutdown.enforce(alive)
            self._timer = self._context.loop.after(shutdown.pause, self._check)

    def _sweep(self) -> None:
        now, grace, shutdown = time.monotonic(), self._context.config.grace, self._shutdown
        self._swept_at = self._swept_at or now
        overdue = wrapped_overdue = now - self._swept_at >= PROMPT
        if shutdown and shutdown.stop_mode == KILL:
            overdue = wrapped_overdue = True
        elif shutdown and shutdown.stop_mode == FULL_GRACE:
            wrapped_overdue = shutdown.waited >= grace
        any_left = self._leftovers.sweep(overdue, wrapped_overdue)
        if any_left and now - self._swept_at <= grace + _UNKILLABLE:
            self._context.children.on_reaped = self._check
            self._timer = self._context.loop.after(_POLL, self._check)
        else:
            self._finish()

    def _finish(self) -> None:
        self._context.children.on_reaped = None
        for helper in self._helpers:
            helper.close()
        workers, self._workers = self._workers, []
        for worker in workers:
            worker.close()
        self._on_gone()
