"""`--resume` for Lightning.

A snapshot holds what `dump_checkpoint` gives, and goes back in through Lightning's own restore, so
the hooks of modules and callbacks see it as any checkpoint. Lightning's own way back into an epoch
repeats and drops data, and skips a step of `ReduceLROnPlateau`. So the epoch is begun as a new one,
and just before its first batch all is set to where it was.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Callable

from ...formats.worker_messages import NoteForUser
from ...state.interface import Link
from .. import trainers
from ..finding import Found
from ..own_checkpoints import OwnCheckpoints
from ..series import Series
from ..torch import data_cursor, state
from ..torch.data_cursor import DataCursor
from ..torch.state import State
from . import metrics as lightning_metrics

_STRATEGIES = {"SingleDeviceStrategy", "DDPStrategy"}
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}


def train(link: Link, real: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the trainer's `_fit_impl`, which `real` is."""
    if tuners := _TUNERS & _kinds(*trainer.callbacks):  # they train, and then go back
        link.new_series()
        link.tell(NoteForUser(f"--resume leaves a fit with {min(tuners)} alone"))
        return real(trainer, *args, **kwargs)
    cursor = DataCursor()
    with contextlib.ExitStack() as stack:

        def restore(real_restore: Callable[..., None], path: Any = None, *more: Any) -> None:
            """By now the process group and the whole model exist."""
            real_restore(path, *more)
            shapes = state.shapes(trainer.lightning_module)
            if series := trainers.open_series(link, shapes, trainer.world_size):
                stack.callback(series.close)
                _Fit(series, trainer, cursor, stack).restore(real_restore, path)

        connector = trainer._checkpoint_connector
        stack.enter_context(trainers.replaced(connector, "_restore_modules_and_callbacks", restore))
        stack.enter_context(_following_the_fetcher(trainer, cursor))
        return real(trainer, *args, **kwargs)


@contextlib.contextmanager
def _following_the_fetcher(trainer: Any, cursor: DataCursor) -> Iterator[None]:
    """Python looks `__iter__` up on the class, and a fit may make a fetcher for each epoch."""
    fetcher: Any = vars(sys.modules[type(trainer.fit_loop).__module__])["_DataFetcher"]
    real = fetcher.__iter__

    def start(instance: Any) -> Any:
        if instance is trainer.fit_loop._data_fetcher:
            cursor.before_start(instance.combined_loader.flattened)
        return real(instance)

    fetcher.__iter__ = start
    try:
        yield
    finally:
        fetcher.__iter__ = real


def _kinds(*objects: object) -> set[str]:
    return {kind.__name__ for x in objects for kind in type(x).__mro__}


def _obstacle(trainer: Any) -> str:
    """Why snapshots cannot cover this trainer. Empty if they can."""
    kinds = _kinds(trainer.strategy)
    if not kinds & _STRATEGIES or "DeepSpeedStrategy" in kinds:
        return f"they do not cover {type(trainer.strategy).__name__}"
    if "BaseFinetuning" in _kinds(*trainer.callbacks):
        return "a fine-tuning callback changes the optimiser as training goes on"
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        return "training_step fetches its own batches"
    return ""


def _loops(loop: Any) -> Iterator[Any]:
    yield loop
    for value in vars(loop).values():
        if "_Loop" in _kinds(value):
            yield from _loops(value)


def _keeps_its_state(callback: Any) -> bool:
    ways = (type(callback).state_dict, type(callback).on_save_checkpoint)
    return not all(way.__qualname__.startswith("Callback.") for way in ways)


def _saves_its_position(loaders: list[Any]) -> bool:
    return all(hasattr(x, "state_dict") and hasattr(x, "load_state_dict") for x in loaders)


