"""Follows from which step an attempt goes on, and says what the restart has cost.

It is also what the snapshots, and `paceline.train` through them, know of the runner.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import TYPE_CHECKING, Any, Callable

from ..formats.worker_messages import FromWorker, NoteForUser, Resumed, RunScript, Tell, WarnUser
from ..libraries.torch.plain_loop import FirstStep, Start
from ..libraries.wrapping import wrap
from ..state.steps import PLAIN_LOOP, StepMarks
from .trainer_logs import LIGHTNING_PACKAGES, TRAINER_MODULE

if TYPE_CHECKING:
    from ..libraries.series import Series
    from ..libraries.torch.state import Shapes

_STUCK = 3
_REPLACED = 100
"""After this many steps of other optimisers alone, the first no longer counts the script's."""


class Resuming:
    def __init__(self, greeting: RunScript, memory: int, tell: Tell) -> None:
        self.memory = memory
        self.local_rank = greeting.local_rank
        self.procs = greeting.resume.procs
        self.world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.output_dir = greeting.resume.output_dir
        self.step: int | None = None
        """How many steps the training has behind it, over all attempts."""
        self._options = greeting.resume
        self._attempt = os.environ.get("PACELINE_ATTEMPT", "0")
        self._tell = tell
        self._pid = os.getpid()
        self._marks = StepMarks(memory) if os.environ.get("RANK", "0") == "0" else None
        self._series = 0
        self._is_forbidden = False
        self._is_in_a_trainer = False
        self._first_step: FirstStep | None = None
        self._optimizer: int | None = None
        self._steps_of_others = 0

    @property
    def is_ours(self) -> bool:
        """Not in a process that the script has forked."""
        return os.getpid() == self._pid

    def hooks(self) -> Iterator[tuple[str, Callable[[], None]]]:
        """For `--resume`: what to call once each of these modules is loaded."""
        if self._options.is_on:
            yield TRAINER_MODULE, self._enter_trainer
            for package in LIGHTNING_PACKAGES:
                yield (
                    f"{package}.trainer.trainer",
                    functools.partial(self._enter_lightning, package),
                )

    def open(self, folder: str, shapes: Shapes) -> Series:
        from ..libraries.series import Series

        return Series(self, folder, shapes)

    def tell(self, message: FromWorker) -> None:
        self._tell(message)

    def note(self, text: str) -> None:
        self._tell(NoteForUser(text))

    def warn(self, text: str) -> None:
        self._tell(WarnUser(text))

    def new_series(self) -> int:
        self._series += 1
        return self._series - 1

    def is_latest(self, series: int) -> bool:
        return series == self._series - 1 and not self._is_forbidden

    def forbid_snapshots(self) -> None:
        self._is_forbidden = True
        self.note("no snapshots are taken, since the script steps two Checkpoints side by side")

    def began(self, series: int, step: int, source: str) -> None:
        self._account(series, Start(step, seems_fresh=not step), source)

    def reached(self, series: int, step: int) -> None:
        self.step = step
        if self._marks:
            self._marks.reach(series, step)

    def before_step(self, optimizer: Any) -> None:
        if self._marks and not self._series and self._optimizer is None:
            self._optimizer = id(optimizer)
            with contextlib.suppress(Exception):  # no figure is worth the training
                self._first_step = FirstStep(optimizer)

    def after_step(self, optimizer: Any) -> None:
        if self._series or not self._marks:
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
            self.reached(PLAIN_LOOP, self.step + 1)

    def _begin_a_plain_loop(self, first: FirstStep, marks: StepMarks) -> None:
        start = Start(None, seems_fresh=False)
        with contextlib.suppress(Exception):
            start = first.judge(marks.first_fingerprints(first.fingerprints))
        if self._options.is_on and not self._options.has_a_flag:
            self.warn(
                "--resume does nothing here: the script trains with neither Hugging Face's "
                "Trainer nor Lightning's. Use --resume-from, or paceline.train.Checkpoint"
            )
        self._account(PLAIN_LOOP, start, "")

    def _account(self, series: int, start: Start, source: str) -> None:
        self.step = start.step
        if not self._marks:
            return
        last = self._marks.begin(series, -1 if start.step is None else start.step)
        repeated = None
        if last and last.step >= 0 and start.step is not None:
            repeated = max(last.step - start.step, 0)
        if last or source:
            seconds = repeated * last.step_time if last and repeated else 0.0
            self._tell(Resumed(start.step, source, repeated, seconds))
        if last and last.step and start.seems_fresh:
            lost = f", and so repeats {repeated} steps" if (repeated or 0) > 1 else ""
            problem = f"attempt {self._attempt} seems to have started over{lost}"
            self.warn(f"{problem}. {self._remedy(series)}")
        elif last and last.step > 0 and last.times_ended_there == _STUCK:
            self.warn(
                f"{_STUCK} attempts in a row have ended after step {last.step}. The cause may lie "
                "in the model's state or in the next step's data, and a restart changes neither"
            )

    def _remedy(self, series: int) -> str:
        if series != PLAIN_LOOP:
            return "There was no snapshot or checkpoint to go on from"
        if self._options.has_a_flag:
            return "Check that the script has saved by then, and --resume-from and --resume-args"
        trainers = (TRAINER_MODULE, *(f"{x}.trainer.trainer" for x in LIGHTNING_PACKAGES))
        if not self._options.is_on and any(module in sys.modules for module in trainers):
            return "Add --resume to go on from the last step"
        return (
            "If the script has a flag to resume, give --resume-from and --resume-args. "
            "Otherwise use paceline.train.Checkpoint"
        )

    def _enter_trainer(self) -> None:
        def _inner_training_loop(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._train("transformers", real, *args, **kwargs)

        wrap(getattr(sys.modules[TRAINER_MODULE], "Trainer", None), _inner_training_loop)

    def _enter_lightning(self, package: str) -> None:
        def _fit_impl(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            return self._train("lightning", real, *args, **kwargs)

        wrap(getattr(sys.modules[f"{package}.trainer.trainer"], "Trainer", None), _fit_impl)

    def _train(self, library: str, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A trainer inside another, such as a probe in a callback, is left alone."""
        if self._is_in_a_trainer or not self.is_ours:
            return real(*args, **kwargs)
        module = import_module(f"..libraries.{library}.loop", __package__)
        self._is_in_a_trainer = True
        try:
            return module.train(self, real, *args, **kwargs)
        finally:
            self._is_in_a_trainer = False
