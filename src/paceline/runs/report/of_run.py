"""A run's report."""

from __future__ import annotations

import bisect
import shlex
import statistics
import time
from collections import Counter
from typing import Any
from xml.etree.ElementTree import Element

from paceline.agent.formats.events import Failure
from paceline.runs import narration
from paceline.runs.narration import counted, duration, figure, short_duration
from paceline.runs.report import charts
from paceline.runs.report.charts import Scale
from paceline.runs.report.page import document, facts, moment, section, table, tag
from paceline.runs.restart_phases import PHASES, RestartTimes
from paceline.runs.run import Run
from paceline.runs.timeline import AttemptSpan, Span, Timeline
from paceline.runs.views import kept_steps

_NAMES = {"start_up": "start-up", "restarts": "restarts and regroups", "repeated": "repeated steps"}
_MARKS = {"restart": "a restart", "return": "a return to an earlier step", "skip": "skipped steps"}
_MOST_LANES, _MOST_SPANS, _MOST_CURVES = 32, 400, 60
_OPEN_FAILURES, _OPEN_ROWS = 3, 12


def _name(kind: str) -> str:
    return _NAMES.get(kind, kind)


class RunReport:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._history, events = run.story()
        history = self._history
        ended = (history.ended or run.created) if history.over else time.time()
        self._timeline = Timeline(events, run.created, ended, queues=not run.backend.is_local)
        for event in run.unsorted_events():
            self._timeline.add_sample(event)
        self._timeline.divide(history.state)
        self._clock = Scale(self._timeline.began, self._timeline.ended)

    def to_json(self) -> dict[str, Any]:
        timeline = self._timeline
        return {
            **self._run.identity(),
            **self._history.summary(),
            "seconds": {kind: round(spent, 3) for kind, spent in timeline.seconds().items()},
            **kept_steps(self._run, self._history),
            "peak_memory": [{"rank": rank, "mib": size} for rank, size in self._peaks().items()],
            "slow_ranks": [
                {"attempt": x.number, **x.slow._asdict()} for x in timeline.attempts if x.slow
            ],
            "restart_phases": [restart.to_json() for restart in self._history.phases.all()],
            "failures": [failure.to_json() for failure in self._history.failures],
        }

    def to_html(self) -> bytes:
        parts = (self._heading, self._time, self._restarts, self._slow, self._curves, self._memory)
        body = [part() for part in (*parts, self._failures, self._attempts)]
        return document(f"{self._run.name} ({self._run.id})", *body)

    def _heading(self) -> Element:
        run, history, timeline = self._run, self._history, self._timeline
        total, kept = timeline.ended - timeline.began, kept_steps(run, history)
        command = run.command()
        about = [f"run {run.id}", moment(run.created), run.backend_name, history.hardware]
        rate = history.steps_per_second
        cards = {
            "Time": duration(total),
            "Goodput": "" if kept["goodput"] is None else f"{kept['goodput']:.1%}",
            "Steps repeated": str(kept["steps_repeated"] or ""),
            "Steps left out": str(len(history.skipped) or ""),
            "Attempts": str(history.attempts),
            "Failures": str(len(history.failures)),
            "Workers": str(history.world_size or ""),
            "Steps a second": figure(rate) if rate else "",
        }
        ending = narration.outcome(history, run.created).text
        state = narration.awaited(history)
        is_notable = history.over and (history.state != "succeeded" or history.not_finite_since)
        remark = f"It {ending}." if is_notable else ""
        return tag(
            "header",
            tag("h1", run.name, tag(f"span.state.{history.state}", history.state)),
            tag("p.note", " · ".join(filter(None, about))),
            tag(
                "p", tag("code", shlex.join(map(str, command if isinstance(command, list) else [])))
            ),
            tag("p", f"Waiting for: {state}" if state else remark.replace("It stopped", "Stopped")),
            facts(cards),
        )

    def _time(self) -> Element:
        timeline, clock = self._timeline, self._clock
        spent = {kind: seconds for kind, seconds in timeline.seconds().items() if seconds}
        total = sum(spent.values())
        shares = (
            tag(f"li.{kind}", f"{_name(kind)} {x / total:.1%}", tag("span.note", duration(x)))
            for kind, x in spent.items()
        )
        rows = [("attempts", [self._attempt_mark(x) for x in timeline.attempts])]
        nodes = self._nodes()
        rows += [("whole job", self._spans(timeline.spans))]
        rows += [(name, self._lane(places)) for name, places in list(nodes.items())[:_MOST_LANES]]
        notes = []
        if len(nodes) > _MOST_LANES:
            notes.append(f"The first {_MOST_LANES} of {len(nodes)} nodes.")
        if "running" in spent:
            notes.append("No steps could be seen. Call paceline.train.metric in each to show them.")
        if "repeated" in spent:
            notes.append("Repeated steps were lost in a failure, and had to be taken again.")
        if "stalls" in spent:
            notes.append("A stall is a pause in the steps: a hang, a lost node, or a long save.")
        return section(
            "Where the time went",
            charts.lanes(rows, charts.axis(clock, clock.clock_ticks())),
            tag("ul.legend", *shares),
            note=" ".join(notes),
        )

    def _attempt_mark(self, attempt: AttemptSpan) -> Element:
        end = attempt.ended or self._clock.high
        wide = self._clock.at(end) - self._clock.at(attempt.began) > len(str(attempt.number)) + 1
        return tag(
            "div.attempt" if wide else "div.attempt.narrow",
            str(attempt.number) if wide else "",
            style=self._clock.place(attempt.began, end),
            title=f"attempt {attempt.number}: {counted(attempt.world_size, 'worker')}",
        )

    def _nodes(self) -> dict[str, list[tuple[AttemptSpan, int]]]:
        """By name, since a node's rank changes as others come and go."""
        nodes: dict[str, list[tuple[AttemptSpan, int]]] = {}
        for attempt in self._timeline.attempts:
            seen = Counter[str]()
            for rank, name in sorted(attempt.nodes.items()):
                seen[name] += 1
                label = name if seen[name] == 1 else f"{name} ({seen[name]})"
                nodes.setdefault(label, []).append((attempt, rank))
        return nodes

    def _lane(self, places: list[tuple[AttemptSpan, int]]) -> list[Element]:
        spans, marks = self._timeline.spans, {}
        own: list[Span] = []
        for attempt, rank in places:
            end = attempt.ended or self._clock.high
            first = bisect.bisect_right(spans, attempt.began, key=lambda span: span.end)
            last = bisect.bisect_left(spans, end, key=lambda span: span.start)
            own += [Span(k, max(a, attempt.began), min(b, end)) for k, a, b in spans[first:last]]
            if attempt.failure and attempt.failure.node == rank:
                marks[round(self._clock.at(end))] = tag(
                    "a.mark",
                    "\N{MULTIPLICATION SIGN}",
                    href=f"#attempt-{attempt.number}",
                    style=self._clock.place(end),
                    title=attempt.failure.headline[:200],
                )
        return [*self._spans(own), *marks.values()]

    def _spans(self, spans: list[Span]) -> list[Element]:
        if len(spans) > _MOST_SPANS:
            spans = _coarse(spans, self._clock)
        return [
            tag(
                f"div.span.{kind}",
                style=self._clock.place(start, end),
                title=f"{_name(kind)}, {duration(end - start)}",
            )
            for kind, start, end in spans
        ]

    def _restarts(self) -> Element | None:
        restarts = self._history.phases.all()
        if not restarts:
            return None
        shown = restarts[-_OPEN_ROWS:]
        scale = Scale(0, max(sum(x.seconds.values()) for x in shown))
        rows = [(f"attempt {x.attempt}", _phases(x, scale)) for x in shown]
        legend = []
        for index, (name, words) in enumerate(PHASES.items()):
            if times := [x.seconds[name] for x in restarts if name in x.seconds]:
                median = tag("span.note", short_duration(statistics.median(times)))
                legend.append(tag("li", words, median, style=charts.colour(index)))
        note = (
            "Each runs from when the old workers were told to end until the new ones' first step."
        )
        if len(restarts) > len(shown):
            note += f" These are the last {len(shown)} of {len(restarts)}."
        if len(restarts) > 1:
            note += " The times below are the medians of all."
        lanes = charts.lanes(rows, charts.axis(scale, scale.clock_ticks()))
        return section("What the restarts took", lanes, tag("ul.legend", *legend), note=note)

    def _slow(self) -> Element | None:
        found = [(x.number, x.slow) for x in self._timeline.attempts if x.slow]
        if not found:
            return None
        lines = (
            tag("p", f"Attempt {n}: {narration.slow_rank(x)}.") for n, x in found[-_OPEN_ROWS:]
        )
        note = (
            "Each share is the highest that was seen. Look at that rank's data loading, its "
            "device and its node's load."
        )
        return section("Slow ranks", *lines, note=note)

    def _curves(self) -> Element | None:
        timeline, last, drawn = self._timeline, self._history.metrics, []
        if len(timeline.rates) > 1:
            rates = {"": timeline.rates}
            drawn.append(
                charts.curves(
                    "steps a second", "", rates, self._clock, timeline.marks, from_zero=True
                )
            )
        series = {name: points for name, points in timeline.metrics.items() if len(points) > 1}
        series = dict(list(series.items())[:_MOST_CURVES])
        for name, points in series.items():
            drawn.append(
                charts.curves(
                    name, f"last {figure(last[name])}", {"": points}, self._clock, timeline.marks
                )
            )
        rest = [(name, figure(value)) for name, value in last.items() if name not in series]
        if not (drawn or rest):
            return None
        values = table(["metric", "last value"], rest) if rest else None
        kinds = {mark.kind for mark in timeline.marks} if drawn else set()
        names = [tag(f"li.{kind}", name) for kind, name in _MARKS.items() if kind in kinds]
        legend = tag("ul.legend", *names) if names else None
        return section("Metrics", tag("div.charts", *drawn), legend, values)

    def _peaks(self) -> dict[int, float]:
        memory = sorted(self._timeline.memory.items())
        return {rank: max(size for _, size in points) for rank, points in memory}

    def _memory(self) -> Element | None:
        if not (peaks := self._peaks()):
            return None
        largest = sorted(sorted(peaks, key=lambda rank: -peaks[rank])[: charts.COLOURS])
        series = {f"rank {rank}": self._timeline.memory[rank] for rank in largest}
        which = f", the {len(largest)} largest" if len(peaks) > len(largest) else ""
        chart = charts.curves(
            "resident memory",
            f"MiB{which}",
            series,
            self._clock,
            self._timeline.marks,
            from_zero=True,
        )
        listing = table(["rank", "peak, MiB"], ([str(r), figure(x)] for r, x in peaks.items()))
        if len(peaks) > len(largest):
            listing = tag("details", tag("summary", f"All {len(peaks)} ranks"), listing)
        note = (
            "This is the host's memory, not a GPU's. Warm workers share much of it, and each "
            "counts what it shares."
        )
        return section("Memory", tag("div.charts", chart, listing), note=note)

    def _failures(self) -> Element:
        failures = self._history.failures
        shown = [_failure(x, at >= len(failures) - _OPEN_FAILURES) for at, x in enumerate(failures)]
        return section("Failures", *shown, note="" if failures else "Nothing has failed.")

    def _attempts(self) -> Element | None:
        attempts = self._timeline.attempts
        if len(attempts) < 2:
            return None
        head = ["attempt", "began at", "lasted", "workers", "steps", "ended by"]
        listing = table(head, (self._attempt_row(x, x is attempts[-1]) for x in attempts))
        if len(attempts) > _OPEN_ROWS:
            listing = tag("details", tag("summary", f"All {len(attempts)}"), listing)
        return section("Attempts", listing)

    def _attempt_row(self, attempt: AttemptSpan, last: bool) -> list[str]:
        ending = self._history.state if last else "regroup"
        return [
            str(attempt.number),
            duration(attempt.began - self._clock.low),
            duration((attempt.ended or self._clock.high) - attempt.began),
            str(attempt.world_size),
            str(attempt.pace.steps) if attempt.pace else "",
            attempt.failure.kind if attempt.failure else ending,
        ]


