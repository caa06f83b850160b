"""`paceline restart`."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from paceline.cli.options import examples, run_argument

if TYPE_CHECKING:
    from paceline.agent.formats.divergence import Course
    from paceline.backends.base import PlanContext
    from paceline.job.spec import Job
    from paceline.runs.run import Run

_LONGEST_LINEAGE = 50
_MOST_STEPS = 10**12


class _WithScriptArguments(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would take the first word after `--` for the run."""
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["arguments"] = args[at + 1 :] if at < len(args) else None
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS...]"]


@click.command(
    cls=_WithScriptArguments,
    epilog=examples("restart", "restart my-run -- --lr 0.01", "restart --step 4000 --skip 200"),
)
@run_argument
@click.option(
    "--step",
    metavar="N",
    type=click.IntRange(1, _MOST_STEPS),
    help="Go back to the newest state that is kept at or before this step.",
)
@click.option(
    "--skip",
    metavar="K",
    type=click.IntRange(1, _MOST_STEPS),
    help="Leave out the batches of the next K steps.",
)
def restart(
    reference: str | None, step: int | None, skip: int | None, arguments: list[str] | None
) -> None:
    """Start the script again, with the code as it is now.

    A live or held run gets a new attempt on the same nodes. An ended run is continued by a new one,
    with the same job and output folder. ARGS take the place of the script's arguments.
    """
    from paceline.agent.formats.divergence import Course
    from paceline.runs import restarting, store

    run, course = store.find(reference), Course(step, skip or 0)
    restarting.check(run, course)
    if run.wait(0):
        _continue(run, arguments, course)
    else:
        _restart_in_place(run, arguments, course)


def _continue(run: Run, arguments: list[str] | None, course: Course) -> None:
    from paceline.cli.console import Console
    from paceline.cli.launch import prepare, start
    from paceline.runs import continuing, narration

    continuing.check(run)
    settings, placement = continuing.settings_of(run, arguments), continuing.placement_of(run)
    continuing.enter_its_folder(run)
    job, context = prepare(settings, None)
    for text in continuing.warnings_for(run, job):
        Console(live=False).remark(narration.Remark("warning", text))
    runs = [*run.continues, run.id]
    del runs[1:-_LONGEST_LINEAGE]  # the first names the backup of the files beside the code
    start(job, context._replace(placement=placement, continues=runs, course=course), as_json=False)


def _restart_in_place(run: Run, arguments: list[str] | None, course: Course) -> None:
    from paceline.runs import narration, restarting

    number = restarting.ask(run, arguments, course, lambda: _load_its_job(run))

    from paceline.cli.console import Console

    console = Console(live=False)
    if not run.backend.is_local and run.job.get("code") == "none":
        text = "no code was sent with this run, so each node runs the files that it has"
        console.remark(narration.Remark("notable", text))
    doubt = narration.plain(restarting.syntax_error_here(run), one_line=True)
    history = restarting.await_the_attempt(run, number, bool(doubt), course, console.remark)
    has_failed = history.revision >= number and restarting.has_a_syntax_error(history)
    taken = restarting.course_taken(history) if history.revision >= number else None
    if taken and taken.step is None:
        console.remark(narration.went_back(taken)._replace(level="error"))
        sys.exit(1)
    if history.running_revision >= number and not has_failed:
        news = "restarted"
        if doubt and not history.steps:
            news = f"has the new code, which may not compile ({doubt})"
        if any(course):
            news += f": {narration.went_back(taken).text}" if taken else ", and has yet to resume"
        print(f"run {run.id} {news}. See: paceline logs --follow {run.id}")
    elif has_failed or history.over or (history.hold and history.revision >= number):
        console.remark(narration.Remark("error", f"run {run.id} could not restart"))
        sys.exit(1)
    else:
        awaited = narration.plain(narration.awaited(history) or "the nodes", one_line=True)
        print(f"run {run.id} will start with the new code. It is waiting for: {awaited}")


def _load_its_job(run: Run) -> tuple[Job, PlanContext]:
    from paceline.cli.launch import prepare
    from paceline.runs import continuing

    settings = continuing.code_settings_of(run)
    continuing.enter_its_folder(run)
    return prepare(settings, None)
