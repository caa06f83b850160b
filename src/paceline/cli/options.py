"""The flags that describe a job. `paceline.job` checks their values, as it does a file's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from paceline.cli.completion import complete_files, complete_runs, complete_value
from paceline.cli.help import COMMON, FAILURES, OUTPUT, REMOTE, SCRIPT, TIMES, GroupedOption

if TYPE_CHECKING:
    from paceline.job.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])


def _value(
    heading: str, *names: str, metavar: str, help: str, multiple: bool = False
) -> Callable[[F], F]:
    return click.option(
        *names,
        cls=GroupedOption,
        heading=heading,
        metavar=metavar,
        help=help,
        multiple=multiple,
        shell_complete=complete_value,
    )


def switch(heading: str, *names: str, help: str) -> Callable[[F], F]:
    return click.option(*names, cls=GroupedOption, heading=heading, is_flag=True, help=help)


# The help texts are also those of the JSON Schema and of the manual's reference.
JOB_OPTIONS: list[Callable[[Any], Any]] = [
    _value(
        COMMON,
        "--procs",
        "--nproc-per-node",
        "--nproc_per_node",
        "procs",
        metavar="P|auto",
        help=(
            "The number of workers on each node. Default: auto, which is one for each GPU, or "
            "one if there is none."
        ),
    ),
    _value(
        COMMON,
        "--nodes",
        "--nnodes",
        "nodes",
        metavar="N|MIN:MAX",
        help=(
            "The number of nodes. With a range, the job goes on as nodes come and go. Default: "
            "1, or over SSH the number of hosts."
        ),
    ),
    _value(
        COMMON,
        "--max-restarts",
        metavar="K|auto",
        help=(
            "How many times the job is restarted after a failure. With auto, it is restarted for "
            "as long as it makes new progress. Default: 0."
        ),
    ),
    switch(
        COMMON,
        "--resume",
        help=(
            "After a restart, continue an unchanged Trainer or Lightning script from its last step."
        ),
    ),
    _value(
        COMMON,
        "-f",
        "--file",
        metavar="FILE",
        help="Read the job from a YAML file. Options on the command line override the file.",
    ),
    _value(
        FAILURES,
        "--hang-timeout",
        metavar="T|auto",
        help=(
            "Treat this long with no progress as a failure. With auto, the limit is learned from "
            "the job's own pauses. Default: off."
        ),
    ),
    switch(
        FAILURES,
        "--fresh",
        help="Start at step 0, and set aside the snapshots that an earlier run left.",
    ),
    _value(
        FAILURES,
        "--save-every",
        metavar="T",
        help="How often the newest snapshot goes to disk, while training goes on. Default: 10m.",
    ),
    _value(
        FAILURES,
        "--resume-from",
        metavar="GLOB",
        help="A pattern that matches the script's own checkpoints. It needs --resume-args.",
    ),
    _value(
        FAILURES,
        "--resume-args",
        metavar="ARGS",
        help=(
            "Arguments to add to the script's once --resume-from matches. In them, "
            "{checkpoint} stands for the newest match."
        ),
    ),
    _value(
        FAILURES,
        "--hold",
        metavar="T",
        help=(
            "When the job fails, keep its nodes for this long, so that you can fix the script "
            "and use paceline restart. Default: off."
        ),
    ),
    _value(
        FAILURES,
        "--restart-delay",
        metavar="T|auto",
        help=(
            "How long to wait before a restart. Default: auto, which waits only while the job "
            "fails with no progress."
        ),
    ),
    _value(
        FAILURES,
        "--health-check",
        metavar="COMMAND",
        help=(
            "A shell command that each node must pass before it joins, and again after a failure "
            "on it."
        ),
    ),
    switch(
        FAILURES,
        "--cold",
        help="Turn off the warm start, so that each worker imports everything itself.",
    ),
    switch(SCRIPT, "-m", "--module", help="Run a module in place of a script, as python -m does."),
    switch(SCRIPT, "--no-python", help="Run a program in place of a Python script."),
    _value(
        SCRIPT,
        "--python",
        metavar="PATH",
        help="The Python that runs the workers. It needs your libraries, but not Paceline.",
    ),
    _value(
        SCRIPT,
        "--env",
        metavar="K=V",
        multiple=True,
        help="Set a variable for the workers. The run stores it, unless it is a credential.",
    ),
    _value(
        SCRIPT,
        "--secret",
        metavar="K",
        multiple=True,
        help="Pass on a variable from your environment, and keep its value out of all logs.",
    ),
    _value(
        SCRIPT,
        "--setup",
        metavar="COMMAND",
        help="A shell command that runs once on each node, before any worker.",
    ),
    _value(
        SCRIPT,
        "--framework",
        metavar="NAME",
        help=(
            "The script's framework: torch, jax, tensorflow, horovod or mpi. Default: auto, "
            "which goes by the script's imports."
        ),
    ),
    _value(
        SCRIPT,
        "--strategy",
        metavar="NAME",
        help="How paceline.train.distribute wraps the model: ddp, fast_ddp or fsdp. Default: ddp.",
    ),
    switch(SCRIPT, "--compile", help="Have paceline.train.distribute compile the model."),
    _value(
        OUTPUT,
        "--name",
        metavar="NAME",
        help="A name by which to find the run. Default: the script's name.",
    ),
    _value(
        OUTPUT,
        "--output-dir",
        metavar="DIR",
        help=(
            "The folder for what the job saves. Workers find it in PACELINE_OUTPUT_DIR. Default: "
            "a folder inside the run."
        ),
    ),
    _value(
        OUTPUT,
        "--show-ranks",
        metavar="0,3",
        help="Show the output of these ranks only. The output of all ranks is still stored.",
    ),
    switch(OUTPUT, "--detach", help="Start the job, print the run's id, and return."),
    _value(
        TIMES,
        "--time",
        metavar="T",
        help="Stop the job after this long, counting its set-up and its restarts.",
    ),
    _value(
        TIMES,
        "--grace",
        metavar="T",
        help="How long workers have to save between SIGTERM and SIGKILL. Default: 30s.",
    ),
    _value(
        TIMES,
        "--start-timeout",
        metavar="T",
        help=(
            "How long the set-up may take, and how long each attempt may take to make its first "
            "progress. Default: off."
        ),
    ),
    _value(
        TIMES,
        "--node-timeout",
        metavar="T",
        help="How long a node may be silent before it counts as lost. Default: 20s.",
    ),
    _value(
        TIMES,
        "--join-timeout",
        metavar="T",
        help="How long the job waits when it has too few nodes. Default: 15m.",
    ),
]

PLATFORM_OPTIONS: list[Callable[[Any], Any]] = [
    _value(
        COMMON,
        "--on",
        metavar="NAME",
        help=(
            "Where the job runs: local, ssh, slurm, kubernetes, kubeflow, oci, sagemaker, "
            "sagemaker-local, or a target in paceline.toml. Default: local."
        ),
    ),
    _value(
        REMOTE,
        "-o",
        "--option",
        metavar="KEY=VALUE",
        multiple=True,
        help="A setting of the back end, such as hosts=a,b over SSH or partition=gpu on Slurm.",
    ),
    _value(
        REMOTE,
        "--image",
        metavar="IMAGE",
        help="The container image. It needs Python and your libraries, but not Paceline.",
    ),
    _value(REMOTE, "--gpus", metavar="[TYPE:]N", help="The GPUs to ask for on each node."),
    _value(REMOTE, "--cpus", metavar="N", help="The CPUs to ask for on each node."),
    _value(
        REMOTE, "--memory", metavar="SIZE", help="The memory to ask for on each node, such as 64G."
    ),
    _value(
        REMOTE,
        "--code",
        metavar="DIR|none",
        help=(
            "The folder that is sent with the job. With none, nothing is sent. Default: the "
            "current folder."
        ),
    ),
    _value(
        REMOTE,
        "--mount",
        metavar="SOURCE:PATH",
        multiple=True,
        help="Make storage available to the job at PATH.",
    ),
]

# Everything after the script is the script's.
SCRIPT_LAST = {"allow_interspersed_args": False}


def examples(*calls: str) -> str:
    """For the end of a command's help. The first mark keeps click from wrapping them."""
    lines = "\n".join(f"  paceline {call}" for call in calls)
    heading = "Examples" if len(calls) > 1 else "Example"
    return f"\b\n{heading}:\n{lines}"


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run_argument = click.argument(
    "reference", metavar="[RUN]", required=False, shell_complete=complete_runs
)


def without(*names: str) -> Callable[[click.Command], click.Command]:
    """For a command that takes a job's options, but not these."""

    def drop(command: click.Command) -> click.Command:
        command.params = [parameter for parameter in command.params if parameter.name not in names]
        return command

    return drop


def platform_options(command: F) -> F:
    for option in reversed(PLATFORM_OPTIONS):
        command = option(command)
    return command


def job_options(command: F) -> F:
    for option in reversed(JOB_OPTIONS):
        command = option(command)
    script = click.argument(
        "command",
        nargs=-1,
        type=click.UNPROCESSED,
        metavar="SCRIPT [ARGS]...",
        shell_complete=complete_files,
    )
    return script(command)


def as_settings(flags: dict[str, Any]) -> Settings:
    """The flags that were given."""
    from paceline.job.errors import UsageError
    from paceline.job.settings import Setting

    given = {name: value for name, value in flags.items() if value not in (None, False, ())}
    if given.pop("module", False):
        if "no_python" in given:
            raise UsageError("-m runs Python, and --no-python does not. Drop one of them.")
        given["command"] = ("-m", *given.get("command", ()))
    return {
        name: Setting(value, "" if name == "command" else f"--{name.replace('_', '-')}")
        for name, value in given.items()
    }
