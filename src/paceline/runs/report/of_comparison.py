"""A comparison's report."""

from __future__ import annotations

import shlex
from xml.etree.ElementTree import Element

from paceline.runs.measuring.comparison import Comparison, Variant
from paceline.runs.narration import figure
from paceline.runs.report import charts
from paceline.runs.report.charts import Scale
from paceline.runs.report.page import document, moment, section, table, tag


def to_html(comparison: Comparison) -> bytes:
    finding = comparison.finding()
    heading = tag(
        "header",
        tag("h1", comparison.name),
        tag("p.note", f"comparison {comparison.id} · {moment(comparison.created)}"),
        tag("p", tag("code", shlex.join(comparison.command))),
    )
    head, *rows = comparison.table()
    marked = (
        [*row[:-1], tag(f"span.{row[-1]}", row[-1]) if row[-1] in ("best", "failed") else row[-1]]
        for row in rows
    )
    result = section(
        f"{comparison.metric}, {comparison.better} is better",
        tag("p.finding", finding.sentence),
        _intervals(comparison, finding.best),
        table(head, marked),
        note="A dot is a run, the line their mean, and the band its 95% interval.",
    )
    failed = [x for x in comparison.variants if x.failure]
    causes = (tag("p", tag("b", f"{x.label}: "), x.cause) for x in failed)
    return document(
        comparison.name, heading, result, section("Failures", *causes) if failed else None
    )


def _intervals(comparison: Comparison, best: int | None) -> Element | None:
    if not (known := comparison.estimates):
        return None
    ends = [x.mean + side * x.margin for x in known.values() for side in (-1, 1)]
    scale = Scale.around([*ends, *(x for at in known for x in comparison.variants[at].values)])
    rows = [
        (variant.label, _marks(variant, scale, "var(--good)" if at == best else "var(--c0)"))
        for at, variant in enumerate(comparison.variants)
    ]
    return charts.lanes(rows, charts.axis(scale, scale.ticks()))


def _marks(variant: Variant, scale: Scale, colour: str) -> list[Element]:
    if not (x := variant.estimate):
        return []
    band = scale.place(x.mean - x.margin, x.mean + x.margin)
    return [
        tag("div.interval", style=f"{band};--colour:{colour}"),
        tag("div.mean", style=f"{scale.place(x.mean)};--colour:{colour}"),
        *(tag("div.dot", style=scale.place(run), title=figure(run)) for run in variant.values),
    ]
