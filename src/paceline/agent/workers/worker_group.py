"""One node's workers in one attempt, from their start until none of their descendants is left."""

from __future__ import annotations

import functools
import signal
import time
from typing import TYPE_CHECKING, Callable

from ..context import AgentContext
from ..decisions import blame
from ..formats import events, protocol, worker_messages
from ..formats.divergence import CourseTaken, Divergence, FaultPassed
from ..formats.memory import AttemptProgress
from ..formats.protocol import Membership, NodeBroken, NodeNews
from ..formats.reports import (
    TERMINATED,
    Clue,
    FailureKind,
    FailureReport,
    Position,
    RankSnapshot,
    StopMode,
    WeightSample,
)
from ..formats.traffic import Traffic
from ..formats.worker_messages import FromWorker, Mismatch, ResumeOptions, RunScript
from ..frameworks import RankInfo, Service, WorkerExtras, catalogue
from ..system import digests, folder_lock, network, processes, spawning
from ..system.loop import Timer
from ..system.oom import OomCounter
from ..warm.manager import WarmStartManager, WorkerStart
from . import last_state, periodic_saves
from .death_watch import DeathWatch
from .leftovers import Leftovers, Lingering
from .metrics import MetricsRecorder
from .polling import ProgressPoller
from .restart_clock import RestartClock
from .shutdown import SHORT_GRACE_TIME, Shutdown
from .stack_collector import StackCollector
from .work import WorkLedger
from .worker import Worker
from .worker_spec import WorkerSpec

if TYPE_CHECKING:
    from ..saved_files.copier import Copier

_UNKILLABLE = 30.0
_POLL = 0.05
_SNAPSHOTS_PER_MESSAGE = 4
_CLEAN_UP_TIME = 3.0
_MOST_REFUSALS = 100
_OWN_FAULTS = (FailureKind.EXCEPTION, FailureKind.HARDWARE)
_IN_A_LOADER = "in DataLoader worker process"


