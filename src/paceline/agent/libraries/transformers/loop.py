"""`--resume` for Hugging Face's `Trainer`, and for those built on it, such as TRL's.

The trainer's own resume sets where its loop begins, from a file that holds nothing but a step. The
rest comes from the snapshot. A snapshot is taken just before a step fetches its batches, which is
after the logging, evaluation and saving of the step before.
"""

from __future__ import annotations

import contextlib
import enum
import os
import re
import shutil
import sys
import tempfile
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
    first_broadcast,
    model_parts,
    models,
    optimizer_parts,
    own_folder,
    trainer_loop,
)
from ..torch.arrays import TorchArrays
from ..torch.data_cursor import DataCursor
from ..torch.optimizer_parts import Others
from ..torch.ranks import TorchRanks
from ..torch.schedule import Schedule
from ..torch.trainer_loop import OwnPart, TorchParts
from ..wrapping import replaced
from . import counters, epochs
from .counters import Counters

_module: Any = sys.modules["transformers.trainer"]
_STATE_FILE = "trainer_state.json"
_SCRATCH = ".paceline-saving"
_OLDEST = (4, 57)
"""Earlier ones count the batches of a resumed epoch wrongly."""
_NOT_STATE = (
    *counters.ATTRIBUTES,
    *("state", "control", "model_wrapped", "deepspeed", "callback_handler", "optimizer"),
    *("lr_scheduler", "_memory_tracker", "_eval_dataloaders", "_initial_global_step"),
    *("_initial_num_input_tokens_seen", "_loggers_initialized", "push_in_progress", "_trial"),
)
_NO_SETTINGS = ("local_rank", "seed", "data_seed", "overwrite_output_dir", "resume_from_checkpoint")
_REPORTERS = ("transformers.integrations", "transformers.utils", "_paceline")


def train(
    worker: WorkerHandle, real: Callable[..., Any], trainer: Any, *args: Any, **kw: Any
) -> Any:
    """In place of the trainer's `_inner_training_loop`, which `real` is."""
    if not trainer_loop.spans_the_workers(worker, trainer.args.world_size):
        return real(trainer, *args, **kw)
    with contextlib.ExitStack() as stack:
        loop = _TrainerLoop(worker, trainer, stack)
        kw["resume_from_checkpoint"] = folder = loop.choose_a_folder(
            kw.get("resume_from_checkpoint")
        )
        if args and loop.training.start.checkpoint and trainer.args.auto_find_batch_size:
            args = (min(_read_state(folder).train_batch_size or args[0], args[0]), *args[1:])
        with loop.training.running():
            return real(trainer, *args, **kw)


def _read_state(folder: str | None) -> Any:
    return _module.TrainerState.load_from_json(f"{folder}/{_STATE_FILE}")


def _is_too_old() -> bool:
    version = re.findall("[0-9]+", sys.modules["transformers"].__version__)
    return tuple(map(int, version[:2])) < _OLDEST


def _unsupported_reason(trainer: Any, arrays: TorchArrays) -> str:
    """Why snapshots cannot cover this trainer. Empty if they can."""
    if trainer.args.auto_find_batch_size:
        return "auto_find_batch_size may change the batches"
    if trainer.args.device.type not in ("cpu", "cuda"):
        return "they cover only CPUs and CUDA"
    return trainer_loop.unsupported_reason(arrays)


