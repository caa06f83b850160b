"""Gathers the facts for the rule in `resume`, and carries out what it decides. On every rank."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Callable, NamedTuple, Optional

from ..formats.divergence import Course, CourseTaken
from ..formats.origin import NotedCheckpoint, Origin, TrainingRecord
from ..formats.snapshot_header import NewerFormatError, SnapshotHeader
from ..formats.worker_messages import Flaw, StateRefused
from ..system import digests
from . import checkpoints, finding, identity, resume, retention
from .finding import Finder, FoundSnapshot, StoredPart
from .interface import Description, Loop, Shapes, WorkerHandle
from .reach import Reachable
from .resume import Asker, Candidate, Known, Recognition, Relation
from .store import copies, files, records, shared_memory, spares

MOST_TRIALS = 2
_LINEAGE, _SKIPS_KEPT = 8, 3

OwnCheckpoints = Callable[[int, float], Optional[Candidate]]
"""Gives the best of those from one step to another."""


class NamedCheckpoint(NamedTuple):
    """One that the script itself has passed to its trainer."""

    step: int
    path: str


class OwnFolders(NamedTuple):
    """Where a `Checkpoint` may have its files."""

    snapshots: Sequence[str]
    origins: Sequence[Known]
    """Of the checkpoints in them."""
    is_given: bool


class TrainingStart(NamedTuple):
    step: int = 0
    source: str = ""
    """In words. Empty if training starts afresh."""
    checkpoint: str = ""
    """The path of one that the loop must load."""
    snapshot: FoundSnapshot | None = None
    """Or that checkpoint's supplement."""
    is_the_scripts: bool = False
    """It is the checkpoint that the script has named, and is left to its trainer."""


class _Introduction(NamedTuple):
    origin: Origin
    continues: list[str]
    began_at: float
    refusals: list[StateRefused]
    known: list[Known]
    course: Course


