"""Tracks, axes and curves. Positions are percentages, so they fit any width."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from paceline.runs.narration import figure
from paceline.runs.report.page import Content, tag
from paceline.runs.timeline import Mark, Point, thin

COLOURS = 8

_LARGEST = 1e300
_CLOCK_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


class Scale(NamedTuple):
    low: float
    high: float

    @classmethod
    def around(cls, values: Iterable[float]) -> Scale:
        bounded = [min(max(value, -_LARGEST), _LARGEST) for value in values]
        low, high = min(bounded), max(bounded)
        flat = high - low <= max(abs(high) * 1e-9, 1 / _LARGEST)
        margin = (max(abs(high), 1e-9) / 10 if high else 1) if flat else (high - low) / 20
        return cls(max(low - margin, 0) if low >= 0 else low - margin, high + margin)

    def at(self, value: float) -> float:
        return min(max(100 * (value - self.low) / (self.high - self.low or 1), 0), 100)

    def place(self, start: float, end: float | None = None) -> str:
        width = "" if end is None else f";width:{self.at(end) - self.at(start):.2f}%"
        return f"left:{self.at(start):.2f}%{width}"

    def ticks(self) -> list[tuple[float, str]]:
        step = _round_up((self.high - self.low) / 5)
        whole = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        labels = [figure(count * step) for count in whole]
        if len(set(labels)) < len(labels):
            return [(count * step, f"{count * step:.12g}") for count in whole][:: len(labels) - 1]
        return [(count * step, label) for count, label in zip(whole, labels, strict=True)]

    def clock_ticks(self) -> list[tuple[float, str]]:
        """Counted from `low`."""
        least = max(self.high - self.low, 0.01) / 5
        step = next((x for x in _CLOCK_STEPS if x >= least), 86400 * _round_up(least / 86400))
        step = _round_up(least) if least < 1 else step
        unit, name = next(x for x in _UNITS if step >= x[0] or x[0] == 1)
        counts = range(int((self.high - self.low) / step) + 1)
        return [(self.low + n * step, f"{n * step / unit:g}{name}") for n in counts]


_UNITS = ((86400, "d"), (3600, "h"), (60, "m"), (1, "s"))


def _round_up(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor >= least)


def axis(scale: Scale, ticks: Iterable[tuple[float, str]]) -> Element:
    return tag("div.axis", *(tag("span", text, style=scale.place(at)) for at, text in ticks))


def lanes(rows: Iterable[tuple[str, Iterable[Content]]], below: Element | None = None) -> Element:
    cells = []
    for label, marks in rows:
        cells += [tag("div.label", label, title=label), tag("div.track", *marks)]
    return tag("div.lanes", *cells, *([] if below is None else [tag("div"), below]))


def colour(index: int) -> str:
    return f"--colour:var(--c{index % COLOURS})"


def curves(
    title: str,
    remark: str,
    series: Mapping[str, Sequence[Point]],
    clock: Scale,
    marks: Sequence[Mark],
    from_zero: bool = False,
) -> Element:
    heights = [y for points in series.values() for _, y in points]
    values = Scale.around([0, *heights] if from_zero else heights)
    ticks, shapes = values.ticks(), []
    for value, _ in ticks:
        height = f"{100 - values.at(value):.2f}"
        shapes.append(tag("line", x1="0", x2="100", y1=height, y2=height))
    for (kind, x), text in {(x.kind, round(clock.at(x.time) * 2)): x.text for x in marks}.items():
        place = {"x1": f"{x / 2:g}", "x2": f"{x / 2:g}", "y1": "0", "y2": "100"}
        shapes.append(tag(f"line.event.{kind}", tag("title", text[:200]), **place))
    for index, points in enumerate(series.values()):
        drawn = [f"{clock.at(x):.2f} {100 - values.at(y):.2f}" for x, y in thin(points, *clock)]
        path = "path" if len(set(drawn)) > 1 else "path.point"
        shapes.append(tag(path, d=f"M{'L'.join(drawn)}h0", style=colour(index)))
    frame = {"viewBox": "0 0 100 100", "preserveAspectRatio": "none", "role": "img"}
    plot = tag(
        "div.plot",
        tag("div.scale", *(tag("span", x, style=f"bottom:{values.at(y):.2f}%") for y, x in ticks)),
        tag("svg", *shapes, **frame, aria_label=f"{title} over time"),
        tag("div"),
        axis(clock, clock.clock_ticks()),
    )
    names = (tag("li", name, style=colour(index)) for index, name in enumerate(series))
    legend = tag("ul.legend", *names) if len(series) > 1 else None
    return tag("div.chart", tag("h3", title, tag("span", f" {remark}")), plot, legend)
