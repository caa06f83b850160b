"""Which module's import attaches which adapter. An adapter is loaded only then.

A file of this package is attached once the script has imported the library of its name. Only those
that must wait for another module are listed.

Adapters change only private names, since warm start takes a changed public one for the script's own
monkey patch. Where such a name is missing, they do without.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

from .interface import Runner

TRAINERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}
_LISTED = {
    "torch": "torch.hooks",
    "deepspeed.runtime.engine": "deepspeed",
    "horovod.common.basics": "horovod",
    "mpi4py.MPI": "mpi4py",
    "tensorflow.python.distribute.collective_all_reduce_strategy": "tensorflow",
    "mlflow.tracking._tracking_service.client": "trackers.mlflow",
    "tensorboard.summary.writer.event_file_writer": "trackers.tensorboard",
    "wandb.sdk.wandb_init": "trackers.wandb",
    **TRAINERS,
}
_NO_ADAPTERS = {"__init__", "catalogue", "interface", "logged_values", "repeated_steps", "wrapping"}
_FILES = {name[:-3] for name in os.listdir(os.path.dirname(__file__)) if name.endswith(".py")}
ADAPTERS = _LISTED | {name: name for name in sorted(_FILES - _NO_ADAPTERS - {*_LISTED.values()})}


def attach(runner: Runner, module: str) -> None:
    import_module(f".{ADAPTERS[module]}", __package__).attach(runner, sys.modules[module])
