"""`paceline report`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial

import click

from paceline.cli.completion import complete_files
from paceline.cli.options import examples, run_argument


@click.command(epilog=examples("report", "report my-run --output report.html", "report --json"))
@run_argument
@click.option(
    "--output",
    metavar="FILE",
    shell_complete=complete_files,
    help="The file to write, or - for standard output. Default: paceline-ID.html.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the page's figures as JSON instead.")
def report(reference: str | None, output: str | None, as_json: bool) -> None:
    """Write one HTML page about a run or a comparison."""
    from paceline.cli.console import print_json
    from paceline.cli.destination import Destination
    from paceline.job.errors import UsageError
    from paceline.runs import store
    from paceline.runs.narration import plain

    if as_json and output == "-":
        raise UsageError(
            "--json already prints to standard output. Name a file, or drop --json.", "--output"
        )
    if path := store.find_comparison(reference):
        from paceline.runs.measuring.comparison import Comparison
        from paceline.runs.report import of_comparison

        comparison = Comparison.read(path)
        id, figures = path.stem, comparison.to_json
        draw: Callable[[], bytes] = partial(of_comparison.to_html, comparison)
    else:
        from paceline.runs.report.of_run import RunReport

        run = store.find(reference)
        of_run = RunReport(run)
        id, figures, draw = run.id, of_run.to_json, of_run.to_html
    if output == "-":
        sys.stdout.buffer.write(draw())
    elif output is not None or not as_json:
        output = f"paceline-{id}.html" if output is None else output
        Destination(output, "--output").write(draw())
        print(plain(output, one_line=True), file=sys.stderr if as_json else sys.stdout)
    if as_json:
        print_json(figures())
