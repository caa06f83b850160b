"""A run as plain data, for `--json` and the Python API."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from paceline.agent.formats.records import STDOUT, Output
from paceline.runs.history import History
from paceline.runs.run import Run


def is_of(output: Output, ranks: Collection[int] | None) -> bool:
    return ranks is None or not output.source.isdigit() or int(output.source) in ranks


def lines(run: Run, follow: bool, ranks: Collection[int] | None) -> Iterator[dict[str, Any] | None]:
    """None marks a pause."""
    unfinished: dict[tuple[str, str], bytearray] = {}

    def split(source: str, stream: str, data: bytearray) -> Iterator[dict[str, Any]]:
        fields = {
            "rank": int(source) if source.isdigit() else None,
            "stream": "stdout" if stream == STDOUT else "stderr",
        }
        for line in data.removesuffix(b"\n").split(b"\n"):
            yield {**fields, "text": line.decode(errors="backslashreplace")}

    for item in run.records(follow):
        if item is None:
            yield None
        elif isinstance(item, Output) and is_of(item, ranks):
            key = (item.source, item.stream)
            unfinished.setdefault(key, bytearray()).extend(item.data)
            if item.data.endswith(b"\n"):
                yield from split(*key, unfinished.pop(key))
    for key, data in unfinished.items():
        yield from split(*key, data)


def full_status(run: Run, history: History) -> dict[str, Any]:
    start = history.start or {}
    running = [] if history.over else sorted(history.workers.items())
    return {
        **run.identity(),
        **history.summary(),
        "command": run.job.get("command"),
        "output_dir": run.output_dir,
        "framework": start.get("framework"),
        "warm": start.get("warm"),
        "cold_reason": start.get("reason"),
        "left_out": start.get("left_out", {}),
        "workers": [{"rank": rank, "pid": pid} for rank, pid in running],
        "metrics": history.metrics,
        "steps": history.steps,
        "steps_per_second": history.steps_per_second,
        "slow_rank": history.slow and history.slow._asdict(),
        "cause": history.failures[-1].to_json() if history.failures else None,
    }
