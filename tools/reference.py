"""Prints docs/reference.md, from the commands and the tables that the product itself uses."""

import inspect
import re
from collections.abc import Iterable, Iterator
from importlib import import_module

import click

from paceline.agent.formats import codec, events
from paceline.backends.known_settings import SETTINGS
from paceline.cli.frontends.flags import Syntax
from paceline.cli.help import GroupedOption, option_groups
from paceline.cli.main import paceline
from paceline.cli.run import run
from paceline.job.options import OPTIONS
from paceline.job.schema import job_schema
from paceline.job.settings import ALIASES

INTRODUCTION = """\
# Reference

<!-- `make reference` writes this page from the code. Edit the help texts, not this file. -->

This page lists every command, option, job-file key, back end setting and event.
`paceline COMMAND --help` prints the same text. `RUN` is a run's id, the start of its id, or its
name. Where it is optional, the latest run is meant."""

LAUNCHERS = ("torchrun", "accelerate", "deepspeed")

# The page that explains each option.
PAGES = {
    "procs": "running.md#how-many-workers-start",
    "nodes": "nodes.md",
    "max_restarts": "restarts.md#how-many-times-a-job-restarts",
    "resume": "resuming.md",
    "file": "job-files.md",
    "on": "remote.md",
    "hang_timeout": "hangs.md",
    "resume_from": "resuming.md#a-script-with-its-own-resume-flag",
    "hold": "restarts.md#edit-and-retry",
    "restart_delay": "restarts.md#how-soon-a-job-restarts",
    "health_check": "restarts.md#health-checks",
    "cold": "warm-start.md",
    "python": "running.md#which-python-runs-the-script",
    "secret": "running.md#secrets",
    "setup": "remote.md#installing-your-requirements",
    "framework": "frameworks.md",
    "strategy": "train.md#distribute",
    "grace": "running.md#stopping-a-job",
    "start_timeout": "restarts.md#a-start-that-never-ends",
    "option": "#back-end-settings",
    "code": "remote.md#your-code",
}

CODE = re.compile(
    r"`[^`]*`|(?<![\w-])(--?[a-z][\w-]*|--NAME|\$?[A-Z]+_[A-Z_0-9]+|\$?\{\w+\}|~/[\w./]*\w)"
)


def markdown(text: str) -> str:
    """On one line, with flags, variables and paths as code."""
    return CODE.sub(lambda found: f"`{found[0].strip('`')}`", " ".join(text.split()))


def table(headings: list[str], rows: Iterable[list[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def code_list(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def long_flag(option: click.Option) -> str:
    return next(flag for flag in option.opts if flag.startswith("--"))


def option_row(option: click.Option) -> list[str]:
    flag = long_flag(option)
    choices = option.type.choices if isinstance(option.type, click.Choice) else None
    first, *others = choices or (option.metavar or "").split("|")
    usage = " or ".join(f"`{word}`" for word in (f"{flag} {first}".strip(), *others))
    aliases = [alias for alias in option.opts if alias != flag and "_" not in alias]
    if aliases:
        usage += f" ({code_list(aliases)})"
    meaning = markdown(option.help)
    if option.multiple:
        meaning += " It may be repeated."
    if isinstance(option, GroupedOption) and option.name in PAGES:
        meaning += f" [More]({PAGES[option.name]})."
    return [usage, meaning]


def job_flags(command: click.Command) -> list[str]:
    return [long_flag(option) for option in command.params if isinstance(option, GroupedOption)]


def options_of(command: click.Command) -> Iterator[str]:
    """The options of a job stand once, under `run`."""
    for heading, options in option_groups(command):
        if command is run:
            yield f"#### {heading}"
        if command is run or not isinstance(options[0], GroupedOption):
            yield table(["Option", "Meaning"], map(option_row, options))
    if command is not run and job_flags(command):
        taken = {flag for parameter in command.params for flag in parameter.opts}
        missing = [flag for flag in job_flags(run) if flag not in taken]
        yield f"It also takes the [options of `run`](#paceline-run), except {code_list(missing)}."


def launcher_options(syntax: Syntax) -> Iterator[str]:
    theirs = [option for option in syntax.options.values() if option not in syntax.own]
    rows = ([code_list((x.flag, *x.aliases)), markdown(x.help)] for x in theirs)
    yield table(["Flag", "Meaning under Paceline"], rows)
    own = code_list(option.flag for option in syntax.own)
    yield f"It also takes these [options of `run`](#paceline-run): {own}."
    yield "Here, `--on` takes only `ssh` or a target that uses it."


def command_section(command: click.Command) -> Iterator[str]:
    yield f"### paceline {command.name}"
    usage = " ".join(command.collect_usage_pieces(click.Context(command)))
    if command.name in LAUNCHERS:
        usage += " SCRIPT [ARGS]..."
    if command.name == "accelerate":
        usage = f"[launch] {usage}"
    yield f"```text\npaceline {command.name} {usage}\n```"
    yield from map(markdown, inspect.cleandoc(command.help).split("\n\n"))
    if command.name in LAUNCHERS:
        yield from launcher_options(import_module(f"paceline.cli.frontends.{command.name}").SYNTAX)
    else:
        yield from options_of(command)


def job_file_section() -> Iterator[str]:
    options = {option.name: option for option in run.params if isinstance(option, click.Option)}
    keys = job_schema(SETTINGS)["properties"]
    yield "## Job-file keys"
    shared = code_list(name for name in OPTIONS if name in options)
    yield (
        "These keys of a [job file](job-files.md) or a target mean the same as the options of "
        f"`run`, and may be spelled with `-` or `_`: {shared}."
    )
    own = [name for name in (*OPTIONS, "version") if name not in options]
    rows = [[f"`{name}`", markdown(keys[name]["description"])] for name in own]
    rows += [[f"`{alias}`", f"Another name for `{name}`."] for alias, name in ALIASES.items()]
    yield "These keys have no option of the same name:"
    yield table(["Key", "Meaning"], rows)


def settings_section() -> Iterator[str]:
    yield "## Back end settings"
    yield "Give each as `-o KEY=VALUE`, or under `option` in a job file or a target."
    for backend, settings in SETTINGS.items():
        if settings:
            yield f"### {backend} settings"
            rows = ([f"`{key}`", markdown(meaning)] for key, meaning in settings.items())
            yield table(["Key", "Meaning"], rows)


def events_section() -> Iterator[str]:
    yield "## Events"
    yield (
        "Every event in a [run's log](formats.md#the-log) has a `type` and a `time`. An event of "
        "the whole job is in every node's log, and its copies share a `key`."
    )
    rows = []
    for name, kind in events.TYPES.items():
        fields = [x for x in codec.fields_of(kind) if x not in codec.fields_of(events.Event)]
        rows.append([f"`{name}`", code_list(fields), markdown(kind.__doc__)])
    yield table(["`type`", "Fields", "Meaning"], rows)


def page() -> str:
    parts = [INTRODUCTION]
    for heading, commands in paceline.groups:
        parts.append(f"## {heading}")
        for command in commands:
            parts += command_section(command)
    return "\n\n".join([*parts, *job_file_section(), *settings_section(), *events_section()]) + "\n"


if __name__ == "__main__":
    print(page(), end="")
