"""Makes the job from flags, a job file and a target. They win in that order."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from paceline.agent.formats.agent_config import NOTIFY_VARIABLE
from paceline.job import secrets, values
from paceline.job.errors import UsageError, quote, suggest
from paceline.job.options import OPTIONS
from paceline.job.settings import Setting, Settings
from paceline.job.spec import Job, without_interpreter


def load(
    flags: Settings, file: Path | None, backends: Collection[str], defaults: Settings | None = None
) -> tuple[Job, Settings]:
    """Return the job, and where each of its values came from."""
    layers = [flags]
    if file:
        from paceline.job import jobfile

        layers.insert(0, jobfile.read(file))
        if "command" in flags:
            layers[0].pop("no_python", None)  # it belongs to the file's own command
    secrets.check_settings(layers, _declared_secrets(layers))  # before an error can quote a value
    chosen = _merge(layers).get("on")
    if chosen and chosen.value not in backends:
        target = _target(chosen, backends)
        layers = [target, *layers, {"on": target["on"]}]
        secrets.check_settings(layers, _declared_secrets(layers))
    address = os.environ.get(NOTIFY_VARIABLE)
    inherited = {"notify": Setting(address, f"${NOTIFY_VARIABLE}")} if address else {}
    settings = _merge([inherited, defaults or {}, *layers])
    if "command" not in settings:
        if file:
            raise UsageError("there is no command. Add one, as in 'command: train.py'.", str(file))
        raise UsageError("no script was named. Try: paceline run train.py")
    job = secrets.with_the_undeclared(secrets.with_the_address(_validate(settings)))
    secrets.check_settings(layers, job.secret_values)
    beside = file.parent if file and "command" not in flags else None
    job = _settle_command(job, settings["command"], beside)
    where = "the script's name, or its Python"
    secrets.refuse_in((job.title, job.python), job.secret_values, where)
    return job, settings


def _declared_secrets(layers: list[Settings]) -> dict[str, str]:
    given = [layer["secret"] for layer in layers if "secret" in layer]
    names = [name for setting in given for name in setting.read(values.secret_names)]
    return {name: os.environ.get(name, "") for name in names}


def _merge(layers: list[Settings]) -> Settings:
    merged: Settings = {}
    for layer in layers:
        for name, setting in layer.items():
            kind, value = OPTIONS[name].kind, setting.value
            if kind.parts:
                setting.read(kind.read)  # now, while it is known which layer is wrong
                value = setting.read(kind.parts)
                if name in merged:
                    earlier = kind.parts(merged[name].value)
                    value = earlier | value if isinstance(value, dict) else earlier + value
            elif name == "on":
                value = setting.read(kind.read)
            merged[name] = Setting(value, setting.where)
    return merged


def _target(chosen: Setting, backends: Collection[str]) -> Settings:
    from paceline.job import targets

    known = {name: found for path in targets.files() for name, found in targets.read(path).items()}
    name = str(chosen.value)
    if name not in known:
        hint = suggest(name, [*backends, *known], "back ends and targets")
        raise UsageError(f"{quote(name)} is not a back end or a target. {hint}", chosen.where)
    backend = known[name]["on"].read(values.filled)
    if backend not in backends:
        hint = suggest(backend, backends, "back ends")
        raise UsageError(f"{quote(backend)} is not a back end. {hint}", known[name]["on"].where)
    return known[name]


def _validate(settings: Settings) -> Job:
    job = Job(**{name: x.read(OPTIONS[name].kind.read) for name, x in settings.items()})
    if job.resume_from and not job.resume_args:
        remedy = "Add --resume-args, as in: --resume-args '--resume {checkpoint}'"
        problem = "nothing tells the script which checkpoint to load."
        raise UsageError(problem, settings["resume_from"].where, remedy=remedy)
    if job.resume_args and not job.resume_from:
        remedy = "Add --resume-from, as in: --resume-from 'out/*.pt'"
        problem = "these arguments are added only once a checkpoint exists."
        raise UsageError(problem, settings["resume_args"].where, remedy=remedy)
    if job.resume and job.no_python:
        problem = "this option works only in a Python script, and --no-python runs a program."
        raise UsageError(problem, settings["resume"].where, remedy="Use --resume-from.")
    for name in job.secret:
        if name in job.env:
            problem = f"{name} is in env too, but a secret comes from your shell. Remove it there."
            raise UsageError(problem, settings["secret"].where)
    return job


def _settle_command(job: Job, given: Setting, beside: Path | None) -> Job:
    python, command = None, job.command
    if not job.no_python:
        python, command = given.read(lambda _: without_interpreter(job.command))
    # A job file may be run from anywhere, so its script is first looked for beside it.
    if beside and os.path.abspath(beside) != os.getcwd() and os.path.isfile(beside / command[0]):
        command = (os.path.join(beside, command[0]), *command[1:])
    return replace(job, command=command, python=job.python or python)
