"""Holds a job to its baseline."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from paceline.job.errors import UsageError, quote, suggest
from paceline.job.limits import CheckLimits
from paceline.runs.measuring import baseline as baselines
from paceline.runs.measuring.baseline import Baseline
from paceline.runs.measuring.trials import Subject, Trial, run_each
from paceline.runs.metrics import BOOKKEEPING, QUALITY, RUN_TIME, THROUGHPUT, nature
from paceline.runs.narration import Remark

_DEFAULTS = {QUALITY: 0.99, RUN_TIME: 1.05, THROUGHPUT: 0.95, BOOKKEEPING: None}
_KINDS = (QUALITY, RUN_TIME, THROUGHPUT)
_MEASUREMENTS = 3
_JITTER = 0.25  # seconds that starting and reaping processes vary by, whatever the script does
_SHORTEST_STEPS = 1.0  # seconds, under which a rate of steps is too noisy to be held to

Tell = Callable[[Remark], None]


class CheckedMetric(NamedTuple):
    metric: str
    baseline: float
    limit: float
    at_least: bool
    value: float | None

    @property
    def passed(self) -> bool:
        if self.value is None:
            return False
        return self.value >= self.limit if self.at_least else self.value <= self.limit

    @property
    def is_a_timing(self) -> bool:
        return nature(self.metric).kind in (RUN_TIME, THROUGHPUT)

    def after(self, value: float | None) -> CheckedMetric:
        """Another measurement: a timing's best counts, and the worst of all else."""
        if value is None or self.value is None:
            return self._replace(value=None)
        pick = max if self.at_least == self.is_a_timing else min
        return self._replace(value=pick(self.value, value))


class CheckOutcome(NamedTuple):
    runs: list[str]
    hardware: str | None
    lines: list[CheckedMetric]
    problem: str | None = None
    """Why nothing could be compared."""
    unheld: Sequence[str] = ()
    """Recorded metrics that no limit applies to."""

    @property
    def passed(self) -> bool:
        return self.problem is None and all(line.passed for line in self.lines)


def judge(
    recorded: Mapping[str, float], found: Mapping[str, float], limits: CheckLimits
) -> list[CheckedMetric]:
    lines = []
    for name, base in recorded.items():
        kind, higher, certain = nature(name)
        factor = limits.factors.get(name, limits.factors.get(kind, _DEFAULTS[kind]))
        if factor is None:
            continue
        if name in limits.factors and name not in _KINDS and factor != 1 and not certain:
            higher = factor < 1  # its name does not say which way is worse, so its limit does
        slack = abs((1 - factor) * base)
        if name == RUN_TIME:
            slack = max(slack, _JITTER)
        lines.append(
            CheckedMetric(
                name, base, base - slack if higher else base + slack, higher, found.get(name)
            )
        )
    return lines


def record(subject: Subject, path: Path, repeats: int, tell: Tell) -> CheckOutcome:
    baselines.read(path)  # a damaged file is refused before the runs, not after
    trials = []
    for number in range(1, repeats + 1):
        tell(Remark("info", f"measuring, {number} of {repeats}"))
        trials.append(_measure(subject._replace(shortest=_SHORTEST_STEPS), tell))
        if trials[-1].failure:
            return _failed(trials)
    names = sorted(name for name in trials[0].metrics if all(name in x.metrics for x in trials))
    medians = {name: statistics.median(x.metrics[name] for x in trials) for name in names}
    limits = subject.job.check
    hardware = limits.hardware or trials[0].hardware
    _refuse_unknown(subject, medians)
    baselines.record(
        path, hardware, Baseline(job=baselines.definition(subject.job, path), metrics=medians)
    )
    lines = judge(medians, medians, limits)
    unheld = sorted(medians.keys() - {line.metric for line in lines})
    return CheckOutcome([x.run for x in trials], hardware, lines, unheld=unheld)


def check(subject: Subject, path: Path, tell: Tell) -> CheckOutcome:
    recorded, job = baselines.read(path), subject.job
    candidates = [job.check.hardware] if job.check.hardware else list(recorded)
    # The hardware is known only once the job has run, which is not worth it if none can fit.
    problems = [_incomparable(recorded, name, subject, path) for name in candidates or [""]]
    if all(problems):
        return CheckOutcome([], job.check.hardware, [], problems[0])
    _refuse_unknown(subject, {name for entry in recorded.values() for name in entry.metrics})
    tell(Remark("info", "measuring"))
    trials = [_measure(subject, tell)]
    if trials[0].failure:
        return _failed(trials)
    hardware = job.check.hardware or trials[0].hardware
    if problem := _incomparable(recorded, hardware, subject, path):
        return CheckOutcome([trials[0].run], hardware, [], problem)
    lines = judge(recorded[hardware].metrics, trials[0].metrics, job.check)
    if not lines:
        return CheckOutcome(
            [trials[0].run], hardware, [], "no metric has a limit. Set one with --limit"
        )
    while len(trials) < _MEASUREMENTS and (slow := _only_timings_missed(lines)):
        tell(Remark("notable", f"{', '.join(slow)} missed; measuring again"))
        trials.append(_measure(subject, tell))
        if trials[-1].failure:
            return _failed(trials)
        again = trials[-1].metrics
        lines = [line.after(again.get(line.metric)) for line in lines]
    return CheckOutcome([x.run for x in trials], hardware, lines)


def _measure(subject: Subject, tell: Tell) -> Trial:
    [trial] = run_each([subject], lambda text: tell(Remark("warning", text)))
    return trial


def _failed(trials: list[Trial]) -> CheckOutcome:
    last = trials[-1]
    problem = f"the run failed: {last.failure}. See: paceline why {last.run}"
    return CheckOutcome([x.run for x in trials], last.hardware or None, [], problem)


def _incomparable(
    recorded: dict[str, Baseline], hardware: str, subject: Subject, path: Path
) -> str:
    if hardware not in recorded:
        others = f" for {quote(hardware)}, only for {', '.join(map(quote, recorded))}"
        return f"{path} has no baseline{others if recorded else ''}. Add one with --record"
    if changed := recorded[hardware].changes(subject.job, path):
        return f"not comparable: the job has changed ({', '.join(changed)}). Renew it with --record"
    return ""


def _only_timings_missed(lines: list[CheckedMetric]) -> list[str]:
    missed = [line for line in lines if not line.passed]
    timings = [x.metric for x in missed if x.is_a_timing]
    whole = all(line.value is not None for line in missed)
    return timings if whole and len(timings) == len(missed) else []


def _refuse_unknown(subject: Subject, metrics: Iterable[str]) -> None:
    known = {*metrics, *_KINDS}
    for name in subject.job.check.factors.keys() - known:
        problem = f"there is no metric {quote(name)}. {suggest(name, known, 'choices')}"
        raise UsageError(problem, subject.origins["check"])
