"""Which module's import attaches which adapter. An adapter is loaded only then.

Adapters change only private names, since warm start takes a changed public one for the script's own
monkey patch. Where such a name is missing, they do without.
"""

from __future__ import annotations

import sys
from importlib import import_module

from .interface import Runner

TRAINERS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}
ADAPTERS = {
    "torch": "torch.hooks",
    "deepspeed.runtime.engine": "deepspeed",
    "jax": "jax",
    "horovod.common.basics": "horovod",
    "mpi4py.MPI": "mpi4py",
    "tensorflow.python.distribute.collective_all_reduce_strategy": "tensorflow",
    **TRAINERS,
}


def attach(runner: Runner, module: str) -> None:
    import_module(f".{ADAPTERS[module]}", __package__).attach(runner, sys.modules[module])
