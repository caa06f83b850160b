"""The commands that act on runs: `wait`, `stop`, `scale` and `rm`."""

from __future__ import annotations

import sys

import click

from paceline.cli.completion import complete_runs
from paceline.cli.options import examples, json_option, run_argument
from paceline.job import values
from paceline.job.errors import given_at


@click.command(epilog=examples("wait", "wait my-run --timeout 2h"))
@run_argument
@click.option("--timeout", metavar="T", help="Give up after this long, with exit status 124.")
@json_option
def wait(reference: str | None, timeout: str | None, as_json: bool) -> None:
    """Wait for a run to end, and exit with its status."""
    from paceline.cli.console import print_json
    from paceline.runs import narration, store
    from paceline.runs.views import full_status

    with given_at("--timeout"):
        seconds = None if timeout is None else values.duration(timeout)
    run = store.find(reference)
    ended = run.wait(seconds)
    history = run.history()
    if as_json:
        print_json(full_status(run, history))
    elif ended:
        print(f"run {run.id} {narration.plain(narration.outcome(history, run.created).text)}")
    else:
        print(f"run {run.id} is still {history.state}")
    sys.exit(history.exit_code if ended else 124)


@click.command(epilog=examples("stop my-run", "stop --now 3f2a 91c0"))
@click.argument(
    "references", metavar="RUN...", nargs=-1, required=True, shell_complete=complete_runs
)
@click.option("--now", is_flag=True, help="Kill the workers at once, with no time to save.")
def stop(references: tuple[str, ...], now: bool) -> None:
    """Stop runs, and wait until nothing of them is left.

    The workers get SIGTERM, and then have the run's --grace to save. The exit status is 1 if a
    training's newest state could not be kept.
    """
    from paceline.runs import narration, store

    runs = [store.find(reference) for reference in references]
    over = {run.id for run in runs if run.wait(0)}
    for run in runs:
        run.backend.stop(at_once=now)
    status = 0
    for run in runs:
        run.wait()
        history = run.history()
        print(f"run {run.id} {'had already ' if run.id in over else ''}{history.state}")
        if history.lost and run.id not in over:
            status = 1
            lost = narration.plain(history.lost)
            print(f"paceline: run {run.id} has lost {lost}", file=sys.stderr)
    sys.exit(status)


@click.command(epilog=examples("rm my-run", "rm --force 3f2a"))
@click.argument(
    "references", metavar="RUN...", nargs=-1, required=True, shell_complete=complete_runs
)
@click.option(
    "-f",
    "--force",
    is_flag=True,
    help="Remove a run even if it is still going, or if it holds files that a job has saved.",
)
def rm(references: tuple[str, ...], force: bool) -> None:
    """Remove runs, with their logs.

    A run that holds saved files needs --force, which deletes those too. A comparison's id stands
    for the comparison and all its runs.
    """
    from paceline.runs import removing, store

    comparisons = {x: path for x in references if (path := store.find_comparison(x))}
    wanted = [x for x in references if x not in comparisons]
    wanted += [id for path in comparisons.values() for id in store.runs_of(path)]
    runs = {run.id: run for run in map(store.find, wanted)}
    if not force:
        removing.check(runs.values())
    for run in runs.values():
        run.remove()
        print(f"run {run.id} removed")
    for id, path in comparisons.items():
        path.unlink()
        print(f"comparison {id} removed")


@click.command(epilog=examples("scale my-run 4"))
@click.argument("reference", metavar="RUN", shell_complete=complete_runs)
@click.argument("nodes", type=int)
def scale(reference: str, nodes: int) -> None:
    """Change the number of nodes of a run, within its --nodes range."""
    from paceline.runs import narration, store

    run = store.find(reference)
    run.scale(nodes)
    print(f"run {run.id} is being scaled to {narration.counted(nodes, 'node')}")
