"""Shows a run's output and events as they come, or as they came."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Collection

from paceline.agent.formats.records import FOLDED, Output
from paceline.cli.console import Console
from paceline.cli.live import standing
from paceline.runs.history import History
from paceline.runs.narration import Narrator, Remark, block, outcome
from paceline.runs.run import Run
from paceline.runs.views import is_of, lines

Labeller = Callable[[Output, History], bytes | None]
"""The label of some output, or None to leave it out."""


def by_rank(ranks: Collection[int] | None, tracebacks: bool) -> Labeller:
    """`tracebacks`: every rank's own, besides the one in a failure's summary."""

    def label(output: Output, _: History) -> bytes | None:
        shown = is_of(output, ranks) and (tracebacks or output.stream != FOLDED)
        return f"[{output.source}] ".encode() if shown else None

    return label


def show(
    run: Run, console: Console, follow: bool, labeller: Labeller, on_reader_left: Callable[[], None]
) -> History:
    narrator = Narrator()
    history, told, caught_up = narrator.history, False, False
    over = follow or run.wait(0)
    for item in run.records(follow):
        if item is None:
            console.pause()
        elif isinstance(item, Output):
            if (label := labeller(item, history)) is not None:
                console.output(item, label)
        elif remark := narrator.tell(item):
            console.remark(remark)
        caught_up = caught_up or item is None
        if caught_up and not history.over:
            console.stand(lambda: standing(history, run.created), idle=item is None)
        if console.reader_left and not told:
            told = True
            on_reader_left()
    console.close()
    if over:
        if failure := history.close():
            console.remark(Remark("error", block(failure)))
        console.remark(outcome(history, run.created))
        run.keep_summary(history)
    return history


def print_json_lines(run: Run, follow: bool, ranks: Collection[int] | None) -> None:
    for line in lines(run, follow, ranks):
        if line:
            print(json.dumps(line))
        else:
            sys.stdout.flush()
