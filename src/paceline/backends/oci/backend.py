"""Creates the job and its runs, and follows them as one."""

from __future__ import annotations

import contextlib
import copy
import os
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from functools import cached_property
from typing import TYPE_CHECKING, Any

from paceline.agent.formats import events
from paceline.agent.platforms.oci import FIRST_NODE
from paceline.backends.base import Finding, Plan, PlanContext, Request
from paceline.backends.cloud import Cloud
from paceline.backends.mirror import Mirror
from paceline.backends.oci.client import OciClient, OciRefusedError
from paceline.backends.platform_log import events_in
from paceline.backends.remote import Observation, UnreachableError
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

_FINAL = ("SUCCEEDED", "FAILED", "CANCELED", "DELETED")
_SHUTDOWN_TIME = 20.0  # for the nodes of a job that has ended to exit by themselves
_CANCELLING = _SETTLING = 60.0
_OVERLAP = 300.0
_WINDOW = 13 * 86400.0
_PAGE = 1000
_GROUP_UNKNOWN = "the log group cannot be looked up, so it is taken to be in the job's compartment"
_CLASSIC = "If multi-node jobs are not open to you, add -o mode=classic."
_REMEDIES = {401: "Sign in again.", 404: "Check the OCIDs, and the policies in docs/oci.md."}


