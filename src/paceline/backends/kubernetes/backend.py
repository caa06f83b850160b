"""Applies the manifests, and follows the job."""

from __future__ import annotations

import base64
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from paceline.agent.formats.commands import PASSED_ON, Command
from paceline.agent.formats.revision import FILE_NAME, Revision
from paceline.backends import retrying, revising
from paceline.backends.base import Finding, Plan, PlanContext
from paceline.backends.kubernetes import diagnosis, kueue, refusals, remade_pods, rights
from paceline.backends.kubernetes.api import Api, ApiRefusedError, is_a_break
from paceline.backends.kubernetes.gangs import GANGS
from paceline.backends.kubernetes.kinds import (
    KINDS,
    RUN_LABEL,
    JobKind,
    Manifest,
    avoiding,
    node_index,
)
from paceline.backends.kubernetes.pod_logs import LogSource, PodLogs
from paceline.backends.remote import Observation, Remote, UnreachableError
from paceline.backends.run_folder import RunFolder
from paceline.job.errors import UsageError

if TYPE_CHECKING:
    from paceline.job.spec import Job

_APPEND = "import sys; open('/paceline/work/control', 'a').write(sys.argv[1] + '\\n')"
_REVISE = f"""\
import os, sys
os.chdir("/paceline/work")
with open("revision.partial", "w") as file:
    file.write(sys.stdin.readline())
os.replace(file.name, "{FILE_NAME}")
open("control", "a").write("{Command.REVISE.line}\\n")
"""
_REVISION_LIMIT = 1000 << 10  # a Secret holds 1 MiB
_PAUSES = (0.5, 1.0)
_LOOKS_FOR_LOGS = 3
_NO_OPERATOR = 10.0
_TIME_TO_END = 20.0


