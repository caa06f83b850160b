"""`paceline restart`."""

from __future__ import annotations

import click

from paceline.cli.options import examples, run_argument


class _WithScriptArguments(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would take the first word after `--` for the run."""
        at = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:at])
        ctx.params["arguments"] = args[at + 1 :] if at < len(args) else None
        return rest

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- ARGS...]"]


@click.command(cls=_WithScriptArguments, epilog=examples("restart", "restart my-run -- --lr 0.01"))
@run_argument
def restart(reference: str | None, arguments: list[str] | None) -> None:
    """Continue an ended run, with the code as it is now.

    A new run gets the same job and output folder. ARGS take the place of the script's arguments.
    """
    from paceline.cli.launch import prepare
    from paceline.cli.run import start
    from paceline.runs import continuing, store

    run = store.find(reference)
    continuing.check(run)
    settings, placement = continuing.settings_of(run, arguments), continuing.placement_of(run)
    continuing.enter_its_folder(run)
    job, context = prepare(settings, None)
    start(job, context._replace(placement=placement), as_json=False)
