"""One `train()`, `fit()` or `Checkpoint`: what its adapter calls, on every rank alike."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from ..decisions.blame import lost_a_peer
from ..formats.origin import Witness
from ..formats.worker_messages import (
    Flaw,
    StateRefused,
    TrainerWillSave,
    TrainingOpened,
    TrainingSaved,
)
from . import cadence, checkpoints, resume, verify
from .checkpoints import TrainerCheckpoints
from .divergence import DivergenceWatch
from .interface import (
    Captured,
    Conduct,
    Loop,
    Part,
    PendingWitness,
    Restoring,
    State,
    Trainer,
    WorkerHandle,
)
from .rescue import Rescue
from .series import Series, headline
from .starting import MOST_TRIALS, NamedCheckpoint, Starting, TrainingStart
from .stopping import STOPPED, StopRequest, StopVote
from .store import files
from .store.files import PartFile

_SAMPLE = "a sample of the weights"
_VARIABLES = "a digest of the variables"
_NOT_THE_STATES_FAULT = ("CUDA", "NCCL", "out of memory", "allocate memory", "DataLoader worker")


class Training:
    """Call `resume`, `begin`, `restore` and `check`. Then `between_steps` and `reached`."""

    def __init__(self, worker: WorkerHandle, loop: Loop) -> None:
        self.worker = worker
        self.start = TrainingStart()
        self.variables = ""
        """A digest of the script's numbers as training begins, for the adapter to set."""
        self.written_again: set[str] = set()
        """The checkpoints of the few steps that are now taken again."""
        self._loop, self._arrays = loop, loop.arrays
        self._description = loop.describe()
        self.starting = Starting(worker, loop, self._description)
        self._state: State | None = None
        self._trial: list[float] | None = None
        """While a step is taken again: the sample of the weights before it."""
        self._witness_then: Witness | None = None
        self._edits: list[str] = []
        self._is_rescued = self._inspects_the_first_step = False
        self._is_edited = self._is_in_memory = self._is_asked_for = self._is_a_loops = False
        self._watched: int | None = None
        """The step after which a witness is being taken."""
        self._pending: tuple[int, PendingWitness] | None = None
        self._saved: dict[int, list[str]] = {}
        self._unsupplemented: int | None = None
        self._unstamped: int | None = None
        self._supplement: PartFile | None = None
        self._is_open = False
        self._trainer: Trainer | None = None
        self._stop: tuple[StopRequest, StopVote] | None = None
        self._ends_at_a_stop = self._is_awaited = self._stop_is_overdue = False
        self._voted_after = -1

    def resume(self, named: NamedCheckpoint | None, trainer: Trainer) -> TrainingStart:
        """For a trainer. Decide where training goes on, and say what the loop must load."""
        self._trainer = trainer
        with self.worker.timing_the_restore():
            self.starting.recognise(named)
            return self.open(self.starting.choose(), self.starting.folder)

    def open(self, start: TrainingStart, folder: str, is_a_loops: bool = False) -> TrainingStart:
        """`folder`: where its snapshots go on disk."""
        starting, worker = self.starting, self.worker
        since = start.snapshot.header.origin if start.snapshot else None
        self._edits = starting.edits(since)
        self._is_edited, self._is_a_loops = bool(self._edits), is_a_loops
        self._is_asked_for = starting.was_asked_for(since or starting.origin)
        starting.clear_the_way(start)
        self.start, self._folder, origin = start, folder, starting.origin
        budget = cadence.FOR_A_LOOP if is_a_loops else cadence.FOR_A_TRAINER
        self.series = Series(worker, self._loop, origin, self._description.shapes, folder, budget)
        if self._edits and self._is_asked_for:
            worker.first_new_steps[origin.training] = start.step
        if starting.course:
            worker.take_a_course(starting.course)
        self.divergence = DivergenceWatch(worker, self._loop, origin)
        self.series.on_not_finite = self.divergence.examine
        self._rescue = Rescue(worker, self._loop, self.series, self._description.shapes)
        self._checkpoints = TrainerCheckpoints(starting.folder, origin, starting.noted)
        self._checkpoints.undo_after(start.step)
        for noted in self._checkpoints.noted:
            if not noted.is_undone:
                self._saved.setdefault(noted.step, []).append(noted.path)
            elif start.snapshot and noted.step <= start.step + 2 * start.snapshot.header.interval:
                self.written_again.add(noted.path)
        if self._loop.ranks.rank == 0:
            self._checkpoints.write()
        worker.opened.append(origin.training)
        worker.tell(TrainingOpened(origin.training, folder))
        self._is_open = True
        if start.source and self._edits:
            worker.note(f"training goes on with a change in {resume.in_words(self._edits)}")
        if start.checkpoint and not (start.snapshot or start.is_the_scripts or is_a_loops):
            worker.warn(
                f"{start.checkpoint} holds only what the trainer saves. Any other state, such as a "
                "callback's, begins anew"
            )
        return start

    @property
    def has_changed_settings(self) -> bool:
        """After a checkpoint alone, which the trainer has loaded with its old settings."""
        is_ours = bool(self.start.checkpoint) and not self.start.is_the_scripts
        return is_ours and "settings" in self._edits

    def void_the_witness(self) -> None:
        """The script has asked for something that makes the next step another."""
        self._is_edited = True

    def restoring(self) -> Restoring:
        is_own = self.start.snapshot is not None and self.start.snapshot.is_own
        return Restoring(is_own, self._is_asked_for, self.worker.note, self._is_edited)

    def saved_state(self, looks: bool = False) -> State:
        """Empty if there is no snapshot. `looks`: its shards cannot be made yet, nor are needed."""
        found = self.start.snapshot
        if self._state is not None or found is None:
            return self._state or {}
        with self.loading():
            if found.resharded:
                saved = found.resharded.unpack(looks)
            else:
                saved = self._arrays.unpack(found.pickles, found.data, looks)
            if found.header.format == 1:
                state = self._loop.upgrade(saved)
            else:
                state = {name: Captured(*(x[name] for x in saved)) for name in saved.own}
        self._state = None if looks else state
        return state

    def restore(self, parts: Sequence[Part]) -> None:
        state = self.saved_state()
        with self.loading():
            for part in parts:
                if part.name in state:
                    part.restore(state[part.name], self.restoring())

    def has_the_saved_weights(self) -> bool:
        sample = self.saved_state().get(_SAMPLE)
        return sample is not None and self._arrays.matches(sample.own)

    def begin(self, step: int) -> None:
        """As soon as the step is known. Parts may yet be restored."""
        start, starting = self.start, self.starting
        assert starting.origin.identity
        self.series.begin(
            step, start.snapshot.header if start.snapshot and not start.checkpoint else None
        )
        key, interval = (
            starting.origin.identity.loops,
            start.snapshot and start.snapshot.header.interval,
        )
        self.worker.began(key, step, start.source, starting.why_not, interval or 0)

    def check(self) -> None:
        """Once everything is restored. The next step is then on trial."""
        with self.worker.timing_the_restore():
            self._check()

    def _check(self) -> None:
        start, state = self.start, self.saved_state()
        self._arrays.between_steps()
        if start.checkpoint and not (self._is_a_loops or self._arrays.are_finite()):
            if not start.is_the_scripts:
                self._refuse(Flaw.UNLOADABLE, "its weights are not finite")
            self.worker.warn(f"the weights in {start.source} are not finite", from_any_rank=True)
        is_known_finite = start.snapshot is not None and not start.checkpoint
        self.divergence.begin(self.series.step, self.series.is_on, is_known_finite)
        if not start.snapshot:
            return
        if _SAMPLE in state and start.snapshot.is_own and not self.has_the_saved_weights():
            self._refuse(
                Flaw.UNLOADABLE, "the weights that were loaded are not those that were saved"
            )
        if _VARIABLES in state and self._is_asked_for:  # as after an edit of a config file
            self._is_edited = self._is_edited or state[_VARIABLES].own != self.variables
        witness = start.snapshot.header.witness if start.snapshot.is_own else None
        self._witness_then, self._is_in_memory = witness, start.snapshot.is_in_memory
        self._is_rescued = self._inspects_the_first_step = start.snapshot.header.is_rescued
        if self._is_rescued:
            self._arrays.inspect_the_step(is_the_first=True)
        self.series.is_proven = start.snapshot.header.is_proven and not self._is_edited
        is_as_before = not self.divergence.leaves_out(start.step + 1)
        if all(self._loop.ranks.gather(start.snapshot.is_own)) and is_as_before:
            self._trial = self._arrays.weights_of_witness()
            self._watch(start.step)
        self.start, self._state = start._replace(snapshot=None), None

    def between_steps(self, step: int, knows_its_place: bool = True) -> None:
        """`step` steps are done, and the next has not fetched its batch."""
        self._arrays.between_steps()
        is_new = step != self.series.step
        if is_new:
            self._rescue.step_has_ended()
        is_the_last = self._saves_for_a_stop(step, knows_its_place)
        wants_a_supplement = self._unsupplemented == step
        wants_a_bookmark = is_new and self._rescue.wants_a_bookmark
        is_due = self.series.may_be_due_after(step) or wants_a_supplement or wants_a_bookmark
        can_be_kept = is_due and knows_its_place and not self._arrays.has_pending_gradients()
        self._settle(wait=self._pending is not None and self._pending[0] < step - 1)
        if can_be_kept and wants_a_supplement:
            self._unsupplemented = None
            self._write_a_supplement(step)
            self._watch(step)
        if self.series.between_steps(step, self._capture if can_be_kept else None):
            self._watch(step)
            self.worker.has_state()
        if is_new:
            self._rescue.mark(step, self._capture if can_be_kept else None)
        if is_the_last:
            self._end_for_the_stop()

    def may_be_due_after(self, step: int) -> bool:
        """With no snapshots, a stop may need a supplement after any step."""
        series = self.series
        return series.may_be_due_after(step) or self._rescue.wants_a_bookmark or not series.is_on

    @property
    def is_watching(self) -> bool:
        return self._watched is not None

    def reached(self, step: int) -> None:
        """As soon as the step is done, which may be long before `between_steps`."""
        self.worker.reached(step)
        self.divergence.reached(step)
        if self._inspects_the_first_step and step > self.start.step:
            self._inspects_the_first_step = False
            if self._rescue.end_the_inspection() is Conduct.RESTLESS:  # so it has done that twice
                self._refuse(Flaw.UNLOADABLE, "the next step changes weights before its update")
        if self._watched is not None and step > self._watched:
            self._settle(wait=True)
            self._pending, self._watched = (self._watched, self._arrays.end_witness()), None
        if self._pending and self._trial is not None:
            self._judge(self._pending[0] + 1, self._pending[1].result(), self._trial)
        self._settle(wait=False)
        if self._unstamped is not None and step > self._unstamped:
            self._stamp()

    def saved(self, step: int, path: str) -> None:
        """The trainer has written a checkpoint."""
        path, is_finite = os.path.abspath(path), self._arrays.are_finite()
        self.written_again.discard(path)
        self.worker.has_state()
        for paths in self._saved.values():
            paths[:] = [x for x in paths if x != path]
        self._saved.setdefault(step, []).append(path)
        self._unstamped, self._unsupplemented = step, step if is_finite else None
        if self._loop.ranks.rank == 0:
            self._checkpoints.add(step, path, is_finite)

    def saved_by_the_script(self, step: int, serial: int) -> None:
        """`Checkpoint` has all of that step on disk, so no snapshot up to it needs to be."""
        training = self.starting.origin.training
        if step < 0:
            return
        self.series.checkpoint = serial
        self.worker.has_state()
        self.worker.tell(TrainingSaved(training, step))
        if self._loop.ranks.rank == 0:
            files.remove(self._folder, training, before_step=step + 1)
            with contextlib.suppress(OSError):
                os.rmdir(self._folder)

    def await_a_save(self, is_awaited: bool) -> None:
        """While one is awaited, a stop has lost the steps since the last checkpoint."""
        self._is_awaited = is_awaited and not self.series.is_on
        self.worker.tell(TrainerWillSave(self._is_awaited))

    def give_up_its_snapshots(self) -> None:
        self.divergence.turn_off()
        self._rescue.close()
        self.series.close()
        self.series.free()

    def turn_off(self, reason: str) -> None:
        if self.series.is_on:
            self.worker.note(f"no snapshots are taken, since {reason}")
        self.series.is_on = False

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """A load that fails leaves a mixture, so only a new attempt can go on without the state."""
        try:
            with self.worker.timing_the_restore():
                yield
        except Exception as error:
            if self.start.is_the_scripts or not self.start.source or not _may_be_the_state(error):
                raise
            self._refuse(Flaw.UNLOADABLE, f"loading it failed with {headline(error)}")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Around a trainer's loop."""
        try:
            yield
        except BaseException as error:
            self.failed(error)
            self.close(is_finished=False)
            raise
        self.divergence.examine()
        self.close(is_finished=True)

    def failed(self, error: BaseException) -> None:
        """The script has raised. In a step that had once ended well, this does not return."""
        is_binding = self._trial is not None and self._witness_then and not self._is_edited
        is_binding = is_binding and self._witness_then != Witness() and not self._is_rescued
        if is_binding and _may_be_the_state(error):
            self._refuse(Flaw.RAISED, f"the step after it raised {headline(error)}")
        self._rescue.begin()
        self._rescue.close()

    def close(self, is_finished: bool) -> None:
        if not self._is_open:
            return
        self._is_open = False
        self.divergence.turn_off()
        self._rescue.close()
        if self._stop:
            self._stop[0].close()
        if self._stop and is_finished:
            self.await_a_save(False)
        if is_finished:
            self._settle(wait=True)
            origin = self.starting.origin._replace(is_finished=True)
            self.series.finish(origin)
            self._stamp()
            if self._loop.ranks.rank == 0:
                self._checkpoints.write(origin)
        self.series.close()
        self._arrays.close()

    def _saves_for_a_stop(self, step: int, knows_its_place: bool) -> bool:
        """With no snapshots, a stop would cost all steps since the trainer's last checkpoint."""
        trainer = self._trainer
        if self.series.is_on or trainer is None or step == self._voted_after:
            return False
        self._voted_after = step
        if self._stop is None:
            would_have_ended = trainer.let_go_of_sigterm()
            self._stop = StopRequest(), StopVote(self._loop.ranks)
            self._ends_at_a_stop = would_have_ended or self._stop[0].is_alone
        request, vote = self._stop
        if not (self._stop_is_overdue or vote.is_carried(request.received)):
            is_awaited = request.is_alone and request.is_in_place and step != self.start.step
            if is_awaited != self._is_awaited:
                self.await_a_save(is_awaited)
            return False
        if not (self._stop_is_overdue or all(self._loop.ranks.gather(knows_its_place))):
            self._stop_is_overdue = True  # one step more, so that it can have its supplement
            return False
        if step != self.start.step and not self._saved.get(step):
            path = trainer.save()
            self.saved(step, path)
            self.worker.note(f"step {step} is saved in {path}")
        return True

    def _end_for_the_stop(self) -> None:
        self._trainer = None
        self._loop.ranks.gather(None)  # all have written their parts
        self._stamp()
        self.await_a_save(False)
        if self._ends_at_a_stop:  # otherwise the script has its own plan
            sys.exit(STOPPED)

    def _capture(self, is_a_supplement: bool = False) -> State:
        parts = [x for x in self._loop.parts() if not (is_a_supplement and x.is_in_checkpoints)]
        with self._arrays.capturing():
            state = {part.name: part.capture() for part in parts}
        state[_SAMPLE] = Captured(own=self._arrays.sample())
        state[_VARIABLES] = Captured(own=self.variables)
        return state

    def _write_a_supplement(self, step: int) -> None:
        folder, training = self.starting.supplements, self.starting.origin.training
        try:
            packed = self._arrays.pack(self._capture(is_a_supplement=True), {}, 0, 1)
            header = self.series.header(step, packed)._replace(share=0, layout=0, is_trusted=True)
            os.makedirs(folder, exist_ok=True)
            self._supplement = files.write(folder, header, packed.index, packed.as_bytes())
        except Exception as error:  # no snapshot is worth the training
            problem = f"a restart cannot use the trainer's checkpoints: {headline(error)}"
            self.worker.warn(problem, from_any_rank=True)
        if self.worker.local_rank == 0:
            checkpoints.prune_supplements(folder, training, self._saved)

    def _stamp(self) -> None:
        step, self._unstamped = self._unstamped, None
        if step is not None and self._loop.ranks.rank == 0:
            self._checkpoints.stamp_again(step)

    def _watch(self, step: int) -> None:
        if self._watched is None and not self.divergence.leaves_out(step + 1):
            self._watched = step
            self._arrays.begin_witness()

    def _settle(self, wait: bool) -> None:
        """Store the witness, once the device has given its numbers."""
        if self._pending and (wait or self._pending[1].is_ready()):
            (step, pending), self._pending = self._pending, None
            self.series.attach(step, pending.result())
            if self._supplement and self._supplement.header.step == step:
                self._supplement.amend(self._supplement.header._replace(witness=pending.result()))

    def _judge(self, step: int, now: Witness, before: list[float]) -> None:
        self._trial = None
        is_strict = self._is_in_memory and self._arrays.computes_exactly()
        then = self._witness_then
        if then and then.settings is not None:
            now = self._arrays.opening()
        own = verify.compare(then, now, before, verify.ROUNDING if is_strict else verify.HARDWARE)
        by_rank = self._loop.ranks.gather((own, self._is_edited))
        verdict = verify.combine([verdict for verdict, _ in by_rank])
        if verdict.verified:
            self.series.is_proven |= not self._is_rescued
            self.worker.verified(verdict.verified)
        elif verdict.difference and any(is_edited for _, is_edited in by_rank):
            self.worker.note(f"with the change, step {step} is not as it was: {verdict.difference}")
        elif verdict.difference:
            # The fault may be the survivors' alone, so the snapshot before it gets its own trial.
            flaw = Flaw.UNLOADABLE if self._is_rescued else Flaw.DIFFERENT
            self._refuse(flaw, f"when step {step} was taken again, {verdict.difference}")

    def _refuse(self, flaw: Flaw, reason: str) -> NoReturn:
        worker, start, origin = self.worker, self.start, self.starting.origin
        refusal = StateRefused(
            origin.training,
            start.step,
            bool(start.checkpoint),
            flaw,
            reason,
            origin.revision,
            worker.attempt,
        )
        trials = {x.attempt for x in worker.options.refusals if x[:4] == refusal[:4]}
        text = f"the state of step {start.step} is set aside, since {reason}"
        if flaw is Flaw.RAISED and len(trials) + 1 < MOST_TRIALS:
            text = f"the state of step {start.step} is tried once more, since {reason}"
        elif flaw is not Flaw.UNLOADABLE:
            aside = os.path.join(self.starting.folder, files.UNUSED)
            text += (
                ". The script keeps state that Paceline cannot find, or does not repeat itself. To "
                f"go on from that state all the same, move {origin.training}-* up out of {aside}, "
                "and run: paceline restart"
            )
        worker.warn(text, from_any_rank=True)
        worker.give_up(refusal)


def _may_be_the_state(error: BaseException) -> bool:
    """To set the state aside for a peer, a device or a lack of memory would lose real work."""
    text = f"{type(error).__name__}: {error}"
    if not isinstance(error, Exception) or isinstance(error, (MemoryError, OSError)):
        return False
    return not (lost_a_peer(text) or any(words in text for words in _NOT_THE_STATES_FAULT))
