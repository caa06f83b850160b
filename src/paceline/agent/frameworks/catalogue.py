"""The frameworks by name."""

from __future__ import annotations

from importlib import import_module

from . import Framework

NAMES = ("torch", "jax", "tensorflow", "horovod", "mpi")

REMEDIES = {
    "torch": "pip install torch",
    "jax": "pip install jax",
    "tensorflow": "pip install tensorflow",
    "horovod": "HOROVOD_WITH_GLOO=1 pip install --no-build-isolation horovod",
    "mpi4py": "pip install mpi4py",
}
"""By the module that is missing."""


def load(name: str) -> Framework:
    framework: Framework = import_module(f"{__package__}.{name}").FRAMEWORK
    return framework


def missing(module: str, python: str) -> str:
    return f"{module} is not installed for {python}. Install it there: {REMEDIES[module]}"