def _phases(restart: RestartTimes, scale: Scale) -> list[Element]:
    marks, start = [], 0.0
    for name, seconds in restart.seconds.items():
        style = f"{scale.place(start, start + seconds)};{charts.colour(list(PHASES).index(name))}"
        title = f"{PHASES[name]}, {short_duration(seconds)}"
        marks.append(tag("div.span", style=style, title=title))
        start += seconds
    return marks


def _failure(failure: Failure, unfolded: bool) -> Element:
    title = failure.first_line
    text = "\n".join(narration.evidence(failure, whole=True))
    return tag(
        "details",
        tag("summary", tag("b", f"Attempt {failure.attempt}: "), title),
        tag("pre", text) if text else None,
        tag("p.note", f"Then {failure.others}." if failure.others else f"Kind: {failure.kind}."),
        id=f"attempt-{failure.attempt}",
        **({"open": ""} if unfolded else {}),
    )


def _coarse(spans: list[Span], clock: Scale) -> list[Span]:
    """Too many to tell apart: within each column, the kinds are laid side by side."""
    width = (clock.high - clock.low) / (_MOST_SPANS / 4)
    columns: dict[int, dict[str, float]] = {}
    for kind, start, end in spans:
        for column in range(int((start - clock.low) / width), int((end - clock.low) / width) + 1):
            left = clock.low + column * width
            spent = columns.setdefault(column, {})
            spent[kind] = spent.get(kind, 0) + min(end, left + width) - max(start, left)
    merged = []
    for column, spent in columns.items():
        start = clock.low + column * width
        for kind, length in sorted(spent.items()):
            merged.append(Span(kind, start, start + length))
            start += length
    return merged
