"""The batch script."""

from __future__ import annotations

import json
import math
import os
import re
import shlex
from pathlib import Path
from typing import NamedTuple

from paceline.agent.formats.agent_config import (
    BOOT,
    DISPLACED,
    DROPPED,
    FAILED,
    ORPHANED,
    AgentConfig,
    PlatformConfig,
)
from paceline.agent.formats.commands import Command
from paceline.agent.platforms.slurm import COORDINATOR
from paceline.backends import planning, shared_disk
from paceline.backends.base import Plan, PlanContext
from paceline.backends.known_settings import SETTINGS
from paceline.backends.run_folder import RunFolder
from paceline.backends.slurm.submission import OWNER
from paceline.job import values
from paceline.job.bundle import Bundle
from paceline.job.errors import UsageError, quote
from paceline.job.spec import Job

_RUNTIMES = ("pyxis", "apptainer", "singularity")
_OURS = ["nodes", "ntasks", "ntasks-per-node", "job-name", "output", "error", "open-mode", "chdir"]
_OURS += ["signal", "requeue", "no-requeue", "no-kill", "array", "wrap", "wait", "test-only"]
_OURS += ["ntasks-per-gpu"]
# The variables that win over a line of the script, where they are not named after it.
_OVERRIDES = {
    "array": ["SBATCH_ARRAY_INX"],
    "time": ["SBATCH_TIMELIMIT"],
    "mem": ["SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"],
    "cluster": ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"],
    "clusters": ["SLURM_CLUSTERS"],
    "cpu-freq": ["SBATCH_CPU_FREQ_REQ"],
    "switches": ["SBATCH_REQ_SWITCH"],
}
_GIVE_CPUS = ("cpus-per-gpu", "mincpus", "exclusive")
_HEAD_START = 10  # for the agents to hear of the time limit, besides --grace
_EARLY = 120  # Slurm may signal a minute early, and the agents' clock starts late

_BODY = """\
run={run}
mkdir -p "$run" || exit 70
# An sbatch that timed out may have queued a second job. The first to get here is the run's.
ln -s "$SLURM_JOB_ID" "$run/{owner}" 2> /dev/null
if owner=$(readlink "$run/{owner}") && [ "$owner" != "$SLURM_JOB_ID" ]; then
  echo "Job $SLURM_JOB_ID has nothing to do: this run belongs to job $owner."
  exit 0
fi
unset SLURM_CLUSTERS
cat > "$run/orders.json" << 'END_OF_ORDERS'
{config}
END_OF_ORDERS
touch "$run/control"
random() {{ od -An -N"$1" -t"$2" /dev/urandom | tr -d ' \\n'; }}
[ -e "$run/private.json" ] ||
  (umask 077; echo "{{\\"PACELINE_TOKEN\\": \\"$(random 16 x1)\\"}}" > "$run/private.json")
export {coordinator}=":$((10000 + $(random 2 u2) % 10000))"

rm -f "$run/status" "$run/first-status"

# A cancelled job must not be brought back. Only a pending one can be told which nodes to avoid,
# so the SIGTERM of the requeue must not end this. SIGKILL follows, so the first tries are quick.
helpers='insist() {{
  for pause in 0.2 0.2 0.2 0.2 1 4 16 0; do "$@" && return; sleep "$pause"; done
}}
go_back() {{
  state=$(squeue -h -j "$SLURM_JOB_ID" -o %T) || return
  [ "$state" != RUNNING ] || scontrol requeue "$SLURM_JOB_ID"
}}
exclude() {{
  before=$(squeue -h -j "$SLURM_JOB_ID" -o %x) || return
  scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$(
    {{ echo "$before"; cat "$run/excluded"; }} | grep . | paste -sd, -)"
}}
requeue() {{ trap "" TERM; insist go_back; [ ! -s "$run/excluded" ] || insist exclude; }}'
eval "$helpers"

trap 'echo "{time_is_up}" >> "$run/control"' USR1
trap : TERM
# One step for all nodes, since some fabrics, such as Slingshot, keep steps apart.
srun --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 \\
  --whole --cpu-bind=none --export=ALL --kill-on-bad-exit=0 --wait=0{no_kill} \\
  ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} \\
  {task} "$run/orders.json" &
step=$!
goes_on() {{ kill -0 "$step" 2> /dev/null; }}
# The first node's exit status is the job's, whatever becomes of the others.
while goes_on && [ ! -s "$run/first-status" ] && [ ! -s "$run/status" ]; do sleep 0.25; done
status=$(cat "$run/first-status" 2> /dev/null)
if [ "$status" != 0 ] && [ "$status" != {failed} ]; then
  # Another node may have taken over, and then it has the last word.
  while {outlives} && goes_on && [ ! -s "$run/status" ]; do sleep 1; done
  [ -s "$run/status" ] && sleep 2 && exit "$(cat "$run/status")"
fi
[ -n "$status" ] || {{ wait "$step"; status=$?; }}
case "$status" in {displaced} | {dropped})
  requeue
esac
exit "$status"
"""
_TASK = """\
run=$0; eval "$1"; shift; trap : TERM USR1 USR2; "$@"; s=$?
[ "$SLURM_NODEID" = 0 ] && echo $s > "$run/first-status"
"""
# With --no-kill, a job would stay RUNNING once the node of its script, mostly the first, is lost.
_SURVIVOR = f"""\
[ $s = {ORPHANED} ] && requeue
is_over() {{ [ -s "$run/status" ] || grep -qsx -e 0 -e {FAILED} "$run/first-status"; }}
is_over && sleep 10 && insist scancel "$SLURM_JOB_ID"
"""