class _Fit:
    def __init__(
        self, series: Series, trainer: Any, cursor: DataCursor, stack: contextlib.ExitStack
    ) -> None:
        self._series = series
        self._trainer = trainer
        self._stack = stack
        self._connector = trainer._checkpoint_connector
        self._model = trainer.lightning_module
        self._parameters = state.parameter_names(self._model)
        self._metrics = lightning_metrics.RunningMetrics(trainer)
        self._checkpoints = OwnCheckpoints(series)
        self._cursor = cursor
        self._source = ""
        self._snapshot: Found | None = None
        self._has_begun = False
        self._optimizers: state.Shapes = {}

    def restore(self, real_restore: Callable[..., None], asked_for: Any) -> None:
        """Lightning has loaded what the script asked for, if anything. Load what is newer."""
        trainer = self._trainer
        self._replace(self._connector, "restore_training_state", self._restore_training_state)
        self._replace(trainer.fit_loop, "run", self._run)
        self._replace(trainer.fit_loop.epoch_loop, "advance", self._advance)
        self._replace(trainer.strategy, "save_checkpoint", self._save_checkpoint)
        if obstacle := _obstacle(trainer):
            self._turn_off(obstacle)
        self._source = str(asked_for or "")
        step = self._connector._loaded_checkpoint.get("global_step", 0)
        self._snapshot, checkpoint = trainers.choose_origin(self._series, self._checkpoints, step)
        if checkpoint:
            self._source = checkpoint.path
            takes_a_choice = "weights_only" in inspect.signature(real_restore).parameters
            # This very run wrote it, so it may hold more than weights.
            real_restore(checkpoint.path, **({"weights_only": False} if takes_a_choice else {}))

    def _turn_off(self, obstacle: str) -> None:
        self._series.turn_off(f"{obstacle}. A restart goes on from Lightning's own checkpoint")

    def _replace(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(trainers.replaced(owner, name, wrapper))

    def _hand_over(self, loaded: State) -> None:
        self._connector._loaded_checkpoint = {
            **loaded.own["checkpoint"],
            "state_dict": {**loaded.weights, **loaded.own["buffers"]},
            "optimizer_states": loaded.optimizer,
        }
        self._connector.restore_model()
        self._connector.restore_datamodule()
        self._connector.restore_callbacks()

    def _restore_training_state(self, real: Callable[[], None]) -> None:
        """Only now do the optimisers exist, so only now can a snapshot be checked against them."""
        self._optimizers = state.optimizer_shapes(self._trainer.optimizers)
        if self._snapshot:
            loaded = self._snapshot.load(self._model)
            if self._series.suits(self._snapshot, loaded.own["optimizers"], self._optimizers):
                self._source = self._snapshot.source
                self._hand_over(loaded)
            else:
                self._snapshot = None
        real()

    def _run(self, real: Callable[[], None]) -> None:
        """In place of the fit loop's."""
        trainer, loop = self._trainer, self._trainer.fit_loop
        series = self._series
        series.is_replicated = state.is_replicated(trainer.model)
        if obstacle := state.obstacle(self._model, *trainer.optimizers):
            self._turn_off(obstacle)
        series.begin(trainer.global_step, self._source)
        if self._snapshot:
            self._forget_the_restart()
            loop._resuming_from_checkpoint = True  # or it would start the loaders once more
            for tracker in (loop.epoch_progress.total, loop.epoch_progress.current):
                tracker.ready = tracker.started = tracker.processed  # its start counts them again
        real()

    def _forget_the_restart(self) -> None:
        for loop in _loops(self._trainer.fit_loop):
            loop._restarting = loop._resuming_from_checkpoint = False
            loop._loaded_from_state_dict = False

    def _advance(self, real: Callable[[Any], None], fetcher: Any) -> None:
        """In place of the epoch loop's, which trains on one batch."""
        trainer, loaders = self._trainer, fetcher.combined_loader.flattened
        if not self._has_begun:
            self._has_begun = True
            self._series.tell_limits(
                *(() if _saves_its_position(loaders) else data_cursor.limits(loaders)),
                *trainers.forgetful(trainer.callbacks, _keeps_its_state),
            )
        if self._snapshot:
            self._go_on_from(self._snapshot, fetcher)
            self._snapshot = None
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        holds_no_gradients = done % trainer.accumulate_grad_batches == 0
        if holds_no_gradients:
            capture = self._capture if self._cursor.knows_its_position else None
            self._series.between_steps(trainer.global_step, capture)
        self._cursor.before_fetch(self._series.may_be_due_after(trainer.global_step + 1))
        real(fetcher)
        self._metrics.add_what_was_restored()
        self._series.reached(trainer.global_step)

    def _go_on_from(self, snapshot: Found, fetcher: Any) -> None:
        """All is loaded once more, since DDP and the hooks of the start may have changed it."""
        trainer, cursor, loaded = self._trainer, self._cursor, snapshot.load(self._model)
        self._hand_over(loaded)
        type(self._connector).restore_training_state(self._connector)
        self._connector._loaded_checkpoint = {}
        loop, loaders = trainer.fit_loop, fetcher.combined_loader.flattened
        self._forget_the_restart()
        progress = loop.epoch_loop.batch_progress.current
        position = {**loaded.own["data"], "batches": progress.ready}
        if not snapshot.is_own:
            progress.increment_by(self._batches_for_these_ranks(snapshot) - progress.ready)
            position = cursor.position_after(progress.ready, loaders)
        if _saves_its_position(loaders):
            fetcher.combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
            position["batches"] = 0
        cursor.go_to(position, loaders, lambda: iter(fetcher))
        cursor.restore(position["now"])
        fetcher.fetched = max(fetcher.fetched, progress.ready)
        self._metrics.restore(loaded.own["metrics"], snapshot.is_own)

    def _batches_for_these_ranks(self, snapshot: Found) -> int:
        """As many samples as the snapshot's ranks had behind them, in whole steps."""
        trainer = self._trainer
        done = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        batches = done * snapshot.header.world_size // trainer.world_size
        batches = min(batches, trainer.num_training_batches - 1)
        return int(batches - batches % trainer.accumulate_grad_batches)

    def _capture(self) -> State:
        trainer = self._trainer

        def fit_loop_alone(_: object) -> dict[str, Any]:
            return {"fit_loop": trainer.fit_loop.state_dict()}

        if change := state.difference(self._optimizers, state.optimizer_shapes(trainer.optimizers)):
            raise ValueError(change)  # a restarted script could not load it
        with trainers.replaced(self._connector, "_get_loops_state_dict", fit_loop_alone):
            checkpoint = self._connector.dump_checkpoint(weights_only=False)
        model = state.split(checkpoint.pop("state_dict"), self._parameters)
        optimizers = checkpoint.pop("optimizer_states")
        for holder in ("hyper_parameters", "datamodule_hyper_parameters"):
            checkpoint.pop(holder, None)  # the script sets them again, and they may be large
        own = {
            "checkpoint": checkpoint,
            "buffers": model.buffers,
            "optimizers": self._optimizers,
            "data": self._cursor.position(),
            "metrics": self._metrics.capture(),
        }
        return State(model.weights, optimizers, own)

    def _save_checkpoint(
        self, real: Callable[..., None], checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_whole = "optimizer_states" in checkpoint or "lr_schedulers" in checkpoint
        real(checkpoint, filepath, *args, **kwargs)
        if is_whole and "://" not in str(filepath):
            self._checkpoints.add(self._trainer.global_step, str(filepath))
