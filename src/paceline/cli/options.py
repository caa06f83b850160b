"""The flags that describe a job. `paceline.job` checks their values, as it does a file's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from paceline.cli.completion import complete_files, complete_runs, complete_value
from paceline.cli.help import GroupedOption
from paceline.job import kinds
from paceline.job.options import COMMON, OPTIONS, REMOTE, SCRIPT, flag_of

if TYPE_CHECKING:
    from paceline.job.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])


def switch(heading: str, *names: str, help: str) -> Callable[[F], F]:
    return click.option(*names, cls=GroupedOption, heading=heading, is_flag=True, help=help)


def _flag(name: str) -> Callable[[F], F]:
    option = OPTIONS[name]
    assert option.heading
    if option.kind is kinds.SWITCH:
        return switch(option.heading, flag_of(name), help=option.help)
    return click.option(
        *(flag_of(name), *option.aliases, name),
        cls=GroupedOption,
        heading=option.heading,
        metavar=option.kind.metavar,
        help=option.help,
        multiple=bool(option.kind.parts),
        shell_complete=complete_value,
    )


_OF_A_PLATFORM = [name for name, x in OPTIONS.items() if x.heading == REMOTE or name == "on"]
_PLATFORM_FLAGS: list[Callable[[Any], Any]] = [*map(_flag, _OF_A_PLATFORM)]
_JOB_FLAGS: list[Callable[[Any], Any]] = [
    switch(SCRIPT, "-m", "--module", help="Run a module in place of a script, as python -m does."),
    *(_flag(name) for name, x in OPTIONS.items() if x.heading and name not in _OF_A_PLATFORM),
    click.option(
        *("-f", "--file"),
        cls=GroupedOption,
        heading=COMMON,
        metavar="FILE",
        help="Read the job from a YAML file. Options on the command line override the file.",
        shell_complete=complete_files,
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
    for option in reversed(_PLATFORM_FLAGS):
        command = option(command)
    return command


def job_options(command: F) -> F:
    for option in reversed(_JOB_FLAGS):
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
        name: Setting(value, "" if name == "command" else flag_of(name))
        for name, value in given.items()
    }