class SlurmPayload(NamedTuple):
    code: Bundle
    private: str
    """The text of private.json."""
    withheld: list[str]
    """Variables that sbatch must not see."""


def plan(job: Job, context: PlanContext, folder: RunFolder) -> Plan:
    planning.check_options(job, context, SETTINGS["slurm"])
    if "%" in str(folder) and not context.dry:
        raise UsageError(
            f"Slurm would expand the '%' in {folder}.", remedy="Set another PACELINE_HOME."
        )
    runtime = _runtime(job, context)
    # In a container under Pyxis, a survivor has no scontrol to requeue with.
    survives = job.nodes.min < job.nodes.max and runtime != "pyxis"
    platform = PlatformConfig("slurm", "", abandons=survives, requeues=True)
    # A dry run copies nothing, so its script runs these very files.
    shared = shared_disk.plan(job, context, folder, platform, survives, runs_in_place=context.dry)
    config, home = shared.config, shared.facts.get("code_in")
    earlier = [str(folder.of_run(home))] if home else []
    container = _container(job, context, runtime, config, earlier)
    wrapper = _TASK + (_SURVIVOR if survives else "") + "exit $s"
    wrapper = f'sh -c {shlex.quote(wrapper)} "$run" "$helpers" '
    # Pyxis is a set of srun's options, while Apptainer is a command.
    task = container + wrapper if runtime == "pyxis" else wrapper + container
    directives = _directives(job, context, folder, survives)
    body = _BODY.format(
        run='"$PWD/paceline-$SLURM_JOB_ID"' if context.dry else shlex.quote(str(folder)),
        config=json.dumps(config.to_json(), indent=1),
        coordinator=COORDINATOR,
        owner=OWNER,
        task=task + shlex.join(shared.agent),
        no_kill=" --no-kill" if survives else "",
        outlives="true" if survives else "false",
        time_is_up=Command.TIME_IS_UP.line,
        failed=FAILED,
        displaced=DISPLACED,
        dropped=DROPPED,
    )
    lines = (f"#SBATCH --{name}{_spelled(value)}\n" for name, value in directives.items())
    script = f"#!/bin/sh\n{''.join(lines)}\n{body}"
    facts = {
        "name": directives["job-name"],
        "cpus": math.ceil(job.cpus or 1),
        "clusters": _clusters(directives),
        **shared.facts,
    }
    withheld = list(job.secret)
    for name in (*directives, *_OURS):
        withheld += [f"SBATCH_{name.upper().replace('-', '_')}", *_OVERRIDES.get(name, ())]
    payload = SlurmPayload(shared.code, planning.private_file(job, context), withheld)
    warnings = _too_few_cpus(job, directives)
    requests = [{"script": script}]
    digests = shared.code.digests()
    return Plan(requests, shared.output_dir, script, warnings, facts, payload, digests=digests)


def _clusters(directives: dict[str, str | None]) -> str:
    """Those that sbatch will choose from."""
    given = [directives.get("clusters"), directives.get("cluster")]
    given += [os.environ.get("SLURM_CLUSTERS"), os.environ.get("SBATCH_CLUSTERS")]
    return next(filter(None, given), "")


def _too_few_cpus(job: Job, directives: dict[str, str | None]) -> list[str]:
    """Only a warning: a request of ours would cut down a site's own, larger default."""
    if not job.gpus:
        return []
    workers = job.gpus.amount if job.procs == "auto" else job.procs
    asked = directives.get("cpus-per-task") or ""
    remedy = f"Give --cpus, such as --cpus {4 * workers}"
    if asked.isdigit():
        if int(asked) < workers:
            return [f"the {workers} workers of a node have fewer than one CPU each. {remedy}"]
        return []
    if any(name in directives for name in _GIVE_CPUS):
        return []
    if "SBATCH_CPUS_PER_GPU" in os.environ or "SBATCH_EXCLUSIVE" in os.environ:
        return []
    return [f"most sites give a node's workers and their data loaders one CPU in all. {remedy}"]


