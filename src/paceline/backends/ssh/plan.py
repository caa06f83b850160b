"""What the hosts of a job are to be told."""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from paceline.agent.formats import codec, events
from paceline.agent.formats.agent_config import AgentConfig, PlatformConfig
from paceline.backends import planning, revising
from paceline.backends.base import Plan, PlanContext, Request
from paceline.backends.known_settings import SETTINGS
from paceline.backends.platform_log import events_in
from paceline.backends.run_folder import RunFolder
from paceline.backends.ssh import forwarding, meeting, session, site
from paceline.backends.ssh.on_host import installing, machine
from paceline.job import detection, values
from paceline.job.bundle import Bundle
from paceline.job.errors import UsageError
from paceline.job.hosts import Host
from paceline.job.spec import Job

_FIRST_PORT, _PORTS = 10_000, 9_900  # below those that a node picks for its framework


class SshPayload(NamedTuple):
    config: AgentConfig
    """For all nodes. `launcher` fills in what differs."""
    code: Bundle
    private: dict[str, str]


def plan(job: Job, context: PlanContext, folder: RunFolder) -> Plan:
    planning.check_options(job, context, SETTINGS["ssh"])
    remedy = "A job gets its hosts as they are. Drop it, or choose devices with --env and --procs."
    planning.refuse(job, context, ("image", "gpus", "cpus", "memory", "mount"), remedy)
    if job.output_dir:
        planning.refuse_a_url(job.output_dir, context.origins.get("output_dir", ""))
    place, warnings = site.of(job, context), []
    job = _with_its_size(job, context, place)
    if spare := place.hosts[job.nodes.max :]:
        names = ", ".join(host.name for host in spare[:5]) + ", ..." * bool(spare[5:])
        warnings.append(f"with --nodes {job.nodes}, these hosts are not used: {names}")
    hosts = place.hosts[: job.nodes.max]
    if ranks := _last_node_ranks(context, folder):
        hosts.sort(key=lambda host: ranks.get(host.name, job.nodes.max))
    if job.procs != "auto":
        hosts = [host._replace(procs=job.procs) for host in hosts]
    place = place._replace(hosts=hosts)
    code = planning.gather(job, context)
    config = _config(job, context, code)
    private = json.loads(planning.private_file(job, context))
    if context.placement and context.placement.hosts:
        private = {**forwarding.as_deepspeed_does(), **private}
    requests = [_request(place, host, config) for host in hosts]
    output_dir = job.output_dir or posixpath.join(place.folder, context.run_id, "outputs")
    facts = {**planning.facts(job), "site": codec.to_json(place), "output_dir": output_dir}
    facts |= revising.inherited(code, context, folder)
    payload = SshPayload(config, code, private)
    return Plan(requests, output_dir, "", warnings, facts, payload, digests=code.digests())


def _last_node_ranks(context: PlanContext, folder: RunFolder) -> dict[str, int]:
    """In the run that this one continues. After a take-over, another host has the newest files."""
    for id in reversed(context.continues):
        logged = (x for path in folder.of_run(id).files(".events") for x in events_in(path))
        if starts := [x for x in logged if isinstance(x, events.WorkersStarted) and x.name]:
            last = max(event.attempt for event in starts)
            return {x.name: x.node for x in starts if x.attempt == last}
    return {}


def _request(place: site.SshSettings, host: Host, config: AgentConfig) -> Request:
    """For a dry run."""
    ours = config._replace(name=host.name, procs=host.procs, env={**host.env, **config.env})
    return {"command": session.command_for(place, host.name), "config": ours.to_json()}


def resolve_defaults(job: Job, context: PlanContext) -> Job:
    place = site.of(job, context)
    job = _with_its_size(job, context, place)
    # The launcher that a front end stands in for runs the files that the hosts have.
    if context.placement and "code" not in context.origins and _is_on_every_host(job, place):
        return replace(job, code=None)
    return job


def _with_its_size(job: Job, context: PlanContext, place: site.SshSettings) -> Job:
    count = len(place.hosts)
    if "nodes" not in context.origins:
        return replace(job, nodes=values.node_range(count))
    if job.nodes.min > count:
        problem = f"the job needs {job.nodes.min} hosts, and the list has {count}."
        raise UsageError(
            problem, context.origins["nodes"], remedy="Name more hosts, or ask for fewer nodes."
        )
    return replace(job, nodes=job.nodes._replace(max=min(job.nodes.max, count)))


def _config(job: Job, context: PlanContext, code: Bundle) -> AgentConfig:
    platform = PlatformConfig(
        "ssh",
        code.workdir or "",
        private="",
        copies_files=True,
        expects_probes=True,
        is_on_users_hosts=True,
    )
    config = planning.config_for(job, context, detection.settle(job, job.env), None)._replace(
        platform_config=platform,
        command=code.command,
        python=None if job.no_python else "python3",
        port=_FIRST_PORT + int.from_bytes(context.run_id.encode(), "big") % _PORTS,
        cache_dir=f"../{installing.CACHE}/warm",
        allows_takeover=job.nodes.min < job.nodes.max and not context.attachment,
    )
    if given := context.placement:
        return config._replace(torchrun=given.torchrun, dialect=given.dialect)
    return config


def _is_on_every_host(job: Job, place: site.SshSettings) -> bool:
    path, digest = os.getcwd(), ""
    if os.path.isfile(job.command[0]):
        path = os.path.abspath(job.command[0])
        digest = hashlib.sha256(Path(path).read_bytes()).hexdigest()
    visits, answers = meeting.visits_to(place)[: job.nodes.max], []
    try:
        meeting.log_in(place, visits, [], job.nodes.min)
        meeting.on_each(
            visits, lambda x: answers.append(x.session.call(machine.holds, path, digest))
        )
    finally:
        meeting.close(visits)
    if len(answers) < job.nodes.min:
        raise meeting.failure(visits)
    return all(answers)
