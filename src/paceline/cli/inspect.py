"""The commands that read runs: `ls`, `status`, `logs`, `why` and `stacks`."""

from __future__ import annotations

import sys
import time
from typing import Any

import click

from paceline.cli.options import examples, json_option, run_argument
from paceline.job import values
from paceline.job.errors import UsageError, given_at

_LEVELS = {"succeeded": "good", "failed": "error", "stopped": "warning", "held": "warning"}
_RECENT = 20
_FEW_FAILURES, _LATEST_FAILURES = 8, 3


def _state(state: str, width: int = 0) -> str:
    from paceline.cli.console import colour

    return colour(state.ljust(width), _LEVELS[state]) if state in _LEVELS else state.ljust(width)


def _times(summary: dict[str, Any]) -> tuple[str, str]:
    from paceline.runs.narration import duration

    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(summary["created"]))
    end = summary["ended"] or (None if summary["exit_code"] is not None else time.time())
    return started, "-" if end is None else duration(end - summary["created"])


@click.command(epilog=examples("ls", "ls --all"))
@click.option(
    "-a",
    "--all",
    "everything",
    is_flag=True,
    help=f"List all runs, and not only the last {_RECENT}.",
)
@json_option
def ls(everything: bool, as_json: bool) -> None:
    """List runs, the newest first.

    With --json, all runs are listed.
    """
    from paceline.cli.console import print_json
    from paceline.runs import store
    from paceline.runs.narration import plain

    runs = store.all_runs()
    shown = runs if everything or as_json else runs[:_RECENT]
    summaries = []
    for run in shown:
        try:
            summaries.append(run.summary())
        except UsageError as error:
            print(f"paceline: {error}", file=sys.stderr)
    if as_json:
        print_json(summaries)
        return
    if not runs:
        print("No runs yet. Start one with: paceline run train.py")
        return
    print(f"{'ID':8}  {'STATE':9}  EXIT  ATTEMPTS  {'STARTED':16}  {'TIME':>7}  NAME")
    for summary in summaries:
        started, took = _times(summary)
        code = "-" if summary["exit_code"] is None else summary["exit_code"]
        print(
            f"{summary['id']}  {_state(summary['state'], 9)}  {code:>4}  {summary['attempts']!s:>8}"
            f"  {started}  {took:>7}  {plain(summary['name'], one_line=True)}"
        )
    if len(shown) < len(runs):
        print(f"and {len(runs) - len(shown)} older: paceline ls --all")


@click.command(epilog=examples("status", "status my-run --json"))
@run_argument
@json_option
def status(reference: str | None, as_json: bool) -> None:
    """Show a run's state, steps, metrics and workers."""
    import shlex

    from paceline.cli.console import print_json
    from paceline.runs import narration, store
    from paceline.runs.views import full_status

    run = store.find(reference)
    history = run.history()
    facts = full_status(run, history)
    if as_json:
        print_json(facts)
        return
    started, took = _times(facts)
    pids = " ".join(f"{worker['rank']}:{worker['pid']}" for worker in facts["workers"])
    command = facts["command"] if isinstance(facts["command"], list) else []
    repeated, restart = facts["steps_repeated"], history.phases.last()
    pace = narration.pace(history)
    if pace and history.attempts > 1:
        pace += ", counting the last attempt only"
    rows = {
        "exit status": facts["exit_code"],
        "reason": facts["reason"],
        "lost": facts["lost"],
        "held": narration.held(history),
        "command": shlex.join(map(str, command)),
        "started": f"{started} ({took})",
        "framework": facts["framework"],
        "attempts": facts["attempts"],
        "nodes": facts["nodes"],
        "node:host": narration.hosts(history),
        "workers": facts["world_size"],
        "steps": pace,
        "repeated": narration.counted(repeated, "step") if repeated else None,
        "loss": narration.not_finite(history),
        "left out": history.skipped and narration.steps(history.skipped),
        "verified": facts["verified"],
        "goodput": None if facts["goodput"] is None else f"{facts['goodput']:.1%}",
        "slow rank": history.slow and narration.slow_rank(history.slow),
        "waiting for": narration.awaited(history),
        "metrics": narration.metrics(history),
        "rank:pid": pids,
        "start": history.start and narration.start(history.start),
        "last failure": history.failures and history.failures[-1].headline,
        "last restart": restart and narration.restart(restart),
        "outputs": facts["output_dir"],
    }
    print(f"run {run.id} ({narration.plain(run.name, one_line=True)}): {_state(facts['state'])}")
    for label, value in rows.items():
        if value or value == 0:
            print(f"  {label:12}  {narration.plain(value, one_line=True)}")


