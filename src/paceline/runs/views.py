"""A run as plain data, for `--json` and the Python API."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from paceline.agent.formats.records import STDOUT, Output
from paceline.runs.history import History
from paceline.runs.run import Run
from paceline.runs.selection import Selection

_LONGEST_BAR, _MOST_HELD = 1 << 20, 16 << 20


def lines(records: Iterable[object], selection: Selection) -> Iterator[dict[str, Any] | None]:
    """None marks a pause. A line that would take too much memory comes in parts."""
    unfinished: dict[tuple[str, str], tuple[Output, bytearray]] = {}
    held = 0
    for item in records:
        if item is None:
            yield None
        elif isinstance(item, Output) and (output := selection.part_of(item)):
            key = (output.source, output.stream)
            data = unfinished.setdefault(key, (output, bytearray()))[1]
            data += output.data
            held += len(output.data)
            is_a_long_bar = len(data) > _LONGEST_BAR and b"\r" in output.data
            if output.data.endswith(b"\n") or is_a_long_bar or held > _MOST_HELD:
                held -= len(data)
                yield from _split(*unfinished.pop(key))
    for first, data in unfinished.values():
        yield from _split(first, data)


def _split(first: Output, data: bytearray) -> Iterator[dict[str, Any]]:
    for line in data.removesuffix(b"\n").split(b"\n"):
        yield {
            "rank": int(first.source) if first.source.isdigit() else None,
            "stream": "stdout" if first.stream == STDOUT else "stderr",
            "text": line.decode(errors="backslashreplace"),
            "attempt": first.attempt,
            "time": first.time,
        }


def kept_steps(run: Run, history: History) -> dict[str, Any]:
    # Of a live run, the last second's steps have not been told yet, so its time is left out too.
    until = history.ended or history.last_heard or run.created
    goodput = history.account.goodput(until - run.created)
    return {"steps_repeated": history.account.steps_repeated(), "goodput": goodput}


def full_status(run: Run, history: History) -> dict[str, Any]:
    start = history.start
    restart = history.phases.last()
    running = [] if history.over or history.hold else sorted(history.workers.items())
    return {
        **run.identity(),
        **history.summary(),
        "command": run.command(),
        "held_until": history.hold and history.hold.until,
        "output_dir": run.output_dir,
        "framework": start and start.framework,
        "warm": start and start.warm,
        "cold_reason": start and start.reason,
        "left_out": start.left_out if start else {},
        "hosts": [{"node": node, "name": name} for node, name in sorted(history.hosts.items())],
        "workers": [{"rank": rank, "pid": pid} for rank, pid in running],
        "metrics": history.metrics,
        "steps": history.steps,
        "steps_per_second": history.steps_per_second,
        **kept_steps(run, history),
        "not_finite_since": history.not_finite_since,
        "skipped_steps": sorted(history.skipped),
        "verified": history.account.verified,
        "last_restart": restart and restart.to_json(),
        "lost": history.lost or None,
        "slow_rank": history.slow and history.slow._asdict(),
        "cause": history.failures[-1].to_json() if history.failures else None,
    }