class Oci(Cloud):
    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.oci.request import plan

        return plan(job, context)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        client = self._client
        with self._advising():
            client.call(
                client.jobs.list_jobs, self.handle["compartment"], display_name=self.handle["name"]
            )
        yield Finding("ok", "access", "you are signed in, and may list the compartment's jobs")
        if not self._log_compartment(plan):
            yield Finding("warning", "logs", _GROUP_UNKNOWN, "Ask for `inspect log-groups`.")

    def create(self, plan: Plan) -> None:
        from paceline.backends.oci.request import ARTIFACT

        client, (body, first, *others) = self._client, plan.requests
        if "config" in (settings := self.handle["sign_in"]):
            settings["config"] = os.path.abspath(os.path.expanduser(settings["config"]))
        if not (compartment := self._log_compartment(plan)):
            self.platform_log.warn(_GROUP_UNKNOWN)
        self.update_handle(sent=time.time(), log_compartment=compartment)
        with self._advising():
            token = {"opc_retry_token": f"{self.handle['name']}-job"}
            self.update_handle(job=client.call(client.jobs.create_job, body, **token).data.id)
            name = {"content_disposition": f"attachment; filename={ARTIFACT}"}
            with _unless(409):  # the first try arrived, and its reply did not
                client.call(
                    client.jobs.create_job_artifact, self.handle["job"], plan.payload, **name
                )
            self._start(first)
            address = self._await_the_first_node() if others else None
            for run in copy.deepcopy(others) if address else ():
                run["jobConfigurationOverrideDetails"]["environmentVariables"][FIRST_NODE] = address
                self._start(run)
        self.platform_log.note(f"OCI job {self.handle['job']}")

    def observe(self) -> Observation:
        try:
            self._runs = runs = [self._get(id) for id in self.handle.get("runs", [])]
        except OciRefusedError as error:
            if error.status != 404 or not self._is_forgotten():
                raise
            return Observation("failed", "OCI no longer knows the job's runs")
        states = [run.lifecycle_state for run in runs]
        live = sum(state not in _FINAL for state in states)
        lost = [run for run in runs if run.lifecycle_state in _FINAL[1:]]
        too_few = len(runs) - len(lost) < self.handle["nodes"][0] and len(runs) > 1
        if live and (states[0] in _FINAL or (lost and too_few)):
            # The others would wait for it, on paid machines.
            self.update_handle(blamed=self.handle.get("blamed") or (lost or runs)[0].id)
            ended = (lost or runs)[0].time_finished
            if not ended or time.time() > ended.timestamp() + _SHUTDOWN_TIME:
                self._cancel([run.id for run in runs if run.lifecycle_state not in _FINAL])
        ends = [run.time_finished for run in runs if run.time_started and run.time_finished]
        seen = self.settled(self._meaning(live), max(ends).timestamp() if ends else None)
        is_over = seen.state not in ("pending", "running") and seen.has_all_logs
        if is_over and self.handle.get("has_secrets") and "job" in self.handle:
            with contextlib.suppress(UnreachableError):  # `paceline rm` tries again
                self._delete(self.handle["job"])  # OCI cannot delete the artifact alone
                self.update_handle(deleted=True)
        return seen

    def messages(self) -> Iterator[tuple[str, str]]:
        place = Mirror(self.folder, "logging")
        with place.held(wait=True):
            now = time.time()
            for run in self._runs:
                if run.log_details:
                    since = place.cursor.get(run.id, run.time_accepted.timestamp()) - _OVERLAP
                    yield from self._search(run, since, now + _OVERLAP)
                    place.cursor[run.id] = now
            place.append([])

    def cancel(self) -> None:
        if not self.folder.over.exists():
            self._cancel(self.handle.get("runs", []))

    def discard(self) -> None:
        """By listing, since the reply that named a job or a run may have been lost."""
        if "sent" not in self.handle or self.handle.get("deleted"):
            return
        client, compartment = self._client, self.handle["compartment"]
        jobs = [self.handle["job"]] if "job" in self.handle else []
        with _unless(401, 404):
            listing = client.pages(
                client.jobs.list_jobs, compartment, display_name=self.handle["name"]
            )
            jobs = jobs or [job.id for page in listing for job in page]
        self.cancel()
        for job in jobs:
            self._delete(job)

    def _delete(self, job: str) -> None:
        """With its artifact, which holds the secrets. That needs all its runs to have ended."""
        client, deadline = self._client, time.monotonic() + _CANCELLING
        while True:
            pages = client.pages(client.jobs.list_job_runs, self.handle["compartment"], job_id=job)
            live = [run for page in pages for run in page if run.lifecycle_state not in _FINAL]
            self._cancel([run.id for run in live if run.lifecycle_state != "CANCELING"])
            try:
                with _unless(404):
                    client.call(client.jobs.delete_job, job, delete_related_job_runs=True)
                return
            except OciRefusedError as error:
                if error.status != 409 or time.monotonic() > deadline:
                    raise
            time.sleep(self.shortest_pause * 2)

    @cached_property
    def _client(self) -> OciClient:
        return OciClient(self.handle["sign_in"])

    @contextlib.contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except OciRefusedError as error:
            remedy = _REMEDIES.get(error.status, "Check the -o settings and your limits.")
            might_help = self.handle["multi_node"] and error.status in (400, 403, 404)
            if might_help:
                remedy = f"{remedy} {_CLASSIC}"
            raise UsageError(str(error), remedy=remedy) from None

    def _log_compartment(self, plan: Plan) -> str:
        """Empty if we may not know."""
        group = plan.requests[0]["jobLogConfigurationDetails"]["logGroupId"]
        with self._advising(), _unless(403, 404):
            return self._client.compartment_of(group)
        return ""

    def _start(self, run: Request) -> None:
        client, made = self._client, self.handle.get("runs", [])
        token = {"opc_retry_token": f"{self.handle['name']}-run-{len(made)}"}
        answer = client.call(
            client.jobs.create_job_run, {**run, "jobId": self.handle["job"]}, **token
        )
        self.update_handle(runs=[*made, answer.data.id])

    def _await_the_first_node(self) -> str | None:
        """None if it ended first, which the follower will tell of."""
        deadline = time.monotonic() + self.handle["join_timeout"]
        while self.observe().state in ("pending", "running"):
            for path in self.folder.path.glob("node-*.events"):
                for event in events_in(path):
                    if isinstance(event, events.FirstNodeAddress):
                        return f"{','.join(event.addresses)}:{event.port}"
            if time.monotonic() > deadline:
                raise UsageError(
                    "the first node gave no address within --join-timeout.",
                    remedy="Raise that, and check that the job may write to -o log_group.",
                )
            time.sleep(self.shortest_pause)
        return None

    def _get(self, id: str) -> Any:
        try:
            return self._client.call(self._client.jobs.get_job_run, id).data
        except OciRefusedError as error:
            if error.status == 401:  # a session's token lasts an hour; read its file again
                del self._client
            raise

    def _is_forgotten(self) -> bool:
        """A 404 also stands for missing rights, or for a run that is only a moment old."""
        client, handle = self._client, self.handle
        pages = client.pages(client.jobs.list_job_runs, handle["compartment"], job_id=handle["job"])
        is_listed = any(run.lifecycle_state not in _FINAL for page in pages for run in page)
        return not is_listed and time.time() > handle["sent"] + _SETTLING

    def _cancel(self, ids: list[str]) -> None:
        for id in ids:
            with _unless(404, 409):  # it has ended meanwhile
                self._client.call(self._client.jobs.cancel_job_run, id)

    def _meaning(self, live: int) -> Observation:
        runs = self._runs
        if live:
            usual = (*_FINAL, "ACCEPTED", "IN_PROGRESS", "CANCELING")
            if odd := [run for run in runs if run.lifecycle_state not in usual]:
                return Observation("running", f"OCI's state is {_words(odd[0])}")
            waiting = [run for run in runs if run.lifecycle_state == "ACCEPTED"]
            state = "pending" if len(waiting) == len(runs) else "running"
            return Observation(state, _words(waiting[0]) if waiting else "")
        if not runs:
            return Observation("failed", "its submission was cut short")
        decisive = next((run for run in runs if run.id == self.handle.get("blamed")), runs[0])
        if decisive.lifecycle_state == "SUCCEEDED":
            return Observation("succeeded")
        state = "failed" if decisive.lifecycle_state == "FAILED" else "stopped"
        return Observation(state, f"OCI's run {decisive.display_name} is {_words(decisive)}")

    def _search(self, run: Any, start: float, end: float) -> Iterator[tuple[str, str]]:
        logs, client = run.log_details, self._client
        compartment = self.handle.get("log_compartment") or self.handle["compartment"]
        scope = f"{compartment}/{logs.log_group_id}/{logs.log_id}"
        query = f"SEARCH \"{scope}\" | WHERE source = '*{run.id}' | SORT BY datetime ASC"
        body = {"timeStart": _stamp(start), "timeEnd": _stamp(end), "searchQuery": query}
        can_be_split = end - start > 0.004  # its times are whole milliseconds
        if end - start <= _WINDOW:
            try:
                for page in client.pages(client.logs.search_logs, body, limit=_PAGE):
                    for result in (results := page.results or ()):
                        content = result.data["logContent"]
                        yield content["id"], str(content["data"].get("message", ""))
                # Oracle's own library does not count on a next page after a full one.
                if len(results) < _PAGE or not can_be_split:
                    return
            except OciRefusedError as error:
                if "too large" not in str(error) or not can_be_split:
                    raise
        middle = (start + end) / 2
        yield from self._search(run, start, middle)
        yield from self._search(run, middle, end)


def _words(run: Any) -> str:
    state = run.lifecycle_state.replace("UNKNOWN_ENUM_VALUE", "one that this SDK does not know")
    return f"{state}: {run.lifecycle_details}" if run.lifecycle_details else str(state)


def _stamp(moment: float) -> str:
    text = datetime.fromtimestamp(moment, timezone.utc).isoformat(timespec="milliseconds")
    return text.replace("+00:00", "Z")


@contextlib.contextmanager
def _unless(*statuses: int) -> Iterator[None]:
    try:
        yield
    except OciRefusedError as error:
        if error.status not in statuses:
            raise
