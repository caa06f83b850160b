"""MLflow. Both its functions and `MlflowClient` go through the client that is wrapped here."""

from __future__ import annotations

import contextlib
import inspect
import sys
import time
from typing import Any, Callable

from ..interface import Runner
from ..wrapping import wrap
from .journal import Journal
from .runs import TrackerRun, TrackerRuns

NAME = "MLflow"

_STATES = {"failed": "FAILED", "stopped": "KILLED"}
_BATCH = 1000


def attach(runner: Runner, module: Any) -> None:
    owner = getattr(module, "TrackingServiceClient", None)
    adapter = _Adapter(runner.tracker_runs)
    for name in ("create_run", "log_batch", "log_metric", "log_param", "set_terminated"):
        if hasattr(owner, name):
            wrap(owner, adapter.by_names(getattr(owner, name), getattr(adapter, name)), name)


class _Adapter:
    """Each method gets the real one, the client, and the other arguments by their names."""

    def __init__(self, runs: TrackerRuns) -> None:
        self._runs = runs
        self._params: dict[str, dict[str, str]] = {}
        """Of the runs that are continued, as they were."""
        self._others: set[str] = set()
        """Runs that had ended before the script first wrote to them."""

    def by_names(self, function: Any, method: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        def call(real: Callable[..., Any], client: Any, *args: Any, **kw: Any) -> Any:
            if not self._runs.is_the_script:
                return real(client, *args, **kw)
            _, *given = signature.bind(client, *args, **kw).arguments.items()
            return method(real, client, dict(given))

        return call

    def create_run(self, real: Callable[..., Any], client: Any, given: dict[str, Any]) -> Any:
        place = client.tracking_uri, str(given["experiment_id"])
        found = None
        if id := self._runs.to_continue(NAME, place):
            with contextlib.suppress(Exception):  # it may have been removed
                if client.get_run(id).info.lifecycle_stage == "active":
                    client.update_run(id, status="RUNNING")
                    found = client.get_run(id)
        found = found or real(client, **given)
        self._open(client, found, is_the_scripts=True)
        return found

    def log_batch(self, real: Callable[..., Any], client: Any, given: dict[str, Any]) -> Any:
        id = given["run_id"]
        metrics = list(given.get("metrics", ()))
        if self._is_repeated(client, id, [(x.key, x.value, x.timestamp, x.step) for x in metrics]):
            metrics = []
        params = [x for x in given.get("params", ()) if self._is_new(client, id, x.key, x.value)]
        result = real(client, **{**given, "metrics": metrics, "params": params})
        return _nothing(given) if result is None else result

    def log_metric(self, real: Callable[..., Any], client: Any, given: dict[str, Any]) -> Any:
        at = given.get("timestamp") or int(time.time() * 1000)
        metric = given["key"], given["value"], at, given.get("step") or 0
        is_repeated = self._is_repeated(client, given["run_id"], [metric])
        return _nothing(given) if is_repeated else real(client, **{**given, "timestamp": at})

    def log_param(self, real: Callable[..., Any], client: Any, given: dict[str, Any]) -> Any:
        if self._is_new(client, given["run_id"], given["key"], str(given["value"])):
            return real(client, **given)
        return _nothing(given) or given["value"]

    def set_terminated(self, real: Callable[..., Any], client: Any, given: dict[str, Any]) -> Any:
        result = real(client, **given)
        if run := self._runs.get(NAME, given["run_id"]):
            self._runs.ended(run)
        return result

    def _open(self, client: Any, found: Any, is_the_scripts: bool) -> None:
        """Another's run, such as a sweep's, is not ended with the job."""
        info = found.info
        run = self._runs.open(NAME, info.run_id, (client.tracking_uri, str(info.experiment_id)))
        if is_the_scripts:
            self._runs.tell_the_agent(run, {"uri": client.tracking_uri}, "MLFLOW_", "DATABRICKS_")
        if run.is_continued:
            self._params[info.run_id] = dict(found.data.params)
            with contextlib.suppress(Exception):  # no figure is worth the training
                _send_again(client.store, run.journal, found)

    def _run(self, client: Any, id: str) -> TrackerRun | None:
        """One whose id the user has given is first seen when the script writes to it."""
        if not (self._runs.get(NAME, id) or id in self._others):
            self._others.add(id)
            with contextlib.suppress(Exception):  # the script's own call will say what is wrong
                found = client.get_run(id)
                if found.info.status == "RUNNING" or self._runs.was_open(NAME, id):
                    active = sys.modules["mlflow"].active_run()
                    self._open(client, found, bool(active) and active.info.run_id == id)
        return self._runs.get(NAME, id)

    def _is_repeated(self, client: Any, id: str, metrics: list[tuple[Any, ...]]) -> bool:
        if not (metrics and (run := self._run(client, id))):
            return False
        position = run.position(str(key) for key, *_ in metrics)
        if run.is_repeated(position):
            return True
        with contextlib.suppress(Exception):  # likewise
            run.journal.add(
                position, [[str(k), float(x), int(t), int(s)] for k, x, t, s in metrics]
            )
        return False

    def _is_new(self, client: Any, id: str, key: str, value: str) -> bool:
        """MLflow refuses another value for a parameter, as of a folder named after the time."""
        self._run(client, id)
        earlier = self._params.get(id, {}).get(key)
        if earlier not in (None, value):
            with contextlib.suppress(Exception):
                client.set_tag(id, f"paceline.changed.{key}", value)
        return earlier is None


def _nothing(given: dict[str, Any]) -> Any:
    """What a call returns that has nothing to wait for."""
    if given.get("synchronous", True):
        return None
    from mlflow.utils.async_logging.run_operations import RunOperations

    return RunOperations([])


def _send_again(store: Any, journal: Journal, found: Any) -> None:
    """The server tells of each metric only the latest, which is the one of the highest step."""
    from mlflow.entities import Metric

    latest = {x.key: (x.step, x.timestamp) for x in found.data._metric_objs}
    lost = [
        Metric(key, value, at, step)
        for entry in journal.entries
        for key, value, at, step in entry
        if key not in latest or (step, at) > latest[key]
    ]
    for start in range(0, len(lost), _BATCH):
        store.log_batch(found.info.run_id, lost[start : start + _BATCH], [], [])


def end(journal: Journal, settings: dict[str, Any], state: str) -> None:
    from mlflow import MlflowClient

    client, id = MlflowClient(settings["uri"]), journal.owner.id
    try:
        _send_again(client._tracking_client.store, journal, client.get_run(id))
    finally:
        client.set_terminated(id, _STATES[state])
