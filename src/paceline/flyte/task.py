"""The task's own process: it runs one node of the job, and tells Flyte how that ended."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from flytekit import FlyteContextManager, PythonFunctionTask
from flytekit.core.base_task import IgnoreOutputs
from flytekit.exceptions.user import FlyteRecoverableException
from flytekit.tools.module_loader import add_sys_path

from paceline.agent.formats.reports import FailureKind
from paceline.api.calling import ElsewhereError, call_as, say
from paceline.api.jobs import JobFailedError
from paceline.backends.base import Placement
from paceline.flyte import pods, request, worker
from paceline.flyte.config import Distributed
from paceline.flyte.home import Home

_NOT_THE_TASKS_FAULT = (
    FailureKind.NODE_LOST.value,
    FailureKind.PREEMPTED.value,
    FailureKind.HARDWARE.value,
)


class DistributedTask(PythonFunctionTask):  # type: ignore[misc]
    def __init__(self, task_config: Distributed, task_function: Any, **options: Any) -> None:
        self._spec = task_config._job()._spec
        template = options.get("pod_template")
        if "grace" in task_config._options():  # the default is that of Kubernetes too
            options["pod_template"] = request.with_grace(template, self._spec.grace)
        # For the data loaders. Flyte refuses a task that mounts it twice.
        if options.get("shared_memory") is None and not request.mounts_shared_memory(template):
            options["shared_memory"] = True
        kind = {"task_type": "pytorch" if self._spec.nodes.max > 1 else "python-task"}
        super().__init__(task_config, task_function, task_type_version=1, **kind, **options)

    def get_custom(self, settings: object) -> dict[str, Any] | None:
        return request.pytorch_job(self._spec) if self._spec.nodes.max > 1 else None

    def execute(self, **inputs: Any) -> Any:
        state = FlyteContextManager.current_context().execution_state
        if state is None or state.is_local_execution():
            return self._call(None, inputs)
        # A handler of the task's module is meant for the workers, and might exit with 0 here.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._spec.nodes.max == 1:
            return self._call(None, inputs)
        place = pods.placement()
        if place.coordinates:
            return self._as_the_first_pod(place, inputs)
        return self._as_another_pod(place, inputs)

    def _as_the_first_pod(self, place: Placement, inputs: dict[str, Any]) -> Any:
        pod = pods.FirstPod(place)
        try:
            result = self._call(place, inputs)
        except Exception:  # not after a signal, when flytekit stores nothing
            pod.promise_to_report()
            raise
        pod.promise_to_report()
        return result

    def _as_another_pod(self, place: Placement, inputs: dict[str, Any]) -> Any:
        try:
            return self._call(place, inputs)
        except (IgnoreOutputs, JobFailedError, FlyteRecoverableException):
            # Also after a failure: this node may have been dropped from a job that goes on.
            say(f"waiting for {place.host} to store the task's result")
            if pods.outlast_the_first_pod(place, self._spec.node_timeout):
                raise IgnoreOutputs from None
            raise

    def _call(self, place: Placement | None, inputs: dict[str, Any]) -> Any:
        options = {"name": self.name[-200:], "python": sys.executable}
        options |= self.task_config._options()
        home = Home.of(self)
        # `pyflyte run` has the module's folder on the path only while it imports it.
        path = add_sys_path(home.root) if home else contextlib.nullcontext()
        with path, tempfile.TemporaryDirectory(prefix="paceline-") as folder:
            result_file = Path(folder, "result")
            context = worker.TaskContext.current()
            body = functools.partial(worker.run, self.task_function, home, context, result_file)
            try:
                has_a_result = call_as(place, body, [inputs], options)
            except ElsewhereError:
                has_a_result = False
            except JobFailedError as error:
                if _is_recoverable(error):
                    raise FlyteRecoverableException(str(error)) from error
                raise
            if not has_a_result:
                raise IgnoreOutputs
            return worker.take_result(result_file)


def _is_recoverable(error: JobFailedError) -> bool:
    cause = error.cause
    if cause is None or cause["kind"] in _NOT_THE_TASKS_FAULT:
        return True
    return bool(cause["message"].startswith(FlyteRecoverableException.__name__))