@click.command(epilog=examples("logs --follow", "logs my-run --rank 0 --tail 50"))
@run_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new output until the run ends.")
@click.option("--rank", metavar="0,3", multiple=True, help="Print the output of these ranks only.")
@click.option(
    "--attempt",
    metavar="N",
    type=click.IntRange(0),
    help="Print the output of this attempt only. The first is 0.",
)
@click.option(
    "--tail",
    "last",
    metavar="N",
    type=click.IntRange(0),
    help="Print only the last N of the selected lines.",
)
@click.option("--timestamps", is_flag=True, help="Begin each line with its time.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
def logs(
    reference: str | None,
    follow: bool,
    rank: tuple[str, ...],
    attempt: int | None,
    last: int | None,
    timestamps: bool,
    as_json: bool,
) -> None:
    """Print a run's output, with every rank's traceback."""
    from paceline.cli.console import Console
    from paceline.cli.follow import plain_label, print_json_lines, show, timed_label
    from paceline.runs import narration, store, tail
    from paceline.runs.selection import Selection

    with given_at("--rank"):
        ranks = values.ranks(rank) if rank else None
    run = store.find(reference)
    if attempt is not None and (history := run.history()).over and attempt >= history.attempts:
        had = narration.counted(history.attempts, "attempt")
        raise UsageError(f"run {run.id} had {had}, counted from 0. Name one of them.", "--attempt")
    selection = Selection(ranks, attempt)
    records = run.records(follow) if last is None else tail.records(run, follow, last, selection)
    if as_json:
        print_json_lines(records, selection)
        return
    console = Console(live=follow, merged=True)
    labeller = timed_label if timestamps else plain_label
    show(run, console, follow, labeller, sys.exit, selection, records)
    if console.write_error:
        raise console.write_error


@click.command(epilog=examples("why", "why my-run --json"))
@run_argument
@click.option("--json", "as_json", is_flag=True, help="Print the last failure as JSON, or null.")
def why(reference: str | None, as_json: bool) -> None:
    """Name the cause of each failure of a run.

    Of many failures, the earlier ones are only counted.
    """
    from paceline.cli.console import colour, print_json
    from paceline.runs import narration, store, unsent

    run = store.find(reference)
    history = run.history()
    if as_json:
        print_json(history.failures[-1].to_json() if history.failures else None)
        return
    earlier = history.failures[:-_LATEST_FAILURES] if len(history.failures) > _FEW_FAILURES else []
    if earlier:
        print(narration.plain(narration.tally(earlier, run.id)) + "\n")
    for at, failure in enumerate(history.failures[len(earlier) :]):
        if failure.repeats and at:
            print(colour(narration.plain(narration.again(failure)), "error"))
            continue
        first, newline, rest = narration.plain(narration.block(failure, whole=True)).partition("\n")
        print(colour(first, "error") + newline + rest + "\n")
    if advice := unsent.advice(run, history):
        print(narration.plain(advice) + "\n")
    if history.stall and history.state != "succeeded":
        when = time.strftime("%H:%M:%S", time.localtime(history.stall.time))
        print(narration.plain(f"Warning at {when}: {narration.stall(history.stall)}\n"))
    ending = narration.outcome(history, run.created).text if history.over else f"is {history.state}"
    if history.not_finite_since and not history.over:
        ending += f". Its loss {narration.not_finite(history)}"
    nothing = "" if history.failures or history.not_finite_since else " Nothing has failed."
    print(f"Run {run.id} {narration.plain(ending)}.{nothing}")
    if narration.is_idle(history) and not history.hold:
        print(f"It is making no steps. To see where each rank is, run: paceline stacks {run.id}")


@click.command(epilog=examples("stacks", "stacks my-run"))
@run_argument
@json_option
def stacks(reference: str | None, as_json: bool) -> None:
    """Show where every rank of a live run is now.

    Ranks with the same stack are shown together.
    """
    from paceline.cli.console import print_json
    from paceline.runs import narration, store

    run = store.find(reference)
    event = run.stacks()
    if event is None and run.wait(0):
        raise UsageError(f"run {run.id} has ended. See: paceline why {run.id}")
    if event is None:
        raise UsageError(f"run {run.id} does not answer. See: paceline logs {run.id}")
    if as_json:
        print_json(
            {"groups": [x._asdict() for x in event.groups], "silent_nodes": event.silent_nodes}
        )
    else:
        if event.stall:
            print(narration.plain(f"At the last stall ({event.stall}):"))
        print(narration.plain(narration.stacks(event)) or "No worker is running just now.")
