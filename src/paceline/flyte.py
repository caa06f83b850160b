"""A Flyte task type: `@task(task_config=Distributed(nodes="2:4", procs=2))`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from paceline.agent import platforms
from paceline.api.calling import ElsewhereError, call_as
from paceline.api.jobs import Job, JobFailedError
from paceline.backends.base import Placement
from paceline.job.errors import UsageError, missing_extra
from paceline.job.values import NodeRange

try:
    from flyteidl.plugins.kubeflow import pytorch_pb2
    from flytekit import FlyteContextManager, PythonFunctionTask
    from flytekit.core.base_task import IgnoreOutputs
    from flytekit.exceptions.user import FlyteRecoverableException
    from flytekit.extend import TaskPlugins
    from google.protobuf.json_format import MessageToDict
except ImportError:
    raise ImportError(missing_extra("flyte")) from None

__all__ = ["Distributed"]


@dataclass(frozen=True, kw_only=True)
class Distributed:
    """The fields are options of `paceline run`. Image and resources are the task's own."""

    nodes: int | str = 1
    procs: int | str = "auto"
    framework: str | None = None
    max_restarts: int | str = 0
    hang_timeout: float | str | None = None
    grace: float | str | None = None
    node_timeout: float | str | None = None
    join_timeout: float | str | None = None
    cold: bool = False

    def __post_init__(self) -> None:
        self._job()

    def _job(self) -> Job:
        return Job(["task"], **self._options())

    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class _Task(PythonFunctionTask):  # type: ignore[misc]
    def __init__(self, task_config: Distributed, task_function: Any, **options: Any) -> None:
        self._spec = task_config._job()._spec
        options["shared_memory"] = options.get("shared_memory") or True  # for the data loaders
        kind = {"task_type": "pytorch" if self._spec.nodes.max > 1 else "python-task"}
        super().__init__(task_config, task_function, task_type_version=1, **kind, **options)

    def get_custom(self, settings: object) -> dict[str, Any] | None:
        least, most = self._spec.nodes
        if most == 1:
            return None
        task = pytorch_pb2.DistributedPyTorchTrainingTask()
        task.worker_replicas.replicas = most if least < most else most - 1
        if least < most:
            elastic = task.elastic_config
            elastic.rdzv_backend, elastic.min_replicas, elastic.max_replicas = "c10d", least, most
            elastic.nproc_per_node = 1 if self._spec.procs == "auto" else self._spec.procs
            elastic.max_restarts = self._spec.platform_restarts
        else:
            task.master_replicas.replicas = 1
        return dict(MessageToDict(task))

    def execute(self, **inputs: Any) -> Any:
        state = FlyteContextManager.current_context().execution_state
        in_a_pod = state is not None and not state.is_local_execution()
        placement = _placement(self._spec.nodes) if in_a_pod else None
        options = {"name": self.name[-200:], **self.task_config._options()}
        body = functools.partial(_run, self.task_function)
        try:
            return call_as(placement, body, [inputs], options)
        except ElsewhereError:
            raise IgnoreOutputs from None
        except JobFailedError as error:
            cause = error.cause
            least, most = self._spec.nodes
            if cause is None and placement and least < most and placement.node_rank:
                raise IgnoreOutputs from None  # this pod was displaced, and the job goes on
            if cause is None or (
                cause["kind"] in ("node-lost", "preempted")
                or cause["message"].startswith(FlyteRecoverableException.__name__)
            ):
                raise FlyteRecoverableException(str(error)) from error
            raise


def _run(function: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    try:
        return function(**inputs)
    except FlyteRecoverableException as error:
        if type(error) is FlyteRecoverableException:
            raise
        # Other nodes learn only the class's name, and must judge it alike.
        raise FlyteRecoverableException(f"{type(error).__name__}: {error}") from error


def _placement(nodes: NodeRange) -> Placement | None:
    if nodes.max == 1:
        return None
    site = platforms.locate("kubeflow", os.environ)
    if site is None:
        raise UsageError("this pod knows no peers. Enable the pytorch plug-in in Flyte's back end.")
    job = os.environ.get("FLYTE_INTERNAL_EXECUTION_ID", "flyte")
    coordinates = None if site.node_rank is None else site.node_rank == 0
    return Placement(job, site.host, site.port, coordinates, site.node_rank)


TaskPlugins.register_pythontask_plugin(Distributed, _Task)
