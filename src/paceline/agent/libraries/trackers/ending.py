"""`boot.py trackers`: ends the runs that its input names, and prints a line for each problem."""

from __future__ import annotations

import json
import os
import sys

from ...formats import codec
from ...formats.worker_messages import TrackerRunSeen
from ...state.series import headline
from . import journal, mlflow, wandb

_ENDERS = {mlflow.NAME: mlflow.end, wandb.NAME: wandb.end}


def main(_: list[str]) -> None:
    problems = os.fdopen(os.dup(1), "w", 1, errors="replace")
    os.dup2(2, 1)  # the trackers print links
    for fields, state in json.load(sys.stdin):
        run = codec.parser(TrackerRunSeen)(fields)
        owner = journal.owner_of(run.journal)
        if owner is None or owner.attempt_at > run.attempt_at:  # another node has continued it
            continue
        try:
            os.environ.update(run.variables)
            os.chdir(run.settings.pop("cwd"))
            its_journal = journal.Journal(run.journal, owner)
            its_journal.load()
            _ENDERS[run.tracker](its_journal, run.settings, state)
        except Exception as error:
            why = headline(error)
            print(f"the run {owner.id} in {run.tracker} could not be ended: {why}", file=problems)
