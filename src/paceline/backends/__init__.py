"""Where a job runs. Private."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from paceline.backends.base import Backend
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError

_GROUP = "paceline.backends"
_KUBERNETES = "paceline.backends.kubernetes.backend:Kubernetes"
_BUILT_IN = {
    "local": "paceline.backends.local:Local",
    "ssh": "paceline.backends.ssh.backend:Ssh",
    "slurm": "paceline.backends.slurm.backend:Slurm",
    "kubernetes": _KUBERNETES,
    "kubeflow": _KUBERNETES,
    "oci": "paceline.backends.oci.backend:Oci",
    "sagemaker": "paceline.backends.sagemaker.backend:SageMaker",
    "sagemaker-local": "paceline.backends.sagemaker.local:SageMakerLocal",
}


def _all() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {**{p.name: p.value for p in entry_points(group=_GROUP)}, **_BUILT_IN}


class _Names:
    """Looking for other packages' back ends is slow, so it is done only for an unknown name."""

    def __contains__(self, name: object) -> bool:
        return name in _BUILT_IN or name in _all()

    def __iter__(self) -> Iterator[str]:
        return iter(_all())

    def __len__(self) -> int:
        return len(_all())


NAMES = _Names()


def open_backend(name: str, folder: RunFolder) -> Backend:
    """The back end of the run that is kept in `folder`."""
    if name not in _BUILT_IN:
        return _open_another_packages(name, folder)
    module, _, attribute = _BUILT_IN[name].partition(":")
    backend: Backend = getattr(importlib.import_module(module), attribute)(folder)
    return backend


def _open_another_packages(name: str, folder: RunFolder) -> Backend:
    from importlib.metadata import EntryPoint

    from paceline.backends.scheduler.backend import SchedulerBackend
    from paceline.backends.scheduler.interface import Scheduler

    place = _all()[name]
    try:
        found = EntryPoint(name, place, _GROUP).load()
        if isinstance(found, type) and issubclass(found, Scheduler):
            return SchedulerBackend(folder, name, found())
        backend: Backend = found(folder)
    except (ImportError, AttributeError, TypeError) as error:
        problem = f"the back end {name} ({place}) cannot be loaded: {error}."
        raise UsageError(problem, remedy="Fix or reinstall its package.") from None
    return backend
