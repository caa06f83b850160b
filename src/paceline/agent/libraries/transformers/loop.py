"""`--resume` for Hugging Face's `Trainer`, and for those built on it, such as TRL's.

The trainer's own resume sets its counters, from a folder that holds nothing but its state. The rest
is loaded from the snapshot. A snapshot is taken just before a step fetches its batches, which is
after the logging, evaluation and saving of the step before.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, Callable

from ...state.interface import Link
from .. import trainers
from ..finding import Found
from ..own_checkpoints import OwnCheckpoints
from ..series import Series
from ..torch import data_cursor, state
from ..torch.data_cursor import DataCursor
from ..torch.state import State

_module: Any = sys.modules["transformers.trainer"]
_STATE_FILE = "trainer_state.json"
_PERIODS = ("logging_steps", "eval_steps", "save_steps")
# These follow from the arguments and the rank, which may have changed.
_NOT_RESTORED = {*_PERIODS, "max_steps", "num_train_epochs", "stateful_callbacks"}
_NOT_RESTORED |= {"is_local_process_zero", "is_world_process_zero"}


def train(link: Link, real: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """In place of the trainer's `_inner_training_loop`, which `real` is."""
    series = trainers.open_series(link, _shapes(trainer), trainer.args.world_size)
    if series is None:
        return real(trainer, *args, **kwargs)
    with contextlib.ExitStack() as stack:
        stack.callback(series.close)
        training = _Training(series, trainer, stack)
        folder = training.choose_a_folder(kwargs.get("resume_from_checkpoint"))
        return real(trainer, *args, **{**kwargs, "resume_from_checkpoint": folder})


def _shapes(trainer: Any) -> state.Shapes:
    """The optimiser does not exist yet, unless the script has made it."""
    shapes = state.shapes(state.unwrap(trainer.model))
    shapes["the optimiser"] = str(trainer.args.optim)
    if trainer.optimizer is not None:
        unwrapped = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        shapes["the optimiser"] = type(unwrapped).__name__
    trained = sum(parameter.requires_grad for parameter in trainer.model.parameters())
    return {**shapes, "the number of trained parameters": str(trained)}


def _obstacle(trainer: Any) -> str:
    """Why snapshots cannot cover this trainer. Empty if they can."""
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed holds the optimiser's state"
    if trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2:
        return "they cover FSDP only in its version 2"
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may change the batches"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return "they cover only CPUs and CUDA"
    if not hasattr(trainer, "get_batch_samples"):
        return "they need transformers 4.46 or later"
    return ""


def _torch_loaders(loader: Any) -> list[Any]:
    """A dispatcher loads on rank 0 alone, so its indices cannot be skipped rank by rank."""
    if type(loader).__name__ == "DataLoaderDispatcher":
        return []
    return [getattr(loader, "base_dataloader", loader)]