class Kubernetes(Remote):
    shortest_pause, longest_pause = 0.5, 3.0  # a short-lived pod must be seen to be followed

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._looks_for_logs = 0
        self._known_pods: set[str] | None = None

    def resolve_defaults(self, job: Job, context: PlanContext) -> Job:
        from paceline.backends.kubernetes import manifests

        if job.on == "kubernetes" and "gang" not in job.option:
            return job
        manifests.check(job, context)
        wanted = manifests.candidates(job, context)
        api = Api(job.option.get("context"), None)
        gang = GANGS.get(job.option.get("gang", ""))
        if gang and not _serves(api, gang.api_version, "PodGroup"):
            problem = f"the cluster serves no PodGroup of {gang.api_version}."
            raise UsageError(problem, remedy=f"Install {gang.title}, or drop -o gang.")
        if job.on == "kubernetes":
            return job
        kinds = {name: kind for name, kind in KINDS.items() if name != "job"}
        served = [name for name, x in kinds.items() if _serves(api, x.api_version, x.name)]
        if not (usable := [name for name in wanted if name in served]):
            remedy = "Install Kubeflow's trainer, or use --on kubernetes."
            if served:
                remedy = f"It has {', '.join(served)}: choose with -o kind, or use --on kubernetes."
            raise UsageError(f"the cluster serves no {KINDS[wanted[0]].name}.", remedy=remedy)
        return replace(job, option={**job.option, "kind": usable[0]})

    def plan(self, job: Job, context: PlanContext) -> Plan:
        from paceline.backends.kubernetes.manifests import plan

        return plan(job, context)

    def try_out(self, plan: Plan) -> Iterator[Finding]:
        api, main = self._api, plan.requests[0]
        version = (api.get("/version") or {}).get("gitVersion", "")
        yield Finding("ok", "access", f"Kubernetes {version} at {api.server}")
        yield (allowed := rights.finding(api, plan.requests))
        if allowed.state != "problem":
            self._apply(main, dryRun="All")
            yield Finding("ok", "admission", f"the server would take this {main['kind']}")

    def create(self, plan: Plan) -> None:
        api = self._api
        api.get("/version")  # with no answer to this, nothing can have been made
        self.update_handle(context=api.context, namespace=api.namespace, server=api.server)
        main, *owned = plan.requests
        made = self._apply(main)
        self.update_handle(made=time.time())
        for manifest in owned:
            self._apply(_owned_by(made, manifest))
        text = f"{main['kind']} {self.handle['name']} in the namespace {api.namespace}"
        self.platform_log.note(text)

    def observe(self) -> Observation:
        main = self._api.get(self._path)
        pods, abandoned = self._pods_and_abandoned()
        has_all_logs = self._copy_logs(pods)
        self._report_memory(pods)
        running = sum(diagnosis.is_running(pod, self._kind.container) for pod in pods)
        ended, verdict = self._ending(main, pods, running), self.platform_log.verdict
        if verdict and not ended and self._has_a_new_first_pod(pods, verdict.time):
            if not has_all_logs:
                return Observation("running")  # the pods would take them along
            self._logs.finish()
            self.cancel()  # the Job waits for that pod, which would begin the training anew
            return Observation(verdict.state)
        if ended and not running:
            seen = self._close(ended, has_all_logs)
            if main and seen.state != "running":
                self._delete_the_secrets(main, pods, has_all_logs)
            return seen
        if ended or verdict or main is None:
            return Observation("running")
        self._move_dropped_pods(pods)
        state = "running" if running else "pending"
        if abandoned:
            return Observation(state, diagnosis.dead_machine(abandoned[0]))
        return Observation(state, self._obstacle(main, pods, running >= self.handle["nodes"][0]))

    def send_command(self, command: Command) -> None:
        # Any pod passes it on to the coordinator, except a signal for its own workers.
        if not self._tell(command, range(100_000), most=None if command.signal in PASSED_ON else 1):
            raise UsageError("no pod is running.", remedy="See: paceline status")

    def send_revision(self, revision: Revision) -> None:
        """A Secret is for later pods. To reach those that run, it would take a minute."""
        text, name = revision.encode().decode(), self.handle["name"]
        if len(text) > _REVISION_LIMIT:
            biggest = max(revision.files, key=lambda file: len(file.packed), default=None)
            what = biggest.name.removeprefix("code/") if biggest else "the arguments"
            raise UsageError(
                f"the changes are over the 1 MiB of a Secret, compressed. The biggest: {what}.",
                remedy="Name it in .pacelineignore, or stop the run first.",
            )
        revising.keep(revision, self.folder)
        metadata = {"name": f"{name}-revision", "labels": {RUN_LABEL: name}}
        stored = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata}
        if main := self._api.get(self._path):
            data = {FILE_NAME: base64.b64encode(text.encode()).decode()}
            self._apply(_owned_by(main, {**stored, "data": data}))
        container, command = self._kind.container, [self.handle["python"], "-I", "-c", _REVISE]
        pods = [x["metadata"]["name"] for x in self._pods() if diagnosis.is_running(x, container)]
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda pod: self._api.execute(pod, container, command, text), pods))

    def stop(self, at_once: bool = False) -> None:
        super().stop(at_once)
        self.discard()

    def cancel(self) -> None:
        self._api.delete(self._path, propagationPolicy="Background")

    def discard(self) -> None:
        """The garbage collector would do it too, but in its own time."""
        if "server" not in self.handle or self.handle.get("discarded"):
            return
        api, name = self._api, self.handle["name"]
        try:
            self.cancel()
        except ApiRefusedError:
            if "made" in self.handle:
                raise
            return
        with contextlib.suppress(ApiRefusedError):
            for kind in ("pod", "secret"):
                api.delete(api.path("v1", kind), labelSelector=f"{RUN_LABEL}={name}")
            api.delete(api.path("v1", "service", name))
            if gang := GANGS.get(self.handle.get("gang") or ""):
                api.delete(api.path(gang.api_version, "PodGroup", name))
        deadline = time.monotonic() + self.handle["grace"] + 30
        while self._pods() and time.monotonic() < deadline:
            self.active()
            time.sleep(0.2)
        self.update_handle(discarded=True)

    def resize(self, nodes: int) -> None:
        assert self._kind.resized
        if main := self._api.get(self._path):
            kueue.check_resizable(main)
        with contextlib.suppress(UsageError):  # without it, their end reads as a preemption
            self._tell(Command.RETIRING, range(nodes, 100_000))
        self._api.patch(self._path, {"spec": self._kind.resized(nodes)})

    @cached_property
    def _api(self) -> Api:
        api = Api(self.handle["context"], self.handle["namespace"])
        if api.server != self.handle.get("server", api.server):
            problem = f"this run is on {self.handle['server']}, not {api.server}"
            raise UnreachableError(f"{problem}.", remedy="Set KUBECONFIG as it was.")
        return api

    @cached_property
    def _logs(self) -> PodLogs:
        return PodLogs(self._api, self.folder, self._kind.container)

    @property
    def _kind(self) -> JobKind:
        return KINDS[self.handle["kind"]]

    @property
    def _path(self) -> str:
        return self._api.path(self._kind.api_version, self._kind.name, self.handle["name"])

    def _apply(self, manifest: Manifest, **query: str) -> Manifest:
        try:
            return retrying.call(lambda: self._api.apply(manifest, **query), _PAUSES, is_a_break)
        except ApiRefusedError as error:
            if error.status in (429, 502, 503, 504):
                raise
            remedy = refusals.remedy(manifest["kind"], error.status, str(error))
            raise UsageError(str(error), remedy=remedy) from None

    def _pods(self) -> list[Manifest]:
        return self._pods_and_abandoned()[0]

    def _pods_and_abandoned(self) -> tuple[list[Manifest], list[Manifest]]:
        pods = self._api.items("pod", labelSelector=f"{RUN_LABEL}={self.handle['name']}")
        pods.sort(key=lambda pod: pod["metadata"]["creationTimestamp"])
        now = self._api.now()
        abandoned = [pod for pod in pods if diagnosis.is_abandoned(pod, now)]
        return [pod for pod in pods if pod not in abandoned], abandoned

    def _events(self, *selectors: str) -> list[Manifest]:
        """Of the job and its pods, for all field selectors or none. We can do without the right."""
        try:
            found = [x for y in selectors for x in self._api.items("event", fieldSelector=y)]
        except ApiRefusedError:
            return []
        name = self.handle["name"]
        return [x for x in found if x["involvedObject"].get("name", "").startswith(name)]

    def _copy_logs(self, pods: list[Manifest]) -> bool:
        """Return whether we have all that the containers that ended wrote."""
        unread = self._logs.update([x for pod in pods for x in self._sources(pod)], self.following)
        for error in unread.values():
            if isinstance(error, ApiRefusedError) and error.status == 403:
                self.platform_log.warn(str(error), key="logs")
        return not any(source.ended for source in unread)

    def _ending(
        self, main: Manifest | None, pods: list[Manifest], running: int
    ) -> Observation | None:
        container, verdict = self._kind.container, self.platform_log.verdict
        if main is None:
            vars(self).pop("handle")  # another process may have given up on it
            if "given_up" in self.handle:
                return Observation(**self.handle["given_up"])
            if time.time() > self.handle.get("made", 0) + 7 * 86400:
                text = f"the {self._kind.name} is gone, and its end is unknown"
                return Observation("failed", text)
            return Observation("stopped", f"the {self._kind.name} was deleted")
        if ended := diagnosis.ending(main, pods, container):
            return ended
        is_remade = self.handle["kind"] in remade_pods.KINDS
        if verdict and not running:
            # A TrainJob's pods would only say so again, and operator 1.7 never fails a job.
            failed = is_remade and any(diagnosis.has_failed_for_good(x, container) for x in pods)
            if failed or self.handle["kind"] == "trainjob":
                return Observation(verdict.state)
        if is_remade and not verdict and (ended := self._reason_to_give_up(pods, running)):
            self.update_handle(given_up=ended._asdict())
            self.cancel()
        return ended

    def _reason_to_give_up(self, pods: list[Manifest], running: int) -> Observation | None:
        if "given_up" in self.handle:  # and the job could not be deleted
            return Observation(**self.handle["given_up"])
        known, self._known_pods = self._known_pods, {pod["metadata"]["uid"] for pod in pods}
        selectors = []  # a list of events is costly to the server
        if known != self._known_pods or running < len(pods):
            selectors.append(f"involvedObject.name={self.handle['name']}")
        if selectors and not running:
            selectors += ["reason=Failed", "reason=Started"]
        events = self._events(*selectors)
        if failure := remade_pods.start_error(pods, events, self._kind.container):
            return failure
        out_of_memory = len(self.handle.get("out_of_memory", []))
        kills = max(remade_pods.kills(events), out_of_memory)
        if kills <= self.handle.get("most_kills", kills):
            return None
        text = f"the pods of the {self._kind.name} were killed {kills} times"
        if out_of_memory:
            return Observation("failed", f"{text}. They ran out of memory", "out-of-memory")
        return Observation("failed", f"{text}. The usual cause is too little --memory")

    def _close(self, ended: Observation, has_all_logs: bool) -> Observation:
        self._looks_for_logs += 1
        if self.following and not has_all_logs and self._looks_for_logs < _LOOKS_FOR_LOGS:
            return Observation("running")  # whoever follows the run wants its last lines now
        self._logs.finish()
        return ended._replace(has_all_logs=has_all_logs)

    def _delete_the_secrets(self, main: Manifest, pods: list[Manifest], has_all_logs: bool) -> None:
        api, selector = self._api, f"{RUN_LABEL}={self.handle['name']}"
        with contextlib.suppress(UnreachableError):  # they then go with the job
            if diagnosis.ending(main, pods, self._kind.container):
                api.delete(api.path("v1", "secret"), labelSelector=selector)
            elif has_all_logs:
                self.cancel()  # its operator may yet make pods, which would wait for them for ever

    def _index(self, pod: Manifest) -> int:
        least, most = self.handle["nodes"]
        return node_index(pod, has_master=self.handle["kind"] == "pytorchjob" and least == most)

    def _sources(self, pod: Manifest) -> list[LogSource]:
        metadata, status = pod["metadata"], diagnosis.container_status(pod, self._kind.container)
        born = "".join(filter(str.isdigit, metadata["creationTimestamp"]))
        base = f"node-{born}-{self._index(pod)}-{metadata['uid'][:8]}"
        life, state = status.get("restartCount", 0), status.get("state", {})
        found = []
        if "terminated" in status.get("lastState", {}):
            # While it waits to be started again, the life that ended is still the current one.
            last = life - ("waiting" not in state)
            found.append(LogSource(f"{base}-{last}", metadata["name"], True, last < life))
        if state and "waiting" not in state:
            found.append(LogSource(f"{base}-{life}", metadata["name"], "terminated" in state))
        return found

    def _has_a_new_first_pod(self, pods: list[Manifest], ended_at: float) -> bool:
        """One that has missed the job's end, since another had taken over."""
        if (
            time.time() < ended_at + _TIME_TO_END
            or self.handle["nodes"][0] == self.handle["nodes"][1]
        ):
            return False
        container = self._kind.container
        return not any(diagnosis.is_running(x, container) for x in pods if self._index(x))

    def _move_dropped_pods(self, pods: list[Manifest]) -> None:
        """A Job's pod template cannot be changed, so there such a pod stays, and does nothing."""
        machines = self.platform_log.dropped
        stuck = [
            x for x in pods if x["metadata"]["name"] in machines.get(x["spec"].get("nodeName"), ())
        ]
        if self.handle["kind"] != "pytorchjob" or not stuck:
            return
        with contextlib.suppress(ApiRefusedError):
            self._api.patch(self._path, {"spec": avoiding(stuck[0], sorted(machines))})
            for pod in stuck:
                selector = f"metadata.name={pod['metadata']['name']}"
                self._api.delete(self._api.path("v1", "pod"), fieldSelector=selector)

    def _report_memory(self, pods: list[Manifest]) -> None:
        """With cgroup v2, the kernel kills the agent along with the worker."""
        for pod in pods:
            for end in diagnosis.deaths(pod, self._kind.container):
                if end.get("reason") == "OOMKilled" and end["exitCode"] == 137:
                    text = f"pod {pod['metadata']['name']} ran out of memory. Raise --memory"
                    key, known = end.get("containerID", text), self.handle.get("out_of_memory", [])
                    self.report("out-of-memory", text, key)
                    if key not in known:
                        self.update_handle(out_of_memory=[*known, key])

    def _obstacle(self, main: Manifest, pods: list[Manifest], enough: bool) -> str:
        if (found := diagnosis.obstacle(main, pods)) or enough:
            return found
        found = diagnosis.complaint(self._events("type=Warning"))
        untouched = not (found or pods or main.get("status"))
        if untouched and time.time() > self.handle.get("made", 0) + _NO_OPERATOR:
            return f"no controller has taken up the {self._kind.name}. Is its operator running?"
        return found

    def _tell(self, command: Command, indices: range, most: int | None = None) -> bool:
        container = self._kind.container
        pods = [pod for pod in self._pods() if diagnosis.is_running(pod, container)]
        pods.sort(key=diagnosis.is_ready, reverse=True)
        names = [pod["metadata"]["name"] for pod in pods if self._index(pod) in indices][:most]
        for name in names:
            self._api.execute(
                name, container, [self.handle["python"], "-I", "-c", _APPEND, command.line]
            )
        return bool(names)


def _owned_by(main: Manifest, manifest: Manifest) -> Manifest:
    owner = {key: main[key] for key in ("apiVersion", "kind")}
    owner |= {key: main["metadata"][key] for key in ("name", "uid")}
    return {**manifest, "metadata": {**manifest["metadata"], "ownerReferences": [owner]}}


def _serves(api: Api, api_version: str, kind: str) -> bool:
    resources = (api.get(f"/apis/{api_version}") or {}).get("resources", [])
    return any(resource["kind"] == kind for resource in resources)
