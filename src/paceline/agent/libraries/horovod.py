"""Horovod."""

from __future__ import annotations

from typing import Any, Callable

from .interface import Runner, started_for_another
from .wrapping import wrap


def attach(runner: Runner, module: Any) -> None:
    def init(real: Callable[..., Any], basics: Any, *args: Any, **kwargs: Any) -> Any:
        if runner.framework == "horovod" and not basics.gloo_built():
            raise RuntimeError(
                "this Horovod was built without Gloo. Build it with HOROVOD_WITH_GLOO=1, or use "
                "--framework mpi"
            )
        if runner.framework not in ("horovod", "mpi") and runner.size > 1:
            raise RuntimeError(started_for_another(runner, "Horovod", "horovod"))
        runner.meeting(False)
        result = real(basics, *args, **kwargs)
        runner.meeting(True)
        if basics.size() == 1 < runner.size and not any((*args, *kwargs.values())):
            raise RuntimeError(
                f"Horovod sees 1 of {runner.size} ranks. Leave its HOROVOD_* variables as they "
                "were given, or under MPI use the mpirun that it was built for"
            )
        return result

    wrap(getattr(module, "HorovodBasics", None), init)
