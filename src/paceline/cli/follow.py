"""Shows a run's output and events as they come, or as they came."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

from paceline.agent.records import FOLDED, STDOUT, Output
from paceline.cli.console import Console
from paceline.runs.history import History
from paceline.runs.narration import Narrator, Remark, block, outcome
from paceline.runs.run import Run

Labeller = Callable[[Output, History], bytes | None]
"""The label of some output, or None to leave it out."""


def by_rank(ranks: Collection[int] | None, tracebacks: bool) -> Labeller:
    """`tracebacks`: every rank's own, besides the one in a failure's summary."""

    def label(output: Output, _: History) -> bytes | None:
        shown = _wanted(output, ranks) and (tracebacks or output.stream != FOLDED)
        return f"[{output.source}] ".encode() if shown else None

    return label


def show(
    run: Run, console: Console, follow: bool, labeller: Labeller, on_reader_left: Callable[[], None]
) -> History:
    narrator = Narrator()
    history, told = narrator.history, False
    over = follow or run.wait(0)
    for item in run.records(follow):
        if item is None:
            console.pause()
        elif isinstance(item, Output):
            if (label := labeller(item, history)) is not None:
                console.output(item, label)
        elif remark := narrator.tell(item):
            console.remark(remark)
        if console.reader_left and not told:
            told = True
            on_reader_left()
    console.close()
    if over:
        if failure := history.close():
            console.remark(Remark("error", block(failure)))
        console.remark(outcome(history, run.created))
    return history


def print_json_lines(run: Run, follow: bool, ranks: Collection[int] | None) -> None:
    unfinished: dict[tuple[str, str], bytearray] = {}

    def emit(source: str, stream: str, data: bytes) -> None:
        fields = {
            "rank": int(source) if source.isdigit() else None,
            "stream": "stdout" if stream == STDOUT else "stderr",
        }
        for line in data.removesuffix(b"\n").split(b"\n"):
            print(json.dumps({**fields, "text": line.decode(errors="backslashreplace")}))

    for item in run.records(follow):
        if item is None:
            print(end="", flush=True)
        elif isinstance(item, Output) and _wanted(item, ranks):
            key = (item.source, item.stream)
            unfinished.setdefault(key, bytearray()).extend(item.data)
            if item.data.endswith(b"\n"):
                emit(*key, bytes(unfinished.pop(key)))
    for key, data in unfinished.items():
        emit(*key, bytes(data))


def _wanted(output: Output, ranks: Collection[int] | None) -> bool:
    return ranks is None or not output.source.isdigit() or int(output.source) in ranks
