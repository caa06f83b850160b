"""What the plans of all back ends share."""

from __future__ import annotations

import json
import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from paceline.agent.emit import COMPILE, STRATEGY
from paceline.agent.formats.agent_config import (
    TOKEN_VARIABLE,
    UNLIMITED,
    AgentConfig,
    PlatformConfig,
)
from paceline.backends.base import PlanContext
from paceline.job.errors import UsageError, quote, suggest
from paceline.job.files import nearest_existing
from paceline.job.options import Mark, marked

if TYPE_CHECKING:
    from paceline.job.bundle import Bundle
    from paceline.job.detection import Choice
    from paceline.job.spec import Job

CODE_LIMIT = 256 << 20


def config_for(job: Job, context: PlanContext, choice: Choice, python: str | None) -> AgentConfig:
    """For a job of one node, with its files beside the config."""
    for name in () if context.dry else job.secret:
        if name not in job.secret_values:
            problem = f"{name} is not set."
            raise UsageError(
                problem,
                context.origins["secret"],
                remedy="Export it in the shell that runs paceline.",
            )
    if job.hold and context.attachment:
        problem = "a function cannot be edited and restarted."
        raise UsageError(problem, context.origins["hold"], remedy="Drop it, or submit a script.")
    if job.procs != "auto" and job.show_ranks and not context.placement:
        last = job.procs * job.nodes.max - 1
        if min(job.show_ranks) > last:
            problem = f"the last rank is {last}."
            raise UsageError(problem, context.origins["show_ranks"], remedy="Name one that exists.")
    return AgentConfig(
        run_id=context.run_id,
        job=context.run_id,
        name="",
        host="127.0.0.1",
        port=0,
        coordinates=True,
        node_rank=0,
        min_nodes=job.nodes.min,
        max_nodes=job.nodes.max,
        independent=True,
        platform_config=None,
        command=list(job.command),
        python=python,
        framework=choice.framework,
        framework_reason=choice.reason,
        procs=None if job.procs == "auto" else job.procs,
        env={**choice.variables, **_steering(job), **job.env},
        secrets=list(job.secret),
        epilogue=[],
        max_restarts=UNLIMITED if job.max_restarts == "auto" else job.max_restarts,
        time_limit=job.time,
        hang_timeout=None if job.hang_timeout == "auto" else job.hang_timeout,
        last_call=1.0,
        torchrun=None,
        output_dir="outputs",
        cache_dir="cache",
        log="node",
        columns={},
        resume_args=list(job.resume_args or ()),
        restarts_by_progress=job.max_restarts == "auto",
        restart_delay=None if job.restart_delay == "auto" else job.restart_delay,
        learns_hang_timeout=job.hang_timeout == "auto",
        must_join_in_time="join_timeout" in context.origins and job.nodes.max > 1,
        continues=list(context.continues),
        title=job.title,
        **context.course._asdict(),
        **{name: getattr(job, name) for name in marked(Mark.AGENT)},
    )


def config_in_image(
    job: Job, context: PlanContext, platform_config: PlatformConfig, output_dir: str
) -> AgentConfig:
    from paceline.job import detection

    python = None if job.no_python else python_in_image(job)
    config = config_for(job, context, detection.settle(job, job.env), python)
    return config._replace(platform_config=platform_config, output_dir=output_dir)


def gather(job: Job, context: PlanContext, limit: int = CODE_LIMIT) -> Bundle:
    from paceline.job import bundle

    return bundle.gather(job, limit, context.origins, context.attachment)


def archive(
    code: Bundle,
    context: PlanContext,
    config: AgentConfig,
    files: Mapping[str, str],
    limit: int = CODE_LIMIT,
) -> bytes:
    """The agent with its config and the code. `limit`: on its size."""
    assert config.platform_config
    platform_config = config.platform_config._replace(workdir=code.workdir or "")
    text = json.dumps(
        config._replace(command=code.command, platform_config=platform_config).to_json()
    )
    where = context.origins.get("code", "--code")
    return code.archive({"orders.json": text, **files}, limit, where)


def _steering(job: Job) -> dict[str, str]:
    """For `paceline.train.distribute`."""
    variables = {STRATEGY: job.strategy, COMPILE: "1" if job.compile else ""}
    return {name: value for name, value in variables.items() if value}


def facts(job: Job) -> dict[str, Any]:
    """What every remote run keeps in its handle."""
    return {"grace": job.grace, "nodes": list(job.nodes)}


def python_in_image(job: Job) -> str:
    return job.python or "python3"


def private_file(job: Job, context: PlanContext) -> str:
    """The token and the secrets."""
    if context.dry:
        return json.dumps({name: f"<{name}>" for name in (TOKEN_VARIABLE, *job.secret)})
    return json.dumps({**job.secret_values, TOKEN_VARIABLE: os.urandom(16).hex()})


def object_name(job: Job, context: PlanContext) -> str:
    """A DNS label of 39 characters at most, which leaves room for every platform's suffixes."""
    letters = unicodedata.normalize("NFKD", job.title).encode("ascii", "ignore").decode().lower()
    words = "-".join(re.findall(r"[a-z0-9]+", letters))
    stem = (words if words[:1].isalpha() else f"job-{words}")[:30].rstrip("-")
    return f"{stem}-{context.run_id.lower().replace('_', '-')}"


def check_options(job: Job, context: PlanContext, known: Collection[str]) -> None:
    """See `known_settings` for the keys that end in `.NAME`."""
    prefixes = tuple(key.removesuffix("NAME") for key in known if key.endswith(".NAME"))
    for key in job.option:
        if key not in known and not key.startswith(prefixes):
            hint = (
                suggest(key, known, "settings")
                if known
                else "This back end has no settings. Check --on."
            )
            problem = f"{job.on} has no setting {quote(key)}."
            raise UsageError(problem, context.origins["option"], remedy=hint)


def refuse(job: Job, context: PlanContext, names: Iterable[str], remedy: str) -> None:
    for name in names:
        if getattr(job, name):
            raise UsageError(
                f"{job.on} does not support this option.", context.origins[name], remedy=remedy
            )


def refuse_a_hold(job: Job, context: PlanContext) -> None:
    remedy = "It has no way into a running node, so no edit could reach it. Drop the option."
    refuse(job, context, ["hold"], remedy)


def cache_dir() -> str:
    home = os.environ.get("PACELINE_HOME")
    cache = (
        Path(os.path.expanduser(home)) / "cache"
        if home
        else platformdirs.user_cache_path("paceline")
    )
    return str(cache.absolute() / "warm")


def refuse_a_url(given: str, where: str) -> None:
    if "://" in given:
        raise UsageError("this back end writes to a folder.", where, remedy="Give its path.")


def writable_folder(given: str, where: str) -> str:
    refuse_a_url(given, where)
    path = Path(os.path.abspath(os.path.expanduser(given)))
    nearest = nearest_existing(path, os.path.lexists)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"{nearest} is not a folder that you can write to.", where, remedy="Name another."
        )
    return str(path)