def _spelled(value: str | None) -> str:
    if value is None:
        return ""
    if re.search(r'["\\\x00-\x1f\x7f]', value):
        problem = "holds a quote, backslash or control character, which sbatch cannot take"
        raise UsageError(f"{quote(value)} {problem}.", remedy="Remove it.")
    return f"={value}" if re.fullmatch(r"[\w@%+=:,./-]+", value) else f'="{value}"'


def _directives(
    job: Job, context: PlanContext, folder: RunFolder, survives: bool
) -> dict[str, str | None]:
    least, most = job.nodes
    lead = math.ceil(job.grace) + _HEAD_START
    found: dict[str, str | None] = {
        "job-name": planning.object_name(job, context),
        # No --ntasks-per-node: one is the default, and naming it shrinks a range to its minimum.
        "nodes": f"{least}-{most}" if least < most else str(least),
        **({} if context.dry else {"chdir": str(folder), "output": folder.slurm_output.name}),
        "open-mode": "append",
        "requeue": None,
        "signal": f"B:USR1@{min(lead, 65535)}",
        **({"no-kill": None} if survives else {}),
    }
    if job.time:
        found["time"] = str(math.ceil((job.time + lead + _EARLY) / 60))
    if job.gpus:
        found["gres"] = f"gpu:{job.gpus}"
    if job.cpus:
        found["cpus-per-task"] = str(math.ceil(job.cpus))
    if job.memory:
        found["mem"] = f"{job.memory}M"
    for key, value in job.option.items():
        name, where = (
            key.removeprefix("sbatch.").replace("_", "-"),
            context.origins.get("option", ""),
        )
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise UsageError(
                f"{quote(key)} is not a long option of sbatch.", where, remedy="Check its name."
            )
        if any(ours.startswith(name) for ours in _OURS):  # sbatch takes a name's start for it
            raise UsageError(
                f"Paceline sets or rules out sbatch's --{name}.", where, remedy="Drop it."
            )
        if name == "time" and 0 < _seconds(value) <= lead + 60:
            problem = f"an allocation of {value} leaves no time before --grace."
            raise UsageError(problem, where, remedy="Ask for more.")
        if key != "container" and value != "false":
            found[name] = None if value in ("", "true") else value
    return found


def _seconds(limit: str) -> float:
    """Of Slurm's spellings, those that can be short; 0 for the others."""
    if found := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", limit):
        return int(found[1]) * 60 + int(found[2] or 0)
    try:
        return values.duration(limit)
    except ValueError:
        return 0


def _runtime(job: Job, context: PlanContext) -> str | None:
    if not job.image:
        planning.refuse(
            job, context, ["mount"], "Without --image, the job already sees the cluster's disks."
        )
        return None
    runtime = job.option.get("container", "pyxis")
    if runtime not in _RUNTIMES:
        problem = f"container is {quote(runtime)}."
        raise UsageError(
            problem, context.origins["option"], remedy=f"Give one of: {', '.join(_RUNTIMES)}."
        )
    return runtime


def _container(
    job: Job, context: PlanContext, runtime: str | None, config: AgentConfig, earlier: list[str]
) -> str:
    """The words before the agent's, with a space at the end. `earlier`: runs that it works in."""
    if not (job.image and config.platform_config):
        return ""
    pairs = []
    for mount in job.mount:
        if "://" in mount.source:
            raise UsageError(
                "on Slurm, only a folder can be mounted.",
                context.origins["mount"],
                remedy="Give a path.",
            )
        pairs.append((os.path.abspath(os.path.expanduser(mount.source)), mount.path))
    own = [*earlier, config.output_dir, config.platform_config.workdir if job.code else ""]
    if context.dry:
        own.append(str(Path(BOOT).parents[1]))
    pairs += [(path, path) for path in own if os.path.isabs(path)]
    for path in (path for pair in pairs for path in pair):
        if re.search("[,:]", path):
            raise UsageError(
                f"{quote(path)} cannot be mounted, since it contains ',' or ':'.",
                remedy="Use another.",
            )
    mounts = '"$run:$run"' + "".join(shlex.quote(f",{a}:{b}") for a, b in pairs)
    if runtime == "pyxis":
        return f"--container-image={shlex.quote(job.image)} --container-mounts={mounts} "
    image = job.image if "://" in job.image else f"docker://{job.image}"
    if os.path.exists(job.image):
        image = os.path.abspath(job.image)
    command = "exec --nv" if job.gpus else "exec"
    return f"{runtime} {command} --bind {mounts} {shlex.quote(image)} "
