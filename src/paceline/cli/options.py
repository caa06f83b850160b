"""The flags that describe a job. `paceline.job` checks their values, as it does a file's."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from paceline.cli.completion import complete_files, complete_runs, complete_value
from paceline.cli.help import GroupedOption, JobCommand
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


OF_A_PLATFORM = [name for name, x in OPTIONS.items() if x.heading == REMOTE or name == "on"]
_FLAGS: list[Callable[[click.Command], click.Command]] = [
    switch(SCRIPT, "-m", "--module", help="Run a module in place of a script, as python -m does."),
    *(_flag(name) for name, option in OPTIONS.items() if option.heading),
    click.option(
        *("-f", "--file"),
        cls=GroupedOption,
        heading=COMMON,
        metavar="FILE",
        type=Path,
        help="Read the job from a YAML file. Options on the command line override the file.",
        shell_complete=complete_files,
    ),
    click.argument(
        "command",
        nargs=-1,
        type=click.UNPROCESSED,
        metavar="SCRIPT [ARGS]...",
        shell_complete=complete_files,
    ),
]


def job_command(epilog: str, without: Collection[str] = ()) -> Callable[[Any], click.Command]:
    """Makes a command that takes a job's options. Everything after the script is the script's."""

    def make(function: Callable[..., None]) -> click.Command:
        settings = {"allow_interspersed_args": False}
        command = click.command(cls=JobCommand, context_settings=settings, epilog=epilog)(function)
        own, command.params = command.params, []
        for add in _FLAGS:
            add(command)
        command.params = [x for x in command.params if x.name not in without] + own
        return command

    return make


def examples(*calls: str) -> str:
    """For the end of a command's help. The first mark keeps click from wrapping them."""
    lines = "\n".join(f"  paceline {call}" for call in calls)
    heading = "Examples" if len(calls) > 1 else "Example"
    return f"\b\n{heading}:\n{lines}"


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
run_argument = click.argument(
    "reference", metavar="[RUN]", required=False, shell_complete=complete_runs
)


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
