"""Which earlier run in a tracker a new one is to continue, and which calls repeat earlier ones.

A script often opens its run before it trains, when it is not yet certain that the training will be
continued. The run is then continued if its training has state that was not found wanting.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Callable, Protocol

from ...formats.worker_messages import Flaw, FromWorker, ResumeOptions, TrackerRunSeen
from ...state import identity
from ...system import digests
from . import journal
from .journal import Journal, Owner, Position

_BEFORE, _A_PLAIN_LOOP = "", "loop"
"""In place of a training's id."""


class Progress(Protocol):
    """See the runner's `Resuming`."""

    options: ResumeOptions
    opened: list[str]
    training: str
    step: int | None
    kept: set[str]
    first_new_steps: dict[str, int]
    on_a_training: Callable[[], None]

    @property
    def is_ours(self) -> bool: ...

    def tell(self, message: FromWorker) -> None: ...

    def note(self, text: str) -> None: ...

    def warn(self, text: str, from_any_rank: bool = False) -> None: ...


class TrackerRun:
    def __init__(self, runs: TrackerRuns, its_journal: Journal, is_continued: bool) -> None:
        self.journal, self.is_continued = its_journal, is_continued
        self.seen: TrackerRunSeen | None = None
        self.has_trained = False
        self.has_turned: set[str] = set()
        """The trainings that have gone back, and whose later steps it has forgotten."""
        self._runs = runs
        self._step: tuple[str, int] | None = None
        self._counts: Counter[str] = Counter()

    def position(self, names: Iterable[str]) -> Position | None:
        """Of the call that is being made. None if its step is not known."""
        step = self._runs.step()
        if step is None:
            return None
        if step != self._step:
            self._step, self._counts = step, Counter()
        digest = f"{zlib.crc32(ascii(sorted(names)).encode()):x}"
        self._counts[digest] += 1
        return Position(*step, digest, self._counts[digest])

    def is_repeated(self, position: Position | None) -> bool:
        return position is not None and self.journal.has(position)


