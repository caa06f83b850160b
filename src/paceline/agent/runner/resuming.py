"""Follows from which step an attempt goes on, and says what the restart has cost.

It is also what a training, and `paceline.train` through it, knows of the runner.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
import zlib
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable, NoReturn

from ..formats.divergence import CourseTaken, Divergence
from ..formats.worker_messages import (
    FirstStepTaken,
    FromWorker,
    NoteForUser,
    Resumed,
    RunScript,
    StateRefused,
    Tell,
    WarnUser,
)
from ..libraries import repeated_steps
from ..libraries.catalogue import TRAINERS
from ..libraries.torch.plain_loop import FirstStep, Start
from ..state.steps import PLAIN_LOOP, StepMarks
from .loss_history import LossHistory

if TYPE_CHECKING:
    from ..state.interface import Rescuer

_STUCK = 3
_UNCOUNTED = 0
"""In place of a training's key."""
_REPLACED = 100
"""After this many steps of other optimisers alone, the first no longer counts the script's."""


class Resuming:
    def __init__(self, greeting: RunScript, memory: int, tell: Tell, losses: LossHistory) -> None:
        self.memory = memory
        self.losses = losses
        self.local_rank = greeting.local_rank
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.attempt = int(os.environ.get("PACELINE_ATTEMPT", 0))
        self.began_at = greeting.first_attempt_at
        self.options = greeting.resume
        self.opened: list[str] = []
        self.rescue: Rescuer | None = None
        self.step: int | None = None
        """How many steps the training has behind it, over all attempts."""
        self.after_an_error: Callable[[BaseException], None] = lambda _: None
        """For a loop that the script runs itself, whose errors only the runner sees."""
        self.training = ""
        """The last that has begun."""
        self.kept: set[str] = set()
        """The trainings with which a later attempt can go on."""
        self.first_new_steps: dict[str, int] = {}
        """Of those that have gone back or been edited: where they leave the earlier way."""
        self.on_a_training: Callable[[], None] = lambda: None
        """Called when one has begun, and when it is first kept."""
        self._tell = tell
        self._pid = os.getpid()
        self._marks = StepMarks(memory) if os.environ.get("RANK", "0") == "0" else None
        self._key = PLAIN_LOOP
        self._keys: Counter[str] = Counter()
        self._repeating, self._repeats_until = contextlib.ExitStack(), 0
        self._resumed: Resumed | None = None
        self._has_a_trainer = self._is_in_a_trainer = self._has_said_it_cannot_help = False
        self._first_step: FirstStep | None = None
        self._optimizer: int | None = None
        self._steps_of_others = 0
        self._restore_time, self._awaits_a_step = 0.0, True
        self._restored_at: float | None = None

    @property
    def is_ours(self) -> bool:
        """Not in a process that the script has forked."""
        return os.getpid() == self._pid

    def train(self, loop: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A trainer inside another, such as a probe in a callback, is left alone."""
        if self._is_in_a_trainer or not self.is_ours:
            return real(*args, **kwargs)
        module = import_module(loop)
        self._has_a_trainer = self._is_in_a_trainer = True
        try:
            return module.train(self, real, *args, **kwargs)
        finally:
            self._is_in_a_trainer = False
            self._repeating.close()

    def tell(self, message: FromWorker) -> None:
        self._tell(message)

    def note(self, text: str) -> None:
        self._tell(NoteForUser(text))

    def warn(self, text: str, from_any_rank: bool = False) -> None:
        self._tell(WarnUser(text, from_any_rank))

    def take_a_course(self, taken: CourseTaken) -> None:
        self.options = self.options._replace(skips=taken.applied_to(self.options.skips))
        if taken.step is not None:
            self.first_new_steps.setdefault(taken.training, taken.step + 1)
        self._tell(taken)

    def has_state(self) -> None:
        if self.training not in self.kept:
            self.kept.add(self.training)
            self.on_a_training()

    def give_up(self, why: StateRefused | Divergence) -> NoReturn:
        self._tell(why)
        while True:  # the agent kills us; exiting would look like a failure to our peers
            time.sleep(1)

    @contextlib.contextmanager
    def timing_the_restore(self) -> Iterator[None]:
        before, began = self._restore_time, time.monotonic()
        awaited, self._awaits_a_step = self._awaits_a_step, False  # torch's loader takes one
        try:
            yield
        finally:
            self._awaits_a_step = awaited
        self._restored_at = time.monotonic()
        self._restore_time = before + self._restored_at - began  # so a nested one counts once

    def time_the_first_step(self) -> None:
        """After any step."""
        if self.local_rank or not self._awaits_a_step:
            return
        self._awaits_a_step = False
        if self._restored_at is None:
            self._tell(FirstStepTaken(None, None))
        else:
            self._tell(FirstStepTaken(self._restore_time, time.monotonic() - self._restored_at))

    def began(self, key: str, step: int, source: str, why_not: str, interval: int) -> None:
        self._keys[key] += 1
        self._key = zlib.crc32(f"{key} {self._keys[key]}".encode())
        if why_not and not source:
            self.warn(f"training starts at step 0, since {why_not}")
        elif why_not:
            self.warn(f"training goes on from {source}, since {why_not}")
        self._account(Start(step, seems_fresh=not (step or why_not)), source)
        self._repeating.close()
        self.training, found = self.opened[-1], self.options.divergence
        if found and found.training == self.training:
            self.first_new_steps.setdefault(self.training, found.step)
        if source:
            self.kept.add(self.training)
        self.on_a_training()
        if interval:
            known = self._resumed.repeated if self._resumed else 0
            # One more, since a script may delete after its step's end.
            self._repeats_until = step + max(known or 0, 2 * interval) + 1
            self._repeating.enter_context(repeated_steps.forgiving())

    def reached(self, step: int) -> None:
        self.step = step
        if self._repeats_until and step > self._repeats_until:
            self._repeats_until = 0
            self._repeating.close()
        if self._marks:
            self._marks.reach(self._key, step)

    def verified(self, verdict: str) -> None:
        if self._resumed:
            self._tell(self._resumed._replace(repeated=None, seconds=0.0, verified=verdict))

    def computes_elsewhere(self) -> None:
        """With a library whose steps we cannot count. A trainer that is loaded may yet follow."""
        helpers = (*TRAINERS, "paceline.train._checkpoint")
        may_be_helped = self._is_helped or any(module in sys.modules for module in helpers)
        if may_be_helped or self._has_said_it_cannot_help or not self._marks:
            return
        if self._say_it_cannot_help() and self._marks.begin(_UNCOUNTED, -1):
            self.warn(f"attempt {self.attempt} seems to have started over. {self._remedy()}")

    def succeeded(self) -> None:
        if not self._is_helped:
            self._say_it_cannot_help()

    def before_step(self, optimizer: Any) -> None:
        if self._marks and not self._is_helped and self._optimizer is None:
            self._optimizer = id(optimizer)
            with contextlib.suppress(Exception):  # no figure is worth the training
                self._first_step = FirstStep(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._is_helped or not self._marks:
            return
        if id(optimizer) != self._optimizer:
            self._steps_of_others += 1
            if self._steps_of_others == _REPLACED and self.step is not None:
                self.step = None
                self._marks.reach(PLAIN_LOOP, -1)
            return
        self._steps_of_others = 0
        if self._first_step:
            first, self._first_step = self._first_step, None
            self._begin_a_plain_loop(first, self._marks)
        if self.step is not None:
            self.reached(self.step + 1)

    @property
    def _is_helped(self) -> bool:
        return self._has_a_trainer or bool(self.opened)

    def _say_it_cannot_help(self) -> bool:
        self._has_said_it_cannot_help = True
        if is_in_vain := self.options.is_on and not self.options.has_a_flag:
            self.warn(
                "--resume does nothing here: the script trains with neither Hugging Face's "
                "Trainer nor Lightning's. Use --resume-from, or paceline.train.Checkpoint"
            )
        return is_in_vain

    def _begin_a_plain_loop(self, first: FirstStep, marks: StepMarks) -> None:
        start = Start(None, seems_fresh=False)
        with contextlib.suppress(Exception):
            start = first.judge(marks.first_fingerprints(first.fingerprints))
        self._say_it_cannot_help()
        self._account(start, "")

    def _account(self, start: Start, source: str) -> None:
        self.step = start.step
        if not self._marks:
            return
        last = self._marks.begin(self._key, -1 if start.step is None else start.step)
        repeated = None
        # A start far ahead of the last attempt's end comes from an earlier one, which left no mark.
        if last and last.step >= 0 and start.step is not None and start.step <= last.step + 1:
            repeated = max(last.step - start.step, 0)
        if last or source:
            seconds = repeated * last.step_time if last and repeated else 0.0
            self._resumed = Resumed(start.step, source, repeated, seconds)
            self._tell(self._resumed)
        if last and last.step and start.seems_fresh:
            lost = f", and so repeats {repeated} steps" if (repeated or 0) > 1 else ""
            self.warn(f"attempt {self.attempt} seems to have started over{lost}. {self._remedy()}")
        elif last and last.step > 0 and last.times_ended_there == _STUCK:
            self.warn(
                f"{_STUCK} attempts in a row have ended after step {last.step}. The cause may lie "
                "in the model's state or in the next step's data, and a restart changes neither"
            )

    def _remedy(self) -> str:
        if self._key != PLAIN_LOOP:
            return "There was no snapshot or checkpoint to go on from"
        if self.options.has_a_flag:
            return "Check that the script has saved by then, and --resume-from and --resume-args"
        if not self.options.is_on and any(module in sys.modules for module in TRAINERS):
            return "Add --resume to go on from the last step"
        return (
            "If the script has a flag to resume, give --resume-from and --resume-args. "
            "Otherwise use paceline.train.Checkpoint"
        )
