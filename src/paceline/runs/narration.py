"""Events in words."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from paceline.agent.decisions.blame import name_ranks
from paceline.agent.decisions.slow_ranks import SlowRank
from paceline.agent.formats import events
from paceline.agent.formats.events import Event, Failure
from paceline.agent.warm import explanation
from paceline.runs.history import History
from paceline.runs.metrics import QUALITY, nature
from paceline.runs.restart_phases import PHASES, RestartTimes

_CONTROL = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_TRACEBACK_LINES = 40
_NAMED_OFFENDERS = 3
_SUSPECTS_SHOWN = 4
_LONGEST_REPEAT = 200
_CAUSES_TALLIED = 6
_HOSTS_SHOWN = 32
_SPANS_SHOWN = 12
_LONG_IDLE = 5.0


class Remark(NamedTuple):
    level: str
    """`info`, `good`, `notable`, `warning` or `error`."""
    text: str
    is_a_wait: bool = False
    """It says what the run waits for."""


def plain(text: object, one_line: bool = False) -> str:
    """Users' text must not steer the terminal."""
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))
    return shown.replace("\n", "\\n").replace("\t", " ") if one_line else shown


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def figure(value: float | None) -> str:
    """To four digits, with an exponent only for the very large and the very small."""
    if value is None:
        return "not finite"
    return f"{value:.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{max(seconds, 0):.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def short_duration(seconds: float) -> str:
    return f"{seconds:.2f}s" if seconds < 10 else duration(seconds)


def restart(restart: RestartTimes) -> str:
    phases = (f"{PHASES[name]} {short_duration(x)}" for name, x in restart.seconds.items())
    return f"{short_duration(sum(restart.seconds.values()))}: {', '.join(phases)}"


def evidence(failure: Failure, whole: bool) -> list[str]:
    """What follows the headline."""
    lines = failure.traceback.rstrip("\n").split("\n") if failure.traceback else []
    if failure.kind in ("hang", "early-exit") or not lines:  # a traceback repeats the message
        lines = [*failure.message.split("\n")[1:], *lines]
    alike: dict[tuple[str, str], list[int]] = {}
    for suspect in failure.suspects:
        alike.setdefault((suspect.message, suspect.traceback), []).append(suspect.rank)
    if alike:
        lines.append("The evidence does not single out one rank. The suspects are:")
    for (message, stack), ranks in list(alike.items())[: None if whole else _SUSPECTS_SHOWN]:
        each = ": each" if len(ranks) > 1 else ""
        lines.append(f"{name_ranks(ranks)}{each} {message}")
        if whole:
            lines += stack.split("\n")[1:]
    if not whole and len(alike) > _SUSPECTS_SHOWN:
        lines.append("... and more")
    if not whole and any(stack for _, stack in alike):
        lines.append("For their stacks, see: paceline why")
    return lines


