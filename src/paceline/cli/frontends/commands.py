"""The three commands. Each has a module of its name, with a `SYNTAX` and a `translate`."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

    from paceline.cli.frontends.call import LauncherCall
    from paceline.cli.frontends.flags import Syntax


class _Frontend(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """They stay as they are: click would drop a `--`, which may be the script's."""
        ctx.params["arguments"] = list(args)
        return []

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        if not incomplete.startswith("-"):
            return [CompletionItem(incomplete, type="file")]
        syntax: Syntax = import_module(f"{__package__}.{self.name}").SYNTAX
        return [CompletionItem(flag) for flag in syntax.completions(incomplete)]

    def invoke(self, ctx: click.Context) -> None:
        from paceline.cli.frontends import output
        from paceline.cli.launch import attend, prepare
        from paceline.job import secrets
        from paceline.job.errors import UsageError

        call: LauncherCall = import_module(f"{__package__}.{self.name}").translate(
            ctx.params["arguments"]
        )
        job, context = prepare(call.settings, None)
        launchers_own = (call.placement, call.extras, call.dialect, call.warnings)
        secrets.refuse_in(launchers_own, job.secret_values, f"an option of paceline {self.name}")
        if job.on not in ("local", "ssh"):
            remedy = f"Run it inside the job that {job.on} starts, or use `paceline run`."
            problem = f"paceline {self.name} starts other machines only over ssh."
            raise UsageError(problem, context.origins["on"], remedy)
        placement = call.placement._replace(torchrun=call.extras, dialect=call.dialect)
        context = context._replace(placement=placement)
        labeller = output.labeller(call.extras)
        status, history = attend(job, context, labeller, call.also_ending, call.warnings)
        if history.state == "failed" and history.failures:
            output.write_error_file(history.failures[-1], status)
        sys.exit(status)


torchrun = _Frontend("torchrun", help="Replace torchrun, and keep its flags and variables.")
accelerate = _Frontend(
    "accelerate", help="Replace accelerate launch, and keep its flags and config files."
)
deepspeed = _Frontend("deepspeed", help="Replace the deepspeed launcher, and keep its flags.")