class _TrainerLoop:
    def __init__(self, worker: WorkerHandle, trainer: Any, stack: contextlib.ExitStack) -> None:
        self._trainer, self._stack = trainer, stack
        self.arrays = TorchArrays(
            lambda: models.with_its_shards(trainer.model, trainer.model_wrapped),
            lambda: [trainer.optimizer],
        )
        self.ranks = TorchRanks()
        self._cursor = DataCursor(loads_ahead=True)
        self._counters = Counters(trainer)
        self._scaler = Others(lambda: {"scaler": trainer.accelerator.scaler})
        self._data = OwnPart("data", self._place, self._go_to)
        self._schedule: Schedule | None = None
        self._parts: TorchParts | None = None
        self._stub = stack.enter_context(contextlib.ExitStack())
        self._loader: Any = None
        self._epoch = self._shift = 0
        self._position: data_cursor.Position | None = None
        self._is_cut_anew = False
        """The rest of this epoch is not cut into steps as the trainer would cut it."""
        self._given: Iterator[Any] | None = None
        """The trainer's own iterator of this epoch."""
        self._batches: Iterator[Any] = iter(())
        self.training = Training(worker, self)

    def describe(self) -> Description:
        """The optimiser does not exist yet, unless the script has made it."""
        trainer, args = self._trainer, self._trainer.args
        shapes = models.shapes(self.arrays.model)
        own = next(iter(self.arrays.optimizers), None)
        shapes["the optimiser"] = str(args.optim) if own is None else type(own).__name__
        trained = sum(parameter.requires_grad for parameter in trainer.model.parameters())
        shapes["the number of trained parameters"] = str(trained)
        settings = [
            (name, value)
            for name, value in sorted(vars(args).items())
            if isinstance(value, (int, float, enum.Enum))
            and name[0] != "_"
            and name not in _NO_SETTINGS
        ]
        data = data_identity.of(trainer.train_dataset)
        seed = args.seed, args.data_seed
        return Description(
            shapes, self.arrays.first_weights(), data, seed, settings, args.output_dir
        )

    def parts(self) -> list[Part]:
        assert self._parts
        return [*self._parts.all(), self._counters, self._scaler, self._data]

    def is_replicated(self) -> bool:
        wrapped = self._trainer.model_wrapped
        return models.is_replicated(wrapped) and self.arrays.sharding.is_replicated

    def upgrade(self, saved: Captured) -> State:
        own, found = saved.own, self.training.start.snapshot
        assert found
        position = self._cursor.upgraded(own["data"], found.header.world_size)
        return {
            **model_parts.split(self.arrays.model, {**saved.weights, **own["buffers"]}),
            **optimizer_parts.upgraded([saved.replicated], [own["scheduler"]]),
            Counters.name: Captured(own=own),
            Others.name: Captured(own={"scaler": own["scaler"]}),
            self._data.name: Captured(own={"epoch": own["epoch"], "cursor": position}),
        }

    def choose_a_folder(self, asked_for: str | None) -> str | None:
        """For the trainer's `resume_from_checkpoint`."""
        trainer, training = self._trainer, self.training
        named = (
            NamedCheckpoint(_read_state(asked_for).global_step, str(asked_for))
            if asked_for
            else None
        )
        if trainer.args.save_strategy != "no":
            own_folder.take(trainer.args.output_dir, training.worker, self.ranks)
        start = training.resume(named, self)
        if _is_too_old():
            training.turn_off("they need transformers 4.57 or later")
        else:
            self._replace("get_batch_samples", self._fetch)
        callback = _Callback(self)
        trainer.callback_handler.callbacks.insert(0, callback)
        self._stack.callback(trainer.callback_handler.remove_callback, callback)
        self._replace("set_initial_training_values", self._plan)
        self._replace("_finalize_training", self._finalize)
        self._replace("_load_optimizer_and_scheduler", self._load)
        self._stack.enter_context(replaced(_module, "deepspeed_load_checkpoint", self._load))
        if start.snapshot:
            self._replace("_load_rng_state", _do_nothing)
            self._replace("_evaluate", self._evaluate)
        if start.snapshot and not start.checkpoint:
            for name in ("_load_from_checkpoint", "_load_scaler"):
                self._replace(name, _do_nothing)
            self._stub.enter_context(first_broadcast.skipped(lambda: trainer.model, self.ranks))
            return training.starting.folder
        if start.checkpoint and not start.is_the_scripts:
            self._replace("_load_from_checkpoint", self._load_weights)
            if not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled):  # those load it later
                trainer._load_from_checkpoint(start.checkpoint)
        return asked_for if start.is_the_scripts else start.checkpoint or None

    def begin(self) -> None:
        """Before the script's own `on_train_begin`."""
        trainer, training = self._trainer, self.training
        self._stub.close()
        if reason := _unsupported_reason(trainer, self.arrays):
            training.turn_off(f"{reason}. A restart goes on from the trainer's own checkpoint")
        self._parts = parts = TorchParts(self.arrays, self._fresh_schedule(), self._scope())
        training.variables = parts.changes.variables()
        if training.start.snapshot:
            parts.restore_the_model_early(training)
            training.restore([self._counters])
        elif training.has_changed_settings:
            parts.schedule.impose(training.restoring())
        training.begin(trainer.state.global_step)
        if training.series.is_on:
            for limit in data_cursor.limits(self._torch_loaders()):
                training.worker.note(limit)

    def stepped(self) -> None:
        self.training.reached(self._trainer.state.global_step)

    def saved(self) -> None:
        trainer, step = self._trainer, self._trainer.state.global_step
        if not trainer.args.save_only_model:
            folder = trainer._get_output_dir(getattr(trainer, "_trial", None))
            self.training.saved(step, os.path.join(folder, f"checkpoint-{step}"))

    def let_go_of_sigterm(self) -> bool:
        return False

    def save(self) -> str:
        """Beside the others only once it is whole, since the time for a stop may run out."""
        trainer, trial = self._trainer, getattr(self._trainer, "_trial", None)
        name, folder = f"checkpoint-{trainer.state.global_step}", trainer._get_output_dir(trial)
        path, scratch = os.path.join(folder, name), os.path.join(folder, _SCRATCH)
        is_the_nodes_first = self.training.worker.local_rank == 0
        if is_the_nodes_first:
            shutil.rmtree(scratch, ignore_errors=True)
        if any(self.ranks.gather(os.path.exists(path))):
            path += f"-{self.ranks.gather(os.urandom(2).hex())[0]}"
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(trainer, "_get_output_dir", lambda *_, **__: scratch))
            for setting in ("save_only_model", "push_to_hub"):
                stack.callback(setattr, trainer.args, setting, getattr(trainer.args, setting))
                setattr(trainer.args, setting, False)
            trainer._save_checkpoint(trainer.model_wrapped, trial)
        self.ranks.gather(None)
        if is_the_nodes_first:
            with contextlib.suppress(FileNotFoundError):  # another node shares the folder
                os.rename(os.path.join(scratch, name), path)
            shutil.rmtree(scratch, ignore_errors=True)
        self.ranks.gather(None)
        return path

    def _replace(self, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(replaced(self._trainer, name, wrapper))

    def _scope(self) -> Scope:
        trainer = self._trainer
        callbacks = [
            callback
            for callback in trainer.callback_handler.callbacks
            if not type(callback).__module__.startswith(_REPORTERS)
            and not kinds.is_a_service(type(callback))
            and not models.is_a(callback, "ProgressCallback")
        ]
        roots = {"trainer": trainer, "args": trainer.args, **trainer_loop.by_class(callbacks)}
        foreign = {
            name: getattr(trainer, name) for name in ("state", "control", "callback_handler")
        }
        foreign.update(self._cursor.roots(), dataset=trainer.train_dataset)
        foreign.update(scaler=trainer.accelerator.scaler, wrapped_optimizer=trainer.optimizer)
        if trainer.optimizer in self.arrays.optimizers:
            del foreign["wrapped_optimizer"]
        return Scope(roots, foreign, {id(trainer): _NOT_STATE})

    def _torch_loaders(self) -> list[Any]:
        """A dispatcher loads on rank 0 alone, so its indices cannot be skipped rank by rank."""
        loader = getattr(self._loader, "base_dataloader", self._loader)
        if type(self._loader).__name__ == "DataLoaderDispatcher":
            return [_Dispatched(loader)]
        return [loader]

    def _fresh_schedule(self) -> Schedule:
        trainer = self._trainer
        if self._schedule is None:
            self._schedule = Schedule(
                lambda: self.arrays.optimizers, lambda: [trainer.lr_scheduler]
            )
        return self._schedule

    def _load(self, real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """In place of the trainer's ways to load an optimiser."""
        self._fresh_schedule()
        if self._parts:  # training is over, and it loads its best model
            real(*args, **kwargs)
        elif self.training.start.checkpoint or not self.training.start.snapshot:
            self._load_weights(real, *args, **kwargs)

    def _load_weights(self, real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.training.loading():
            real(*args, **kwargs)

    def _plan(self, real: Callable[..., Any], args: Any, loader: Any, *more: Any) -> Any:
        """In place of `set_initial_training_values`."""
        values, start = list(real(args, loader, *more)), self.training.start
        lengths = epochs.Lengths(values[0], values[1], values[-1])
        self._loader = loader
        self._cursor.use(self._torch_loaders(), self.ranks.size)
        if start.snapshot:
            is_sharded = self._trainer.is_fsdp_enabled or self._trainer.is_deepspeed_enabled
            saved = self.training.saved_state(looks=is_sharded)
            with self.training.loading():
                plan = self._plan_the_rest(lengths, saved[self._data.name].own)
            lengths = plan.lengths
            self._tell_the_trainer(plan.told_step)
        if start.source and not start.is_the_scripts and start.step >= lengths.max_steps:
            lengths = lengths._replace(epochs=0)  # or it would take one step more
        values[0], values[-1] = lengths.epochs, lengths.max_steps
        return tuple(values)

    def _plan_the_rest(self, lengths: epochs.Lengths, saved: Any) -> epochs.EpochPlan:
        args, cursor, cut = self._trainer.args, self._cursor, self._cut()
        position = cursor.on_this_grid(saved["cursor"])
        if args.ignore_data_skip and not data_cursor.is_indexed(self._torch_loaders()):
            self.training.void_the_witness()
            position = {**position, "batches": 0, "offset": 0}
        done, left = position["batches"], None
        if _module.has_length(self._loader):
            left = cursor.batches_left(position, len(self._loader))
            done = len(self._loader) - left
        is_cut_alike = saved.get("cut", cut) == cut and position["grid"] == saved["cursor"]["grid"]
        plan = epochs.plan(
            lengths,
            epochs.Place(self.training.start.step, saved["epoch"], done, left),
            args.gradient_accumulation_steps,
            saved.get("shift", 0) if is_cut_alike else None,
            is_by_epochs=args.max_steps < 0,
        )
        if not is_cut_alike:
            self.training.worker.note(
                "a step has another number of samples now, and the epoch goes on after those done"
            )
        if plan.epoch > saved["epoch"]:
            position = {**position, "batches": 0, "offset": 0, "at_start": position["now"]}
        self._is_cut_anew = bool(position["offset"] or done % args.gradient_accumulation_steps)
        self._position, self._epoch, self._shift = position, plan.epoch, plan.shift
        return plan

    def _cut(self) -> tuple[int, int | None]:
        length = len(self._loader) if _module.has_length(self._loader) else None
        return self._trainer.args.gradient_accumulation_steps, length

    def _tell_the_trainer(self, step: int) -> None:
        """Through a file with no name, which no kill can leave behind."""
        trainer = self._trainer
        exportable = [x for x in trainer.callback_handler.callbacks if hasattr(x, "from_state")]
        state = _module.TrainerState(
            global_step=step,
            train_batch_size=trainer._train_batch_size,
            stateful_callbacks=[*exportable, trainer.control],
            **{name: getattr(trainer.args, name) for name in counters.PERIODS},
        )
        file = self._stub.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        path = f"/proc/self/fd/{file.fileno()}"
        state.save_to_json(path)
        self._stub.callback(setattr, _module, "TRAINER_STATE_NAME", _module.TRAINER_STATE_NAME)
        _module.TRAINER_STATE_NAME = path  # joined to any folder, it stays what it is

    def _fetch(
        self, real: Callable[..., Any], given: Iterator[Any], count: int, *args: Any, **kw: Any
    ) -> Any:
        """In place of `get_batch_samples`."""
        if given is not self._given:  # accelerate's is a generator, and has done nothing yet
            self._start_the_epoch(given)
        if self._is_cut_anew:
            count = self._trainer.args.gradient_accumulation_steps
        self.training.between_steps(
            self._trainer.state.global_step, self._cursor.knows_its_position
        )
        return real(self._batches, count, *args, **kw)

    def _start_the_epoch(self, given: Iterator[Any]) -> None:
        training, is_the_first, self._given = self.training, self._given is None, given
        assert self._parts
        if is_the_first and training.start.snapshot:
            self._parts.restore(training, [self._counters, self._scaler], self._data)
        else:
            skipped = self._own_skipping() if is_the_first else 0
            self._epoch += not is_the_first
            self._is_cut_anew = False
            self._cursor.before_start(skipped)
            self._batches = self._counted(given)
        if is_the_first:
            training.check()

    def _own_skipping(self) -> int:
        """The batches that the trainer passes over by itself, after a checkpoint alone."""
        args, step = self._trainer.args, self._trainer.state.global_step
        accumulated, length = self._cut()
        if step and length is not None:
            self._epoch, step = divmod(step, max(-(-length // accumulated), 1))
            self._set_the_epoch()
        return 0 if args.ignore_data_skip else int(step * accumulated)

    def _set_the_epoch(self) -> None:
        inner: Any = getattr(getattr(self._loader, "batch_sampler", None), "batch_sampler", None)
        for holder in (self._loader, inner):
            if hasattr(holder, "set_epoch"):
                holder.set_epoch(self._epoch)

    def _place(self) -> dict[str, Any]:
        position = self._cursor.position()
        return {"epoch": self._epoch, "cursor": position, "cut": self._cut(), "shift": self._shift}

    def _go_to(self, saved: Any, how: Restoring) -> None:
        assert self._position

        def start() -> Iterator[Any]:
            self._set_the_epoch()
            return iter(self._loader)  # type: ignore[no-any-return]

        self._batches = self._counted(self._cursor.go_to(self._position, start, how.is_own))

    def _counted(self, batches: Iterator[Any]) -> Iterator[Any]:
        state, training = self._trainer.state, self.training
        while True:
            coming = state.global_step + 1
            may_be_saved = coming % max(int(state.save_steps or 0), 1) == 0
            self._cursor.before_fetch(may_be_saved or training.may_be_due_after(coming))
            try:
                batch = next(batches)
            except StopIteration:
                return
            self.arrays.steps.note_batch(batch, self._cursor.samples_of_the_batch())
            training.divergence.note_batch(self._cursor.indices.copy)
            yield batch

    def _evaluate(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """That of `eval_on_start` is behind it, and would count against early stopping again."""
        is_at_the_start = self._given is None and self._trainer.args.eval_on_start
        return {} if is_at_the_start else real(*args, **kwargs)

    def _finalize(self, real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._counters.average_over_all_attempts()
        return real(*args, **kwargs)


class _Dispatched:
    """What a dispatcher's loader holds, in a form that nobody takes for a loader with indices."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self.sampler, self.batch_size = loader.sampler, loader.batch_size


def _do_nothing(*_: object, **__: object) -> None:
    pass


class _Callback(_module.TrainerCallback):  # type: ignore[misc]
    def __init__(self, loop: _TrainerLoop) -> None:
        self._loop = loop

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._loop.begin()

    def on_step_end(self, *_: object, **__: object) -> None:
        self._loop.stepped()

    def on_save(self, *_: object, **__: object) -> None:
        self._loop.saved()
