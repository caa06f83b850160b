"""`paceline run`."""

from __future__ import annotations

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli.options import SCRIPT_LAST, as_settings, job_options

if TYPE_CHECKING:
    from paceline.backends.base import Context
    from paceline.job.spec import Job

_EXAMPLES = """\b
Examples:
  paceline run --procs 4 --max-restarts 3 train.py --lr 0.1
  paceline run -f job.yaml --detach
"""


@click.command(context_settings=SCRIPT_LAST, epilog=_EXAMPLES)
@job_options
@click.option("--on", metavar="NAME", help="local, or a target in paceline.toml.")
@click.option("--detach", is_flag=True, help="Print the run's id and return.")
@click.option("--dry-run", is_flag=True, help="Check the job and print what would be started.")
@click.option("--json", "as_json", is_flag=True, help="JSON from --dry-run or --detach.")
def run(file: str | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Run a training script and follow it."""
    from paceline import backends
    from paceline.backends.base import Context
    from paceline.cli.console import print_json, terminal_columns
    from paceline.job.errors import UsageError
    from paceline.job.load import load
    from paceline.runs import store, submit

    job, settings = load(as_settings(flags), None if file is None else Path(file), backends.NAMES)
    origins = {name: setting.where for name, setting in settings.items()}
    if as_json and not (dry_run or job.detach):
        raise UsageError("--json goes with --dry-run or --detach. Add one, or drop it.")
    if dry_run:
        requests = submit.plan(job, Context("RUN_ID", {}, origins))
        print_json(requests if as_json or len(requests) > 1 else requests[0])
    elif job.detach:
        _detach(job, Context(store.new_id(), {}, origins), as_json)
    else:
        sys.exit(_attend(job, Context(store.new_id(), terminal_columns(), origins)))


def _detach(job: Job, context: Context, as_json: bool) -> None:
    from paceline.cli.console import Console, print_json
    from paceline.runs.narration import Remark
    from paceline.runs.submit import submit

    console = Console(live=False)
    started = submit(job, context, lambda text: console.remark(Remark("warning", text)))
    if as_json:
        print_json(started.summary())
    else:
        console.remark(Remark("info", f"follow it with: paceline logs --follow {started.id}"))
        print(started.id)


def _attend(job: Job, context: Context) -> int:
    """Run the job in the foreground, and return our exit status."""
    from paceline.agent.orders import PASSED_ON
    from paceline.cli.console import Console
    from paceline.cli.follow import show
    from paceline.runs.narration import Remark, plain
    from paceline.runs.submit import submit

    # Ignored already means nohup, or a shell's background job.
    stoppers = [signal.SIGINT, signal.SIGTERM, signal.SIGQUIT]
    stoppers += [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [*stoppers, *PASSED_ON])
    console = Console(live=True)
    started = submit(job, context, lambda text: console.remark(Remark("warning", text)))
    received: list[int] = []

    def stop(number: int, _: object = None) -> None:
        again = number == signal.SIGINT and number in received
        received.append(number)
        started.backend.stop(at_once=again or number == signal.SIGQUIT)

    for number in stoppers:
        signal.signal(number, stop)
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: started.backend.signal(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [*stoppers, *PASSED_ON])

    console.remark(Remark("info", f"run {started.id} ({plain(started.name, one_line=True)})"))
    history = show(
        started,
        console,
        follow=True,
        ranks=job.show_ranks,
        tracebacks=False,
        on_reader_left=lambda: stop(signal.SIGPIPE),
    )
    if history.state == "stopped" and received:
        return 128 + received[0]
    return history.exit_code or 0
