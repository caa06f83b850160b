"""Keeps `paceline rm` from deleting training, unless the user insists."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from paceline.agent.system import results
from paceline.backends import revising
from paceline.job.errors import UsageError
from paceline.runs import store
from paceline.runs.run import Run


def check(runs: Collection[Run]) -> None:
    for run in runs:
        if not run.wait(0):
            raise UsageError(f"run {run.id} is still going. Stop it first, or add --force.")
    ids = {run.id for run in runs}
    others = [other for other in store.all_runs() if other.id not in ids]
    for other in others:
        home = revising.id_of_the_home(other.folder)
        if holder := next((x for x in runs if x.holds(other.output_dir) or x.id == home), None):
            raise UsageError(
                f"run {other.id} continues run {holder.id}, and what it saves is in that run's "
                "folder. Remove both, or add --force."
            )
    still_used = {other.output_dir for other in others}
    for run in runs:
        if path := _a_result_of(run, still_used):
            raise UsageError(
                f"run {run.id} has saved files that would be deleted with it, such as {path}.",
                remedy="Copy what you want to keep, and then add --force.",
            )


def _a_result_of(run: Run, still_used: Collection[str | None]) -> str:
    is_its_last_run = run.output_dir and run.output_dir not in still_used
    if is_its_last_run and Path(str(run.output_dir)).parent == run.folder.shared_outputs:
        return results.one_below(str(run.output_dir))
    home = revising.home_of(run.folder)
    return run.backend.find_a_result(home.submitted if home else {})
