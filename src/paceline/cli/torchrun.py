"""`paceline torchrun`."""

from __future__ import annotations

import sys

import click


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def torchrun(arguments: tuple[str, ...]) -> None:
    """Stand in for torchrun, with its flags and PET_* variables."""
    from paceline.cli import torchrun_flags, torchrun_output
    from paceline.cli.launch import attend, prepare

    # click drops a "--", which may be the script's.
    call = torchrun_flags.translate(sys.argv[sys.argv.index("torchrun", 1) + 1 :])
    job, context = prepare(call.settings, None)
    context = context._replace(placement=call.placement)
    labeller = torchrun_output.labeller(call.extras)
    status, history = attend(job, context, labeller, call.also_ending)
    if history.state == "failed" and history.failures:
        torchrun_output.write_error_file(history.failures[-1], status)
    sys.exit(status)
