"""Variants measured side by side, and what can be said of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from paceline.job import files
from paceline.job.errors import UsageError, quote, suggest
from paceline.runs import store
from paceline.runs.measuring import grid, inference
from paceline.runs.measuring.inference import Estimate
from paceline.runs.measuring.trials import Subject, Trial, run_each
from paceline.runs.metrics import STEPS_PER_SECOND
from paceline.runs.narration import Remark, counted, figure

FORMAT = 1

_LARGEST = 1e150  # its square must still be a number


class Variant(BaseModel):
    settings: dict[str, str]
    values: list[Annotated[float, Field(ge=-_LARGEST, le=_LARGEST)]] = []
    runs: list[str] = []
    """All of its runs, the warm-up first."""
    failure: str | None = None

    @property
    def label(self) -> str:
        return grid.label(self.settings)

    @property
    def cause(self) -> str:
        return f"{self.failure}. See: paceline logs {' '.join(self.runs[-1:])}"

    @property
    def estimate(self) -> Estimate | None:
        measured = self.failure is None and len(self.values) > 1
        return inference.estimate(self.values) if measured else None


class ComparisonFinding(NamedTuple):
    best: int | None
    sentence: str
    standings: list[str]
    """Of each variant, beside the leader."""
    resolution: float | None = None
    """The least difference that would have counted, if there is no winner."""


class Comparison(BaseModel):
    id: str
    name: str
    created: float = Field(ge=0, lt=1e11)
    command: list[str]
    metric: str
    goal: Literal["max", "min"]
    variants: list[Variant] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path) -> Comparison:
        stored = files.read_json(path)
        if isinstance(stored.get("format"), int) and stored["format"] > FORMAT:
            raise UsageError(f"{path.stem} was made by a later release. Upgrade Paceline.")
        try:
            return cls.model_validate(stored)
        except ValidationError:
            raise UsageError("this comparison is damaged. Run it again.", str(path)) from None

    def save(self) -> None:
        folder = store.comparisons_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_json(folder / f"{self.id}.json", {"format": FORMAT, **self.model_dump()})

    @property
    def estimates(self) -> dict[int, Estimate]:
        return {at: x for at, variant in enumerate(self.variants) if (x := variant.estimate)}

    def rounds(self, repeats: int | None) -> Iterator[int]:
        """Round 0 is the warm-up. With no `repeats`, a close call gets more of them."""
        yield from range((repeats or inference.FEWEST_REPEATS) + 1)
        for round in () if repeats else range(inference.FEWEST_REPEATS, inference.MOST_REPEATS):
            known = self.estimates
            if len(known) < 2 or not inference.is_open(known, self.goal == "max"):
                return
            yield round + 1

    def finding(self) -> ComparisonFinding:
        known = self.estimates
        if len(known) < 2:
            left = "Only one variant was" if known else "No variant was"
            return ComparisonFinding(
                None, f"{left} measured, so none is named.", [""] * len(self.variants)
            )
        leader, level, resolution = inference.rank(known, self.goal == "max")
        top, labels = known[leader].mean, [variant.label for variant in self.variants]
        standings = [""] * len(labels)
        for at, estimate in known.items():
            noise = ", within the noise" if at in level else ""
            standings[at] = _difference(estimate.mean - top, top, "+") + noise
        standings[leader] = "ahead" if level else "best"
        if not level:
            second = min(known.keys() - {leader}, key=lambda at: abs(known[at].mean - top))
            lead = _difference(abs(top - known[second].mean), known[second].mean)
            way = "above" if self.goal == "max" else "below"
            sentence = f"{labels[leader]} is best: {lead} {way} {labels[second]}, beyond the noise."
            return ComparisonFinding(leader, sentence, standings)
        sentence = "No measurable difference"
        if len(level) + 1 < len(known):
            sentence += f" among the best {len(level) + 1}"
        if resolution > abs(top) * 1e-8:
            seen = _difference(resolution, top)
            sentence += (
                f". A difference of more than {seen} would have shown. To see smaller ones, raise "
                "--repeats."
            )
        else:
            sentence += ": every run gave the same value."
        return ComparisonFinding(None, sentence, standings, resolution)

    @property
    def better(self) -> str:
        return "higher" if self.goal == "max" else "lower"

    def table(self) -> list[list[str]]:
        """The first row is its head."""
        keys = list(self.variants[0].settings)
        rows = [[*keys, self.metric, "95% interval", "runs", ""]]
        for variant, standing in zip(self.variants, self.finding().standings, strict=True):
            cells = ["-", "-", str(len(variant.values)), "failed" if variant.failure else ""]
            if x := variant.estimate:
                interval = f"{figure(x.mean - x.margin)} to {figure(x.mean + x.margin)}"
                cells = [figure(x.mean), interval, str(x.runs), standing]
            rows.append([*(variant.settings.get(key, "") for key in keys), *cells])
        return rows

    def to_json(self) -> dict[str, Any]:
        finding, variants = self.finding(), []
        for variant in self.variants:
            x = variant.estimate
            interval = x and [x.mean - x.margin, x.mean + x.margin]
            variants.append({**variant.model_dump(), "mean": x and x.mean, "interval": interval})
        return {
            **self.model_dump(include={"id", "metric", "goal"}),
            "best": None if finding.best is None else self.variants[finding.best].settings,
            "resolution": finding.resolution,
            "variants": variants,
        }


def _difference(amount: float, base: float, sign: str = "") -> str:
    if base and abs(amount / base) >= 0.0005:
        return f"{amount / abs(base):{sign}.1%}"
    return f"{amount:{sign}.2g}"


def conduct(
    comparison: Comparison,
    subjects: Sequence[Subject],
    repeats: int | None,
    seed: str | None,
    tell: Callable[[Remark], None],
) -> None:
    """Each round runs every variant. Their order turns, so that drift favours none.

    `seed`: a flag of the script, which gets the round's number.
    """
    warn = functools.cache(lambda text: tell(Remark("warning", text)))  # each only once
    variants, seen = comparison.variants, set[str]()
    for round in comparison.rounds(repeats):
        alive = [at for at, variant in enumerate(variants) if variant.failure is None]
        order = alive[::-1] if round % 2 else alive
        seeding = {seed: str(round)} if seed else {}
        turns = [grid.with_arguments(subjects[at], seeding) for at in order]
        for at, trial in zip(order, run_each(turns, warn), strict=True):
            result = _note(variants[at], trial, comparison.metric, counts=round > 0)
            seen |= set() if trial.failure else trial.metrics.keys()
            stage = f"round {round}" if round else "warm-up"
            tell(Remark("info", f"{stage}: {variants[at].label}: {result}"))
        if seen and comparison.metric not in seen:
            hint = suggest(comparison.metric, seen, "metrics")
            if comparison.metric == STEPS_PER_SECOND:
                hint = f"It needs two optimiser steps, or two calls of train.metric. {hint}"
            runs = counted(len(order), "run")
            raise UsageError(f"{runs} gave no {quote(comparison.metric)}. {hint}", "--metric")


def _note(variant: Variant, trial: Trial, metric: str, counts: bool) -> str:
    variant.runs.append(trial.run)
    if trial.failure or metric not in trial.metrics:
        variant.failure = trial.failure or f"it gave no finite {metric}"
        return variant.failure
    if counts:
        variant.values.append(min(max(trial.metrics[metric], -_LARGEST), _LARGEST))
    return figure(trial.metrics[metric])
