"""The table of a job's options.

A row makes an option's flag, help, completion, job-file key and schema. `paceline --help` loads
this module, so it imports nothing of the agent's.
"""

from __future__ import annotations

import enum
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Literal, NamedTuple

from paceline.job import kinds
from paceline.job.limits import CheckLimits
from paceline.job.resources import Gpus, Mount
from paceline.job.values import NodeRange

Auto = Literal["auto"]

FRAMEWORKS = ("torch", "jax", "tensorflow", "horovod", "mpi")
STRATEGIES = ("ddp", "fast_ddp", "fsdp")

COMMON = "Options that most jobs need"
FAILURES = "Failures and restarts"
SCRIPT = "The script and its environment"
OUTPUT = "Output"
TIMES = "Time limits"
REMOTE = "Remote jobs"


class Mark(enum.Flag):
    NONE = 0
    FRONT_ENDS = enum.auto()
    """`paceline torchrun`, `accelerate` and `deepspeed` take it, unless theirs has that name."""
    FLYTE = enum.auto()
    """Flyte's task takes it."""
    AGENT = enum.auto()
    """The value goes unchanged into the field of `AgentConfig` that has its name."""
    MAY_HOLD_SECRETS = enum.auto()
    """Only the agent reads it, so a placeholder can stand for a secret's value until then."""


class Option(NamedTuple):
    kind: kinds.ValueKind
    default: object
    """As a user would type it."""
    heading: str | None
    """Its group in the help. None: it has no flag."""
    help: str
    marks: Mark
    aliases: tuple[str, ...]

    def default_value(self) -> Any:
        return None if self.default is None else self.kind.read(self.default)


