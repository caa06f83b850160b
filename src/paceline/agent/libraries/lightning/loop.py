"""`--resume` for Lightning.

Lightning's own way back into an epoch repeats and drops data, and skips a step of
`ReduceLROnPlateau`. So the fit is set up as a new one, the epoch is begun as a new one, and just
before its first batch all is set to where it was.
"""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import sys
from collections.abc import Iterator
from typing import Any, Callable

from ...state.interface import Captured, Description, Part, Restoring, State, WorkerHandle
from ...state.search import kinds
from ...state.search.walk import Scope
from ...state.starting import NamedCheckpoint
from ...state.training import Training
from ..torch import (
    data_cursor,
    data_identity,
    model_parts,
    models,
    optimizer_parts,
    random_state,
    trainer_loop,
)
from ..torch.arrays import TorchArrays
from ..torch.data_cursor import DataCursor
from ..torch.ranks import TorchRanks
from ..torch.schedule import Schedule
from ..torch.trainer_loop import OwnPart, TorchParts
from ..wrapping import replaced
from .checkpoint_hooks import CheckpointHooks
from .limits import BatchLimits
from .metrics import RunningMetrics

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy", "FSDPStrategy", "ModelParallelStrategy"}
"""That of DeepSpeed is a `DDPStrategy`."""
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}
_KEEP_THEIR_OWN = {"Checkpoint", "Timer", "ModelSummary", "ThroughputMonitor"}
_MODULES_OWN = (
    "_trainer",
    "_current_fx_name",
    "_metric_attributes",
    "_device",
    "_fabric_optimizers",
)
_SETTINGS = ("max_steps", "max_epochs", "accumulate_grad_batches", "gradient_clip_val")


def train(
    worker: WorkerHandle, real: Callable[..., Any], trainer: Any, *args: Any, **kw: Any
) -> Any:
    """In place of the trainer's `_fit_impl`, which `real` is."""
    tuners = [name for name in _TUNERS for x in trainer.callbacks if models.is_a(x, name)]
    if tuners:  # they train, and then go back
        worker.note(f"--resume leaves a fit with {min(tuners)} alone")
        return real(trainer, *args, **kw)
    with contextlib.ExitStack() as stack:
        _Fit(worker, trainer, stack)
        return real(trainer, *args, **kw)


def _fetches_by_itself(trainer: Any) -> bool:
    return "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters


def _unsupported_reason(trainer: Any, arrays: TorchArrays) -> str:
    """Why snapshots cannot cover this trainer. Empty if they can."""
    if not any(models.is_a(trainer.strategy, name) for name in _STRATEGIES):
        return f"they do not cover {type(trainer.strategy).__name__}"
    if _fetches_by_itself(trainer):
        return "training_step fetches its own batches"
    return trainer_loop.unsupported_reason(arrays)


def _loops(loop: Any) -> Iterator[Any]:
    yield loop
    for value in vars(loop).values():
        if models.is_a(value, "_Loop"):
            yield from _loops(value)


