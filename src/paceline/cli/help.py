"""The layout of `--help`: commands and options stand in groups, the most needed first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import click

from paceline.job.options import COMMON, FAILURES, OUTPUT, REMOTE, SCRIPT, TIMES


class GroupedOption(click.Option):
    def __init__(self, *arguments: Any, heading: str, **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.heading = heading


class OptionGroup(NamedTuple):
    heading: str
    options: list[click.Option]


class CommandGroup(NamedTuple):
    heading: str
    commands: Sequence[click.Command]


_OWN = "Options"


def option_groups(command: click.Command) -> list[OptionGroup]:
    """The command's own options come first, and then those that describe a job."""
    headings = (_OWN, COMMON, FAILURES, SCRIPT, OUTPUT, TIMES, REMOTE)
    groups = {heading: OptionGroup(heading, []) for heading in headings}
    for option in command.params:
        if isinstance(option, GroupedOption):
            groups[option.heading].options.append(option)
        elif isinstance(option, click.Option):
            groups[_OWN].options.append(option)
    return [group for group in groups.values() if group.options]


class JobCommand(click.Command):
    """A command that takes the many options of a job."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for heading, options in option_groups(self):
            rows = [row for option in options if (row := option.get_help_record(ctx))]
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=24)
        with formatter.section("Help"):
            formatter.write_dl([("-h, --help", "Show this message and exit.")])


class MainCommand(click.Group):
    def __init__(self, *arguments: Any, groups: Sequence[CommandGroup], **settings: Any) -> None:
        super().__init__(*arguments, **settings)
        self.groups = groups
        for group in groups:
            for command in group.commands:
                self.add_command(command)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        self.format_commands(ctx, formatter)
        click.Command.format_options(self, ctx, formatter)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for heading, commands in self.groups:
            rows = [(f"{x.name:{width}}", x.get_short_help_str(limit=100)) for x in commands]
            with formatter.section(heading):
                formatter.write_dl(rows)
