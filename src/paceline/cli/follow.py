"""Shows a run's output and events as they come, or as they came."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Collection, Iterable

from paceline.agent.formats.events import Event
from paceline.agent.formats.records import FOLDED, Output
from paceline.cli.console import Console
from paceline.cli.live import standing
from paceline.runs import unsent
from paceline.runs.history import History
from paceline.runs.narration import Narrator, Remark, block, outcome
from paceline.runs.run import Run
from paceline.runs.selection import Selection
from paceline.runs.views import lines

Labeller = Callable[[Output, History], bytes | None]
"""The label of some output, or None to leave it out."""


def by_rank(ranks: Collection[int] | None) -> Labeller:
    """For a launcher, which shows a traceback only in the failure's summary."""
    selection = Selection(ranks)

    def label(output: Output, history: History) -> bytes | None:
        is_shown = output.stream != FOLDED and selection.part_of(output)
        return plain_label(output, history) if is_shown else None

    return label


def plain_label(output: Output, _: History) -> bytes:
    return f"[{output.source}] ".encode()


def timed_label(output: Output, history: History) -> bytes:
    moment = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(output.time))
    return f"{moment}.{int(output.time % 1 * 10)} ".encode() + plain_label(output, history)


def show(
    run: Run,
    console: Console,
    follow: bool,
    labeller: Labeller,
    on_reader_left: Callable[[], None],
    selection: Selection | None = None,
    records: Iterable[Output | Event | None] | None = None,
) -> History:
    """`records`: in place of all of the run's."""
    selection = selection or Selection()
    narrator = Narrator()
    history, told, caught_up = narrator.history, False, False
    over = follow or run.wait(0)
    for item in records or run.records(follow):
        if item is None:
            console.pause()
        elif isinstance(item, Output):
            output = selection.part_of(item)
            if output and (label := labeller(output, history)) is not None:
                console.output(output, label)
        elif (remark := narrator.tell(item)) and selection.includes(item, history.attempts - 1):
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
        if advice := unsent.advice(run, history):
            console.remark(Remark("notable", advice))
        console.remark(outcome(history, run.created))
        run.summary()  # which stores it, for `ls`
    return history


def print_json_lines(records: Iterable[object], selection: Selection) -> None:
    for line in lines(records, selection):
        if line:
            print(json.dumps(line))
        else:
            sys.stdout.flush()