class TrackerRuns:
    def __init__(
        self,
        progress: Progress,
        rank: int,
        steps: Callable[[], int],
        has_failed: Callable[[], bool],
    ) -> None:
        """`steps`: how many this attempt has taken."""
        self._progress, self._rank = progress, rank
        self._steps, self._has_failed = steps, has_failed
        self._folder = os.path.join(os.path.abspath(progress.options.output_dir), journal.FOLDER)
        self._began = time.time()
        self._open: dict[tuple[str, str], TrackerRun] = {}
        progress.on_a_training = self._follow_the_training

    @property
    def is_the_script(self) -> bool:
        """Another thread or process does not log in time with the steps."""
        return self._progress.is_ours and threading.current_thread() is threading.main_thread()

    def get(self, tracker: str, id: str) -> TrackerRun | None:
        return self._open.get((tracker, id))

    def to_continue(self, tracker: str, place: object) -> str | None:
        """The id of the run that this call opened in an earlier attempt."""
        new = self._owner(tracker, "", place)
        fitting = (
            old
            for old in self._stored(tracker)
            if (old.place, old.rank, old.loops) == (new.place, new.rank, new.loops)
            and not self.get(tracker, old.id)
            and (old.site == new.site or not old.is_over)
            and self._is_continued(old)
        )
        best = min(
            fitting, key=lambda x: (-x.attempt_at, x.site != new.site, x.opened_at), default=None
        )
        return best.id if best else None

    def was_open(self, tracker: str, id: str) -> bool:
        """Whether an attempt that this one continues had the run of that id."""
        return self._continued_owner(self._path(tracker, id)) is not None

    def open(self, tracker: str, id: str, place: object) -> TrackerRun:
        path, owner = self._path(tracker, id), self._owner(tracker, id, place)
        old = self._continued_owner(path)
        if old:
            owner = owner._replace(trainings=old.trainings, has_state=old.has_state)
        run = self._open[tracker, id] = TrackerRun(self, Journal(path, owner), old is not None)
        if old:
            run.journal.load()
            if (old.run, old.revision) != (owner.run, owner.revision):  # it may have been edited
                run.journal.forget_from(_BEFORE, 0)
        self._update(run)
        return run

    def tell_the_agent(self, run: TrackerRun, settings: dict[str, Any], *prefixes: str) -> None:
        """It ends the run with these settings, and the variables that begin with a prefix."""
        variables = {name: x for name, x in os.environ.items() if name.startswith(prefixes)}
        settings = {**settings, "cwd": os.getcwd()}
        run.seen = TrackerRunSeen(
            run.journal.owner.tracker, run.journal.path, self._began, settings, variables
        )
        self._progress.tell(run.seen)

    def ended(self, run: TrackerRun) -> None:
        """A tracker's clean-up calls a run finished even after a crash."""
        if run.seen and not (self._has_failed() or sys.exc_info()[0]):
            self._progress.tell(run.seen._replace(is_over=True))
            run.journal.owner = run.journal.owner._replace(is_over=True)
            run.journal.write()
        run.journal.close()  # a sweep may have more runs than a process has descriptors

    def note(self, text: str) -> None:
        self._progress.note(text)

    def warn(self, text: str) -> None:
        self._progress.warn(text, from_any_rank=True)

    def step(self) -> tuple[str, int] | None:
        progress = self._progress
        if not (progress.training or self._steps()):
            return _BEFORE, 0
        return (
            None if progress.step is None else (progress.training or _A_PLAIN_LOOP, progress.step)
        )

    def _continued_owner(self, path: str) -> Owner | None:
        old = journal.owner_of(path)
        return old if old and self._is_continued(old) else None

    def _is_continued(self, old: Owner) -> bool:
        options, within = self._progress.options, self._within()
        is_a_sequel = old.run in (options.run, *options.continues)
        if options.has_a_checkpoint and not (within or old.within or old.trainings):
            return is_a_sequel
        flaws = [
            x.flaw
            for x in options.refusals
            if x.training in old.trainings
            if x.revision == options.revision
        ]
        if Flaw.DIFFERENT in flaws or flaws.count(Flaw.RAISED) > 1:
            return False
        if within:
            return within == old.within or within in old.trainings
        return old.has_state and (is_a_sequel or old.first_seed == options.first_seed)

    def _follow_the_training(self) -> None:
        for run in self._open.values():
            if not run.journal.owner.is_over:
                self._update(run)

    def _update(self, run: TrackerRun) -> None:
        progress, owner = self._progress, run.journal.owner
        if training := progress.training:
            is_new = training not in owner.trainings
            if is_new and run.is_continued and not (run.has_trained or owner.within):
                self.warn(
                    f"the training starts over, but its run in {owner.tracker} was opened "
                    f"before that was known. So {owner.id} holds both trainings"
                )
            if training in progress.first_new_steps and training not in run.has_turned:
                run.has_turned.add(training)
                run.journal.forget_from(training, progress.first_new_steps[training])
            run.has_trained = True
            run.journal.owner = owner._replace(
                trainings=[*owner.trainings, *[training] * is_new],
                has_state=owner.has_state or training in progress.kept,
            )
        run.journal.write()

    def _within(self) -> str:
        return self._progress.opened[-1] if self._progress.opened else ""

    def _owner(self, tracker: str, id: str, place: object) -> Owner:
        package = "wandb."  # it asks twice, and may lie among the user's own files
        frames = [
            x
            for x in identity.script_frames()
            if not x.f_globals.get("__name__", "").startswith(package)
        ]
        options, (loops, site) = self._progress.options, identity.of_the_call(frames)
        return Owner(
            tracker=tracker,
            id=id,
            place=digests.of_value(place),
            rank=self._rank,
            within=self._within(),
            loops=loops,
            site=site,
            run=options.run,
            revision=options.revision,
            first_seed=options.first_seed,
            attempt_at=self._began,
            opened_at=time.time(),
        )

    def _path(self, tracker: str, id: str) -> str:
        name = f"{tracker.replace('&', '').lower()}-{self._rank}-{digests.of_value(id)}.jsonl"
        return os.path.join(self._folder, name)

    def _stored(self, tracker: str) -> Iterator[Owner]:
        start = os.path.basename(self._path(tracker, "")).rpartition("-")[0]
        with contextlib.suppress(OSError):
            for name in os.listdir(self._folder):
                is_one = name.startswith(f"{start}-") and name.endswith(".jsonl")
                if is_one and (owner := journal.owner_of(os.path.join(self._folder, name))):
                    yield owner
