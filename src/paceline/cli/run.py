"""`paceline run` and `paceline node`."""

from __future__ import annotations

import glob
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from paceline.cli.options import OF_A_PLATFORM, as_settings, examples, job_command, switch
from paceline.job.errors import UsageError, given_at
from paceline.job.options import OUTPUT

if TYPE_CHECKING:
    from paceline.agent.platforms import NodeLocation
    from paceline.backends.base import PlanContext
    from paceline.job.spec import Job

_RUN_EXAMPLES = examples(
    "run --procs 4 --max-restarts 3 train.py --lr 0.1",
    "run -f job.yaml --detach",
    "run --on slurm --nodes 2:4 --gpus 8 -o partition=gpu train.py",
)
_NODE_EXAMPLES = """\b
Example, on each machine:
  export PACELINE_TOKEN=one-long-secret
  paceline node --nodes 2:4 --coordinator first-host:29400 train.py
"""


@job_command(_RUN_EXAMPLES)
@switch(
    OUTPUT, "--dry-run", help="Check the job and print what would be started, but start nothing."
)
@switch(OUTPUT, "--json", "as_json", help="With --dry-run or --detach, print the result as JSON.")
def run(file: Path | None, dry_run: bool, as_json: bool, **flags: Any) -> None:
    """Run a training script, on this machine or on a cluster.

    Options go before the script, since every word after it is passed to the script. Write a time T
    as 90s, 15m, 1h30m or 12:00:00.
    """
    from paceline.cli.console import Console, print_json
    from paceline.cli.launch import prepare, start
    from paceline.runs.narration import Remark
    from paceline.runs.submit import plan

    job, context = prepare(as_settings(flags), file)
    if as_json and not (dry_run or job.detach):
        raise UsageError("--json goes with --dry-run or --detach. Add one, or drop it.")
    if dry_run:
        planned = plan(job, context._replace(run_id="RUN_ID", columns={}, dry=True))
        for warning in planned.warnings:
            Console(live=False).remark(Remark("warning", warning))
        if planned.text and not as_json:
            sys.stdout.buffer.write(planned.text.encode(errors="surrogateescape"))
        else:
            requests = planned.requests
            print_json(requests if as_json or len(requests) > 1 else requests[0])
    else:
        start(*_after_a_kill(job, context), as_json)


def _after_a_kill(job: Job, context: PlanContext) -> tuple[Job, PlanContext]:
    """Each run has an output folder of its own, where the same line would not find its state."""
    from paceline.cli.console import Console
    from paceline.runs.narration import Remark

    if job.output_dir or job.fresh or not (job.resume or job.resume_from):
        return job, context
    from paceline.runs.continuing import unfinished_twin

    if (found := unfinished_twin(job)) is None:
        return job, context
    twin, was_killed = found
    if job.on == "local" and job.resume_from and any(glob.iglob(job.resume_from, recursive=True)):
        raise UsageError(
            f"run {twin.id} of the same command has not finished, and a new run could write over "
            f"its checkpoints in {job.resume_from}.",
            remedy=f"To continue it, use: paceline restart {twin.id}. To start over, add --fresh.",
        )
    if not (was_killed and job.resume):  # only --resume checks whose state it is
        text = (
            f"this run starts over, though run {twin.id} of the same command has not finished. To "
            f"continue that one instead, use: paceline restart {twin.id}"
        )
        Console(live=False).remark(Remark("notable", text))
        return job, context
    text = (
        f"run {twin.id} of the same command was cut off, so this run takes over its output folder. "
        "To start at step 0, add --fresh"
    )
    Console(live=False).remark(Remark("notable", text))
    origins = {**context.origins, "output_dir": f"run {twin.id}"}
    return replace(job, output_dir=twin.output_dir), context._replace(origins=origins)


@job_command(_NODE_EXAMPLES, without=OF_A_PLATFORM)
@click.option(
    "--coordinator",
    metavar="HOST:PORT",
    help=(
        "The address of the first node. Give the same one on all nodes. The port defaults to 29400."
    ),
)
@click.option(
    "--node-rank",
    metavar="N",
    type=click.IntRange(0, 99_999),
    help=(
        "This node's place in the job, where the first node is 0. Default: the order in which "
        "the nodes call in."
    ),
)
def node(coordinator: str | None, node_rank: int | None, file: Path | None, **flags: Any) -> None:
    """Run one node of a job that you start on each machine yourself.

    Inside a Slurm allocation or a Kubeflow pod, the nodes find each other with no options.
    """
    from paceline.agent import platforms
    from paceline.agent.system import network
    from paceline.backends.base import Placement
    from paceline.backends.slurm.allocation import spread_over_the_nodes
    from paceline.cli.launch import prepare, start
    from paceline.job import secrets, values
    from paceline.job.settings import Setting

    site = None if coordinator else _site()
    defaults = {}
    if site and site.nodes:
        defaults["nodes"] = Setting(site.nodes, "the platform's number of nodes")
    job, context = prepare(as_settings(flags), file, defaults)
    secrets.refuse_in(coordinator, job.secret_values, "--coordinator")
    if job.on != "local":
        raise UsageError(
            "`paceline node` runs only on this machine. To submit a job elsewhere, use `paceline "
            "run`.",
            context.origins["on"],
        )
    if not (site or coordinator):
        spread_over_the_nodes(job.nodes.max if "nodes" in context.origins else None)
    if site and job.nodes.max > 1:
        coordinator = network.endpoint(site.host, site.port)
        node_rank = site.node_rank if node_rank is None else node_rank
    if coordinator is None and job.nodes.max > 1:
        raise UsageError("the nodes cannot find each other. Add --coordinator HOST:PORT.")
    if node_rank is not None and node_rank >= job.nodes.max:
        raise UsageError(f"with --nodes {job.nodes}, give 0 to {job.nodes.max - 1}.", "--node-rank")
    with given_at("--coordinator"):
        host, port = values.endpoint(coordinator or "127.0.0.1:0", platforms.PORT)
    if port == 0 and job.nodes.max > 1:
        raise UsageError("the other nodes cannot know port 0. Name a port.", "--coordinator")
    coordinates = None if node_rank is None else node_rank == 0
    placement = Placement(job.title, host, port, coordinates, node_rank)
    start(job, context._replace(placement=placement), as_json=False)


def _site() -> NodeLocation | None:
    """Our place in an allocation or a pod of the user's own."""
    from paceline.agent import platforms

    try:
        return platforms.recognise(os.environ)
    except platforms.MisplacedError as error:
        raise UsageError(f"{error}.") from None
    except (KeyError, ValueError) as error:
        problem = f"the platform's variables cannot be read ({error}). Add --coordinator HOST:PORT."
        raise UsageError(problem) from None