class _Training:
    def __init__(self, series: Series, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._series = series
        self._trainer = trainer
        self._stack = stack
        self._checkpoints = OwnCheckpoints(series)
        self._cursor = DataCursor()
        self._model = state.unwrap(trainer.model)
        self._parameters = state.parameter_names(self._model)
        self._source = ""
        self._snapshot: Found | None = None
        self._loaded: State | None = None
        self._given: Iterator[Any] | None = None
        """The trainer's own iterator of this epoch."""
        self._batches: Iterator[Any] = iter(())
        if obstacle := _obstacle(trainer):
            series.turn_off(f"{obstacle}. A restart goes on from the trainer's own checkpoint")
        else:
            stack.enter_context(trainers.replaced(trainer, "get_batch_samples", self._fetch))
        callback = _Callback(self)
        trainer.callback_handler.callbacks.append(callback)
        stack.callback(trainer.callback_handler.remove_callback, callback)

    def choose_a_folder(self, asked_for: str | None) -> str | None:
        """For the trainer's `resume_from_checkpoint`."""
        trainer, step = self._trainer, 0
        if asked_for:
            self._source = str(asked_for)
            step = _module.TrainerState.load_from_json(f"{asked_for}/{_STATE_FILE}").global_step
        snapshot, checkpoint = trainers.choose_origin(self._series, self._checkpoints, step)
        if snapshot:
            self._snapshot, self._source = snapshot, snapshot.source
            return self._folder_for(snapshot)
        if checkpoint is None:
            return asked_for
        self._source = checkpoint.path
        if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):  # those load it later
            trainer._load_from_checkpoint(checkpoint.path)
        return checkpoint.path

    def begin(self) -> None:
        trainer = self._trainer
        self._series.is_replicated = state.is_replicated(trainer.model_wrapped)
        if self._snapshot:
            self._load(self._snapshot.load(self._model))
            if self._snapshot.header.world_size != self._series.ranks.size:
                self._series.note(
                    "the number of ranks has changed, and Trainer works out its place in the data "
                    "from its step, so it may repeat or skip samples"
                )
        self._series.begin(trainer.state.global_step, self._source)
        exportable = getattr(_module, "ExportableState", ())
        callbacks = trainer.callback_handler.callbacks
        self._series.tell_limits(
            *data_cursor.limits(_torch_loaders(trainer.callback_handler.train_dataloader)),
            *trainers.forgetful(callbacks, lambda callback: isinstance(callback, exportable)),
        )

    def stepped(self) -> None:
        self._series.reached(self._trainer.state.global_step)

    def saved(self) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        if not trainer.args.save_only_model:
            folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
            self._checkpoints.add(step, os.path.join(folder, f"checkpoint-{step}"))

    def _folder_for(self, snapshot: Found) -> str:
        folder = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="paceline-"))
        trainer = self._trainer
        counters = _module.TrainerState(
            global_step=snapshot.header.step,
            train_batch_size=trainer._train_batch_size,
            stateful_callbacks=[*self._exportable_callbacks(), trainer.control],
            **{name: getattr(trainer.args, name) for name in _PERIODS},
        )
        counters.save_to_json(os.path.join(folder, _STATE_FILE))
        # The snapshot has the weights and the random state, which the trainer would miss there.
        for loader in ("_load_from_checkpoint", "_load_rng_state"):
            self._stack.enter_context(trainers.replaced(trainer, loader, _do_nothing))
        return folder

    def _fetch(self, real: Callable[..., Any], given: Iterator[Any], *args: Any, **kw: Any) -> Any:
        """In place of `get_batch_samples`."""
        if given is not self._given:  # accelerate's is a generator, and has done nothing yet
            self._given, self._batches = given, self._counted(self._start_the_epoch(given))
        capture = self._capture if self._cursor.knows_its_position else None
        self._series.between_steps(self._trainer.state.global_step, capture)
        return real(self._batches, *args, **kw)

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            coming_step = self._trainer.state.global_step + 1
            self._cursor.before_fetch(self._series.may_be_due_after(coming_step))
            try:
                yield next(batches)
            except StopIteration:
                return

    def _start_the_epoch(self, given: Iterator[Any]) -> Iterator[Any]:
        trainer, cursor = self._trainer, self._cursor
        loader = trainer.callback_handler.train_dataloader
        loaders = _torch_loaders(loader)
        snapshot, loaded = self._snapshot, self._loaded
        self._snapshot = self._loaded = None
        if snapshot and loaded and snapshot.is_own and not trainer.args.ignore_data_skip:
            _set_epoch(loader, loaded.own["epoch"])
            batches = cursor.go_to(loaded.own["data"], loaders, lambda: iter(loader))
            cursor.restore(loaded.own["data"]["now"])
            return batches
        skipped = 0
        if self._given is None and trainer.state.global_step:  # the trainer's own skipping
            step, accumulated = trainer.state.global_step, trainer.args.gradient_accumulation_steps
            if _module.has_length(loader):
                epoch, step = divmod(step, max(math.ceil(len(loader) / accumulated), 1))
                _set_epoch(loader, epoch)
            skipped = 0 if trainer.args.ignore_data_skip else step * accumulated
        cursor.before_start(loaders, skipped)
        return given

    def _capture(self) -> State:
        trainer = self._trainer
        model = state.split(self._model_state(), self._parameters)
        scaler = trainer.accelerator.scaler
        own = {
            "buffers": model.buffers,
            "state": {k: x for k, x in vars(trainer.state).items() if k not in _NOT_RESTORED},
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "callbacks": [callback.state() for callback in self._exportable_callbacks()],
            "epoch": getattr(trainer.callback_handler.train_dataloader, "iteration", 0),
            "data": self._cursor.position(),
            "flos": trainer.current_flos,
            "unlogged_loss": getattr(trainer, "_tr_loss", None),
            "logged_at": trainer._globalstep_last_logged,
        }
        return State(model.weights, trainer.optimizer.state_dict(), own)

    def _model_state(self) -> dict[str, Any]:
        if hasattr(self._model, "peft_config"):  # as its own checkpoints leave out the frozen base
            return {name: x for name, x in self._model.named_parameters() if x.requires_grad}
        return dict(self._model.state_dict(keep_vars=True))

    def _exportable_callbacks(self) -> list[Any]:
        exportable = getattr(_module, "ExportableState", ())
        return [x for x in self._trainer.callback_handler.callbacks if isinstance(x, exportable)]

    def _load(self, loaded: State) -> None:
        trainer, own = self._trainer, loaded.own
        self._loaded = loaded._replace(weights=None, optimizer=None)
        self._model.load_state_dict({**loaded.weights, **own["buffers"]}, strict=False)
        trainer.optimizer.load_state_dict(loaded.optimizer)
        trainer.lr_scheduler.load_state_dict(own["scheduler"])
        if own["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(own["scaler"])
        for callback, stored in zip(self._exportable_callbacks(), own["callbacks"]):
            vars(callback).update(stored.get("attributes", {}))
        vars(trainer.state).update(own["state"])
        for name in _PERIODS:  # one below 1 is a share of all steps
            if 0 < (period := getattr(trainer.args, name) or 0) < 1:
                setattr(trainer.state, name, math.ceil(trainer.state.max_steps * period))
        trainer.current_flos = own["flos"]
        if own["unlogged_loss"] is not None:  # so the next logged loss is that of an unbroken run
            trainer._tr_loss += own["unlogged_loss"]
            trainer._total_loss_scalar -= float(own["unlogged_loss"])
            trainer._globalstep_last_logged = own["logged_at"]


def _set_epoch(loader: Any, epoch: int) -> None:
    if hasattr(loader, "set_epoch"):
        loader.set_epoch(epoch)


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _Callback(_module.TrainerCallback):  # type: ignore[misc]
    def __init__(self, training: _Training) -> None:
        self._training = training

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._training.begin()

    def on_step_end(self, *_: object, **__: object) -> None:
        self._training.stepped()

    def on_save(self, *_: object, **__: object) -> None:
        self._training.saved()
