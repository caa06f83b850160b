"""`paceline compare`."""

from __future__ import annotations

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli.interruption import end_as_on_ctrl_c
from paceline.cli.options import as_settings, examples, job_command, json_option

if TYPE_CHECKING:
    from paceline.runs.measuring.comparison import Comparison


@job_command(
    without=("detach", "hold", "show_ranks"),
    epilog=examples(
        "compare --vary strategy=ddp,fast_ddp --vary compile=false,true --procs 2 train.py",
        "compare --vary lr=0.1,0.01 --metric accuracy -f job.yaml",
    ),
)
@click.option(
    "--vary",
    metavar="KEY=A,B",
    multiple=True,
    help=(
        "What to vary, and its values. KEY is an option of run, env.NAME, option.NAME, or a flag "
        "of the script. If you give several, every combination is measured."
    ),
)
@click.option(
    "--metric",
    metavar="NAME",
    default="steps_per_second",
    help="The metric by which to compare. Default: steps_per_second.",
)
@click.option(
    "--goal",
    type=click.Choice(["max", "min"]),
    help="Whether a higher or a lower value is better. Default: judged by the metric's name.",
)
@click.option(
    "--repeats",
    metavar="N",
    type=click.IntRange(2, 1000),
    help=(
        "How many times each variant is measured, after one warm-up. Default: 4, or up to 6 if "
        "the result is close."
    ),
)
@click.option(
    "--seed-flag",
    metavar="NAME",
    help="Give each repeat another seed, by passing --NAME and its number to the script.",
)
@json_option
def compare(
    vary: tuple[str, ...],
    metric: str,
    goal: str | None,
    repeats: int | None,
    seed_flag: str | None,
    as_json: bool,
    file: Path | None,
    **flags: Any,
) -> None:
    """Measure variants of a job, and say which is best.

    A winner is named only if its lead is beyond the noise.
    """
    from paceline.cli.console import Console, print_json
    from paceline.job.secrets import mask_for, refuse_in
    from paceline.runs import store
    from paceline.runs.measuring import grid
    from paceline.runs.measuring.comparison import Comparison, Variant, conduct
    from paceline.runs.metrics import nature
    from paceline.runs.narration import Remark

    choices, given = grid.choices(vary), as_settings(flags)
    subjects = [grid.subject(given, file, choice) for choice in choices]
    for subject in subjects:
        subject.refuse_if_wrong()
    job = subjects[0].job
    refuse_in(metric, job.secret_values, "--metric")
    mask = mask_for(job)
    comparison = Comparison(
        id=store.new_id(),
        name=mask.text(job.title.removesuffix(grid.label(choices[0])).strip()),
        created=time.time(),
        command=["paceline", *map(mask.text, sys.argv[1:])],
        metric=metric,
        goal="max" if goal == "max" or (not goal and nature(metric).higher_is_better) else "min",
        variants=[Variant(settings=choice) for choice in choices],
    )
    console, status = Console(live=False), 0
    end_as_on_ctrl_c()
    try:
        conduct(comparison, subjects, repeats, seed_flag, console.remark)
    except KeyboardInterrupt:
        console.remark(Remark("notable", "interrupted; this is what was measured until then"))
        status = 130
    try:
        comparison.save()
    finally:  # a full disk must not cost the result, nor a closed pipe the file
        if as_json:
            print_json(comparison.to_json())
        else:
            _show_comparison(comparison)
    sys.stdout.flush()
    console.remark(Remark("info", f"for a chart, run: paceline report {comparison.id}"))
    sys.exit(status or all(variant.failure for variant in comparison.variants))


def _show_comparison(comparison: Comparison) -> None:
    from paceline.cli.console import print_table
    from paceline.runs.narration import plain

    print_table(comparison.table())
    print(f"({comparison.better} is better)\n")
    for variant in comparison.variants:
        if variant.failure:
            print(plain(f"{variant.label} failed: {variant.cause}", one_line=True))
    print(plain(comparison.finding().sentence, one_line=True))