class WorkerGroup:
    def __init__(
        self,
        context: AgentContext,
        membership: Membership,
        warm_start: WarmStartManager,
        service: Service,
        tell: Callable[[NodeNews], None],
        on_gone: Callable[[AttemptProgress], None],
        has_a_token: bool,
        clock: RestartClock,
    ) -> None:
        self._context = context
        self._membership = membership
        self._warm_start = warm_start
        self._service = service
        self._tell = tell
        self._on_gone = on_gone
        self._has_a_token = has_a_token
        self._clock = clock
        self._began = context.tracker_runs.attempt_at = time.time()
        self._oom = OomCounter()
        self._workers: list[Worker] = []
        self._leftovers = Leftovers(context.children, self._workers)
        self._lingering = Lingering(context, self._workers, self._on_progress)
        self._metrics = MetricsRecorder(context, membership, self._workers, tell)
        self._saves = periodic_saves.PeriodicSaves(context)
        self._deaths = DeathWatch(context.loop, self._workers, self._on_exit)
        self._at_the_end = [self._metrics.close, self._saves.close, self._deaths.close]
        self._work = WorkLedger()
        self._starting = True
        self.has_a_deadline = False
        """The node's platform is about to end it, or the job may be going on without it."""
        self._copier: Copier | None = None
        self._clean_up_patience = _CLEAN_UP_TIME
        self._shutdown: Shutdown | None = None
        self._swept_at: float | None = None
        self._timer = Timer()

    def start(self, specs: list[WorkerSpec], first: RankInfo, copier: Copier | None) -> None:
        self._copier = copier
        context, workers = self._context, self._workers
        workers += [Worker(context, spec, self._on_message, self._on_timeout) for spec in specs]
        period = min(1.0, (context.config.hang_timeout or 8) / 8)
        poller = ProgressPoller(context.loop, workers, period, self._on_progress)
        self._at_the_end.append(poller.close)

        def fork() -> None:
            self._warm_start.fork([worker.child_fds for worker in workers], self._launch)

        def prepare(extras: list[WorkerExtras]) -> None:
            for worker, its_extras in zip(workers, extras):
                worker.add(its_extras)
            if copier:
                copier.before(self._membership, fork, self._lacks_files)
            else:
                fork()

        self._service.begin(first, prepare)

    def halt(self, stop_mode: StopMode, is_the_last: bool = False) -> None:
        if self._shutdown is None:
            self._shutdown = Shutdown(self._context, stop_mode, self._membership.nodes, self._tell)
            self._metrics.note_trouble()
            self._deaths.close()
            self._service.halt()
            if self._copier:
                self._copier.cancel()
            self.release_the_store()
        self._shutdown.escalate(stop_mode)
        self._shutdown.is_the_last = is_the_last
        if self._starting:
            self._warm_start.cancel()
            self._starting = False
        self._check()

    def release_the_store(self) -> None:
        if self._workers and self._workers[0].alive:
            self._workers[0].send(worker_messages.ReleaseStore())

    def collect_stacks(self, request: int) -> None:
        def answer(snapshots: list[RankSnapshot]) -> None:
            for start in range(0, len(snapshots) or 1, _SNAPSHOTS_PER_MESSAGE):
                end = start + _SNAPSHOTS_PER_MESSAGE
                self._tell(protocol.Snapshots(request, snapshots[start:end], end >= len(snapshots)))

        self._at_the_end.append(StackCollector(self._context.loop, self._workers, answer).close)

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

    def _launch(self, start: WorkerStart) -> None:
        self._starting, self._context.snapshots.failed_save = False, ""
        children = self._context.children
        for worker in self._workers:
            on_exit = functools.partial(self._on_exit, worker)
            if start.pids:
                pid = start.pids[worker.local_rank]
                children.adopt(pid, on_exit)
            elif self._shutdown:
                break
            else:
                env = {**self._context.env, **worker.spec.variables}
                try:
                    pid = spawning.spawn(
                        self._context.command_line(worker.spec.command), env, worker.child_fds
                    )
                except OSError as error:
                    self._cannot_start(error)
                    break
                children.watch(pid, on_exit)
            greeting = RunScript(
                variables=worker.spec.variables,
                command=worker.spec.command,
                local_rank=worker.local_rank,
                framework=self._context.config.framework,
                advice=start.advice,
                secrets=self._context.config.secrets,
                first_attempt_at=self._context.began,
                resume=self._resume_options(),
                locks=worker.locks.folder,
                is_on_one_machine=network.is_loopback(self._membership.address),
            )
            worker.started(pid, greeting)
            if self._shutdown:
                worker.kill()
        if not self._shutdown:
            ranks = [worker.rank for worker in self._workers]
            pids = [worker.pid for worker in self._workers]
            self._context.log.event(
                events.WorkersStarted(
                    attempt=self._membership.attempt,
                    node=self._membership.node_rank,
                    name=self._context.config.name,
                    host=self._context.host,
                    ranks=ranks,
                    pids=pids,
                    framework=self._context.config.framework,
                    **start.explanation,
                )
            )
            self._clock.started(self._membership)
        self._check()

    def _resume_options(self) -> ResumeOptions:
        context, config = self._context, self._context.config
        return ResumeOptions(
            is_on=config.resume,
            has_a_flag=config.resume_from is not None,
            is_fresh=config.fresh,
            procs=context.procs,
            output_dir=config.output_dir,
            job=folder_lock.job_id(config),
            run=config.run_id,
            continues=config.continues,
            revision=context.script.revision,
            command=digests.of_command(context.script.command),
            first_seed=self._membership.first_seed,
            refusals=context.snapshots.refusals[-_MOST_REFUSALS:],
            save_every=config.save_every,
            spare_folders=list(context.snapshots.spare_folders),
            on_divergence=config.on_divergence,
            divergence=self._membership.divergence,
            skips=self._membership.skips,
            course=context.script.course,
            has_a_checkpoint=self._membership.checkpoint is not None,
            training_id=self._membership.training_id,
        )

    def _lacks_files(self, problem: str) -> None:
        """Its ranks might load another checkpoint than the first node's."""
        message = f"was not started, since {self._context.config.name} {problem}"
        self._tell(FailureReport(FailureKind.EXIT, self._workers[0].rank, message=message))

    def _cannot_start(self, error: OSError) -> None:
        program = self._context.config.python or self._context.config.command[0]
        message = f"cannot start {program}: {error.strerror}"
        code = 127 if isinstance(error, FileNotFoundError) else 126
        self._tell(NodeBroken(message, exit_code=code))
        self._shutdown = Shutdown(self._context, StopMode.KILL, self._membership.nodes, self._tell)

    def _on_progress(self) -> None:
        self._tell(protocol.Progress())

    def _on_message(self, worker: Worker, message: FromWorker) -> None:
        log = self._context.log
        if isinstance(message, worker_messages.ScriptEnded):
            self._metrics.sample_memory(worker)
            self._on_ended(worker, message.report._replace(rank=worker.rank), message.origin)
        elif isinstance(message, worker_messages.TracebackPrinted):
            worker.log_traceback(message.text)
        elif isinstance(message, worker_messages.HandlerBegan):
            worker.handling, worker.handling_since = True, time.monotonic()
        elif isinstance(message, worker_messages.HandlerSet):
            worker.cooperative = message.cooperative
        elif isinstance(message, worker_messages.Pulse):
            worker.note_pulse(message)
            self._look_at_its_clean_up(worker)
        elif isinstance(message, worker_messages.Occupied):
            is_first_answer = worker.occupied is None
            worker.note_occupation(message)
            if is_first_answer:  # its SIGTERM waits for this
                self._check_soon()
        elif isinstance(message, worker_messages.Rescuing):
            worker.note_rescue(message.seconds)
            self._check_soon()
        elif isinstance(message, Position):
            worker.position = message
        elif isinstance(message, Traffic):
            worker.traffic = message
        elif isinstance(message, RankSnapshot):
            self._last_seen(worker, message._replace(rank=worker.rank))
        elif isinstance(message, worker_messages.OwnFiles):
            own = digests.of_modules(message.paths, self._began)
            self._tell(protocol.CodeDigests(own, may_differ=self._has_a_token))
        elif isinstance(message, worker_messages.Metrics):
            if worker.rank == 0:
                self._metrics.note_metrics(message.values, message.step)
                self._work.note_metrics(message.values)
        elif isinstance(message, worker_messages.Reached):
            self._work.note_reached(message, is_the_first_rank=worker.local_rank == 0)
        elif isinstance(message, worker_messages.Paced):
            self._metrics.note_pace(worker, message)
            self._work.note_steps(message.pace.steps)
        elif isinstance(message, worker_messages.Value):
            attempt = self._membership.attempt
            log.event(events.ValuePart(**message._asdict(), rank=worker.rank, attempt=attempt))
        elif isinstance(message, worker_messages.Finished):
            worker.finished, worker.keeps_the_store = True, message.keeps_the_store
            self._check()
        elif isinstance(message, worker_messages.Meeting):
            self._tell(protocol.Rendezvous(worker.rank, message.met))
        elif isinstance(message, worker_messages.WarnUser):
            if worker.rank == 0 or message.from_any_rank:
                log.warn_once(message.text)
        elif isinstance(message, worker_messages.TrainsAlone):
            self._on_alone(worker, message.reason)
        elif isinstance(message, worker_messages.NoteForUser):
            if worker.rank == 0:
                log.note_once(message.text)
        elif isinstance(message, worker_messages.LossNotFinite):
            self._metrics.note_the_loss(worker, message.since)
        elif isinstance(message, worker_messages.StepSkipped):
            log.event(events.StepLeftOut(attempt=self._membership.attempt, **message._asdict()))
        elif isinstance(message, Divergence):
            worker.kill()
            self._tell(message)
        elif isinstance(message, FaultPassed):
            if worker.rank == 0:
                self._tell(message)
        elif isinstance(message, CourseTaken):
            if worker.rank == 0:
                asked, attempt = message.course._asdict(), self._membership.attempt
                log.event(events.WentBack(attempt=attempt, step=message.step, **asked))
                self._tell(message)
        elif isinstance(message, WeightSample):
            self._tell(message)
        elif isinstance(message, worker_messages.TrackerRunSeen):
            self._context.tracker_runs.hear(message)
        elif isinstance(message, worker_messages.Resumed):
            log.event(events.ResumedAt(attempt=self._membership.attempt, **message._asdict()))
        elif isinstance(message, worker_messages.FirstStepTaken):
            self._clock.stepped(self._membership, message)
        elif isinstance(message, (worker_messages.TrainingOpened, worker_messages.TrainingSaved)):
            self._context.snapshots.hear(message)
            self._saves.hear(message)
            if worker.rank == 0 and isinstance(message, worker_messages.TrainingOpened):
                log.event(events.TrainingBegan(attempt=self._membership.attempt))
        elif isinstance(message, (worker_messages.SaveSnapshot, worker_messages.SnapshotSaved)):
            self._saves.hear(message)
        elif isinstance(message, worker_messages.CopySnapshot):
            self._context.snapshots.on_copy(message)
        elif isinstance(message, worker_messages.FolderTaken):
            self._context.checkpoint_locks.hold(message.folder)
        elif isinstance(message, worker_messages.TrainerWillSave):
            self._context.snapshots.hear(message)
        elif isinstance(message, worker_messages.StateRefused):
            self._context.snapshots.hear(message)
            worker.kill()
            if not self._shutdown:
                self._tell(protocol.Redo(refuses_state=True))
        elif isinstance(message, worker_messages.ModuleMissing):
            self._on_missing(message.module)
        elif isinstance(message, Mismatch):
            self._redo(worker, message)
        else:
            self._warm_start.learn(worker.local_rank, message)

    def _on_timeout(self, worker: Worker) -> None:
        if not self._shutdown:
            # In the other modes the script is meant to live on.
            mode = self._context.env.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")
            self._tell(protocol.WatchdogFired(worker.rank, will_abort=mode not in ("0", "2")))

    def _look_at_its_clean_up(self, worker: Worker) -> None:
        since = worker.blocked_in_clean_up_since
        if since is not None and time.monotonic() - since >= self._clean_up_patience:
            self._clean_up_patience *= 2
            self._tell(protocol.BlockedInCleanUp())

    def _last_seen(self, worker: Worker, snapshot: RankSnapshot) -> None:
        if worker.last_seen is None and not self._shutdown:
            worker.last_seen = snapshot
            self._tell(protocol.LastSeen(snapshot))

    def _on_alone(self, worker: Worker, reason: str) -> None:
        """A user who chose the number of workers may want separate trainings, as in a sweep."""
        config, procs = self._context.config, self._context.procs
        text = f"each of the {self._membership.world_size} ranks trains alone: {reason}"
        if config.procs is not None or procs == 1 or config.torchrun:
            if worker.rank == 0:
                self._context.log.warn_once(text)
        elif worker.local_rank == 0 and not self._shutdown:
            self._tell(NodeBroken(f"{text}. For one training on each GPU, give --procs {procs}"))

    def _on_missing(self, module: str) -> None:
        if module in catalogue.REMEDIES and not self._shutdown:
            self._tell(NodeBroken(catalogue.missing(module, self._context.config.python or "")))

    def _on_ended(self, worker: Worker, report: FailureReport, origin: str) -> None:
        in_a_loader = _IN_A_LOADER in report.traceback  # which the script itself has forked
        if not in_a_loader and self._warm_start.blames_the_fork(report.message):
            self._redo(worker, Mismatch("", f"a warm worker failed with {report.message}"))
            return
        report = worker.explain(report, origin)
        if report.clue is Clue.LOADER_KILLED and self._oom.rose():
            report = report._replace(message=f"{report.message} (the machine ran out of memory)")
        if self._shutdown:
            last_state.note_a_failed_save(self._context, report)
        if report.kind is FailureKind.DONE and worker.was_told_to_end:
            # Someone else's SIGTERM, as under Slurm. To save and exit with 0 is no success then.
            words = "exited with 0 on a SIGTERM from outside"
            report = report._replace(kind=FailureKind.EXIT, message=words, exit_code=TERMINATED)
        if report.kind is FailureKind.DONE:
            self._warm_start.learn(worker.local_rank, worker_messages.Settled())
        if worker.signalled and not report.consequence and report.kind not in _OWN_FAULTS:
            worker.report = report  # it did as we asked, which is no news
        else:
            self._report(worker, report)

    def _redo(self, worker: Worker, mismatch: Mismatch) -> None:
        worker.kill()
        if not self._shutdown:
            self._warm_start.mismatch(mismatch)
            self._tell(protocol.Redo())

    def _on_exit(self, worker: Worker, code: int) -> None:
        """After an early notice it is waited for as a leftover, until its memory is free."""
        if not worker.alive:
            return
        code = worker.aborted_with or code
        if report := worker.exited(code, code == -signal.SIGKILL and self._oom.rose()):
            self._report(worker, report)
        self._last_seen(worker, worker.snapshot_after_exit())
        if code == 0 and not self._shutdown:
            self._service.finished(worker.local_rank)
            if worker.rank == 0:
                self._metrics.note_success()
        self._check()

    def _report(self, worker: Worker, report: FailureReport) -> None:
        worker.report = report
        self._tell(report)

    def _check_soon(self) -> None:
        """Once for all the answers that have come together."""
        self._timer.cancel()
        self._timer = self._context.loop.after(0, self._check)

    def _check(self) -> None:
        if self._starting or not self._workers:
            return
        self._timer.cancel()
        alive = [worker for worker in self._workers if worker.alive]
        if shutdown := self._shutdown:
            shutdown.has_a_deadline = self.has_a_deadline
        if not alive:
            self._sweep()
        elif all(x.killed_at and time.monotonic() - x.killed_at > _UNKILLABLE for x in alive):
            stuck = blame.name_ranks([worker.rank for worker in alive])
            self._context.log.warn(
                f"{stuck} outlived SIGKILL, and may be stuck in the kernel. The job goes on "
                "without waiting"
            )
            self._finish()
        elif shutdown:
            self._leftovers.end_orphans()
            shutdown.enforce(alive)
            self._timer = self._context.loop.after(shutdown.pause, self._check)

    def _sweep(self) -> None:
        now, grace, shutdown = time.monotonic(), self._context.config.grace, self._shutdown
        if not (shutdown or self._swept_at) and self._lingering.is_waited_for():
            self._context.children.on_reaped = self._check
            self._timer = self._context.loop.after(_POLL, self._check)
            return
        self._swept_at = self._swept_at or now
        overdue = wrapped_overdue = now - self._swept_at >= SHORT_GRACE_TIME
        if shutdown and shutdown.stop_mode == StopMode.KILL:
            overdue = wrapped_overdue = True
        elif shutdown and shutdown.stop_mode == StopMode.FULL_GRACE:
            shutdown.overtime.look_below_wrappers(self._leftovers.wrapped())
            shutdown.tell_of_overtime()
            wrapped_overdue = shutdown.is_overdue
        any_left = self._leftovers.sweep(overdue, wrapped_overdue)
        if any_left and (not wrapped_overdue or now - self._swept_at <= grace + _UNKILLABLE):
            self._context.children.on_reaped = self._check
            self._timer = self._context.loop.after(_POLL, self._check)
        else:
            self._finish()

    def _finish(self) -> None:
        self._context.children.on_reaped = None
        for close in self._at_the_end:
            close()
        for tail in self._workers[0].last_output():
            self._work.note_output(tail)
        while self._workers:
            self._workers.pop(0).close()
        self._clock.stopped(
            self._membership.attempt, self._shutdown.waited if self._shutdown else 0
        )
        self._on_gone(self._work.total())
