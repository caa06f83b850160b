"""Examines this machine, or a target and on request its nodes."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline import backends
from paceline.agent.formats.events import Event
from paceline.agent.system import devices
from paceline.backends import local_checks
from paceline.backends.base import Finding, PlanContext
from paceline.backends.run_folder import RunFolder
from paceline.job import settings
from paceline.job.errors import UsageError
from paceline.job.files import nearest_existing
from paceline.job.load import load
from paceline.job.secrets import without_notices
from paceline.job.settings import Setting, Settings
from paceline.job.spec import Job
from paceline.runs import narration, store
from paceline.runs.doctor import examination, machine
from paceline.runs.narration import Narrator, Remark
from paceline.runs.run import Run
from paceline.runs.selection import Selection
from paceline.runs.submit import submit
from paceline.runs.views import lines

_PATIENCE = 120
_LITTLE_ROOM = 1 << 30
_TRIAL: dict[str, Any] = {"name": "doctor", "max_restarts": 0, "cold": True, "detach": False}
_TRIAL |= {"time": 300.0, "strategy": None, "compile": False, "show_ranks": None, "hold": None}


def visit(
    flags: Settings, file: Path | None, all_reduce: bool, tell: Callable[[Remark], None]
) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory(prefix="paceline-") as folder:
        script = shutil.copy(examination.__file__, folder)
        job, given = load({**flags, "command": Setting([script], "")}, file, backends.NAMES)
        # --setup may need the user's code, which is otherwise not worth sending.
        job = replace(without_notices(job), **_TRIAL, code=job.code if job.setup else None)
        context = PlanContext(store.new_id(), {}, settings.origins(given), attachment=Path(folder))
        backend = backends.open_backend(job.on, RunFolder(store.runs_folder() / context.run_id))
        found = [_store()]
        framework = "torch" if job.framework == "auto" else job.framework
        if backend.is_local:
            installed = _this_machine(job, context, found)
            framework = next(iter(installed), framework) if job.framework == "auto" else framework
        yield from found
        job = replace(job, framework=framework, command=(script, framework))
        for name in (name for name in job.secret if name not in job.secret_values):
            found.append(Finding("problem", "secrets", f"{name} is not set", "Export it first."))
            yield found[-1]
        if not (backend.is_local and any(finding.state == "problem" for finding in found)):
            for finding in backend.preflight(job, context._replace(dry=True)):
                found.append(finding)
                yield finding
        if all_reduce and any(finding.state == "problem" for finding in found):
            yield Finding("note", "all-reduce", "not tried", "Fix the problems above first.")
        elif all_reduce:
            yield from _all_reduce(job, context, tell)
        elif not backend.is_local:
            yield Finding("note", "nodes", "not examined", "Add --all-reduce to run a tiny job.")


def _store() -> Finding:
    folder = store.runs_folder()
    nearest = nearest_existing(folder)
    remedy = "Set PACELINE_HOME to a folder of yours."
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return Finding(
            "problem", "run store", f"{nearest} is not a folder that you can write to", remedy
        )
    free = shutil.disk_usage(nearest).free
    detail = f"{folder}, {free / (1 << 30):.1f} GiB free"
    if free < _LITTLE_ROOM:
        return Finding("warning", "run store", detail, "Free some space, or set PACELINE_HOME.")
    return Finding("ok", "run store", detail)


def _this_machine(job: Job, context: PlanContext, found: list[Finding]) -> list[str]:
    """Return the frameworks that it has."""
    env = {**os.environ, **job.env}
    try:
        python = local_checks.choose_python(job, context.origins.get("python", ""))
        local_checks.check_python(python, (), env, context.origins)
        command = [python, *job.command]
        done = subprocess.run(command, env=env, input=b"", capture_output=True, timeout=_PATIENCE)
    except UsageError as error:
        found.append(Finding.of("interpreter", error))
        return []
    except subprocess.TimeoutExpired:
        detail = f"{python} gave no answer in {_PATIENCE}s"
        found.append(Finding("problem", "interpreter", detail, "Check its disk, and the driver."))
        return []
    _, answered, answer = done.stdout.decode(errors="replace").rpartition(examination.MARK)
    if done.returncode or not answered:
        said = done.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        detail = f"{python} failed while it was examined: {said or 'it printed nothing'}"
        found.append(Finding("problem", "interpreter", detail, "Try: python -c 'import torch'"))
        return []
    facts = json.loads(answer.partition("\n")[0])
    found += machine.findings(facts, job.framework, devices.describe(devices.assumed(env)))
    return list(facts["frameworks"])


def _all_reduce(
    job: Job, context: PlanContext, tell: Callable[[Remark], None]
) -> Iterator[Finding]:
    has_devices = job.gpus or (job.on == "local" and devices.visible({**os.environ, **job.env}).ids)
    # Over SSH, only the hosts can tell how many nodes and devices there are.
    if job.nodes.max == 1 and job.procs == "auto" and not has_devices and job.on != "ssh":
        job = replace(job, procs=2)  # one rank alone would prove nothing
    try:
        run = submit(job, context, lambda text: None)  # its outputs are of no concern
    except UsageError as error:
        yield Finding.of("all-reduce", error)
        return
    try:
        narrator = Narrator()
        for item in run.records(follow=True, events_only=True):
            if isinstance(item, Event) and (remark := narrator.tell(item)) and remark.is_a_wait:
                tell(remark)
    except BaseException:
        run.remove()
        raise
    history = run.history()
    if not run.backend.is_local:
        yield from _nodes(run, job.framework, history.hardware)
    if history.state == "succeeded":
        who = f"{history.world_size} ranks on {narration.counted(history.nodes or 1, 'node')}"
        run.remove()
        yield Finding("ok", "all-reduce", f"{who} agree on a sum, through {job.framework}")
        return
    cause = narration.what_went_wrong(history, run.created)
    node_was_broken = any(x.kind == "exit" and x.rank is None for x in history.failures)
    remedy = f"See: paceline logs {run.id}."
    if (history.nodes or job.nodes.max) > 1 and not node_was_broken:
        remedy += (
            " If the nodes cannot reach each other, open all TCP ports between them, or set"
            " GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME with --env."
        )
    yield Finding("problem", "all-reduce", cause, remedy)


def _nodes(run: Run, framework: str, hardware: str) -> Iterator[Finding]:
    """What is well is told once, and what is not of each node."""
    told: set[str] = set()
    for line in filter(None, lines(run.records(), Selection())):
        if line["text"].startswith(examination.MARK):
            facts = json.loads(line["text"].removeprefix(examination.MARK))
            for finding in machine.findings(facts, framework, hardware):
                if finding.state != "ok" or finding.check not in told:
                    told.add(finding.check)
                    yield finding._replace(detail=f"{facts['host']}: {finding.detail}")
