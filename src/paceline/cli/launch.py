"""Starts a job for `run`, `node` and the front ends, and stays with it."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Collection, Iterable
from pathlib import Path

from paceline import backends
from paceline.agent.formats.commands import PASSED_ON, Command
from paceline.backends.base import Placement, PlanContext
from paceline.cli.console import Console, print_json, terminal_columns
from paceline.cli.follow import Labeller, by_rank, show
from paceline.job.errors import UsageError
from paceline.job.load import load
from paceline.job.settings import Settings, origins
from paceline.job.spec import Job
from paceline.runs import store
from paceline.runs.history import History
from paceline.runs.narration import Remark, plain
from paceline.runs.run import Run
from paceline.runs.submit import submit

_READERS_TIME = 1.0


def prepare(
    flags: Settings, file: Path | None, defaults: Settings | None = None
) -> tuple[Job, PlanContext]:
    job, settings = load(flags, file, backends.NAMES, defaults)
    return job, PlanContext(
        store.new_id(), {} if job.detach else terminal_columns(), origins(settings)
    )


def start(job: Job, context: PlanContext, as_json: bool) -> None:
    if not job.detach:
        sys.exit(attend(job, context, by_rank(job.show_ranks))[0])
    console = Console(live=False)
    started = submit(job, context, lambda text: console.remark(Remark("warning", text)))
    if as_json:
        print_json(started.summary())
    else:
        console.remark(Remark("info", f"follow it with: paceline logs --follow {started.id}"))
        print(started.id)


def attend(
    job: Job,
    context: PlanContext,
    labeller: Labeller,
    also_ending: Collection[int] = (),
    warnings: Iterable[str] = (),
) -> tuple[int, History]:
    """Run the job in the foreground, and return our exit status.

    `also_ending`: those of the signals that are passed on which then end this node too.
    `warnings` are shown once the job has been taken, so that a refusal stands alone.
    """
    stoppers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        stoppers.append(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, [*stoppers, *PASSED_ON])
    console = Console(live=True)
    started = submit(job, context, lambda text: console.remark(Remark("warning", text)))
    for warning in warnings:
        console.remark(Remark("warning", plain(warning, one_line=True)))
    received: list[int] = []

    def stop(number: int, _: object = None) -> None:
        if not started.backend.is_local:
            raise _DetachedError(number)
        at_once = number == signal.SIGQUIT or (number == signal.SIGINT and number in received)
        received.append(number)
        if len(received) == 1:  # a slow reader must not keep us from ending
            signal.signal(signal.SIGALRM, lambda *_: console.drop_blocked_streams())
            signal.setitimer(signal.ITIMER_REAL, _READERS_TIME, _READERS_TIME)
        if _is_one_of_many(job, context.placement) and number not in (
            signal.SIGINT,
            signal.SIGQUIT,
        ):
            started.backend.signal(signal.SIGTERM)  # a preemption: the job goes on without us
        elif number == signal.SIGPIPE:
            started.backend.signal(Command.READER_LEFT.signal)
        else:
            started.backend.stop(at_once)

    def pass_on(number: int, _: object) -> None:
        if started.backend.is_local:
            started.backend.signal(number)
        else:  # the handler may have interrupted a request
            threading.Thread(target=_pass_on, args=(Run(started.folder.path), number)).start()
        if number in also_ending:
            stop(number)

    for number in stoppers:
        signal.signal(number, stop)
    for number in PASSED_ON:
        signal.signal(number, pass_on)
    console.remark(Remark("info", f"run {started.id} ({plain(started.name, one_line=True)})"))
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [*stoppers, *PASSED_ON])
        history = show(started, console, True, labeller, lambda: stop(signal.SIGPIPE))
    except _DetachedError as detached:
        signal.pthread_sigmask(signal.SIG_BLOCK, stoppers)
        console.close()
        ways = f"paceline logs --follow {started.id}, or paceline stop {started.id}"
        console.remark(Remark("notable", f"detached; the job goes on. See: {ways}"))
        return 128 + detached.args[0], History()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    if console.skipped_output:
        text = f"the rest of the output was not waited for. See: paceline logs {started.id}"
        console.remark(Remark("notable", text))
    if history.state == "stopped" and received:
        return 128 + received[0], history
    return history.exit_code or 0, history


class _DetachedError(BaseException):
    """Holds the signal. No Exception, which a platform's client might take for its own."""


def _pass_on(run: Run, number: int) -> None:
    with contextlib.suppress(UsageError):
        run.backend.signal(number)


def _is_one_of_many(job: Job, placement: Placement | None) -> bool:
    return placement is not None and job.nodes.max > 1