class _Fit:
    training: Training
    ranks: TorchRanks
    _parts: TorchParts
    _hooks: CheckpointHooks

    def __init__(self, worker: WorkerHandle, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._worker, self._trainer, self._stack = worker, trainer, stack
        self._connector, self._loop = trainer._checkpoint_connector, trainer.fit_loop
        self.arrays = TorchArrays(
            lambda: models.with_its_shards(trainer.lightning_module, trainer.model),
            lambda: trainer.optimizers,
        )
        stack.callback(self.arrays.close)
        self._cursor = DataCursor(loads_ahead=False)
        self._metrics = RunningMetrics(trainer)
        self._data = OwnPart("data", self._place, self._go_to)
        self._first_weights: list[float] = []
        self._named: NamedCheckpoint | None = None
        self._schedule: Schedule | None = None
        self._at_build: Any = None
        """The epoch and the state with which the loaders were last made anew."""
        self._has_begun = False
        self._replace(self._connector, "_restore_modules_and_callbacks", self._note_the_start)
        self._replace(self._connector, "restore_training_state", self._note_the_settings)
        self._replace(self._loop, "run", self._run)
        self._follow_the_fetcher()

    def describe(self) -> Description:
        trainer, model = self._trainer, self._trainer.lightning_module
        shapes = {**models.shapes(self.arrays.model), **models.optimizer_shapes(trainer.optimizers)}
        data = [data_identity.of(getattr(x, "dataset", x)) for x in self._loaders()]
        numbers = [
            (k, x) for k, x in sorted(model.hparams.items()) if type(x) in (int, float, bool)
        ]
        assert self._schedule
        settings = (
            [getattr(trainer, name) for name in _SETTINGS],
            numbers,
            self._schedule.settings(),
        )
        folders = [getattr(x, "save_dir", None) for x in trainer.loggers[:1]]
        folder = str([trainer.default_root_dir, *folders])
        return Description(
            shapes, self._first_weights, data, None, (settings, self._cursor.grid), folder
        )

    def parts(self) -> list[Part]:
        return [*self._parts.all(), self._limits, self._hooks, self._metrics, self._data]

    def is_replicated(self) -> bool:
        return models.is_replicated(self._trainer.model) and self.arrays.sharding.is_replicated

    def upgrade(self, saved: Captured) -> State:
        own, found = saved.own, self.training.start.snapshot
        assert found
        position = self._cursor.upgraded(own["data"], found.header.world_size)
        return {
            **model_parts.split(self.arrays.model, {**saved.weights, **own["buffers"]}),
            **optimizer_parts.upgraded(saved.replicated, own["checkpoint"]["lr_schedulers"]),
            CheckpointHooks.name: Captured(own=own["checkpoint"]),
            RunningMetrics.name: Captured(own=own["metrics"]),
            self._data.name: Captured(own={"cursor": position}),
        }

    def let_go_of_sigterm(self) -> bool:
        """Lightning's would end the fit before any save."""
        handlers = self._trainer._signal_connector._original_handlers
        if type(signal.getsignal(signal.SIGTERM)).__name__ != "_HandlersCompose":
            return False
        signal.signal(signal.SIGTERM, handlers.get(signal.SIGTERM) or signal.SIG_DFL)
        return True

    def save(self) -> str:
        trainer = self._trainer
        folder = getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir
        if "://" in str(folder):
            folder = self._worker.options.output_dir
        name = f"stopped-step={trainer.global_step}-{self.training.starting.origin.training}.ckpt"
        path: str = self.ranks.gather(os.path.abspath(os.path.join(folder, name)))[0]
        trainer.save_checkpoint(path, weights_only=False)
        return path

    def _replace(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(replaced(owner, name, wrapper))

    def _loaders(self) -> list[Any]:
        return list(self._loop._combined_loader.flattened)

    def _resumes_by_itself(self) -> bool:
        """A stream that can save its place need not be loaded again."""
        loaders = self._loaders()
        is_stateful = all(hasattr(x, "load_state_dict") for x in loaders)
        return is_stateful and not data_cursor.is_indexed(loaders)

    def _follow_the_fetcher(self) -> None:
        """Python looks these up on the class, and a fit may make a fetcher for each epoch."""
        kind: Any = vars(sys.modules[type(self._loop).__module__])["_DataFetcher"]
        real = kind.__iter__

        def start(fetcher: Any) -> Any:
            if fetcher is self._loop._data_fetcher:
                self._cursor.use(fetcher.combined_loader.flattened, self._trainer.world_size)
                self._cursor.before_start()
            return real(fetcher)

        kind.__iter__ = start
        self._stack.callback(setattr, kind, "__iter__", real)

    def _note_the_start(
        self, real: Callable[..., None], path: Any = None, *args: Any, **kw: Any
    ) -> None:
        """Lightning is about to load what the script has asked for, if anything."""
        if self._first_weights:
            real(path, *args, **kw)
            return
        self._first_weights = self.arrays.first_weights() or [0.0]
        real(path, *args, **kw)
        if path:
            self._named = NamedCheckpoint(
                self._connector._loaded_checkpoint.get("global_step", 0), str(path)
            )

    def _note_the_settings(self, real: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._schedule is None:
            self._schedule = Schedule(
                lambda: self.arrays.optimizers,
                lambda: [x.scheduler for x in trainer.lr_scheduler_configs],
            )
        real()

    def _run(self, real: Callable[[], None]) -> None:
        """In place of the fit loop's. Only now do the optimisers and the loaders exist."""
        trainer, loop = self._trainer, self._loop
        loop.setup_data()
        if loop._combined_loader is None or not trainer_loop.spans_the_workers(
            self._worker, trainer.world_size
        ):
            real()
            return
        self.ranks, grid = TorchRanks(), self._cursor.grid
        self._step_size = grid.batch_size * grid.ranks * trainer.accumulate_grad_batches
        self._limits = BatchLimits(trainer)
        self.training = training = Training(self._worker, self)
        start = training.resume(self._named, self)
        if reason := _unsupported_reason(trainer, self.arrays):
            training.turn_off(f"{reason}. A restart goes on from Lightning's own checkpoint")
        assert self._schedule
        self._parts = TorchParts(self.arrays, self._schedule, self._scope())
        self._hooks = CheckpointHooks(trainer, self._resumes_by_itself())
        training.variables = self._parts.changes.variables()
        if start.checkpoint and not start.is_the_scripts:
            with training.loading():
                self._load(start.checkpoint, is_alone=start.snapshot is None)
        self._replace(loop, "setup_data", self._build)
        if start.snapshot:
            self._begin_the_epoch_anew()
        elif training.has_changed_settings:
            self._schedule.impose(training.restoring())
        del start  # or the snapshot would stay mapped for the whole fit
        training.begin(trainer.global_step)
        self._replace(loop.epoch_loop, "advance", self._advance)
        self._replace(trainer.strategy, "batch_to_device", self._note_the_batch)
        for callback in trainer.checkpoint_callbacks:
            self._replace(callback, "file_exists", self._file_exists)
        self._replace(trainer.strategy, "save_checkpoint", self._save_checkpoint)
        with training.running():
            real()

    def _scope(self) -> Scope:
        trainer = self._trainer
        callbacks = [x for x in trainer.callbacks if not kinds.is_a_service(type(x))]
        theirs = [x for x in callbacks if any(models.is_a(x, name) for name in _KEEP_THEIR_OWN)]
        roots = trainer_loop.by_class(x for x in callbacks if x not in theirs)
        foreign = {"trainer": trainer, **trainer_loop.by_class(theirs), **self._cursor.roots()}
        foreign.update({f"loader {number}": x for number, x in enumerate(self._loaders())})
        skipped = {id(trainer.lightning_module): _MODULES_OWN}
        return Scope({**roots, "datamodule": trainer.datamodule}, foreign, skipped)

    def _load(self, path: str, is_alone: bool) -> None:
        trainer, connector = self._trainer, self._connector
        load = type(connector)._restore_modules_and_callbacks
        # This very training wrote it, so it may hold more than weights.
        choice = (
            {"weights_only": False} if "weights_only" in inspect.signature(load).parameters else {}
        )
        load(connector, path, **choice)
        for callback in trainer.callbacks:
            if models.is_a(callback, "BaseFinetuning"):  # it gives the optimiser its later groups
                callback.on_fit_start(trainer, trainer.lightning_module)
        connector.restore_training_state()
        connector.resume_end()
        if is_alone:
            self._loop._combined_loader = None

    def _begin_the_epoch_anew(self) -> None:
        training, loop = self.training, self._loop
        self._parts.restore_the_model_early(training)
        training.restore([self._limits, self._hooks])
        self._forget_the_restart()
        saved = training.saved_state()[self._data.name].own
        if saved.get("at_build"):
            with training.loading():
                self._build_as_then(*saved["at_build"])
        elif self._trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch = saved.get("built_in", self._trainer.current_epoch)
        loop._resuming_from_checkpoint = True  # or it would start the loaders once more
        for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
            tracker.ready = tracker.started = tracker.processed  # its start counts them again
        then, now = saved.get("step_size"), self._step_size
        if then and now and self._trainer.max_steps < 0:
            by_step = (x for x in self._trainer.lr_scheduler_configs if x.interval == "step")
            self._parts.schedule.paces = {id(x.scheduler): then / now for x in by_step}

    def _build(self, real: Callable[[], None]) -> None:
        """In place of `setup_data`, which makes the loaders anew if the trainer was told to."""
        if self._loop._should_reload_train_dl and self._trainer.current_epoch:
            changes = [x for x in self._parts.changes.gather(frozen=True) if x[0] != "array"]
            self._at_build = self._trainer.current_epoch, random_state.get(), changes
        real()

    def _build_as_then(self, epoch: int, random: Any, changes: Any) -> None:
        loop, progress = self._loop, self._loop.epoch_progress.current
        self._parts.changes.restore(Captured(own=changes), self.training.restoring())
        if self.training.restoring().is_own:
            random_state.restore(random)
        today, progress.processed, loop._combined_loader = progress.processed, epoch, None
        type(loop).setup_data(loop)
        progress.processed, self._at_build = today, (epoch, random, changes)

    def _forget_the_restart(self) -> None:
        for loop in _loops(self._loop):
            loop._restarting = loop._resuming_from_checkpoint = False
            loop._loaded_from_state_dict = False

    def _advance(self, real: Callable[[Any], None], fetcher: Any) -> None:
        """In place of the epoch loop's, which trains on one batch."""
        trainer, training, cursor = self._trainer, self.training, self._cursor
        if not self._has_begun:
            self._has_begun = True
            if training.series.is_on and not self._resumes_by_itself():
                for limit in data_cursor.limits(self._loaders()):
                    self._worker.note(limit)
            if training.start.snapshot:
                self._parts.restore(
                    training, [self._limits, self._hooks, self._metrics], self._data
                )
            training.check()
        cursor.loads_ahead = fetcher.length is None
        knows_its_place = cursor.knows_its_position
        if cursor.batches and _fetches_by_itself(trainer):
            knows_its_place = False
        training.between_steps(trainer.global_step, knows_its_place)
        cursor.before_fetch(
            training.may_be_due_after(trainer.global_step + len(trainer.optimizers))
        )
        real(fetcher)
        self._metrics.add_what_was_restored()
        training.reached(trainer.global_step)

    def _note_the_batch(self, real: Callable[..., Any], batch: Any, *args: Any, **kw: Any) -> Any:
        if self._trainer.training:
            self.arrays.steps.note_batch(batch, self._cursor.samples_of_the_batch())
            self.training.divergence.note_batch(self._cursor.indices.copy)
        return real(batch, *args, **kw)

    def _place(self) -> dict[str, Any]:
        return {
            "cursor": self._cursor.position(),
            "at_build": self._at_build,
            "built_in": self._loop._last_train_dl_reload_epoch,
            "step_size": self._step_size,
        }

    def _go_to(self, saved: Any, how: Restoring) -> None:
        loop, cursor, fetcher = self._loop, self._cursor, self._loop._data_fetcher
        self._forget_the_restart()
        progress = loop.epoch_loop.batch_progress.current
        position = cursor.on_this_grid(saved["cursor"])
        if position is not saved["cursor"]:
            how.note(
                "a batch has another number of samples now, and the epoch goes on after those done"
            )
            done = position["batches"]
            if position["offset"]:
                length = len(self._loaders()[0])
                done = length - cursor.batches_left(position, length)
            progress.increment_by(
                min(done, self._trainer.num_training_batches - 1) - progress.ready
            )
        if self._resumes_by_itself():
            fetcher.combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
            position = {**position, "batches": 0}
        loop._combined_loader_states_to_load = []

        def start() -> Any:
            for loader in self._loaders():
                sys.modules[type(loop).__module__]._set_sampler_epoch(
                    loader, self._trainer.current_epoch
                )
            return iter(fetcher)

        cursor.go_to(position, start, how.is_own)
        fetcher.fetched = max(fetcher.fetched, progress.ready)

    def _file_exists(self, real: Callable[..., bool], path: Any, *args: Any, **kwargs: Any) -> bool:
        """Or `last.ckpt` would stay behind for good, and `last-v1.ckpt` take its place."""
        is_to_be_replaced = os.path.abspath(path) in self.training.written_again
        return not is_to_be_replaced and real(path, *args, **kwargs)

    def _save_checkpoint(
        self, real: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_whole = "optimizer_states" in checkpoint or "lr_schedulers" in checkpoint
        real(checkpoint, filepath, *args, **kwargs)
        if is_whole and "://" not in str(filepath):
            self.training.saved(self._trainer.global_step, str(filepath))