class Starting:
    """Call `recognise`, then `choose`, and last `clear_the_way`."""

    def __init__(self, worker: WorkerHandle, loop: Loop, description: Description) -> None:
        self.folder = os.path.join(worker.options.output_dir, files.FOLDER)
        self.supplements = os.path.join(self.folder, files.SUPPLEMENTS)
        self.noted: list[NotedCheckpoint] = []
        self.why_not = ""
        """Why a training that was to be continued is not. It can follow "since"."""
        self.recognition = Recognition(None)
        self._worker, self._loop, self._ranks = worker, loop, loop.ranks
        self._description = description
        self._folders = [self.folder]
        self._parts: list[StoredPart] = []
        self._records: dict[str, TrainingRecord] = {}
        self._refusals: list[StateRefused] = []
        self._named: NamedCheckpoint | None = None
        self.origin = self._new = self._new_origin()
        self._runs: set[str] = set()
        self._began_at = worker.began_at
        self.homes: set[str] = set()
        """The default folders of `Checkpoint` that other trainings have."""
        self.is_disproved = False
        """Its snapshots have failed their proof, so a `Checkpoint` has only its checkpoints."""
        self.is_all_unwanted = False
        """`--fresh`, and nothing in reach is this run's."""
        self.course: CourseTaken | None = None
        """What has become of `paceline restart --step` or `--skip`, if it is for this one."""
        self._asked_course = Course()

    @property
    def is_asked_for(self) -> bool:
        return self.continued() is not None and self.recognition.relation is Relation.RESTART

    def recognise(self, named: NamedCheckpoint | None, own: OwnFolders | None = None) -> None:
        """Set `origin`, which is an earlier training's if this one continues it."""
        self._named = named and named._replace(path=os.path.abspath(named.path))
        self._folders += own.snapshots if own else ()
        self._folders += filter(spares.is_private, self._worker.options.spare_folders)
        try:
            known = [*self._known_here(), *(own.origins if own else ())]
        except NewerFormatError:
            problem = f"{self.folder} or a folder of checkpoints was written by a later release"
            raise RuntimeError(f"{problem}. Upgrade Paceline") from None
        worker, options = self._worker, self._worker.options
        everyone = self._ranks.gather(
            _Introduction(
                self._new,
                options.continues,
                worker.began_at,
                options.refusals,
                known,
                options.course,
            )
        )
        self._runs = {run for rank in everyone for run in rank.origin.runs}
        self._began_at = min(rank.began_at for rank in everyone)
        self._refusals = list({refusal for rank in everyone for refusal in rank.refusals})
        identities = [rank.origin.identity for rank in everyone if rank.origin.identity]
        self.origin = self._new = everyone[0].origin._replace(
            identity=identity.of_all(identities),
            asked_for=digests.of_value(self._named.path) if self._named else "",
        )
        trainings = self._without_the_unwanted(
            _merged([x for rank in everyone for x in rank.known])
        )
        if own and (disproved := [x for x in own.origins if self._is_disproved(x.origin)]):
            trainings += disproved
        self.homes = {x.origin.home for x in trainings if x.step}
        self.is_all_unwanted = options.is_fresh and all(
            map(self._is_earlier, own.origins if own else ())
        )
        continues = {run for rank in everyone for run in rank.continues}
        self._asker = Asker(
            self._new, self._runs, continues, worker.opened, bool(own), bool(own and own.is_given)
        )
        self.recognition = resume.recognise(trainings, self._asker)
        if known_one := self.continued():
            self._adopt(known_one)
            self.is_disproved = self._is_disproved(known_one.origin)
            if self.is_asked_for and resume.is_the_latest(known_one, trainings):
                self._asked_course = max((x.course for x in everyone), key=any)
        elif self.recognition.known and not self.why_not:
            self.why_not = self._explain(self.recognition.known)
        elif continues and not (self.why_not or worker.opened or worker.attempt):
            self.why_not = f"the run that it continues left nothing for it in {options.output_dir}"

    def choose(
        self,
        own: OwnCheckpoints | None = None,
        is_wanted: Callable[[SnapshotHeader], bool] = lambda _: True,
    ) -> TrainingStart:
        """A `Checkpoint` finds its `own` checkpoints. A trainer's were noted."""
        training = self.origin.training
        parts = [x for x in self._parts if x.header.training == training and is_wanted(x.header)]
        course = self._asked_course
        if course.back_to:
            early = [x for x in parts if x.header.step <= course.back_to]
            start = self._choose(Finder(self._worker, self._loop, early), own, course.back_to)
            self.why_not = ""
            self.course = CourseTaken(training, course, start.step if start.source else None)
            if start.source:
                return start
        snapshots = Finder(self._worker, self._loop, parts)
        start = self._choose(snapshots, own, math.inf)
        if course.skip and start.source and not self.course:
            self.course = CourseTaken(training, course, start.step)
        if start.source and not (self.why_not or self._is_newly_named()):
            self.why_not = snapshots.loss_beyond(start.step, is_a_snapshot=not start.checkpoint)
        return start

    @property
    def has_gone_back(self) -> bool:
        return bool(self.course and self.course.course.back_to and self.course.step is not None)

    def _choose(self, snapshots: Finder, own: OwnCheckpoints | None, most: float) -> TrainingStart:
        """Among the states up to that step."""
        training = self.origin.training
        named = self._named if self._named and self._named.step <= most else None
        extras = Finder(self._worker, self._loop, files.listing(self.supplements, training).parts)
        goes_back = self._is_newly_named()
        passed_over = {(x.step, x.is_a_checkpoint) for x in self._unloadable()}
        unsound: set[str] = set()
        while True:
            reachable = {x.as_a_candidate(): x for x in snapshots.reachable()}
            supplements = {x.header.step: x for x in extras.reachable()} if self.noted else {}
            candidates = [
                x
                for x in (*reachable, *self._checkpoints(supplements))
                if (x.step, bool(x.path)) not in passed_over and x.path not in unsound
                if x.step <= most
            ]
            if named and goes_back:
                candidates = [x for x in candidates if x.path == named.path and x.is_complete]
            takes_incomplete = self.is_asked_for or self._is_in_format_1()
            chosen = resume.choose(candidates, not self.edits(), takes_incomplete)
            saved = own(chosen.step if chosen else 0, most) if own else None
            if saved and (saved.is_complete or not resume.is_near(chosen, saved.step)):
                return TrainingStart(saved.step, saved.path, saved.path)
            if named and self._leaves_it_to_the_script(named, chosen):
                return TrainingStart(named.step, named.path, named.path, is_the_scripts=True)
            if chosen is None:
                self._explain_the_lack(candidates, snapshots.loss_beyond(0))
                return TrainingStart()
            if not chosen.path:
                if (found := snapshots.fetch(reachable[chosen])) and self._fits(found):
                    return TrainingStart(chosen.step, found.source, snapshot=found)
                if found:
                    passed_over.add((chosen.step, False))
            elif not self._is_sound(chosen):
                unsound.add(chosen.path)
            elif not chosen.is_complete:
                return TrainingStart(chosen.step, chosen.path, chosen.path)
            elif found := extras.fetch(supplements[chosen.step]):
                return TrainingStart(chosen.step, chosen.path, chosen.path, found)

    def edits(self, since: Origin | None = None) -> list[str]:
        """Why a step that is taken again may rightly differ. `since`: of the loaded state."""
        known = self.continued()
        return resume.edits(since or known.origin, self._asker, known) if known else []

    def was_asked_for(self, since: Origin) -> bool:
        """Whether there has been a `paceline restart`, though an attempt may have followed it."""
        return (
            self.is_asked_for or resume.relation(Known(since, 0), self._asker) is Relation.RESTART
        )

    def clear_the_way(self, start: TrainingStart) -> None:
        """Training takes its own way from here, so no later attempt may load what lies ahead."""
        worker, known = self._worker, self.continued()
        if not start.source and self._ranks.rank == 0:
            self._rescue_a_checkpoint()
        if known and not start.source:  # what could not be loaded stays, in case it fits again
            self.origin, self.noted = self._new._replace(home=self.origin.home), []
            self.recognition = Recognition(None)
        if not start.source and (diverged := self._diverged_with_no_state()):
            self.origin = self.origin._replace(training=diverged)
        if self.course:
            skips = self.course.applied_to(self.origin.skips)[-_SKIPS_KEPT:]
            self.origin = self.origin._replace(skips=skips)
        training, step = self.origin.training, start.step
        self._ranks.gather(None)  # all have seen what there is
        if not start.source:
            retention.move_to_disk(worker, self.folder, lambda x: not x.origin.is_finished)
        kept = start.snapshot.header if start.snapshot and not start.checkpoint else None
        goes_back = start.is_the_scripts and self._is_newly_named()

        def is_ahead(header: SnapshotHeader) -> bool:
            return header.training == training and (header.step > step or goes_back)

        def comes_again(header: SnapshotHeader) -> bool:
            is_next = kept is not None and header.previous_step <= step and header.id != kept.id
            return header.training == training and header.step >= step and is_next

        if not self.has_gone_back:
            retention.discard(worker, self._folders, comes_again)
        elif self._ranks.rank == 0:
            later = [x for x in self.noted if x.step > step]
            checkpoints.set_aside(later, step, self._named.path if self._named else "")
        retention.set_aside(worker, self._folders, is_ahead)
        retention.discard(worker, [self.supplements], is_ahead)

    def _diverged_with_no_state(self) -> str:
        """Its id. To start over is then the way back, and the same steps are to be watched."""
        found = self._worker.options.divergence
        if found is None or found.call != self._new.call or found.training in self._worker.opened:
            return ""
        return "" if any(x.training == found.training for x in self._refusals) else found.training

    def _rescue_a_checkpoint(self) -> None:
        """A trainer that begins anew writes over the checkpoints of the attempts before it."""
        worker = self._worker
        ours = {*self._runs, *worker.options.continues}
        for training, record in self._records.items():
            origin = record.origin
            if origin.is_finished or origin.call != self._new.call or ours.isdisjoint(origin.runs):
                continue
            sound = (x for x in record.checkpoints[::-1] if not checkpoints.problem_of(x))
            newest = next((x for x in sound if x.is_finite and not x.is_undone), None)
            steps = [x.header.step for x in self._parts if x.header.training == training]
            if newest is None or newest.step <= max(steps, default=0):
                continue
            try:
                aside = os.path.join(self.folder, files.UNUSED, training)
                worker.note(f"{newest.path} is kept as {checkpoints.keep_a_copy(newest, aside)}")
            except OSError as error:
                raise RuntimeError(
                    f"training would start at step 0, and write over {newest.path}, which cannot "
                    f"be copied ({error}). Move it away, or pass it to the trainer"
                ) from None

    def _checkpoints(self, supplements: Mapping[int, Reachable]) -> Iterator[Candidate]:
        for noted in (x for x in self.noted if not x.is_undone):
            bare = Candidate(noted.step, noted.path, is_complete=False)
            extra = supplements.get(noted.step)
            candidate = extra.as_a_candidate(noted.path) if extra else bare
            yield candidate._replace(is_finite=noted.is_finite)

    def _new_origin(self) -> Origin:
        worker, options = self._worker, self._worker.options
        return Origin(
            training=os.urandom(4).hex(),
            call=len(worker.opened),
            identity=identity.of(self._description, identity.script_frames()),
            runs=[options.run],
            revision=options.revision,
            first_seed=options.first_seed,
            world_size=self._ranks.size,
            command=options.command,
            code=identity.of_code() if self._ranks.rank == 0 else "",
            time=time.time(),
            training_id=options.training_id,
        )

    def _known_here(self) -> list[Known]:
        worker = self._worker
        in_memory = shared_memory.filled_slots(worker.memory, range(worker.options.procs))
        in_memory += copies.filled(worker.memory)
        found_on_disk = finding.on_disk(worker, self._folders)
        self._parts = [*in_memory, *filter(self._belongs_here, found_on_disk)]
        if worker.local_rank:
            return []
        found = [
            Known(x.header.origin, x.header.step, x in in_memory, is_sharded=not x.header.shares)
            for x in self._parts
        ]
        self._records = records.read_all(self.folder)
        for record in self._records.values():
            noted = [x for x in record.checkpoints if os.path.exists(x.path)]
            named = [x for x in noted if self._named and x.path == self._named.path]
            has_it = bool(named) and not checkpoints.problem_of(named[0])
            found.append(
                Known(record.origin, max((x.step for x in noted), default=0), False, has_it)
            )
        return _merged(found)

    def _belongs_here(self, part: files.PartFile) -> bool:
        """A spare folder has other trainings too, and some whose output folder has been emptied."""
        options, origin = self._worker.options, part.header.origin
        if os.path.dirname(part.path) not in options.spare_folders:
            return True
        is_continued = not {options.run, *options.continues}.isdisjoint(origin.runs)
        return is_continued or os.path.exists(records.path(self.folder, origin.training))

    def _without_the_unwanted(self, trainings: list[Known]) -> list[Known]:
        """Set aside what has failed its proof, and under `--fresh` what earlier runs have left."""
        unwanted = set()
        for known in trainings:
            origin = known.origin
            if self._is_disproved(origin):
                unwanted.add(origin.training)
                self.why_not = "its saved state was set aside" if known.step else self.why_not
            elif self._worker.options.is_fresh and self._is_earlier(known):
                unwanted.add(origin.training)
                if origin.training in {part.header.training for part in self._parts}:
                    self._worker.note(f"--fresh: earlier snapshots are set aside in {files.UNUSED}")
        if unwanted:
            retention.set_aside(
                self._worker,
                self._folders,
                lambda x: x.training in unwanted,
                not self._worker.options.is_fresh or bool(self._refusals),
            )
            retention.discard(self._worker, [self.supplements], lambda x: x.training in unwanted)
            for training in unwanted.intersection(self._records):
                files.set_aside(records.path(self.folder, training))
        return [known for known in trainings if known.origin.training not in unwanted]

    def _is_disproved(self, origin: Origin) -> bool:
        refusals = self._refusals_of(origin)
        trials = {x.attempt for x in refusals if x.flaw is Flaw.RAISED}
        return len(trials) >= MOST_TRIALS or any(x.flaw is Flaw.DIFFERENT for x in refusals)

    def _refusals_of(self, origin: Origin) -> list[StateRefused]:
        """Since the user last asked for a restart, which may have mended or moved things back."""
        key = origin.training, self._new.revision
        return [x for x in self._refusals if (x.training, x.revision) == key]

    def _is_earlier(self, known: Known) -> bool:
        """Whether it was left by a run before this one."""
        is_ours = known.is_in_memory or not self._runs.isdisjoint(known.origin.runs)
        return not is_ours and known.origin.time < self._began_at

    def continued(self) -> Known | None:
        return None if self.recognition.objection else self.recognition.known

    def _is_in_format_1(self) -> bool:
        known = self.continued()
        return known is not None and known.origin.identity is None

    def _adopt(self, known: Known) -> None:
        old, new = known.origin, self._new
        assert new.identity
        if known.has_the_named_checkpoint and old.identity:
            first = {name: getattr(old.identity, name) for name in ("weights", "weight_sample")}
            new = new._replace(identity=new.identity._replace(**first))
        self.origin = new._replace(
            training=old.training,
            runs=[*(run for run in old.runs if run not in new.runs), *new.runs][-_LINEAGE:],
            home=old.home,
            skips=old.skips,
            time=max(new.time, old.time + 0.001),  # another machine's clock may be ahead
        )
        record = self._records.get(old.training)
        lists = self._ranks.gather(record.checkpoints if record else [])
        self.noted = max(lists, key=len)

    def _is_newly_named(self) -> bool:
        """That is how people go back. But many scripts name their newest by themselves."""
        known, named = self.continued(), self._named
        if not (known and named and self.is_asked_for):
            return False
        is_the_newest = named.path in [x.path for x in self.noted if x.step == self.noted[-1].step]
        is_typed = any(os.path.basename(named.path) in word for word in sys.argv[1:])
        is_new = known.origin.asked_for != self._new.asked_for
        return is_new and (is_typed or not is_the_newest)

    def _leaves_it_to_the_script(self, named: NamedCheckpoint, chosen: Candidate | None) -> bool:
        if chosen is None:
            return True
        is_usable = all(x.is_finite and not x.is_undone for x in self.noted if x.path == named.path)
        if chosen.path:
            return is_usable and (named.step, True) > (chosen.step, chosen.is_complete)
        return is_usable and not resume.is_near(chosen, named.step)

    def _unloadable(self) -> list[StateRefused]:
        return [x for x in self._refusals_of(self.origin) if x.flaw is Flaw.UNLOADABLE]

    def _is_sound(self, chosen: Candidate) -> bool:
        problem = ""
        if not os.path.exists(chosen.path):
            problem = "is not there"
        elif self._ranks.rank == 0:
            problem = checkpoints.problem_of(next(x for x in self.noted if x.path == chosen.path))
        problems = self._ranks.gather(problem)
        if any(problems) and problems[0] != "is not there":
            problem = problems[0] or "cannot be seen by every rank"
            self._worker.warn(f"{chosen.path} {problem}, so that checkpoint is skipped")
        return not any(problems)

    def _fits(self, found: FoundSnapshot) -> bool:
        """Format 1 has no identity, so its shapes are compared only now."""
        if found.header.format > 1:
            return True
        stored = self._loop.arrays.shapes_in(found.pickles)
        present = {k: x for k, x in self._description.shapes.items() if k in stored or " " not in k}
        change = next(filter(None, self._ranks.gather(difference(stored, present))), "")
        if change:
            self.why_not = _unfit(found.header.step, change, self.folder)
        return not change

    def _explain(self, known: Known) -> str:
        """Why that training is not continued."""
        found, folder = self.recognition, self._worker.options.output_dir
        part = next((x for x in self._parts if x.header.training == known.origin.training), None)
        if "shapes" in found.changes and part and found.relation is not Relation.OTHER_RUN:
            stored = self._loop.arrays.shapes_in(part.view_index())
            if change := difference(stored, self._description.shapes):
                return _unfit(known.step, change, folder)
        if found.relation is Relation.LATER_ATTEMPT and known.origin.is_finished:
            return ""  # it is an earlier call's, which the script has skipped
        run = known.origin.runs[-1] if known.origin.runs else ""
        return (
            f"{found.objection}. The state of step {known.step} stays in {folder}. To continue it, "
            f"use: paceline restart {run}".rstrip()
        )

    def _explain_the_lack(self, candidates: Sequence[Candidate], unusable: str) -> None:
        if self.why_not or not self.continued():
            return
        if self._unloadable():
            self.why_not = f"its saved state could not be loaded, and is set aside in {self.folder}"
        elif unusable:
            self.why_not = unusable
        elif sound := next(
            (x for x in candidates[::-1] if x.is_finite and self._is_sound(x)), None
        ):
            self.why_not = (
                "its checkpoints lack part of the state. To go on all the same, pass "
                f"{sound.path} to the trainer"
            )
        elif not candidates:
            self.why_not = "no complete state of it is left"
        else:
            self.why_not = "none of its saved states is both sound and finite"


def difference(stored: Shapes, present: Shapes) -> str:
    """The first, in words. Empty if there is none."""
    for name in {**present, **stored}:
        was, now = stored.get(name, "absent"), present.get(name, "absent")
        if was != now:
            return f"{name} was {was}, and is now {now}"
    return ""


def _unfit(step: int, change: str, folder: str) -> str:
    return (
        f"the script has changed: {change}. The snapshot of step {step} is set aside in {folder}, "
        "and `paceline restart` uses it again once it fits"
    )


def _merged(found: Sequence[Known]) -> list[Known]:
    """One for each training, with what the last attempt that took part in it knew."""
    by_training: dict[str, list[Known]] = {}
    for known in found:
        by_training.setdefault(known.origin.training, []).append(known)

    def age(origin: Origin) -> tuple[float, bool]:
        # In format 1, a list may be of a finished training, but a snapshot beside it is not.
        return origin.time, origin.is_finished == (origin.identity is not None)

    return [
        Known(
            max((x.origin for x in group), key=age),
            max(x.step for x in group),
            any(x.is_in_memory for x in group),
            any(x.has_the_named_checkpoint for x in group),
            any(x.is_sharded for x in group),
        )
        for _, group in sorted(by_training.items())
    ]