def _row(
    kind: kinds.ValueKind,
    default: object,
    heading: str | None,
    help: str,
    marks: Mark = Mark.NONE,
    aliases: tuple[str, ...] = (),
) -> Any:
    option = Option(kind, default, heading, help, marks, aliases)
    if default is MISSING:
        return field(metadata={"option": option})
    return field(metadata={"option": option}, default_factory=option.default_value)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields are the job file's keys, in the order of the help."""

    command: tuple[str, ...] = _row(
        kinds.COMMAND,
        MISSING,
        None,
        "The script and its arguments, as a list or as one string that is split as a shell would "
        "split it.",
        Mark.MAY_HOLD_SECRETS,
    )
    procs: int | Auto = _row(
        kinds.count_or_auto("P", 1, 1024),
        "auto",
        COMMON,
        "The number of workers on each node. Default: auto, which is one for each GPU, or one if "
        "there is none.",
        Mark.FLYTE,
        aliases=("--nproc-per-node", "--nproc_per_node"),
    )
    nodes: NodeRange = _row(
        kinds.NODES,
        1,
        COMMON,
        "The number of nodes. With a range, the job goes on as nodes come and go. Default: 1, or "
        "over SSH the number of hosts.",
        Mark.FLYTE,
        aliases=("--nnodes",),
    )
    max_restarts: int | Auto = _row(
        kinds.count_or_auto("K", 0, 10**8),
        0,
        COMMON,
        "How many times the job is restarted after a failure. With auto, it is restarted for as "
        "long as it makes new progress. Default: 0.",
        Mark.FRONT_ENDS | Mark.FLYTE,
    )
    resume: bool = _row(
        kinds.SWITCH,
        False,
        COMMON,
        "After a restart, continue an unchanged Trainer or Lightning script from its last step.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    hang_timeout: float | Auto | None = _row(
        kinds.duration("off", "auto"),
        "off",
        FAILURES,
        "Treat this long with no progress as a failure. With auto, the limit is learned from the "
        "job's own pauses. Default: off.",
        Mark.FRONT_ENDS | Mark.FLYTE,
    )
    fresh: bool = _row(
        kinds.SWITCH,
        False,
        FAILURES,
        "Start at step 0, and set aside the snapshots that an earlier run left.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    on_divergence: str = _row(
        kinds.one_of(("retry", "skip", "ignore"), "response"),
        "retry",
        FAILURES,
        "What to do when the weights stop being finite, where snapshots are taken. With retry, the "
        "job goes back, and fails if the same step diverges again. With skip, it then leaves that "
        "step out. With ignore, it trains on. Default: retry.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    save_every: float = _row(
        kinds.duration(),
        "10m",
        FAILURES,
        "How often the newest snapshot goes to disk, while training goes on. Default: 10m.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    resume_from: str | None = _row(
        kinds.path("GLOB"),
        None,
        FAILURES,
        "A pattern that matches the script's own checkpoints. It needs --resume-args.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT | Mark.MAY_HOLD_SECRETS,
    )
    resume_args: tuple[str, ...] | None = _row(
        kinds.ARGUMENTS,
        None,
        FAILURES,
        "Arguments to add to the script's once --resume-from matches. In them, {checkpoint} "
        "stands for the newest match.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.MAY_HOLD_SECRETS,
    )
    hold: float | None = _row(
        kinds.duration("off"),
        "off",
        FAILURES,
        "When the job fails, keep its nodes for this long, so that you can fix the script and use "
        "paceline restart. Default: off.",
        Mark.FRONT_ENDS | Mark.AGENT,
    )
    restart_delay: float | Auto = _row(
        kinds.duration("auto", may_be_zero=True),
        "auto",
        FAILURES,
        "How long to wait before a restart. Default: auto, which waits only while the job fails "
        "with no progress.",
        Mark.FRONT_ENDS | Mark.FLYTE,
    )
    health_check: str | None = _row(
        kinds.text("COMMAND"),
        None,
        FAILURES,
        "A shell command that each node must pass before it joins, and again after a failure on "
        "it.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT | Mark.MAY_HOLD_SECRETS,
    )
    notify: str | None = _row(
        kinds.URL,
        None,
        FAILURES,
        "Post a short message to this address when the job fails, restarts or ends. Slack, Discord "
        "and ntfy get their own form. It is treated as a secret. Default: $PACELINE_NOTIFY.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.MAY_HOLD_SECRETS,
    )
    on_event: str | None = _row(
        kinds.text("COMMAND"),
        None,
        FAILURES,
        "A shell command that runs for the same events, and gets each as a line of JSON.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT | Mark.MAY_HOLD_SECRETS,
    )
    cold: bool = _row(
        kinds.SWITCH,
        False,
        FAILURES,
        "Turn off the warm start, so that each worker imports everything itself.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    no_python: bool = _row(
        kinds.SWITCH,
        False,
        SCRIPT,
        "Run a program in place of a Python script.",
    )
    python: str | None = _row(
        kinds.path("PATH"),
        None,
        SCRIPT,
        "The Python that runs the workers. It needs your libraries, but not Paceline.",
        Mark.FRONT_ENDS,
    )
    env: dict[str, str] = _row(
        kinds.VARIABLES,
        (),
        SCRIPT,
        "Set a variable for the workers. The run stores it, unless it is a credential.",
        Mark.MAY_HOLD_SECRETS,
    )
    secret: tuple[str, ...] = _row(
        kinds.SECRETS,
        (),
        SCRIPT,
        "Pass on a variable from your environment, and keep its value out of all logs.",
    )
    setup: str | None = _row(
        kinds.text("COMMAND"),
        None,
        SCRIPT,
        "A shell command that runs once on each node, before any worker.",
        Mark.FLYTE | Mark.AGENT | Mark.MAY_HOLD_SECRETS,
    )
    framework: str = _row(
        kinds.one_of(("auto", *FRAMEWORKS), "framework"),
        "auto",
        SCRIPT,
        "The script's framework: torch, jax, tensorflow, horovod or mpi. Default: auto, which "
        "goes by the script's imports.",
        Mark.FLYTE,
    )
    strategy: str | None = _row(
        kinds.one_of(STRATEGIES, "strategy"),
        None,
        SCRIPT,
        "How paceline.train.distribute wraps the model: ddp, fast_ddp or fsdp. Default: ddp.",
    )
    compile: bool = _row(
        kinds.SWITCH,
        False,
        SCRIPT,
        "Have paceline.train.distribute compile the model.",
    )
    name: str | None = _row(
        kinds.NAME,
        None,
        OUTPUT,
        "A name by which to find the run. Default: the script's name.",
        Mark.FRONT_ENDS,
    )
    output_dir: str | None = _row(
        kinds.path("DIR"),
        None,
        OUTPUT,
        "The folder for what the job saves. Workers find it in PACELINE_OUTPUT_DIR. Default: a "
        "folder inside the run.",
        Mark.FRONT_ENDS | Mark.FLYTE,
    )
    show_ranks: tuple[int, ...] | None = _row(
        kinds.RANKS,
        None,
        OUTPUT,
        "Show the output of these ranks only. The output of all ranks is still stored.",
    )
    detach: bool = _row(
        kinds.SWITCH,
        False,
        OUTPUT,
        "Start the job, print the run's id, and return.",
    )
    time: float | None = _row(
        kinds.duration(),
        None,
        TIMES,
        "Stop the job after this long, counting its set-up and its restarts.",
    )
    grace: float = _row(
        kinds.duration(may_be_zero=True),
        "30s",
        TIMES,
        "How long workers have to save between SIGTERM and SIGKILL. Default: 30s.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    start_timeout: float | None = _row(
        kinds.duration("off"),
        "off",
        TIMES,
        "How long the set-up may take, and how long each attempt may take to make its first "
        "progress. Default: off.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    node_timeout: float = _row(
        kinds.duration(),
        "20s",
        TIMES,
        "How long a node may be silent before it counts as lost. Default: 20s.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    join_timeout: float = _row(
        kinds.duration(),
        "15m",
        TIMES,
        "How long the job waits when it has too few nodes. Default: 15m.",
        Mark.FRONT_ENDS | Mark.FLYTE | Mark.AGENT,
    )
    on: str = _row(
        kinds.text("NAME"),
        "local",
        COMMON,
        "Where the job runs: local, ssh, slurm, kubernetes, kubeflow, oci, sagemaker, "
        "sagemaker-local, or a target in paceline.toml. Default: local.",
        Mark.FRONT_ENDS,
    )
    option: dict[str, str] = _row(
        kinds.SETTINGS,
        (),
        REMOTE,
        "A setting of the back end, such as hosts=a,b over SSH or partition=gpu on Slurm.",
        Mark.FRONT_ENDS,
        aliases=("-o",),
    )
    image: str | None = _row(
        kinds.IMAGE,
        None,
        REMOTE,
        "The container image. It needs Python and your libraries, but not Paceline.",
    )
    gpus: Gpus | None = _row(
        kinds.GPUS,
        None,
        REMOTE,
        "The GPUs to ask for on each node.",
    )
    cpus: float | None = _row(
        kinds.CPUS,
        None,
        REMOTE,
        "The CPUs to ask for on each node.",
    )
    memory: int | None = _row(
        kinds.MEBIBYTES,
        None,
        REMOTE,
        "The memory to ask for on each node, such as 64G.",
    )
    code: str | None = _row(
        kinds.CODE,
        ".",
        REMOTE,
        "The folder that is sent with the job. With none, nothing is sent. Default: the current "
        "folder.",
        Mark.FRONT_ENDS,
    )
    mount: tuple[Mount, ...] = _row(
        kinds.MOUNTS,
        (),
        REMOTE,
        "Make storage available to the job at PATH.",
    )
    check: CheckLimits = _row(
        kinds.CHECK_LIMITS,
        (),
        None,
        "The limits for paceline check. Give a factor or off for quality, throughput, run_time or "
        "one metric.",
    )


OPTIONS: dict[str, Option] = {row.name: row.metadata["option"] for row in fields(Options)}


def marked(mark: Mark) -> dict[str, Option]:
    return {name: option for name, option in OPTIONS.items() if mark in option.marks}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"
