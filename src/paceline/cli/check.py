"""`paceline check`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli.interruption import end_as_on_ctrl_c
from paceline.cli.options import as_settings, examples, job_command, json_option
from paceline.job.errors import UsageError, quote

if TYPE_CHECKING:
    from paceline.runs.measuring.checking import CheckOutcome
    from paceline.runs.measuring.trials import Subject


@job_command(
    without=("detach", "hold", "show_ranks", "command", "module", "no_python"),
    epilog=examples(
        "check -f job.yaml --record",
        "check -f job.yaml --limit throughput=0.9 --junit check.xml",
    ),
)
@click.option(
    "--record", is_flag=True, help="Measure the baseline for this hardware, and store it."
)
@click.option(
    "--limit",
    "check",
    metavar="NAME=FACTOR",
    multiple=True,
    help=(
        "How far a result may be from the baseline, as a factor or off. NAME is quality (0.99), "
        "throughput (0.95), run_time (1.05) or one metric."
    ),
)
@click.option(
    "--hardware",
    metavar="NAME",
    help="The name of the baseline to use. Default: a description of the hardware.",
)
@click.option(
    "--repeats",
    metavar="N",
    type=click.IntRange(1, 100),
    help="How many runs --record measures. Default: 3.",
)
@click.option("--junit", metavar="FILE", help="Also write the result as JUnit XML.")
@json_option
def check(
    record: bool,
    hardware: str | None,
    repeats: int | None,
    junit: str | None,
    as_json: bool,
    file: Path | None,
    **flags: Any,
) -> None:
    """Run a job, and fail if it is worse than its recorded baseline.

    The exit status is 1 on a regression, or if there is nothing to compare with.
    """
    from paceline.cli.console import print_json
    from paceline.cli.destination import Destination
    from paceline.runs.measuring import baseline, checking
    from paceline.runs.measuring.junit import document

    if file is None:
        raise UsageError("a baseline belongs to a job file. Add -f job.yaml.")
    if repeats and not record:
        raise UsageError(
            "this option works only with --record. Add --record, or leave this out.", "--repeats"
        )
    if not file.name:
        raise UsageError(f"{quote(str(file))} is not a file. Name a job file.", "--file")
    path = baseline.path_for(file)
    if junit and Path(junit).resolve() == path.resolve():
        raise UsageError("that is the baseline's file. Name another.", "--junit")
    results = None if junit is None else Destination(junit, "--junit")
    # Until there is an outcome, so that the last check's cannot pass for this one's.
    outcome = checking.CheckOutcome([], None, [], "the check was refused or interrupted")
    name = file.stem
    try:
        subject = _subject(file, flags, hardware)
        name = subject.job.title
        outcome = _conduct(subject, path, (repeats or 3) * record)
    finally:
        if results:
            results.write(document(name, outcome))
    if as_json:
        metrics = [{**line._asdict(), "passed": line.passed} for line in outcome.lines]
        facts = {name: getattr(outcome, name) for name in ("passed", "problem", "hardware", "runs")}
        print_json({**facts, "metrics": metrics})
    else:
        _show_outcome(outcome, path if record else None)
    sys.exit(not outcome.passed)


def _subject(file: Path, flags: dict[str, Any], hardware: str | None) -> Subject:
    from paceline import backends
    from paceline.job import settings
    from paceline.job.load import load
    from paceline.runs.measuring.trials import Subject

    given = as_settings(flags)
    limits = tuple(flags["check"])
    if hardware is not None:
        limits += (f"hardware={hardware}",)
    if limits:
        given["check"] = settings.Setting(limits, "--limit" if flags["check"] else "--hardware")
    job, found = load(given, file, backends.NAMES)
    return Subject(job, settings.origins(found))


def _conduct(subject: Subject, path: Path, recordings: int) -> CheckOutcome:
    from paceline.cli.console import Console
    from paceline.cli.destination import Destination
    from paceline.runs.measuring import checking

    subject.refuse_if_wrong()
    tell = Console(live=False).remark
    end_as_on_ctrl_c()
    if not recordings:
        return checking.check(subject, path, tell)
    Destination(str(path), "--record", markup=False)
    return checking.record(subject, path, recordings, tell)


def _show_outcome(outcome: CheckOutcome, recorded: Path | None) -> None:
    from paceline.cli.console import colour, print_table
    from paceline.runs.narration import figure, plain

    if outcome.problem:
        print(colour(plain(f"Failed: {outcome.problem}", one_line=True), "error"))
        return
    rows = [["metric", "baseline", "limit", "measured", ""]]
    for line in outcome.lines:
        limit = f"{'at least' if line.at_least else 'at most'} {figure(line.limit)}"
        value = "missing" if line.value is None else figure(line.value)
        result = [value, "ok" if line.passed else "FAILED"]
        rows.append([line.metric, figure(line.baseline), limit, *result])
    print_table([row[:3] for row in rows] if recorded else rows)
    if outcome.unheld:
        print(plain(f"These metrics have no limit: {', '.join(outcome.unheld)}", one_line=True))
    missed = ", ".join(line.metric for line in outcome.lines if not line.passed)
    text = f"Failed: {missed}, on" if missed else "Passed on"
    text = f"Recorded in {recorded} for" if recorded else text
    text = plain(f"{text} {outcome.hardware}.", one_line=True)
    print("\n" + colour(text, "error" if missed else "good"))
