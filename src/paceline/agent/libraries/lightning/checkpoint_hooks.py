"""What Lightning itself would save, less the model and the optimisers, as a part of a snapshot.

It goes back in through Lightning's own restore, so modules and callbacks see it as any checkpoint.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from ...state.interface import Captured, Restoring
from ..torch import models
from ..torch.leaves import TorchLeaves
from ..wrapping import replaced

_LIVE = "a tensor of the model"
_HELD_ELSEWHERE = (
    "optimizer_states",
    "lr_schedulers",
    "hyper_parameters",
    "datamodule_hyper_parameters",
)


class CheckpointHooks:
    name = "lightning"
    is_in_checkpoints = False

    def __init__(self, trainer: Any, with_loaders: bool) -> None:
        self._trainer = trainer
        self._connector = trainer._checkpoint_connector
        self._with_loaders = with_loaders

    def capture(self) -> Captured:
        trainer, connector = self._trainer, self._connector
        live = self._live_state() if self._has_hooks() else {}
        stand_ins = [
            (connector, "_get_loops_state_dict", {"fit_loop": self._loop_state()}),
            (connector, "_get_lightning_module_state_dict", dict(live)),
            (trainer.strategy, "optimizer_state", {}),  # some strategies gather it
        ]
        with contextlib.ExitStack() as stack:
            for owner, name, result in stand_ins:
                stack.enter_context(replaced(owner, name, lambda *_, result=result: result))
            checkpoint = connector.dump_checkpoint(weights_only=False)
        for name in _HELD_ELSEWHERE:
            checkpoint.pop(name, None)
        address = TorchLeaves().address
        names = {address(x) or id(x): name for name, x in live.items() if hasattr(x, "shape")}

        def without_the_model(value: Any) -> Any:
            if isinstance(value, dict) and type(value).__name__ in ("dict", "OrderedDict"):
                return type(value)((key, without_the_model(x)) for key, x in value.items())
            name = names.get(address(value) or id(value))
            return value if name is None else (_LIVE, name)

        loggers = [
            (type(x).__name__, _root_of(x), getattr(x, "_version", None)) for x in trainer.loggers
        ]
        return Captured(own={**without_the_model(checkpoint), "paceline_loggers": loggers})

    def restore(self, saved: Captured, how: Restoring) -> None:
        trainer, connector = self._trainer, self._connector
        live = self._live_state() if self._has_hooks() else {}

        def with_the_model(value: Any) -> Any:
            if isinstance(value, dict) and type(value).__name__ in ("dict", "OrderedDict"):
                return type(value)((key, with_the_model(x)) for key, x in value.items())
            is_live = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
            return live.get(value[1]) if is_live and value[0] == _LIVE else value

        checkpoint = with_the_model(saved.own)
        checkpoint["state_dict"] = checkpoint.get("state_dict") or live
        self._return_to_the_folders(checkpoint)
        connector._loaded_checkpoint = checkpoint
        with replaced(trainer.strategy, "load_model_state_dict", lambda *_, **__: None):
            connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector.restore_loops()
        connector._loaded_checkpoint = {}

    def _loop_state(self) -> Any:
        loop = self._trainer.fit_loop
        if self._with_loaders:
            return loop.state_dict()
        with replaced(loop._combined_loader, "_state_dicts", lambda _: []):
            return loop.state_dict()

    def _live_state(self) -> dict[str, Any]:
        model = self._trainer.lightning_module
        is_gathered = any(map(models.is_fsdp_1, model.modules()))
        return {} if is_gathered else dict(model.state_dict(keep_vars=True))

    def _has_hooks(self) -> bool:
        """Only then is the model's `state_dict` needed, which is slow to make."""
        owners = (self._trainer.lightning_module, *self._trainer.callbacks)
        hooks = (getattr(x, f"on_{way}_checkpoint") for x in owners for way in ("save", "load"))
        bases = ("Callback.", "CheckpointHooks.")
        return not all(getattr(hook, "__qualname__", "").startswith(bases) for hook in hooks)

    def _return_to_the_folders(self, checkpoint: dict[str, Any]) -> None:
        """Each attempt's logger takes a new version, so `ModelCheckpoint` forgets its best."""
        trainer, moved = self._trainer, {}
        for logger, (kind, root, version) in zip(
            trainer.loggers, checkpoint.get("paceline_loggers", ())
        ):
            is_counted = hasattr(logger, "_get_next_version") and isinstance(version, int)
            if is_counted and (kind, root) == (type(logger).__name__, _root_of(logger)):
                is_its_own_choice = logger.version >= logger._get_next_version() - 1
                if (
                    isinstance(logger.version, int)
                    and logger.version > version
                    and is_its_own_choice
                ):
                    before = logger.log_dir
                    _reopen(logger, version, trainer.is_global_zero)
                    moved[os.path.realpath(before)] = os.path.realpath(logger.log_dir)
        moved = trainer.strategy.broadcast(moved)
        for callback in trainer.checkpoint_callbacks:
            stored = checkpoint.get("callbacks", {}).get(callback.state_key)
            if not (stored and getattr(callback, "dirpath", None)):
                continue
            parent, name = os.path.split(os.path.realpath(callback.dirpath))
            if parent in moved:
                is_the_old = os.path.realpath(stored["dirpath"]) == os.path.join(
                    moved[parent], name
                )
                callback.dirpath = (
                    stored["dirpath"] if is_the_old else os.path.join(moved[parent], name)
                )
            stored["dirpath"] = callback.dirpath


def _root_of(logger: Any) -> str:
    return str(getattr(logger, "root_dir", ""))


def _reopen(logger: Any, version: int, writes: bool) -> None:
    """Go on in that version's folder, and remove what the logger has put into the new one."""
    unneeded = logger.log_dir
    if writes and hasattr(logger._experiment, "close"):
        logger._experiment.close()
    if writes and hasattr(logger._experiment, "metrics_file_path"):
        _continue_the_table(logger._experiment, os.path.join(logger.root_dir, f"version_{version}"))
    else:
        logger._experiment = None
    logger._version = version
    with contextlib.suppress(OSError):
        for name in os.listdir(unneeded) if writes else ():
            is_in_the_old = os.path.isfile(os.path.join(logger.log_dir, name))
            if "tfevents" in name or (name == "hparams.yaml" and is_in_the_old):
                os.remove(os.path.join(unneeded, name))
        if writes:
            os.rmdir(unneeded)


def _continue_the_table(writer: Any, folder: str) -> None:
    """A new CSV writer would delete the rows of the earlier attempts."""
    writer.log_dir = folder
    writer.metrics_file_path = os.path.join(folder, writer.NAME_METRICS_FILE)
    with contextlib.suppress(OSError), open(writer.metrics_file_path, encoding="utf-8") as file:
        writer.metrics_keys = sorted(filter(None, file.readline().strip().split(",")))
