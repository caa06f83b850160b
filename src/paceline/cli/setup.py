"""The commands that help to set up a machine: `doctor`, `completion` and `schema`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import click

from paceline.cli.completion import SHELLS, completion_script
from paceline.cli.interruption import end_as_on_ctrl_c
from paceline.cli.options import as_settings, examples, job_command, json_option

_LEVELS = {"ok": "good", "note": "info", "warning": "warning", "problem": "error"}
_OF_A_SCRIPT = "command module no_python detach show_ranks strategy compile name code"
_OF_A_SCRIPT += " max_restarts restart_delay hold"


@job_command(
    without=_OF_A_SCRIPT.split(),
    epilog=examples("doctor", "doctor --on slurm -o partition=gpu --nodes 2 --gpus 8 --all-reduce"),
)
@click.option(
    "--all-reduce",
    is_flag=True,
    help="Also run a tiny job, to see that all ranks can reach each other.",
)
@json_option
def doctor(all_reduce: bool, as_json: bool, file: Path | None, **flags: Any) -> None:
    """Check a machine or a cluster before you start a job on it.

    The exit status is 1 if there is a problem, and 0 if there are only warnings.
    """
    import shutil
    import textwrap

    from paceline.cli.console import Console, colour, print_json
    from paceline.runs.doctor.visit import visit
    from paceline.runs.narration import plain

    end_as_on_ctrl_c()
    findings = []
    width = max(shutil.get_terminal_size((1000, 0)).columns - 24, 30)
    for finding in visit(as_settings(flags), file, all_reduce, Console(live=False).remark):
        findings.append(finding)
        if not as_json:
            texts = (plain(text, one_line=True) for text in (finding.detail, finding.remedy))
            lines = [
                x for text in texts for x in textwrap.wrap(text, width, break_long_words=False)
            ]
            state = colour(finding.state.ljust(8), _LEVELS[finding.state])
            print(f"{state} {finding.check:13}", f"\n{'':23}".join(lines), flush=True)
    healthy = all(finding.state != "problem" for finding in findings)
    if as_json:
        print_json({"ok": healthy, "findings": [finding._asdict() for finding in findings]})
    sys.exit(not healthy)


@click.command(
    epilog=examples(
        "completion bash > ~/.local/share/bash-completion/completions/paceline",
        "completion zsh >> ~/.zshrc",
        "completion fish > ~/.config/fish/completions/paceline.fish",
    )
)
@click.argument("shell", type=click.Choice(SHELLS))
def completion(shell: str) -> None:
    """Print the script for tab completion in bash, zsh or fish."""
    print(completion_script(shell))


@click.command(epilog=examples("schema > job.schema.json"))
def schema() -> None:
    """Print the JSON Schema of job files, for an editor."""
    from paceline.backends.known_settings import SETTINGS
    from paceline.cli.console import print_json
    from paceline.job.schema import job_schema

    print_json(job_schema(SETTINGS))