def block(failure: Failure, whole: bool = False) -> str:
    """The cause, the script's own traceback, and the other ranks in a line."""
    title, lines = failure.first_line, evidence(failure, whole)
    if not whole and len(lines) > _TRACEBACK_LINES:
        left = f"... {len(lines) - _TRACEBACK_LINES} more lines: paceline why"
        lines = [*lines[: _TRACEBACK_LINES // 4], left, *lines[-_TRACEBACK_LINES * 3 // 4 :]]
    if failure.others:
        lines.append(f"Then {failure.others}.")
    return "\n".join([f"attempt {failure.attempt} failed: {title}", *(f"  {x}" for x in lines)])


def again(failure: Failure) -> str:
    """For a failure that is like the one before."""
    title = failure.first_line
    return f"attempt {failure.attempt} failed in the same way: {title[:_LONGEST_REPEAT]}"


def tally(failures: Sequence[Failure], run_id: str) -> str:
    """Of many: the most frequent causes, each in the words of its latest failure."""
    alike: dict[tuple[str, str], list[Failure]] = {}
    for failure in failures:
        words = re.sub(r"\d+", "", failure.message.partition("\n")[0])
        alike.setdefault((failure.kind, words), []).append(failure)
    groups = sorted(alike.values(), key=len, reverse=True)
    lines = [f"{len(failures)} earlier failures (see: paceline logs --attempt N {run_id})"]
    for group in groups[:_CAUSES_TALLIED]:
        title = group[-1].first_line[:_LONGEST_REPEAT]
        lines.append(f"{len(group):6} like attempt {group[-1].attempt}: {title}")
    if others := sum(map(len, groups[_CAUSES_TALLIED:])):
        lines.append(f"{others:6} of other kinds")
    return "\n".join(lines)


def hosts(history: History) -> str:
    named = [f"{node}:{name}" for node, name in sorted(history.hosts.items())]
    more = f" and {len(named) - _HOSTS_SHOWN} more (see --json)" if named[_HOSTS_SHOWN:] else ""
    return " ".join(named[:_HOSTS_SHOWN]) + more


def dropped(event: events.NodeDropped) -> str:
    where = f" (on {event.machine})" if event.machine != event.name else ""
    return f"{event.name}{where} is dropped from the job, since {event.reason}"


def start(event: events.WorkersStarted) -> str:
    """How the workers were started, and what stood in the way of a warm start."""
    delay = event.delay
    if not event.warm:
        text = f"cold start: {event.reason}"
        return f"{text}. {explanation.cost_and_remedy(delay)}" if delay else text
    if delay and delay.module in explanation.FRAMEWORKS:
        return f"slow warm start; {explanation.describe(delay)}"
    parts = [f"warm start, {counted(event.preloaded, 'module')} preloaded"]
    if event.incomplete:
        parts.append(f"other imports will be found as it runs, since {event.incomplete}")
    offenders = [
        f"{module} ({reason})"
        for module, reason in event.left_out.items()
        if not delay or module != delay.offender
    ]
    if len(offenders) > _NAMED_OFFENDERS:
        offenders[_NAMED_OFFENDERS:] = [f"{len(offenders) - _NAMED_OFFENDERS} more"]
    if offenders:
        parts.append(f"left out: {', '.join(offenders)}")
    if delay:
        parts.append(explanation.describe(delay))
    return "; ".join(parts)


def resumed(event: events.ResumedAt) -> str:
    text = f"resumed at step {event.step}"
    if event.source:
        text += f", from {event.source}"
    if event.repeated is None:
        return text
    if not event.repeated:
        return f"{text}; no step is lost"
    return f"{text}; {counted(event.repeated, 'step')} to take again"


def went_back(event: events.WentBack) -> Remark:
    if event.step is None:
        text = f"no state of step {event.back_to} or earlier is kept, so training does not go back"
        return Remark("warning", text + ", and leaves out no step" * bool(event.skip))
    parts = [f"training goes {'back to' if event.back_to else 'on from'} step {event.step}"]
    if event.back_to:
        parts.append("later states are set aside")
    if event.skip:
        first, last = event.step + 1, event.step + event.skip
        parts.append(f"it leaves out {_in_words([(first, last)])}")
    return Remark("notable", "; ".join(parts))


def steps(numbers: Collection[int]) -> str:
    spans: list[tuple[int, int]] = []
    for number in sorted(numbers):
        follows = spans and spans[-1][1] == number - 1
        spans.append((spans.pop()[0] if follows else number, number))
    return _in_words(spans)


def _in_words(spans: Sequence[tuple[int, int]]) -> str:
    """Of steps, each span with its first and its last."""
    words = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in spans[:_SPANS_SHOWN])
    more = " and more (see: paceline status --json)" if spans[_SPANS_SHOWN:] else ""
    count = sum(last - first + 1 for first, last in spans)
    return f"step{'s' * (count != 1)} {words}{more}"


def not_finite(history: History) -> str:
    since = history.not_finite_since
    return f"has not been finite since step {since}" if since else ""


def stacks(event: events.StacksTaken, most: int | None = None) -> str:
    lines = []
    for group in event.groups[:most]:
        lines.append(f"{name_ranks(group.ranks)} {group.trouble}".rstrip() + ":")
        lines += group.stack.split("\n")[1:][-_TRACEBACK_LINES // 2 if most else 0 :]
    if event.silent_nodes:
        lines.append(f"no answer from {name_ranks(event.silent_nodes, 'node')}")
    return "\n".join(lines)


def stall(event: events.StacksTaken) -> str:
    return f"{event.stall}\n{stacks(event, most=3)}"


def is_idle(history: History) -> bool:
    """Its workers have made no step for much longer than one usually takes."""
    usual = 1 / history.steps_per_second if history.steps_per_second else 0
    return not history.over and history.idle > max(_LONG_IDLE, 5 * usual)


def slow_rank(slow: SlowRank) -> str:
    return f"rank {slow.rank} keeps the others waiting for {slow.share:.0%} of the time"


def metrics(history: History, most: int | None = None) -> str:
    names = sorted(history.metrics, key=_prominence)[:most]
    return "  ".join(f"{name} {figure(history.metrics[name])}" for name in names)


@functools.lru_cache(maxsize=1024)
def _prominence(metric: str) -> int:
    """A trainer logs more than fits into a line, so its timings and counters come last."""
    if metric in ("learning_rate", "lr"):
        return 1
    return 0 if nature(metric).kind == QUALITY else 2


def pace(history: History) -> str:
    if history.steps is None:
        return ""
    rate = history.steps_per_second
    return f"{history.steps}" + (f", at {figure(rate)} a second" if rate else "")


def held(history: History) -> str:
    """Why, and for how long yet. Empty if the run is not held."""
    if history.hold is None:
        return ""
    left = duration(int(history.hold.until - time.time())).replace(".0s", "s")
    why = history.failures[-1].first_line if history.failures else "it failed"
    return f"{left} left for `paceline restart`, since {why}"


def awaited(history: History) -> str:
    """What stands between a run and its next step."""
    if history.over:
        return ""
    if history.hold:
        return history.out_of_touch
    if told := history.out_of_touch or history.waiting or history.awaited:
        return told
    if not history.attempts:
        return "the set-up and the imports" if history.hardware else "the agent to start"
    if is_idle(history):
        return f"a step (the last was {duration(history.idle)} ago)"
    return ""


def outcome(history: History, created: float) -> Remark:
    text = history.state
    if history.state == "failed":
        text += f" with exit status {history.exit_code}"
    if history.ended:
        text += f" after {duration(history.ended - created)}"
    if history.restarts:
        text += f" and {counted(history.restarts, 'restart')}"
    if history.reason:
        text += f": {history.reason}"
    if history.skipped:
        text += f". It left out {steps(history.skipped)}"
    if history.not_finite_since:
        text += f". Its loss {not_finite(history)}"
    if history.lost:
        return Remark("error", f"{text}. It has lost {history.lost}")
    if history.not_finite_since and history.state != "failed":
        return Remark("warning", text)
    return Remark({"succeeded": "good", "failed": "error"}.get(history.state, "notable"), text)


def what_went_wrong(history: History, created: float) -> str:
    """In one line, of a run that has ended with no success."""
    if history.state == "failed" and history.failures:
        return history.failures[-1].first_line
    return outcome(history, created).text


def _has_diverged(history: History) -> bool:
    """In the attempt before the last, which the user has not ended."""
    last = history.failures[-1] if history.failures else None
    is_fresh = last and history.revised_from <= last.attempt == history.attempts - 2
    return bool(last and is_fresh and last.kind == "diverged")


class Narrator:
    def __init__(self) -> None:
        self.history = History()
        self._last_start = (-1, "")
        self._is_folding = False
        """The last failure was like the one before, so the restart gets no lines of its own."""

    def tell(self, event: Event) -> Remark | None:
        restarts, known = self.history.restarts, self.history.attempts
        out_of_touch = self.history.out_of_touch
        failures = len(self.history.failures)
        was_finite = not self.history.not_finite_since
        self.history.add(event)
        if isinstance(event, events.LossState) and was_finite == bool(not_finite(self.history)):
            if was_finite:
                return Remark("warning", f"the loss {not_finite(self.history)}")
            return Remark("info", "the loss is finite again")
        if isinstance(event, events.StepLeftOut) and event.step - 1 not in self.history.skipped:
            return Remark("notable", f"step {event.step} is left out. {event.samples}".rstrip(". "))
        if isinstance(event, events.WentBack):
            return went_back(event)
        if isinstance(event, events.PlatformState) and event.text:
            return Remark("info", f"waiting: {event.text}", is_a_wait=True)
        if isinstance(event, events.PlatformContact) and bool(event.problem) != bool(out_of_touch):
            lost = Remark(
                "warning", f"{event.problem} The job goes on, and Paceline will ask again"
            )
            return lost if event.problem else Remark("info", "the platform answers again")
        if isinstance(event, events.Note):
            return Remark(event.level, event.text, is_a_wait=bool(event.awaited))
        if isinstance(event, events.Failure) and self.history.failures[-1] is event:
            if event.is_the_platforms and len(self.history.failures) == failures:
                return Remark("error", f"the cause of that: {event.message}")
            self._is_folding = event.repeats and len(self.history.failures) > 1
            return Remark("error", again(event) if self._is_folding else block(event))
        if isinstance(event, events.RestartDelayed):
            return Remark("info", f"waiting {event.seconds:g}s, since {event.reason}", True)
        if isinstance(event, events.JobHeld):
            length = duration(round(event.seconds)).replace(".0s", "s")
            return Remark(
                "notable", f"held for {length}. Fix the script, then run: paceline restart"
            )
        if isinstance(event, events.CodeRevised):
            self._is_folding = False
            return Remark("notable", "restarting with the code as it is now")
        if isinstance(event, events.NodeDropped):
            return Remark("warning", dropped(event))
        if (
            isinstance(event, events.AttemptBegan)
            and event.restarts > restarts
            and not self._is_folding
        ):
            limit = "" if event.auto else f" of {event.max_restarts}"
            return Remark("notable", f"restart {event.restarts}{limit}")
        if isinstance(event, events.AttemptBegan) and event.reason and _has_diverged(self.history):
            return Remark("notable", f"going back: {event.reason}")
        if isinstance(event, events.WorkersStarted) and event.attempt + 1 >= known:
            return None if self._is_folding and event.warm else self._tell_start(event)
        if isinstance(event, events.ResumedAt) and event.step and not event.verified:
            return Remark("info", resumed(event))
        if isinstance(event, events.StacksTaken) and event.stall:
            return Remark("warning", stall(event))
        return None

    def _tell_start(self, event: events.WorkersStarted) -> Remark | None:
        """Once for all nodes that started alike."""
        history, how = self.history, start(event)
        (attempt, before), self._last_start = self._last_start, (event.attempt, how)
        if (attempt, before) == self._last_start:
            return None
        who = counted(history.world_size or len(event.ranks), "worker")
        if (history.nodes or 1) > 1:
            who = (
                f"node {event.node}"
                if attempt == event.attempt
                else f"{who} on {history.nodes} nodes"
            )
        return Remark(
            "info",
            f"attempt {event.attempt}: {who}, {how.partition(';')[0] if how == before else how}",
        )
